#!/bin/sh
# Run inside the root: makes /venv. Debian has no Slurm 25.11 and PyPI no pyslurm 24.11, so this compiles pyslurm
# 25.11.2 against 24.11, without the parts that differ. Its calls on jobs are unchanged. It is for tests, not for sites.
python3 -m venv /venv
pip install -q -c tests/constraints.txt -e '.[dev]' submitit 'snakemake<=9.27.2' 'snakemake-executor-plugin-slurm<=2.8.0'
[ -z "$(find /venv -name 'pyslurm-*.dist-info')" ] || exit 0

cd "$(mktemp -d)" || exit
pip download -q --no-deps pyslurm==25.11.2
tar xf pyslurm-25.11.2.tar.gz
cd pyslurm-25.11.2/pyslurm || exit
rm -r deprecated.pyx core/partition.p* core/reservation.p* core/slurmctld
sed -i 's/"25.11.2"/"24.11.99"/' version.py
sed -i '/^from pyslurm.core.reservation/,/^)/d; /partition\|slurmctld\|deprecated import/d' __init__.py
sed -i '/import slurmctld/d; /if not LOCAL/,$d' settings.pyx
sed -i -E 's/return .*alloc_(memory|cpus).*/return 0/; s/return .*alloc_tres_fmt.*/return {}/' core/node.pyx
sed -i -E -e 's/return .*(licenses_allocated|submit_line|segment_size|_SEGMENTS|resv_req|tres_fmt_alloc).*/return None/' \
    -e 's/slurm\.\w+_stdio_fields\(.*/NULL/' core/job/job.pyx core/job/step.pyx db/job.pyx db/step.pyx
sed -i -E 's/return .*ptr\.(std_|cwd|timelimit).*/return None/; /umsg.step_id =/d' core/job/step.pyx db/step.pyx
sed -i -E 's/(changes.ptr|resp)\.step_id\.job_id/\1.job_id/' core/job/job.pyx core/job/submission.pyx
sed -i -E '/struct (job_descriptor|submit_response_msg):/a\        uint32_t job_id' slurm/slurm.h.pxi
cd ..
cat >shim.h <<'END'
#include <slurm/slurm.h>
#define ID(s) (s)->job_id, (s)->step_id
#define slurm_get_job_steps(s, r, f) slurm_get_job_steps(0, ID(s), r, f)
#define slurm_signal_job_step(s, n) slurm_signal_job_step(ID(s), n)
#define slurm_kill_job_step(s, n, f) slurm_kill_job_step(ID(s), n, f)
END
printf '[build_ext]\nparallel=2\n' >parallel.cfg
DIST_EXTRA_CONFIG=$PWD/parallel.cfg PYSLURM_BUILD_JOBS=2 CFLAGS="-O0 -g0 -include shim.h" \
    SLURM_LIB_DIR=/usr/lib/$(gcc -dumpmachine) pip install -q .

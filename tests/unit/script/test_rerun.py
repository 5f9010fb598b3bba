"""Whether a script with no wrapper can be run again from the top."""

import pytest

from slurm_miso.script.host import Host
from slurm_miso.script.rerun import judge


@pytest.fixture
def judged(tmp_path):
    (tmp_path / "env.sh").write_text("export DATA=/data\n")
    (tmp_path / "unpack.sh").write_text("gunzip data.gz\n")
    (tmp_path / "pin.sh").write_text("export CUDA_VISIBLE_DEVICES=0\n")
    (tmp_path / "run.sh").write_text('#!/bin/bash\npython train.py "$@"\n')
    host = Host({"HOME": str(tmp_path), "SLURM_ARRAY_TASK_ID": "3"}, str(tmp_path))
    return lambda text: judge(f"#!/bin/bash\n{text}\n", ["16"], host)


@pytest.mark.parametrize(
    ("script", "hides_failure"),
    [
        ("python train.py", False),
        ('set -e\necho "on $(hostname)"\nmodule load cuda\nmkdir -p logs\nsrun python train.py $1\necho done', False),
        ("source ~/.bashrc\nconda activate ml\nsource env.sh\nexec python train.py", False),
        ('python train.py $(sed -n "${SLURM_ARRAY_TASK_ID}p" options.txt)', False),
        ("python train.py < input.txt > result.txt", False),
        ("python train.py > /dev/null 2>&1", False),
        ("bash run.sh $1 > log 2>&1", False),
        ("apptainer exec --nv image.sif python train.py", False),
        ("python train.py\nstatus=$?\ndate\nexit $status", False),
        ("python train.py && echo $1 >> finished", False),
        ("set -e\npython train.py\ncp model.pt /results/", False),
        ("set -o pipefail\npython train.py | tee log", False),
        ('echo "GPU $CUDA_VISIBLE_DEVICES"\npython train.py', False),
        ("python train.py | tee log", True),
        ('python train.py\necho "finished at $(date)"', True),
        ("exec > log 2>&1\npython train.py || true", True),
    ],
)
def test_scripts_that_pass(judged, script, hides_failure):
    found = judged(script)
    assert (found.verdict.why_not_repeatable, found.verdict.why_not_kept) == ("", "")
    assert found.hides_failure == hides_failure


@pytest.mark.parametrize(
    ("script", "why"),
    [
        ("gunzip data.gz\npython train.py", "line 2 of the batch script runs `gunzip`"),
        ("source unpack.sh\npython train.py", "line 1 of unpack.sh runs `gunzip`"),
        ("[ $1 = 5 ] && sbatch job.sh 6\npython train.py", "runs `sbatch`"),
        ("echo started >> runs\npython train.py", "would add to a file again"),
        ("python train.py\nrm -r data", "line 3 of the batch script runs `rm`"),
        ("set -e\npython train.py\nrm -r data", "runs `rm`"),
        ("python train.py\necho $1 >> finished", "line 3 of the batch script would add to a file"),
        ("python train.py\ntouch finished", "runs `touch`"),
        ("python train.py >> results.csv", "adds the program's output to a file"),
        ("python prepare.py\npython train.py", "line 2 of the batch script starts the first of several programs"),
        ("python train.py --batch 256 || python train.py --batch 32", "several programs"),
        ("for seed in 1 2; do python train.py $seed; done", "several programs"),
        ("python train.py &\nwait", "in the background"),
        ("trap 'sbatch job.sh' EXIT\npython train.py", "sets a trap"),
        ("timeout 1h python train.py", "runs `timeout`"),
        ("reply=$(python work.py)", "in $(...)"),
        ("python train.py > /dev/null 2>&1\necho done", "neither in the script's exit status nor in a log"),
        ("srun -u python -u -m submitit.core._submit logs", "runs submitit"),
        ("dask worker tcp://head:8786", "runs dask"),
        ("slurm-miso run -- python train.py", "calls `slurm-miso run`"),
        ("source missing.sh\npython train.py", "cannot read"),
        ("echo hello", "starts no program"),
    ],
)
def test_scripts_that_cannot_run_twice(judged, script, why):
    assert why in judged(script).verdict.why_not_repeatable


@pytest.mark.parametrize(
    ("script", "why"),
    [
        ("export CUDA_VISIBLE_DEVICES=$SLURM_JOB_GPUS\npython train.py", "line 2 of the batch script uses CUDA_"),
        ("source pin.sh\npython train.py", "line 1 of pin.sh uses CUDA_VISIBLE_DEVICES"),
        ("python train.py --gpu $SLURM_JOB_GPUS", "uses SLURM_JOB_GPUS"),
        ("python train.py --workers $SLURM_CPUS_PER_GPU", "uses SLURM_CPUS_PER_GPU"),
        ("python train.py --resume=${SLURM_RESTART_COUNT:-0}", "uses SLURM_RESTART_COUNT"),
    ],
)
def test_scripts_that_use_a_variable_which_a_slice_changes(judged, script, why):
    assert why in judged(script).verdict.why_not_kept


@pytest.mark.parametrize(
    ("script", "log"),
    [
        ("log=logs/batch$1.log\npython train.py > $log 2>&1", "logs/batch16.log"),
        ("cd logs\npython train.py 2>&1 | tee task$SLURM_ARRAY_TASK_ID", "logs/task3"),
        ("exec >> all.log 2>&1\npython train.py", "all.log"),
        ("{ date; python train.py; } > both", "both"),
    ],
)
def test_the_programs_own_log_is_found(judged, tmp_path, script, log):
    assert judged(script).logs == (str(tmp_path / log),)

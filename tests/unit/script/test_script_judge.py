"""The script's test, on scripts that are never run. RUN stands for a plain line of the wrapper."""

import json
import os
import re
import signal
import sys
from types import SimpleNamespace

import pytest

from slurm_miso.script.host import Host
from slurm_miso.script.scope import Scope
from slurm_miso.script.values import Value
from slurm_miso.script.verdict import verdict_on_call, verdict_on_command, walk_batch_script
from slurm_miso.wrapper.script import check
from slurm_miso.wrapper.script.preview import problems_of
from tests.helpers import WRAPPERS, miso

RUN = "slurm-miso run -- python train.py"
CONDA_INIT = """
if [ -f /etc/bashrc ]; then . /etc/bashrc; fi
if ! [[ "$PATH" =~ "$HOME/.local/bin:" ]]; then PATH="$HOME/.local/bin:$PATH"; fi
export PATH
alias ll='ls -l'
if [ -d ~/.bashrc.d ]; then for rc in ~/.bashrc.d/*; do . "$rc"; done; fi
__conda_setup="$('/opt/conda/bin/conda' 'shell.bash' 'hook' 2> /dev/null)"
if [ $? -eq 0 ]; then
    eval "$__conda_setup"
else
    if [ -f "/opt/conda/etc/profile.d/conda.sh" ]; then
        . "/opt/conda/etc/profile.d/conda.sh"
    else
        export PATH="/opt/conda/bin:$PATH"
    fi
fi
unset __conda_setup
"""
FILES = {
    ".bashrc": CONDA_INIT,
    "interactive/.bashrc": "case $- in\n*i*) ;;\n*) return;;\nesac\nfortune > ~/.motd\n",
    "noisy/.bash_profile": "export STAMP=$(date +%s)\n",
    "settings.sh": "LR=0.1\n",
    "draws.sh": "# settings\nSEED=$RANDOM\n",
    "clean.sh": "rm -rf out\n",
    "inner.sh": f'HERE=$(cd "$(dirname "$0")" && pwd)\n. "$HERE/settings.sh"\n{RUN} "$1" $LR\nrm x\n',
    "train.sh": '#!/bin/bash\nset -e\nmkdir -p out\npython train.py "$@"\ncp out/model final\n',
    "two.sh": "python prepare.py\npython train.py\n",
    "again.sh": "bash again.sh\n",
}


@pytest.fixture
def host(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "latest").symlink_to("interactive")
    environment = {"HOME": str(tmp_path), "PATH": os.defpath, "SLURM_SUBMIT_DIR": str(tmp_path), "TAG": "inherited"}
    return Host(environment, str(tmp_path))


def reasons(script, host):
    text = f"#!/bin/bash\n{script.replace('RUN', RUN)}\n" if not script.startswith("#!") else script.replace("RUN", RUN)
    return [problem.reason for problem in problems_of(text, "job.sh", None, host)]


SAFE = r"""
set -euo pipefail; module purge; ml cuda/12.4 python; ulimit -s unlimited; umask 077; RUN
source venv/bin/activate; cd "$SLURM_SUBMIT_DIR" || exit 1; RUN
source ~/.bashrc; conda activate ml; RUN
[ -f ~/.bashrc ] && . ~/.bashrc; RUN
. interactive/.bashrc; RUN
eval "$(conda shell.bash hook)"; conda activate ml; RUN
source "$(conda info --base)/etc/profile.d/conda.sh"; source activate ml; RUN
source /usr/share/lmod/lmod/init/bash; . /etc/profile; RUN
. ./settings.sh; RUN --lr "$LR"
echo "Job $SLURM_JOB_ID on $(hostname) at `date`, try ${SLURM_RESTART_COUNT:-0}" >&2; nvidia-smi; RUN
nvidia-smi --query-gpu=name --format=csv | tail -n 1; env | grep SLURM | sort; git rev-parse HEAD; ls -l *.py; RUN
python -c "import torch; print(torch.__version__, torch.cuda.is_available())"; python --version; RUN
start=$(date +%s); RUN; echo $(( $(date +%s) - start )) > took; rm -rf scratch; sbatch next.sh
if [ -n "$SLURM_RESTART_COUNT" ]; then echo restarted; fi; RUN
[ -d out ] || mkdir -p out; RUN
[ -f config.yaml ] || exit 1; test -d "$1" || { echo "no $1" >&2; exit 2; }; RUN
if [ ! -f config.yaml ]; then echo missing; exit 1; fi; [[ ! -d data ]] && exit 1; RUN
if ! [ -r a ]; then exit 1; fi; if [[ -s b ]]; then RUN; else echo missing; exit 1; fi
die() { echo "$*" >&2; exit 1; }; [ -f a ] || die missing; set -e; [ -d data ]; RUN
export $(slurm-miso once -- sh -c 'grep -v "^#" .env | xargs'); RUN
[ $(slurm-miso once -- sh -c '[ -e out ]; echo $?') = 0 ] && exit 1; RUN
[ $# -lt 1 ] && { echo usage >&2; exit 2; }; name=${1:?}; shift; RUN "$name" "$@"
RATES=(0.1 0.01); i=$((SLURM_ARRAY_TASK_ID % 2)); RUN ${RATES[$i]} "${RATES[SLURM_ARRAY_TASK_ID / 2]}" ${#RATES[@]}
IFS=, read -r a b <<< "0.1,32"; RUN $a $b $(echo "$a" | tr . _ | sed 's/_/-/g') $(printf %03d $SLURM_ARRAY_TASK_ID)
case $SLURM_ARRAY_TASK_ID in 0) m=a;; 1|2) m=b;; *) exit 1;; esac; RUN $m
OUT=runs/$SLURM_JOB_NAME-$SLURM_JOB_ID/x; mkdir -p "$OUT"; RUN --out=$OUT model.layers=[1,2]
export MASTER_ADDR=$(hostname) MASTER_PORT=$((20000 + RANDOM % 999)) OMP_NUM_THREADS=$(nproc); RUN
time RUN
/usr/bin/time -v env A=b nice -n 5 RUN
exec srun --cpu-bind=cores -c 4 --unbuffered RUN
python3 -I -m slurm_miso run --signal=USR1 -- ./simulate
uv run RUN
RUN 2>&1 | tee -a log
RUN > out.txt 2> errors.txt < /dev/null
srun RUN >> out.txt
srun --open-mode=append --output %j_%t.out RUN
exec >> "log-$SLURM_JOB_ID" 2>&1; date; RUN
exec > >(tee -a log) 2>&1; RUN
x=$(slurm-miso once -- date +%s); mkdir -p runs/$x; RUN runs/$x
line=$(slurm-miso once -- sed -n "${SLURM_ARRAY_TASK_ID}p" grid.txt); RUN $line
slurm-miso once -- rm -rf out; slurm-miso once -- test -f data || exit 1; RUN
for seed in 1 2 3; do slurm-miso run --stage s$seed -- python t.py; slurm-miso once -- cp m m$seed; done
for seed in {1..3}; do slurm-miso run --stage "s$seed" -- python t.py $seed; done
for ((i = 0; i < 3; i++)); do slurm-miso run --stage s$i -- python t.py; done
RUN && cp a b || echo failed > status
if [ "$1" = a ]; then RUN a; cp x y; else RUN b; fi
log() { echo "$(date): $*"; }; cleanup() { rm -rf x; }; log starting; RUN; cleanup
COMMAND="RUN --fast"; echo $COMMAND; eval $COMMAND
module() { eval "$($LMOD_CMD bash "$@")"; }; module load cuda; RUN $(realpath data) $(pwd)
bash inner.sh 3; echo after >> done
slurm-miso run -- bash train.sh --fast
slurm-miso run -- ./train.sh
slurm-miso run -- bash -c "cd src && python train.py; echo over >> done"
slurm-miso run --signal USR1 -- bash train.sh
slurm-miso run --signal USR1 -- sh -c './simulate || exit; mv a b'
slurm-miso run --signal USR1 -- sh -c './simulate && mv a b; echo $?'
slurm-miso run --signal USR1 -- bash -c 'trap "stop=1" SIGUSR1; while :; do work >> log; done'
slurm-miso run -- apptainer exec --nv image.sif python train.py
slurm-miso run -- srun --container-image=I --container-mounts="$PWD" --container-workdir="$PWD" python train.py
rm -rf out; slurm-miso run --rerunnable -- python train.py $RANDOM
"""


@pytest.mark.parametrize("script", SAFE.strip().split("\n"))
def test_a_safe_script_passes(script, host):
    assert reasons(script, host) == []


UNSAFE = r"""
rm -rf out; RUN                                         => line 2 of job.sh runs `rm`, .* `slurm-miso once --` before it
python prepare.py; RUN                                  => runs `python`
echo $(touch x); RUN                                    => runs `touch`
echo "${a:-$(touch x)}"; RUN                            => runs `touch`
sed -i s/a/b/ config; RUN                               => runs `sed`
echo a | awk '{print > "f"}'; RUN                       => runs `awk`
python -c 'import torch; torch.save(1, "f")'; RUN       => runs `python`
mkdir out; RUN                                          => add -p
mkdir -p runs/$(date +%s); RUN                          => output of `date`
seed=$RANDOM; RUN $seed                                 => uses \$RANDOM, .*slurm-miso once
a=1; b=$a-$RANDOM.x; RUN $b                             => RANDOM
RUN $((RANDOM % 5))                                     => RANDOM
a=(1 2); RUN ${a[RANDOM % 2]}                           => RANDOM
a=(1); a+=($$); RUN "${a[@]}"                           => uses \$\$
RUN ${SEED:-$RANDOM}                                    => RANDOM
: ${SEED:=$RANDOM}; RUN $SEED                           => RANDOM
x=a; RUN ${x/a/$RANDOM}                                 => RANDOM
for i in $(seq 3); do a=$b; b=$c; c=$RANDOM; done; RUN $a => RANDOM
set -- $RANDOM; RUN "$@"                                => RANDOM
f() { seed=$RANDOM; }; f; RUN $seed                     => RANDOM
printf -v now '%(%s)T'; RUN $now                        => may differ
export SEED=$RANDOM; RUN                                => RANDOM
TAG=$RANDOM; RUN                                        => RANDOM
set -a; SEED=$RANDOM; RUN                               => RANDOM
SEED=$RANDOM RUN                                        => RANDOM
env SEED=$RANDOM RUN                                    => RANDOM
. draws.sh; RUN $SEED                                   => line 2 of draws.sh uses \$RANDOM
d=$(mktemp -d); RUN $d                                  => runs `mktemp`
RUN $(hostname)                                         => before `hostname`
RUN $(ls -t ckpt | head -n 1)                           => output of `ls`
RUN $(cat lr.txt)                                       => output of `cat`
RUN "$(< lr.txt)"                                       => reads a file
read lr < lr.txt; RUN $lr                               => reads a file
RUN data/*.txt                                          => pattern
p='data/*'; RUN $p                                      => pattern
RUN $SLURM_RESTART_COUNT                                => SLURM_RESTART_COUNT
RUN --log $SLURMD_NODENAME                              => SLURMD_NODENAME
RUN --out $SLURM_TMPDIR/out                             => shared disk
cd ${TMPDIR:-.}; RUN                                    => TMPDIR
RUN --out=/dev/shm/out                                  => own disk
slurm-miso once -- cp -r data /scratch/local/data; RUN  => own disk
slurm-miso once -- touch $(date +%s); RUN               => `date`
echo header > rows; RUN                                 => would empty a file .* sh -c
echo started >> log; RUN                                => would add to a file
true && echo a > f; RUN                                 => would empty a file
> rows; RUN                                             => would empty a file
date | tee -a log; RUN                                  => runs `tee`
{ echo header; RUN; } >> rows                           => several commands
{ echo header; RUN; } | tee -a rows                     => several commands
exec > log 2>&1; RUN                                    => exec >> FILE
set -C; RUN > out                                       => noclobber
trap 'rm -rf work' EXIT; RUN                            => sets a trap
RUN & wait                                              => background
nvidia-smi -l 5 & RUN                                   => background
[ -e out ] || RUN                                       => tests a file
if [[ -f done ]]; then exit 0; fi; RUN                  => tests a file
if test -f last; then flag=--resume; fi; RUN $flag      => tests a file
while n=$((n + 1)); [ -e $n ]; do :; done; RUN $n     => tests a file
RUN $(readlink -f latest)                               => `readlink`
[ -e rows ] && mkdir -p again; RUN                      => tests a file
ls out || RUN                                           => `ls`
[ -d data ] || tar xf data.tar; RUN                     => tests a file.*keep its first answer
[ -e out ] && exit 1; RUN                               => keep its first answer
if [ -d out ]; then echo exists; exit 1; fi; RUN        => tests a file
[ ! -e out ] || exit 1; RUN                             => tests a file
set -e; [ ! -e out ]; RUN                               => tests a file
[ -f config ] || exit 0; RUN                            => tests a file
[ -f config ] || { touch config; exit 1; }; RUN         => tests a file
[ -f a -a ! -f b ] || exit 1; RUN                       => tests a file
[ -f $RANDOM ] || exit 1; RUN                           => tests a file
[ -d /scratch/local/data ] || exit 1; RUN               => tests a file
([ -f last ] || exit 1) && flag=--resume; RUN $flag     => tests a file
[ -z "$SLURM_RESTART_COUNT" ] || { [ -f a ] || exit 1; }; RUN => SLURM_RESTART_COUNT
export $(grep -v '^#' .env | xargs); RUN                => substitution as \$\(slurm-miso once -- sh -c '...'\)
x=$(python choose.py); RUN $x                           => substitution as \$\(slurm-miso once
x=$(echo a > f); RUN                                    => substitution as \$\(slurm-miso once
a=1; echo $a > f; RUN                                   => only that command .* variables exported
RUN $SECONDS                                            => do without it
[ -z "$SLURM_RESTART_COUNT" ] && module load a; RUN     => SLURM_RESTART_COUNT
RUN | tee rows                                          => use `tee -a`
RUN |& tee -a log > copy                                => use >>
RUN | gzip >> rows.gz                                   => start afresh
RUN > log-$(date +%s)                                   => `date`
srun RUN > rows                                         => use >>
srun -o rows RUN                                        => open-mode=append
srun -n 2 RUN                                           => several tasks
RUN < input                                             => standard input
cat input | RUN                                         => standard input
score=$(RUN)                                            => would lose
RUN a; RUN b                                            => give it a --stage
while true; do RUN; done                                => give it a --stage
slurm-miso run --stage a -- x; cp m a; RUN              => runs `cp`
for s in 1 2; do slurm-miso run --stage $s -- x; mv m $s; done => runs `mv`
source missing.sh; RUN                                  => cannot read
source clean.sh; RUN                                    => line 1 of clean.sh runs `rm`
bash inner.sh $RANDOM                                   => RANDOM
eval "$(slurm-miso once -- cat commands)"; RUN          => cannot see
$PREPARE; RUN                                           => cannot tell
echo() { rm x; }; echo; RUN                             => runs `rm`
bash again.sh; RUN                                      => too often
if then; RUN                                            => cannot follow
python train.py                                         => never calls
slurm-miso run -- make model                            => runs `make`
slurm-miso run -- timeout 1h python train.py            => runs `timeout`
slurm-miso run -- zsh train.sh                          => zsh
slurm-miso run -- bash two.sh                           => line 1 of two.sh starts the first of several programs
slurm-miso run -- apptainer exec i.sif bash two.sh      => several programs
slurm-miso run -- sh -c 'rm -f rows; python train.py'   => line 1 of the text of `sh -c` runs `rm`
slurm-miso run -- sh -c 'python train.py > rows'        => use >>
slurm-miso run -- sh -c '[ -e m ] || python train.py'   => tests a file
slurm-miso run -- bash -c 'python train.py $RANDOM'     => RANDOM
slurm-miso run --signal USR1 -- sh -c './sim; mv a b'   => has only saved .*\|\| exit
slurm-miso run --signal USR1 -- bash -ec './sim | tee -a log; mv a b' => has only saved
slurm-miso run --signal USR1 -- bash -c './sim || touch failed' => has only saved
slurm-miso run --signal USR1 -- srun -n2 ./sim          => several tasks
"""


@pytest.mark.parametrize(
    ("script", "reason"), [tuple(map(str.strip, line.split("=>"))) for line in UNSAFE.strip().split("\n")]
)
def test_an_unsafe_script_is_pinned_with_a_reason_that_fits_in_explain(script, reason, host):
    found = reasons(script, host)
    assert found and re.search(reason, found[0]), found
    assert len(found[0].replace("job.sh", "the batch script")) <= 200


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("#!/usr/bin/env bash\nRUN \\\n  --fast\nthis is ( not shell", None),
        ("#!/bin/sh\n# This script was created by sbatch --wrap.\n\nRUN\n", None),
        ("#!/bin/bash\ncat <<END\nOn $(hostname)\nEND\nRUN\n", None),
        ("#!/bin/bash\ncat <<END\n`rm x`\nEND\nRUN\n", "line 2"),
        ("#!/bin/bash\ncat > config <<END\nlr: 1\nEND\nRUN\n", "would empty a file"),
        ("#!/bin/bash\necho a | cat | cat\nrm x > /dev/null\nRUN\n", "line 3 of job.sh runs `rm`"),
        ("#!/bin/bash\nenv | grep SLURM | sort  # for the log\nRUN > out\n", None),
        ("#!/bin/tcsh\nRUN\n", "does not name bash or sh"),
        ("#!/usr/bin/env python\nimport os\nos.system('RUN')\n", "does not name bash or sh"),
    ],
)
def test_whole_files(script, reason, host):
    found = reasons(script, host)
    assert reason in found[0] if reason else not found


def test_a_login_shell_reads_the_profile(host):
    assert not reasons("#!/bin/bash -l\nRUN", host)
    host.environment["HOME"] += "/noisy"
    assert "line 1 of .bash_profile uses the output of `date`" in reasons("#!/bin/bash -l\nRUN", host)[0]


STOCK_BASHRC = """
if [ -d ~/.bashrc.d ]; then
    for rc in ~/.bashrc.d/*; do
        if [ -f "$rc" ]; then
            . "$rc"
        fi
    done
fi
unset rc
"""


def test_the_files_of_bashrc_d_are_judged(host, tmp_path):
    (tmp_path / ".bashrc").write_text(STOCK_BASHRC)
    folder, script = tmp_path / ".bashrc.d", ". ~/.bashrc; RUN"
    assert not reasons(script, host)
    folder.mkdir()
    assert not reasons(script, host)
    (folder / "aliases").write_text("alias ll='ls -l'\nexport EDITOR=vi\n")
    (folder / ".hidden").write_text("rm x\n")
    assert not reasons(script, host)
    assert str(folder / "aliases") in walk_batch_script(f"#!/bin/bash\n. ~/.bashrc; {RUN}", [], host).starts[0].files
    (folder / "clean").write_text("rm x\n")
    assert "line 1 of clean runs `rm`" in reasons(script, host)[0]


def test_a_guard_pins_once_its_file_has_been_moved(host, tmp_path, monkeypatch):
    text = f"#!/bin/bash\n[ -f settings.sh ] || exit 1\nslurm-miso once -- mv settings.sh used\n{RUN}\n"
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setenv("SLURM_MISO_WORK_DIR", host.work_dir)
    monkeypatch.setattr(check, "batch_script_of", lambda _: SimpleNamespace(text=text, arguments=[]))
    spec = SimpleNamespace(stage="", command=["python", "train.py"], signal=None, saved_exit=75, rerunnable=False)
    journal = SimpleNamespace(times_of_calls=list)
    assert not check.check(spec, 0, journal).problem
    (tmp_path / "settings.sh").rename(tmp_path / "used")
    assert "line 2 of the batch script would end the next run" in check.check(spec, 0, journal).problem.reason


def test_each_call_is_judged_by_what_precedes_it(host):
    script = """#!/bin/bash
        . ./settings.sh
        slurm-miso run --stage draw -- python t.py $RANDOM
        slurm-miso run --stage a -- python t.py
        cp model first
        slurm-miso run --stage b -- python t.py"""
    findings = walk_batch_script(script, [], host)

    def verdict(stage, earlier_calls=0):
        return verdict_on_call(findings, stage, earlier_calls, ["python", "t.py"])

    assert (verdict("draw").problem.line.number, verdict("b").problem.line.text) == (3, "cp model first")
    assert (verdict("a").problem, verdict("a").files) == (None, (f"{host.work_dir}/settings.sh",))
    for unseen in (verdict("c"), verdict("a", earlier_calls=1)):
        assert "does not start this `slurm-miso run`" in unseen.problem.reason


def test_a_reason_does_not_show_others_the_line(host):
    (problem,) = problems_of(f"#!/bin/bash\nwandb login s3cret\n{RUN}", "job.sh", None, host)
    assert "s3cret" in problem.quotation and "s3cret" not in problem.reason


def test_a_shell_script_that_catches_the_signal_is_its_own_promise(host):
    words, scope = [Value(str(WRAPPERS / "count.sh"))], Scope(host, Value(host.work_dir), [])
    assert not verdict_on_command(words, scope, signal.SIGUSR1, 75).problem


@pytest.mark.parametrize("example", sorted(WRAPPERS.glob("*.sbatch")), ids=lambda path: path.name)
def test_the_examples_pass(example):
    assert not problems_of(example.read_text(), example.name, None, Host(dict(os.environ), str(WRAPPERS)))


def test_rehearse_judges_a_batch_script_and_runs_nothing(tmp_path):
    (tmp_path / "job.sh").write_text(f"#!/bin/bash\n#SBATCH --gres=mig\ntouch ran\n{RUN}\n")
    done = miso("rehearse", "job.sh", cwd=tmp_path)
    assert (
        done.returncode == 1 and "line 3 of job.sh runs `touch`" in done.stdout and "      touch ran\n" in done.stdout
    )
    (tmp_path / "job.sh").chmod(0o755)
    (pin,) = json.loads(miso("rehearse", "--json", "./job.sh", cwd=tmp_path).stdout)["pins"]
    assert (pin["line"], pin["text"], pin["fix"]) == (3, "touch ran", "put `slurm-miso once --` before it")
    assert not (tmp_path / "ran").exists()


def test_rehearse_reads_the_number_of_tasks_from_the_script(tmp_path):
    (tmp_path / "job.sh").write_text(f"#!/bin/bash\n#SBATCH -N1 --ntasks=4\nsrun {RUN}\n")
    assert "several tasks" in miso("rehearse", "job.sh", cwd=tmp_path).stdout


@pytest.mark.parametrize(
    ("encoding", "newline", "note"),
    [("latin-1", "\n", ""), ("utf-8", "\r\n", "DOS"), ("utf-8-sig", "\n", "order mark")],
)
def test_a_script_gets_the_same_verdict_however_it_was_saved(tmp_path, encoding, newline, note):
    script = f"#!/bin/bash\n# Zoë's job\necho démarré\n{sys.executable} -m slurm_miso run \\\n  -- python train.py\n"
    (tmp_path / "job.sh").write_text(script, encoding=encoding, newline=newline)
    found = json.loads(miso("rehearse", "job.sh", "--json", cwd=tmp_path).stdout)
    assert found["verdict"] == "ready" and note in "".join(found["notes"])


@pytest.mark.parametrize(("old", "new", "note"), [("\n", "\r", "carriage returns"), (" ", "\xa0", "no-break spaces")])
def test_rehearse_names_characters_that_the_shell_would_misread(tmp_path, old, new, note):
    (tmp_path / "job.sh").write_bytes(f"#!/bin/bash\n{RUN}\n".replace(old, new).encode())
    done = miso("rehearse", "job.sh", cwd=tmp_path)
    assert done.returncode == 1 and note in done.stdout

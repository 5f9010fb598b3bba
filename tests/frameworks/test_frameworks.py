"""Real PyTorch, Lightning, Transformers, submitit and GROMACS, on the CPU, resized by real Slurm."""

import re
import subprocess
import sys

import pytest

from tests.helpers import WHOLE, WRAPPERS, miso, wait_for

pytestmark = [pytest.mark.frameworks, pytest.mark.slurm, pytest.mark.timeout(600)]
TORCHRUN = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2 --max-restarts=1"


def resize_twice(cluster, job):
    def is_working_on(is_whole):
        before = wait_for(
            lambda: (it := cluster.job(job))["batches_per_s"] and (it["profile"] == WHOLE) == is_whole and it, 200
        )
        wait_for(lambda: cluster.job(job)["batches"] > before["batches"])

    is_working_on(True)
    cluster.occupy("neighbour")
    is_working_on(False)
    cluster.release("neighbour")
    assert cluster.ended(job, 300) == "COMPLETED"
    assert cluster.field(job, "RestartCnt") == "2"


@pytest.fixture
def cluster(start_cluster):
    # miso grows a job back whatever a restart costs, and these slices are no slower than the whole GPU.
    cluster = start_cluster(settings={"policy": "miso", "save_timeout_s": 120, "measure_s": 1000})
    cluster.environment |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    return cluster


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param("{}/torch_train.py --epochs=15", id="PyTorch"),
        pytest.param("{}/torch_train.py --epochs=15 --workers=2", id="DataLoader workers"),
        pytest.param(TORCHRUN + " {}/torch_train.py --epochs=30", id="torchrun"),
        pytest.param("{}/lightning_train.py --epochs=15", id="Lightning"),
        pytest.param("{}/trainer_train.py --epochs=15", id="Trainer"),
    ],
)
def test_a_twice_resized_job_ends_with_the_weights_of_an_undisturbed_run(cluster, arguments):
    words = arguments.format(WRAPPERS).split()
    job = cluster.run("sbatch", "--parsable", "--ntasks=1", WRAPPERS / "python.sbatch", *words).stdout.strip()
    resize_twice(cluster, job)
    (cluster.directory / "alone").mkdir()
    alone = cluster.run("python", *words, "--step-s=0", cwd=cluster.directory / "alone").stdout
    assert re.findall("finished; weights .*", cluster.log(job)) == re.findall("finished; weights .*", alone) != []


@pytest.mark.core
@pytest.mark.parametrize("script", ["torch_train.py", "lightning_train.py", "trainer_train.py"])
def test_rehearsal(tmp_path, script):
    done = miso("rehearse", sys.executable, WRAPPERS / script, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr


EVERY_STEP = """
import os, signal, sys, torch
from tqdm import tqdm
from slurm_miso.job.torch import epochs
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Dropout(0.3), torch.nn.Linear(1, 1))
optimizer, counts = torch.optim.SGD(model.parameters(), 0.1, 0.9), {"seen": 0}
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
loader = torch.utils.data.DataLoader(torch.rand(6, 1), 2, shuffle=True, generator=torch.Generator().manual_seed(1))
for epoch, loader in epochs(2, loader, model, optimizer, schedule, counts):
    schedule.step()
    for number, batch in enumerate(tqdm(loader, disable=True) if epoch else loader, 1):
        (number * model(batch)).square().sum().backward()
        counts["seen"] += 1
        if counts["seen"] % 2 == 0:
            optimizer.step(), optimizer.zero_grad()
        if "SLURM_MISO_SOCKET" in os.environ:
            os.kill(os.getpid(), signal.SIGUSR1)
print([it.tolist() for it in model.parameters()], counts)
"""


def test_pytorch_resumes_exactly_from_every_batch_even_between_accumulations(stage):
    wrapper = stage.start(sys.executable, "-W", "ignore", "-c", EVERY_STEP)
    stage.resume_until_it_ends()
    alone = subprocess.check_output([sys.executable, "-c", EVERY_STEP], text=True)
    assert wrapper.returncode == 0 and alone in stage.printed
    assert stage.log.count("resuming on the same slice") == 5


def test_a_second_model_in_one_program_does_not_load_the_firsts_checkpoint(stage):
    second = "\nprint('second', len([it for _, each in epochs(2, range(3), torch.nn.Linear(5, 5)) for it in each]))"
    wrapper = stage.start(sys.executable, "-W", "ignore", "-c", EVERY_STEP + second)
    stage.resume_until_it_ends()
    assert wrapper.returncode == 0 and "second 6" in stage.printed


def test_submitit(cluster):
    with cluster.spawn("python", WRAPPERS / "submitit_launch.py", 600, stdout=subprocess.PIPE) as launcher:
        resize_twice(cluster, launcher.stdout.readline().strip())
        assert launcher.stdout.read().splitlines()[-1] == str(sum(range(600)))


def test_gromacs(cluster):
    here = cluster.directory
    cluster.run("gmx", "solvate", "-cs", "spc216.gro", "-box", 2.2, "-o", "water.gro")
    molecules = int((here / "water.gro").read_text().splitlines()[1]) // 3
    includes = '#include "oplsaa.ff/forcefield.itp"\n#include "oplsaa.ff/spc.itp"'
    (here / "water.top").write_text(f"{includes}\n[ system ]\nwater\n[ molecules ]\nSOL {molecules}\n")
    (here / "md.mdp").write_text("nsteps = 30000\ndt = 0.001\nnstenergy = 1000\ncoulombtype = reaction-field\n")
    cluster.run("gmx", "grompp", "-f", "md.mdp", "-c", "water.gro", "-p", "water.top", "-o", "md.tpr", "-maxwarn", 2)
    job = cluster.run("sbatch", "--parsable", WRAPPERS / "gromacs.sbatch", "md").stdout.strip()
    resize_twice(cluster, job)
    assert cluster.log(job).count("continuing from step") == 2
    cluster.run("gmx", "energy", "-f", "md.edr", "-o", "energy.xvg", input="Potential\n")
    times_ps = [
        float(line.split()[0]) for line in (here / "energy.xvg").read_text().splitlines() if line[0] not in "#@"
    ]
    assert [at for at in times_ps if at.is_integer()] == list(range(31))


@pytest.mark.parametrize("script", ["lightning_train.py", "trainer_train.py"])
def test_a_save_at_the_edge_of_an_epoch_resumes_exactly(stage, script):
    """The signal comes near the end of an epoch, in its last batch, and in the first batch of another."""
    signalling = f"""
import os, runpy, signal, sys
from slurm_miso import job
advance, sys.argv[:] = job.advance, ["train", "--epochs=3", "--step-s=0", "--workers=1"]
def advance_and_signal():
    advance()
    if job._session.batches in (38, 40, 81):
        os.kill(os.getpid(), signal.SIGUSR1)
job.advance = advance_and_signal
sys.path.insert(0, {str(WRAPPERS)!r})
runpy.run_path({str(WRAPPERS / script)!r})"""
    wrapper = stage.start(sys.executable, "-c", signalling)
    stage.resume_until_it_ends()
    plain = [sys.executable, WRAPPERS / script, "--epochs=3", "--step-s=0", "--workers=1"]
    alone = subprocess.check_output(plain, text=True, cwd=stage.directory).splitlines()[-1]
    assert wrapper.returncode == 0 and alone.startswith("finished") and alone in stage.printed
    assert stage.log.count("resuming on the same slice") == 3

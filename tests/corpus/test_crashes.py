"""Trainings that save as they go, die without warning, and are started again."""

import re
import shutil
import subprocess
import sys
from contextlib import closing

import pytest

from tests.corpus.comparison import files_in
from tests.corpus.test_resuming import TORCHRUN
from tests.helpers import ROOT
from tests.stage import Stage

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(600)]
PROGRAMS = ROOT / "tests/programs/long"


def outcome(directory, arguments, deaths, *options):
    with closing(Stage(directory)) as stage:
        stage.environment |= {"SLURM_MISO_CHECKPOINTS": str(directory / "private"), "HF_HUB_OFFLINE": "1"}
        stage.environment["PYTHONDONTWRITEBYTECODE"] = "1"
        for run, step in enumerate((*deaths, None)):
            stage.environment |= {"SLURM_MISO_RUN": str(run), "DIE_AT": str(step), "STEP_S": "0.01" if step else "0"}
            status = stage.start(*options, sys.executable, *arguments, within=["setsid"]).wait()
            assert (status == 0) == (step is None), stage.log[-5000:]
        assert stage.log.count("resumed at batch") == len(deaths)
        return re.findall("RESULT.*", stage.log), files_in(directory)


@pytest.mark.parametrize("program", ["by_hand.py", "with_lightning.py", "with_trainer.py"])
def test_a_training_that_dies_twice_ends_as_an_undisturbed_one(tmp_path, program):
    crashed, plain = (shutil.copytree(PROGRAMS, tmp_path / name) for name in ("crashed", "plain"))
    printed = subprocess.check_output([sys.executable, "-B", program], cwd=plain, text=True)
    result, files = outcome(crashed, [program], (61, 136), "--save-every=1s")
    assert (result, files) == (re.findall("RESULT.*", printed), files_in(plain))


TWO_RANKS = """
import os, pace, torch
from network import layers, weights
from slurm_miso.job.torch import steps
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(layers())
optimizer = torch.optim.Adam(model.parameters())
torch.manual_seed(rank := torch.distributed.get_rank())
for step in steps(100, model, optimizer):
    pace.step(step)
    optimizer.zero_grad(); (loss := model(torch.randn(4, 4)).square().mean()).backward(); optimizer.step()
    with open(f"losses{rank}.csv", "a") as table:
        print(step, loss.item(), file=table)
print(f"RESULT {weights(model)}\\n", end="")
"""


def test_two_ranks_save_together_as_they_go(tmp_path):
    outcomes = []
    for name, deaths, interval in (("crashed", [80], "0.5s"), ("plain", [], "never")):
        directory = shutil.copytree(PROGRAMS, tmp_path / name)
        (directory / "ranks.py").write_text(TWO_RANKS)
        outcomes.append(outcome(directory, [*TORCHRUN, "ranks.py"], deaths, f"--save-every={interval}"))
    assert outcomes[0] == outcomes[1] and len(outcomes[0][0]) == 2

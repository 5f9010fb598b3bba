"""What a loop changes in its process, outside any variable."""

import pytest

from tests.corpus.comparison import run

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(600)]
PROGRAM = """
import gzip, os, torch
from slurm_miso.job.torch import steps

model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 1.0)
scheduler = None
for step in steps(8, model, optimizer):
    optimizer.step()
    if scheduler:
        scheduler.step()
    if step == 1:
        os.environ["PHASE"] = "second"
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        with gzip.open("log.gz", "at") as closed:
            closed.write("a")
    if step == 4:
        os.chdir("..")
print("RESULT", os.environ["PHASE"], optimizer.param_groups[0]["lr"])
"""


def test_a_variable_and_a_late_scheduler_are_carried_and_another_directory_pins(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    asked = run(tmp_path / "asked", tmp_path / "train.py", save_at=(3, 6))
    assert (asked.resumes, asked.result) == (1, [f"RESULT second {0.5**6}"])
    assert "changed its working directory" in asked.pinned_because

"""Our checkpoints keep out of the way of a colleague's, and of Lightning's own."""

import os
import sys

import pytest

from tests.helpers import WHOLE, assert_each_step_ran_once, stepper, steps_of, text_of, wait_for

pytestmark = [pytest.mark.frameworks, pytest.mark.slurm, pytest.mark.timeout(600)]

TORCH = """
import os, sys, torch
from slurm_miso.job.torch import steps
for step in steps(4, torch.nn.Linear(1, 1)):
    os.write(1, f"step {step}\\n".encode())  # in one write, as the wrapper shares the log
"""


@pytest.mark.skipif(os.geteuid(), reason="only root has users")
def test_colleagues_who_share_a_folder_and_a_run_id_have_checkpoints_of_their_own(cluster):
    (project := cluster.directory / "project").mkdir()
    project.chmod(0o777)
    (project / "train.py").write_text(TORCH)
    for user in (1, 2):
        script = f"""umask 022; export SLURM_MISO_RUN_ID=baseline SLURM_MISO_SAVE_AT=2 HOME=$PWD
        slurm-miso run --stage own -- {stepper(f"of-{user}", "--steps=4")}
        slurm-miso run --stage adapted -- {sys.executable} train.py"""
        job = cluster.submit(script, f"--chdir={project}", f"--output={user}.log", gres="mig:5gb", user=user)
        assert cluster.ended(job, 200) == "COMPLETED"
        assert [step for step, _ in steps_of(project, f"of-{user}")] == [0, 1, 2, 3]
        assert [line for line in text_of(project / f"{user}.log").splitlines() if line.startswith("step")] == [
            f"step {step}" for step in range(4)
        ]
        assert (project / f".slurm-miso-{user}/checkpoints/baseline/adapted/torch.pt").stat().st_uid == user
    assert (project / "checkpoints/baseline/own/done").stat().st_uid == 1
    assert (project / ".slurm-miso-2/programs/baseline/own/done").stat().st_uid == 2


LIGHTNING = """
import os, time, torch, lightning
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)
    def training_step(self, batch):
        with open("a.steps", "a") as steps:
            print(self.global_step, os.environ["SLURM_MISO_PROFILE"], os.environ["SLURM_MISO_RUN"], file=steps)
        time.sleep(0.05)
        self.trainer.should_stop = os.path.exists("a.stop")
        return self.layer(batch).square().mean()
trainer = lightning.Trainer(max_epochs=5000, logger=False, enable_progress_bar=False, enable_checkpointing=False)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(5, 4)))
"""


def test_lightning_requeues_a_resized_job_itself_and_goes_on_from_its_own_checkpoint(cluster):
    def steps_in(run):
        rows = [line.split() for line in text_of(cluster.directory / "a.steps").split("\n")[:-1]]
        return [int(step) for step, _, number in rows if int(number) == run]

    (cluster.directory / "train.py").write_text(LIGHTNING)
    job = cluster.submit(f"srun slurm-miso run -- {sys.executable} train.py", "--time=30", "--ntasks=1")
    cluster.await_profile("a", WHOLE.__eq__)
    cluster.run("slurm-miso", "resize", job, "3g")
    wait_for(lambda: len(steps_in(1)) > 20)
    assert_each_step_ran_once(cluster.directory, "a")
    cluster.run("scancel", "--signal=USR1", job)

    def has_restarted():
        cluster.run("scontrol", "update", f"job={job}", "StartTime=now", check=False)
        return steps_in(2)

    assert wait_for(has_restarted, 200)[0] >= steps_in(1)[20]
    cluster.run("slurm-miso", "resize", job, "4g")
    assert wait_for(lambda: steps_in(3))[0] == steps_in(2)[-1] + 1
    cluster.release("a")
    assert cluster.ended(job) == "COMPLETED"

"""A resume under the real wrapper: the memory that it needs, and when it must stop."""

import re
import sys
import threading
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest

from tests.corpus.comparison import run
from tests.helpers import text_of
from tests.stage import Stage

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(600)]

HEAVY = """
import os, re, sys, torch, torch._dynamo
adapter = sys.argv[1]
if adapter == "lightning":
    import pytorch_lightning as pl
elif adapter == "trainer":
    from transformers import Trainer, TrainingArguments
print("START", os.getpid(), re.search(r"RssAnon:\\s+(\\d+)", open("/proc/self/status").read())[1], flush=True)

class Model(pl.LightningModule if adapter == "lightning" else torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(16)))
    def forward(self, x):
        return {"loss": self.layers(x).square().mean()}
    def training_step(self, batch):
        return self(**batch)["loss"]
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

model, rows = Model(), [{"x": torch.ones(1024)}] * 3
loader = torch.utils.data.DataLoader(rows)
if adapter == "lightning":
    pl.Trainer(max_epochs=2, logger=False, enable_checkpointing=False).fit(model, loader)
elif adapter == "trainer":
    settings = TrainingArguments("out", num_train_epochs=2, per_device_train_batch_size=1, save_strategy="no")
    Trainer(model, settings, train_dataset=rows).train()
else:
    from slurm_miso.job.torch import epochs
    optimizer = model.configure_optimizers()
    for epoch, loader in epochs(2, loader, model, optimizer):
        for batch in loader:
            optimizer.zero_grad(); model(**batch)["loss"].backward(); optimizer.step()
"""


@contextmanager
def peaks_of_each_start(log):
    """In KiB of anonymous memory above the imports. The CPU stands for the device, which holds no page of a file."""
    peaks, is_over = {}, threading.Event()

    def sample():
        while not is_over.wait(0.005):
            for pid, first in re.findall(r"START (\d+) (\d+)\n", text_of(log))[-1:]:
                with suppress(OSError, TypeError):  # it has ended
                    used = int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
                    peaks[pid] = max(peaks.get(pid, 0), used - int(first))

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield peaks
    finally:
        is_over.set()
        sampler.join()


@pytest.mark.parametrize("adapter", ["torch", "lightning", "trainer"])
def test_a_save_and_a_resume_need_no_more_memory_than_training(tmp_path, adapter):
    """The second start resumes inside an epoch, and the third between two."""
    (tmp_path / "train.py").write_text(HEAVY)
    with peaks_of_each_start(tmp_path / "run/log") as peaks:
        run(tmp_path / "run", tmp_path / "train.py", adapter, save_at=(2, 3), MALLOC_MMAP_THRESHOLD_="65536")
    print("peaks in MiB:", [peak >> 10 for peak in peaks.values()])
    first, *resumed = peaks.values()
    weights_gradients_and_moments = 4 * 16 * 4096
    assert first < 1.3 * weights_gradients_and_moments
    assert len(resumed) == 2 and max(resumed) < 1.15 * first


DIFFERING = """
import os, torch
from slurm_miso.job.torch import epochs
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
is_last_rank = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
other = os.environ["DIFFERS"].split() if os.environ["SLURM_MISO_HAS_SAVED"] and is_last_rank else []
log = open(f"losses{os.environ.get('RANK', '')}.txt", "w")
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.5 if "momentum" in other else 0.9)
table = torch.arange(4.0).flip(0) if "table" in other else torch.arange(4.0)
records = [{"label": "records" in other and n == 1500} for n in range(2000)]
loader = torch.utils.data.DataLoader([0.0, 1.0, 2.0, 4.0 if "rows" in other else 3.0])
workers, process = 2 if other else 8, os.getpid()
for epoch, loader in epochs(3 if "epochs" in other else 2, loader, model, optimizer):
    for batch in loader:
        model(batch.float()).sum().backward(); optimizer.step()
        print(epoch, batch.item(), file=log)
print(f"RESULT {epoch}")
"""
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")


def resume_with(directory, differs, launcher=()):
    (directory / "train.py").write_text(DIFFERING)
    with closing(Stage(directory)) as stage:
        stage.environment |= {"SLURM_MISO_SAVE_AT": "2", "SLURM_MISO_CHECKPOINTS": str(directory / "private")}
        stage.environment |= {"DIFFERS": differs, "OMP_NUM_THREADS": "1"}
        wrapper = stage.start(sys.executable, *launcher, "train.py")
        stage.resume_until_it_ends()
    return wrapper.returncode, stage.log


@pytest.mark.parametrize(
    ("differs", "names"),
    [
        ("momentum table records", ["`optimizer.param_groups[0]['momentum']`", "`table`", "`records`"]),
        ("rows", ["`loader.dataset`"]),
        ("epochs", ["the loop is now over range(0, 3)"]),
    ],
)
def test_a_resumed_run_that_differs_stops_with_its_files_and_its_checkpoint(tmp_path, differs, names):
    status, log = resume_with(tmp_path, differs)
    assert status != 0 and "RESULT" not in log and all(name in log for name in names)
    assert (tmp_path / "losses.txt").read_text() == "0 0.0\n0 1.0\n"
    assert (tmp_path / "private/7-1/torch.pt").exists()


@pytest.mark.parametrize("launcher", [(), TORCHRUN], ids=["one process", "torchrun"])
def test_numbers_that_follow_the_slice_or_the_process_may_differ(tmp_path, launcher):
    status, log = resume_with(tmp_path, "nothing", launcher)
    assert status == 0 and "RESULT 1" in log and "on the same slice" in log


def test_all_ranks_stop_when_one_differs(tmp_path):
    status, log = resume_with(tmp_path, "table", TORCHRUN)
    assert status != 0 and "RESULT" not in log and "`table`" in log
    assert [(tmp_path / f"losses{rank}.txt").read_text() for rank in range(2)] == ["0 0.0\n0 1.0\n"] * 2


def test_a_new_job_may_continue_a_checkpoint_for_more_epochs(tmp_path):
    program = DIFFERING.replace('os.environ["SLURM_MISO_HAS_SAVED"] and ', "")
    (tmp_path / "train.py").write_text(program)
    checkpoints = {"SLURM_MISO_CHECKPOINTS": str(tmp_path / "private")}
    run(tmp_path / "first", tmp_path / "train.py", save_at=(2,), DIFFERS="", **checkpoints)
    for marker in (tmp_path / "private/7-1").glob(".claimed*"):
        marker.unlink()
    second = run(tmp_path / "second", tmp_path / "train.py", DIFFERS="epochs momentum", **checkpoints)
    assert second.result == ["RESULT 2"] and second.files["losses.txt"].startswith(b"0 2.0\n")


EPOCH_START = """
import os, subprocess, numpy, torch
from slurm_miso.job.torch import epochs
model, phase, total = torch.nn.Linear(1, 1), numpy.zeros(2), 0
for epoch, loader in epochs(3, range(3), model):
    {}
    for batch in loader:
        total += batch * phase[0] + 1
        if epoch == 2 and batch > 0:
            import late
            late.calls.append(batch)
print("RESULT", total, late.calls)
"""


@pytest.mark.parametrize("line", ["phase[:] = 1 - phase", "subprocess.run('echo epoch >>starts.txt', shell=True)"])
def test_the_lines_that_start_an_epoch_take_effect_once(tmp_path, line):
    (tmp_path / "train.py").write_text(EPOCH_START.format(line))
    (tmp_path / "late.py").write_text("calls = []\n")
    undisturbed = run(tmp_path / "undisturbed", tmp_path / "train.py")
    resized = run(tmp_path / "resized", tmp_path / "train.py", save_at=(4, 8))
    assert resized.resumes > 0 and (resized.result, resized.files) == (undisturbed.result, undisturbed.files)


def test_a_simulator_that_cannot_be_seen_into_pins_the_job_before_any_save_is_asked_for(tmp_path):
    program = "import ctypes\nsimulator = ctypes.CDLL(None)\n" + EPOCH_START.format("pass")
    (tmp_path / "train.py").write_text(program)
    (tmp_path / "late.py").write_text("calls = []\n")
    outcome = run(tmp_path / "run", tmp_path / "train.py")
    assert "`simulator` is a C library" in outcome.pinned_because and outcome.result


CURRICULUM = """
import pytorch_lightning as pl, torch

class Data(pl.LightningDataModule):
    def collate(self, rows):
        return torch.stack(rows) * (1 + self.trainer.current_epoch)
    def train_dataloader(self):
        return torch.utils.data.DataLoader(list(torch.rand(8, 2)), 2, shuffle=True, collate_fn=self.collate)

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
    def training_step(self, batch):
        self.log("loss", loss := self.layer(batch).square().mean(), on_epoch=True)
        return loss
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

model = Model()
pl.Trainer(max_epochs=3, logger=False, enable_checkpointing=False).fit(model, Data())
print("\\nRESULT", model.layer.weight.tolist())
"""


def test_a_loader_that_reads_the_trainers_state_is_resumed(tmp_path):
    (tmp_path / "train.py").write_text(CURRICULUM)
    undisturbed = run(tmp_path / "undisturbed", tmp_path / "train.py")
    resized = run(tmp_path / "resized", tmp_path / "train.py", save_at=(6,))
    assert (resized.pinned_because, resized.resumes, resized.result) == ("", 1, undisturbed.result)

"""Runs a program under the real wrapper, undisturbed or with saves at given batches, and reads all that it left."""

import json
import re
import sys
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from tests.stage import Stage

PROGRAMS = Path(__file__).parent / "programs"


@dataclass
class Outcome:
    result: list
    files: dict
    resumes: int
    pinned_because: str
    log: str


def run(directory, *arguments, save_at=(), python=sys.executable, **variables):
    """The seed stands for the luck of the first start. A resumed start must get the same luck from the checkpoint."""
    directory.mkdir(exist_ok=True)
    with closing(Stage(directory)) as stage:
        stage.environment |= {"SLURM_MISO_SAVE_AT": ",".join(map(str, save_at)), "OMP_NUM_THREADS": "1"}
        stage.environment |= {"HF_HUB_OFFLINE": "1", "SLURM_MISO_CHECKPOINTS": str(directory / "private"), **variables}
        first_start_only = '[ -e .began ] || export SLURM_MISO_SEED=7; : >.began; exec "$@"'
        wrapper = stage.start("--rerunnable", "sh", "-c", first_start_only, "sh", python, *arguments)
        stage.resume_until_it_ends()
        assert wrapper.returncode == 0, stage.log[-5000:]
        log, printed, pinned_because = stage.log, stage.printed, stage.report().pinned_because
    result = re.findall("RESULT.*", printed)
    return Outcome(result, files_in(directory), log.count("on the same slice"), pinned_because, log)


def files_in(directory):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    found, boards, times = {}, set(), {}

    def numbered(time):
        """A second folder that is named by the clock gets another number, and so is a difference."""
        return f"TIME{times.setdefault(time[0], len(times))}"

    for file in sorted(directory.rglob("*")):
        name = re.sub(r"(?<=runs/)[^/]+|(?<=outputs/)[^/]+/[^/]+", numbered, str(file.relative_to(directory)))
        if not file.is_file() or Path(name).parts[0] in ("spool", "private", "log") or "training_args" in name:
            continue
        if "tfevents" not in name:
            found[name] = _plain(_content(file), directory)
        elif file.parent not in boards:  # the event files of one folder are one run
            boards.add(file.parent)
            events = EventAccumulator(str(file.parent), purge_orphaned_data=False).Reload()
            tags = [tag for tag in events.Tags()["scalars"] if not _is_a_timing(tag)]
            scalars = {tag: [(it.step, it.value) for it in events.Scalars(tag)] for tag in tags}
            found.setdefault(str(Path(name).parent), []).append(scalars)
    return found


def _is_a_timing(name):
    return bool(re.search("runtime|per_second|preparation_time", str(name)))


def _content(file):
    import torch

    if file.suffix in (".pt", ".ckpt", ".pth"):
        return torch.load(file, weights_only=False)
    if file.name == "hydra.yaml" or file.suffix == ".log":
        return re.sub(r"\d{4}-\d\d-\d\d[ /][\d:,-]+", "TIME", file.read_text())
    return json.loads(file.read_text()) if file.suffix == ".json" else file.read_bytes()


def _plain(value, directory):
    """Comparable with ==, and with no trace of the folder that it ran in or of the time that it took."""
    if isinstance(value, dict):
        return {_plain(key, directory): _plain(it, directory) for key, it in value.items() if not _is_a_timing(key)}
    if isinstance(value, list | tuple):
        return [_plain(it, directory) for it in value]
    if isinstance(value, str):
        return value.replace(str(directory), "")
    return value.tolist() if hasattr(value, "tolist") else value

"""DeepBoot's table of GPUs in use."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from slurm_miso.simulator.published.loop import Log
from slurm_miso.tables.rows import save_rows


def write_usage(directory: Path, log: Log) -> None:
    columns = "time_s", "allocated_gpus", "working_gpus", "training_gpus", "inference_gpus"
    save_rows(directory / "gpu_usage.csv", columns, _rows(log))


def _rows(log: Log) -> Iterator[tuple[float, ...]]:
    """A row for each second at which something changes. A GPU that is restarting is allocated but not working."""
    changes: defaultdict[float, list[int]] = defaultdict(lambda: [0, 0, 0])
    for it in log.segments:
        gpus, kind = len(it.placement.workers), 2 if it.job.record.is_inference else 1
        for column, from_s in ((0, it.start_s), (kind, it.ready_s)):
            changes[from_s][column] += gpus
            changes[it.end_s][column] -= gpus
    levels = [0, 0, 0]
    for at_s in sorted(changes):
        levels = [level + change for level, change in zip(levels, changes[at_s], strict=True)]
        yield at_s, levels[0], levels[1] + levels[2], levels[1], levels[2]

"""Prints how a routed job that has exited with 0 really ended: `python -m slurm_miso.node.routed.ending DIR/JOB`.

The hook `routed_exit` runs this as root, and it becomes the job's owner before it opens any file of theirs.
"""

import os
import stat
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from slurm_miso.model.watched import RunEnd
from slurm_miso.node import job_environment
from slurm_miso.node.routed import notes, signs
from slurm_miso.node.routed.owner import become
from slurm_miso.script import rerun
from slurm_miso.script.host import Host

_END_BYTES = 1 << 22  # read at each end of a log
_CLOCK_SKEW_S = 60  # between the node and a file server


@dataclass(frozen=True)
class _Start:
    directory: str
    log_sizes: dict[str, int]
    script: str
    arguments: list[str]
    environment: dict[str, str]


def _read_start(path: Path) -> _Start:
    """See the hook `routed_start`."""
    directory, output, output_size, errors, errors_size, count, *rest = os.fsdecode(path.read_bytes()).split("\0")
    (script, *arguments), variables = rest[: int(count)], rest[int(count) :]
    environment = {name: value for name, _, value in (it.partition("=") for it in variables)}
    return _Start(directory, {output: int(output_size), errors: int(errors_size)}, script, arguments, environment)


def _written_since(path: str, size: int, since_s: float) -> str:
    with suppress(OSError), os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        status = os.fstat(file.fileno())
        if stat.S_ISREG(status.st_mode) and status.st_mtime >= since_s:
            file.seek(size if size <= status.st_size else 0)
            first = file.read(_END_BYTES)
            file.seek(max(file.tell(), status.st_size - _END_BYTES))
            return (first + file.read(_END_BYTES)).decode(errors="replace")
    return ""


def end_of(node_dir: Path, slurm_id: str, uid: int) -> RunEnd:
    noted, start_path = notes.read(node_dir, slurm_id), node_dir / f"{slurm_id}.start"
    if not noted:  # an earlier release has started the job
        return RunEnd.COMPLETED
    job_id, ticket = noted
    peak_mib = notes.peak_mib(node_dir, slurm_id)
    slice_mib = int(job_environment.read(node_dir, slurm_id)["SLURM_MISO_MEMORY_MIB"])
    become(uid)
    start = _read_start(start_path)
    host = Host(start.environment, start.directory)
    found = rerun.judge(host.read(start.script) or "", start.arguments, host)
    end = signs.end_by_peak(peak_mib, ticket.proved_peak_mib, slice_mib, hides_failure=found.hides_failure)
    if end is not RunEnd.COMPLETED:
        return end
    sizes = dict.fromkeys(found.logs, 0) | start.log_sizes
    began_s = start_path.stat().st_mtime - _CLOCK_SKEW_S
    own = (path for path in sizes if signs.is_own_log(path, job_id, slurm_id))
    outputs = [_written_since(path, sizes[path], began_s) for path in own]
    return signs.end_by_output(outputs, hides_failure=found.hides_failure)


if __name__ == "__main__":
    mine = Path(sys.argv[1])
    print(end_of(mine.parent, mine.name, int(os.environ["SLURM_JOB_UID"])))

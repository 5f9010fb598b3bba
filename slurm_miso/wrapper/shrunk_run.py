"""Decides from a job's logs whether it ran out of memory on a slice that we chose, and tells its owner.

The hook `routed_exit` runs this as root, and it becomes the job's owner before it opens any file of theirs:
`python -m slurm_miso.wrapper.shrunk_run JOB.env completed|failed MAY_REQUEUE`.
"""

import os
import pwd
import re
import stat
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from slurm_miso.wrapper.program.output import mentions_lack_of_memory, ran_out_of_memory

_LOG_BYTES = 1 << 22
_OTHER_FILE_BYTES = 1 << 16
_FILES_SEEN = 2000
_LOG_NAME = re.compile(r"[^.]*|.*\.(log|out|err|txt|stdout|stderr)(\.\d+)?")
_SLURMS_NAME = re.compile(r"slurm-[\d_]+\.out")
# A wrong guess only runs a failed job once more, so this is wider than what the wrapper accepts.
_ANY_LACK_OF_MEMORY = re.compile(
    r"out[ _-]?of[ _-]?(\w+ )?memory|\bOOM\b|(not enough|insufficient|no available) (\w+ ){0,2}memory"
    r"|cudaMalloc.{0,40}fail|free memory on device",
    re.IGNORECASE,
)
_NOT_THE_PROGRAMS = re.compile(r"(?m)^(slurm-miso:|srun: |.*slurmstepd|.*oom.kill).*$")  # Slurm's are about RAM


def _may_be_the_cause(text: str) -> bool:
    return mentions_lack_of_memory(text) or bool(_ANY_LACK_OF_MEMORY.search(_NOT_THE_PROGRAMS.sub("", text)))


def lacked_memory(
    logs: dict[Path, int], work_dir: Path, began_s: float, *, has_failed: bool, is_named: Callable[[Path], bool]
) -> bool:
    """`logs` has the size that each of Slurm's logs of the job had when the run began.

    The script may have redirected its program's output, so other new logs are read too. It can also go on after its
    program has died, so a job that has succeeded is checked as well, but not by logs that may be another job's.
    """
    shows_it = _may_be_the_cause if has_failed else ran_out_of_memory
    if any(shows_it(_tail(path, start, _LOG_BYTES)) for path, start in logs.items()):
        return True
    others = (path for path in _logs_written(work_dir, began_s) if path not in logs)
    return any(
        shows_it(_tail(it, 0, _OTHER_FILE_BYTES)) and (has_failed or is_named(it.relative_to(work_dir)))
        for it in others
    )


def is_named_by(job_ids: Iterable[str], script: str, log: Path) -> bool:
    """Whether the log's path has one of the job's numbers, or the script redirects output to exactly that path."""
    numbers = {name.rpartition("_")[2] for name in job_ids}
    target = rf"(>|tee( -a)?) *[\"']?(\./)?{re.escape(str(log))}(?![\w./-])"
    return not numbers.isdisjoint(re.findall(r"\d+", str(log))) or bool(re.search(target, script))


def _batch_script(slurm_id: str) -> str:
    command = "scontrol", "write", "batch_script", slurm_id, "-"
    return subprocess.run(command, capture_output=True, errors="replace", cwd="/").stdout


def _tail(path: Path, start: int, most_bytes: int) -> str:
    with suppress(OSError), os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        status = os.fstat(file.fileno())
        if stat.S_ISREG(status.st_mode):
            file.seek(max(start if start <= status.st_size else 0, status.st_size - most_bytes))
            return file.read(most_bytes).decode(errors="replace")
    return ""


def _logs_written(work_dir: Path, since_s: float) -> Iterator[Path]:
    paths = chain.from_iterable(work_dir.glob(pattern) for pattern in ("*", "*/*", "*/*/*"))
    for path in islice(paths, _FILES_SEEN):
        with suppress(OSError):
            if _LOG_NAME.fullmatch(path.name) and not _SLURMS_NAME.fullmatch(path.name):
                yield from [path] * (path.stat().st_mtime >= since_s)


def _message(profile: str, *, ran_out: bool, may_requeue: bool) -> str:
    if not ran_out:
        return (
            f"slurm-miso: the job failed on the {profile} slice that slurm-miso chose, with no sign of a lack of GPU "
            "memory. In case the slice was the cause, your next similar jobs get a whole GPU.\n"
        )
    outcome = "It is run again on a whole GPU" if may_requeue else "It may not be requeued, so submit it again"
    return (
        f"slurm-miso: the job ran out of GPU memory on the {profile} slice that slurm-miso chose. {outcome}, "
        "and similar jobs of yours are not given a slice again.\n"
    )


def _become(uid: int) -> None:
    if os.geteuid() != uid:
        user = pwd.getpwuid(uid)
        os.initgroups(user.pw_name, user.pw_gid)
        os.setgid(user.pw_gid)
        os.setuid(uid)


def main(env_file: str, end: str, may_requeue: str) -> None:
    variables = dict(re.findall(r"(?m)^export SLURM_MISO_(\w+)=(.*)$", Path(env_file).read_text()))
    uid = int(os.environ["SLURM_JOB_UID"])
    _become(uid)
    notes = Path(variables["SPOOL"], "jobs", f"{uid}.{variables['JOB']}")
    listing = notes / f"logs-{variables['RUN']}"  # from `routed_start`; the error output is last
    words = os.fsdecode(listing.read_bytes()).split("\0")[:-1]
    logs = {Path(path): int(size) for path, size in zip(words[1::3], words[2::3], strict=True)}
    slurm_id = os.environ["SLURM_JOB_ID"]
    ran_out = lacked_memory(
        *(logs, Path(words[0]), listing.stat().st_mtime),
        has_failed=end == "failed",
        is_named=lambda log: is_named_by((slurm_id, variables["JOB"]), _batch_script(slurm_id), log),
    )
    if ran_out or end == "failed":
        message = _message(variables["PROFILE"], ran_out=ran_out, may_requeue=may_requeue == "1")
        for path in [Path(words[-2]), *[notes / "rerun.txt"] * ran_out]:
            with suppress(OSError), path.open("a") as file:
                file.write(message)
    print("out of memory" if ran_out else end)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except (OSError, KeyError, ValueError, IndexError) as error:
        sys.exit(str(error))

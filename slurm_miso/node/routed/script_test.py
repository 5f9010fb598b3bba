"""Tests a running job's script as its owner: `python -m slurm_miso.node.routed.script_test UID JOB < SUBMISSION`."""

import os
import pwd
import sys
from contextlib import suppress

import msgspec
import psutil

from slurm_miso.model.job_kind import Submission
from slurm_miso.node.routed.owner import become
from slurm_miso.script import rerun
from slurm_miso.script.host import Host

_INTERPRETER_WORDS = 4


def main(uid: int, raw_id: str) -> None:
    submission = msgspec.json.decode(sys.stdin.buffer.read(), type=Submission)
    arguments, environment = _start_of(uid, raw_id)
    become(uid)
    found = rerun.judge(submission.script, arguments, Host(environment, submission.directory))
    sys.stdout.buffer.write(msgspec.json.encode(found.verdict))


def _start_of(uid: int, raw_id: str) -> tuple[list[str] | None, dict[str, str]]:
    """The arguments and variables with which the script began. The arguments are gone if it has used `exec`."""
    environment = {"HOME": pwd.getpwuid(uid).pw_dir, "PATH": os.defpath}
    ending = f"/job{raw_id.zfill(5)}/slurm_script"
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.uids().real != uid or not _is_of_job(its := process.environ(), raw_id):
                continue
            environment, words = its, process.cmdline()
            for index, word in enumerate(words[:_INTERPRETER_WORDS]):
                if word.endswith(ending):
                    return words[index + 1 :], environment
    return None, environment


def _is_of_job(environment: dict[str, str], raw_id: str) -> bool:
    node = os.environ.get("SLURMD_NODENAME")
    return environment.get("SLURM_JOB_ID") == raw_id and node in (None, environment.get("SLURMD_NODENAME"))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])

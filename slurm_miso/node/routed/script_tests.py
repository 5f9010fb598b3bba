"""Has the scripts of a node's jobs tested in the background, so that the watcher misses no sample."""

import logging
import os
import subprocess
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor

import msgspec

from slurm_miso.model.job_kind import Submission
from slurm_miso.model.script_verdict import ScriptVerdict

_SHARED_S = 60  # a file that the script sources may be edited
_TIMEOUT_S = 20
log = logging.getLogger(__name__)


class ScriptTests:
    def __init__(self) -> None:
        self._worker = ThreadPoolExecutor(max_workers=2)
        self._recent: dict[tuple[int, Submission], tuple[float, Future[ScriptVerdict | None]]] = {}

    def begin(self, submission: Submission, uid: int, raw_id: str) -> Future[ScriptVerdict | None]:
        """The result is None if the test could not be run. The tasks of an array share one test."""
        now_s = time.monotonic()
        self._recent = {key: it for key, it in self._recent.items() if it[0] > now_s - _SHARED_S}
        if (uid, submission) not in self._recent:
            self._recent[uid, submission] = now_s, self._worker.submit(_test, submission, uid, raw_id)
        return self._recent[uid, submission][1]


def _test(submission: Submission, uid: int, raw_id: str) -> ScriptVerdict | None:
    command = sys.executable, "-I", "-m", "slurm_miso.node.routed.script_test", str(uid), raw_id
    given = msgspec.json.encode(submission)
    try:
        done = subprocess.run(
            command,
            input=given,
            capture_output=True,
            cwd="/",
            timeout=_TIMEOUT_S,
            check=True,
            user=os.getuid(),  # the watcher may be acting as another user just now, to write to the spool
            group=os.getgid(),
        )
        return msgspec.json.decode(done.stdout, type=ScriptVerdict)
    except (OSError, subprocess.SubprocessError, msgspec.DecodeError) as error:
        log.warning("the script of job %s could not be tested: %s", raw_id, error)
        return None

"""`--continue`: whether the job gets another period of its time limit, and the requeue that begins one."""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path

from slurm_miso.errors import MisoError
from slurm_miso.slurm.own_job import OwnJobClient
from slurm_miso.wrapper.journal import Journal
from slurm_miso.wrapper.log import say
from slurm_miso.wrapper.program import processes

_CONFIG = "/etc/slurm-miso/slurm-miso.toml"
_RETRY_S = 5.0
_FOR_THE_DAEMON_S = 3.0


def allowed_by_site(wanted: int) -> int:
    """A site with no configuration sets no cap."""
    if wanted:
        from slurm_miso.config import load_config  # imported late, because every restart waits for imports

        with suppress(MisoError):
            return min(wanted, load_config(Path(os.environ.get("SLURM_MISO_CONF", _CONFIG))).max_continue)
    return wanted


class Periods:
    def __init__(self, journal: Journal, wanted: int) -> None:
        self._journal, self.wanted, self.allowed = journal, wanted, allowed_by_site(wanted)
        self.left = max(0, self.allowed - journal.times_continued())

    def obstacle(self, *, may_requeue: bool) -> str:
        """Why --continue will not continue the job, whatever its program does."""
        if self.wanted and not self.allowed:
            return "the site does not allow --continue"
        if not self.left:
            by_whom = "the site allows" if self.allowed < self.wanted else "--continue allows"
            return f"it has had the {self.allowed} further period{'' if self.allowed == 1 else 's'} that {by_whom}"
        if not may_requeue:
            return f"it has --no-requeue (undo that with: scontrol update JobId={self._journal.job_id} Requeue=1)"
        return ""

    def begin_next(self, slurm: OwnJobClient, spare_s: float) -> None:
        """Slurm answers by ending this run."""
        self._journal.note_continued()
        processes.end_callers_at_requeue(processes.marks_of_run(), lambda: slurm.requeue(self._journal.job_id))
        threading.Thread(target=self._requeue, args=(slurm, spare_s), daemon=True).start()

    def _requeue(self, slurm: OwnJobClient, spare_s: float) -> None:
        if self._journal.spool:  # the daemon reads only a running job's report, and `explain` needs this one
            time.sleep(max(0.0, min(_FOR_THE_DAEMON_S, spare_s)))
        said = ""
        while True:
            try:
                slurm.requeue_unless_ended(self._journal.job_id)
                return
            except (MisoError, OSError) as error:
                time.sleep(_RETRY_S)  # a requeue that has worked may have killed scontrol, and then ends us too
                if str(error) != said:
                    say(f"Slurm has not requeued the job, so the wrapper keeps asking: {(said := str(error))}")

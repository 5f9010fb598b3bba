"""A wrapper's queries to Slurm about its own job."""

import os
import re
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from slurm_miso.slurm.shell import Shell

_TIMEOUT_S = 10
_LARGEST_CLOCK_ERROR_S = 300  # munge refuses a node whose clock is further off
_FIELDS = "JobID:|,JobArrayID:|,State:|,PreemptTime:|,RestartCnt:|,SubmitTime:|,BatchFlag:|,NumNodes:|,WorkDir:"
_LIMIT_FIELDS = "JobID:|,State:|,TimeLimit:|,EndTime:|,Requeue:"


class PreemptionRule(Enum):
    NEVER = auto()
    IMMEDIATE = auto()
    WITH_GRACE_TIME = auto()


@dataclass(frozen=True)
class OwnJob:
    id: str  # an array's task is 1234_5
    run: int
    submitted_s: int  # Slurm's SubmitTime, which a requeue resets
    is_batch: bool
    nodes: int
    work_dir: str
    in_grace_time: bool  # Slurm has chosen to preempt the job, and lets it run a little longer


@dataclass(frozen=True)
class TimeLimit:
    limit_s: int | None
    end_s: float | None  # by `time.monotonic`
    may_requeue: bool  # False only if its owner has asked for that


class OwnJobClient:
    """Every call raises MisoError if Slurm does not answer."""

    def __init__(self) -> None:
        # With --export=NONE, or after `module purge`, the job's PATH may lack Slurm's commands.
        path = filter(None, (os.environ.get("PATH", os.defpath), os.environ.get("SLURM_MISO_SLURM_BIN")))
        self._shell = Shell({**os.environ, "PATH": os.pathsep.join(path)})
        self._slurm_id = os.environ.get("SLURM_JOB_ID", "")

    def _run(self, *command: str) -> str:
        return self._shell.run(*command, timeout_s=_TIMEOUT_S)

    @cached_property
    def _config(self) -> tuple[str, float]:
        """Slurm's configuration, and how far the controller's clock is ahead of `time.monotonic`."""
        listing = self._run("scontrol", "show", "config")
        heading = re.match(r"Configuration data as of (\d+)\n", listing)
        now_s = time.time()
        if heading and abs(int(heading[1]) - now_s) < _LARGEST_CLOCK_ERROR_S:
            now_s = int(heading[1]) + 1
        return listing, now_s - time.monotonic()

    def _setting(self, name: str) -> str:
        found = re.search(rf"^{name}\s*= (.*)", self._config[0], re.MULTILINE)
        return found[1].strip().lower() if found else ""

    def logs_append(self) -> bool:
        return self._setting("JobFileAppend") in ("1", "yes")

    def _requeues_by_default(self) -> bool:
        return self._setting("JobRequeue") not in ("0", "no")

    def time_limit(self) -> TimeLimit | None:
        """None unless the job is running. The node's own clock is not trusted."""
        listing = self._run("squeue", "--noheader", "--all", f"--jobs={self._slurm_id}", f"--Format={_LIMIT_FIELDS}")
        for line in listing.splitlines():
            if line.startswith(f"{self._slurm_id}|RUNNING|"):
                _, _, limit, end, requeue = line.split("|")
                parts = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):\d+", limit)
                may_requeue = requeue.strip() != "0" or not self._requeues_by_default()
                if not (parts and end.isdecimal()):
                    return TimeLimit(None, None, may_requeue)
                days, hours, minutes = (int(part or 0) for part in parts.groups())
                return TimeLimit(((days * 24 + hours) * 60 + minutes) * 60, int(end) - self._config[1], may_requeue)
        return None

    def describe(self) -> OwnJob | None:
        listing = self._run("squeue", "--noheader", "--all", f"--jobs={self._slurm_id}", f"--Format={_FIELDS}")
        for line in listing.splitlines():  # an array's own id lists all of its tasks
            if line.startswith(f"{self._slurm_id}|"):
                _, job_id, state, preempted, run, submitted, batch, nodes, work_dir = line.split("|", 8)
                # The grace time begins with SIGCONT, and the job is SIGNALING until its steps have had that.
                in_grace_time = state in ("RUNNING", "SIGNALING") and preempted.isdecimal()
                return OwnJob(job_id, int(run), int(submitted), batch != "0", int(nodes), work_dir, in_grace_time)
        return None

    def preemption_rule(self) -> PreemptionRule:
        kind = re.match(r"preempt/(\w+)", self._setting("PreemptType"))
        if not kind or kind[1] == "none":
            return PreemptionRule.NEVER
        if kind[1] != "partition_prio":
            return PreemptionRule.WITH_GRACE_TIME  # a QOS may give one, which only the accounting database could tell
        partition = self._run("scontrol", "--all", "show", "partition", os.environ.get("SLURM_JOB_PARTITION", ""))
        if not re.search(r"PreemptMode=\S*(REQUEUE|CANCEL)", partition):
            return PreemptionRule.NEVER
        return PreemptionRule.IMMEDIATE if re.search(r"GraceTime=0\b", partition) else PreemptionRule.WITH_GRACE_TIME

    def queued_ids(self) -> set[str]:
        """The ids of the cluster's pending, running and suspended jobs."""
        options = "--noheader", "--all", "--array", "--states=pending,running,suspended,configuring"
        return set(self._run("squeue", *options, "--format=%i").split())

    def start_step(self, name: str, command: Sequence[str]) -> subprocess.Popen[bytes]:
        """Starts a step on this node that takes no resources from the job's other steps."""
        needed = ("PATH", "LD_LIBRARY_PATH", "SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTER_NAME")
        environment = {key: value for key, value in self._shell.environment.items() if key in needed}
        options = f"--jobid={self._slurm_id}", f"--job-name={name}", "--overlap", "--nodes=1", "--ntasks=1"
        node = [f"--nodelist={os.environ['SLURMD_NODENAME']}"] if "SLURMD_NODENAME" in os.environ else []
        return subprocess.Popen(
            ["srun", *options, *node, "--gres=none", "--mpi=none", "--chdir=/", *command],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )

    def requeue_unless_ended(self, job_id: str) -> None:
        """A plain requeue would bring back a job that has just been cancelled."""
        if not self._requeues_by_default():
            self._run("scontrol", "update", f"JobId={job_id}", "Requeue=1")
        self._run("scontrol", "requeue", "Incomplete", job_id)

    def requeue(self, job_id: str) -> None:
        """Does not wait, because Slurm answers by killing the caller."""
        subprocess.Popen(["scontrol", "requeue", job_id], env=self._shell.environment)

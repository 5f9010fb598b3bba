"""Reads the waiting `gpu:1` jobs for routing: one listing in a tick, and the scripts of a few jobs that are new."""

import re
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.model import hostlist
from slurm_miso.model.cluster import Cluster, SlurmJob, job_number
from slurm_miso.model.job_kind import JobKind
from slurm_miso.model.one_gpu_job import OPT_OUT, OneGpuJob, OneGpuQueue, SiteTerms
from slurm_miso.slurm import listings, one_gpu_listing
from slurm_miso.slurm.accounting import Accounting
from slurm_miso.slurm.gpu_options import excluded_nodes, whole_gpu_options
from slurm_miso.slurm.listings import Row
from slurm_miso.slurm.shell import Shell
from slurm_miso.slurm.submissions import read_submission

HEAD_OF_QUEUE = 500  # jobs
_TASKS_OF_AN_ARRAY = 64
_SCRIPTS_PER_TICK = 4
_REFRESH_INTERVAL_FACTOR = 5  # a long queue may be a few seconds old, since a job is read again before it is edited
_QUICK_S = 0.1
_NAMES_CPUS = re.compile(r"\bTresPerTask=\S*cpu=")
_NAMES_RAM = re.compile(r"(?m)^#SBATCH\s.*--mem(-per-cpu)?[= ]")
_SEVERAL_REASONS = re.compile(r"\w+(,\w+)+")
_Key = tuple[int, str]  # the id of a job or an array, and its submit time


@dataclass(frozen=True)
class _Details:
    """What the listing does not show."""

    kind: JobKind
    options: tuple[str, ...]
    excluded: tuple[str, ...]
    names_cpus: bool
    names_ram: bool


class OneGpuJobs:
    def __init__(self, shell: Shell, accounting: Accounting) -> None:
        self._shell, self._accounting = shell, accounting
        self._eligible: list[Row] = []  # in Slurm's order
        self._started = Counter[int]()  # by array
        self._opted_out: set[str] = set()
        self._jobs: dict[str, list[OneGpuJob]] = {}  # of the rows of this listing
        self._stale_s = float("-inf")
        self._details: dict[_Key, _Details] = {}
        self._refused: set[int] = set()
        self._uneven: set[int] = set()  # arrays whose waiting tasks differ

    def queue(
        self, config: Config, cluster: Cluster, settings: Mapping[str, str], users: Collection[int]
    ) -> OneGpuQueue:
        """Of the waiting jobs, only those of `users` are looked at."""
        if time.monotonic() > self._stale_s:
            self._refresh()
        ours, scripts_left = {job.id for job in cluster.jobs}, _SCRIPTS_PER_TICK
        waiting: list[OneGpuJob] = []
        for row in self._head_of_queue(config, users):
            if len(waiting) >= HEAD_OF_QUEUE:
                break
            key, shown = _key(row), row["JobArrayID"]
            if key not in self._details and scripts_left:
                scripts_left -= 1
                with suppress(MisoError):  # it may just have ended
                    self._details[key] = self._read_details(row)
            if key in self._details and shown not in self._jobs:
                self._jobs[shown] = self._tasks(row, self._job(row, self._details[key], config, cluster, settings))
            waiting += (it for it in self._jobs.get(shown, ()) if it.job.id not in ours)
        return OneGpuQueue(tuple(waiting), frozenset(ours & self._opted_out))

    def one(self, row: Row, config: Config, cluster: Cluster, settings: Mapping[str, str]) -> OneGpuJob:
        return self._job(row, self._read_details(row), config, cluster, settings)

    def note_change(self, job: SlurmJob) -> None:
        """The job was not as it had been seen."""
        self._details.pop((job_number(job.id)[0], str(job.submitted_s)), None)
        if job.array:
            self._uneven.add(int(job.array))
        self._stale_s = float("-inf")

    def note_refusal(self, job: SlurmJob) -> None:
        self._refused.add(job_number(job.id)[0])

    def _refresh(self) -> None:
        began_s = time.monotonic()
        rows = self._read_rows()
        self._eligible = sorted(filter(_is_eligible, rows), key=_place_in_queue)
        self._started = Counter(_key(row)[0] for row in rows if _has_a_place(row))
        self._opted_out = {row["JobArrayID"] for row in rows if OPT_OUT in row["Comment"]}
        keys = set(map(_key, rows))
        self._details = {key: it for key, it in self._details.items() if key in keys}
        self._refused &= {number for number, _ in keys}
        self._jobs = {}
        self._stale_s = began_s + _REFRESH_INTERVAL_FACTOR * (time.monotonic() - began_s - _QUICK_S)

    def _read_rows(self) -> list[Row]:
        """squeue joins an array's waiting tasks in one row even if they differ, so such arrays are listed again."""
        rows = one_gpu_listing.read_rows(self._shell)
        self._uneven &= {_key(row)[0] for row in rows}
        self._uneven |= {_key(row)[0] for row in rows if _SEVERAL_REASONS.fullmatch(row["Reason"])}
        if not self._uneven:
            return rows
        tasks = one_gpu_listing.read_rows(self._shell, "--array", f"--jobs={','.join(map(str, self._uneven))}")
        return [row for row in rows if _key(row)[0] not in self._uneven] + tasks

    def _head_of_queue(self, config: Config, users: Collection[int]) -> Iterator[Row]:
        theirs = (row for row in self._eligible if int(row["UserID"]) in users)
        asking = (row for row in theirs if one_gpu_listing.gpu_type_of(row) is not None)
        allowed = (it for it in asking if one_gpu_listing.is_in_scope(it, config) and _key(it)[0] not in self._refused)
        return islice(allowed, HEAD_OF_QUEUE)

    def _tasks(self, row: Row, first: OneGpuJob) -> list[OneGpuJob]:
        """The first tasks of the row, as far as its array's % limit lets them start."""
        limit = one_gpu_listing.array_limit_of(row["JobArrayID"])
        room = _TASKS_OF_AN_ARRAY if limit is None else max(0, limit - self._started[_key(row)[0]])
        ids = islice(one_gpu_listing.task_ids(row["JobArrayID"]), min(room, _TASKS_OF_AN_ARRAY))
        return [replace(first, job=replace(first.job, id=job_id)) for job_id in ids]

    def _read_details(self, row: Row) -> _Details:
        job_id = next(one_gpu_listing.task_ids(row["JobArrayID"]))
        shown = self._shell.run("scontrol", "show", "job", job_id)
        submission = read_submission(self._shell, job_id)
        return _Details(
            kind=submission.kind if submission else JobKind(),
            options=tuple(it for it in whole_gpu_options(shown) if OPT_OUT not in it),
            excluded=hostlist.expand(excluded_nodes(shown).rstrip(",")),
            names_cpus=bool(_NAMES_CPUS.search(shown)),
            names_ram=bool(submission and _NAMES_RAM.search(submission.script)),
        )

    def _job(
        self, row: Row, details: _Details, config: Config, cluster: Cluster, settings: Mapping[str, str]
    ) -> OneGpuJob:
        job = one_gpu_listing.job_of(row, cluster.precedence)
        limits = self._accounting.limits(settings)
        holder = job.user, job.account, job.qos, job.partitions
        defaults = [cluster.gpu_defaults[name] for name in job.partitions if name in cluster.gpu_defaults]
        terms = SiteTerms(
            unbilled_partition=next((it for it in job.partitions if it in self._accounting.unbilled_partitions), ""),
            limit=limits.on_gres(*holder, counts_slices=config.gpu_limits_cover_slices),
            sets_cpus=any(it.cpus for it in defaults) and not details.names_cpus,
            sets_ram=any(it.ram_mib for it in defaults) and not details.names_ram,
        )
        job = replace(
            job,
            ticket=replace(job.ticket, similar_digest=details.kind.digest),
            excluded=details.excluded,
            max_wall_s=limits.for_job(*holder).max_wall_s,
            ram_mib=job.ram_mib if listings.counts_memory(settings) else 0,
        )
        options = details.options
        if OPT_OUT in row["Comment"] + row["admin_comment"]:
            options = (f"--comment={OPT_OUT}", *options)
        return OneGpuJob(job, details.kind, options, terms)


def _key(row: Row) -> _Key:
    return job_number(row["JobArrayID"])[0], row["SubmitTime"]


def _place_in_queue(row: Row) -> tuple[int, int, int]:
    return -int(row["PriorityLong"]), int(row["SubmitTime"]), _key(row)[0]


def _is_eligible(row: Row) -> bool:
    is_held = row["Dependency"] or row["PriorityLong"] == "0" or listings.is_a_stop(row["Reason"])
    waits_for_a_gpu = row["Reason"] != "Licenses" and not is_held
    return row["State"] == "PENDING" and row["BatchFlag"] != "0" and waits_for_a_gpu


def _has_a_place(row: Row) -> bool:
    """Whether it counts toward its array's limit, or is about to."""
    return row["State"] != "PENDING" or "mig" in row["tres-per-node"]

"""Parses squeue's listings of the leases and of the whole-GPU jobs."""

import re
from collections.abc import Collection, Iterator

from slurm_miso.model import hostlist
from slurm_miso.model.lease import LEASE_COMMENT, LEASE_NAME
from slurm_miso.model.pool_listing import GpuJob, Lease, LeaseStage
from slurm_miso.slurm.listings import SEPARATOR, Row, is_a_stop, parse_duration, printed_by, rows_of

LEASE_FIELDS = (
    *("JobID", "State", "Reason", "PriorityLong", "Partition", "QOS", "SubmitTime", "StartTime", "TimeLimit"),
    *("EligibleTime", "PreemptTime", "NodeList", "Name", "Comment"),
)
# The requests come first, so that other jobs' rows can be dropped before they are parsed.
_REQUESTS = ("tres-per-node", "tres-per-job", "tres-per-task", "tres-per-socket")
GPU_JOB_FIELDS = (
    *_REQUESTS,
    *("JobArrayID", "State", "Reason", "Dependency", "PriorityLong", "Partition", "SubmitTime", "TimeLimit"),
    *("EndTime", "NumNodes", "NumTasks", "NodeList", "ReqNodes", "Feature", "Reservation", "QOS"),
)
_GPUS = re.compile(r"(?:^|,)(?:gres[:/])?gpu(?::(?P<type>(?!\d+(?:,|$))[^:=,]+))?(?:[:=](?P<count>\d+))?(?:,|$)")
_CLOCK_SKEW_S = 600
_HOLDING = ("RUNNING", "CONFIGURING", "SUSPENDED", "STOPPED", "RESIZING", "SIGNALING")


@printed_by("squeue")
def leases_of(listing: str, now_s: float) -> tuple[Lease, ...]:
    """Oldest first."""
    leases = (_lease(row, now_s) for row in rows_of(listing, LEASE_FIELDS) if _is_lease(row))
    return tuple(sorted(leases, key=lambda lease: (lease.submitted_s, int(lease.id))))


def _is_lease(row: Row) -> bool:
    return row["Name"] == LEASE_NAME and row["Comment"].startswith(LEASE_COMMENT)


def _lease(row: Row, now_s: float) -> Lease:
    is_deferred = (_time_s(row["EligibleTime"]) or 0) > now_s + _CLOCK_SKEW_S
    was_preempted = _time_s(row["PreemptTime"]) is not None
    stage = LeaseStage.RUNNING if row["State"] in _HOLDING and not was_preempted else LeaseStage.ENDING
    return Lease(
        id=row["JobID"],
        stage=LeaseStage.WAITING if row["State"] == "PENDING" else stage,
        scope=row["Comment"].removeprefix(LEASE_COMMENT).strip(),
        node=row["NodeList"],
        priority=int(row["PriorityLong"]),
        submitted_s=int(row["SubmitTime"]),
        start_s=None if is_deferred else _time_s(row["StartTime"]),
        limit_s=parse_duration(row["TimeLimit"]),
        partitions=tuple(row["Partition"].split(",")),
        qos=row["QOS"],
        reason=row["Reason"],
        is_blocked=row["State"] == "PENDING" and is_a_stop(row["Reason"]) and row["Reason"] != "BeginTime",
        is_deferred=is_deferred,
        was_preempted=was_preempted,
        is_in_grace=was_preempted and row["State"] in _HOLDING,
    )


def _time_s(text: str) -> int | None:
    return int(text) or None if text.isdecimal() else None


@printed_by("squeue")
def gpu_jobs_of(listing: str, exclusivity_field: str, lease_ids: Collection[str]) -> tuple[GpuJob, ...]:
    """`listing` has `GPU_JOB_FIELDS`, and then the field that shows --exclusive."""
    lines = listing.split(f"{SEPARATOR}\n")
    asking = (line for line in lines if "gpu" in "".join(line.split(SEPARATOR, len(_REQUESTS))[:-1]))
    rows = rows_of(f"{SEPARATOR}\n".join(asking), (*GPU_JOB_FIELDS, exclusivity_field))
    return tuple(job for row in rows if row["JobArrayID"] not in lease_ids for job in _gpu_job(row))


def _gpu_job(row: Row) -> Iterator[GpuJob]:
    is_running = row["State"] in _HOLDING
    is_held = row["Dependency"] or row["PriorityLong"] == "0" or row["Reason"] == "JobArrayTaskLimit"
    if not is_running and (row["State"] != "PENDING" or is_held or is_a_stop(row["Reason"])):
        return
    field, asked = next(((name, found) for name in _REQUESTS if (found := _GPUS.search(row[name]))), ("", None))
    if not asked:
        return
    count, node_count = int(asked["count"] or 1), max(1, int(row["NumNodes"].partition("-")[0]))
    if field == "tres-per-task":
        count *= int(row["NumTasks"] or 1)
    if count:
        yield GpuJob(
            id=row["JobArrayID"],
            gpus_per_node=-(-count // node_count) if field in ("tres-per-job", "tres-per-task") else count,
            node_count=node_count,
            gpu_type=asked["type"] or "",
            is_running=is_running,
            nodes=hostlist.expand(row["NodeList" if is_running else "ReqNodes"]),
            priority=int(row["PriorityLong"]),
            submitted_s=int(row["SubmitTime"]),
            limit_s=parse_duration(row["TimeLimit"]),
            ends_s=_time_s(row["EndTime"]) if is_running else None,
            partitions=tuple(row["Partition"].split(",")),
            constraint=row["Feature"],
            reservation=row["Reservation"],
            qos=row["QOS"],
            exclusive=row.get("Exclusive") == "NODE" or row.get("OverSubscribe") == "NO",
        )

"""Parses the output of squeue, sinfo and scontrol."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, lru_cache

from slurm_miso.errors import MisoError
from slurm_miso.model import hostlist
from slurm_miso.model.cluster import LICENCE, CpuRequest, SlurmJob, SlurmNode, State
from slurm_miso.model.precedence import JobClass, Precedence
from slurm_miso.model.reservation import Reservation
from slurm_miso.model.ticket import Ticket, read_ticket, rebuilt_ticket
from slurm_miso.slurm.reservations import reservation_of

SEPARATOR = "\x1f"
# No field here holds text that an owner chooses freely, so no owner can forge a row.
JOB_FIELDS = (
    *("JobArrayID", "UserID", "State", "Reason", "PriorityLong", "Nice", "Partition", "RestartCnt", "BatchFlag"),
    *("Requeue", "TimeLimit", "TimeUsed", "SubmitTime", "EligibleTime", "NumCPUs", "tres-alloc", "Feature"),
    *("Licenses", "Reservation", "tres-per-node", "Dependency", "ReqNodes", "admin_comment"),
)
# An account name is free text unless slurmdbd validates it, so these fields are requested only when it does.
HOLDER_FIELDS = ("UserName", "Account", "QOS")
TIME_FIELDS = ("Deadline", "MinTime")
NODE_FIELDS = (
    *("NodeList", "PartitionName", "StateComplete", "CPUsState", "Memory", "AllocMem", "Threads", "Time"),
    *("Available", "features_act", "Gres", "GresUsed"),
)
# Only --format has the excluded nodes, and only a listing that is not split into tasks has an array's limit.
LIMIT_FORMAT = SEPARATOR.join(("%F", "%K", "%x"))

_STATES = {
    **dict.fromkeys(("RUNNING", "CONFIGURING", "RESIZING", "SIGNALING"), State.RUNNING),
    **dict.fromkeys(("SUSPENDED", "STOPPED"), State.PAUSED),
    **dict.fromkeys(("COMPLETING", "STAGE_OUT"), State.COMPLETING),
}
# A gated job's reason alternates between several harmless values, so we list the reasons that really block a job.
_STOPS = re.compile(
    r"JobHeld|JobHold|Dependency|BeginTime|Partition|Assoc|QOS|Max[A-Z]|Invalid|Account|BadConstraints|Reservation"
    r"|.*held"
)
# A node that is powering down takes no job until SuspendTimeout has passed.
_UNUSABLE = re.compile(r"\bdown|powering_down|drain|fail|future|inval|reboot|unknown")
_ASKS_FOR_MIG = re.compile(r"(?:^|,)(?:gres[:/])?mig(?:[:=,]|$)")
_WHOLE_GPUS = re.compile(r"(?:^|,)gpu:(?:([^:,]+):)?(\d+)(?=[(,]|$)")
_BLANKS = {"(null)": "", "N/A": ""}
_DEFAULT_CRED_EXPIRE_S = 120
_MIB = {"K": 2**-10, "M": 1, "G": 2**10, "T": 2**20, "P": 2**30}


Row = Mapping[str, str]


@contextmanager
def printed_by(command: str) -> Iterator[None]:
    """Rejects the whole listing on a parse error, because a skipped job or node would appear to have gone."""
    try:
        yield
    except (KeyError, ValueError) as error:
        raise MisoError(f"cannot read what {command} printed ({error!r}). Is Slurm's release a tested one?") from error


def exclusivity_field(settings: Mapping[str, str]) -> str:
    """The field that shows --exclusive. From Slurm 26.05, OverSubscribe is NO for ordinary jobs too."""
    return "Exclusive" if release(settings) >= (26, 5) else "OverSubscribe"


def withdraws_starts_without_prolog(settings: Mapping[str, str]) -> bool:
    """Whether slurmd can skip a Prolog of the site's, and a later step cannot make it run that. See `prolog`."""
    has_prolog = settings.get("Prolog", "").startswith("/") and not settings["Prolog"].endswith("/hooks/prolog")
    return release(settings) <= (23, 2) and has_prolog and "Alloc" in settings.get("PrologFlags", "")


def release(settings: Mapping[str, str]) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", settings.get("SLURM_VERSION", ""))[:2]))


def is_a_stop(reason: str) -> bool:
    """Whether a pending job's reason is a hold, a dependency or a limit."""
    return bool(_STOPS.match(reason))


def asks_for_mig(row: Row) -> bool:
    return bool(_ASKS_FOR_MIG.search(row["tres-per-node"]))


def format_of(fields: Sequence[str]) -> str:
    return ",".join(f"{name}:{SEPARATOR}" for name in fields)


def rows_of(listing: str, fields: Sequence[str]) -> Iterator[Row]:
    return filter(None, (row_of(line, fields) for line in listing.split(f"{SEPARATOR}\n")))


def row_of(line: str, fields: Sequence[str]) -> Row | None:
    values = line.split(SEPARATOR, len(fields) - 1)
    return dict(zip(fields, map(_BLANKS.get, values, values), strict=True)) if len(values) == len(fields) else None


@printed_by("squeue")
def jobs_of(
    rows: Iterable[Row], limits: Iterable[Sequence[str]] = (), precedence: Precedence | None = None
) -> list[SlurmJob]:
    """The MIG jobs among the rows, which are the jobs that have a ticket or ask for `mig`."""
    reader = _JobReader(limits, precedence or Precedence())
    jobs = []
    for row in rows:
        ticket = read_ticket(row["admin_comment"])
        is_heterogeneous = "+" in row["JobArrayID"]  # the submit plugin rejects those
        if (ticket or asks_for_mig(row)) and not is_heterogeneous:
            jobs.append(reader.job_of(row, ticket))
    return jobs


class _JobReader:
    def __init__(self, limits: Iterable[Sequence[str]], precedence: Precedence) -> None:
        self._tier_of, self._preempt_mode_of = cache(precedence.tier), cache(precedence.preempt_mode)
        self._array_limits, self._excluded = {}, {}
        for job_id, tasks, nodes in limits:
            self._excluded[job_id] = hostlist.expand(nodes)
            if limit := re.search(r"%(\d+)$", tasks):
                self._array_limits[job_id] = int(limit[1])

    def job_of(self, row: Row, in_comment: Ticket | None) -> SlurmJob:
        state = _STATES.get(row["State"], State.PENDING)
        licences = re.findall(r"[^,;]+", row["Licenses"])  # Slurm 26.05 rewrites the list with ";" at a requeue
        own = tuple(name for name in licences if name.partition(":")[0] != LICENCE)
        mig_type, compute, other_gres = _split_gres(row["tres-per-node"])
        # After a first run, the required node is the one that an admission chose.
        owners_nodes = row["ReqNodes"] if row["RestartCnt"] == "0" and state is State.PENDING else ""
        ticket = in_comment or rebuilt_ticket(compute, int(row["SubmitTime"]), owners_nodes)
        if not row["tres-per-node"]:
            other_gres = ticket.cleared_gres
        base_id = row["JobArrayID"].partition("_")[0]
        # squeue shows an array's limit only while it has several pending tasks, and none has been split off.
        array_limit = self._array_limits.get(base_id) or ticket.array_limit or None
        partitions = tuple(row["Partition"].split(","))
        return SlurmJob(
            id=row["JobArrayID"],
            ticket=ticket,
            state=state,
            uid=int(row["UserID"]),
            gated=len(own) < len(licences),
            own_licences=own,
            other_gres=other_gres,
            stopped_by=_stopped_by(row, array_limit) if state is State.PENDING else "",
            reason=row["Reason"],
            comment=row["admin_comment"],
            priority=int(row["PriorityLong"]),
            nice=int(row["Nice"]),
            run=int(row["RestartCnt"]),
            batch=row["BatchFlag"] != "0",
            requeue=row["Requeue"] != "0",
            limit_s=parse_duration(row["TimeLimit"]),
            used_s=parse_duration(row["TimeUsed"]) or 0,
            submitted_s=int(row["SubmitTime"]),
            eligible_s=_time_or_none(row["EligibleTime"]),
            cpus=int(row["NumCPUs"]),
            ram_mib=ram_mib(row["tres-alloc"]),
            exclusive=row.get("Exclusive") == "NODE" or row.get("OverSubscribe") == "NO",
            partitions=partitions,
            excluded=self._excluded.get(base_id, ()),
            constraint=row["Feature"],
            reservation=row["Reservation"],
            array_limit=array_limit,
            compute=compute,
            ticket_in_comment=in_comment is not None,
            mig_type=mig_type,
            user=row.get("UserName", ""),
            account=row.get("Account", ""),
            qos=row.get("QOS", ""),
            deadline_s=_time_or_none(row.get("Deadline", "")),
            least_s=parse_duration(row.get("MinTime", "")) or 0,
            tier=self._tier_of(partitions),
            preempt_mode=self._preempt_mode_of(partitions, row.get("QOS", "")),
        )


def _split_gres(tres: str) -> tuple[str, int, tuple[str, ...]]:
    """The type and the count of a job's `mig`, and its other GRES."""
    names = [name.removeprefix("gres:").removeprefix("gres/") for name in tres.split(",")]
    mig = next((name.removeprefix("mig:") for name in names if name.startswith("mig:")), "")
    mig_type, _, count = mig.rpartition(":")
    others = tuple(name for name in names if name and name.partition(":")[0] != "mig")
    return mig_type, int(count) if count.isdecimal() else 1, others


def _stopped_by(row: Row, array_limit: int | None) -> str:
    """What keeps a waiting job from starting, other than a lack of resources."""
    reason = row["Reason"]
    if row["State"] != "PENDING" or _STOPS.match(reason) or row["PriorityLong"] == "0":
        return reason
    if reason == "JobArrayTaskLimit" and not array_limit:
        return reason
    return "Dependency" if row["Dependency"] else ""  # the reason is set only by the scheduler's next pass


def _time_or_none(text: str) -> int | None:
    return int(text) if text.isdecimal() else None


def waiting_without_gres(rows: Iterable[Row]) -> list[Row]:
    """The pending jobs that show no slice and no GPU, if only resources or other jobs hold them up."""
    pending = (row for row in rows if row["State"] == "PENDING" and not is_a_stop(row["Reason"]))
    return [row for row in pending if not re.search("mig|gpu", row["tres-per-node"] + row["tres-alloc"])]


@printed_by("squeue")
def cpu_requests_of(rows: Iterable[Row]) -> frozenset[CpuRequest]:
    kinds = {(row["Partition"], row["NumCPUs"], row["tres-alloc"]) for row in rows}
    requests = set()
    for partitions, cpus, tres in kinds:
        nodes = int(found[1]) if (found := re.search(r"\bnode=([1-9]\d*)", tres)) else 1
        requests.add(CpuRequest(frozenset(partitions.split(",")), -(-int(cpus) // nodes), ram_mib(tres) // nodes))
    return frozenset(requests)


def plain_running_of(rows: Iterable[Row]) -> frozenset[JobClass]:
    running = (row for row in rows if row["State"] == "RUNNING" and not asks_for_mig(row))
    return frozenset(JobClass((row["Partition"],), row.get("QOS", "")) for row in running)


def ram_mib(tres: str) -> int:
    memory = re.search(r"(?:^|,)mem=([\d.]+)([KMGTP]?)", tres)
    return round(float(memory[1]) * _MIB[memory[2] or "M"]) if memory else 0


@lru_cache(maxsize=1 << 12)
def parse_duration(text: str) -> int | None:
    """None for UNLIMITED and the like."""
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text)
    if not match:
        return None
    return sum(int(part or 0) * unit for part, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))


@printed_by("sinfo")
def parse_nodes(listing: str, reservations: Sequence[Reservation]) -> tuple[dict[str, SlurmNode], dict[str, int]]:
    """The nodes, and each partition's MaxTime. sinfo prints a node once for each of its partitions."""
    reserved = defaultdict(set)
    for reservation in reservations:
        if reservation.active:
            for name in reservation.nodes:
                reserved[name].add(reservation.name)
    nodes: dict[str, SlurmNode] = {}
    max_time_s = {}
    for row in rows_of(listing, NODE_FIELDS):
        name, (_, idle, _, total) = row["NodeList"], map(int, row["CPUsState"].split("/"))
        state = row["StateComplete"].lower()
        asleep, booting = "powered_down" in state, "powering_up" in state
        node = nodes.get(name) or SlurmNode(
            name=name,
            usable=not _UNUSABLE.search(state) and (asleep or booting or "not_responding" not in state),
            asleep=asleep,
            booting=booting,
            state=row["StateComplete"],
            cpus=total,
            free_cpus=idle,
            free_ram_mib=int(row["Memory"]) - int(row["AllocMem"]),
            threads=int(row["Threads"]),
            features=frozenset(row["features_act"].split(",")),
            reservations=frozenset(reserved[name]),
            mig_types=frozenset(re.findall(r"(?:^|,)mig:(\w+):\d", row["Gres"])),
            ram_mib=int(row["Memory"]),
            has_mig=bool(re.search(r"(?:^|,)mig:", row["Gres"])),
            has_spare_tokens=bool(re.search(r"(?:^|,)mig:\w+:[58]\b", row["Gres"])),
            gpus=sum(int(count) for _, count in _WHOLE_GPUS.findall(row["Gres"])),
            used_gpus=sum(int(count) for _, count in _WHOLE_GPUS.findall(row["GresUsed"])),
            gpu_types=frozenset(name for name, _ in _WHOLE_GPUS.findall(row["Gres"]) if name),
        )
        is_up = row["Available"] in ("up", "drain")  # a draining partition still runs the jobs that it has
        nodes[name] = replace(node, partitions=node.partitions | {row["PartitionName"]}) if is_up else node
        if (limit := parse_duration(row["Time"])) is not None:
            max_time_s[row["PartitionName"]] = limit
    return nodes, max_time_s


@printed_by("scontrol")
def parse_reservations(listing: str) -> list[Reservation]:
    return [reservation_of(line) for line in listing.splitlines() if "ReservationName=" in line]


def parse_free_licences(listing: str) -> dict[str, int]:
    return {name: int(free) for name, free in re.findall(r"LicenseName=(\S+)\s.*?\bFree=(\d+)", listing)}


def requeue_delay_s(settings: Mapping[str, str]) -> int:
    """`requeue_delay`, which Slurm has from 25.11, or else the lifetime of a job credential."""
    own = re.search(r"\brequeue_delay=(\d+)", settings.get("SchedulerParameters", ""), re.IGNORECASE)
    found = own or re.search(r"\bcred_expire=(\d+)", settings.get("AuthInfo", ""), re.IGNORECASE)
    return int(found[1]) if found else _DEFAULT_CRED_EXPIRE_S


def counts_memory(settings: Mapping[str, str]) -> bool:
    return "MEMORY" in settings.get("SelectTypeParameters", "").upper()


def forbids_shrinking(settings: Mapping[str, str]) -> bool:
    return "disable_job_shrink" in settings.get("SchedulerParameters", "").lower()


def parse_settings(listing: str) -> Mapping[str, str]:
    return dict(re.findall(r"^(\S+) *= (.*)$", listing, re.MULTILINE))

"""Parses squeue's listing of the jobs that may have asked for one whole GPU."""

import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import replace

from slurm_miso.config import Config
from slurm_miso.model.cluster import SlurmJob
from slurm_miso.model.precedence import Precedence
from slurm_miso.model.ticket import OwnRequest, Ticket, write_ticket
from slurm_miso.slurm import listings
from slurm_miso.slurm.listings import Row
from slurm_miso.slurm.own_request import without_gpu
from slurm_miso.slurm.shell import Shell

_TRES = ("tres-per-node", "tres-per-job", "tres-per-task", "tres-per-socket")
_FIELDS = (*_TRES[1:], "NumTasks", "Comment", *listings.HOLDER_FIELDS, *listings.TIME_FIELDS, *listings.JOB_FIELDS)
_DEVICE = re.compile(r"(?:gres[:/])?(gpu|mig|mps|shard)\b")
_ONE_GPU = re.compile(r"(?:gres[:/])?gpu(?::(?P<type>(?!\d+$)[\w.-]+))?(?:[:=]1)?")
_STATIC_SLICE = re.compile(r"\dg\.\d+gb")
_BLANKS = ("(null)", "N/A")


def read_rows(shell: Shell, *filters: str) -> list[Row]:
    """An array's waiting tasks have one row. A Comment is free text, so the separator is one that no owner knows."""
    separator = f"~{secrets.token_hex(4)}"
    layout = ",".join(f"{name}:{separator}" for name in _FIELDS)
    listing = shell.run("squeue", "--noheader", "--all", "--noconvert", f"--Format={layout}", *filters)
    values = ["" if value in _BLANKS else value for value in f"\n{listing}".split(separator)]
    rows: list[Row] = []
    for start in range(0, len(values) - len(_FIELDS), len(_FIELDS)):
        row = dict(zip(_FIELDS, values[start : start + len(_FIELDS)], strict=True))
        first = row[_FIELDS[0]].removeprefix("\n")
        rows.append(row | {_FIELDS[0]: "" if first in _BLANKS else first})
    return rows


def gpu_type_of(row: Row) -> str | None:
    """The type that the job names, or "" for any. None unless it asks for exactly one whole GPU."""
    asked = [(field, entry) for field in _TRES for entry in row[field].split(",") if _DEVICE.match(entry)]
    matches = [_ONE_GPU.fullmatch(entry) for _, entry in asked]
    fields, types = {field for field, _ in asked}, {(match["type"] or "") if match else None for match in matches}
    if len(types) != 1 or "tres-per-socket" in fields or "+" in row["JobArrayID"]:
        return None
    if "tres-per-task" in fields and row["NumTasks"] != "1":
        return None
    gpu_type = types.pop()
    return None if gpu_type is None or _STATIC_SLICE.search(gpu_type) else gpu_type.lower()


def is_in_scope(row: Row, config: Config) -> bool:
    def is_listed(name: str, listed: Sequence[str]) -> bool:
        return "*" in listed or name.lower() in map(str.lower, listed)

    if is_listed(row["QOS"], config.route_qos) or is_listed(row["Account"], config.route_accounts):
        return True
    return all(is_listed(name, config.route_partitions) for name in row["Partition"].split(","))


def task_ids(shown: str) -> Iterator[str]:
    """From a JobArrayID such as "12", "12_3" or "12_[1-9:2,20%4]"."""
    array, _, tasks = shown.partition("_[")
    if not tasks:
        yield shown
    for first, last, step in re.findall(r"(?:^|,)(\d+)(?:-(\d+))?(?::(\d+))?", tasks):
        for task in range(int(first), int(last or first) + 1, int(step or 1)):
            yield f"{array}_{task}"


def array_limit_of(shown: str) -> int | None:
    found = re.search(r"%(\d+)", shown)
    return int(found[1]) if found else None


def job_of(row: Row, precedence: Precedence) -> SlurmJob:
    """The row's first job, as it would be if it waited at the gate."""
    gpu_type = gpu_type_of(row) or ""
    limit_s = listings.parse_duration(row["TimeLimit"])
    own = OwnRequest(row["tres-per-node"], row["tres-per-job"], row["tres-per-task"], limit_s)
    since = int(row["SubmitTime"])
    ticket = Ticket("any", since, nodelist=row["ReqNodes"], routed=gpu_type or "gpu", card=gpu_type, own=own)
    first = {"JobArrayID": next(task_ids(row["JobArrayID"])), "admin_comment": write_ticket(Ticket("any", since))}
    (job,) = listings.jobs_of([{**row, **first}], precedence=precedence)
    other_gres = tuple(without_gpu(",".join(job.other_gres)))
    return replace(job, ticket=ticket, gated=True, other_gres=other_gres, comment=row["admin_comment"])

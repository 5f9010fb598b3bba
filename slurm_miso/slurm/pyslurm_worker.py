"""The process that loads pyslurm: `python -m slurm_miso.slurm.pyslurm_worker`. Each call and reply is a JSON line.

pyslurm's calls hold the GIL for as long as the controller is silent, and libslurm can end the process that loads it,
so the daemon never imports it.
"""

import json
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import pyslurm

_LISTED = ("PENDING", "RUNNING", "SUSPENDED", "COMPLETING", "CONFIGURING", "RESIZING", "SIGNALING", "STOPPED")
_ALSO_LISTED = ("STAGE_OUT", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "SPECIAL_EXIT", "RESV_DEL_HOLD")
_NO_LICENCES = ","  # pyslurm drops an empty value, which would leave them as they are


def version() -> str:
    if not hasattr(pyslurm.Job, "gres_per_node"):
        raise RuntimeError(f"pyslurm {pyslurm.__version__} has no Job.gres_per_node")
    return str(pyslurm.__version__)


def jobs() -> dict[str, list[Any]] | None:
    """The jobs in the format of squeue's two listings, so that both back ends share a parser.

    None means that the caller must use squeue.
    """
    live = [job for job in pyslurm.Jobs.load().values() if job.state in _LISTED + _ALSO_LISTED]
    mig_jobs = [job for job in live if not job.heterogeneous_id and _may_be_mig_job(job)]
    try:
        if any(len(job.gres_per_node) > 1 for job in mig_jobs):
            return None  # admission writes a job's other GRES back, and pyslurm does not keep their spelling
        rows = [row | {"JobArrayID": name} for job in mig_jobs for row in [_row(job)] for name in _names(job)]
        rows += [_plain_row(job) for job in live if job.state in ("PENDING", "RUNNING") and not _may_be_mig_job(job)]
    except Exception:  # pyslurm parses what users typed, and one odd job must not hide all the others
        return None
    limits = [
        (str(job.array_id or job.id), f"%{job.array_tasks_parallel or ''}", job.excluded_nodes or "")
        for job in mig_jobs
        if job.state == "PENDING"
    ]
    return {"rows": rows, "limits": limits}


def _may_be_mig_job(job: Any) -> bool:
    try:
        return "miso[v=" in (job.admin_comment or "") or any("mig" in name for name in job.gres_per_node)
    except Exception:  # `jobs` meets the same error, and leaves the listing to squeue
        return True


def _names(job: Any) -> Iterator[str]:
    """An array's waiting tasks share one record, which lists them as in 1-9:2,12."""
    if not job.array_id:
        yield str(job.id)
        return
    for span in (job.array_tasks_waiting or str(job.array_task_id or 0)).split(","):
        bounds, _, step = span.partition(":")
        first, _, last = bounds.partition("-")
        yield from (f"{job.array_id}_{task}" for task in range(int(first), int(last or first) + 1, int(step or 1)))


def _row(job: Any) -> dict[str, str]:
    values = {
        "UserID": job.user_id,
        "UserName": job.user_name,
        "Account": job.account,
        "QOS": job.qos,
        "State": job.state,
        "Reason": job.state_reason,
        "PriorityLong": job.priority or 0,
        "Nice": job.nice or 0,
        "Partition": job.partition,
        "RestartCnt": job.requeue_count,
        "BatchFlag": int(job.is_batch_job),
        "Requeue": int(job.is_requeueable),
        "TimeLimit": job.time_limit and f"{job.time_limit}:00",
        "TimeUsed": f"0:{job.run_time or 0}",
        "SubmitTime": job.submit_time,
        "EligibleTime": job.eligible_time,
        "Deadline": job.deadline,
        "MinTime": job.time_limit_min and f"{job.time_limit_min}:00",
        "NumCPUs": job.cpus,
        "tres-alloc": f"mem={job.memory or _whole_memory_mib(job)}",
        "Feature": ",".join(job.constraints),
        "Licenses": ",".join(job.licenses),
        "OverSubscribe": job.resource_sharing,
        "Reservation": job.reservation,
        "tres-per-node": ",".join(f"{name}:{count}" for name, count in job.gres_per_node.items()),
        "Dependency": "yes" if job.dependencies else "",
        "ReqNodes": job.required_nodes,
        "admin_comment": job.admin_comment,
    }
    return {name: "" if value is None else str(value) for name, value in values.items()}


def _plain_row(job: Any) -> dict[str, str]:
    """Of a job with no slice, only its rank and what it waits for matter."""
    return {
        "JobArrayID": str(job.id),
        "State": job.state,
        "Reason": job.state_reason or "",
        "Partition": job.partition or "",
        "QOS": job.qos or "",
        "NumCPUs": str(job.cpus or 1),
        "tres-alloc": f"mem={job.memory or 0},node={job.num_nodes or 1}",
        "tres-per-node": ",".join(job.gres_per_node),
        "admin_comment": "",
    }


def _whole_memory_mib(job: Any) -> int:
    """What --mem=0 stands for. pyslurm before 25.11 does not say."""
    memory = getattr(getattr(job, "tres", None), "mem", None)
    return int(memory.count) if memory else 0


def edit(job_id: int, edits: Mapping[str, str]) -> None:
    """`edits` is spelt as for scontrol."""
    changes = pyslurm.JobSubmitDescription(
        admin_comment=edits.get("AdminComment"),
        licenses=edits["Licenses"] or _NO_LICENCES if "Licenses" in edits else None,
        required_nodes=edits.get("ReqNodeList"),
        gres_per_node=edits.get("Gres"),
        time_limit=int(edits["TimeLimit"]) if "TimeLimit" in edits else None,
        nice=edits.get("Nice"),  # as text, since pyslurm drops the number 0
        begin_time=edits.get("StartTime"),
    )
    pyslurm.Job(job_id).modify(changes)


def requeue(job_id: int, run: int, licence: str) -> None:
    job = pyslurm.Job.load(job_id)
    if (job.state, job.requeue_count) == ("RUNNING", run) and licence in (it.split(":")[0] for it in job.licenses):
        job.requeue()


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever libslurm prints must not be mistaken for a reply
    calls: dict[str, Any] = {call.__name__: call for call in (version, jobs, edit, requeue)}
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        try:
            answer = {"result": calls[name](*arguments)}
        except (pyslurm.PyslurmError, RuntimeError, ValueError) as error:
            answer = {"error": str(error)}
        print(json.dumps(answer), file=answers)


if __name__ == "__main__":
    main()

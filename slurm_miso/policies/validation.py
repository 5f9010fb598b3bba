"""The check between every policy and its effects, in the daemon and in the simulator.

Only what a plan changes is checked. A job that already runs below its floor, for example, is not the plan's fault.
"""

import math
import reprlib
import traceback
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import msgspec
from msgspec.structs import astuple, replace

from slurm_miso.errors import MisoError
from slurm_miso.model.geometry import GpuId, GpuModel, Place
from slurm_miso.model.plan import Change, Memory, Plan, Policy
from slurm_miso.model.pool import LeaseChange, LeaseRequest
from slurm_miso.model.snapshot import Gpu, Job, Snapshot
from slurm_miso.policies.lease_rules import broken_lease_rule

_MAX_REASON_LENGTH = 500
_PLACE_TYPES = tuple(field.type for field in msgspec.structs.fields(Place))

_Target = tuple[Job, Place | None]


class PlanRefused(MisoError):
    """The policy failed, or its plan breaks a rule. No part of the plan is carried out."""


def call_policy(policy: Policy, snapshot: Snapshot, memory: Memory, *, wants_reasons: bool = True) -> Plan:
    """The policy's answer, which has yet to pass `validate`. An exception in the policy becomes a refusal."""
    try:
        # The policy gets a copy, so that a refused plan cannot leave its edits in the stored memory.
        plan = policy.plan(snapshot, _through_json(memory) if memory else {})
        # A policy may compute its reasons lazily, and that code can raise too.
        if wants_reasons and isinstance(plan, Plan) and isinstance(plan.waiting, Mapping):
            return replace(plan, waiting=dict(plan.waiting))
        return plan
    except Exception as error:  # a third party's code may raise anything
        raise PlanRefused(describe_exception(error)) from error


def describe_exception(error: Exception) -> str:
    """One line that lets the author of a policy find the fault."""
    if isinstance(error, MisoError):
        return str(error)
    frames = [it for it in traceback.extract_tb(error.__traceback__) if not it.filename.startswith("<")]
    where = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
    return f"it raised {error!r}{where}."


def validate(snapshot: Snapshot, plan: Plan, *, uses_mps: bool = False, checks_mps_memory: bool = True) -> None:
    """Raises PlanRefused, naming the first rule that the plan breaks."""
    check_places(snapshot, plan, uses_mps=uses_mps, checks_mps_memory=checks_mps_memory)
    if not (plan.changes or plan.lease_changes or plan.lease_requests):
        return
    gpus = {gpu.id: gpu for gpu in snapshot.gpus}
    if why := broken_lease_rule(snapshot, plan, gpus, _targets(snapshot, plan.changes)):
        raise PlanRefused(why)


def check_places(snapshot: Snapshot, plan: Plan, *, uses_mps: bool, checks_mps_memory: bool) -> None:
    """All of `validate` but the rules of leases, for a plan whose leases have yet to be extended."""
    _check_types(snapshot, plan)
    if not plan.changes:
        return
    gpus = {gpu.id: gpu for gpu in snapshot.gpus}
    targets = _targets(snapshot, plan.changes)
    for job, place in targets.values():
        if job.place:
            _check_departure(job, gpus[job.place.gpu_id])
        if place:
            gpu = gpus.get(place.gpu_id)
            if not gpu:
                raise _refusal(job, place, "the snapshot has no such GPU")
            if why := _illegal_place(place, gpu, uses_mps, checks_mps_memory) or _unsuitable_place(job, place, gpu):
                raise _refusal(job, place, why)
    _check_neighbours(snapshot, gpus, targets, checks_mps_memory)
    if snapshot.nodes or snapshot.quotas:
        _check_totals(snapshot, gpus, targets.values())


def check_targets(snapshot: Snapshot, plan: Plan) -> None:
    """Raises PlanRefused unless the plan is well formed and names only jobs, GPUs and profiles that exist."""
    _check_types(snapshot, plan)
    if not plan.changes:
        return
    models = {gpu.id: gpu.model for gpu in snapshot.gpus}
    for job, place in _targets(snapshot, plan.changes).values():
        if place and place.gpu_id not in models:
            raise _refusal(job, place, "the snapshot has no such GPU")
        if place and not (models[place.gpu_id].profile(place.profile) and place.start >= 0):
            raise _refusal(job, place, f"the {models[place.gpu_id].name} has no such slice")


def _refusal(job: Job, place: Place, why: str) -> PlanRefused:
    return PlanRefused(f"job {job.id} cannot have {place}: {why}.")


def _check_types(snapshot: Snapshot, plan: Plan) -> None:
    if not isinstance(plan, Plan):
        raise PlanRefused(f"plan() returned {reprlib.repr(plan)}, which is not a Plan.")
    for name, kind in (("changes", Change), ("lease_requests", LeaseRequest), ("lease_changes", LeaseChange)):
        _check_items(getattr(plan, name), name, kind)
    for change in plan.changes:
        place = change.place
        # Exact types, because a look-alike such as numpy's int64 cannot be stored in the ledger.
        if place is not None and (type(place) is not Place or tuple(map(type, astuple(place))) != _PLACE_TYPES):
            raise PlanRefused(f"the place of job {change.job_id} must be a Place of plain str and int, not {place!r}.")
    if not isinstance(plan.waiting, Mapping):
        raise PlanRefused("Plan.waiting must map job ids to reasons.")
    if isinstance(plan.waiting, dict):  # any other mapping is lazy, and `call_policy` reads it if it is wanted
        for reason in {id(it): it for it in plan.waiting.values()}.values():
            _check_reason(reason)
    wake_at_s = plan.wake_at_s
    if wake_at_s is not None and not (isinstance(wake_at_s, int | float) and snapshot.now_s < wake_at_s < math.inf):
        raise PlanRefused("Plan.wake_at_s must be None, or a time later than Snapshot.now_s.")
    if not _is_plain_json(plan.memory):
        raise PlanRefused(
            "Plan.memory must be a dict of plain JSON: str keys, and only dict, list, str, int, float, bool and None."
        )


def _check_items(items: object, name: str, kind: type[Change | LeaseRequest | LeaseChange]) -> None:
    if not isinstance(items, tuple | list) or not all(isinstance(it, kind) for it in items):
        raise PlanRefused(f"Plan.{name} must be a tuple of {kind.__name__}.")
    for item in items:
        _check_reason(item.reason)


def _check_reason(reason: object) -> None:
    if not (type(reason) is str and reason.isprintable() and len(reason) <= _MAX_REASON_LENGTH):
        raise PlanRefused(
            f"a reason must be one line of at most {_MAX_REASON_LENGTH} characters, not {reprlib.repr(reason)}."
        )


def _through_json(memory: Memory) -> Memory:
    copy: Memory = msgspec.json.decode(msgspec.json.encode(memory))
    return copy


def _is_plain_json(memory: Memory) -> bool:
    """Whether the policy would get the same value back after a restart of the daemon."""
    try:
        return isinstance(memory, dict) and (not memory or _through_json(memory) == memory)
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.MsgspecError):
        return False


def _targets(snapshot: Snapshot, changes: Sequence[Change]) -> dict[str, _Target]:
    jobs = {job.id: job for job in snapshot.jobs}
    targets: dict[str, _Target] = {}
    for change in changes:
        job = jobs.get(change.job_id) if type(change.job_id) is str else None
        if not job:
            raise PlanRefused(f"the snapshot has no job {reprlib.repr(change.job_id)}.")
        if job.id in targets:
            raise PlanRefused(f"job {job.id} has more than one change.")
        if change.place == job.place:
            raise PlanRefused(f"the change of job {job.id} leaves it where it is. Omit jobs that do not move.")
        targets[job.id] = job, change.place
    return targets


def _check_departure(job: Job, gpu: Gpu) -> None:
    if not job.resizable:
        raise PlanRefused(f"job {job.id} is pinned, so it must keep {job.place}.")
    if not job.movable:
        raise PlanRefused(f"job {job.id} is not movable now, so it must keep {job.place}.")
    if not gpu.open:
        raise PlanRefused(f"job {job.id} is on a closed GPU, so it must keep {job.place}.")


def _illegal_place(place: Place, gpu: Gpu, uses_mps: bool, checks_mps_memory: bool) -> str:
    """Why no job can have this place; empty if one can."""
    model, profile = gpu.model, gpu.model.profile(place.profile)
    if not gpu.open:
        return "the GPU is closed"
    if not profile:
        return f"the {model.name} has only the profiles {', '.join(it.name for it in model.profiles)}"
    if place.start not in profile.starts:
        return f"that profile can start only at slot {', '.join(map(str, profile.starts))}"
    if place.slots(model) & gpu.blocked:
        return "it overlaps blocked slots"
    if not place.shared:
        return "" if place == place.slice else "`cap` and `part` apply only to a share of an MPS slice"
    if not uses_mps:
        return "the policy's definition does not set `uses_mps`"
    if not 1 <= place.cap <= 100:
        return "`cap` must be between 1 and 100"
    if place.cap < 100 and not model.allows_mps_caps:
        return f"`cap` must be 100 on the {model.name}, where cuBLAS can compute wrong results under a lower one"
    if checks_mps_memory and not model.profile(place.part):
        return "`part` must name the profile whose memory the job may use"
    return ""


def _unsuitable_place(job: Job, place: Place, gpu: Gpu) -> str:
    """Why this job cannot have a place that is legal in itself; empty if it can."""
    stays_on_node = job.place is not None and job.place.node == place.node
    if job.nodes is not None and place.node not in job.nodes and not stays_on_node:
        return "the job may not run on that node"
    if place.shared and not job.may_share and not (job.place and job.place.can_share_with(place)):
        return "the job has failed under MPS before"
    size = place.billed_profile(gpu.model)
    # A floor can rise while a job runs. Only the MPS cap may then change without the size following it.
    changes_only_cap = job.place is not None and replace(job.place, cap=place.cap) == place
    if not job.floor.admits(gpu.model, size) and not changes_only_cap:
        if size.compute > job.floor.most_compute:
            return f"the job may have at most {job.floor.most_compute} compute slices"
        return "that is below the job's floor"
    return ""


def _check_neighbours(
    snapshot: Snapshot, gpus: Mapping[GpuId, Gpu], targets: Mapping[str, _Target], checks_mps_memory: bool
) -> None:
    """Compares each new place with the others on its GPU, as they will be once the whole plan is carried out."""
    layouts: dict[GpuId, list[tuple[Job, Place]]] = {place.gpu_id: [] for _, place in targets.values() if place}
    for job in snapshot.jobs:
        place = targets[job.id][1] if job.id in targets else job.place
        if place and (layout := layouts.get((place.node, place.gpu))) is not None:
            layout.append((job, place))
    for job, place in targets.values():
        if place and (why := _conflict(job, place, layouts[place.gpu_id], gpus[place.gpu_id].model, checks_mps_memory)):
            raise _refusal(job, place, why)


def _conflict(
    job: Job, place: Place, layout: Sequence[tuple[Job, Place]], model: GpuModel, checks_mps_memory: bool
) -> str:
    slots, sizes = place.slots(model), [place.billed_profile(model)]
    for other, theirs in layout:
        if other is job or not slots & theirs.slots(model):
            continue
        if not place.can_share_with(theirs):
            return f"it overlaps the slice of job {other.id}"
        if other.user != job.user:
            return f"job {other.id} on that slice belongs to another user, and an MPS server serves one user"
        sizes.append(theirs.billed_profile(model))
    if checks_mps_memory and not place.slice_profile(model).holds(sizes):
        return "the parts of the jobs on that slice add up to more than the slice"
    return ""


def _check_totals(snapshot: Snapshot, gpus: Mapping[GpuId, Gpu], targets: Iterable[_Target]) -> None:
    """A plan may use what its own departures release. It need not repair a total that is already overdrawn."""
    cpus: Counter[str] = Counter()
    ram_mib: Counter[str] = Counter()
    compute: Counter[str] = Counter()
    for job, target in targets:
        for sign, place in ((-1, job.place), (1, target)):
            if place:
                cpus[place.node] += sign * job.cpus
                ram_mib[place.node] += sign * job.ram_mib
                for name in job.quotas:
                    compute[name] += sign * place.billed_profile(gpus[place.gpu_id].model).compute
    for name in sorted(cpus.keys() & snapshot.nodes.keys()):
        _check_total(cpus[name], snapshot.nodes[name].free_cpus, f"CPUs on {name}")
        _check_total(ram_mib[name], snapshot.nodes[name].free_ram_mib, f"MiB of RAM on {name}")
    for name in sorted(compute.keys() & snapshot.quotas.keys()):
        _check_total(compute[name], snapshot.quotas[name], f"compute slices under the limit {name}")


def _check_total(needed: int, free: int, what: str) -> None:
    if needed > max(0, free):
        raise PlanRefused(f"the plan needs {needed} more {what}, and {max(0, free)} are free.")

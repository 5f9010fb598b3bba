"""Rests a GPU that has failed to make a slice, for twice as long at each new failure."""

from collections.abc import Iterator

from msgspec.structs import replace

from slurm_miso.daemon.control.pauses import doubling_pause_s
from slurm_miso.daemon.control.results import Results, amend_ledger
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.daemon_status import Problem
from slurm_miso.model.geometry import gpu_key
from slurm_miso.model.ledger import GpuFailures
from slurm_miso.model.words import counted

_MAX_DOUBLINGS = 6


def record(tick: Tick) -> Results:
    """This reads only the nodes' reports, because a job that could not be requeued has already left the queue."""
    retry_s = tick.config.retry_s
    latest = {
        gpu_key((node.node, failure.gpu)): failure
        for node in tick.input.nodes.values()
        for failure in node.failures
        if failure.gpu is not None
    }
    failures, resting = dict(tick.ledger.gpu_failures), dict(tick.ledger.resting)
    for key, known in tick.ledger.gpu_failures.items():
        if known.count and tick.now_s > known.rested_until_s + retry_s * 2**_MAX_DOUBLINGS:
            failures[key] = replace(known, count=0)
    for key, failure in latest.items():
        known = failures.get(key) or GpuFailures(failure, 0, 0.0)
        if key in failures and known.latest == failure:
            continue
        if known.count and key in resting:  # jobs that were admitted together count as one failure
            failures[key] = replace(known, latest=failure)
        else:
            resting[key] = tick.now_s + doubling_pause_s(retry_s, known.count, _MAX_DOUBLINGS)
            failures[key] = GpuFailures(failure, known.count + 1, resting[key])
    yield amend_ledger(gpu_failures=failures, resting=resting)


def problems(tick: Tick) -> Iterator[Problem]:
    for (node, index), gpu in tick.gpus.items():
        key, name = gpu_key((node, index)), f"GPU {index} of {node}"
        check = f"On {node}, check the GPU with nvidia-smi and dmesg"
        if gpu.fault:
            text = f"{name} cannot make slices, and gets no job until a trial slice succeeds: {gpu.fault}"
            yield Problem(text, f"{check}. `slurm-miso node sync` there makes a trial slice.", is_fatal=True)
        elif key in tick.ledger.resting and (known := tick.ledger.gpu_failures.get(key)):
            times = counted(known.count, "time")
            text = f"{name} is being rested, since it has lately failed {times} to make a slice: {known.latest.reason}"
            yield Problem(text, f"{check}. It returns to service by itself.")

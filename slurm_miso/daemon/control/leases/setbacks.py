"""Pauses borrowing where it has failed, for twice as long at each new failure."""

from collections.abc import Iterator

from slurm_miso.daemon.control.pauses import doubling_pause_s
from slurm_miso.daemon.control.results import NewSetback, Results, amend_ledger
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.daemon_status import Problem
from slurm_miso.model.ledger import Setback

_MAX_DOUBLINGS = 4
REFUSED_FIX = (
    "The lease user must be able to run a --gres=gpu:1 job there, as many times as there are GPUs to borrow. "
    'See "What leases need" in docs/install.md.'
)


def forget_old(tick: Tick) -> Results:
    memory_s = tick.config.retry_s * 2**_MAX_DOUBLINGS
    recent = {key: it for key, it in tick.ledger.lease_setbacks.items() if tick.now_s < it.until_s + memory_s}
    yield amend_ledger(lease_setbacks=recent)


def record(tick: Tick, key: str, text: str, fix: str = "", *, lease_id: str = "", free_gpus: int = 0) -> Results:
    """`key` is a GPU's key, a node's name or a scope's digest. A setback without a fix needs no operator."""
    known = tick.ledger.lease_setbacks.get(key)
    if known and lease_id and known.lease_id == lease_id:
        return
    if known and tick.pool.setback(key):  # the leases that one power cut has ended count as one failure
        yield NewSetback(key, Setback(text, fix, known.count, known.until_s, lease_id, free_gpus))
        return
    count = known.count if known else 0
    until_s = tick.now_s + doubling_pause_s(tick.config.retry_s, count, _MAX_DOUBLINGS)
    yield NewSetback(key, Setback(text, fix, count + 1, until_s, lease_id, free_gpus))


def problems(tick: Tick) -> Iterator[Problem]:
    in_force = (it for key, it in tick.ledger.lease_setbacks.items() if tick.pool.setback(key))
    for text, fix in dict.fromkeys((it.text, it.fix) for it in in_force if it.fix):
        yield Problem(text, fix)

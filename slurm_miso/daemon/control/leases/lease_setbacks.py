"""Pauses borrowing where it has failed, for twice as long at each new failure."""

from collections.abc import Iterator

from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.daemon_status import Problem
from slurm_miso.model.ledger import Setback

_MAX_DOUBLINGS = 4
REFUSED_FIX = (
    "The lease user must be able to run a --gres=gpu:1 job there, as many times as there are GPUs to borrow. "
    "See docs/pool.md."
)


def forget_old(tick: Tick) -> None:
    memory_s = tick.config.retry_s * 2**_MAX_DOUBLINGS
    tick.pool.setbacks = {key: it for key, it in tick.pool.setbacks.items() if tick.now_s < it.until_s + memory_s}


def record(tick: Tick, key: str, text: str, fix: str = "", *, lease_id: str = "", free_gpus: int = 0) -> None:
    """`key` is a GPU's key, a node's name or a scope's digest. A setback without a fix needs no operator."""
    known = tick.pool.setbacks.get(key)
    if known and lease_id and known.lease_id == lease_id:
        return
    count = known.count if known else 0
    until_s = tick.now_s + tick.config.retry_s * 2 ** min(count, _MAX_DOUBLINGS)
    tick.pool.setbacks[key] = Setback(text, fix, count + 1, until_s, lease_id, free_gpus)


def problems(tick: Tick) -> Iterator[Problem]:
    for text, fix in dict.fromkeys(
        (it.text, it.fix) for key, it in tick.pool.setbacks.items() if tick.pool.setback(key)
    ):
        if fix:
            yield Problem(text, fix)

"""Writes each wrapper's order to the spool, and writes it again while the wrapper has not read it.

An NFS client that uses directory delegations can miss a new file until the directory changes again. `doctor` asks
for them to be turned off, and writing again is such a change where they have not been.
"""

from slurm_miso.daemon.control.results import JobAmendment, Results, amend
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.actions import SendOrder
from slurm_miso.model.cluster import SlurmJob, State
from slurm_miso.model.messages import WAITING, Order, Report, Verb

_REPEAT_S = 5.0


def give(job: SlurmJob, move: int, verb: Verb, reason: str, wait_s: float = 0.0) -> JobAmendment:
    """The order goes into the ledger first, and `send` takes it from there."""
    return amend(job, order=Order(job.run, move, verb, reason, wait_s, job.ticket.since))


def send(tick: Tick) -> Results:
    for job_id, record in tick.ledger.jobs.items():
        job, order = tick.jobs[job_id], record.order
        if not (order and order.run == job.run and job.state is State.RUNNING):
            continue
        is_written = order == tick.input.orders.get(job_id)
        if not is_written or (tick.now_s > record.order_sent_s + _REPEAT_S and _is_unread(order, tick.report(job))):
            yield SendOrder(job, order, is_repeat=is_written)
            yield amend(job, order_sent_s=tick.now_s)


def _is_unread(order: Order, report: Report | None) -> bool:
    if not report:
        return False
    if order.verb is Verb.SAVE:
        return report.move < order.move
    return report.phase in WAITING and report.answered < order.move

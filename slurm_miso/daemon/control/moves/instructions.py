"""Writes each wrapper's instruction to the spool, and writes it again while the wrapper has not read it.

An NFS client that uses directory delegations can miss a new file until the directory changes again. `doctor` asks
for them to be turned off, and writing again is such a change where they have not been.
"""

from dataclasses import replace

from slurm_miso.daemon.control.results import JobAmendment, Results, amend
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.actions import SendInstruction
from slurm_miso.model.cluster import SlurmJob, State
from slurm_miso.model.messages import WAITING, Instruction, Report, Verb

_REPEAT_S = 5.0


def give(job: SlurmJob, move: int, verb: Verb, reason: str, wait_s: float = 0.0) -> JobAmendment:
    """The instruction goes into the ledger first, and `send` takes it from there."""
    return amend(job, instruction=Instruction(job.run, move, verb, reason, wait_s, job.ticket.since))


def send(tick: Tick) -> Results:
    for job_id, record in tick.ledger.jobs.items():
        job, instruction = tick.jobs[job_id], record.instruction
        if not (instruction and instruction.run == job.run and job.state is State.RUNNING):
            continue
        instruction = replace(instruction, reason=tick.input.for_owner(job, instruction.reason))
        report = tick.report(job)
        is_written = instruction == tick.input.instructions.get(job_id)
        if not is_written or (tick.now_s > record.instruction_sent_s + _REPEAT_S and _is_unread(instruction, report)):
            in_public = bool(report and not report.reads_own_directory)
            yield SendInstruction(job, instruction, is_repeat=is_written, in_public=in_public)
            yield amend(job, instruction_sent_s=tick.now_s)


def _is_unread(instruction: Instruction, report: Report | None) -> bool:
    if not report:
        return False
    if instruction.verb is Verb.SAVE:
        return report.move < instruction.move
    return report.phase in WAITING and report.answered < instruction.move

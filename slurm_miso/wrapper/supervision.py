"""Sets up a supervisor for one `slurm-miso run` of a batch script, and closes its log when the program is over."""

import os
import signal
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

from slurm_miso.errors import MisoError
from slurm_miso.model.messages import Phase, Report
from slurm_miso.slurm.own_job import OwnJobClient, PreemptionRule
from slurm_miso.wrapper.continuity.continuity import Continuity
from slurm_miso.wrapper.continuity.run_ids import RunIds, RunState
from slurm_miso.wrapper.link import SpoolLink
from slurm_miso.wrapper.log import say
from slurm_miso.wrapper.outlasting.keeper import Keeper
from slurm_miso.wrapper.pins import Pins
from slurm_miso.wrapper.plain_job import PlainLink
from slurm_miso.wrapper.preemption import PreemptionWatch
from slurm_miso.wrapper.program import processes
from slurm_miso.wrapper.program.spec import Spec
from slurm_miso.wrapper.protocol import Exit
from slurm_miso.wrapper.receipt import how_to_continue, receipt
from slurm_miso.wrapper.supervisor import PASSED_ON, Supervisor


class Supervision:
    def __init__(self, spec: Spec, pins: Pins, continuity: Continuity, run_ids: RunIds, keeper: Keeper) -> None:
        self._spec, self._journal, self._pins = spec, pins.journal, pins
        self._continuity, self._run_ids, self._run_id = continuity, run_ids, os.environ["SLURM_MISO_RUN_ID"]
        self._keeper, keeper.on_left_for_later = keeper, self._on_left_for_later
        self._first = self._first_report()
        self.is_being_requeued = self.was_terminated = False

    def _first_report(self) -> Report:
        journal, spec = self._journal, self._spec
        earlier = [stint.batches for stint in journal.stints() if stint.stage == spec.stage]
        batches = earlier[-1] if earlier else 0
        first = Report(journal.run, 0, stage=spec.stage, batches=batches, total=spec.total, since=journal.since)
        last = journal.spool.read_report(os.getuid(), journal.job_id) if journal.spool else None
        if not last or last.run != journal.run:
            return first
        first = replace(first, sequence=last.sequence, move=last.move, answered=last.answered)
        return replace(first, stalled_s=last.stalled_s, notices=last.notices)

    def run(self, rule: PreemptionRule) -> int:
        """Returns the wrapper's exit status."""
        journal, spool = self._journal, self._journal.spool
        signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)
        marks = processes.marks_of_run()
        with ExitStack() as stack:
            stack.callback(self._keeper.close)
            spool_link = preemption = None
            if spool:
                spool_link = stack.enter_context(closing(SpoolLink(spool, self._pins, marks)))
            if rule is PreemptionRule.WITH_GRACE_TIME:
                watch = PreemptionWatch(OwnJobClient(), journal, self._on_left_for_later)
                preemption = stack.enter_context(closing(watch))
            link = spool_link or PlainLink(self._pins)
            supervisor = Supervisor(
                self._spec,
                link,
                self._first,
                continuity=self._continuity,
                keeper=self._keeper,
                preemption=preemption,
                has_slice=bool(spool),
            )
            status = supervisor.run()
        self.was_terminated = bool(supervisor.ending_signal) or signal.SIGTERM in signal.sigpending()
        self.is_being_requeued = supervisor.report.phase in (Phase.PARKED, Phase.PREEMPTED, Phase.OUT_OF_TIME)
        if self.is_being_requeued:
            processes.end_batch_script(marks)
            return status
        if supervisor.exit is Exit.SAVED:
            self._run_ids.mark(self._run_id, RunState.STOPPED)
        if spool_link:
            self._print_receipt(spool_link, supervisor)
        elif supervisor.exit is Exit.SAVED:
            say(how_to_continue(self._run_id))
        if supervisor.stopped_because:  # the script's later lines would take half a result for a whole one
            processes.end_batch_script(marks)
        return status

    def _on_left_for_later(self) -> None:
        """The program has saved, and Slurm is about to end or requeue the job."""
        self._run_ids.mark(self._run_id, RunState.PREEMPTED)
        say(how_to_continue(self._run_id))

    def _print_receipt(self, link: SpoolLink, supervisor: Supervisor) -> None:
        with suppress(OSError, MisoError):  # the link has already reported a spool that is gone
            self._journal.add_stint(link.stint(supervisor.report))
            stints = [stint for stint in self._journal.stints() if stint.stage == self._spec.stage]
            for text in receipt(stints, supervisor.exit, self._run_id):
                say(text)

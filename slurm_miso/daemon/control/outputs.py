"""Collects the steps' actions, events and reasons. Only `reconcile` holds the collection."""

from collections.abc import Iterable

from slurm_miso.daemon.control.results import Event, JobAmendment, Reasons, Remark, Result
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.actions import Action, Update
from slurm_miso.model.cluster import SlurmJob


class Outputs:
    def __init__(self) -> None:
        self.actions: list[Action] = []
        self.events: list[tuple[SlurmJob, str]] = []
        self.reasons: dict[str, str] = {}

    def take(self, tick: Tick, results: Iterable[Result]) -> Tick:
        """Keeps a step's outputs, and returns the tick with the step's changes to the ledger."""
        for_ledger: list[Result] = []
        for result in results:
            if isinstance(result, JobAmendment):  # by far the most frequent
                for_ledger.append(result)
            elif isinstance(result, Event):
                self.events.append((result.job, result.text))
            elif isinstance(result, Reasons):
                self.reasons.update(result.by_job)
            elif isinstance(result, Remark):
                self._add_to_reason(result)
            elif isinstance(result, Action):
                self.actions.append(result)
            else:
                for_ledger.append(result)
        return tick.after(for_ledger) if for_ledger else tick

    def edited_jobs(self) -> set[str]:
        return {action.job.id for action in self.actions if isinstance(action, Update)}

    def _add_to_reason(self, remark: Remark) -> None:
        reason = self.reasons.get(remark.job_id)
        if not reason:
            self.reasons[remark.job_id] = remark.text
        elif remark.text not in reason:
            self.reasons[remark.job_id] = f"{reason}; {remark.text}"

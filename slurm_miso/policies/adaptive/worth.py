"""What each job is worth on each size: its weight, times its speed there, less what a restart would take.

The constants were chosen on generated traces, and the mean completion time is flat around each of them.
"""

import numpy as np
from numpy.typing import NDArray

from slurm_miso.model.geometry import GpuModel
from slurm_miso.model.plan import Rules
from slurm_miso.model.snapshot import Job, Snapshot
from slurm_miso.policies.adaptive import lending, orders
from slurm_miso.policies.adaptive.facts import Facts
from slurm_miso.policies.packing import NEVER, Values

_UNKNOWN_LEFT = 2.7  # horizons of work that a job is taken to have left at least, besides as much as it has done
_NEXT_MOVE = 1.6  # a move tends to bring another, so a restart is counted this many times
_WEAR = 0.18  # and a little more for each one that the job has had, which keeps it clear of the cap
_PUT_BACK = 0.8  # of a restart: what a job that is sent back to the queue will pay to resume
_PATIENCE = 0.22  # of the horizon: how soon a slice must fall free for a job to wait for it
_PINNED_PRICE = 0.4  # of its worth, for a whole GPU that can never be taken back
_CROWDED = 0.75  # jobs for each GPU, from which that price sets in
_LIGHTEST = 1e-3
_LEAST_WORTH = 1e-5  # above what the search ignores, so that no job is left waiting beside idle room
_EARLIER = 1e-9
_HOPEFULS = _RUSHED = 8
_FIRST_COME, _OVERDUE_BONUS = 1e2, 1e4

Flags = NDArray[np.bool_]


class Worth:
    """Each array has a row for each job of the snapshot."""

    def __init__(self, snapshot: Snapshot, rules: Rules, facts: Facts) -> None:
        jobs = self._jobs = snapshot.jobs
        self._models = {gpu.id: gpu.model for gpu in snapshot.gpus}
        self.believe = facts.speeds
        self.rows = {job.id: row for row, job in enumerate(jobs)}
        tables = {model: facts.table(jobs, model) for model in dict.fromkeys(self._models.values())}
        self.speeds = {model: speeds for model, (_, speeds) in tables.items()}
        columns = next(iter(tables.values()))[0]
        submitted_s, worked_s, served_s, stall_s, restarts, priority, *flags, self._known_left_s = columns
        resizable, movable, waits = (flag == 1 for flag in flags)
        self.waits: Flags = waits
        self.free: Flags = waits | (movable & resizable & (restarts < rules.max_restarts))

        self._horizon_s = _horizon_s(snapshot, rules, submitted_s)
        guess_s = _usual_left_s(rules, self._known_left_s) + worked_s
        left_s = np.where(np.isnan(self._known_left_s), guess_s, self._known_left_s)
        weight = orders.weights(snapshot, rules, left_s, served_s) * np.sqrt(priority / priority.max())
        weight = np.maximum(weight, _LIGHTEST) * (1 - _EARLIER * np.arange(len(jobs)))

        price = _PINNED_PRICE * np.clip(len(jobs) / len(snapshot.gpus) - _CROWDED, 0, 1)
        wear_s = _WEAR * restarts * np.maximum(stall_s, rules.horizon_s / 10)  # cheap restarts reach the cap too
        self.staying: dict[GpuModel, Values] = {}
        self.entering: dict[GpuModel, Values] = {}
        for model, speed in self.speeds.items():
            self.staying[model] = np.maximum(weight[:, None] * speed, _LEAST_WORTH)
            kept = _kept(left_s, speed, stall_s, wear_s, self._horizon_s)
            offered = speed > 0
            if rules.pinned_may_grow:
                kept *= 1 - price * np.outer(~resizable, [model.share(it) ** 2 for it in model.profiles])
            else:
                offered &= resizable[:, None] | (offered.cumsum(axis=1) == 1)
            if snapshot.quotas:
                offered &= np.array([it.compute for it in model.profiles]) <= self._most_compute(snapshot)[:, None]
            self.entering[model] = np.where(offered, np.maximum(self.staying[model] * kept, _LEAST_WORTH), NEVER)

        waited_s = snapshot.now_s - submitted_s - worked_s
        self.overdue: Flags = waited_s >= rules.max_wait_s - 1e-6
        self.kept = lending.kept_slots(tuple(self._models.items()), rules.kept_sizes) if rules.kept_sizes else {}
        self.barred = (
            {row for row, job in enumerate(jobs) if not lending.may_borrow(job, rules)} if self.kept else set()
        )
        self.claimants = lending.claimants(snapshot, rules) if self.kept else []
        self.overdue[self.claimants] = True
        self.barred -= set(np.flatnonzero(self.overdue).tolist())  # or a large pinned job could starve
        # An overdue job that runs is not put back, unless the room may be a loan.
        self.outside: Values = np.where(self.overdue & ~waits, -_OVERDUE_BONUS if self.claimants else NEVER, 0.0)
        self.outside -= ~waits * _PUT_BACK * weight * stall_s / (self._horizon_s + stall_s)
        if rules.order == "fifo":
            self.outside[~waits] = -_FIRST_COME
        self.hopes: dict[int, str] = {}
        self._hope_for_departures(waits & ~self.overdue & (waited_s < self._horizon_s))
        self.rushed = self._rush(waits & self.overdue)
        coming_s = (rules.max_wait_s - waited_s)[waits & ~self.overdue]
        self.next_change_s = snapshot.now_s + float(coming_s.min()) if len(coming_s) else None

    def _shape(self, job: Job) -> tuple[GpuModel, int]:
        assert job.place
        model = self._models[job.place.gpu_id]
        return model, model.size_of(job.place.profile)

    def _most_compute(self, snapshot: Snapshot) -> Values:
        def most(job: Job) -> float:
            model, size = self._shape(job) if job.place else (None, 0)
            left = min((snapshot.quotas.get(name, np.inf) for name in job.quotas), default=np.inf)
            return max(left, 0) + (model.profiles[size].compute if model else 0)

        return np.array([most(job) for job in self._jobs])

    def _hope_for_departures(self, hopeful: Flags) -> None:
        """Waiting a moment for a slice that is about to fall free beats restarting a neighbour."""
        if not hopeful.any():
            return
        patience_s = _PATIENCE * self._horizon_s
        leaving = {}
        for row in np.flatnonzero(self._known_left_s < patience_s).tolist():
            if place := self._jobs[row].place:
                model, size = self._shape(self._jobs[row])
                in_s = self._known_left_s[row] / max(self.speeds[model][row, size], 1e-6)
                leaving[self._jobs[row].id] = place.node, model, size, max(0.0, 1 - in_s / patience_s)
        best = np.max([entering.max(axis=1) for entering in self.entering.values()], axis=0)
        for row in sorted(np.flatnonzero(hopeful).tolist(), key=lambda row: -best[row])[:_HOPEFULS]:
            nodes = self._jobs[row].nodes
            options = (
                (self.entering[model][row, size] * soon, job_id)
                for job_id, (node, model, size, soon) in leaving.items()
                if soon and (nodes is None or node in nodes)
            )
            value, job_id = max(options, default=(0.0, ""))
            if value > 0:
                self.outside[row], self.hopes[row] = value, job_id
                del leaving[job_id]

    def _rush(self, overdue: Flags) -> list[int]:
        """The first few overdue jobs outweigh all others, and each outweighs those behind it."""
        rushed: list[int] = []
        hosts: dict[GpuModel, set[str]] = {}
        for (node, _), model in self._models.items() if overdue.any() else ():
            hosts.setdefault(model, set()).add(node)
        for row in dict.fromkeys([*self.claimants, *np.flatnonzero(overdue).tolist()]):
            nodes = self._jobs[row].nodes
            able = (on for model, on in hosts.items() if self.entering[model][row].max() > NEVER)
            if any(nodes is None or not nodes.isdisjoint(on) for on in able):
                self.outside[row] = -_OVERDUE_BONUS * 2 ** (_RUSHED - len(rushed))
                rushed.append(row)
                if len(rushed) == _RUSHED:
                    break
        return rushed


def _horizon_s(snapshot: Snapshot, rules: Rules, submitted_s: Values) -> float:
    """A layout lasts longer when few jobs have lately come for each GPU."""
    lately = np.exp(np.minimum(submitted_s - snapshot.now_s, 0) / (2 * rules.horizon_s)).sum() / len(snapshot.gpus)
    return float(rules.horizon_s / np.sqrt(min(lately + 0.125, 4)))


def _usual_left_s(rules: Rules, known_left_s: Values) -> float:
    """Where jobs run for hours, a newcomer that is taken for a short one would put a neighbour out for nothing."""
    least_s, known_s = _UNKNOWN_LEFT * rules.horizon_s, known_left_s[~np.isnan(known_left_s)]
    return max(least_s, float(least_s**0.25 * np.median(known_s) ** 0.75)) if len(known_s) else least_s


def _kept(left_s: Values, speed: Values, stall_s: Values, wear_s: Values, horizon_s: float) -> Values:
    """The part of a new place's worth that is left after the restart."""
    longest_s = np.maximum(horizon_s, 2 * stall_s)  # or a job that is slow to restart would never be worth resuming
    span_s = np.minimum(left_s[:, None] / np.maximum(speed, 1e-6), longest_s[:, None]) + 1e-6
    wear = np.maximum(1 - (wear_s / longest_s)[:, None] / np.maximum(speed, 0.1), 0.2)
    return np.asarray(span_s / (span_s + _NEXT_MOVE * stall_s[:, None]) * wear)

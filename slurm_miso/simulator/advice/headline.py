"""The recommendation, in sentences. Each one that has a figure also names what the figure assumes."""

from collections.abc import Sequence
from dataclasses import dataclass

from slurm_miso import catalogue
from slurm_miso.model.words import counted
from slurm_miso.simulator.advice.search import RESIZABLE, SHORT_WAIT, Findings, Outcome
from slurm_miso.simulator.advice.site import SiteWorkload
from slurm_miso.simulator.kinds import Kinds
from slurm_miso.simulator.traces.records import TraceRecord
from slurm_miso.simulator.whole_site.node_size import describe_node, scarcest

_WORTHWHILE = 0.05  # the smallest fall in mean JCT that counts as a gain
_SMALL_SHARE = 0.05  # the least share of GPU time on slices that is worth a recommendation
_NO_CHANGE = 0.005
_LITTLE = "There is little to gain from slurm-miso"
_ONLY_WITH = {
    "none": ", and have jobs ask for slices.",
    "half": " only if jobs will ask for slices, and at least half of them will be resizable.",
    "all": " only if jobs will ask for slices, and nearly all of them will be resizable.",
}


def jct_change(outcome: Outcome, today: Outcome) -> float:
    return outcome.figures.mean_jct_s / today.figures.mean_jct_s - 1


def jct_changes(outcome: Outcome, today: Outcome) -> list[float]:
    pairs = zip(outcome.results, today.results, strict=True)
    return [own.figures["mean_jct_s"] / before.figures["mean_jct_s"] - 1 for own, before in pairs]


def gains(outcome: Outcome, over: Outcome) -> bool:
    return jct_change(outcome, over) <= -_WORTHWHILE


def percent_range(changes: Sequence[float]) -> str:
    return f"{min(changes):+z.0%} to {max(changes):+z.0%}".replace("+0%", "0%")


def _less_or_more(change: float) -> str:
    if abs(change) < _NO_CHANGE:
        return "no change"
    return f"{abs(change):.0%} {'less' if change < 0 else 'more'}"


@dataclass(frozen=True)
class Verdict:
    site: SiteWorkload
    found: Findings
    jobs: Sequence[TraceRecord]  # those that the figures cover
    sliceable_share: float
    recorded_wait_s: float | None

    def recommendation(self) -> tuple[str, list[str]]:
        """The choice, which is "pool", "split" or "none", and the sentences."""
        if obstacle := self._obstacle():
            return "none", [f"{_LITTLE}: {obstacle}."]
        found, gpus = self.found, counted(self.site.gpus, "GPU")
        assert found.routed
        split, pool = found.splits.get("half"), found.pools["half"]
        if split and gains(split, pool) and gains(split, found.today) and self._is_fair(split):
            choice, advice = "split", f"Dedicate {split.arrangement.dedicated:,} of the {gpus} to slices."
        elif gains(found.routed, found.today):
            choice, advice = "pool", f"Run the {gpus} as one pool, and turn routing on."
        elif enough := next((it for it in RESIZABLE if gains(found.pools[it], found.today)), None):
            choice, advice = "pool", f"Run the {gpus} as one pool{_ONLY_WITH[enough]}"
        else:
            choice, advice = "none", f"{_LITTLE}."
        sentences = [
            self._unchanged_jobs(found.routed),
            self._asking_for_slices(choice),
            *self._remarks(choice),
            advice,
        ]
        if choice != "none" and jct_change(found.routed, found.today) >= _NO_CHANGE:
            sentences.append("Leave routing off.")
        return choice, sentences

    def _obstacle(self) -> str:
        today = self.found.today.figures
        if self.sliceable_share < _SMALL_SHARE:
            if all(catalogue.lacks_mig(job.gpu_type) for job in self.jobs):
                return "these GPUs have no MIG"
            return f"at most {self.sliceable_share:.1%} of the GPU time could use a slice"
        if not self.found.pools:
            return "no job in this period could use a slice"
        if self.found.today.has_queue:
            return ""
        gpus = counted(self.site.gpus, "GPU")
        no_queue = f"on {gpus} these jobs hardly wait, and a slice is no faster than a whole GPU"
        if self.recorded_wait_s is None:
            return f"{no_queue}. The history records no waits, so make sure that --gpus gives the cluster's real size"
        if self.recorded_wait_s >= SHORT_WAIT * today.mean_jct_s:
            return f"{no_queue}. But the history shows a mean wait of {self.recorded_wait_s:,.0f} s, so check --gpus"
        return no_queue

    def _unchanged_jobs(self, routed: Outcome) -> str:
        today = self.found.today
        assumed, guesses = self._assumed([job for job in self.jobs if job.kind]), []
        if self.site.kinds in (Kinds.WORKLOADS, Kinds.BURSTS):
            guesses.append("which jobs are alike")
        if self.site.must_guess_use(self.jobs):
            guesses.append("how busy jobs keep a GPU")
        if guesses:
            assumed += f", and a guess at {' and at '.join(guesses)}"
        if not any(it.figures["sliced"] for it in routed.results):
            return f"With no job changed, routing would give no job a slice, in a simulation {assumed}."
        change, mean = jct_change(routed, today), "the mean time from submission to completion"
        gain = f"{'cut' if change < 0 else 'raise'} {mean} by {abs(change):.0%}"
        if abs(change) < _NO_CHANGE:
            gain = f"leave {mean} as it is"
        if len(routed.results) > 1:
            changes = jct_changes(routed, today)
            gain += (
                f" (from {_less_or_more(min(changes))} to {_less_or_more(max(changes))} in {len(changes)} stretches)"
            )
        hours = today.figures.gpu_hours
        freed = hours - routed.figures.gpu_hours
        digits = 0 if hours >= 100 else 1
        if round(freed, digits) > 0:
            gain += f" and free {freed:,.{digits}f} of {hours:,.{digits}f} GPU-hours"
        elif round(freed, digits) < 0:
            gain += f" and take {-freed:,.{digits}f} GPU-hours more than today's {hours:,.{digits}f}"
        return f"With no job changed, slices would {gain}, in a simulation {assumed}."

    def _asking_for_slices(self, choice: str) -> str:
        outcomes = self.found.splits if choice == "split" else self.found.pools
        none, half, every = (self._change(outcomes[it]) for it in RESIZABLE)
        where = "on dedicated GPUs" if choice == "split" else "from one pool"
        return (
            f"If one-GPU jobs asked for slices {where}, the mean completion time would {none} with none of them "
            f"resizable, {half} with half, and {every} with all, {self._assumed(self._sliceable())}."
        )

    def _remarks(self, choice: str) -> list[str]:
        found, remarks = self.found, []
        assumed, pool, split = self._assumed(self._sliceable()), found.pools["half"], found.splits.get("half")
        if choice == "pool" and not self._is_fair(pool):
            remarks.append("With half of them resizable, jobs of several GPUs would wait longer than today.")
        remarks += self._limit_of_nodes()
        if choice == "pool" and gains(found.pools["none"], found.pools["all"]):
            remarks.append("Resizing does not pay here, with restarts as long as --restart-cost.")
        if choice == "pool" and split and gains(split, pool) and not self._is_fair(split):
            remarks.append("A fixed split has a lower mean, but jobs of several GPUs would wait longer than today.")
        for it in found.static:
            if it.arrangement.layout and gains(it, found.today) and gains(it, pool):
                cut = f"{counted(it.arrangement.dedicated, 'GPU')}, cut {'+'.join(map(str, it.arrangement.layout))}"
                remarks.append(
                    f"A static partition of {cut}, does better: the time would {self._change(it)}, {assumed}."
                )
        return remarks

    def _limit_of_nodes(self) -> list[str]:
        found, site = self.found, self.site
        assert found.routed
        for outcome, whose in ((found.routed, "for unchanged jobs"), (found.pools["half"], "with half resizable")):
            ample = found.with_ample_nodes(outcome)
            if not ample or not gains(ample, found.baseline(ample)):
                continue
            if jct_change(ample, found.baseline(ample)) > jct_change(outcome, found.today) - _WORTHWHILE:
                continue
            scarce = describe_node(scarcest(site.node_size, self._sliceable()))
            remarks = [
                f"Nodes of {scarce} limit the gain: on nodes with ample CPUs and RAM, the time "
                f"would {self._change(ample)} {whose}, {self._assumed(self._sliceable())}."
            ]
            if site.is_node_size_inferred:
                remarks.append(
                    "If your nodes are larger than the history shows, give --cpus-per-node and --ram-per-node."
                )
            return remarks
        return []

    def _sliceable(self) -> list[TraceRecord]:
        return [job for job in self.jobs if not self.site.whole_gpu_reason(job)]

    def _assumed(self, jobs: Sequence[TraceRecord]) -> str:
        unknown = sum(not (job.memory_mib or job.slice) for job in jobs)
        if not unknown:
            words = "with recorded GPU memory and assumed speeds" if jobs else "with assumed speeds"
        elif unknown < len(jobs):
            words = f"with assumed speeds, and assumed GPU memory for {unknown:,} of {counted(len(jobs), 'job')}"
        else:
            words = "with assumed GPU memory and assumed speeds"
        return words

    def _change(self, outcome: Outcome) -> str:
        change = jct_change(outcome, self.found.baseline(outcome))
        if abs(change) < _NO_CHANGE:
            return "stay the same"
        return f"{'fall' if change < 0 else 'rise'} by {abs(change):.0%}"

    def _is_fair(self, outcome: Outcome) -> bool:
        """A split can shorten the mean by starving the few large jobs, which no site would accept."""
        today = self.found.today.figures
        return outcome.figures.large_wait_s <= (1 + _WORTHWHILE) * today.large_wait_s + _WORTHWHILE * today.mean_jct_s

"""The order of a rehearsal's runs, and the verdict that follows from them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from slurm_miso.errors import MisoError
from slurm_miso.wrapper.isolation import Interrupted, temporary_workspace
from slurm_miso.wrapper.link import say
from slurm_miso.wrapper.program.spec import Spec
from slurm_miso.wrapper.rehearsal.comparison import RunComparison, compare_runs
from slurm_miso.wrapper.rehearsal.director import StartPlan, StartResult
from slurm_miso.wrapper.rehearsal.findings import Findings, some_of
from slurm_miso.wrapper.rehearsal.runs import RehearsedRun, RunMaker

_LEAST_WORK_AFTER_RESUME_S = 2.0


@dataclass(frozen=True)
class _Pair:
    undisturbed: RehearsedRun
    interrupted: RehearsedRun | None = None
    comparison: RunComparison | None = None  # None if a run had a problem
    same_batch: bool = False

    @property
    def problem(self) -> str:
        return (self.interrupted or self.undisturbed).last.problem


def rehearse(
    spec: Spec,
    *,
    work_s: float,
    limit_s: float,
    compare_at: int | None = None,
    isolate: Sequence[Path] = (),
    copy: bool = False,
) -> Findings:
    """The program is interrupted after `work_s` of work. It may take `limit_s` to start, or to save."""
    if compare_at is not None and spec.signal:
        raise MisoError(
            "--compare-at cannot be used with --signal: a signal does not stop a program at an exact batch."
        )
    try:
        with temporary_workspace(spec.command, isolate, copy=copy) as workspace:
            runs = RunMaker(spec, workspace)
            findings = _find(runs, work_s, limit_s, compare_at)
    except (Interrupted, KeyboardInterrupt):
        return Findings(problem="the rehearsal was interrupted.")
    if refused := next((start.refused_write for start in runs.starts if start.refused_write), ""):
        findings.unchecked.append(f"all of its results: {refused}")
    return findings


def _find(runs: RunMaker, work_s: float, limit_s: float, compare_at: int | None) -> Findings:
    plan = StartPlan(limit_s, save_at=compare_at)
    if compare_at is None:
        save_after_s = work_s + max(2 * work_s, _LEAST_WORK_AFTER_RESUME_S)
        plan = replace(plan, save_after_s=save_after_s, may_finish_within_s=save_after_s + (limit_s - work_s) / 2)
    pair = _run_pair(runs, plan, work_s)
    findings = _measurements(pair)
    comparison, ended = pair.comparison, pair.undisturbed.last
    if not comparison:
        return findings
    if ended.saved and pair.same_batch:
        findings.compared_at = ended.batches
        findings.notes.append(f"Both runs were stopped at batch {ended.batches} and compared there.")
        findings.unchecked.append(
            f"what the program does after batch {ended.batches} (--compare-at sets a later batch)"
        )
    elif pair.same_batch:
        findings.notes.append("Both runs were compared at their end.")
    _add(findings, comparison)
    last_batch = ended.batches - 1
    is_state_unseen = not (comparison.has_state or comparison.differences or ended.saved)
    if is_state_unseen and ended.uses_job and last_batch > (findings.saved_at or 0):
        say(f"rehearsal: the program left no state at its end, so its checkpoints at batch {last_batch} are compared")
        runs.quiet = True
        late = _run_pair(runs, StartPlan(limit_s, save_at=last_batch), work_s)
        if late.comparison and late.same_batch:
            findings.notes.append(f"Their checkpoints were compared at batch {last_batch}.")
            _add(findings, late.comparison)
            comparison = late.comparison
    if pair.same_batch and not comparison.has_state:
        findings.unchecked.append("the program's state, since no checkpoint or weights were found in both runs")
    _give_verdict(findings, comparison, pair.same_batch)
    return findings


def _run_pair(runs: RunMaker, plan: StartPlan, work_s: float) -> _Pair:
    say("rehearsal: running the program undisturbed")
    undisturbed = runs.undisturbed(plan)
    reached = undisturbed.last
    if reached.problem:
        return _Pair(undisturbed)
    first = StartPlan(plan.timeout_s, save_after_s=work_s)
    as_far = StartPlan(plan.timeout_s, give_up_after_s=plan.timeout_s + 3 * reached.worked_s)
    if reached.saved and reached.uses_job:
        as_far = replace(as_far, save_at=reached.batches)
        # However fast the second run is, it must be interrupted before the batch at which the runs are compared.
        first = replace(first, save_at=reached.batches - max(1, (reached.batches - (reached.first_batch or 0)) // 4))
    elif reached.saved:
        as_far = replace(as_far, save_after_s=plan.save_after_s)
    say(f"rehearsal: running the program again, to interrupt it after {work_s:g} s of work")
    interrupted = runs.interrupted(first, as_far)
    if interrupted.last.problem:
        return _Pair(undisturbed, interrupted)
    same_batch = _stopped_alike(reached, interrupted.last)
    comparison = compare_runs(undisturbed.outputs, interrupted.outputs, same_batch=same_batch)
    if comparison.differences:
        say("rehearsal: the runs differ, so a second undisturbed run will show what differs in any case")
        runs.quiet = True
        repeated = runs.undisturbed(as_far)
        if not repeated.last.problem and (not same_batch or _stopped_alike(reached, repeated.last)):
            comparison = compare_runs(undisturbed.outputs, interrupted.outputs, repeated.outputs, same_batch=same_batch)
        else:
            comparison.unchecked.append("whether two undisturbed runs agree, since the second did not end as the first")
    if reached.saved and reached.uses_job and not interrupted.last.saved:
        comparison.differences.append(
            f"the interrupted run ended, but the undisturbed one was at batch {reached.batches}"
        )
    return _Pair(undisturbed, interrupted, comparison, same_batch)


def _stopped_alike(one: StartResult, other: StartResult) -> bool:
    if one.saved and other.saved:
        return one.uses_job and one.batches == other.batches
    return not one.saved and not other.saved


def _measurements(pair: _Pair) -> Findings:
    findings = Findings(problem=pair.problem)
    first, *later = pair.interrupted.starts if pair.interrupted else [StartResult()]
    if first.saved:
        findings.saved, findings.save_s, findings.batches_per_s = True, first.save_s, first.batches_per_s
        findings.saved_at = None if first.first_batch is None else first.batches
    for resumed in later:
        findings.startup_s = resumed.startup_s
        findings.resumed_at = None if resumed.counts_from_zero else resumed.first_batch
        if resumed.problem and resumed.startup_s is None:
            break
        findings.restart_cost_s = (first.save_s or 0.0) + (resumed.startup_s or 0.0)
        if resumed.counts_from_zero:
            findings.notes.append("It counts from 0 in each run, so where it resumed is unknown. Give job.steps done=.")
        elif findings.resumed_at is None:
            findings.notes.append("It reports no batches, so where it resumed is unknown. --progress would show that.")
    return findings


def _add(findings: Findings, comparison: RunComparison) -> None:
    findings.compared += [name for name in comparison.equal if name not in findings.compared]
    findings.differences += comparison.differences
    findings.unchecked += [item for item in comparison.unchecked if item not in findings.unchecked]
    findings.notes += [note for note in comparison.notes if note not in findings.notes]


def _give_verdict(findings: Findings, comparison: RunComparison, same_batch: bool) -> None:
    findings.verdict = "not proven"
    if findings.differences:
        findings.verdict, findings.problem = "not ready", "the interrupted run differs from an undisturbed one."
    elif not same_batch:
        findings.problem = (
            "it saves and resumes, but the two runs could not be stopped at the same batch to compare their results. "
            "Rehearse a run that ends within half of --timeout."
        )
    elif comparison.irreproducible:
        findings.problem = (
            f"two undisturbed runs already differ in {some_of(comparison.irreproducible)}, which would hide any harm "
            "from a resize. Seed every random generator and choose deterministic algorithms, then rehearse again."
        )
    elif not findings.compared:
        findings.problem = "it saves and resumes, but left nothing to compare. Have it print or write its result."
    else:
        findings.verdict = "ready"

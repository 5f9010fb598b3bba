"""Runs one MIG policy or whole-GPU scheduler on one workload."""

from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from msgspec import Struct, field

from slurm_miso.errors import MisoError
from slurm_miso.simulator.experiment import Setup, simulate, summarise
from slurm_miso.simulator.outputs import write_outputs
from slurm_miso.simulator.published.choice import System
from slurm_miso.simulator.published.running import SystemRun
from slurm_miso.simulator.published.settings import SystemSettings
from slurm_miso.simulator.schedule import PlotData, plot_data_of, schedule_on_slices, schedule_on_whole_gpus
from slurm_miso.simulator.workload import Workload

Policy = str | System  # the name of a MIG policy, or a whole-GPU system


@dataclass(frozen=True)
class Case:
    policy: Policy
    workload: Workload  # for a MIG policy, what `for_slices` returned
    setup: Setup
    settings: SystemSettings
    out: Path | None = None
    wants_plots: bool = False


class Result(Struct, frozen=True):
    policy: str
    figures: dict[str, int | float]
    plot_data: PlotData | None = field(default=None, name="picture")  # the name in a sweep's result.json


def notes_of(workloads: Iterable[Workload], results: Iterable[Result]) -> list[str]:
    notes = list(dict.fromkeys(note for it in workloads for note in it.notes))
    count = max(it.figures.get("left_out", 0) for it in results)
    return notes + [f"Jobs left out: {count:,} that need more GPUs than the cluster has."] * bool(count)


def run_case(case: Case, on_finish: Callable[[], object] = lambda: None) -> Result:
    if case.out:
        case.out.mkdir(parents=True, exist_ok=True)
    if isinstance(case.policy, System):
        return _on_whole_gpus(case, case.policy, on_finish)
    return _on_slices(case, case.policy, on_finish)


def _on_whole_gpus(case: Case, system: System, on_finish: Callable[[], object]) -> Result:
    run = SystemRun(system, case.settings, case.workload.records, on_finish)
    if case.out:
        run.write(case.out)
    if not case.wants_plots:
        return Result(str(system), run.figures())
    schedule = schedule_on_whole_gpus(run.log, case.settings.cluster)
    training = [job for job in run.scored if not job.record.is_inference] or run.scored
    return Result(
        str(system), run.figures(), plot_data_of(schedule, [schedule.job_times[job.number] for job in training])
    )


def _on_slices(case: Case, policy: str, on_finish: Callable[[], object]) -> Result:
    setup, jobs = case.workload.with_curves(case.setup)
    tracked = case.settings.tracked or range(len(jobs))
    window = slice(tracked.start, tracked.stop)
    if not jobs[window]:
        raise MisoError(f"no job is tracked: the trace's jobs have the numbers 0 to {len(jobs) - 1}.")
    outcome = simulate(setup, policy, jobs, on_finish)
    ids = {job.id for job in jobs[window]}
    scored = replace(
        outcome,
        segments=[it for it in outcome.segments if it.job_id in ids],
        restarts={job_id: count for job_id, count in outcome.restarts.items() if job_id in ids},
    )
    if case.out:
        write_outputs(case.out, setup, jobs[window], scored)
    schedule = schedule_on_slices(setup, jobs, outcome) if case.wants_plots else None
    plot_data = plot_data_of(schedule, schedule.job_times[window]) if schedule else None
    return Result(policy, asdict(summarise(jobs[window], scored)), plot_data)

"""Runs one MIG policy, whole-GPU scheduler or whole site on one workload. All three give a `Result`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from msgspec import Struct, field

from slurm_miso.errors import MisoError
from slurm_miso.simulator.experiment import Setup, simulate
from slurm_miso.simulator.outputs import write_outputs, write_segments
from slurm_miso.simulator.published.choice import System
from slurm_miso.simulator.published.running import SystemRun
from slurm_miso.simulator.published.settings import SystemSettings
from slurm_miso.simulator.results import JOB_COLUMNS, JobTimes, gpu_seconds_by_job, summary_of, times_of, write_results
from slurm_miso.simulator.schedule import (
    FIRST_GPUS,
    PlotData,
    busiest_gpus,
    plot_data_of,
    schedule_on_slices,
    schedule_on_whole_gpus,
)
from slurm_miso.simulator.whole_site import Site, SiteJob, simulate_site
from slurm_miso.simulator.workload import Workload

Policy = str | System  # the name of a MIG policy, or a whole-GPU system
_SITE_JOB_COLUMNS = (*JOB_COLUMNS[:2], "gpus", *JOB_COLUMNS[2:])


@dataclass(frozen=True)
class Case:
    policy: Policy
    workload: Workload  # for a MIG policy, what `for_slices` returned
    setup: Setup
    settings: SystemSettings
    out: Path | None = None
    wants_plots: bool = False


class Result(Struct, frozen=True, omit_defaults=True):
    policy: str
    figures: dict[str, int | float]
    plot_data: PlotData | None = field(default=None, name="picture")  # the name in a sweep's result.json
    # Only a site has these two, so that several of its runs can be added up. Both leave out jobs that are not scored.
    jobs: Sequence[JobTimes] = ()
    gpu_seconds: float = 0.0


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


def run_site(
    site: Site,
    jobs: Sequence[SiteJob],
    out: Path | None = None,
    on_finish: Callable[[], object] = lambda: None,
    *,
    wants_plots: bool = False,
) -> Result:
    if out:
        out.mkdir(parents=True, exist_ok=True)
    run = simulate_site(site, jobs, on_finish)
    scored = [times for times, job in zip(run.jobs, jobs, strict=True) if job.is_scored]
    if out:
        write_segments(out / "segments.csv", run.segments)
        write_results(out, _SITE_JOB_COLUMNS, scored, run.summary())
    plot_data = None
    if wants_plots:
        plot_data = plot_data_of(
            schedule_on_slices(site.setup, run.jobs, run.segments, busiest_gpus(run.segments)), scored
        )
    seconds = gpu_seconds_by_job(run.segments, site.setup.model)
    return Result(site.policy, run.summary(), plot_data, scored, sum(seconds[job.job_id] for job in scored))


def _on_whole_gpus(case: Case, system: System, on_finish: Callable[[], object]) -> Result:
    run = SystemRun(system, case.settings, case.workload.records, on_finish)
    if case.out:
        run.write(case.out)
    if not case.wants_plots:
        return Result(str(system), run.figures())
    schedule = schedule_on_whole_gpus(run.log, run.times(run.log.jobs), case.settings.cluster)
    training = [job for job in run.scored if not job.record.is_inference] or run.scored
    return Result(str(system), run.figures(), plot_data_of(schedule, run.times(training)))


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
    times, plot_data = times_of(jobs, outcome.segments, outcome.restarts), None
    if case.wants_plots:
        plot_data = plot_data_of(schedule_on_slices(setup, times, outcome.segments, FIRST_GPUS), times[window])
    return Result(policy, asdict(summary_of(times[window], outcome.plan_s)), plot_data)

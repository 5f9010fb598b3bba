"""Chooses the engine for a site, and runs it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from slurm_miso.policies import PlanRefused
from slurm_miso.simulator.experiment import settings_and_policy
from slurm_miso.simulator.whole_site.description import PINNED_SHARE_OF_GPU, Site, SiteJob
from slurm_miso.simulator.whole_site.engine import SiteEngine, SiteSchedule
from slurm_miso.simulator.whole_site.routed_engine import RoutedEngine


def simulate_site(site: Site, jobs: Sequence[SiteJob], on_finish: Callable[[], object] = lambda: None) -> SiteSchedule:
    """Calls `on_finish` once for each job. Raises MisoError if a job can never run."""
    site.require_room_for(jobs)
    engine = RoutedEngine(site, jobs) if site.routes else _engine_for_mig_jobs(site, jobs)
    try:
        return engine.replay(jobs, on_finish)
    except PlanRefused as error:
        raise PlanRefused(f"the plan of the policy {site.policy} was refused {error}") from error


def _engine_for_mig_jobs(site: Site, jobs: Sequence[SiteJob]) -> SiteEngine:
    on_slices = [(position, job) for position, job in enumerate(jobs) if site.uses_slices(job)]
    traced = [job.traced for _, job in on_slices]
    settings, policy = settings_and_policy(site.setup, site.policy, traced)
    settings = replace(
        settings,
        pinned=settings.pinned | {job.id for position, job in on_slices if not site.is_resizable(job, position)},
        pinned_share_of_gpu=max(settings.pinned_share_of_gpu, PINNED_SHARE_OF_GPU),
        limits_s={job.id: job.planned_s for _, job in on_slices if job.limit_s is not None},
    )
    return SiteEngine(site, settings, policy)

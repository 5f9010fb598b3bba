"""Sets up the simulation of one policy on one trace, and summarises the result."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from slurm_miso.model.geometry import GpuModel
from slurm_miso.model.plan import Policy, Rules
from slurm_miso.model.snapshot import Job
from slurm_miso.policies import PlanRefused, make_policy
from slurm_miso.policies.registry import definition_of
from slurm_miso.policies.speed.curve import Curve
from slurm_miso.policies.speed.estimator import Belief, Prior, Speeds
from slurm_miso.policies.speed.profiles import miso_curves
from slurm_miso.simulator.engine import Engine, EngineSettings, SimulationResult
from slurm_miso.simulator.results import RunSummary, summary_of, times_of
from slurm_miso.simulator.traces.jobs import TraceJob

_PREDICTION_ERROR = 0.016, 0.0032  # mean and standard deviation, from MISO's paper


@dataclass(frozen=True)
class Setup:
    model: GpuModel
    gpus: int
    curves: Mapping[str, Curve] = field(default_factory=miso_curves)
    rules: Rules = field(default_factory=Rules)
    restart_cost_s: float = 30.0
    first_start_s: float = 0.0
    measure_s: float = 10.0
    totals: bool = True
    pinned_share: float = 0.0
    rate_noise: float = 0.0
    prediction_noise: bool = False
    seed: int = 0
    history: bool = False
    # A pinned job's minimum share of GPU memory, under policies that use the site's default.
    default_memory_share: float = 0.0
    urgent_share: float = 0.0
    prior: Mapping[str, Curve] = field(default_factory=dict)  # curves to add to the shipped prior


def simulate(
    setup: Setup, policy: str, jobs: Sequence[TraceJob], on_finish: Callable[[], object] = lambda: None
) -> SimulationResult:
    try:
        return Engine(*settings_and_policy(setup, policy, jobs)).run(jobs, on_finish)
    except PlanRefused as error:
        raise PlanRefused(f"the plan of the policy {policy} was refused {error}") from error


def settings_and_policy(setup: Setup, policy: str, jobs: Sequence[TraceJob]) -> tuple[EngineSettings, Policy]:
    definition = definition_of(policy)
    options, random = definition.simulation, np.random.default_rng(setup.seed)
    pinned, urgent = _pinned_and_urgent(setup, jobs, random)
    settings = EngineSettings(
        setup.model,
        setup.gpus,
        setup.curves,
        restart_cost_s=0.0 if options.free_restarts else setup.restart_cost_s,
        first_start_s=setup.first_start_s,
        measure_s=None if options.paper_rules else setup.measure_s,
        totals=setup.totals,
        moves_while_restarting=options.paper_rules,
        pinned=pinned,
        measurement_noise=lambda: float(np.exp(random.normal(0, setup.rate_noise))),
        history=setup.history,
        pinned_share_of_gpu=setup.default_memory_share if options.default_memory else 0.0,
        urgent=urgent,
        max_restarts=math.inf if options.paper_rules else setup.rules.max_restarts,
        allows_mps=definition.uses_mps,
        checks_mps_memory=not options.paper_rules,
    )
    if options.speeds == "estimated":
        speeds = _estimated_speeds(setup, jobs)
    else:
        speeds = _true_speeds(setup, jobs, random if options.speeds == "predicted" and setup.prediction_noise else None)
    return settings, make_policy(policy, setup.rules, speeds, simulated=True)


def _pinned_and_urgent(
    setup: Setup, jobs: Sequence[TraceJob], random: np.random.Generator
) -> tuple[frozenset[str], frozenset[str]]:
    """Draws the pinned jobs and the urgent jobs at random. Every urgent job is also pinned."""
    drawn = [jobs[position].id for position in random.permutation(len(jobs))]
    pinned, urgent = round(setup.pinned_share * len(jobs)), round(setup.urgent_share * len(jobs))
    return frozenset(drawn[: max(pinned, urgent)]), frozenset(drawn[:urgent])


def priors_without_own_curve(setup: Setup, jobs: Sequence[TraceJob]) -> dict[str, Prior]:
    """For each workload, the daemon's estimator with that workload taken out of its prior."""
    known = {**miso_curves(), **setup.prior}
    return {
        own: Prior(curve for name, curve in known.items() if name != own and curve != setup.curves[own])
        for own in {job.workload for job in jobs}
    }


def _estimated_speeds(setup: Setup, jobs: Sequence[TraceJob]) -> Speeds:
    priors = priors_without_own_curve(setup, jobs)
    prior_of = {job.id: priors[job.workload] for job in jobs}
    return lambda job, model: prior_of[job.id](job, model)


def _true_speeds(setup: Setup, jobs: Sequence[TraceJob], noise: np.random.Generator | None) -> Speeds:
    """Models MISO's predictor as its published code does: true speeds, with optional noise on the step times."""
    model, beliefs = setup.model, {}
    shares = [model.share(profile) for profile in model.profiles]
    for job in jobs:
        curve = setup.curves[job.workload]
        times = 1 / curve.at(shares)
        if noise:
            errors = noise.normal(*_PREDICTION_ERROR, len(times)) * noise.choice([-1, 1], len(times))
            times = np.maximum(times / times[-3:].max() + errors, 1e-3)
        fits = [curve.floor.admits(model, profile) for profile in model.profiles]
        beliefs[job.id] = Belief(tuple((times[-1] / times * fits).tolist()), None)

    def speeds(job: Job, _: GpuModel) -> Belief:
        if not job.floor.memory_share:
            return beliefs[job.id]
        offered = zip(beliefs[job.id].speeds, model.profiles, strict=True)
        return Belief(tuple(speed * job.floor.admits(model, profile) for speed, profile in offered), None)

    return speeds


def end_times(outcome: SimulationResult) -> dict[str, float]:
    return {segment.job_id: segment.end_s for segment in outcome.segments}


def summarise(jobs: Sequence[TraceJob], outcome: SimulationResult) -> RunSummary:
    return summary_of(times_of(jobs, outcome.segments, outcome.restarts), outcome.plan_s)

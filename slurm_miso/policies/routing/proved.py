"""Proved: five jobs of the kind have been watched on real whole GPUs, and their peaks agree and fit a slice."""

from collections.abc import Iterator, Sequence
from statistics import median

from msgspec import Struct

from slurm_miso.model.geometry import GpuModel, Profile
from slurm_miso.model.history import Evidence, SeenRun
from slurm_miso.model.watched import peak_tolerance_mib
from slurm_miso.policies.routing.candidate import Candidate
from slurm_miso.policies.routing.refusal import Refusal, Rule

WATCHED_JOBS = 5
_MEMORY_MARGIN, _SPARE_MIB = 1.25, 512
_CUT_SHORT = 0.1  # of the median length
WHICH_JOBS_COUNT = (
    "Jobs are of one kind if they differ only in numbers, as an array's tasks do. "
    "One that fails, or uses the GPU for only a few seconds, does not count."
)
_ASK_FOR_A_SLICE = "If you know how much a job needs, ask for it, as in --gres=mig:10gb."


class Proof(Struct, frozen=True, cache_hash=True):
    """Watched jobs whose peaks agree."""

    whole: tuple[SeenRun, ...]
    sliced: tuple[SeenRun, ...]
    peak_mib: int
    spread_mib: int  # between the highest peak and the lowest

    @property
    def memory_mib(self) -> int:
        """What a slice must have."""
        return round(self.peak_mib * _MEMORY_MARGIN) + _SPARE_MIB

    @property
    def tolerance_mib(self) -> float:
        return peak_tolerance_mib(self.peak_mib)


def highest_peak_mib(size: Profile) -> int:
    """Of a kind that may have this size."""
    return int((size.memory_mib - _SPARE_MIB) / _MEMORY_MARGIN)


def proved(evidence: Evidence, job: Candidate, model: GpuModel) -> Proof | Refusal:
    if evidence.needs_whole_gpu:
        return Refusal(Rule.PROVED, f"{evidence.needs_whole_gpu}, which a slice lacks, and is of its kind")
    runs = [run for run in evidence.watched if run.gpu == model.name]
    everything = _proof(runs)
    if len(everything.whole) < WATCHED_JOBS:
        why = f"{len(everything.whole)} of the {WATCHED_JOBS} jobs that prove a kind have been watched on a whole GPU"
        return _too_large(everything, model) or Refusal(Rule.PROVED, why, WHICH_JOBS_COUNT)
    proof = everything if _agrees(everything) else next(filter(_agrees, _narrower_proofs(runs, job)), None)
    if not proof:
        lowest_mib = everything.peak_mib - everything.spread_mib
        why = f"the peaks of its kind differ, from {lowest_mib:,} to {everything.peak_mib:,} MiB"
        return Refusal(Rule.PROVED, why, _ASK_FOR_A_SLICE)
    return _too_large(proof, model) or proof


def _too_large(proof: Proof, model: GpuModel) -> Refusal | None:
    if any(profile.memory_mib >= proof.memory_mib for profile in model.profiles[:-1]):
        return None
    why = f"its kind takes {proof.peak_mib:,} MiB, which no slice holds with a wide margin"
    return Refusal(Rule.PROVED, why, "If the program only reserves it, as TensorFlow and JAX do, turn that off.")


def _agrees(proof: Proof) -> bool:
    return len(proof.whole) >= WATCHED_JOBS and proof.spread_mib <= proof.tolerance_mib


def _narrower_proofs(runs: Sequence[SeenRun], job: Candidate) -> Iterator[Proof]:
    """A sweep over batch sizes and seeds has a peak for each batch size, so the jobs with this one's may agree."""
    if job.array:
        yield _proof([run for run in runs if run.array == job.array])
    comparable = [run for run in runs if len(run.numbers) == len(job.numbers)]
    for position, number in enumerate(job.numbers):
        alike = [run for run in comparable if run.numbers[position] == number.value]
        if WATCHED_JOBS <= len(alike) < len(comparable):
            yield _proof(alike)


def _proof(runs: Sequence[SeenRun]) -> Proof:
    """A peak on a slice can only raise the figure: libraries take less memory where there is less."""
    peak_mib = max((run.peak_mib for run in runs), default=0)
    whole = [run for run in runs if not run.profile]
    # A job that crashed or was cancelled at its start never reached its peak.
    least_s = _CUT_SHORT * median([run.elapsed_s for run in whole] or [0])
    lowest_mib = min((run.peak_mib for run in whole if run.elapsed_s >= least_s), default=0)
    return Proof(
        whole=tuple(run for run in whole if run.peak_mib >= lowest_mib),
        sliced=tuple(run for run in runs if run.profile),
        peak_mib=peak_mib,
        spread_mib=peak_mib - lowest_mib,
    )

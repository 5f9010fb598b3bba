"""The part of `doctor --hardware` that tests whether the watcher's rate of work follows a program's speed."""

from slurm_miso.errors import MisoError
from slurm_miso.install.doctor.driver_assumptions import TEST_JOB, Observation, destroy_test_slices, slice_owner
from slurm_miso.model.geometry import Place, Profile
from slurm_miso.node.slices import Slices
from slurm_miso.nvidia import meters
from slurm_miso.nvidia.cuda_probe import cuda_process

ASSUMPTION = "GPM's rate of work follows a program's speed"
TOLERANCE = 1.2
_FULL, _LIGHT = 8, 1  # blocks on each multiprocessor. One block keeps it active, with most of its pipes' time unused.


class _NoCuda(MisoError):
    pass


def observe_work_rate(slices: Slices, node: str, index: int) -> Observation | None:
    """Runs a kernel on the smallest slice and twice on the largest. None for a card with no GPM."""
    if not meters.has_gpm(index):
        return None
    model = slices.gpus[index].model
    trials = (model.profiles[0], _FULL), (model.whole, _FULL), (model.whole, _LIGHT)
    try:
        measured = [_rate_and_speed(slices, node, index, profile, load) for profile, load in trials]
    except MisoError as error:
        return Observation(ASSUMPTION, None if isinstance(error, _NoCuda) else False, str(error))
    ratios = [rate / speed for rate, speed in measured]
    details = (
        f"{rate:.3f} at {speed:.0f} blocks/s on {profile.name}"
        for (profile, _), (rate, speed) in zip(trials, measured, strict=True)
    )
    return Observation(ASSUMPTION, 0 < max(ratios) <= TOLERANCE * min(ratios), ", ".join(details))


def _rate_and_speed(slices: Slices, node: str, index: int, profile: Profile, load: int) -> tuple[float, float]:
    blocks = load * profile.sms
    try:
        device = slices.create(TEST_JOB, 0, TEST_JOB, slice_owner(), Place(node, index, profile.name, 0))
        with cuda_process(device.uuid, slice_owner()) as process:
            launched = process.launch(blocks)
            if launched.error:
                raise (MisoError if launched.has_library else _NoCuda)(launched.error)
            activity = meters.read(index, device.uuid).activity
            finished = process.wait()
    finally:
        destroy_test_slices(slices)
    if not (activity and finished.kernel_s):
        raise MisoError(finished.error or f"GPM gave no reading of {profile.name}")
    return max(activity.pipes) * slices.gpus[index].model.share(profile), blocks / finished.kernel_s

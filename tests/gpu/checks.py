"""Judges today's code by each part of a recording. The same checks run on a GPU and in a replay."""

from slurm_miso import catalogue
from slurm_miso.config import Config
from slurm_miso.install.doctor.driver_assumptions import MEMORY_TOLERANCE
from slurm_miso.install.doctor.work_rate import TOLERANCE
from slurm_miso.model.messages import memory_needed_mib
from slurm_miso.model.watched import RunEnd, WatchedRun
from slurm_miso.node.routed.signs import end_by_output
from slurm_miso.node.watch.tally import Tally
from slurm_miso.nvidia.cuda_probe import ALLOCATION_MIB
from slurm_miso.nvidia.driver import Reset
from slurm_miso.wrapper.program.output import ran_out_of_memory
from tests.gpu.recording import HARDWARE


def card(recording):
    card, seen = recording.card, recording.card.nvidia_smi
    assert card.unknown_slice_error.startswith("cu"), "CUDA found a device for a slice that does not exist"
    if seen:
        assert (card.name, str(card.minor)) == (seen["product_name"], seen["minor_number"])
        assert abs(card.total_mib - int(seen["fb_memory_usage/total"].split()[0])) <= 1
        assert card.is_persistent == (seen["persistence_mode"] == "Enabled")
        assert card.supports_mig == (seen["mig_mode/current_mig"] == "Disabled")
        assert card.whole.has_accounting == (seen["accounting_mode"] == "Enabled")
        assert card.whole.is_in_fabric == (seen["fabric/state"] == "Completed")
        assert (card.reset != Reset.NOT_NEEDED) == (card.supports_mig and seen["product_architecture"] == "Ampere")
    if card.supports_mig:
        expected = catalogue.likely_model(card.name, card.total_mib).whole
        assert abs(expected.memory_mib / card.cuda_total_mib - 1) <= MEMORY_TOLERANCE


def watched(readings):
    """What the watcher would record of a job with these samples."""
    tally = Tally(WatchedRun("1", "1", 0, 0, "", "n", 0.0, 0.0, "", 0, 0, None, 0))
    for second, reading in enumerate(readings, 1):
        tally.add(second, reading)
    return tally.record(len(readings), RunEnd.COMPLETED)


def readings(recording):
    seen = recording.readings
    idle, busy = watched([seen.idle, seen.afterwards]), watched(seen.busy)
    assert idle.use == 0 and idle.work_rate is None and seen.afterwards.used_mib <= seen.idle.used_mib
    assert busy.use > 0.5
    assert busy.needs_whole_gpu == "", "a plain CUDA program must be known to use nothing that a slice lacks"
    for used_mib in (seen.holding.used_mib, busy.peak_mib):
        assert ALLOCATION_MIB <= used_mib - seen.idle.used_mib <= memory_needed_mib(ALLOCATION_MIB, is_exact=True)
    assert seen.wrapper_peak_mib >= seen.holding.used_mib - seen.idle.used_mib


def costs(recording):
    """The watcher rests for ten times as long as a turn took, so a slow driver would stretch its interval."""
    for node, cost in recording.costs.items():
        assert 10 * cost.driver_s < Config("").watch_s, f"on a node that is {node}"
    assert "nvmlShutdown" in recording.costs["managed"].calls
    assert "nvmlShutdown" not in recording.costs["only watched"].calls


def kernels(recording):
    ratios = [(watched([it.reading]).work_rate or 0) / (it.blocks / it.seconds) for it in recording.kernels]
    assert 0 < max(ratios) <= TOLERANCE * min(ratios), "GPM's rate of work does not follow a program's speed"


def failures(recording):
    for library, failure in recording.failures.items():
        is_outright = library not in ("cublas", "cudnn")  # those two may make do with what is left
        if failure.status or is_outright:
            assert end_by_output([failure.errors], hides_failure=False) is RunEnd.OUT_OF_MEMORY, failure.errors
        if is_outright:
            assert failure.status and ran_out_of_memory(failure.errors), failure.errors


def resume(recording):
    undisturbed, resized = recording.resume.undisturbed, recording.resume.resized
    assert (resized.pinned_because, resized.resumes) == ("", 2)
    assert resized.result == undisturbed.result != []
    if recording.made_on == HARDWARE:
        assert 0 < resized.peak_bytes <= 1.15 * undisturbed.peak_bytes
        assert resized.is_exact and 0.85 <= resized.reported_mib / (undisturbed.peak_bytes >> 20) <= 1.15
        assert "`recurrent` has dropout in cuDNN" in recording.resume.with_cudnn_dropout.pinned_because


PARTS = {check.__name__: check for check in (card, readings, costs, kernels, resume, failures)}

"""Changes a GPU's MIG mode and reads it back, because the driver can accept a change and not make it."""

from contextlib import suppress

from slurm_miso.nvidia import driver
from slurm_miso.nvidia.driver import DriverError


class NeedsReset(DriverError):
    """An A100 or A30 changes its mode by a reset, which any other client of the driver blocks."""


def switch(index: int, *, on: bool) -> None:
    """The caller has no driver session open. A failure to turn MIG on leaves no change pending for the next reset."""
    word, refusal = "on" if on else "off", None
    with driver.session():
        current, pending = driver.mig_mode(index)
        if current == pending == on:
            return
        if current != on:
            _require_idle(index, is_in_mig_mode=current)
        try:
            driver.request_mig_mode(index, on=on)
        except DriverError as error:
            refusal = error
    with driver.session():  # a new one, since the change may have reset the GPU
        current, pending = driver.mig_mode(index)
        if current == pending == on:
            return
        if pending and not current:
            with suppress(DriverError):
                driver.request_mig_mode(index, on=False)
        if pending == on or isinstance(refusal, driver.InUse):
            raise NeedsReset(driver.why_pending(index, on=on))
    raise DriverError(f"{refusal or f'the driver claimed to turn MIG {word} for GPU {index}, but did not'}.")


def _require_idle(index: int, *, is_in_mig_mode: bool) -> None:
    if is_in_mig_mode and (slices := driver.MigGpu(index).instances()):
        names = ", ".join(it.profile for it in slices)
        raise DriverError(f"GPU {index} has slices that slurm-miso did not make: {names}.")
    if pids := driver.process_ids(index):
        raise DriverError(f"GPU {index} is in use by process {', '.join(map(str, pids))}.")

"""Turns MIG mode on. Only an operator's command leads here: no hook changes the mode."""

from dataclasses import dataclass

from slurm_miso.config import Config
from slurm_miso.node.records import Records
from slurm_miso.nvidia import driver


@dataclass(frozen=True)
class Outcome:
    is_on: bool
    text: str


def enable_mig(config: Config, node: str, indexes: list[int]) -> list[Outcome]:
    """A GPU that refuses does not stop the others."""
    with Records(config.node_dir_of(node)).editing():  # keeps the hooks away from the driver
        return [_enable(index) for index in indexes]


def _enable(index: int) -> Outcome:
    try:
        with driver.session():
            changed = driver.turn_mig_on(index)
        with driver.session():  # the switch may have reset the GPU
            driver.Gpu(index)
    except driver.DriverError as error:
        return Outcome(False, str(error))
    return Outcome(True, f"GPU {index} {'now has' if changed else 'already has'} MIG on.")

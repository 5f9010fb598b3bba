"""Optional dependencies, which the controller and the nodes do not need."""

from importlib.util import find_spec

from slurm_miso.errors import MisoError

PLOTS_MISSING = "plots and reports need matplotlib and jinja2: pip install 'slurm-miso[plots]'"


def can_plot() -> bool:
    return all(map(find_spec, ("matplotlib", "jinja2")))


def require_plots() -> None:
    if not can_plot():
        raise MisoError(PLOTS_MISSING)

"""matplotlib's figures. One that the loop has made is pickled, and one from before the loop must stay as it was."""

from __future__ import annotations

import copyreg
import importlib
import sys
import zlib
from typing import Any

from slurm_miso.job._resume import kinds
from slurm_miso.job._resume.contents import Aspect, Elements

DRAWN_ON = "is a plot from before the loop that has changed (keep the numbers in a list, and plot them on a new figure)"
NOT_PICKLED = "has a plot that cannot be pickled (close each figure with plt.close once it is saved)"
_NO_PART_OF_THE_PICTURE = ("canvas", "callbacks", "_callbacks", "_canvas_callbacks", "_parents", "_stale")


@kinds.cached
def _class_names(kind: type) -> frozenset[str]:
    return frozenset(map(kinds.full_name, kind.__mro__))


@kinds.cached
def is_of_matplotlib(kind: type) -> bool:
    return any(name.startswith("matplotlib.") for name in _class_names(kind))


def is_figure(value: object) -> bool:
    kind: type = type(value)
    return "matplotlib.figure.Figure" in _class_names(kind)


def figure_around(value: Any) -> Any:
    """The figure that shows these axes or this line, or None."""
    kind: type = type(value)
    if "matplotlib.artist.Artist" not in _class_names(kind) or is_figure(value):
        return None
    return getattr(value.figure, "figure", None)  # the first may be a subfigure


def fingerprint(root: object) -> int:
    """Of all that it holds, in this process. Drawing the figure to compare its pixels would change its layout."""
    leaves: list[object] = []
    seen: set[int] = set()
    waiting: list[Any] = [root]
    while waiting:
        value = waiting.pop()
        kind = type(value)
        if kind in kinds.PLAIN or kinds.is_value(kind):
            leaves.append(value)
            continue
        leaves.append(id(value))
        if id(value) in seen:
            continue
        seen.add(id(value))
        if issubclass(kind, dict):
            waiting += dict.values(value)
        elif issubclass(kind, (list, tuple)):
            waiting += value
        elif "numpy.ndarray" in _class_names(kind):
            leaves.append(zlib.crc32(value.tobytes()))
        elif is_of_matplotlib(kind) and not kinds.is_constant(kind):
            waiting += [
                it for name, it in getattr(value, "__dict__", {}).items() if name not in _NO_PART_OF_THE_PICTURE
            ]
    return hash(repr(leaves))


def _open_figures() -> list[Any]:
    """The current one is the last."""
    helpers = sys.modules.get("matplotlib._pylab_helpers")
    return [manager.canvas.figure for manager in helpers.Gcf.get_all_fig_managers()] if helpers else []


def holds_a_plot(value: Any) -> bool:
    return bool(_figures_in(value))


def _figures_in(value: Any) -> list[Any]:
    """For a figure, a part of one, or a list or an array of those, as `plot` and `subplots` give."""
    is_a_series = kinds.full_name(type(value)) in ("numpy.ndarray", "builtins.list")
    parts = getattr(value, "flat", value) if is_a_series else [value]
    found = []
    for part in parts:
        found.append(figure_around(part) or part)
        if not is_figure(found[-1]):
            return []
    return found


def is_closed(value: Any) -> bool:
    """Whether it is a plot that pyplot has closed."""
    found = _figures_in(value)
    return bool(found) and all(_number_of(it) is not None and it not in _open_figures() for it in found)


def _number_of(figure: Any) -> Any:
    return vars(figure).get("_number", vars(figure).get("number"))


def reduced(figure: Any) -> Any:
    """Its own pickle would become pyplot's current figure each time that it is read."""
    state = figure.__getstate__()
    state.pop("_restore_to_pylab", None)
    return copyreg.__newobj__, (type(figure),), state  # type: ignore[attr-defined]


class OpenFigures(Aspect):
    """Those that `plt.plot` and `plt.figure(number)` find without any variable."""

    def read(self) -> dict[Any, Any]:
        return {"figures": Elements(_open_figures())}

    def write(self, values: dict[Any, Any], removed: list[Any]) -> None:
        pyplot = importlib.import_module("matplotlib.pyplot")
        registry = pyplot._pylab_helpers.Gcf
        for figure in _open_figures():
            if figure not in values["figures"]:
                pyplot.close(figure)
        for figure in values["figures"]:
            if figure in _open_figures():
                registry.set_active(figure.canvas.manager)
            else:
                manager = pyplot._get_backend_mod().new_figure_manager_given_figure(_number_of(figure), figure)
                registry._set_new_active_manager(manager)

    def name(self, path: str, key: Any, position: int) -> str:
        return path


class Style(Aspect):
    """`rcParams`, which `plt.style.use` and seaborn's themes set."""

    def read(self) -> dict[Any, Any]:
        settings = getattr(sys.modules.get("matplotlib"), "rcParams", {})
        return {name: value for name, value in dict.items(settings) if not name.startswith("backend")}

    def write(self, values: dict[Any, Any], removed: list[Any]) -> None:
        dict.update(importlib.import_module("matplotlib").rcParams, values)


def of_pyplot() -> dict[str, Aspect]:
    return {"pyplot's figures": OpenFigures(None), "rcParams": Style(None)}

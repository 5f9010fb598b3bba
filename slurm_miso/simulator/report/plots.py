"""The plots of a report."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from slurm_miso.simulator.report.content import ReportContent
from slurm_miso.simulator.schedule import RESTART, PlotData

STYLE = {
    "font.size": 9,
    "text.parse_math": False,  # a trace's name may hold a $
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "svg.hashsalt": "slurm-miso",
}
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#555555", "#e69f00", "#0072b2", "#009e73", "#d55e00", "#cc79a7", "#56b4e9")
_DASHES = ("-", "--", ":", "-.")
_SIZES = ("#f0e442", "#e69f00", "#56b4e9", "#009e73", "#0072b2")
# A job on one GPU has the colour of a whole-GPU slice.
_GROUPS = (_SIZES[-1], "#9e9ac8", "#54278f", "#999999", "#8c510a")
_FILLS = {
    **dict(zip(("1g", "2g", "3g", "4g", "7g"), _SIZES, strict=True)),
    **dict(zip(("1 GPU", "2 GPUs", "3-4 GPUs", "5-8 GPUs", "9+ GPUs"), _GROUPS, strict=True)),
    "MPS": "#cc79a7",
    "inference": "#cc79a7",
    RESTART: "#222222",
}
_WIDTH_IN, _MAX_TIMELINES = 9.5, 6


class Plot(NamedTuple):
    name: str  # of its file
    caption: str
    figure: Figure


def plots_of(report: ReportContent) -> Iterator[Plot]:
    """Both call this and save its figures inside `matplotlib.rc_context(STYLE)`."""
    groups = [(group, plot_data) for group, plot_data in report.plot_data.items() if plot_data]
    if drawn := {policy: it for policy, it in list(groups[-1][1].items())[-_MAX_TIMELINES:] if it.bars}:
        yield Plot("timeline", f"Jobs on each GPU over time: {groups[-1][0]}", _timelines(drawn))
    yield Plot("jct-against-load", "Mean completion time against load", _against_load(report))
    for number, (group, plot_data) in enumerate(groups, 1):
        suffix = f"-{number}-{re.sub(r'[^A-Za-z0-9.]+', '-', group)[:60]}" if len(groups) > 1 else ""
        yield Plot(f"jct-distribution{suffix}", f"Distribution of completion times: {group}", _distribution(plot_data))
        yield Plot(f"gpus-over-time{suffix}", f"GPU demand and free GPUs: {group}", _over_time(plot_data))


def _line(axes: Axes, number: int, label: str, xs: object, ys: object, **more: str) -> None:
    colour, dash = _COLOURS[number % len(_COLOURS)], _DASHES[number // len(_COLOURS) % len(_DASHES)]
    axes.plot(np.asarray(xs), np.asarray(ys), color=colour, linestyle=dash, linewidth=1.4, label=label)[0].set(**more)
    axes.grid(color="#e5e5e5", linewidth=0.6)


def _unit(most_s: float) -> tuple[str, float]:
    units = ("days", 86400.0), ("hours", 3600.0), ("minutes", 60.0)
    return next((it for it in units if most_s >= 3 * it[1]), ("seconds", 1.0))


def _against_load(report: ReportContent) -> Figure:
    figure = Figure((_WIDTH_IN, 3.2))
    axes = figure.subplots()
    most_s = max(jct_s for points in report.jct_by_load.values() for _, jct_s in points)
    name, size = _unit(most_s)
    for number, (policy, points) in enumerate(report.jct_by_load.items()):
        loads, jct_s = np.array(sorted(points)).T
        _line(axes, number, policy, loads, jct_s / size, marker="o")
    axes.set(xlabel=report.load_label, ylabel=f"Mean JCT, {name}", ylim=(0, 1.08 * most_s / size))
    figure.legend(loc="outside right upper")
    return figure


def _distribution(plot_data: Mapping[str, PlotData]) -> Figure:
    figure = Figure((_WIDTH_IN, 3.2))
    axes = figure.subplots()
    for number, (policy, it) in enumerate(plot_data.items()):
        jct_s = np.maximum([it.jct_s[0], *it.jct_s], 0.1)
        _line(axes, number, policy, jct_s, np.linspace(0, 1, len(jct_s)), drawstyle="steps-post")
    axes.set(xscale="log", xlabel="JCT, seconds", ylabel="Share of jobs", ylim=(0, 1.02))
    axes.xaxis.set_major_formatter("{x:,.10g}")
    axes.tick_params(axis="x", which="minor", labelbottom=False)
    figure.legend(loc="outside right upper")
    return figure


def _over_time(plot_data: Mapping[str, PlotData]) -> Figure:
    figure = Figure((_WIDTH_IN, 4.2))
    demand, free = figure.subplots(2, sharex=True)
    name, size = _unit(max(it.times_s[-1] for it in plot_data.values()))
    for number, (policy, it) in enumerate(plot_data.items()):
        _line(demand, number, policy, np.divide(it.times_s, size), it.wanted_gpus)
        _line(free, number, "", np.divide(it.times_s, size), it.free_gpus)
    demand.axhline(max(it.gpus for it in plot_data.values()), color="#999999", linestyle=":", label="cluster size")
    demand.set(ylabel="GPUs requested", ylim=(0, None))
    free.set(ylabel="Free GPUs", xlabel=f"Time, {name}", ylim=(0, None))
    figure.legend(loc="outside right upper")
    return figure


def _timelines(plot_data: Mapping[str, PlotData]) -> Figure:
    figure = Figure((_WIDTH_IN, 0.5 + 1.9 * len(plot_data)))
    panels = figure.subplots(len(plot_data), sharex=True, squeeze=False)[:, 0]
    # The number of bars is capped, so the plot ends at the earliest time at which a policy's bars end.
    last_s = min(
        max(bar.end_s for bar in it.bars) if len(it.bars) < 1000 else it.bars[-1].start_s for it in plot_data.values()
    )
    first_s = min(it.bars[0].start_s for it in plot_data.values())
    last_s = max(last_s, first_s + 1, *(min(bar.end_s for bar in it.bars) for it in plot_data.values()))
    name, size = _unit(last_s)
    legend = {}
    for axes, (policy, it) in zip(panels, plot_data.items(), strict=True):
        for kind in sorted({bar.kind for bar in it.bars}):
            boxes = [
                [(at_s / size, y) for at_s, y in ((a, low), (b, low), (b, low + height), (a, low + height))]
                for a, b, low, height, own in it.bars
                if own == kind
            ]
            edge = 0 if kind == RESTART else 0.3
            legend[kind] = PolyCollection(
                boxes, facecolors=_FILLS.get(kind, "#999"), edgecolors="white", linewidths=edge
            )
            axes.add_collection(legend[kind])
        shown = int(np.ceil(max(bar.bottom + bar.height for bar in it.bars) - 1e-9))
        ticks = [int(tick) for tick in MaxNLocator(8, integer=True).tick_values(0, shown) if tick < shown]
        axes.set_yticks([tick + 0.5 for tick in ticks], [str(tick) for tick in ticks])
        axes.set(title=policy, ylabel="GPU", ylim=(shown, 0), xlim=(first_s / size, last_s / size))
    panels[-1].set_xlabel(f"Time, {name}")
    kinds = [kind for kind in _FILLS if kind in legend] + sorted(legend.keys() - _FILLS.keys())
    figure.legend([legend[kind] for kind in kinds], kinds, loc="outside right upper")
    return figure

"""The content of a report. All text is plain, and the page template escapes it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median

from slurm_miso.simulator.schedule import PlotData


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1  # the others hold numbers


@dataclass(frozen=True)
class ReportContent:
    title: str
    headline: str
    lead: Sequence[str]  # paragraphs
    tables: Sequence[Table]
    plot_data: Mapping[str, Mapping[str, PlotData]]  # by trace or load, and then by policy
    load_label: str
    jct_by_load: Mapping[str, Sequence[tuple[float, float]]]
    notes: Sequence[str] = ()
    not_on_hardware: Sequence[str] = ()
    appendix: Sequence[Table] = field(default_factory=list)


def table_of(title: str, text: Mapping[str, Sequence[str]], numbers: Mapping[str, Sequence[str]]) -> Table:
    """From the cells of each column. An empty column is left out."""
    columns = {name: cells for name, cells in {**text, **numbers}.items() if any(cells)}
    return Table(title, list(columns), list(zip(*columns.values(), strict=True)), len(columns.keys() & text.keys()))


def time_columns(columns_s: Mapping[str, Sequence[float | None]]) -> dict[str, list[str]]:
    """All of them have the unit that suits the first, and each heading names it."""
    typical_s = median([it for it in next(iter(columns_s.values())) if it] or [0])
    unit, size = next((it for it in (("h", 3600), ("min", 60)) if typical_s >= 2 * it[1]), ("s", 1))
    return {
        f"{name}, {unit}": ["" if it is None else f"{it / size:,.1f}" for it in values_s]
        for name, values_s in columns_s.items()
    }


def duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.0f} s"

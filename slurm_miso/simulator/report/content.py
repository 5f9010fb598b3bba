"""The content of a report. All text is plain, and the page template escapes it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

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
    lead: str
    tables: Sequence[Table]
    plot_data: Mapping[str, Mapping[str, PlotData]]  # by trace or load, and then by policy
    load_label: str
    jct_by_load: Mapping[str, Sequence[tuple[float, float]]]
    notes: Sequence[str] = ()
    appendix: Sequence[Table] = field(default_factory=list)


def duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.0f} s"

"""The options that ask for a report, and its tables in a terminal."""

import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.table import Table as TerminalTable
from rich.text import Text

from slurm_miso.cli.options import option_group
from slurm_miso.extras import PLOTS_MISSING, can_plot, require_plots
from slurm_miso.simulator.report.content import ReportContent, Table

_HEADING_WIDTH = 7
FOLDER = click.Path(file_okay=False, path_type=Path)
report_options = option_group(
    "Report",
    click.option(
        "--report",
        "--html",
        "page",
        type=click.Path(dir_okay=False, path_type=Path),
        help="Write a report to this HTML file.",
    ),
    click.option("--plots", type=FOLDER, help="Save the report's plots in this directory."),
    click.option(
        "--plot-format",
        type=click.Choice(["png", "pdf"], False),
        default="png",
        show_default=True,
        help="The file format of those plots.",
    ),
)


@dataclass(frozen=True)
class Destination:
    page: Path | None
    plots: Path | None
    plot_format: str

    @property
    def is_wanted(self) -> bool:
        return bool(self.page or self.plots)

    def save(self, report: ReportContent) -> None:
        if not can_plot():  # only a default report gets here: `destination_from` refuses one that was asked for
            click.echo(f"Note: no report was written, because {PLOTS_MISSING}", err=True)
            return
        from slurm_miso.simulator.report.page import save_report  # matplotlib takes a second to load

        save_report(report, self.page, self.plots, self.plot_format)
        click.echo(f"Wrote {' and '.join(str(it) for it in (self.page, self.plots) if it)}.", err=True)


def destination_from(options: dict[str, Any], default_page: Path | None = None) -> Destination:
    """Makes the folders now, so that a wrong path shows before the replays and not after them."""
    if options["page"] or options["plots"]:
        require_plots()
    it = Destination(options.pop("page") or default_page, options.pop("plots"), options.pop("plot_format"))
    for folder in filter(None, (it.page and it.page.parent, it.plots)):
        folder.mkdir(parents=True, exist_ok=True)
    return it


def echo_table(table: Table) -> None:
    shown = TerminalTable(box=None, pad_edge=False)
    for number, name in enumerate(table.columns):
        if number < table.text_columns:
            shown.add_column(Text(name), no_wrap=True)
        else:
            heading = textwrap.fill(name, _HEADING_WIDTH, break_long_words=False, break_on_hyphens=False)
            shown.add_column(Text(heading), justify="right", no_wrap=True)
    for row in table.rows:
        shown.add_row(*map(Text, row))
    echo_uncut(shown)


def echo_uncut(table: TerminalTable) -> None:
    """Rich would shorten the figures of a table that is wider than the terminal."""
    Console(width=10_000).print(table)

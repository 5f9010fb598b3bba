"""Writes a report as one self-contained HTML file, and its plots as PNG or PDF files."""

import base64
import io
import warnings
from importlib.resources import files
from pathlib import Path
from typing import Any, cast

import jinja2
import matplotlib

from slurm_miso.simulator.report.content import ReportContent
from slurm_miso.simulator.report.plots import STYLE, Plot, plots_of


def save_report(report: ReportContent, page: Path | None, plots: Path | None = None, plot_format: str = "png") -> None:
    with matplotlib.rc_context(cast(Any, STYLE)), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        images = []
        for plot in plots_of(report):
            if plots:
                plots.mkdir(parents=True, exist_ok=True)
                plot.figure.savefig(plots / f"{plot.name}.{plot_format}", dpi=130)
            if page:
                images.append((plot.caption, _as_data_url(plot)))
    if page:
        source = (files(__package__) / "page.html").read_text(encoding="utf-8")
        template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(source)
        page.parent.mkdir(parents=True, exist_ok=True)
        page.write_text(template.render(report=report, images=images), encoding="utf-8", errors="replace")


def _as_data_url(plot: Plot) -> str:
    image = io.BytesIO()
    plot.figure.savefig(image, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"

"""Generates the manual pages and docs/commands.md from the commands: `python -m slurm_miso.cli.manual`.

click-man does not fit: it cannot see commands that are imported on demand, and it knows no groups of options.
"""

import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import click

from slurm_miso.cli import SECTIONS, main
from slurm_miso.cli.options import options_by_group

_VERBATIM = "\b\n"  # how a docstring tells click not to wrap a paragraph


@dataclass(frozen=True)
class ManualPage:
    name: str  # as typed, such as "slurm-miso node sync"
    summary: str
    usage: str
    paragraphs: list[str]
    lists: dict[str, list[tuple[str, str]]]  # options and subcommands, by heading


def pages_of(command: click.Command, parent: click.Context | None = None) -> Iterator[ManualPage]:
    """The command's own page, and then its subcommands'."""
    context = click.Context(command, parent, command.name, **command.context_settings)
    lists = options_by_group(context)
    lists["Options"] = [record for record in lists["Options"] if not (parent and record[0].endswith("--help"))]
    if command is main:
        lists |= {title: list(summaries.items()) for title, summaries in SECTIONS.items()}
    subcommands = []
    if isinstance(command, click.Group):
        subcommands = [
            found for name in command.list_commands(context) if (found := command.get_command(context, name))
        ]
        lists |= {"Commands": [(str(it.name), str(it.short_help)) for it in subcommands]} if parent else {}
    paragraphs = inspect.cleandoc(command.help or "").split("\n\n")
    usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
    lists = {heading: items for heading, items in lists.items() if items}
    yield ManualPage(context.command_path, command.short_help or paragraphs[0], usage, paragraphs, lists)
    for subcommand in subcommands:
        yield from pages_of(subcommand, context)


def as_roff(page: ManualPage) -> str:
    def escaped(text: str) -> str:
        text = text.replace("\\", r"\e").replace("-", r"\-").replace("'", r"\(aq")
        return re.sub(r"(?m)^\.", r"\\&.", re.sub(r"`([^`]+)`", r"\\fB\1\\fR", text))

    title = page.name.replace(" ", "-")
    lines = [f'.TH {title.upper()} 1 "" "slurm-miso {version("slurm-miso")}"', ".nh", ".ad l"]
    lines += [".SH NAME", rf"{escaped(title)} \- {escaped(page.summary)}", ".SH SYNOPSIS", escaped(page.usage)]
    lines.append(".SH DESCRIPTION")
    for paragraph in page.paragraphs:
        text = escaped(paragraph.removeprefix(_VERBATIM))
        lines += [".PP", ".nf", text, ".fi"] if paragraph.startswith(_VERBATIM) else [".PP", text]
    for heading, items in page.lists.items():
        lines.append(f".SH {escaped(heading.upper())}")
        for term, text in items:
            lines += [".TP", rf"\fB{escaped(term)}\fR", escaped(text)]
    if page.name != main.name:
        lines += [".SH SEE ALSO", r".BR slurm\-miso (1)"]
    return "\n".join(lines) + "\n"


def as_markdown(pages: list[ManualPage]) -> str:
    lines = [
        "# Commands",
        "This page has the same text as each command's `--help`. `make manual` generates it, and the manual pages in\n"
        "`build/man/man1`. To change it, edit the command in `slurm_miso/cli`.",
    ]
    for title, summaries in SECTIONS.items():
        rows = [f"| [`{name}`](#slurm-miso-{name}) | {_cell(summary)} |" for name, summary in summaries.items()]
        lines += [f"## {title}", "\n".join(["| Command | Purpose |", "|---|---|", *rows])]
        for name in summaries:
            lines += [block for page in pages if page.name.split()[1:2] == [name] for block in _markdown_blocks(page)]
    return "\n\n".join(lines) + "\n"


def _markdown_blocks(page: ManualPage) -> Iterator[str]:
    yield f"### {page.name}"
    yield f"```text\n{page.usage}\n```"
    for paragraph in page.paragraphs:
        yield f"```text\n{paragraph.removeprefix(_VERBATIM)}\n```" if paragraph.startswith(_VERBATIM) else paragraph
    for heading, items in page.lists.items():
        rows = ["| `{}` | {} |".format(term.replace("|", r"\|"), _cell(text)) for term, text in items]
        yield "\n".join([f"| {heading} | |", "|---|---|", *rows])


def _cell(text: str) -> str:
    return re.sub(r"[|<*\\]", r"\\\g<0>", " ".join(text.split()))


@click.command()
@click.option(
    "--man", type=click.Path(file_okay=False, path_type=Path), help="Write the manual pages to this directory."
)
@click.option(
    "--markdown", type=click.Path(dir_okay=False, path_type=Path), help="Write one Markdown page to this file."
)
def write_manual(man: Path | None, markdown: Path | None) -> None:
    """Generate the reference for slurm-miso's commands."""
    if not man and not markdown:
        raise click.UsageError("Give --man, --markdown or both.")
    pages = list(pages_of(main))
    if man:
        man.mkdir(parents=True, exist_ok=True)
        for page in pages:
            (man / f"{page.name.replace(' ', '-')}.1").write_text(as_roff(page))
    if markdown:
        markdown.write_text(as_markdown(pages))


if __name__ == "__main__":
    write_manual()

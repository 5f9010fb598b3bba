"""Options that several commands share."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import msgspec

config_option = click.option(
    "--config",
    "config_path",
    type=click.Path(path_type=Path),
    envvar="SLURM_MISO_CONF",
    default="/etc/slurm-miso/slurm-miso.toml",
    show_default=True,
    show_envvar=True,
    help="The site's configuration file.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON, and nothing else.")


class Number(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        return self.fail(f"{value} is not a number.", param, ctx) if math.isnan(number) else number


def echo_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))


Command = Callable[..., Any]


def together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def decorate(function: Command) -> Command:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


def option_group(title: str, *options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """A `GroupedCommand` lists these options under the title. Groups with the same title are merged."""

    def decorate(function: Any) -> Command:
        function = together(*options)(function)
        for option in function.__click_params__[-len(options) :]:
            option.group_title = title
        decorated: Command = function
        return decorated

    return decorate


def options_by_group(context: click.Context) -> dict[str, list[tuple[str, str]]]:
    """The spelling and help text of each visible option. Those of no group come first."""
    groups: dict[str, list[tuple[str, str]]] = {"Options": []}
    for option in context.command.get_params(context):
        if isinstance(option, click.Option) and (record := option.get_help_record(context)):
            groups.setdefault(getattr(option, "group_title", "Options"), []).append(record)
    return groups


class GroupedCommand(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, records in options_by_group(ctx).items():
            with formatter.section(title):
                formatter.write_dl(records)

"""The `slurm-miso` command. Each module of `commands/` defines one subcommand, as `command`."""

import importlib
import pkgutil
from typing import Any

import click

from slurm_miso.cli import commands
from slurm_miso.errors import MisoError


class _Commands(click.Group):
    """Imports a subcommand only when it is used, so that the wrapper never loads numpy."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(commands.__path__))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"{commands.__name__}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except MisoError as error:
            click.echo(f"slurm-miso: {error}", err=True)
            ctx.exit(error.exit_status)
        except OSError as error:
            if not error.filename:
                raise
            click.echo(f"slurm-miso: {error.filename}: {error.strerror}.", err=True)
            ctx.exit(1)


@click.group("slurm-miso", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="slurm-miso")
def main() -> None:
    """MIG slices for Slurm jobs, cut on demand and sized by measured speed."""

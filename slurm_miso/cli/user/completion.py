import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

_SHELLS = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}


@click.command("completion")
@click.argument("shell", type=click.Choice(list(_SHELLS)))
@click.pass_context
def command(context: click.Context, shell: str) -> None:
    """Print the tab completion script for a shell.

    To use it in bash: eval "$(slurm-miso completion bash)"
    """
    click.echo(_SHELLS[shell](context.find_root().command, {}, "slurm-miso", "_SLURM_MISO_COMPLETE").source())

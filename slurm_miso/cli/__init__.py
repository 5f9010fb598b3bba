"""The `slurm-miso` command. Each module of `user/`, `admin/` and `research/` defines one subcommand, as `command`."""

import errno
import gc
import importlib
import os
import pkgutil
from typing import Any

import click

from slurm_miso.cli import admin, research, user
from slurm_miso.errors import MisoError

# What `--help` lists, in order. A summary must fit beside its name in 80 columns.
SECTIONS = {
    "Commands for users": {
        "run": "Run a program so that its job can be measured and resized.",
        "once": "Run a command once, even if a resize restarts the batch script.",
        "rehearse": "Check that a resize would not change a program's results.",
        "status": "Show each GPU's slices and each MIG job's state.",
        "explain": "Show why a job is waiting, or why it has its size.",
        "history": "List or forget what is remembered about your jobs.",
        "watched": "Show what slices would free, and the GPUs that jobs hold idle.",
        "calibrate": "Measure a program's speed on each slice size.",
        "vendor": "Copy slurm_miso.job beside a script, for use in a container.",
        "sandbox": "Try slurm-miso on a private Slurm with emulated GPUs.",
        "completion": "Print the tab completion script for a shell.",
    },
    "Commands for administrators": {
        "advise": "Estimate what a cluster would gain, from its job history.",
        "install": "Install the configuration, hooks, spool and systemd units.",
        "uninstall": "Remove slurm-miso from the cluster without cancelling a job.",
        "doctor": "Check the installation, and show how to fix each failure.",
        "daemon": "Run the controller that sizes, admits and resizes MIG jobs.",
        "node": "Watch jobs, switch MIG mode or synchronise slices on a node.",
        "reload": "Make the daemon read its configuration again.",
        "pause": "Stop resizing and moving running jobs.",
        "resume": "Allow resizes and moves again after a pause.",
        "drain": "Stop starting MIG jobs on some nodes or GPUs.",
        "undrain": "Return drained nodes or GPUs to service.",
        "pin": "Keep a job on its current slice.",
        "resize": "Set a job's slice size by hand.",
        "unpin": "Let the planner choose a job's size again.",
        "usage": "Report slice-hours by user and account.",
    },
    "Commands for research": {
        "simulate": "Replay a job trace under one scheduling policy.",
        "compare": "Replay job traces under several policies, side by side.",
        "sweep": "Simulate several policies at several loads.",
        "generate": "Print a synthetic job trace.",
        "trace": "Inspect a job trace or an accounting history.",
        "predict": "Predict step times on MIG slices from step times under MPS.",
        "retrain": "Train the MPS-to-MIG predictor on measured job mixes.",
    },
}
_SUMMARIES = {name: summary for section in SECTIONS.values() for name, summary in section.items()} | {
    "node enable-mig": "Turn MIG mode on for this node's managed GPUs.",
    "node sync": "Publish this node's slices, and remove those of ended jobs.",
    "node watch": "Measure the GPU memory and use of this node's jobs.",
    "sandbox run": "Run a command in a new sandbox, then remove the sandbox.",
    "sandbox up": "Start a sandbox and leave it running.",
    "sandbox restart": "Restart a sandbox's slurmctld and slurmd.",
    "sandbox down": "Stop a sandbox and remove its files.",
    "trace info": "Summarise the jobs in a trace.",
}
_OUT_OF_MEMORY = "ran out of memory. Use a smaller input, or a machine or a job with a higher limit (see ulimit -v)."
# What the loader, threading and Python 3.11's own calls say when they get no memory.
_SIGNS_OF_NO_MEMORY = ("failed to map segment", "Cannot allocate memory", "start new thread", "without exception set")
_MODULES = {
    module.name: f"{package.__name__}.{module.name}"
    for package in (user, admin, research)
    for module in pkgutil.iter_modules(package.__path__)
}


class _Commands(click.Group):
    """Imports a subcommand only when it is used, so that the wrapper never loads numpy."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        if _MODULES[cmd_name].startswith(research.__name__):
            # numpy would reserve memory for a thread on each core, which a login node's limit may not allow.
            os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
            gc.set_threshold(100_000)  # a replay makes many objects, and few cycles
        command: click.Command = importlib.import_module(_MODULES[cmd_name]).command
        command.short_help = _SUMMARIES.get(cmd_name)
        if isinstance(command, click.Group):
            for name, subcommand in command.commands.items():
                subcommand.short_help = _SUMMARIES.get(f"{cmd_name} {name}")
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, summaries in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl(list(summaries.items()))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except MisoError as error:
            click.echo(f"slurm-miso: {error}", err=True)
            ctx.exit(error.exit_status)
        except MemoryError:
            problem = _OUT_OF_MEMORY  # printed below, once the traceback has let go of what filled the memory
        except (ImportError, RuntimeError, SystemError) as error:
            if not any(sign in str(error) for sign in _SIGNS_OF_NO_MEMORY):
                raise
            problem = _OUT_OF_MEMORY
        except OSError as error:
            if error.errno != errno.ENOMEM and not error.filename:
                raise
            problem = _OUT_OF_MEMORY if error.errno == errno.ENOMEM else f"{error.filename}: {error.strerror}."
        click.echo(f"slurm-miso: {problem}", err=True)
        raise click.exceptions.Exit(1)


@click.group("slurm-miso", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="slurm-miso")
def main() -> None:
    """MIG slices for Slurm jobs, cut on demand and sized by measured speed.

    Run `slurm-miso COMMAND --help` for a command's options.
    """

from contextlib import suppress
from pathlib import Path

import click

from slurm_miso.cli.options import config_option, echo_json, json_option
from slurm_miso.cli.status.explain import as_lines, check_job_id, explain
from slurm_miso.cli.status.whole_gpu import why_whole
from slurm_miso.config import load_config
from slurm_miso.daemon.settings import Settings
from slurm_miso.errors import MisoError
from slurm_miso.model.endings import Ending
from slurm_miso.slurm.accounting import has_database
from slurm_miso.slurm.commands import SlurmCommands
from slurm_miso.slurm.endings import recorded_runs


@click.command("explain")
@config_option
@json_option
@click.argument("job")
def command(config_path: Path, as_json: bool, job: str) -> None:
    """Show why JOB is waiting and when it may start, why it has its size, or how it ended.

    Its moves, preemptions and node failures are listed. For a job that asked for one GPU, it names the rule that kept
    the job on a whole one.
    """
    config, slurm, job_id = load_config(config_path), SlurmCommands(), check_job_id(job.strip())
    runs = _finished_runs(slurm, job_id)
    found = explain(config, slurm.jobs(), job_id, runs, lambda: why_whole(Settings.load(config_path), slurm, job_id))
    if as_json:
        echo_json(found)
    else:
        click.echo("\n".join(as_lines(found)))


def _finished_runs(slurm: SlurmCommands, job_id: str) -> list[Ending]:
    runs = []
    if has_database(slurm.settings()):
        with suppress(MisoError):  # the daemon's own log of the job is enough while slurmdbd is away
            runs = recorded_runs(slurm.shell, job_id)
    last = slurm.endings([job_id]).get(job_id)  # slurmdbd hears of it a little later
    return [*(run for run in runs if (run.state, run.end_s) != (last.state, last.end_s)), last] if last else runs

import sys
from pathlib import Path

import click
import msgspec

from slurm_miso.cli.options import config_option, echo_json, json_option
from slurm_miso.cli.options.installation_options import explain_permission_errors, listed_gpus, node_option
from slurm_miso.config import load_config
from slurm_miso.install.doctor import CHECKS, run_checks
from slurm_miso.install.doctor.findings import Level
from slurm_miso.install.doctor.hardware import try_hardware
from slurm_miso.install.gpus.gpu_guard import GpuGuard

_COLOURS = {Level.OK: "green", Level.SKIPPED: None, Level.WARNING: "yellow", Level.FAILED: "red"}


@click.command("doctor")
@config_option
@node_option
@json_option
@click.option("--no-job", is_flag=True, help="Do not submit the small test job.")
@click.option(
    "--hardware",
    is_flag=True,
    help="Test an idle GPU instead: each MIG placement, CUDA on a slice, and what the driver refuses.",
)
@click.option(
    "--gpu",
    "gpus",
    type=int,
    multiple=True,
    help="The index of a GPU for --hardware to test. Its MIG mode is then also changed and put back, which resets an "
    "A100 or A30. A GPU of the pool needs a drained node.  [default: one of each dedicated model]",
)
@click.option(
    "--report",
    type=click.Path(dir_okay=False, path_type=Path),
    default="slurm-miso-hardware.json",
    show_default=True,
    help="The file to which --hardware writes its report.",
)
def command(
    config_path: Path, node: str, as_json: bool, no_job: bool, hardware: bool, gpus: tuple[int, ...], report: Path
) -> None:
    """Check the installation, and show how to fix each failure.

    The exit status is 1 if any check fails.
    """
    if gpus and not hardware:
        raise click.UsageError("--gpu can only be used with --hardware.")
    path = config_path.absolute()
    passed = _hardware(path, node, gpus, report, as_json) if hardware else _checks(path, node, as_json, not no_job)
    sys.exit(0 if passed else 1)


def _checks(config_path: Path, node: str, as_json: bool, submits_job: bool) -> bool:
    results, width = [], max(map(len, CHECKS))
    for check, it in run_checks(config_path, node, submits_job=submits_job):
        results.append({"check": check, "status": it.level, "finding": it.text, "fix": it.fix})
        if not as_json:
            click.echo(f"{click.style(f'{it.level:7}', fg=_COLOURS[it.level])}  {check:{width}}  {it.text}")
            if it.fix:
                click.echo(f"{'':{width + 9}}  Fix: {it.fix}")
    passed = all(result["status"] != Level.FAILED for result in results)
    if as_json:
        echo_json({"passed": passed, "checks": results})
    return passed


@explain_permission_errors()
def _hardware(config_path: Path, node: str, gpus: tuple[int, ...], path: Path, as_json: bool) -> bool:
    config = load_config(config_path)
    indexes, guard = listed_gpus(config, config_path, node, gpus), GpuGuard(config, config_path, node)
    for index in gpus:
        guard.require_out_of_reach(index)
    report = try_hardware(config, node, indexes, may_change_mode=bool(gpus))
    if as_json:
        echo_json(report)
    else:
        for gpu in report.gpus:
            click.echo(f"GPU {gpu.index}: {gpu.model.name if gpu.model else 'out of MIG mode, or unusable'}")
            for it in gpu.trials:
                outcome = it.problem or f"{it.memory_mib} MiB, made in {it.create_s} s, destroyed in {it.destroy_s} s"
                click.echo(f"  {'failed' if it.problem else 'ok':6}  {it.profile} at slot {it.start}: {outcome}")
            for seen in gpu.observations:
                verdict = {True: "ok", False: "failed", None: "unknown"}[seen.holds]
                click.echo(f"  {verdict:7} {seen.assumption}{f' ({seen.detail})' if seen.detail else ''}")
            if gpu.not_tried:
                click.echo(f"  not tried: {gpu.not_tried}")
    if report.calls and not as_json:
        name, slowest = max(report.calls.items(), key=lambda call: call[1].longest_s)
        click.echo(f"The slowest call of the driver was {name}, at {slowest.longest_s:.3f} s.")
    path.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    click.echo(f"slurm-miso: wrote {path}", err=True)
    return report.passed

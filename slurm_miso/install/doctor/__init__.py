"""Checks everything that slurm-miso depends on, and suggests a fix for each problem. It changes no setting."""

from collections.abc import Iterator
from pathlib import Path

from slurm_miso.config import load_config
from slurm_miso.errors import MisoError
from slurm_miso.install.doctor import gres, hooks, machine, pool, routing, settings, trial_job, watching
from slurm_miso.install.doctor.context import CheckContext
from slurm_miso.install.doctor.findings import Check, Finding, Level, failed, skipped

_POOL_CHECKS: dict[str, Check] = {
    "pool": pool.pooled_gpus,
    "lease-jobs": pool.lease_jobs,
    "lease-epilog": pool.lease_epilog,
}
CHECKS: dict[str, Check] = {
    "configuration": machine.configuration,
    "controller": settings.controller,
    "gate": settings.gate,
    "scheduler": settings.scheduler,
    "requeue": settings.requeue,
    "hooks": hooks.hooks,
    "prolog-flags": hooks.prolog_flags,
    "gres-counts": gres.counts,
    "gres-gpu": gres.whole_gpus,
    "gres-devices": gres.devices,
    "accounting": settings.accounting,
    "billing": machine.billing,
    "spool": machine.spool,
    "nodes": machine.node_reports,
    "mig-mode": machine.mig_mode,
    **_POOL_CHECKS,
    "routing": routing.routing,
    "watchers": watching.watchers,
    "persistence": machine.persistence,
    "fencing": machine.fencing,
    "versions": machine.versions,
    "daemon": machine.daemon,
    "test-job": trial_job.end_to_end,
}
_WATCHING_CHECKS: dict[str, Check] = {
    "configuration": machine.configuration_file,
    "controller": settings.controller,
    "spool": machine.spool,
    "versions": machine.versions,
    "watchers": watching.watchers,
}


def run_checks(config_path: Path, node: str, *, submits_job: bool = True) -> Iterator[tuple[str, Finding]]:
    context = CheckContext(load_config(config_path), config_path, node)
    has_failed = False
    for name, check in (_WATCHING_CHECKS if context.only_watches else CHECKS).items():
        if (name in _POOL_CHECKS and not context.config.pool) or (name == "routing" and not context.config.routes):
            continue
        if check is trial_job.end_to_end and (has_failed or not submits_job):
            yield name, skipped("a test job is submitted once the checks above pass" if has_failed else "--no-job")
            continue
        findings = []
        try:
            for finding in check(context):
                findings.append(finding)  # one at a time, so that findings before an error are kept
        except (MisoError, OSError) as error:
            findings.append(failed(f"this check could not run: {error}", "Fix that error, and run this again."))
        for finding in findings or [Finding(Level.OK, check.__doc__ or "")]:
            has_failed |= finding.level is Level.FAILED
            yield name, finding

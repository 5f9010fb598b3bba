"""Checks that routed jobs keep their meaning, and that they can be right-sized."""

import re
import time
from collections.abc import Iterable
from pathlib import Path

from slurm_miso.install.doctor.context import CheckContext
from slurm_miso.install.doctor.findings import Findings, failed, warning
from slurm_miso.install.doctor.settings import REINSTALL
from slurm_miso.policies.registry import offered_sizes
from slurm_miso.slurm.accounting import enforces_limits, has_database, read_partitions
from slurm_miso.spool.layout import Spool
from slurm_miso.spool.watched import WatchedRuns

_SILENT_S = 600


def routing(context: CheckContext) -> Findings:
    """routed jobs keep their steps, limits and billing, and are watched"""
    config, spool = context.config, Spool(Path(context.config.spool))
    if "lua" not in context.settings.get("CliFilterPlugins", ""):
        yield failed("CliFilterPlugins does not include lua, so `srun --gpus=1` fails in a routed job", REINSTALL)
    partitions = read_partitions(context.slurm.shell)
    yield from _unknown("route_partitions", config.route_partitions, [it["PartitionName"] for it in partitions])
    if has_database(context.settings):
        yield from _unknown("route_qos", config.route_qos, _listed(context, "qos", "Name"))
        yield from _unknown("route_accounts", config.route_accounts, _listed(context, "account", "Account"))
    for partition in partitions:
        name, weights = partition["PartitionName"], partition.get("TRESBillingWeights", "").lower()
        may_be_routed = config.route_qos or config.route_accounts or {"*", name} & {*config.route_partitions}
        if may_be_routed and "gres/gpu" in weights and "gres/mig" not in weights:
            yield failed(
                f"the partition {name} bills for gres/gpu but not for gres/mig, so a routed job's GPU is free",
                "Add GRES/mig=W to its TRESBillingWeights, where W is a seventh of a whole GPU's weight.",
            )
    if enforces_limits(context.settings):
        yield from _unkept_limits(context)
    for model in set(spool.read_models(config.managed).values()):
        if model.whole.compute not in offered_sizes(config, model):
            yield failed(f"the policy {config.policy} never gives a routed job a whole GPU", 'Use "adaptive".')
    store = WatchedRuns(spool)
    for node in config.managed.nodes if store.may_read_all() else ():
        latest = store.read_latest(node)
        if not latest or latest.written_s < time.time() - _SILENT_S:
            yield warning(
                f"{node} is not being watched, so its routed jobs give no evidence for a smaller size",
                "Run this on the node: systemctl enable --now slurm-miso-watch",
            )


def _listed(context: CheckContext, entity: str, fields: str) -> list[str]:
    show = "sacctmgr", "--noheader", "--parsable2", "show"
    return context.slurm.shell.run(*show, entity, f"format={fields}").splitlines()


def _unknown(key: str, names: Iterable[str], known: Iterable[str]) -> Findings:
    for name in sorted({*map(str.lower, names)} - {"*", *map(str.lower, known)}):
        yield warning(f"{key} names {name}, which Slurm does not know", "Correct the name.")


def _unkept_limits(context: CheckContext) -> Findings:
    for least, _, name in (line.partition("|") for line in _listed(context, "qos", "MinTRES,Name")):
        if re.search(r"gres/gpu\S*=[1-9]", least):
            yield failed(
                f"the QOS {name} requires gres/gpu, which a routed job does not have, so such a job never starts",
                "Move that rule to your job_submit.lua, which sees the request before it is routed.",
            )

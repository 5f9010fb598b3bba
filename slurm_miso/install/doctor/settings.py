"""Checks of the settings that Slurm's controller runs with."""

import re

from slurm_miso.errors import MisoError
from slurm_miso.install.changes import read_file
from slurm_miso.install.doctor.context import CheckContext
from slurm_miso.install.doctor.findings import Findings, failed, skipped, warning
from slurm_miso.install.files import LUA_OF
from slurm_miso.install.manifest import uninstall_marker
from slurm_miso.install.slurm_files.lua_loading import script_path
from slurm_miso.model.cluster import LICENCE
from slurm_miso.slurm.accounting import bills_slices, has_database, read_limits, read_partitions
from slurm_miso.slurm.commands import GATE

REINSTALL = "Run `slurm-miso install --edit-slurm`, and restart slurmctld and each slurmd."
_DEFAULT_DEPTH, _MIN_DEPTH = 100, 10_000
_JOB_CAPS = ("partition_job_depth", "bf_max_job_part", "bf_max_job_user_part", "bf_max_job_user", "bf_max_job_assoc")


def controller(context: CheckContext) -> Findings:
    """slurmctld answers"""
    if context.controller_error:
        yield failed(context.controller_error, "Start slurmctld, or point SLURM_CONF at its slurm.conf.")


def gate(context: CheckContext) -> Findings:
    """the submit plugin makes MIG jobs wait for the daemon, and their licence is reserved"""
    for key, name in LUA_OF.items():
        path, report = script_path(context.slurm_conf, name), failed if key == "JobSubmitPlugins" else warning
        script = read_file(path)
        if "lua" not in context.settings.get(key, ""):
            yield report(f"{key} does not include lua, so {name} is not run", REINSTALL)
        elif script and not re.search(rf"(?m)^(?!\s*--).*{re.escape(str(context.hooks / name))}", script.text):
            yield report(
                f"{path} does not load slurm-miso's script", f'End the file with: dofile("{context.hooks / name}")'
            )
        elif key == "JobSubmitPlugins":
            yield from _submit_test_job(context)
    if uninstall_marker(context.config_path).exists():
        yield failed(
            "MIG jobs are rejected because an uninstall has begun", "Finish the uninstall, or run `slurm-miso install`."
        )
    total = next((it["Total"] for it in context.show("licenses") if it.get("LicenseName") == LICENCE), "0")
    if total != "1":
        yield failed(f"there are {total} licences {LICENCE}, not one", f"Put {LICENCE}:1 in slurm.conf's Licenses.")
    elif context.slurm.gate_until_s() is None:
        yield failed(
            f"the reservation {GATE} does not hold the licence", "Start the daemon, which creates the reservation."
        )


def _submit_test_job(context: CheckContext) -> Findings:
    """Submit a request that our plugin must reject, to see whether it runs. With --test-only no job is queued."""
    try:
        context.slurm.shell.run("sbatch", "--test-only", "--gres=mig,mig:2", "--wrap=true", cwd="/")
    except MisoError as refusal:
        if "slurm-miso:" not in str(refusal):
            yield warning(
                f"a test job was rejected before it reached slurm-miso's plugin: {refusal}",
                "Try `srun --gres=mig true` as a user.",
            )
    else:
        yield failed(
            "slurm-miso's plugin did not run for a test job", "See slurmctld's log for an error in job_submit.lua."
        )


def scheduler(context: CheckContext) -> Findings:
    """MIG jobs that wait for a slice do not delay other jobs"""
    listed = context.settings["SchedulerParameters"].lower().split(",")
    parameters = {name: value for name, _, value in (entry.partition("=") for entry in listed)}
    depth = parameters.get("default_queue_depth", str(_DEFAULT_DEPTH))
    if not depth.isdecimal() or int(depth) < _MIN_DEPTH:
        yield failed(
            f"default_queue_depth is {depth}, so Slurm does not consider jobs behind {depth} waiting MIG jobs",
            "Put default_queue_depth=100000 in SchedulerParameters.",
        )
    for name in _JOB_CAPS:
        if (cap := parameters.get(name, "0")).isdecimal() and 0 < int(cap) < _MIN_DEPTH:
            yield warning(
                f"{name} is {cap}, and waiting MIG jobs count towards it, so Slurm may not consider jobs behind them",
                f"Give MIG jobs a partition of their own, or raise {name}, or remove it from SchedulerParameters."
                if name.endswith(("part", "depth"))
                else f"Raise {name} above the number of MIG jobs that may wait, or remove it from SchedulerParameters.",
            )
    if "bf_licenses" in parameters:
        yield failed("bf_licenses makes waiting MIG jobs delay other jobs", "Remove it from SchedulerParameters.")
    if parameters.get("batch_sched_delay") != "0":
        yield warning("each start and resize waits for batch_sched_delay", "Set it to 0 in SchedulerParameters.")
    if "linear" in context.settings["SelectType"]:
        yield failed("SelectType=select/linear gives each job a whole node", "Use select/cons_tres.")


def requeue(context: CheckContext) -> Findings:
    """jobs can be requeued, and keep their logs"""
    needed = {"JobRequeue": "--requeue"}
    if "lua" not in context.settings.get("CliFilterPlugins", ""):  # otherwise it gives MIG jobs an appending log
        needed["JobFileAppend"] = "--open-mode=append"
    for key, option in needed.items():
        if context.settings[key].lower() not in ("1", "yes"):
            yield warning(f"{key} is off, so only jobs submitted with {option} are resized", f"Set {key}=1.")


def accounting(context: CheckContext) -> Findings:
    """slices are recorded and billed, and the limits can be read"""
    if not has_database(context.settings):
        yield skipped("this cluster has no slurmdbd")
        return
    if "gres/mig" not in context.settings["AccountingStorageTRES"].split(","):
        yield failed(
            "AccountingStorageTRES does not include gres/mig, so slices are neither recorded nor limited", REINSTALL
        )
    partitions = read_partitions(context.slurm.shell)
    if not bills_slices(partitions):
        yield warning(
            "no partition's TRESBillingWeights names gres/mig, so fair-share ignores the use of slices",
            "Add GRES/mig=W, where W is a seventh of a whole GPU's weight.",
        )
    try:
        read_limits(context.slurm.shell, context.settings["ClusterName"], partitions)
    except MisoError as error:
        yield failed(f"the limits cannot be read: {error}", "Start slurmdbd.")

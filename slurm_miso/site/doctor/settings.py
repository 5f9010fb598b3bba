"""Checks of the settings that Slurm's controller runs with."""

import os
import re
from pathlib import Path

from slurm_miso.errors import MisoError
from slurm_miso.model.cluster import LICENCE
from slurm_miso.site.changes import read_file
from slurm_miso.site.doctor.findings import Findings, failed, skipped, warning
from slurm_miso.site.doctor.patient import Patient
from slurm_miso.site.files import HOOK_OF, JOINED, LUA_OF
from slurm_miso.site.manifest import closed_mark
from slurm_miso.slurm.accounting import bills_slices, has_database, read_limits, read_partitions
from slurm_miso.slurm.commands import GATE

REINSTALL = "Run `slurm-miso install --edit-slurm`, and restart slurmctld and each slurmd."
_DEFAULT_DEPTH, _LEAST_DEPTH = 100, 10_000


def controller(patient: Patient) -> Findings:
    """slurmctld answers"""
    if patient.controller_error:
        yield failed(patient.controller_error, "Start slurmctld, or point SLURM_CONF at its slurm.conf.")


def gate(patient: Patient) -> Findings:
    """MIG jobs stop at the gate, and the gate is shut"""
    for key, name in LUA_OF.items():
        path, report = patient.slurm_conf.with_name(name), failed if key == "JobSubmitPlugins" else warning
        script = read_file(path)
        if "lua" not in patient.settings.get(key, ""):
            yield report(f"{key} lacks lua, so {name} is not run", REINSTALL)
        elif script and not re.search(rf"(?m)^(?!\s*--).*{re.escape(str(patient.hooks / name))}", script.text):
            yield report(f"{path} does not load ours", f'End it with: dofile("{patient.hooks / name}")')
        elif key == "JobSubmitPlugins":
            yield from _try_the_gate(patient)
    if closed_mark(patient.config_path).exists():
        yield failed("MIG jobs are refused, since `uninstall` has begun", "Finish it, or run `slurm-miso install`.")
    total = next((it["Total"] for it in patient.show("licenses") if it.get("LicenseName") == LICENCE), "0")
    if total != "1":
        yield failed(f"there are {total} licences {LICENCE}, not one", f"Put {LICENCE}:1 in slurm.conf's Licenses.")
    elif patient.slurm.gate_until_s() is None:
        yield failed(f"the reservation {GATE} does not hold the licence", "Start the daemon, which makes it.")


def _try_the_gate(patient: Patient) -> Findings:
    """With a request that the gate must refuse. --test-only queues nothing."""
    try:
        patient.slurm.shell.run("sbatch", "--test-only", "--gres=mig,mig:2", "--wrap=true", cwd="/")
    except MisoError as refusal:
        if "slurm-miso:" not in str(refusal):
            yield warning(f"a trial job did not reach the gate: {refusal}", "Try `srun --gres=mig true` as a user.")
    else:
        yield failed("a trial job passed the gate unseen", "See slurmctld's log for an error in job_submit.lua.")


def scheduler(patient: Patient) -> Findings:
    """gated jobs delay no other job"""
    listed = patient.settings["SchedulerParameters"].lower().split(",")
    parameters = {name: value for name, _, value in (entry.partition("=") for entry in listed)}
    depth = parameters.get("default_queue_depth", str(_DEFAULT_DEPTH))
    if not depth.isdecimal() or int(depth) < _LEAST_DEPTH:
        yield failed(
            f"default_queue_depth is {depth}, so that many gated jobs hide all the jobs behind them",
            "Put default_queue_depth=100000 in SchedulerParameters.",
        )
    if "bf_licenses" in parameters:
        yield failed("bf_licenses makes gated jobs delay plain ones", "Take it out of SchedulerParameters.")
    if parameters.get("batch_sched_delay") != "0":
        yield warning("each start and resize waits for batch_sched_delay", "Set it to 0 in SchedulerParameters.")
    if "linear" in patient.settings["SelectType"]:
        yield failed("SelectType=select/linear gives each job a whole node", "Use select/cons_tres.")


def requeue(patient: Patient) -> Findings:
    """jobs can be requeued, and keep their logs"""
    for key, option in (("JobRequeue", "--requeue"), ("JobFileAppend", "--open-mode=append")):
        if patient.settings[key].lower() not in ("1", "yes"):
            yield warning(f"{key} is off, so only jobs that give {option} are resized", f"Set {key}=1.")


def hooks(patient: Patient) -> Findings:
    """Slurm runs our four hooks"""
    for key, name in HOOK_OF.items():
        # From 24.05 on there may be several of a kind, which are shown as Prolog[0] and so on.
        named = [Path(value) for shown, value in patient.settings.items() if shown.partition("[")[0] == key and value]
        ours = {(patient.hooks / it).resolve() for it in (name, JOINED + name)}
        found = [path for path in named if path.resolve() in ours]
        if not found:
            yield failed(f"{key} is {', '.join(map(str, named)) or 'not set'}, and not ours", REINSTALL)
        for path in sorted({*found, patient.hooks / name}):
            if not os.access(path, os.X_OK):
                yield failed(f"{path} is missing, or cannot be run", "Run `slurm-miso install`.")
    if patient.settings["HealthCheckInterval"].split()[0] == "0":
        yield failed("HealthCheckInterval is 0, so no node reports its GPUs or retries a stuck slice", REINSTALL)
    elif not re.search("ANY|MIXED|^CYCLE$", states := patient.settings["HealthCheckNodeState"]):
        yield warning(f"HealthCheckNodeState={states} leaves a busy node's stuck slices", "Add MIXED and ALLOC.")


def prolog_flags(patient: Patient) -> Findings:
    """the prolog runs as a job is allocated"""
    if "alloc" not in patient.settings["PrologFlags"].lower():
        yield failed("PrologFlags lacks Alloc, so salloc has no slice until its first step", REINSTALL)


def accounting(patient: Patient) -> Findings:
    """slices are recorded and billed, and the limits can be read"""
    if not has_database(patient.settings):
        yield skipped("this cluster has no slurmdbd")
        return
    if "gres/mig" not in patient.settings["AccountingStorageTRES"].split(","):
        yield failed("AccountingStorageTRES lacks gres/mig, so slices are neither recorded nor limited", REINSTALL)
    partitions = read_partitions(patient.slurm.shell)
    if not bills_slices(partitions):
        yield warning(
            "no partition's TRESBillingWeights names gres/mig, so fair-share does not see slice-time",
            "Add GRES/mig=W, with W a seventh of a whole GPU's weight.",
        )
    try:
        read_limits(patient.slurm.shell, patient.settings["ClusterName"], partitions)
    except MisoError as error:
        yield failed(f"the limits cannot be read: {error}", "Start slurmdbd.")

"""Checks that Slurm will run the leases, and that every borrowed GPU can be given back."""

import math
import os
import shlex
from collections.abc import Iterator, Mapping

from slurm_miso import assets
from slurm_miso.errors import MisoError
from slurm_miso.install.doctor.context import CheckContext
from slurm_miso.install.doctor.findings import Findings, failed, skipped, warning
from slurm_miso.install.files import LEASE_OVERDUE_S
from slurm_miso.install.gpus.inventory import read_inventory
from slurm_miso.install.gres.layout import GresFiles
from slurm_miso.install.gres.misdirection import pool_misdirection
from slurm_miso.model import hostlist
from slurm_miso.model.lease import LEASE_COMMENT, LEASE_NAME, LEASE_RAM_MIB, LeaseState
from slurm_miso.slurm.accounting import enforces_limits, has_database
from slurm_miso.slurm.gres_syntax import counts_of
from slurm_miso.slurm.lease_account import LIMITS, OWN_ACCOUNT, LeaseAccounts, admits, show
from slurm_miso.slurm.leases import lease_user

_QOS_LIMITS = ("MaxJobsPU", "MaxSubmitPU", "MaxTRESPU")


def pooled_gpus(context: CheckContext) -> Findings:
    """each of the pool's GPUs is Slurm's or is borrowed, and no lease is stuck"""
    config, files = context.config, GresFiles.read(context.slurm_conf)
    for node in (node for node in config.pooled.nodes if node in context.gres_of):
        offered, pooled = sum(counts_of(context.gres_of[node], "gpu").values()), config.pooled.indexes_on(node)
        if offered < len(pooled):
            yield failed(
                f"[pool] lists {len(pooled)} GPUs of {node}, but Slurm offers {offered} as gres/gpu",
                "Run `slurm-miso install --edit-slurm` on the controller, and follow the steps that it prints.",
            )
        elif offered > len(pooled):
            yield warning(
                f"[pool] lists only {len(pooled)} of the {offered} GPUs of {node}, and Slurm may give a lease any",
                "List all of them. To borrow fewer at once, set max_leases.",
            )
        if problem := pool_misdirection(files, node, read_inventory(config, node)):
            cause, _, fix = problem.partition(". ")
            yield failed(f"{node}: {cause}", fix)
    for report in filter(None, map(context.spool.read_node, config.pooled.nodes)):
        for gpu in report.gpus:
            name, lease = f"GPU {gpu.index} of {report.node}", gpu.lease
            if lease and lease.state is LeaseState.STUCK:
                yield failed(
                    f"{name} cannot be given back, so lease {lease.job_id} keeps it: {lease.note}",
                    f"Remove that cause on {report.node}, which keeps trying, or reboot it. Do not cancel the lease.",
                )
            elif lease and lease.state is LeaseState.UNUSABLE:
                yield warning(
                    f"{name} cannot be used under lease {lease.job_id}: {lease.note}",
                    "Remove that cause, or take the node out of [pool].",
                )
            elif gpu.problem and (report.node, gpu.index) in config.pooled:
                yield failed(f"{report.node}: {gpu.problem}", f"Then, on {report.node}: slurm-miso node sync")


def lease_jobs(context: CheckContext) -> Findings:
    """Slurm accepts the leases, and lets MIG jobs run beside them"""
    config, user = context.config, lease_user(context.config)
    partitions, accounts = _lending_partitions(context), _read_accounts(context)
    remedy = "Let that user run GPU jobs there"
    if accounts and not accounts.held_in(accounts.chosen):
        remedy = f"Give that user an account: {_shell_text(accounts)}. Let it run GPU jobs there"
    if not partitions:
        yield failed("no partition that may lend GPUs has a node of the pool", "Correct lease_partitions or [pool].")
    for name, partition in partitions.items():
        if (
            "EXCLUSIVE" in partition.get("OverSubscribe", "")
            or partition.get("ExclusiveUser") == "YES"
            or (partition.get("Exclusive", "NO") != "NO")
        ):
            yield failed(
                f"partition {name} gives a job or a user whole nodes, so no MIG job could run beside a lease",
                "Leave it out of lease_partitions, or dedicate its GPUs.",
            )
        elif os.geteuid() in (0, user.pw_uid) and (refusal := _refusal_in(context, partition, accounts)):
            yield failed(
                f"Slurm does not accept a lease of {user.pw_name} in partition {name}: {refusal}",
                f"{remedy}, and read {assets.HOOKS}. Or change lease_user, lease_account or lease_partitions.",
            )
        elif partition.get("DisableRootJobs") == "YES" and user.pw_uid == context.spool.owner():
            yield warning(
                f"from Slurm 26.11, DisableRootJobs bars {user.pw_name}, and so every lease, from partition {name}",
                'Create the user slurm-miso on each machine, and set lease_user = "slurm-miso".',
            )
    if accounts:
        yield from _bills(accounts, partitions)
    if os.geteuid() not in (0, user.pw_uid):
        who = f"root or {user.pw_name}" if user.pw_uid else "root"
        yield skipped(f"only {who} can try to submit a lease")
    wanted = min(len(config.pooled), config.max_leases or math.inf)
    if accounts and enforces_limits(context.settings):
        for limit, most in _limits_of(context, accounts):
            if most < wanted:
                yield warning(
                    f"{limit} allows only {most} of the {wanted} leases that the pool could use",
                    f"Raise that limit for {user.pw_name}, or set max_leases = {most}.",
                )


def _read_accounts(context: CheckContext) -> LeaseAccounts | None:
    if not has_database(context.settings):
        return None
    config, cluster = context.config, context.settings["ClusterName"]
    return LeaseAccounts.read(context.slurm.shell, cluster, lease_user(config).pw_name, config.lease_account)


def _shell_text(accounts: LeaseAccounts) -> str:
    return "`" + "; ".join(map(shlex.join, accounts.commands())) + "`"


def _bills(accounts: LeaseAccounts, partitions: Mapping[str, Mapping[str, str]]) -> Findings:
    cost = "pays for leases as for whole GPUs, which lowers its other users' fair share"
    if accounts.is_shared(accounts.chosen) and accounts.chosen == OWN_ACCOUNT:
        yield warning(f"the account {OWN_ACCOUNT} {cost}", f"Put it right under root, with only {accounts.user} in it.")
    elif accounts.is_shared(accounts.chosen):
        fix = f"Run {_shell_text(accounts)}. The daemon tries that before its next lease."
        yield warning(f"the account {accounts.chosen} {cost}", fix)
    elif accounts.is_shared(accounts.given):
        for name in (name for name, it in partitions.items() if not admits(it, accounts.chosen)):
            fix = f"Let the account {accounts.chosen} use that partition."
            yield warning(f"in partition {name}, the account {accounts.given} {cost}", fix)


def _lending_partitions(context: CheckContext) -> dict[str, dict[str, str]]:
    pool, allowed = set(context.config.pooled.nodes), context.config.lease_partitions
    return {
        it["PartitionName"]: it
        for it in context.show("partitions")
        if it["PartitionName"] in (allowed or [it["PartitionName"]])
        and pool & set(hostlist.expand(it["Nodes"].replace("(null)", "")))
    }


def _refusal_in(context: CheckContext, partition: Mapping[str, str], accounts: LeaseAccounts | None) -> str:
    """With --test-only no job is queued."""
    config, shell = context.config, context.slurm.shell
    options = [f"--job-name={LEASE_NAME}", f"--comment={LEASE_COMMENT}", f"--partition={partition['PartitionName']}"]
    options += ["--gres=gpu:1", "--time=1", f"--mem={LEASE_RAM_MIB}M"]
    if account := accounts.chosen if accounts and admits(partition, accounts.chosen) else config.lease_account:
        options.append(f"--account={account}")
    environment = {name: value for name, value in shell.environment.items() if not name.startswith("SBATCH_")}
    try:
        shell.submit_as(lease_user(config), environment, "--test-only", *options, str(assets.HOOKS / "lease"))
    except MisoError as error:
        is_passing = "busy" in str(error) or "not available" in str(error)  # as while its nodes are drained
        return "" if is_passing else str(error)
    return ""


def _limits_of(context: CheckContext, accounts: LeaseAccounts) -> Iterator[tuple[str, int]]:
    """The limits on the user's number of one-GPU jobs."""
    qos = accounts.default_qos
    owners = [(f"the association of {accounts.user}", it, LIMITS) for it in accounts.held_in(accounts.chosen)]
    of_qos = show(context.slurm.shell, "qos", _QOS_LIMITS, f"name={qos}")
    for owner, limits, names in (*owners, *((f"the QOS {qos}", it, _QOS_LIMITS) for it in of_qos)):
        for name in names:
            most = dict(it.partition("=")[::2] for it in limits[name].split(",")).get("gres/gpu", limits[name])
            if most.isdecimal():
                yield f"{name} of {owner}", int(most)


def lease_epilog(context: CheckContext) -> Findings:
    """the epilog of a cancelled lease may wait for the MIG jobs on its GPU"""
    if "serial" in context.settings["PrologFlags"].lower():
        yield warning(
            "with PrologFlags=Serial, the epilog of a cancelled or preempted lease blocks those of its MIG jobs, "
            f"so its node can run no hook for {LEASE_OVERDUE_S} s",
            "Remove Serial if the site's hooks do not need it.",
        )
    keys = ["EpilogTimeout" if "EpilogTimeout" in context.settings else "PrologEpilogTimeout"]
    if "runinjob" in context.settings["PrologFlags"].lower():
        keys.append("UnkillableStepTimeout")
    for key in keys:
        seconds = context.settings.get(key, "").partition(" ")[0]
        if seconds.isdecimal() and 0 < int(seconds) < 2 * LEASE_OVERDUE_S:
            yield warning(
                f"{key} is {seconds} s, so Slurm may kill the epilog of a cancelled or preempted lease, and leave its "
                "node drained until you resume it",
                f"Set {key} to {2 * LEASE_OVERDUE_S} or more.",
            )

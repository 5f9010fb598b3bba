"""Uninstalls slurm-miso. It is safe to interrupt and repeat, and never deletes a hook that Slurm may still call."""

import os
import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import StrEnum
from functools import cache, partial
from pathlib import Path

from slurm_miso.config import load_config
from slurm_miso.errors import MisoError
from slurm_miso.install import first_release, plugin
from slurm_miso.install.changes import File, FileChange, apply_all, changes_to, read_file
from slurm_miso.install.files import UNIT_OF, WATCH_UNIT, unit_path
from slurm_miso.install.gpus import inventory
from slurm_miso.install.gres.layout import MigGres
from slurm_miso.install.gres.live_nodes import LiveNodes, slurm_for
from slurm_miso.install.gres.plan import GresPlan, GresPlanner
from slurm_miso.install.manifest import hooks_dir, manifest_path, read_manifest, uninstall_marker
from slurm_miso.install.removal import lease_ending
from slurm_miso.install.removal.daemon_process import stop_daemon
from slurm_miso.install.slurm_files import fragments
from slurm_miso.install.slurm_files.edits import reverts_for
from slurm_miso.install.slurm_files.shared import SharedFile, shared_files
from slurm_miso.model.cluster import SlurmJob, State
from slurm_miso.model.messages import Phase
from slurm_miso.model.words import counted
from slurm_miso.slurm.conf_files import is_fetched
from slurm_miso.slurm.gres_syntax import counts_of
from slurm_miso.spool.layout import Spool

_POLL_S = 1.0


class Awaited(StrEnum):
    """What must happen before `uninstall` is run again."""

    NOTHING = "nothing"  # it has finished
    JOBS = "jobs"
    RESTART = "restart_slurm"
    ADMINISTRATOR = "administrator"


def _stays_pending(job: SlurmJob) -> bool:
    """Once Slurm has read a slurm.conf without the gate, only its hold shows that a job will not start."""
    return job.waiting or (job.state is State.PENDING and job.reason.startswith("JobHeld"))


def describe_outcome(job: SlurmJob) -> str:
    if job.state is not State.PENDING:
        size = f" on its {job.place.profile} slice" if job.place else ""
        return f"job {job.id} keeps running{size}, and will not be resized again."
    if not _stays_pending(job):
        return f"job {job.id} has already been admitted. It will start, but will not be resized."
    if not job.batch:
        return f"job {job.id} is a pending srun or salloc, and is put on hold. Its owner should interrupt it."
    return (
        f"job {job.id} is pending, and is put on hold{' with its checkpoint intact' if job.run else ''}. "
        f"It cannot run without slurm-miso: resubmit it without mig, or reinstall and run `scontrol release {job.id}`."
    )


class Removal:
    def __init__(self, config_path: Path, say: Callable[[str], None], *, node: str = "", offline: bool = False) -> None:
        """With `offline`, Slurm is never contacted. That is for when the controller will not start."""
        manifest = read_manifest(config_path)
        if not manifest:
            raise MisoError(f"nothing is installed: there is no {manifest_path(config_path)}. See --prefix, --config.")
        self._manifest, self._config_path, self._say = manifest, config_path, say
        self._config, self._hooks = load_config(config_path), hooks_dir(config_path)
        slurm_conf = self._slurm_conf = Path(manifest.slurm_conf)
        self._slurm, self._node, self._offline = slurm_for(slurm_conf), node, offline
        planner = self._planner()
        gres = planner.plan({}, None, unchecked=offline)  # the GRES stay for now: see `_plan_return`
        edits = reverts_for(slurm_conf, gres.texts)
        reverted, self._manual_steps = edits.files, edits.manual_steps
        named = any(self._refers_to_hooks(read_file(path)) for path in reverted)
        # If our hooks are not named and no uninstall has begun, any markers are another installation's.
        may_edit = (named or uninstall_marker(config_path).exists()) and not is_fetched(slurm_conf)
        self._has_fragments = fragments.are_used(slurm_conf)  # then the site takes everything out, in one step
        self._reverts = changes_to(reverted) if may_edit and not self._has_fragments else []
        self._returns_gpus = may_edit and (offline or "controller" in manifest.roles)
        self._unmarked_files = [path for path, file in reverted.items() if self._refers_to_hooks(file)]
        self._in_use = named
        self._asks_slurm = named and not offline
        self._handles_jobs = self._asks_slurm and "controller" in manifest.roles  # only the controller holds jobs
        if self._asks_slurm and not self._handles_jobs and self._has_gate():
            raise MisoError("the cluster still uses slurm-miso. Run `slurm-miso uninstall` on the controller first.")
        self._slurm_names_hooks = bool(first_release.keys_that_name_hooks(planner.present.conf, self._hooks))

    def shared_files(self) -> list[SharedFile]:
        return shared_files(self._slurm_conf, self._hooks) if "controller" in self._manifest.roles else []

    def _planner(self) -> GresPlanner:
        return GresPlanner(self._slurm_conf, self._hooks, cache(partial(inventory.read_inventory, self._config)))

    def _plan_return(self) -> tuple[GresPlan, list[FileChange]]:
        """Give each GPU that is out of MIG mode back to Gres=gpu, on the nodes where that kills no job."""
        planner, wanted, advice = self._planner(), {}, []
        for node in {*planner.layouts, *self._config.managed.nodes}:
            wanted[node], steps = (MigGres(), []) if self._offline else planner.still_in_mig_mode(node)
            advice += steps
        gres = planner.plan(wanted, None if self._offline else LiveNodes(self._slurm), unchecked=self._offline)
        gres.left[:0] = sorted(advice)
        texts = gres.texts
        if self._has_fragments and not gres.left:
            texts = fragments.without_fragments(self._slurm_conf, texts)
        return gres, changes_to(reverts_for(self._slurm_conf, texts).files)

    def _return_gpus(self) -> Awaited:
        gres, changes = self._plan_return()
        if self._has_fragments:
            changes, site_edits = fragments.split(self._slurm_conf, changes)
            if site_edits or gres.left:
                return self._ask_for(site_edits, gres)
            if gres.unloaded:  # some machine may still read the fragments
                changes = []
        gres.apply(changes)
        self._report(changes)
        if gres.loaded:
            self._say(f"Resumed {','.join(gres.loaded)}.")
        if self._offline and gres.changing:
            self._say(
                f"Before Slurm starts, turn MIG mode off on {','.join(gres.changing)}. GPU jobs there will be killed."
            )
            return Awaited.NOTHING
        steps = [*gres.dangers, *gres.left]
        awaited = Awaited.ADMINISTRATOR if steps else Awaited.NOTHING
        drained = [*gres.changing, *gres.unloaded]
        if drained and not gres.dangers:
            awaited = Awaited.RESTART
            steps.append(
                f"Slurm must be restarted before {','.join(drained)} can leave the drain. Copy Slurm's files to every "
                "machine, stop slurmctld, restart each slurmd, and start slurmctld."
            )
        elif gres.live and gres.live.error and self._config.managed:
            awaited = Awaited.RESTART
            steps.append(f"A node may still be drained. That cannot be checked, since {gres.live.error}.")
        for step in steps:
            self._say(step)
        if steps:
            self._say("Then run this again.")
        return awaited

    def _ask_for(self, site_edits: list[FileChange], gres: GresPlan) -> Awaited:
        if gres.left:
            for step in gres.left:
                self._say(step)
        else:
            gres.apply([])
            self._say("Make these edits to your own files, and restart Slurm.")
            for change in site_edits:
                self._say(change.diff().rstrip())
        self._say("Then run this again.")
        return Awaited.ADMINISTRATOR

    def _require_tokens_unused(self) -> None:
        """slurmd does not start if gres.conf names a file that is missing."""
        if not inventory.tokens_dir(self._config_path).exists():
            return
        running = None if self._offline else LiveNodes(self._slurm).nodes.get(self._node)
        if self._planner().present.layout(self._node) or (running and any(counts_of(running.gres, "mig"))):
            raise MisoError(
                f"Slurm still has GPUs of {self._node} under `mig`. Run `slurm-miso node disable-mig` here, finish "
                "`slurm-miso uninstall` on the controller, and copy Slurm's files from there."
            )

    def _report(self, changes: list[FileChange]) -> None:
        for change in changes:
            self._say(f"{'Restored' if change.after else 'Removed'} {change.path}")

    def _refers_to_hooks(self, file: File | None) -> bool:
        lines = file.text.splitlines() if file else []
        return any(f"{self._hooks}/" in line and not line.lstrip().startswith(("#", "--")) for line in lines)

    def _may_call_hooks(self) -> bool:
        """The first release named the hooks in slurm.conf, and Slurm drains a node on which such a hook is missing."""
        if self._slurm_names_hooks:
            return True
        with suppress(MisoError):
            if not self._offline and self._slurm_conf.exists():
                return any(value.startswith(f"{self._hooks}/") for value in self._slurm.settings().values())
        return False

    def _has_gate(self) -> bool:
        """Uninstalling on the controller removes the gate, once no job has a slice."""
        with suppress(MisoError):
            return self._slurm.gate_until_s() is not None
        return False

    def dry_run(self) -> None:
        if self._handles_jobs:
            for job in self._slurm.jobs(self._with_tickets):
                self._say(describe_outcome(job))
            for lease in lease_ending.list_leases(self._config, self._slurm.shell):
                self._say(f"Would end lease {lease} once its GPU has no slice, and restore that GPU's MIG mode.")
        gres, changes = self._plan_return() if self._returns_gpus else (GresPlan(), self._reverts)
        for text in [*(change.diff().rstrip() for change in changes), *gres.dangers, *gres.left]:
            self._say(text)
        for path in self._unmarked_files:
            self._say(f"Would leave {path}: its slurm-miso lines have no marker comment.")
        for change in self._own_changes():
            self._say(f"Would remove {change.path}")

    def run(self, *, wait: bool) -> Awaited:
        if not os.access(self._config_path.parent, os.W_OK):
            raise MisoError("this command is for an operator. Run it as root.")
        if self._asks_slurm:
            self._require_controller()
        if not self._returns_gpus:
            self._require_tokens_unused()
        if self._handles_jobs:
            self._require_no_routed_job_waits()
            apply_all(changes_to({uninstall_marker(self._config_path): File("")}))
        self._stop_services()
        if self._handles_jobs and not self._drain_jobs(wait):
            return Awaited.JOBS
        if self._in_use and not self._restore_slurm():
            return Awaited.ADMINISTRATOR
        if self._returns_gpus and (awaited := self._return_gpus()) is not Awaited.NOTHING:
            return awaited
        if self._may_call_hooks():
            self._say("Slurm may still call the hooks. Restart it with the new slurm.conf, and run this again.")
            return Awaited.RESTART
        if "node" in self._manifest.roles:
            lease_ending.restore_borrowed_gpus(self._config, self._node)
        self._remove_own_files()
        kept = ", ".join(map(str, (self._config_path, self._config.state_dir, self._config.spool)))
        self._say(f"slurm-miso is uninstalled. Kept: {kept}.")
        return Awaited.NOTHING

    def _require_controller(self) -> None:
        try:
            self._slurm.jobs()
        except MisoError as error:
            raise MisoError(f"nothing was changed, since {error}. If Slurm will not start, add --offline.") from error

    def _require_no_routed_job_waits(self) -> None:
        """Their owners asked for `gpu`, so these jobs must not be held as MIG jobs are."""
        waiting = [job.id for job in self._slurm.jobs(self._with_tickets) if job.waiting and job.ticket.routed]
        if waiting and not uninstall_marker(self._config_path).exists():
            raise MisoError(
                f"nothing was changed, since {counted(len(waiting), 'routed job')}, such as {waiting[0]}, cannot start "
                f"without the daemon. Remove the route_ keys from {self._config_path}, run `slurm-miso reload`, and "
                "run this again when no routed job is pending."
            )

    def _stop_services(self) -> None:
        services = *UNIT_OF.values(), WATCH_UNIT, plugin.SYNC_TIMER
        units = [name for name in services if unit_path(self._manifest, name).exists()]
        if (
            units
            and self._manifest.prefix == "/"
            and Path("/run/systemd/system").is_dir()
            and shutil.which("systemctl")
        ):
            done = subprocess.run(["systemctl", "disable", "--now", *units], capture_output=True, text=True)
            if done.returncode:
                raise MisoError(f"systemctl cannot stop {' '.join(units)}: {done.stderr.strip()}")
        if stop_daemon(Path(self._config.state_dir)):
            self._say("Stopped the daemon.")

    def _drain_jobs(self, wait: bool) -> bool:
        """Hold pending jobs, and return whether all slices and leases are gone. Until then, the hooks must stay."""
        told: set[str] = set()
        lease_ending.withdraw_waiting_leases(self._config, self._slurm.shell)
        while True:
            jobs = self._without_those_given_back(self._slurm.jobs(self._with_tickets))
            self._slurm.hold(job.id for job in jobs if _stays_pending(job) and job.reason != "JobHeldAdmin")
            for job in filter(self._has_parked, jobs):
                self._slurm.requeue(job)  # otherwise it would wait for the daemon, which has been stopped
            for outcome in (outcome for outcome in map(describe_outcome, jobs) if outcome not in told):
                self._say(outcome)
                told.add(outcome)
            if all(map(_stays_pending, jobs)):
                return lease_ending.end_leases(self._config, self._slurm.shell, self._say, wait=wait)
            if not wait:
                self._say("New MIG jobs are rejected. Run this again when the running ones have ended, or add --wait.")
                return False
            time.sleep(_POLL_S)

    def _without_those_given_back(self, jobs: Sequence[SlurmJob]) -> list[SlurmJob]:
        """A job that waits with a slice in place of its `gpu:1` becomes Slurm's again."""
        routed = [job for job in jobs if job.ticket.own and job.state is State.PENDING]
        for job in routed:
            self._slurm.give_back(job)
        return [job for job in jobs if job not in routed]

    def _with_tickets(self, jobs: Sequence[SlurmJob]) -> Sequence[SlurmJob]:
        with suppress(MisoError):  # an unreadable spool must not prevent an uninstall
            return Spool(Path(self._config.spool)).restore_tickets(jobs)
        return jobs

    def _has_parked(self, job: SlurmJob) -> bool:
        with suppress(MisoError):
            report = job.state is State.RUNNING and Spool(Path(self._config.spool)).read_report(job.uid, job.id)
            return bool(report and (report.run, report.phase) == (job.run, Phase.PARKED) and job.batch and job.requeue)
        return False

    def _restore_slurm(self) -> bool:
        if self._unmarked_files:
            self._say(
                f"The lines for slurm-miso in {', '.join(map(str, self._unmarked_files))} have no "
                "marker comment, so they cannot be removed automatically. Remove them by hand, and run this again."
            )
            return False
        if self._handles_jobs:
            self._slurm.remove_gate()
        apply_all(self._reverts)
        self._report(self._reverts)
        for step in self._manual_steps:
            self._say(step)
        if self._has_fragments:
            return True
        if self._asks_slurm and not self._planner().plan({}, LiveNodes(self._slurm)).dangers:
            self._slurm.reconfigure()
        elif not self._asks_slurm:
            self._say(
                "Jobs were not checked. When Slurm is back, cancel MIG jobs and delete the reservation slurm-miso."
            )
        return True

    def _own_changes(self) -> list[FileChange]:
        wanted: dict[Path, File | None] = {}
        for path in map(Path, self._manifest.files):
            present = read_file(path)
            if present and not self._manifest.is_ours(path, present):
                self._say(f"Leaving {path}, which has been edited.")
            else:
                wanted[path] = None
        return changes_to(wanted)

    def _remove_own_files(self) -> None:
        apply_all(self._own_changes())
        apply_all(changes_to({uninstall_marker(self._config_path): None, manifest_path(self._config_path): None}))
        plugin.remove(self._hooks)
        inventory.remove_tokens(self._config_path)
        if "node" in self._manifest.roles:
            inventory.withdraw(self._config, self._node)
        with suppress(OSError):
            self._hooks.rmdir()

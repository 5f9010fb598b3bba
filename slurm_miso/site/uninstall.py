"""Takes slurm-miso out, in an order that is safe to interrupt and to repeat. Slurm never calls a hook that has gone."""

import os
import shutil
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
from msgspec.structs import replace

from slurm_miso.config import load_config
from slurm_miso.errors import MisoError
from slurm_miso.model.cluster import SlurmJob, State
from slurm_miso.model.messages import Phase
from slurm_miso.site.changes import Change, File, changes_to, make_all, read_file
from slurm_miso.site.files import HOOK_OF, JOINED, UNIT_OF, command_path, unit_path
from slurm_miso.site.manifest import closed_mark, digest, hooks_dir, manifest_path, read_manifest
from slurm_miso.site.slurm_edits import without_our_edits
from slurm_miso.slurm.commands import SlurmCommands
from slurm_miso.spool.layout import Spool

_LOOK_S = 1.0
_STOP_S = 60
_STUB = File("#!/bin/sh\n# slurm-miso is uninstalled. Slurm may call this until it has reread slurm.conf.\n", 0o755)


def fate_of(job: SlurmJob) -> str:
    if job.state is not State.PENDING:
        return f"job {job.id} runs on{f' with its {job.place.profile}' if job.place else ''}, and is resized no more."
    if not job.gated:
        return f"job {job.id} has been admitted: it starts, and is resized no more."
    if not job.batch:
        return f"job {job.id} is an srun or salloc that waits, and is held. Its owner should interrupt it."
    return (
        f"job {job.id} waits, and is held{', with its checkpoint in place' if job.run else ''}. It needs slurm-miso: "
        f"submit it anew without mig, or install again and run `scontrol release {job.id}`."
    )


class Removal:
    def __init__(self, config_path: Path, say: Callable[[str], None], *, offline: bool = False) -> None:
        """`offline` asks Slurm nothing, for when the controller will not start."""
        manifest = read_manifest(config_path)
        if not manifest:
            raise MisoError(f"nothing is installed: there is no {manifest_path(config_path)}. See --prefix, --config.")
        self._manifest, self._config_path, self._say = manifest, config_path, say
        self._config, self._hooks = load_config(config_path), hooks_dir(config_path)
        slurm_conf = Path(manifest.slurm_conf)
        self._slurm = SlurmCommands(os.environ | {"SLURM_CONF": str(slurm_conf)})
        reverted = without_our_edits(slurm_conf)
        named = any(self._names_us(read_file(path)) for path in reverted)
        self._reverts = changes_to(reverted) if named else []  # else any marks there are another installation's
        self._by_hand = [path for path, file in reverted.items() if self._names_us(file)]
        is_live = not offline and self._controller_names_us(slurm_conf)
        self._in_use = named or is_live
        self._asks_slurm = self._in_use and not offline
        self._decides = self._asks_slurm and "controller" in manifest.roles  # what becomes of the jobs
        if is_live and not self._decides:
            raise MisoError("the cluster still uses slurm-miso. Run `slurm-miso uninstall` on the controller first.")

    def _names_us(self, file: File | None) -> bool:
        lines = file.text.splitlines() if file else []
        return any(f"{self._hooks}/" in line and not line.lstrip().startswith(("#", "--")) for line in lines)

    def _controller_names_us(self, slurm_conf: Path) -> bool:
        """It may still run with lines that have been taken out of the file."""
        with suppress(MisoError):
            return slurm_conf.exists() and any(f"{self._hooks}/" in it for it in self._slurm.settings().values())
        return False

    def rehearse(self) -> None:
        for job in self._slurm.jobs() if self._decides else ():
            self._say(fate_of(job))
        for change in self._reverts:
            self._say(change.diff().rstrip())
        for path in self._by_hand:
            self._say(f"Would leave {path}, whose lines for slurm-miso have no mark.")
        for change in self._own_changes():
            self._say(f"Would {'disarm' if change.after else 'remove'} {change.path}")

    def run(self, *, wait: bool) -> None:
        if not os.access(self._config_path.parent, os.W_OK):
            raise MisoError("that is for an operator. Run it as root.")
        if self._asks_slurm:
            self._require_controller()
        if self._decides:
            make_all(changes_to({closed_mark(self._config_path): File("")}))
        self._stop_services()
        if (self._decides and not self._clear_jobs(wait)) or (self._in_use and not self._leave_slurm()):
            return
        self._remove_own_files()
        kept = ", ".join(map(str, (self._config_path, self._config.state_dir, self._config.spool)))
        self._say(f"slurm-miso is uninstalled. Kept: {kept}. MIG mode stays on: `nvidia-smi -i N -mig 0` turns it off.")
        if self._in_use:
            self._say(
                f"The hooks in {self._hooks} now do nothing of ours. Once every machine has the new slurm.conf, "
                "restart slurmctld and each slurmd, and run this again to delete them."
            )

    def _require_controller(self) -> None:
        try:
            self._slurm.jobs()
        except MisoError as error:
            raise MisoError(f"nothing was changed, since {error}. If Slurm will not start, add --offline.") from error

    def _stop_services(self) -> None:
        units = [name for name in UNIT_OF.values() if unit_path(self._manifest, name).exists()]
        if (
            units
            and self._manifest.prefix == "/"
            and Path("/run/systemd/system").is_dir()
            and shutil.which("systemctl")
        ):
            done = subprocess.run(["systemctl", "disable", "--now", *units], capture_output=True, text=True)
            if done.returncode:
                raise MisoError(f"systemctl cannot stop {' '.join(units)}: {done.stderr.strip()}")
        for daemon in _holders(Path(self._config.state_dir, "daemon.lock")):
            with suppress(psutil.NoSuchProcess):
                daemon.terminate()
            deadline = time.monotonic() + _STOP_S
            while _holds(daemon, Path(self._config.state_dir, "daemon.lock")):
                if time.monotonic() > deadline:
                    raise MisoError(f"the daemon, process {daemon.pid}, has not stopped. End it, and run this again.")
                time.sleep(0.05)
            self._say("Stopped the daemon.")

    def _clear_jobs(self, wait: bool) -> bool:
        """Whether no job has a slice any more. Until then the epilog must stay, to remove the slices."""
        told: set[str] = set()
        while True:
            jobs = self._slurm.jobs()
            self._slurm.hold(job.id for job in jobs if job.waiting and job.reason != "JobHeldAdmin")
            for job in filter(self._has_parked, jobs):
                self._slurm.requeue(job)  # it would wait for the daemon for ever
            for fate in (fate for fate in map(fate_of, jobs) if fate not in told):
                self._say(fate)
                told.add(fate)
            if all(job.waiting for job in jobs):
                return True
            if not wait:
                self._say("New MIG jobs are refused. Run this again when those that run have ended, or add --wait.")
                return False
            time.sleep(_LOOK_S)

    def _has_parked(self, job: SlurmJob) -> bool:
        with suppress(MisoError):
            report = job.state is State.RUNNING and Spool(Path(self._config.spool)).read_report(job.uid, job.id)
            return bool(report and (report.run, report.phase) == (job.run, Phase.PARKED) and job.batch and job.requeue)
        return False

    def _leave_slurm(self) -> bool:
        if self._by_hand:
            self._say(
                f"The lines for slurm-miso in {', '.join(map(str, self._by_hand))} have no "
                "mark, so they are yours to take out. Do that, and run this again."
            )
            return False
        if self._decides:
            self._slurm.remove_gate()
        make_all(self._reverts)
        for change in self._reverts:
            self._say(f"{'Restored' if change.after else 'Removed'} {change.path}")
        if self._asks_slurm:
            self._slurm.reconfigure()
        else:
            self._say("No job was looked at. When Slurm is back, cancel its MIG jobs, and the reservation slurm-miso.")
        return True

    def _own_changes(self) -> list[Change]:
        """While Slurm may call them, the hooks become stubs, and the joined ones go on running the site's."""
        wanted: dict[Path, File | None] = {}
        for path in map(Path, self._manifest.files):
            present = read_file(path)
            if present and not self._manifest.is_ours(path, present):
                self._say(f"Leaving {path}, which has been edited.")
            elif self._in_use and path.name in HOOK_OF.values():
                wanted[path] = _STUB
            elif not (self._in_use and (path.name.startswith(JOINED) or path == command_path(self._manifest))):
                wanted[path] = None
        return changes_to(wanted)

    def _remove_own_files(self) -> None:
        changes = self._own_changes()
        stubs = {str(change.path): digest(_STUB) for change in changes if change.after}
        left = replace(self._manifest, files=self._manifest.files | stubs).as_file() if self._in_use else None
        make_all(
            [*changes, *changes_to({closed_mark(self._config_path): None, manifest_path(self._config_path): left})]
        )
        with suppress(OSError):
            self._hooks.rmdir()


def _holders(lock: Path) -> list[psutil.Process]:
    """The daemon keeps its lock open. It writes no pid file, which could outlive it."""
    return [process for process in psutil.process_iter(["cmdline"]) if _is_daemon(process) and _holds(process, lock)]


def _is_daemon(process: psutil.Process) -> bool:
    return "daemon" in (process.info["cmdline"] or ())


def _holds(process: psutil.Process, lock: Path) -> bool:
    with suppress(psutil.Error):
        return any(file.path == str(lock.resolve()) for file in process.open_files())
    return False

"""Checks of the installed files, the spool, the GPUs and the daemon."""

import os
import shutil
import stat
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import psutil

from slurm_miso.errors import LockBusy, MisoError
from slurm_miso.install.changes import read_file
from slurm_miso.install.doctor.context import CheckContext
from slurm_miso.install.doctor.findings import Findings, failed, skipped, warning
from slurm_miso.install.manifest import read_manifest
from slurm_miso.model.daemon_status import DaemonStatus
from slurm_miso.model.messages import SliceState
from slurm_miso.nvidia import driver
from slurm_miso.policies.config_checks import config_problems
from slurm_miso.slurm.accounting import bills_slices
from slurm_miso.slurm.backend import connect, release_of
from slurm_miso.slurm.listings import forbids_shrinking
from slurm_miso.spool.layout import FOLDER_MODES
from slurm_miso.spool.lock import locked

_OLDEST_SLURM, _TESTED_SLURM = (22, 5), ((22, 5), (24, 11), (26, 5))
_MAX_HEARTBEAT_AGE_S, _NEXT_HEARTBEAT_S = 30, 8
_INSTALL = "Run `slurm-miso install`."
_DIRECTORY_DELEGATIONS = Path("/sys/module/nfsv4/parameters/directory_delegations")


def configuration(context: CheckContext) -> Findings:
    """the configuration lists GPUs, is valid for them, and matches the installed hooks"""
    if not context.nodes:
        yield warning("no GPU is listed, so no MIG job can run", f"List one under [pool] in {context.config_path}.")
    yield from configuration_file(context)


def configuration_file(context: CheckContext) -> Findings:
    """the configuration is valid, and matches the installed files"""
    if context.config_path.stat().st_mode & stat.S_IWOTH:
        yield failed(
            "any user can edit the configuration, which the hooks read as root", f"chmod o-w {context.config_path}"
        )
    models, board = context.spool.read_models(context.config.managed), context.spool.read_daemon_status()
    for problem in config_problems(context.config, models, board.policy if board else ""):
        yield failed(problem, f"Correct {context.config_path}, and run `slurm-miso reload`.")
    if context.local_gpus:
        for key in ("before_destroy", "after_create"):
            if (command := getattr(context.config, key)) and not shutil.which(command[0]):
                yield warning(f"{key} names {command[0]}, which cannot be run here", "Install it, or correct the key.")
    lua, shell = (read_file(context.hooks / name) for name in ("settings.lua", "settings.sh"))
    node_dir = context.config.node_dir.split("%n")[0]
    if lua and shell and not (str(context.config.sizes_path) in lua.text and node_dir in shell.text):
        yield failed("state_dir or node_dir has changed since the hooks were written", _INSTALL)


def spool(context: CheckContext) -> Findings:
    """the spool has the right permissions and supports file locks"""
    root = context.spool.root
    if not root.is_dir():
        yield failed(f"there is no directory {root}", "Mount it, or run `slurm-miso install` on the controller.")
        return
    owner = root.stat()
    if owner.st_mode & 0o022 or not owner.st_mode & stat.S_IXOTH:
        yield failed(f"{root} has mode {stat.S_IMODE(owner.st_mode):o}", f"chmod 755 {root}")
    for path, mode in ((root / name, mode) for name, mode in FOLDER_MODES.items()):
        # As the owner: NFSv4 on Linux 7.2 can deny a squashed root the status of a folder that it cannot list.
        with context.spool.as_service():
            status = path.stat() if path.is_dir() else None
        if not status:
            yield failed(f"{path} is missing", _INSTALL)
        elif (found := stat.S_IMODE(status.st_mode)) != mode:
            yield failed(f"{path} has mode {found:o}", f"chmod {mode:05o} {path}")
        elif (status.st_uid, status.st_gid) != (owner.st_uid, owner.st_gid):
            yield failed(f"{path} and the spool have different owners", f"chown {owner.st_uid}:{owner.st_gid} {path}")
    if os.geteuid() in (0, owner.st_uid):
        yield from _try_locks(context)
    else:
        yield skipped("only root or the spool's owner can test file locking in the spool")
    if _has_directory_delegations(root):
        yield warning(
            "this machine's NFS client uses directory delegations, which can hide a new file in the spool from it",
            "On the controller and the GPU nodes, put `options nfsv4 directory_delegations=N` in /etc/modprobe.d, "
            "and reboot when you can.",
        )


def _has_directory_delegations(path: Path) -> bool:
    mounts = [it for it in psutil.disk_partitions(all=True) if path.resolve().is_relative_to(it.mountpoint)]
    is_on_nfs = max(reversed(mounts), key=lambda it: len(it.mountpoint)).fstype == "nfs4" if mounts else False
    return is_on_nfs and _DIRECTORY_DELEGATIONS.exists() and _DIRECTORY_DELEGATIONS.read_text().strip() == "Y"


def _try_locks(context: CheckContext) -> Findings:
    try:
        with (
            context.spool.as_service(),
            tempfile.NamedTemporaryFile(dir=context.spool.root, prefix=".doctor") as probe,
            locked(Path(probe.name), wait_s=0),
            locked(Path(probe.name), wait_s=0),
        ):
            pass
    except LockBusy:
        return  # the second lock was refused, as it should be
    except OSError as error:
        fix = "Mount the spool read-write. If root is squashed, make a service account the spool's owner."
        yield failed(f"the spool's owner cannot write to {context.spool.root}: {error.strerror}", fix)
    except MisoError as error:
        yield failed(str(error), "On Lustre, use the mount option flock.")
    else:
        yield failed(
            "file locks in the spool do not work: two holders got the same lock", "Mount the spool with flock support."
        )


def node_reports(context: CheckContext) -> Findings:
    """each managed GPU has been reported, and no slice is stuck"""
    for node, index in context.config.managed:
        gpu = context.reported.get((node, index))
        if not gpu:
            yield failed(f"{node} has not reported GPU {index}", "Run `slurm-miso node sync` on that node.")
            continue
        if gpu.is_refused and (node, index) in context.config.dedicated:  # the check `pool` reports the others
            yield failed(f"{node}: {gpu.problem}", f"Then, on {node}: slurm-miso node sync")
        for found in gpu.slices:
            where = f"the {found.profile} at slot {found.start} of {node} GPU {index}"
            if found.state is SliceState.STUCK:
                yield warning(
                    f"{where} is stuck: {found.note}",
                    "Restart the program that holds the slice, then run `slurm-miso node sync`.",
                )
            elif found.state is SliceState.FOREIGN:
                yield warning(
                    f"{where} was not created by slurm-miso, so its space cannot be used",
                    "Remove it with `nvidia-smi mig`.",
                )


def mig_mode(context: CheckContext) -> Findings:
    """MIG is on for each dedicated GPU"""
    dedicated = context.config.dedicated
    reported = {gpu_id: gpu for gpu_id, gpu in context.reported.items() if gpu_id in dedicated}
    problems = {gpu_id: "" if gpu.is_refused and gpu.model else gpu.problem for gpu_id, gpu in reported.items()}
    if os.geteuid() == 0:
        for index in dedicated.indexes_on(context.node):  # the last report may be out of date
            try:
                with driver.session():
                    driver.MigGpu(index)
            except driver.DriverError as error:
                problems[context.node, index] = str(error)
    for (node, _), problem in sorted(problems.items()):
        if problem:
            yield failed(f"{node}: {problem}", f"On {node}: slurm-miso node enable-mig")
    if not problems:
        yield skipped("no dedicated GPU has been reported")


def persistence(context: CheckContext) -> Findings:
    """persistence mode is on for each managed GPU"""
    if not context.local_gpus:
        yield skipped("this machine has no managed GPU: run `slurm-miso doctor` on a node too")
        return
    with driver.session():
        off = [index for index in context.local_gpus if not driver.is_persistent(index)]
    for index in off:
        problem = f"GPU {index} has persistence mode off, so each hook may wait seconds for the driver to initialize it"
        yield warning(problem, "systemctl enable --now nvidia-persistenced")


def fencing(context: CheckContext) -> Findings:
    """the driver provides the capability devices that restrict a slice to its user"""
    table = context.config.driver_root_of(context.node) / "proc/driver/nvidia-caps/mig-minors"
    if not context.config.fence:
        yield warning("fence is off, so any user of a node can open any slice", "Set fence = true.")
    elif not context.local_gpus:
        yield skipped("this machine has no managed GPU: run `slurm-miso doctor` on a node too")
    elif not table.exists():
        yield failed(
            f"there is no {table}, so slices cannot be restricted to their users",
            "Load the driver, or correct driver_root.",
        )


def versions(context: CheckContext) -> Findings:
    """the hooks match this release of slurm-miso, and this release of Slurm has been tested"""
    manifest, ours = read_manifest(context.config_path), version("slurm-miso")
    if not manifest:
        yield failed("slurm-miso is not installed for this configuration file", _INSTALL)
    elif manifest.version != ours:
        yield failed(f"the hooks are from release {manifest.version}, but the package is {ours}", _INSTALL)
    if manifest:
        for path in map(Path, manifest.files):
            file = read_file(path)
            if not (file and manifest.is_ours(path, file)):
                yield warning(f"{path} has been edited or removed", f"If the file exists, move it aside. {_INSTALL}")
    if context.config.slurm_backend == "pyslurm":
        try:
            connect(context.config)
        except MisoError as error:
            yield failed(str(error), "Install the pyslurm release that matches your Slurm release.")
    yield from slurm_release(context.settings["SLURM_VERSION"])


def slurm_release(number: str) -> Findings:
    if release_of(number) < _OLDEST_SLURM:
        yield failed(f"Slurm {number} is older than 22.05", "Upgrade Slurm.")
    elif release_of(number) not in _TESTED_SLURM:
        yield warning(f"Slurm {number} is untested; 22.05, 24.11 and 26.05 are", "Run `make test` on that release.")


def daemon(context: CheckContext) -> Findings:
    """the daemon has completed a scheduling pass recently, and reports no problem"""
    board, fix = (
        context.spool.read_daemon_status(),
        "On the controller: systemctl restart slurm-miso; journalctl -u slurm-miso",
    )
    if not board:
        yield failed("the daemon has never completed a scheduling pass", fix)
    elif not _is_alive(context, board):
        yield failed(f"the daemon last completed a scheduling pass {time.time() - board.written_s:,.0f} s ago", fix)
    if not board:
        return
    problems = {problem.text: problem for problem in board.problems}
    for notice in board.notices:
        if problem := problems.get(notice):
            yield (failed if problem.is_fatal else warning)(problem.text, problem.fix)
        else:
            yield warning(notice, f"Correct {context.config_path}, and reload or restart the daemon.")


def _is_alive(context: CheckContext, board: DaemonStatus) -> bool:
    """This machine's clock may be ahead of the controller's, so a heartbeat that looks old is watched for the next."""
    if time.time() - board.written_s <= _MAX_HEARTBEAT_AGE_S + 2 * context.config.tick_s:
        return True
    deadline = time.monotonic() + _NEXT_HEARTBEAT_S + context.config.tick_s
    while context.spool.read_daemon_status() == board:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.5)
    return True


def billing(context: CheckContext) -> Findings:
    """the bill of a resized job can be corrected"""
    if forbids_shrinking(context.settings) and bills_slices(context.show("partition")):
        yield warning(
            "disable_job_shrink forbids the edit that corrects a bill, so a resized job is billed at its first size",
            "Remove it from SchedulerParameters, or bill from `slurm-miso usage`, which counts each run's own size.",
        )

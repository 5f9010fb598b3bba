"""Checks of our own files, the spool, the GPUs and the daemon."""

import os
import shutil
import stat
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

from slurm_miso.errors import MisoError
from slurm_miso.model.messages import SliceState
from slurm_miso.nvidia import driver
from slurm_miso.policies.config_checks import config_problems
from slurm_miso.site.changes import read_file
from slurm_miso.site.doctor.findings import Findings, failed, skipped, warning
from slurm_miso.site.doctor.patient import Patient
from slurm_miso.site.manifest import read_manifest
from slurm_miso.slurm.backend import connect, release_of
from slurm_miso.spool.layout import FOLDER_MODES
from slurm_miso.spool.lock import LockBusy, locked

_OLDEST_SLURM, _TESTED_SLURM = (22, 5), ((22, 5), (24, 11))
_SILENT_S = 30
_INSTALL = "Run `slurm-miso install`."


def configuration(patient: Patient) -> Findings:
    """it lists GPUs, suits them, and the hooks have been written from it"""
    if not patient.nodes:
        yield warning("no GPU is listed, so no MIG job can run", f"List one under [gpus] in {patient.config_path}.")
    if patient.config_path.stat().st_mode & stat.S_IWOTH:
        yield failed("any user can edit it, and root's hooks obey it", f"chmod o-w {patient.config_path}")
    models, board = patient.spool.read_models(patient.config.managed_gpus()), patient.spool.read_daemon_status()
    for problem in config_problems(patient.config, models, board.policy if board else ""):
        yield failed(problem, f"Mend {patient.config_path}, and run `slurm-miso reload`.")
    for key in ("before_destroy", "after_create") if patient.local_gpus else ():
        if (command := getattr(patient.config, key)) and not shutil.which(command[0]):
            yield warning(f"{key} names {command[0]}, which cannot be run here", "Install it, or mend the key.")
    lua, shell = (read_file(patient.hooks / name) for name in ("settings.lua", "settings.sh"))
    node_dir = patient.config.node_dir.split("%n")[0]
    if lua and shell and not (str(patient.config.sizes_path) in lua.text and node_dir in shell.text):
        yield failed("state_dir or node_dir has changed since the hooks were written", _INSTALL)


def spool(patient: Patient) -> Findings:
    """its permissions are right, and it gives locks"""
    root = patient.spool.root
    if not root.is_dir():
        yield failed(f"there is no directory {root}", "Mount it, or run `slurm-miso install` on the controller.")
        return
    owner = root.stat()
    if owner.st_mode & 0o022 or not owner.st_mode & stat.S_IXOTH:
        yield failed(f"{root} has mode {stat.S_IMODE(owner.st_mode):o}", f"chmod 755 {root}")
    for path, mode in ((root / name, mode) for name, mode in FOLDER_MODES.items()):
        if not path.is_dir():
            yield failed(f"{path} is missing", _INSTALL)
        elif (found := stat.S_IMODE(path.stat().st_mode)) != mode:
            yield failed(f"{path} has mode {found:o}", f"chmod {mode:05o} {path}")
        elif (path.stat().st_uid, path.stat().st_gid) != (owner.st_uid, owner.st_gid):
            yield failed(f"{path} has another owner than the spool", f"chown {owner.st_uid}:{owner.st_gid} {path}")
    if os.geteuid() in (0, owner.st_uid):
        yield from _try_locks(patient)
    else:
        yield skipped("only root or the spool's owner can try its locks")


def _try_locks(patient: Patient) -> Findings:
    try:
        with (
            patient.spool.as_service(),
            tempfile.NamedTemporaryFile(dir=patient.spool.root, prefix=".doctor") as probe,
            locked(Path(probe.name), wait_s=0),
            locked(Path(probe.name), wait_s=0),
        ):
            pass
    except LockBusy:
        return  # the second lock was refused, as it should be
    except OSError as error:
        fix = "Mount it for writing. Where root is squashed, give the spool to a service account."
        yield failed(f"its owner cannot write to {patient.spool.root}: {error.strerror}", fix)
    except MisoError as error:
        yield failed(str(error), "On Lustre, that is the mount option flock.")
    else:
        yield failed("two holders got the same lock", "Mount it with flock support.")


def node_reports(patient: Patient) -> Findings:
    """each listed GPU has been reported, and no slice is stuck"""
    for node, index in patient.config.managed_gpus():
        gpu = patient.reported.get((node, index))
        if not gpu:
            yield failed(f"{node} has not reported GPU {index}", "Run `slurm-miso node sync` there.")
        for found in gpu.slices if gpu else ():
            where = f"the {found.profile} at slot {found.start} of {node} GPU {index}"
            if found.state is SliceState.STUCK:
                yield warning(f"{where} is stuck: {found.note}", "Restart its holder. `node sync` then removes it.")
            elif found.state is SliceState.FOREIGN:
                yield warning(f"{where} is not ours, and counts as taken", "Remove it with `nvidia-smi mig`.")


def mig_mode(patient: Patient) -> Findings:
    """MIG is on for each listed GPU"""
    problems = {gpu_id: gpu.problem for gpu_id, gpu in patient.reported.items()}
    for index in patient.local_gpus if os.geteuid() == 0 else ():  # the driver knows better than the last report
        try:
            with driver.session():
                driver.Gpu(index)
        except driver.DriverError as error:
            problems[patient.node, index] = str(error)
    for (node, _), problem in sorted(problems.items()):
        if problem:
            yield failed(f"{node}: {problem}", f"On {node}: slurm-miso node enable-mig")
    if not problems:
        yield skipped("no GPU has been reported")


def persistence(patient: Patient) -> Findings:
    """persistence mode is on for each listed GPU"""
    if not patient.local_gpus:
        yield skipped("this machine has no listed GPU: run `slurm-miso doctor` on a node too")
        return
    with driver.session():
        off = [index for index in patient.local_gpus if not driver.is_persistent(index)]
    for index in off:
        problem = f"GPU {index} has persistence mode off, so each hook may wait seconds for the driver to initialize it"
        yield warning(problem, "systemctl enable --now nvidia-persistenced")


def fencing(patient: Patient) -> Findings:
    """the driver has the files by which a slice is kept to its user"""
    table = patient.config.driver_root_of(patient.node) / "proc/driver/nvidia-caps/mig-minors"
    if not patient.config.fence:
        yield warning("fence is off, so any user of a node can open any slice", "Set fence = true.")
    elif not patient.local_gpus:
        yield skipped("this machine has no listed GPU: run `slurm-miso doctor` on a node too")
    elif not table.exists():
        yield failed(f"there is no {table}, so no slice can be fenced", "Load the driver, or mend driver_root.")


def versions(patient: Patient) -> Findings:
    """the hooks are this release's, and Slurm's release is a tested one"""
    manifest, ours = read_manifest(patient.config_path), version("slurm-miso")
    if not manifest:
        yield failed("nothing is installed beside this configuration", _INSTALL)
    elif manifest.version != ours:
        yield failed(f"the hooks are from release {manifest.version}, and this is {ours}", _INSTALL)
    for path in map(Path, manifest.files) if manifest else ():
        if manifest and not ((file := read_file(path)) and manifest.is_ours(path, file)):
            yield warning(f"{path} has been edited or removed", f"Move it aside if it is there. {_INSTALL}")
    if patient.config.slurm_backend == "pyslurm":
        try:
            connect(patient.config)
        except MisoError as error:
            yield failed(str(error), "Install the pyslurm that has Slurm's release number.")
    yield from slurm_release(patient.settings["SLURM_VERSION"])


def slurm_release(number: str) -> Findings:
    if release_of(number) < _OLDEST_SLURM:
        yield failed(f"Slurm {number} is older than 22.05", "Upgrade Slurm.")
    elif release_of(number) not in _TESTED_SLURM:
        yield warning(f"Slurm {number} is untested; 22.05 and 24.11 are tested", "Run `make test` on that release.")


def daemon(patient: Patient) -> Findings:
    """its heartbeat is fresh"""
    board, fix = (
        patient.spool.read_daemon_status(),
        "On the controller: systemctl restart slurm-miso; journalctl -u slurm-miso",
    )
    if not board:
        yield failed("the daemon has never finished a tick", fix)
    elif (silent_s := time.time() - board.written_s) > _SILENT_S + 2 * patient.config.tick_s:
        yield failed(f"the daemon last finished a tick {silent_s:,.0f} s ago", fix)
    for notice in board.notices if board else ():
        yield warning(notice, f"Mend {patient.config_path}, and reload or restart the daemon.")

"""Keeps jobs off a GPU whose lease has ended but which is not yet restored, by draining its node until it is.

An epilog must not keep the GPU for long. If slurmd restarts meanwhile, Slurm hands the GPU on, and from `scontrol
reconfigure` until the epilog ends, a newer slurmd answers nothing.

PrologEpilogTimeout would kill a long epilog and drain the node, and under PrologFlags=Serial it would hold up the
epilogs of the jobs that it waits for.
"""

from collections.abc import Collection

from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.node.leases import borrowed_gpus
from slurm_miso.node.records import RecordFile, boot_id
from slurm_miso.slurm.shell import Shell

# It must not begin like the reason of the installer's own drains, which `install` resumes.
DRAIN_REASON = "a GPU that slurm-miso borrowed is still in MIG mode"


def restore_after_reboot(config: Config, node: str) -> list[str]:
    """Needs no controller, so it can run before slurmd starts. Returns what keeps each GPU that is not restored."""
    known = RecordFile(config.node_dir_of(node)).read().leases.values()
    return _give_back(config, node, [lease.job_id for lease in known if lease.boot_id != boot_id()])


def restore(config: Config, node: str, shell: Shell) -> None:
    """For `node sync`: restores the GPUs of the leases that Slurm no longer has, or else drains the node."""
    before = RecordFile(config.node_dir_of(node)).read()  # first, so that a lease that starts now is not taken for lost
    if not (before.leases or before.has_drained):
        return
    obstacles = restore_after_reboot(config, node)
    try:
        live = shell.run("squeue", "--noheader", "--all", f"--nodelist={node}", "--format=%A").split()
        lost = [it.job_id for it in before.leases.values() if it.job_id not in live and it.boot_id == boot_id()]
        obstacles += finish(config, node, lost, shell)
    except MisoError as error:
        obstacles.append(f"cannot check the leases with Slurm: {error}")
    for obstacle in obstacles:
        print(obstacle)


def finish(config: Config, node: str, job_ids: Collection[str], shell: Shell) -> list[str]:
    """Gives the leases' GPUs back, or else makes sure that the node is drained. Returns what keeps them."""
    obstacles = _give_back(config, node, job_ids)
    _update_drain(config, node, shell)
    return obstacles


def _give_back(config: Config, node: str, job_ids: Collection[str]) -> list[str]:
    """Tries once for each lease, and marks it as overdue if that fails."""
    obstacles = {job_id: obstacle for job_id in job_ids if (obstacle := borrowed_gpus.give_back(config, node, job_id))}
    if obstacles:
        with RecordFile(config.node_dir_of(node)).editing() as contents:
            for lease in contents.leases.values():
                lease.is_overdue |= lease.job_id in obstacles
    return [f"lease {job_id} has ended, but {obstacle}" for job_id, obstacle in obstacles.items()]


def _update_drain(config: Config, node: str, shell: Shell) -> None:
    """The node is drained while it has an overdue lease. A drain with another reason is the site's, and stays."""
    records = RecordFile(config.node_dir_of(node))
    known = records.read()
    is_needed = any(lease.is_overdue for lease in known.leases.values())
    if not (is_needed or known.has_drained):
        return
    listed = shell.run("sinfo", "--noheader", "--all", "--Node", f"--nodes={node}", "--format=%T|%E")
    state, _, reason = listed.partition("\n")[0].partition("|")
    if is_needed and not state.startswith(("drain", "down", "fail")):
        with records.editing() as contents:
            contents.has_drained = True
        shell.run("scontrol", "update", f"NodeName={node}", "State=DRAIN", f"Reason={DRAIN_REASON}")
    elif not is_needed:
        if reason.strip() == DRAIN_REASON:
            shell.run("scontrol", "update", f"NodeName={node}", "State=UNDRAIN")
        with records.editing() as contents:
            contents.has_drained = False

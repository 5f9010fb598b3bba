"""Restores a GPU whose lease has gone without its epilog finishing, after a reboot or a killed hook."""

from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.node import leases
from slurm_miso.node.records import RecordFile, boot_id
from slurm_miso.slurm.shell import Shell

# It must not begin like the reason of the installer's own drains, which `install` resumes.
DRAIN_REASON = "a GPU that slurm-miso borrowed is still in MIG mode"


def restore_after_reboot(config: Config, node: str) -> list[str]:
    """Needs no controller, so it can run before slurmd starts. Returns what keeps each GPU that is not restored."""
    known = RecordFile(config.node_dir_of(node)).read().leases.values()
    return _give_back(config, node, [lease.job_id for lease in known if lease.boot_id != boot_id()])


def restore(config: Config, node: str, shell: Shell) -> None:
    """Slurm may hand such a GPU to any job, so the node is drained for as long as it cannot be restored."""
    records = RecordFile(config.node_dir_of(node))
    before = records.read()  # before asking Slurm, so that a lease that starts in between is not taken for lost
    if not (before.leases or before.has_drained):
        return
    obstacles = restore_after_reboot(config, node)
    try:
        live = shell.run("squeue", "--noheader", "--all", f"--nodelist={node}", "--format=%A").split()
        lost = [it.job_id for it in before.leases.values() if it.job_id not in live and it.boot_id == boot_id()]
        obstacles += _give_back(config, node, lost)
        if obstacles or before.has_drained:
            _set_drain(records, node, shell, is_needed=bool(obstacles))
    except MisoError as error:
        obstacles.append(f"cannot check the leases with Slurm: {error}")
    for obstacle in obstacles:
        print(obstacle)


def _give_back(config: Config, node: str, job_ids: list[str]) -> list[str]:
    obstacles = {job_id: leases.give_back(config, node, job_id) for job_id in job_ids}
    return [f"lease {job_id} has ended, but {obstacle}" for job_id, obstacle in obstacles.items() if obstacle]


def _set_drain(records: RecordFile, node: str, shell: Shell, *, is_needed: bool) -> None:
    """A drain with any other reason is the site's, and is left alone."""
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

"""The hooks' entry point, which imports only what they need: `python -m slurm_miso.node HOOK`."""

import gc
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

gc.disable()  # the process is short-lived, so garbage collection would only slow its imports

from slurm_miso.config import Config, load_config
from slurm_miso.errors import MisoError
from slurm_miso.model.cluster import names_another_gpu
from slurm_miso.model.ticket import Ticket, read_ticket, without_ticket
from slurm_miso.node import hooks
from slurm_miso.node.config_fallback import load_config_or_cached
from slurm_miso.node.records import RecordFile
from slurm_miso.node.routed import notes
from slurm_miso.spool.layout import Spool

_EDIT_TIMEOUT_S = 5
_SLURMD_WAIT_S = 20  # a sync waits before and after its work, all within the hooks' timeout


def _prolog(config: Config, node: str, listing: str, refusal: str = "", gres: str = "") -> None:
    """`listing` is the job's line of squeue output, which the shell hook passes on so that squeue runs only once.

    `refusal` is the shell hook's reason, if the job must not start. `gres` is what Slurm has given the job.
    """
    slurm_id, job_id, restarts, comment = listing.split("|", 3)
    uid, in_comment = int(os.environ["SLURM_JOB_UID"]), read_ticket(comment)
    ticket = in_comment or _copied_ticket(config, job_id, uid)
    if not ticket:
        raise MisoError("neither the job's AdminComment nor the spool holds a ticket that this release can read")
    if ticket.own:
        notes.begin(config.node_dir_of(node), slurm_id, job_id, uid, ticket)
    run = hooks.JobRun(job_id, slurm_id, int(restarts), uid, ticket)
    # With the gate open, a job can start just before the edit that the copy of its ticket announces.
    if (place := ticket.place_in(run.number)) and names_another_gpu(gres, place.gpu):
        refusal = "Slurm started the job before the daemon had admitted it to this GPU"
    hooks.prolog(config, node, run, refusal)
    try:
        if in_comment and _copied_ticket(config, job_id, uid) == replace(in_comment, note=""):
            from slurm_miso.slurm.shell import Shell  # imported late, because most jobs do not need it

            edit = f"AdminComment={without_ticket(comment)}"
            Shell().run("scontrol", "update", f"JobId={job_id}", edit, timeout_s=_EDIT_TIMEOUT_S)
    except MisoError as error:
        print(f"the ticket stays in AdminComment: {error}")


def _copied_ticket(config: Config, job_id: str, uid: int) -> Ticket | None:
    copy = Spool(Path(config.spool)).read_ticket_copy(job_id)
    return copy.ticket_at_start(uid) if copy else None


def _sync(config: Config, config_path: Path, node: str) -> None:
    from slurm_miso.node.sync import sync_node

    sync_node(config, config_path, node, _SLURMD_WAIT_S)


def _borrow(config: Config, node: str) -> None:
    from slurm_miso.node.leases import borrowed_gpus, leased_gpu

    if gpus := leased_gpu.leased_gpus(config, node, os.environ):
        borrowed_gpus.borrow(config, node, os.environ["SLURM_JOB_ID"], gpus)


def _return(config: Config, node: str) -> None:
    from slurm_miso.node.leases import borrowed_gpus
    from slurm_miso.node.routed import giving_back

    lease_id, leases = os.environ["SLURM_JOB_ID"], RecordFile(config.node_dir_of(node)).read().leases
    print(borrowed_gpus.give_back(config, node, lease_id))
    if config.routes:
        giving_back.after_lease(node, [gpu for gpu, lease in leases.items() if lease.job_id == lease_id])


def _return_overdue(config: Config, node: str, *job_ids: str) -> None:
    from slurm_miso.node.leases import overdue_leases
    from slurm_miso.slurm.shell import Shell

    print(*overdue_leases.finish(config, node, job_ids, Shell()), sep="\n")


def _epilog(config: Config, node: str) -> None:
    node_dir, slurm_id = config.node_dir_of(node), os.environ["SLURM_JOB_ID"]
    try:
        hooks.epilog(config, node, slurm_id)
    finally:
        if notes.read(node_dir, slurm_id):
            from slurm_miso.node.routed import giving_back

            giving_back.after_run(node_dir, slurm_id)
    leases = RecordFile(config.node_dir_of(node)).read().leases.values()
    if overdue := [lease.job_id for lease in leases if lease.is_overdue]:  # this may have been their last slice
        _return_overdue(config, node, *overdue)


def _boot(config: Config, node: str) -> None:
    from slurm_miso.node.leases.overdue_leases import restore_after_reboot

    print(*restore_after_reboot(config, node), sep="\n")


_HOOKS: dict[str, Callable[..., None]] = {
    "prolog": _prolog,
    "epilog": _epilog,
    "borrow": _borrow,
    "return": _return,
    "overdue": _return_overdue,
    "boot": _boot,
}


def main(hook: str, *arguments: str) -> None:
    node, node_dir = os.environ["SLURMD_NODENAME"], os.environ.get("SLURM_MISO_NODE_DIR")
    try:
        path = Path(os.environ["SLURM_MISO_CONF"])
        config = load_config_or_cached(path, Path(node_dir)) if node_dir else load_config(path)
        if hook == "sync":
            _sync(config, path, node)
        else:
            _HOOKS[hook](config, node, *arguments)
    except (MisoError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
    sys.stdout.flush()
    os._exit(0)  # skips Python's normal shutdown, which would add a sixth to a hook's run time

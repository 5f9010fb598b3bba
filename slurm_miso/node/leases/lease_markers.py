"""The file JOB.lease, which tells shell scripts that a job is a lease whose GPU has not been given back.

It holds two numbers: the slices on the GPU, and how many have been cut under this lease. The second shows the lease's
script a job that came and went between two of its looks.
"""

from pathlib import Path

from slurm_miso.node.records import NodeRecords
from slurm_miso.spool.files import replace_file


def update(node_dir: Path, contents: NodeRecords) -> None:
    """The caller holds the node's lock."""
    wanted = {
        node_dir / f"{lease.job_id}.lease": f"{sum(it.gpu == index for it in contents.slices)} {lease.slices_cut}\n"
        for index, lease in contents.leases.items()
    }
    for marker in set(node_dir.glob("*.lease")) - wanted.keys():
        marker.unlink(missing_ok=True)
    for marker, text in wanted.items():
        if not marker.exists() or marker.read_text() != text:
            replace_file(marker, text.encode())

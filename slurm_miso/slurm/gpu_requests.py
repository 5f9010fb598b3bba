"""Finds the pending jobs that ask for GPUs other than with --gres, as with --gpus=1.

pyslurm gives only a job's GRES per node, and squeue's sum of its TRES has GPUs only where they are accounted for.
"""

from collections.abc import Sequence

from slurm_miso.slurm import listings
from slurm_miso.slurm.listings import Row
from slurm_miso.slurm.shell import Shell

_IDS = ("JobID", "JobArrayID")  # pyslurm names an array's tasks by the first
_REQUESTS = ("tres-per-job", "tres-per-task", "tres-per-socket")


class GpuRequests:
    def __init__(self, shell: Shell) -> None:
        self._shell = shell
        self._asks_for_gpus: dict[str, bool] = {}

    def left_out_of(self, rows: Sequence[Row]) -> list[Row]:
        """Slurm is asked only when one of the rows is of a new job."""
        if any(row["JobArrayID"] not in self._asks_for_gpus for row in rows):
            self._asks_for_gpus = self._read()
        return [row for row in rows if not self._asks_for_gpus.get(row["JobArrayID"])]

    def _read(self) -> dict[str, bool]:
        fields = (*_IDS, *_REQUESTS)
        options = "--noheader", "--all", "--array", "--states=pending", f"--Format={listings.format_of(fields)}"
        found = {}
        for row in listings.rows_of(self._shell.run("squeue", *options), fields):
            for name in _IDS:
                found[row[name]] = any("gpu" in row[request] for request in _REQUESTS)
        return found

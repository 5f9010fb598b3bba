"""Finds the GPU or the slice that a job has, and keeps the watcher's driver session out of the hooks' way."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from msgspec.structs import replace

from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.model.watched import WatchedRun
from slurm_miso.node import job_environment
from slurm_miso.node.leases.leased_gpu import gpus_at
from slurm_miso.node.lock import locked
from slurm_miso.node.watch.jobs import LocalJob
from slurm_miso.node.watch.tally import Tally
from slurm_miso.nvidia import driver


class NotYet(MisoError):
    """The job's prolog has not made its slice."""


class Devices:
    def __init__(self, config: Config, node: str) -> None:
        self._config, self._node, self._node_dir = config, node, config.node_dir_of(node)
        self._kept = ExitStack()
        self._is_kept = False

    @contextmanager
    def session(self) -> Iterator[None]:
        """Raises LockBusy while a hook is at work.

        An open session can keep a slice from being destroyed, or a GPU from changing its mode. So on a node whose
        GPUs we cut, each is short and holds the hooks' lock. Elsewhere one is kept open, which costs less.
        """
        if (self._node_dir / "lock").exists() or self._config.managed.indexes_on(self._node):
            self.release()
            with locked(self._node_dir / "lock", wait_s=0), driver.session():
                yield
            return
        if not self._is_kept:
            self._kept.enter_context(driver.session())
            self._is_kept = True
        yield

    def release(self) -> None:
        self._kept.close()
        self._is_kept = False

    def tally_for(self, job: LocalJob, began_s: float, *, is_partial: bool) -> Tally | None:
        """None if what NVML says of the device would not be the job's own. Needs a `session`."""
        variables = {} if job.gpu_position else job_environment.read(self._node_dir, job.raw_id)
        if job.gpu_position:
            (gpu,) = gpus_at(self._config, self._node, job.gpu_position, os.environ)
            if driver.mig_mode(gpu.index)[0]:  # one of the site's static slices, which Slurm's number does not identify
                return None
            uuid, supports_mig = gpu.uuid, driver.supports_mig(gpu.index)
        elif variables.get("SLURM_MISO_RUN") != str(job.run):
            raise NotYet(job.job_id)
        elif "SLURM_MISO_MPS_CONTROL" in variables:
            return None
        else:
            uuid, supports_mig = variables["NVIDIA_VISIBLE_DEVICES"], True
        run = replace(
            self._blank_run(job, began_s, variables),
            gpu=driver.product_name(uuid),
            memory_mib=driver.total_mib(uuid),
            supports_mig=supports_mig,
            is_partial=is_partial,
        )
        return Tally(run, uuid)

    def unsampled_tally(self, job: LocalJob, began_s: float) -> Tally:
        """For a routed job that ended before the driver could be read. How it ended still sizes the next job."""
        variables = job_environment.read(self._node_dir, job.raw_id)
        return Tally(self._blank_run(job, began_s, variables), uuid="")

    def _blank_run(self, job: LocalJob, began_s: float, variables: Mapping[str, str]) -> WatchedRun:
        return WatchedRun(
            job_id=job.job_id,
            raw_id=job.raw_id,
            run=job.run,
            uid=job.uid,
            name=job.name,
            node=self._node,
            began_s=began_s,
            ended_s=began_s,
            gpu="",
            memory_mib=0,
            peak_mib=0,
            use=None,
            samples=0,
            profile=variables.get("SLURM_MISO_PROFILE", ""),
            routed_kind=variables.get("SLURM_MISO_ROUTED", ""),
            sm_share=float(variables.get("SLURM_MISO_SM_SHARE", 1)),
        )

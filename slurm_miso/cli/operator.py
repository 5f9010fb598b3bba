"""Writes the operator's commands to the spool, where the daemon reads them at its next tick."""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from slurm_miso.config import Config
from slurm_miso.daemon.control.planning.requirements import why_size_is_unavailable, why_slurm_would_not_requeue
from slurm_miso.errors import MisoError, unknown_choice
from slurm_miso.model import hostlist
from slurm_miso.model.cluster import SlurmJob
from slurm_miso.model.controls import Controls, Drain, Hold
from slurm_miso.model.geometry import GpuId, Profile, gpu_key
from slurm_miso.model.sizes import floor_of
from slurm_miso.spool.files import BadMessage
from slurm_miso.spool.layout import Spool

_ANSWER_S = 15


def effective_config(config: Config) -> Config:
    """The configuration with the policy that the daemon really runs, since its --policy flag overrides the file."""
    daemon_status = Spool(Path(config.spool)).read_daemon_status()
    return config.with_policy(daemon_status.policy if daemon_status else None)


class Operator:
    def __init__(self, config: Config) -> None:
        self._config, self._spool = config, Spool(Path(config.spool))
        self._edit = self._spool.edit_controls

    def set_paused(self, paused: bool) -> None:
        self._edit(lambda controls: replace(controls, paused=paused))

    def is_paused(self) -> bool:
        return self._spool.read_controls().paused

    def set_drained(self, targets: Sequence[str], drain: Drain | None) -> list[GpuId]:
        gpus = [gpu_id for target in targets for gpu_id in self._gpus(target)]
        keys = set(map(gpu_key, gpus))

        def edited(controls: Controls) -> Controls:
            others = {key: it for key, it in controls.drained.items() if key not in keys}
            return replace(controls, drained=others | (dict.fromkeys(sorted(keys), drain) if drain else {}))

        self._edit(edited)
        return gpus

    def _gpus(self, target: str) -> list[GpuId]:
        nodes, _, index = target.replace("/", ":").partition(":")
        managed = self._config.managed
        try:
            names = hostlist.expand(nodes) or (nodes,)
        except ValueError as error:
            raise MisoError(f"{error}.") from error
        found = []
        for name in names:
            own = managed.indexes_on(name)
            if not own:
                raise unknown_choice("managed node", name, managed.nodes)
            if index and index not in map(str, own):
                raise unknown_choice(f"managed GPU of {name}", index, map(str, own))
            found += [(name, gpu) for gpu in own if index in ("", str(gpu))]
        return found

    def hold(self, jobs: Sequence[SlurmJob], job_id: str, size: str | None = None) -> SlurmJob:
        """Pins the job, or fixes it at `size`, and returns it."""
        self._spool.require_operator()
        jobs = self._spool.restore_tickets(jobs)
        job = _find(jobs, job_id)
        if size and job.place and (why := self._why_pinned(job)):
            raise MisoError(f"job {job.id} cannot save and restart, so it keeps the slice that it has: {why}.")
        self._set_hold(jobs, job, Hold(job.ticket.since, self._compute(job, size) if size else None))
        return job

    def _why_pinned(self, job: SlurmJob) -> str:
        if why := why_slurm_would_not_requeue(job):
            return why
        # The submit plugin sees only the batch script, so a wrapper in another script is detected by its report.
        report = None
        with suppress(BadMessage):  # the daemon treats a job without a readable report as pinned in any case
            report = self._spool.read_report(job.uid, job.id)
        if report and report.run == job.run and report.since == job.ticket.since:
            return "".join(filter(str.isprintable, report.pinned_because)).rstrip(".")
        return "" if report or job.ticket.wrapped else "the job does not run under `slurm-miso run`"

    def release(self, jobs: Sequence[SlurmJob], job_id: str) -> None:
        jobs = self._spool.restore_tickets(jobs)
        self._set_hold(jobs, _find(jobs, job_id), None)

    def _set_hold(self, jobs: Sequence[SlurmJob], job: SlurmJob, hold: Hold | None) -> None:
        def edited(controls: Controls) -> Controls:
            others = {it.id: held for it in jobs if it is not job and (held := controls.hold_on(it))}
            return replace(controls, holds=others | ({job.id: hold} if hold else {}))

        self._edit(edited)

    def _compute(self, job: SlurmJob, size: str) -> int:
        if job.ticket.routed:
            raise MisoError(f"job {job.id} asked for `gpu`, so only the evidence of similar jobs sets its size.")
        models = frozenset(self._spool.read_models(self._config.managed).values())
        sizes: list[Profile] = [profile for model in models for profile in model.profiles]
        named = [it for it in sizes if size.lower() in (it.name, f"{it.compute}g", str(it.compute))]
        if not named:
            raise unknown_choice("size", size, sorted({it.name for it in sizes}))
        asked = floor_of(job.ticket.request, models)
        if not any(it in model.profiles and asked.admits(model, it) for it in named for model in models):
            raise MisoError(f"job {job.id} asked for mig:{job.ticket.request}, and is never given less.")
        if why := why_size_is_unavailable(effective_config(self._config), models, job, named[0].compute):
            raise MisoError(f"job {job.id} cannot have {size}: {why}.")
        return named[0].compute

    def reload(self) -> None:
        """Returns once the daemon is using the new configuration."""
        asked = self._edit(lambda controls: replace(controls, reloads=controls.reloads + 1)).reloads
        deadline = time.monotonic() + _ANSWER_S + self._config.tick_s
        while not ((daemon_status := self._spool.read_daemon_status()) and daemon_status.reloads >= asked):
            if time.monotonic() > deadline:
                raise MisoError("the configuration is valid, but the daemon has not answered. Is it running?")
            time.sleep(0.1)
        if daemon_status.reload_error:
            raise MisoError(daemon_status.reload_error)


def _find(jobs: Sequence[SlurmJob], job_id: str) -> SlurmJob:
    for job in jobs:
        if job.id == job_id:
            return job
    raise MisoError(f"no MIG job {job_id!r} is in the queue. Name an array task as 1234_5.")

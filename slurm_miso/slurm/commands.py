"""Slurm through its own commands."""

import os
import subprocess
import time
from collections.abc import Mapping
from dataclasses import replace

from slurm_miso.errors import MisoError
from slurm_miso.model.actions import Update
from slurm_miso.model.cluster import LICENCE, Cluster, SlurmJob, State
from slurm_miso.model.ticket import write_ticket
from slurm_miso.slurm import listings

GATE = "slurm-miso"
_TIMEOUT_S = 30
_SETTINGS_KEPT_S = 10


class SlurmCommands:
    def __init__(self, environment: Mapping[str, str] = os.environ) -> None:
        # Variables such as SQUEUE_USERS would hide jobs from us.
        kept = {name: value for name, value in environment.items() if not name.startswith(("SQUEUE_", "SINFO_"))}
        self._environment = kept | {"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0"}
        self._settings: Mapping[str, str] = {}
        self._settings_read_s = float("-inf")

    def cluster(self) -> Cluster:
        now_s = time.time()
        limits = self._run("squeue", "--noheader", "--all", "--states=pending", f"--format={listings.LIMIT_FORMAT}")
        jobs = listings.parse_jobs(self._squeue(), limits)
        reservations = self._reservations()
        listed = self._run("sinfo", "--noheader", "--all", "--Node", "-O", listings.format_of(listings.NODE_FIELDS))
        nodes, max_time_s = listings.parse_nodes(listed, reservations)
        settings = self.settings()
        if "MEMORY" not in settings.get("SelectTypeParameters", "").upper():
            jobs = [replace(job, ram_mib=0) for job in jobs]
        gate = next((r for r in reservations if r.name == GATE and r.active and r.holds_licence), None)
        appends = settings.get("JobFileAppend", "").lower() in ("1", "yes")
        return Cluster(now_s, tuple(jobs), nodes, max_time_s, gate.end_s if gate else None, appends)

    def settings(self) -> Mapping[str, str]:
        if time.monotonic() > self._settings_read_s + _SETTINGS_KEPT_S:
            self._settings = listings.parse_settings(self._run("scontrol", "show", "config"))
            self._settings_read_s = time.monotonic()
        return self._settings

    def has_heard_from_all_nodes(self) -> bool:
        """Since the controller started."""
        return "SlurmdStartTime=None" not in self._run("scontrol", "show", "nodes")

    def runs_on(self, node: str) -> set[tuple[str, int]]:
        assigned = ((job.id, job.ticket.assignment) for job in self.jobs() if not job.waiting)
        return {(job_id, it.run) for job_id, it in assigned if it and it.place.node == node}

    def jobs(self) -> list[SlurmJob]:
        return listings.parse_jobs(self._squeue())

    def update(self, update: Update) -> None:
        job = update.job
        fields = {
            "AdminComment": update.ticket and write_ticket(update.ticket, job.comment),
            "Licenses": None if update.gated is None else ",".join([*job.own_licences, *[LICENCE] * update.gated]),
            "ReqNodeList": update.node,
            "Gres": update.compute and ",".join([f"mig:{update.compute}", *job.other_gres]),
            "TimeLimit": update.limit_s and update.limit_s // 60,
            "Nice": update.nice,
            "StartTime": "now" if update.start_now else None,
        }
        edits = (f"{name}={value}" for name, value in fields.items() if value is not None)
        self._run("scontrol", "update", f"JobId={job.id}", *edits)

    def requeue(self, job: SlurmJob) -> None:
        for now in listings.parse_jobs(self._squeue(f"--jobs={job.id}")):
            if (now.id, now.state, now.run, now.gated) == (job.id, State.RUNNING, job.run, True):
                self._run("scontrol", "requeue", job.id)

    def shut_gate(self) -> None:
        name = f"ReservationName={GATE}"
        gate = next((reservation for reservation in self._reservations() if reservation.name == GATE), None)
        if gate and gate.active and gate.holds_licence:
            self._run("scontrol", "update", name, "EndTime=now+365days")
            return
        if gate:
            self._run("scontrol", "delete", name)
        terms = "StartTime=now", "Duration=infinite", "Users=root", f"Licenses={LICENCE}:1", "Flags=license_only"
        self._run("scontrol", "create", "reservation", name, *terms)

    def _reservations(self) -> list[listings.Reservation]:
        return listings.parse_reservations(self._run("scontrol", "--oneliner", "show", "reservation"))

    def _squeue(self, *filters: str) -> str:
        fields = listings.format_of(listings.JOB_FIELDS)
        return self._run("squeue", "--noheader", "--all", "--array", "--noconvert", f"--Format={fields}", *filters)

    def _run(self, *command: str) -> str:
        try:
            done = subprocess.run(
                command, env=self._environment, capture_output=True, errors="replace", timeout=_TIMEOUT_S
            )
        except FileNotFoundError as error:
            raise MisoError(f"{command[0]} is not on the PATH. Run this where Slurm's commands work.") from error
        except subprocess.TimeoutExpired as error:
            raise MisoError(f"{command[0]} gave no answer in {_TIMEOUT_S} s") from error
        if done.returncode:
            raise MisoError(f"{command[0]} failed: {' '.join((done.stderr or done.stdout).split())}")
        return done.stdout

"""Lists, submits, edits and ends the leases. They always go through Slurm's commands, since they are few."""

import math
import pwd
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from slurm_miso import assets
from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.model.actions import CancelLease, EditLease, LeaseAction, ReturnLease, SubmitLease
from slurm_miso.model.lease import LEASE_COMMENT, LEASE_NAME, LEASE_RAM_MIB, RETURN_SIGNAL
from slurm_miso.model.pool_listing import GpuJob, PoolListing
from slurm_miso.slurm import listings, pool_listings
from slurm_miso.slurm.shell import Shell

# The list of whole-GPU jobs only guides the planner, so on a large cluster it may be a few seconds old.
_REFRESH_INTERVAL_FACTOR = 15
_QOS_KEPT_S = 300
_INHERITED = ("PATH", "LD_LIBRARY_PATH", "SLURM_CONF", "SLURM_MISO_")  # a job keeps its submitter's environment


def lease_user(config: Config) -> pwd.struct_passwd:
    try:
        return pwd.getpwnam(config.lease_user) if config.lease_user else pwd.getpwuid(Path(config.spool).stat().st_uid)
    except KeyError as error:
        who = f"lease_user is {config.lease_user!r}, which" if config.lease_user else "the spool's owner"
        raise MisoError(f"{who} is not a user on this machine. Set lease_user to one that may run jobs.") from error
    except OSError as error:
        raise MisoError(f"cannot reach the spool {config.spool}: {error.strerror}.") from error


class LeaseCommands:
    def __init__(self, shell: Shell) -> None:
        self._shell = shell
        self._gpu_jobs: tuple[GpuJob, ...] = ()
        self._stale_s = self._qos_stale_s = float("-inf")
        self._default_qos = "normal"

    def read(self, config: Config, settings: Mapping[str, str]) -> PoolListing:
        exclusivity_field = listings.exclusivity_field(settings)
        own = f"--user={lease_user(config).pw_uid}", f"--name={LEASE_NAME}"
        leases = pool_listings.leases_of(self._squeue(pool_listings.LEASE_FIELDS, *own), time.time())
        if (began_s := time.monotonic()) > self._stale_s:
            listing = self._squeue((*pool_listings.GPU_JOB_FIELDS, exclusivity_field), "--array")
            self._gpu_jobs = pool_listings.gpu_jobs_of(listing, exclusivity_field, {it.id for it in leases})
            self._stale_s = began_s + _REFRESH_INTERVAL_FACTOR * (time.monotonic() - began_s)
        if "qos" in settings.get("PreemptType", "") and began_s > self._qos_stale_s:
            self._qos_stale_s = began_s + _QOS_KEPT_S
            with suppress(MisoError):  # while slurmdbd is down, the last answer holds
                self._default_qos = self._read_default_qos(config)
        return PoolListing(leases, self._gpu_jobs, self._default_qos)

    def _read_default_qos(self, config: Config) -> str:
        def show(*query: str) -> list[str]:
            return self._shell.run("sacctmgr", "--noheader", "--parsable2", "show", *query).split()

        user = lease_user(config).pw_name
        accounts = [config.lease_account] if config.lease_account else show("user", user, "format=DefaultAccount")
        found = show("associations", f"user={user}", f"account={','.join(accounts)}", "format=DefaultQOS")
        return found[0] if found else "normal"

    def apply(self, action: LeaseAction, config: Config) -> None:
        match action:
            case SubmitLease():
                self._edit(self._submit_deferred(action, config), _standing(action.priority))
            case EditLease() if action.least_s is not None and action.limit_s is not None:
                # Slurm checks each of the two limits against the other's old value.
                self._edit(action.lease_id, {"TimeMin": 1})
                self._edit(action.lease_id, {"TimeLimit": _minutes(action.limit_s)})
                self._edit(action.lease_id, {"TimeMin": _minutes(action.least_s), **_standing(action.priority)})
            case EditLease():
                # A running job keeps its TimeMin, and Slurm refuses a lower limit unless the edit names another.
                limits = {} if action.limit_s is None else {"TimeLimit": _minutes(action.limit_s), "TimeMin": 1}
                self._edit(action.lease_id, {**limits, **_standing(action.priority)})
            case CancelLease():
                state = ["--state=PENDING"] if action.only_if_waiting else []
                self._shell.run("scancel", "--quiet", *state, action.lease_id)
            case ReturnLease():
                self._shell.run("scancel", "--quiet", "--batch", f"--signal={RETURN_SIGNAL}", action.lease_id)

    def _submit_deferred(self, lease: SubmitLease, config: Config) -> str:
        """The lease must not start before its priority is set, and Slurm sets none for a job that is held."""
        scope, idle_s = lease.scope, min(config.lease_idle_s, lease.idle_s or math.inf)
        options = {
            "job-name": LEASE_NAME,
            "comment": f"{LEASE_COMMENT} {scope.digest}",
            "account": config.lease_account,
            "partition": ",".join(scope.partitions),
            "qos": scope.qos,
            "reservation": scope.reservation,
            "exclude": ",".join(scope.excluded),
            "time": _minutes(lease.limit_s),
            "time-min": _minutes(lease.least_s) if lease.least_s < lease.limit_s else "",
            "mem": f"{LEASE_RAM_MIB}M",
        }
        fixed = "--gres=gpu:1", "--nodes=1", "--cpus-per-task=1", "--no-requeue", "--output=/dev/null", "--chdir=/"
        said = self._shell.submit_as(
            lease_user(config),
            {name: value for name, value in self._shell.environment.items() if name.startswith(_INHERITED)},
            *("--parsable", "--begin=now+1day", *fixed),
            *(f"--{name}={value}" for name, value in options.items() if value),
            *(str(assets.HOOKS / "lease"), config.node_dir, str(math.ceil(idle_s))),
        )
        return said.strip().partition(";")[0]

    def _edit(self, lease_id: str, fields: dict[str, object]) -> None:
        edits = (f"{name}={value}" for name, value in fields.items() if value is not None)
        self._shell.run("scontrol", "update", f"JobId={lease_id}", *edits)

    def _squeue(self, fields: tuple[str, ...], *options: str) -> str:
        return self._shell.run("squeue", "--noheader", "--all", f"--Format={listings.format_of(fields)}", *options)


def _standing(priority: int | None) -> dict[str, object]:
    return {"Priority": priority, "StartTime": "now"} if priority else {}


def _minutes(seconds: float) -> str:
    return "UNLIMITED" if math.isinf(seconds) else str(max(1, math.ceil(seconds / 60)))

"""Lists, submits, edits and ends the leases. They always go through Slurm's commands, since they are few."""

import logging
import math
import pwd
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from slurm_miso import assets
from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.model.actions import CancelLease, EditLease, LeaseAction, RenewLease, ReturnLease, SubmitLease
from slurm_miso.model.lease import LEASE_COMMENT, LEASE_NAME, LEASE_RAM_MIB, RENEW_SIGNAL, RETURN_SIGNAL
from slurm_miso.model.pool_listing import GpuJob, LeaseScope, PoolListing
from slurm_miso.slurm import listings, pool_listings
from slurm_miso.slurm.accounting import has_database
from slurm_miso.slurm.lease_account import OWN_ACCOUNT, LeaseAccounts, add_own_account, admits
from slurm_miso.slurm.shell import Shell

# The list of whole-GPU jobs only guides the planner, so on a large cluster it may be a few seconds old.
_REFRESH_INTERVAL_FACTOR = 15
_ACCOUNTS_KEPT_S = 60
_INHERITED = ("PATH", "LD_LIBRARY_PATH", "SLURM_CONF", "SLURM_MISO_")  # a job keeps its submitter's environment
log = logging.getLogger(__name__)


def lease_user(config: Config) -> pwd.struct_passwd:
    try:
        return pwd.getpwnam(config.lease_user) if config.lease_user else pwd.getpwuid(Path(config.spool).stat().st_uid)
    except KeyError as error:
        who = f"lease_user is {config.lease_user!r}, which" if config.lease_user else "the spool's owner"
        raise MisoError(f"{who} is not a user on this machine. Set lease_user to one that may run jobs.") from error
    except OSError as error:
        raise MisoError(f"cannot reach the spool {config.spool}: {error.strerror}.") from error


def lease_uids(config: Config) -> set[int]:
    """With the spool's owner, whose leases from before `lease_user` was set run to their ends."""
    uids = {lease_user(config).pw_uid}
    with suppress(OSError):
        uids.add(Path(config.spool).stat().st_uid)
    return uids


class LeaseCommands:
    def __init__(self, shell: Shell) -> None:
        self._shell = shell
        self._gpu_jobs: tuple[GpuJob, ...] = ()
        self._stale_s = self._accounts_stale_s = float("-inf")
        self._accounts: LeaseAccounts | None = None

    def read(self, config: Config, settings: Mapping[str, str]) -> PoolListing:
        exclusivity_field = listings.exclusivity_field(settings)
        own = f"--user={','.join(map(str, lease_uids(config)))}"
        leases = pool_listings.leases_of(self._squeue(pool_listings.LEASE_FIELDS, own), time.time())
        if (began_s := time.monotonic()) > self._stale_s:
            listing = self._squeue((*pool_listings.GPU_JOB_FIELDS, exclusivity_field), "--array")
            self._gpu_jobs = pool_listings.gpu_jobs_of(listing, exclusivity_field, {it.id for it in leases})
            self._stale_s = began_s + _REFRESH_INTERVAL_FACTOR * (time.monotonic() - began_s)
        accounts = self._read_accounts(config, settings) if "qos" in settings.get("PreemptType", "") else None
        return PoolListing(leases, self._gpu_jobs, accounts.default_qos if accounts else "normal")

    def _read_accounts(self, config: Config, settings: Mapping[str, str], anew: bool = False) -> LeaseAccounts | None:
        if has_database(settings) and (anew or time.monotonic() > self._accounts_stale_s):
            self._accounts_stale_s = time.monotonic() + _ACCOUNTS_KEPT_S
            user = lease_user(config).pw_name
            with suppress(MisoError):  # while slurmdbd is down, the last answer holds
                self._accounts = LeaseAccounts.read(self._shell, settings["ClusterName"], user, config.lease_account)
        return self._accounts

    def _account_for(self, scope: LeaseScope, config: Config, settings: Mapping[str, str]) -> str:
        """A user who shares an account with researchers is first given one of its own."""
        has_no_account = bool(self._accounts and not self._accounts.held_in(self._accounts.chosen))
        accounts = self._read_accounts(config, settings, anew=has_no_account)
        if accounts and accounts.is_shared(accounts.chosen) and accounts.chosen != OWN_ACCOUNT:
            try:
                add_own_account(self._shell, accounts)
                log.info("leases now have the account %s, so that %s does not pay", OWN_ACCOUNT, accounts.given)
            except MisoError as error:
                log.warning("the account %s pays for the leases. See `slurm-miso doctor`: %s", accounts.given, error)
            accounts = self._read_accounts(config, settings, anew=True)
        if not accounts or accounts.chosen == accounts.given or self._is_closed_to(accounts, scope):
            return config.lease_account
        return accounts.chosen

    def _is_closed_to(self, accounts: LeaseAccounts, scope: LeaseScope) -> bool:
        """Whether the site has opened the lease's partitions or reservation only to the account that it gave."""
        partitions = [it for it in self._shell.show("partitions") if it["PartitionName"] in scope.partitions]
        if any(admits(it, accounts.given) and not admits(it, accounts.chosen) for it in partitions):
            return True
        reservations = self._shell.show("reservations") if scope.reservation else []
        allowed = (it["Accounts"].split(",") for it in reservations if it["ReservationName"] == scope.reservation)
        return any(accounts.given in names and accounts.chosen not in names for names in allowed)

    def apply(self, action: LeaseAction, config: Config, settings: Mapping[str, str]) -> None:
        match action:
            case SubmitLease():
                self._edit(self._submit_deferred(action, config, settings), _standing(action.priority))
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
            case RenewLease():
                self._shell.run("scancel", "--quiet", "--batch", f"--signal={RENEW_SIGNAL}", action.lease_id)

    def _submit_deferred(self, lease: SubmitLease, config: Config, settings: Mapping[str, str]) -> str:
        """The lease must not start before its priority is set, and Slurm sets none for a job that is held."""
        scope, idle_s = lease.scope, min(config.lease_idle_s, lease.idle_s or math.inf)
        options = {
            "job-name": LEASE_NAME,
            "comment": f"{LEASE_COMMENT} {scope.digest}",
            "account": self._account_for(scope, config, settings),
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

"""The daemon's current configuration, and the policy built from it."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from slurm_miso import catalogue
from slurm_miso.config import Config, load_config
from slurm_miso.errors import MisoError
from slurm_miso.model.geometry import GpuId, GpuModel
from slurm_miso.model.plan import Policy
from slurm_miso.policies import make_policy, require_live
from slurm_miso.policies.config_checks import config_problems
from slurm_miso.policies.routing.router import Router
from slurm_miso.policies.speed.estimator import Prior
from slurm_miso.policies.speed.profiles import miso_curves, read_profiles
from slurm_miso.slurm.leases import lease_user
from slurm_miso.spool.layout import Spool

_NEED_A_RESTART = ("spool", "state_dir", "slurm_backend", "metrics_address", "lease_user")


@dataclass(frozen=True)
class Settings:
    path: Path
    policy_flag: str | None
    config: Config
    policy: Policy
    router: Router

    @classmethod
    def load(cls, path: Path, policy_flag: str | None = None) -> "Settings":
        config = load_config(path).with_policy(policy_flag and require_live(policy_flag))
        try:
            own = (
                read_profiles(Path(config.prior), catalogue.gpu_model(catalogue.DEFAULT_MODEL)) if config.prior else {}
            )
        except OSError as error:
            raise MisoError(f"{path}: prior = {config.prior!r}: {error.strerror}.") from error
        for problem in config_problems(config, _reported(config)):
            raise MisoError(f"{path}: {problem}")
        if config.pool and config.lease_user:
            lease_user(config)
        prior = Prior({**miso_curves(), **own}.values())
        policy = make_policy(config.policy, config.rules, prior)
        return cls(path, policy_flag, config, policy, Router(config.max_slowdown, prior))

    def reloaded(self) -> "Settings":
        new = self.load(self.path, self.policy_flag)
        for key in _NEED_A_RESTART:
            if getattr(new.config, key) != getattr(self.config, key):
                raise MisoError(f"{self.path}: a change of {key} needs a restart of the daemon.")
        return new


def _reported(config: Config) -> dict[GpuId, GpuModel]:
    with suppress(MisoError):  # each tick already warns about a report that cannot be read
        return Spool(Path(config.spool)).read_models(config.managed)
    return {}

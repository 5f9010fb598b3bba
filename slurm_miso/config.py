"""The site's configuration. `etc/slurm-miso.toml` explains each key."""

import re
import tomllib
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any, get_args

import msgspec
from msgspec import Meta

from slurm_miso.errors import MisoError, unknown_choice
from slurm_miso.model.managed import ManagedGpus
from slurm_miso.model.plan import QueueOrder, Rules

_YEAR_S = 365 * 86400
Duration = Annotated[float, Meta(gt=0, le=_YEAR_S)]
_Name = Annotated[str, Meta(pattern=r"^[^\n,]+\Z")]
_EXAMPLES = {
    **dict.fromkeys(("route_partitions", "route_qos", "route_accounts"), '["first", "second"]'),
    "spool": '"/shared/slurm-miso"',
    **dict.fromkeys(("gpus", "pool"), '{ "gpu[01-04]" = [0, 1] }'),
    **dict.fromkeys(("before_destroy", "after_create"), '["/path/to/program", "argument"]'),
    **dict.fromkeys(("static_layout", "kept_sizes"), "[3, 2, 2]"),
}
_GPU_TABLES = ("gpus", "pool")
_BACKENDS = ("auto", "commands", "pyslurm")
_PATH_KEYS = ("spool", "state_dir", "node_dir", "driver_root")


@dataclass(frozen=True)
class Config:
    spool: str
    gpus: dict[str, list[Annotated[int, Meta(ge=0, le=255)]]] = field(default_factory=dict)
    state_dir: str = "/var/lib/slurm-miso"
    node_dir: str = "/var/lib/slurm-miso-node"
    driver_root: str = "/"
    fence: bool = True
    slurm_backend: str = "auto"
    mps_control: str = "nvidia-cuda-mps-control"
    metrics_address: str = "127.0.0.1:9877"

    before_destroy: tuple[str, ...] = ()
    after_create: tuple[str, ...] = ()

    policy: str = "adaptive"
    default_memory: str = "50%"
    pinned_may_grow: bool = Rules().pinned_may_grow
    max_wait_s: Duration = Rules().max_wait_s
    max_restarts: Annotated[int, Meta(ge=0)] = Rules().max_restarts
    restart_cost_s: Duration = 30.0
    horizon_s: Duration = Rules().horizon_s
    static_layout: tuple[Annotated[int, Meta(ge=1, le=8)], ...] = ()
    order: QueueOrder = Rules().order
    las_limits_s: Annotated[tuple[Duration, ...], Meta(min_length=1, max_length=5)] = Rules().las_limits_s
    max_load: Annotated[float, Meta(ge=0, le=1000)] = Rules().max_load
    kept_sizes: tuple[Annotated[int, Meta(ge=1, le=8)], ...] = ()
    urgent_partitions: tuple[str, ...] = ()
    prior: str = ""
    history_per_user: Annotated[int, Meta(ge=0, le=500)] = 100
    max_continue: Annotated[int, Meta(ge=0, le=1000)] = 1000

    tick_s: Duration = 1.0
    poll_s: Duration = 1.0
    measure_s: Duration = 10.0
    save_timeout_s: Duration = 300.0
    start_timeout_s: Duration = 60.0
    destroy_timeout_s: Duration = 10.0
    retry_s: Duration = 60.0
    keep_s: Duration = 7 * 86400.0
    history_s: Duration = 90 * 86400.0

    require_constrain_devices: bool = True
    may_turn_off_autodetect: bool = False
    pool_ampere: bool = False

    pool: dict[str, list[Annotated[int, Meta(ge=0, le=255)]]] = field(default_factory=dict)
    lease_user: str = ""
    lease_account: str = ""
    lease_partitions: tuple[str, ...] = ()
    max_leases: Annotated[int, Meta(ge=0)] = 0
    lease_s: Duration = Rules().lease_s
    lease_idle_s: Duration = 120.0
    priority_margin: Annotated[float, Meta(ge=0, le=1)] = Rules().priority_margin

    gpu_limits_cover_slices: bool = True

    watch_s: Duration = 5.0
    watch_metrics_address: str = "127.0.0.1:9878"
    max_slowdown: Annotated[float, Meta(ge=1, le=100)] = 1.5
    route_partitions: tuple[_Name, ...] = ()
    route_qos: tuple[_Name, ...] = ()
    route_accounts: tuple[_Name, ...] = ()

    @property
    def routes(self) -> bool:
        return bool(self.route_partitions or self.route_qos or self.route_accounts)

    @property
    def rules(self) -> Rules:
        return Rules(**{key.name: getattr(self, key.name) for key in fields(Rules)})

    @property
    def sizes_path(self) -> Path:
        """The file in which the daemon lists the cluster's slice sizes, for the submit plugin to read."""
        return Path(self.state_dir) / "sizes"

    def with_policy(self, policy: str | None) -> "Config":
        return replace(self, policy=policy or self.policy)

    @property
    def managed(self) -> ManagedGpus:
        return ManagedGpus(self.gpus, self.pool)

    @property
    def dedicated(self) -> ManagedGpus:
        return ManagedGpus(self.gpus)

    @property
    def pooled(self) -> ManagedGpus:
        """The GPUs that stay Slurm's, and are cut only under a lease."""
        return ManagedGpus(self.pool)

    def node_dir_of(self, node: str) -> Path:
        return Path(self.node_dir.replace("%n", node))

    def driver_root_of(self, node: str) -> Path:
        return Path(self.driver_root.replace("%n", node))


def load_config(path: Path) -> Config:
    try:
        return _checked(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise MisoError(
            f"cannot read the configuration {path}: {error.strerror}. Name it with --config or SLURM_MISO_CONF."
        ) from error
    except UnicodeDecodeError as error:
        raise MisoError(f"{path}: the file is not UTF-8 text. Save it as UTF-8.") from error
    except RecursionError as error:
        raise MisoError(f"{path}: a value is nested too deeply. Check its brackets.") from error
    except (tomllib.TOMLDecodeError, MisoError) as error:
        raise MisoError(f"{path}: {error}") from error


def _checked(table: dict[str, Any]) -> Config:
    keys = [key.name for key in fields(Config)]
    for key in table.keys() - keys:
        raise unknown_choice("key", key, keys)
    for name in (name for name in _GPU_TABLES if isinstance(table.get(name), dict)):
        for key in table[name].keys() & keys:
            raise MisoError(f"the key {key} is below [{name}], so it is read as a node name. Move it above that line.")
    if "spool" not in table:
        raise MisoError("the key spool is missing. Set it to a directory that the controller and the nodes share.")
    try:
        config = msgspec.convert(table, Config)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).replace("`", "").partition(" - at $.")
        key = re.split(r"\W", where)[0]
        if key == "order":
            raise unknown_choice(key, str(table[key]), get_args(QueueOrder)) from error
        raise MisoError(f"{key} = {table[key]!r}: {problem[0].lower()}{problem[1:]}.{_hint(key)}") from error
    _check_gpu_tables(config)
    _check_values(config, table)
    return replace(config, policy=config.policy.lower(), slurm_backend=config.slurm_backend.lower())


def _check_values(config: Config, table: dict[str, Any]) -> None:
    for key in _PATH_KEYS:
        if not Path(getattr(config, key)).is_absolute():
            raise MisoError(f"{key} = {table[key]!r}: expected an absolute path.")
    if not re.fullmatch(r"(100|[1-9]?\d)%|\d{1,4}gb?", config.default_memory, re.IGNORECASE):
        raise MisoError(f'default_memory = {config.default_memory!r}: expected a share ("50%") or a size ("20gb").')
    # The daemon and `doctor` check that the policy exists. A node may not have the package that defines it.
    if not re.fullmatch(r"[\w.-]+", config.policy):
        raise MisoError(f"policy = {config.policy!r}: expected the name of a policy.{_hint('policy')}")
    if config.slurm_backend.lower() not in _BACKENDS:
        raise unknown_choice("slurm_backend", config.slurm_backend, _BACKENDS)
    for key in ("metrics_address", "watch_metrics_address"):
        address = re.fullmatch(r"(?:\S+:(\d{1,5}))?", getattr(config, key))
        if not address or int(address[1] or 0) >= 1 << 16:
            raise MisoError(f"{key} = {getattr(config, key)!r}: expected HOST:PORT.{_hint(key)}")
    for key in ("before_destroy", "after_create", "prior"):
        path = config.prior if key == "prior" else "".join(getattr(config, key)[:1])
        if path and not Path(path).is_absolute():
            raise MisoError(f"{key} = {table[key]!r}: expected an absolute path.")


def _check_gpu_tables(config: Config) -> None:
    for name in _GPU_TABLES:
        try:
            ManagedGpus(getattr(config, name))
        except ValueError as error:
            raise MisoError(f"{name}: {error}.") from error
    for node, index in sorted(set(config.dedicated) & set(config.pooled)):
        raise MisoError(f"GPU {index} of {node} is in both [gpus] and [pool]. Keep it in one of them.")


def _hint(key: str) -> str:
    if key in _EXAMPLES:
        return f" For example: {key} = {_EXAMPLES[key]}"
    return f" The default is: {key} = {msgspec.json.encode(getattr(Config(''), key)).decode()}"

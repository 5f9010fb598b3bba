"""Plans an installation, then applies it. Running it a second time changes nothing."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from pathlib import Path

from msgspec.structs import replace

from slurm_miso import catalogue
from slurm_miso.config import Config, load_config
from slurm_miso.errors import MisoError
from slurm_miso.install import first_release, ownership, plugin
from slurm_miso.install.changes import File, FileChange, apply_all, changes_to, make_directory, read_file
from slurm_miso.install.default_pool import pool_for
from slurm_miso.install.files import Site, command_path
from slurm_miso.install.first_config import first_config
from slurm_miso.install.gpus import inventory
from slurm_miso.install.gpus.inventory import Inventory
from slurm_miso.install.gres.layout import GresFiles
from slurm_miso.install.gres.live_nodes import LiveNodes, slurm_for
from slurm_miso.install.gres.plan import GresPlan, GresPlanner
from slurm_miso.install.manifest import Manifest, digest, hooks_dir, manifest_path, read_manifest, uninstall_marker
from slurm_miso.install.slurm_files import fragments
from slurm_miso.install.slurm_files.edits import Edits, edits_for
from slurm_miso.install.slurm_files.lua_loading import force_reload
from slurm_miso.model import hostlist
from slurm_miso.node.plugin import PLUGIN_NAME
from slurm_miso.nvidia.driver import DriverError
from slurm_miso.slurm.conf_files import FETCHED_CONF
from slurm_miso.spool.layout import Spool

_SLURM_CONFS = ("etc/slurm/slurm.conf", "etc/slurm-llnl/slurm.conf", "usr/local/etc/slurm.conf")


@dataclass(frozen=True)
class InstallRequest:
    """The options of `install`. An option that is left empty keeps its value from the previous installation."""

    config_path: Path
    prefix: Path | None = None
    roles: tuple[str, ...] = ()
    slurm_conf: Path | None = None
    spool: Path | None = None
    spool_owner: str | None = None
    gpus: Mapping[str, Sequence[int]] = field(default_factory=dict)
    gpu_model: str | None = None
    hook_environment: Mapping[str, str] = field(default_factory=dict)
    node: str = ""  # this machine's name in Slurm; if empty, neither the driver nor the controller is contacted
    inventories: Mapping[str, Inventory] = field(default_factory=dict)  # for a cluster whose Slurm has never run
    as_fragments: bool = False
    pool: Mapping[str, Sequence[int]] = field(default_factory=dict)  # nodes with no indexes lend all their GPUs


@dataclass(frozen=True)
class Installation:
    config: Config
    manifest: Manifest
    directories: list[Path]
    handovers: list[ownership.Handover]
    changes: list[FileChange]
    slurm_changes: list[FileChange]
    site_edits: list[FileChange]  # where the site includes our fragments: the changes that are its own to make
    as_fragments: bool
    manual_steps: list[str]
    site: Site
    gres: GresPlan
    surveyed: dict[str, Inventory]  # this machine's GPUs, if it has managed ones

    def outdated_paths(self) -> list[Path]:
        """What `write_own_files` has to make, change or remove."""
        paths = [*self.directories, *(it.directory for it in self.handovers), *(it.path for it in self.changes)]
        for node, cards in self.surveyed.items():
            paths += inventory.unpublished(self.config, node, cards)
        if self.site.has_plugin and not (self.site.hooks / PLUGIN_NAME).exists():
            paths.append(self.site.hooks / PLUGIN_NAME)
        return list(dict.fromkeys(paths))

    def write_own_files(self) -> None:
        spool = Path(self.config.spool)
        for directory in self.directories:
            make_directory(directory)
        for handover in self.handovers:
            handover.apply()
        if "controller" in self.manifest.roles:
            Spool(spool).create()
        apply_all(self.changes)
        for node, cards in self.surveyed.items():
            inventory.publish(self.config, node, cards)
        if self.site.has_plugin:
            plugin.build(self.site.hooks)
            plugin.start_timer(self.manifest)
        if "controller" in self.manifest.roles and any(it.before and it.path.suffix == ".lua" for it in self.changes):
            force_reload(Path(self.manifest.slurm_conf))

    def edit_slurm(self) -> None:
        if self.gres.loaded:  # these nodes are about to be resumed, and the daemon may not have started yet
            slurm_for(Path(self.manifest.slurm_conf)).shut_gate()
        self.gres.apply(self.slurm_changes)


def plan(request: InstallRequest) -> Installation:
    """Work out what must be written and edited, without changing anything."""
    earlier = read_manifest(request.config_path) or Manifest()
    manifest = _updated_manifest(request, earlier)
    slurm_conf = Path(manifest.slurm_conf)
    for path in (request.config_path, manifest.prefix):
        if not re.fullmatch(r"[\w./+@-]+", str(path)):
            raise MisoError(
                f"{path} has a space or another character that slurm.conf does not allow. Use another path."
            )
    if remains := first_release.what_remains(slurm_conf, hooks_dir(request.config_path)):
        raise MisoError(f"nothing was changed, since {remains}. {first_release.UPGRADE_STEP}")
    config, wanted = _configuration(request, manifest)

    site = Site(config, request.config_path, manifest, _slurm_bin())
    if site.has_plugin:
        plugin.check_build_tools(site.slurm_bin)
    surveyed, steps = _survey(request, site)
    as_fragments = request.as_fragments or fragments.are_used(slurm_conf)
    gres, edits, directories, handovers = GresPlan(), Edits(), [], []
    if "controller" in manifest.roles:  # other machines get Slurm's files from it
        gres = _plan_gres(request, site, surveyed, as_fragments=as_fragments)
        edits = edits_for(slurm_conf, site.hooks, gres.texts)
        directories = [path for path in map(Path, (config.spool, config.state_dir)) if not path.is_dir()]
        handovers = ownership.handovers(config, site.daemon_user, request.spool_owner)

    slurm_changes, site_edits = changes_to(edits.files), list[FileChange]()
    if as_fragments:
        slurm_changes, site_edits = fragments.split(slurm_conf, slurm_changes)

    own = _own_files(site, earlier)
    manifest = replace(manifest, files={str(path): digest(file) for path, file in sorted(own.items())})
    wanted |= dict.fromkeys(_unedited_files(earlier))  # those that are not written again are removed
    wanted[uninstall_marker(request.config_path)] = None
    wanted |= own
    wanted[manifest_path(request.config_path)] = manifest.as_file()
    return Installation(
        config=config,
        manifest=manifest,
        directories=directories,
        handovers=handovers,
        changes=changes_to(wanted),
        slurm_changes=slurm_changes,
        site_edits=site_edits,
        as_fragments=as_fragments,
        manual_steps=steps + edits.manual_steps,
        site=site,
        gres=gres,
        surveyed=surveyed,
    )


def _configuration(request: InstallRequest, manifest: Manifest) -> tuple[Config, dict[Path, File | None]]:
    """The configuration, and its file if that has yet to be written."""
    if request.config_path.exists():
        config = load_config(request.config_path)
        _check_options_match_config(request, config)
        return config, {}
    pool = pool_for(GresFiles.read(Path(manifest.slurm_conf)), request.pool, request.gpus)
    text, config = first_config(Path(manifest.prefix), request.spool, request.gpus, pool)
    return config, {request.config_path: File(text)}


def _unedited_files(earlier: Manifest) -> Iterator[Path]:
    for path in map(Path, earlier.files):
        present = read_file(path)
        if present and earlier.is_ours(path, present):
            yield path


def _survey(request: InstallRequest, site: Site) -> tuple[dict[str, Inventory], list[str]]:
    """This machine's GPUs, or else what to do about them."""
    config, node = site.config, request.node
    if request.inventories:
        return dict(request.inventories), []
    if "node" not in site.manifest.roles or not node:
        return {}, []
    if not config.managed.indexes_on(node):
        step = f"No GPU of {node} is listed. If Slurm has another name for this node, run this again with --node."
        return {}, [step] if config.managed and "controller" not in site.manifest.roles else []
    try:
        return {node: inventory.survey(config, request.config_path, node, site.manifest)}, []
    except DriverError as error:
        return {}, [f"This node's GPUs were not reported to the controller: {error}. Fix that, and run this again."]


def _plan_gres(
    request: InstallRequest, site: Site, surveyed: Mapping[str, Inventory], *, as_fragments: bool
) -> GresPlan:
    config, slurm_conf = site.config, Path(site.manifest.slurm_conf)
    read_inventory = cache(lambda node: surveyed.get(node) or inventory.read_inventory(config, node))
    planner = GresPlanner(slurm_conf, site.hooks, read_inventory, config, as_fragments=as_fragments)
    wanted, left, managed, pooled = {}, [], config.managed, config.pooled
    for node in sorted({*config.managed.nodes, *planner.layouts}):
        try:
            wanted[node], advice = planner.for_managed(node, managed.indexes_on(node), pooled.indexes_on(node))
            left += advice
        except MisoError as error:
            wanted[node] = planner.present_layout(node)
            left.append(f"{node} is left as it is: {error}")
    live = LiveNodes(slurm_for(slurm_conf)) if request.node and wanted else None
    gres = planner.plan(wanted, live, unchecked=bool(request.inventories))
    gres.left[:0] = left
    return gres


def _updated_manifest(request: InstallRequest, earlier: Manifest) -> Manifest:
    prefix = request.prefix or Path(earlier.prefix)
    candidates = [prefix / name for name in _SLURM_CONFS]
    if named := os.environ.get("SLURM_CONF"):
        # With --prefix, a slurm.conf under the prefix takes precedence over SLURM_CONF.
        candidates.insert(0 if prefix == Path("/") else len(candidates), Path(named).absolute())
    if prefix == Path("/"):
        candidates.append(FETCHED_CONF)
    if earlier.slurm_conf:
        candidates.insert(0, Path(earlier.slurm_conf))
    found = next((path for path in candidates if path.exists()), candidates[0])
    return Manifest(
        prefix=str(prefix),
        roles=tuple(sorted(set(request.roles))) or earlier.roles,
        slurm_conf=str(request.slurm_conf or found),
        hook_environment=earlier.hook_environment | dict(request.hook_environment),
        gpu_model=catalogue.gpu_model(request.gpu_model or earlier.gpu_model).name,
        version=version("slurm-miso"),
    )


def _check_options_match_config(request: InstallRequest, config: Config) -> None:
    kept = f"{request.config_path} exists, and is never overwritten"
    if request.spool and request.spool != Path(config.spool):
        raise MisoError(f"{kept}. Its spool is {config.spool}. To change that, edit the file and omit --spool.")
    if request.gpus:
        _, asked = first_config(Path("/"), None, request.gpus)
        if not set(asked.dedicated) <= set(config.dedicated):
            raise MisoError(f"{kept}. List the GPUs under [gpus] there, and leave out --gpus.")
    if request.pool:
        _, asked = first_config(Path("/"), None, {}, request.pool)
        nodes = {node for listed in request.pool for node in hostlist.expand(listed)}
        if not (set(asked.pooled) <= set(config.pooled) and nodes <= set(config.pooled.nodes)):
            raise MisoError(f"{kept}. List the GPUs under [pool] there, and leave out --pool.")


def _own_files(site: Site, earlier: Manifest) -> dict[Path, File]:
    files = site.hook_files() | site.units()
    command = command_path(site.manifest)
    present = read_file(command)
    if not present or present == site.command() or earlier.is_ours(command, present):
        files[command] = site.command()  # otherwise the command there is pip's, and is left alone
    for path, file in files.items():
        present = read_file(path)
        if present and present.text != file.text and not earlier.is_ours(path, present):
            raise MisoError(f"{path} holds changes by someone else, so it is never overwritten. Move it aside first.")
    return files


def _slurm_bin() -> Path:
    if squeue := shutil.which("squeue", path=f"{os.environ.get('PATH', '')}:/usr/bin:/bin"):
        return Path(squeue).absolute().parent
    raise MisoError("squeue is not on the PATH, and the hooks need its location. Add Slurm's bin directory to PATH.")

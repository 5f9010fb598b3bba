"""Which of Slurm's files other machines must have as the controller has them."""

from pathlib import Path

from msgspec import Struct

from slurm_miso.install import plugin
from slurm_miso.install.changes import File, read_file
from slurm_miso.install.gres.layout import GresFiles
from slurm_miso.install.manifest import digest
from slurm_miso.install.slurm_files import fragments
from slurm_miso.install.slurm_files.edits import reverts_for
from slurm_miso.install.slurm_files.lua_loading import script_path
from slurm_miso.install.slurm_files.undo import without_our_edits


class SharedFile(Struct, frozen=True):
    path: str
    site_sha256: str | None  # without our edits; a copy that differs from this is some machine's own
    only_managed_nodes: bool


def shared_files(slurm_conf: Path, hooks: Path) -> list[SharedFile]:
    """In the order in which to copy them: a file comes before those that refer to it."""
    own = GresFiles(without_our_edits(slurm_conf, hooks), without_our_edits(slurm_conf.with_name("gres.conf"), hooks))
    site_files = reverts_for(slurm_conf, own.texts()).files
    settings_fragment, gres_fragment = fragments.paths(slurm_conf)
    gres_paths = [gres_fragment, *reversed(own.gres.texts())]
    paths = [
        *gres_paths,
        plugin.plugstack_path(slurm_conf),
        script_path(slurm_conf, "cli_filter.lua"),
        settings_fragment,
        *reversed(own.conf.texts()),
    ]
    if fragments.are_used(slurm_conf):  # the site hands out its own files
        paths = [path for path in paths if fragments.is_ours(slurm_conf, path, read_file(path))]
    return [
        SharedFile(str(path), _digest_of(site_files.get(path)), path in gres_paths and path != gres_fragment)
        for path in dict.fromkeys(paths)
    ]


def _digest_of(file: File | None) -> str | None:
    return digest(file) if file else None

"""Decides which nodes' GRES can change now, and changes them so that the next restart of Slurm kills no job.

When Slurm starts with another number of a GRES that names files, it kills each job that holds that GRES on the node.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from slurm_miso.errors import MisoError
from slurm_miso.install.changes import FileChange, apply_all
from slurm_miso.install.gpus.inventory import Inventory
from slurm_miso.install.gres.layout import GresFiles, MigGres, TypedGpu, dedicate, offer, removal_for
from slurm_miso.install.gres.live_nodes import OUR_REASON, LiveNodes
from slurm_miso.install.slurm_files.undo import without_our_edits
from slurm_miso.slurm.conf_files import ConfFile
from slurm_miso.slurm.gres_syntax import counts_of, file_list, minor_in

_JOBS_NAMED = 10


@dataclass
class GresPlan:
    texts: dict[Path, str] = field(default_factory=dict)  # the site's files, with no edits of ours but those to GRES
    changing: dict[str, set[str]] = field(default_factory=dict)  # for each node, which of `gpu` and `mig` change
    left: list[str] = field(default_factory=list)  # what to do about each node that is left for a later run
    dangers: list[str] = field(default_factory=list)  # why Slurm must not be restarted yet
    unloaded: list[str] = field(default_factory=list)  # nodes that we have drained, until Slurm is restarted
    loaded: list[str] = field(default_factory=list)  # nodes that we have drained, and that can return to service
    live: LiveNodes | None = None

    def apply(self, changes: Iterable[FileChange]) -> None:
        """The nodes are drained first, so that no job can start between the edit and the restart."""
        if self.live and self.changing:
            drained = self.live.drain(self.changing)
            for node, kinds in self.changing.items():
                if jobs := self.live.holders(node, kinds):
                    self.live.resume(drained)
                    raise MisoError(f"Slurm's files were not edited, because {_jobs(jobs)} just started on {node}.")
        apply_all(changes)
        if self.live:
            self.live.resume(self.loaded)


class GresPlanner:
    def __init__(self, slurm_conf: Path, hooks: Path, read_inventory: Callable[[str], Inventory]) -> None:
        self._slurm_conf = slurm_conf
        self.present = GresFiles.read(slurm_conf)
        self._own = GresFiles(
            *(without_our_edits(slurm_conf.with_name(it), hooks) for it in (slurm_conf.name, "gres.conf"))
        )
        self._read_inventory = read_inventory
        self.layouts = {node: it for node in self.present.gres_of if (it := self._layout_of(node))}

    def _layout_of(self, node: str) -> MigGres:
        return self.present.layout(node) if counts_of(self.present.gres_of[node], "mig") else MigGres()

    def for_managed(
        self, node: str, indexes: list[int], count: int, pooled: Collection[int] = ()
    ) -> tuple[MigGres, list[str]]:
        """The layout for a node's managed GPUs, and advice. `count` serves where the GPUs have no device files."""
        inventory, present = self._read_inventory(node), self.layouts.get(node, MigGres())
        if node not in self.present.gres_of:
            raise MisoError(f"{self._slurm_conf} has no NodeName line for it.")
        kept, advice = self.still_in_mig_mode(node, except_for=indexes)
        listed = {minor_in(file): file for file in self._own.gpu_files(node)}
        cards = [card for card in inventory if card.index in indexes]
        if not pooled and not any(card.device or card.minor in listed for card in cards):
            is_known = len(cards) == len(indexes) or not self.present.gpus(node)
            if is_known and not (indexes and present.gpus):
                return MigGres(kept.gpus, 0 if kept else count), advice
        for card in (it for it in cards if not it.slices):
            raise MisoError(f"GPU {card.index} does not support MIG. Remove it from the configuration.")
        if len(cards) < len(indexes) or not all(card.tokens for card in cards):
            raise MisoError(
                f"it has not reported the device files of GPU {', '.join(map(str, indexes))}. "
                "Give it the same configuration, and run `slurm-miso install --role node` there."
            )
        for card in (it for it in cards if it.mig and it.index in pooled):
            if any(gpu.index == card.index for gpu in present.dedicated):
                raise MisoError(
                    f"GPU {card.index} cannot join the pool while it is in MIG mode. "
                    f"Run `slurm-miso node disable-mig --gpu {card.index}` there."
                )
        gpus = [TypedGpu(it.index, listed.get(it.minor, it.device), it.tokens, it.index in pooled) for it in cards]
        layout = MigGres(tuple(sorted([*kept.gpus, *gpus], key=lambda gpu: gpu.index)))
        own = self._own
        if returned := self._returned(node, layout):
            own = offer(GresFiles.read(self._slurm_conf, own.texts()), {node: returned})
        takes_more = removal_for(own, node, layout, inventory).types.keys() - {it.device for it in present.dedicated}
        dedicated = [it.index for it in layout.dedicated]
        if takes_more and (problem := misdirection(self.present.conf, inventory, dedicated)):
            raise MisoError(problem)
        lends_more = set(pooled) - {it.index for it in present.gpus if it.is_pooled}
        if lends_more and (problem := pool_misdirection(own, node, inventory)):
            raise MisoError(problem)
        return layout, advice

    def still_in_mig_mode(self, node: str, except_for: Iterable[int] = ()) -> tuple[MigGres, list[str]]:
        """The node's dedicated GPUs that cannot go back to `gpu` yet, and advice."""
        whole = {card.index for card in self._read_inventory(node) if not card.mig} | set(except_for)
        gpus = tuple(gpu for gpu in self.layouts.get(node, MigGres()).dedicated if gpu.index not in whole)
        step = "GPU {} of {} stays out of Gres=gpu while it is in MIG mode. Run `slurm-miso node disable-mig` there."
        return MigGres(gpus), [step.format(gpu.index, node) for gpu in gpus]

    def plan(self, wanted: Mapping[str, MigGres], live: LiveNodes | None, *, unchecked: bool = False) -> GresPlan:
        """A change that could kill a job is made only if `live` shows that it will not, or with `unchecked`."""
        plan, layouts = GresPlan(live=live), self.layouts | dict(wanted)
        proposed = GresFiles.read(self._slurm_conf, self._texts(layouts))
        for node in sorted(layouts):
            kinds, running = _differences(self.present, proposed, node), live.nodes.get(node) if live else None
            unloaded = _unloaded(self.present, node, running.gres) if running else set()
            if live and (jobs := live.holders(node, unloaded)):
                plan.dangers.append(
                    f"Do not restart or reconfigure Slurm yet: slurm.conf gives {node} other GRES than Slurm runs "
                    f"with, so that would kill {_jobs(jobs)}. Undo that edit, or {how_to_drain(node)} and wait."
                )
            if kinds and not unchecked and (obstacle := _obstacle(live, node, kinds)):
                plan.left.append(f"{node} is left as it is: {obstacle}")
                layouts[node] = self.layouts.get(node, MigGres())
            elif kinds:
                plan.changing[node] = kinds
            elif running and running.is_drained_by_us:
                (plan.unloaded if unloaded or not running.has_registered else plan.loaded).append(node)
        plan.texts = self._texts(layouts)
        result = GresFiles.read(self._slurm_conf, plan.texts)
        for node in layouts.keys() - plan.changing.keys():
            if _differences(self.present, result, node):
                raise MisoError(
                    f"the GRES of {node} in slurm.conf or gres.conf no longer match what slurm-miso wrote, and cannot "
                    "be repaired now. Run this again on the controller when no job has a GPU or a slice on that node."
                )
        return plan

    def _texts(self, layouts: Mapping[str, MigGres]) -> dict[Path, str]:
        inventories = {node: self._read_inventory(node) for node in layouts}
        returned = {node: self._returned(node, layouts[node]) for node in self.layouts}
        files = offer(GresFiles.read(self._slurm_conf, self._own.texts()), returned)
        dedicate(files, layouts, inventories)
        return files.texts()

    def _returned(self, node: str, layout: MigGres) -> dict[str, str]:
        """The device file and product name of each GPU that is dedicated now, and is not in this layout."""
        names, staying = {it.index: it.name for it in self._read_inventory(node)}, {it.index for it in layout.dedicated}
        present = self.layouts.get(node, MigGres()).dedicated
        return {it.device: names.get(it.index, "") for it in present if it.index not in staying}


def misdirection(conf: ConfFile, inventory: Inventory, indexes: list[int]) -> str:
    """Why whole-GPU jobs would be pointed at a managed GPU, or an empty string.

    Without cgroups, CUDA_VISIBLE_DEVICES holds positions in gres.conf, which CUDA takes for the node's own indexes.
    """
    last = [card.index for card in inventory][len(inventory) - len(indexes) :]
    if _constrains_devices(conf) or indexes == last:
        return ""
    return (
        "without task/cgroup and ConstrainDevices=yes, Slurm would point other jobs at a managed GPU. "
        f"Turn those on, or manage the node's last GPUs instead: {last} under [gpus]."
    )


def pool_misdirection(files: GresFiles, node: str, inventory: Inventory) -> str:
    """Why a whole-GPU job could be pointed at a card that Slurm has given to a lease, or an empty string."""
    order = files.gpu_minors(node)  # if there is none, `dedicate` writes the right one
    if not inventory or _constrains_devices(files.conf) or order == [it.minor for it in inventory][: len(order)]:
        return ""
    return (
        "gres.conf does not list its GPUs in the order of nvidia-smi, so Slurm could point a job at a borrowed GPU. "
        f"Turn on task/cgroup and ConstrainDevices=yes, or write File={file_list([it.device for it in inventory])}."
    )


def _constrains_devices(conf: ConfFile) -> bool:
    constrains = ConfFile(conf.path.with_name("cgroup.conf")).value("ConstrainDevices").lower()
    return constrains in ("yes", "true", "up", "1") and "cgroup" in conf.value("TaskPlugin").lower()


def _differences(before: GresFiles, after: GresFiles, node: str) -> set[str]:
    """A `mig` GRES that is only a count can change under running jobs."""
    gpus, mig = zip(
        *(((it.gpus(node), set(it.gpu_files(node))), it.layout(node).gpus) for it in (before, after)), strict=True
    )
    return {kind for kind, (old, new) in (("gpu", gpus), ("mig", mig)) if old != new}


def _unloaded(files: GresFiles, node: str, running: str) -> set[str]:
    """Which GRES the files give the node differently from the running controller."""
    typed = [{it for it in counts_of(gres, "mig").items() if it[0]} for gres in (files.gres_of.get(node, ""), running)]
    differs = {"gpu": sum(files.gpus(node).values()) != sum(counts_of(running, "gpu").values())}
    return {kind for kind, is_different in (differs | {"mig": typed[0] != typed[1]}).items() if is_different}


def _obstacle(live: LiveNodes | None, node: str, kinds: set[str]) -> str:
    if not live:
        return "only the controller changes a node's GRES."
    if live.error:
        return f"its jobs cannot be checked, since {live.error}. Run this again when slurmctld answers."
    if jobs := live.holders(node, kinds):
        return f"changing its GRES would kill {_jobs(jobs)}. Wait, or {how_to_drain(node)}. Then run this again."
    return ""


def how_to_drain(node: str) -> str:
    return f"drain with `scontrol update NodeName={node} State=DRAIN Reason={OUR_REASON}`"


def _jobs(ids: list[str]) -> str:
    more = f" and {len(ids) - _JOBS_NAMED} more" * (len(ids) > _JOBS_NAMED)
    return f"job{'s' * (len(ids) > 1)} {', '.join(ids[:_JOBS_NAMED])}{more}"

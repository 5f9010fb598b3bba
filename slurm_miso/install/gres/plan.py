"""Decides which nodes' GRES can change now, and changes them so that the next restart of Slurm kills no job.

When Slurm starts with another number of a GRES that names files, it kills each job that holds that GRES on the node.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.install.changes import FileChange, apply_all
from slurm_miso.install.gpus.inventory import Card, Inventory
from slurm_miso.install.gres.edits import write_layouts
from slurm_miso.install.gres.layout import GresFiles, MigGres, TypedGpu
from slurm_miso.install.gres.live_nodes import OUR_REASON, LiveNodes
from slurm_miso.install.gres.misdirection import misdirection, pool_misdirection
from slurm_miso.install.gres.whole_gpus import change_for
from slurm_miso.install.slurm_files.fragments import including_its_fragment
from slurm_miso.install.slurm_files.undo import without_our_edits
from slurm_miso.node import refusals
from slurm_miso.slurm.gres_syntax import counts_of, minor_in

_JOBS_NAMED = 10
_DEFAULTS = Config(spool="")


@dataclass
class GresPlan:
    texts: dict[Path, str] = field(default_factory=dict)  # the site's files, with no edits of ours but those to GRES
    changing: dict[str, set[str]] = field(default_factory=dict)  # for each node, which of `gpu` and `mig` change
    left: list[str] = field(default_factory=list)  # what to do about each node that is left for a later run
    dangers: list[str] = field(default_factory=list)  # why Slurm must not be restarted yet
    repaired_dangers: list[str] = field(default_factory=list)  # the same, but the planned edits remove these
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
    def __init__(
        self,
        slurm_conf: Path,
        hooks: Path,
        read_inventory: Callable[[str], Inventory],
        config: Config = _DEFAULTS,
        *,
        as_fragments: bool = False,
    ) -> None:
        self._slurm_conf, self._read_inventory, self._config = slurm_conf, read_inventory, config
        self.present = GresFiles.read(slurm_conf)
        gres_conf = slurm_conf.with_name("gres.conf")
        own = [without_our_edits(slurm_conf, hooks), without_our_edits(gres_conf, hooks)]
        self._own = GresFiles(*map(including_its_fragment, own)) if as_fragments else GresFiles(*own)
        with_mig = [node for node, gres in self.present.gres_of.items() if counts_of(gres, "mig")]
        self.layouts = {node: self.present.layout(node) for node in with_mig}

    def present_layout(self, node: str) -> MigGres:
        return self.layouts.get(node, MigGres())

    def for_managed(self, node: str, indexes: list[int], pooled: Collection[int] = ()) -> tuple[MigGres, list[str]]:
        """The layout for a node's managed GPUs, and advice. Raises MisoError if the node must be left as it is."""
        if node not in self.present.gres_of:
            raise MisoError(f"{self._slurm_conf} has no NodeName line for it.")
        kept, advice = self.still_in_mig_mode(node, except_for=indexes)
        if not indexes:
            return kept, advice
        listed = {minor_in(file): file for file in self._own.gpu_files(node)}
        gpus = list(kept.gpus)
        for card in self._managed_cards(node, indexes, pooled):
            device = listed.get(card.minor, card.device)
            gpus.append(TypedGpu(card.index, device, card.tokens, is_pooled=card.index in pooled))
        layout = MigGres(tuple(sorted(gpus, key=lambda gpu: gpu.index)))
        self._require_safe(node, layout)
        return layout, advice

    def _managed_cards(self, node: str, indexes: list[int], pooled: Collection[int]) -> list[Card]:
        cards = [card for card in self._read_inventory(node) if card.index in indexes]
        for card in cards:
            if not card.slices:
                raise MisoError(f"GPU {card.index} does not support MIG. Remove it from the configuration.")
        if len(cards) < len(indexes) or not all(card.tokens for card in cards):
            raise MisoError(
                f"it has not reported the device files of GPU {', '.join(map(str, indexes))}. "
                "Give it the same configuration, and run `slurm-miso install --role node` there."
            )
        dedicated = _indexes(self.present_layout(node).dedicated)
        for card in cards:
            if card.mig and card.index in pooled and card.index in dedicated:
                raise MisoError(
                    f"GPU {card.index} cannot join the pool while it is in MIG mode. "
                    f"Run `slurm-miso node disable-mig --gpu {card.index}` there."
                )
        return cards

    def _require_safe(self, node: str, layout: MigGres) -> None:
        """Only a GPU that is new to its table is refused. `doctor` reports on those that the node already has."""
        inventory, present = self._read_inventory(node), self.present_layout(node)
        leaving = change_for(self._own, node, layout, inventory).leaving  # raises if the site's files are unclear
        pooled, dedicated = _indexes(layout.pooled), _indexes(layout.dedicated)
        newly_pooled, newly_dedicated = pooled - _indexes(present.pooled), dedicated - _indexes(present.dedicated)
        problems = [
            refusals.for_reset(self._config, it.index, it.reset) for it in inventory if it.index in newly_pooled
        ]
        if newly_pooled or newly_dedicated:
            whole = sum(self._own.gpus(node).values()) - len(leaving)
            counts = {"whole": whole, "pooled": len(pooled), "dedicated": len(dedicated)}
            problems.append(refusals.for_mixing(self._config, self.present.conf, **counts))
        if newly_dedicated and self._own.gpus(node):
            problems.append(misdirection(self.present.conf, inventory, sorted(dedicated)))
        if newly_pooled:
            problems.append(pool_misdirection(self._own, node, inventory))
        if not present and self.present.detects_with_nvml(node) and not self._config.may_turn_off_autodetect:
            problems.append(
                f"AutoDetect={self.present.autodetect(node)} counts slices as GPUs, and without it Slurm records no "
                "gres/gpumem or gres/gpuutil for any job on the node, and ignores --gpu-freq. "
                "To accept that, set may_turn_off_autodetect = true."
            )
        if problem := next(filter(None, problems), ""):
            raise MisoError(problem)

    def still_in_mig_mode(self, node: str, except_for: Iterable[int] = ()) -> tuple[MigGres, list[str]]:
        """The node's dedicated GPUs that cannot go back to `gpu` yet, and advice."""
        may_leave = {card.index for card in self._read_inventory(node) if not card.mig} | set(except_for)
        gpus = tuple(
            gpu
            for gpu in self.present_layout(node).dedicated
            if gpu.index not in may_leave and self._own.offers(node, gpu.device)
        )
        step = "GPU {} of {} stays out of Gres=gpu while it is in MIG mode. Run `slurm-miso node disable-mig` there."
        return MigGres(gpus), [step.format(gpu.index, node) for gpu in gpus]

    def plan(self, wanted: Mapping[str, MigGres], live: LiveNodes | None, *, unchecked: bool = False) -> GresPlan:
        """A change that could kill a job is made only if `live` shows that it will not, or with `unchecked`."""
        plan, layouts = GresPlan(live=live), self.layouts | dict(wanted)
        proposed = GresFiles.read(self._slurm_conf, self._texts(layouts))
        restored = {node for node in layouts if live and self._restores(live, proposed, node)}
        for node in sorted(layouts):
            if live and node in restored:
                plan.repaired_dangers += self._dangers(live, node)
                continue
            if live:
                plan.dangers += self._dangers(live, node)
            kinds = _differences(self.present, proposed, node)
            if kinds == {"mig"} and live and self._has_only_lost_counts(live, proposed, node):
                plan.changing[node] = set()  # no job is in the way: each holds the very GRES that returns
                continue
            obstacle = _obstacle(live, node, kinds) if kinds and not unchecked else ""
            if obstacle:
                plan.left.append(f"{node} is left as it is: {obstacle}")
                layouts[node] = self.present_layout(node)
            elif kinds:
                plan.changing[node] = kinds
            elif live and node in live.nodes and live.nodes[node].is_drained_by_us:
                if live.nodes[node].runs_with(self.present.gres_of.get(node, "")):
                    plan.loaded.append(node)
                else:
                    plan.unloaded.append(node)
        plan.texts = self._texts(layouts)
        self._require_unchanged(layouts.keys() - plan.changing.keys() - restored, plan.texts, live)
        return plan

    def _restores(self, live: LiveNodes, proposed: GresFiles, node: str) -> bool:
        """Whether our lines were overwritten, and Slurm still runs with them. Writing them again then harms no job."""
        has_our_lines = counts_of(self.present.gres_of.get(node, ""), "mig") and self.present.layout(node)
        if has_our_lines or not proposed.layout(node) or node not in live.nodes:
            return False
        return live.nodes[node].runs_with(proposed.gres_of[node])

    def _has_only_lost_counts(self, live: LiveNodes, proposed: GresFiles, node: str) -> bool:
        """Whether Slurm runs with a slurm.conf that has no `mig` for the node, although gres.conf still has."""
        if node not in live.nodes or counts_of(live.nodes[node].gres, "mig"):
            return False
        return self.present.layout(node) == proposed.layout(node)

    def _dangers(self, live: LiveNodes, node: str) -> list[str]:
        if node not in live.nodes:
            return []
        jobs = live.holders(node, live.nodes[node].differences_from(self.present.gres_of.get(node, "")))
        if not jobs:
            return []
        return [
            f"Do not restart or reconfigure Slurm yet: slurm.conf gives {node} other GRES than Slurm runs "
            f"with, so that would kill {_jobs(jobs)}. Undo that edit, or {how_to_drain(node)} and wait."
        ]

    def _require_unchanged(self, nodes: Iterable[str], texts: Mapping[Path, str], live: LiveNodes | None) -> None:
        result = GresFiles.read(self._slurm_conf, texts)
        remedy = "Run this again on the controller when no job has a GPU or a slice on that node."
        if not live:  # this run repairs nothing, however long the administrator waits
            remedy = "First run `slurm-miso install --edit-slurm` on the controller, and follow its steps."
        for node in nodes:
            if _differences(self.present, result, node):
                raise MisoError(
                    f"the GRES of {node} in slurm.conf or gres.conf no longer match what slurm-miso wrote, and cannot "
                    f"be repaired now. {remedy}"
                )

    def _texts(self, layouts: Mapping[str, MigGres]) -> dict[Path, str]:
        files = GresFiles.read(self._slurm_conf, self._own.texts())
        write_layouts(files, layouts, {node: self._read_inventory(node) for node in layouts})
        return files.texts()


def _indexes(gpus: Iterable[TypedGpu]) -> set[int]:
    return {gpu.index for gpu in gpus}


def _differences(before: GresFiles, after: GresFiles, node: str) -> set[str]:
    """Which of `gpu` and `mig` change on the node."""
    kinds = set()
    if before.gpus(node) != after.gpus(node) or before.gpu_files(node).keys() != after.gpu_files(node).keys():
        kinds.add("gpu")
    counts = [counts_of(files.gres_of.get(node, ""), "mig") for files in (before, after)]
    if before.layout(node) != after.layout(node) or counts[0] != counts[1]:
        kinds.add("mig")
    return kinds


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
    if len(ids) == 1:
        return f"job {ids[0]}"
    named = f"jobs {', '.join(ids[:_JOBS_NAMED])}"
    return f"{named} and {len(ids) - _JOBS_NAMED} more" if len(ids) > _JOBS_NAMED else named

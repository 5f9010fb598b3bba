"""How slurm.conf and gres.conf describe a node's GPUs, and the edits that give some of them a `mig` type."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby

from slurm_miso.errors import MisoError
from slurm_miso.install.gpus.inventory import Inventory
from slurm_miso.install.slurm_files.undo import TOOK, UNDETECTED
from slurm_miso.model.cluster import mig_type_of
from slurm_miso.slurm.conf_files import TAKEN, Line, code_for, entries_of, nodes_of, with_value
from slurm_miso.slurm.gres_conf import GresConf
from slurm_miso.slurm.gres_syntax import counts_of, entry_for, file_list, files_of, minor_in, with_counts


@dataclass(frozen=True)
class TypedGpu:
    """A GPU that has a `mig` type of its own."""

    index: int
    device: str
    tokens: tuple[str, ...]
    is_pooled: bool = False  # whether it is also a `gpu`; if not, it is dedicated


@dataclass(frozen=True)
class MigGres:
    """A node's `mig` GRES. It is only a count where the GPUs have no device files."""

    gpus: tuple[TypedGpu, ...] = ()
    count: int = 0

    @property
    def dedicated(self) -> tuple[TypedGpu, ...]:
        return tuple(gpu for gpu in self.gpus if not gpu.is_pooled)

    @property
    def has_pool(self) -> bool:
        return any(gpu.is_pooled for gpu in self.gpus)

    @property
    def counts(self) -> dict[str, int]:
        return {mig_type_of(gpu.index): len(gpu.tokens) for gpu in self.gpus} or {"": self.count} if self else {}

    def __bool__(self) -> bool:
        return bool(self.gpus or self.count)


class GresFiles(GresConf):
    """Also reads the `mig` GRES that slurm-miso has written."""

    def layout(self, node: str) -> MigGres:
        tokens: dict[tuple[int, str], list[str]] = {}
        for pairs in (line.pairs for line in self.lines_for(node, "mig")):
            device, _, token = pairs.get("multiplefiles", "").partition(",")
            if token and (index := re.fullmatch(r"g(\d+)", pairs.get("type", ""))):
                tokens.setdefault((int(index[1]), device), []).append(token)
        whole = self.gpu_files(node)
        gpus = tuple(TypedGpu(*gpu, tuple(own), gpu[1] in whole) for gpu, own in sorted(tokens.items()))
        return MigGres(gpus, 0 if gpus else sum(counts_of(self.gres_of.get(node, ""), "mig").values()))


@dataclass(frozen=True)
class GpuRemoval:
    """What must leave a node's `gpu` GRES."""

    types: Mapping[str, str]  # the type that slurm.conf gives each device file
    others: Mapping[str, str]  # likewise for the other GPUs, if gres.conf left them to AutoDetect


def removal_for(files: GresFiles, node: str, layout: MigGres, inventory: Inventory) -> GpuRemoval:
    """Raises MisoError if the files do not say which of the node's GPUs are which."""
    devices, listed, counts = [gpu.device for gpu in layout.dedicated], files.gpu_files(node), files.gpus(node)
    for line in files.lines_for(node):
        value = line.pairs.get("multiplefiles") or (
            line.pairs.get("name") in ("mps", "shard") and line.pairs.get("file")
        )
        if value and set(devices) & set(files_of(value)):
            raise MisoError(f"{line} also uses a managed GPU. Take that GPU out of the line.")
    for gpu in layout.gpus:
        if gpu.is_pooled and not (gpu.device in listed or (counts and not listed)):
            raise MisoError(
                f"GPU {gpu.index} is under [pool], but Slurm does not offer {gpu.device} as gres/gpu. "
                "Add it to gres.conf and the node's Gres=, or list it under [gpus]."
            )
    if not (layout.gpus and counts):
        return GpuRemoval({}, {})
    if listed:
        types = {file: _type_among(counts, line.pairs.get("type", ""), line) for file, line in listed.items()}
        return GpuRemoval({file: types[file] for file in devices if file in types}, {})
    if files.autodetect(node) == "off":
        raise MisoError(f"{files.gres.path} names no file for its GPUs. Give all machines one gres.conf that does.")
    if sum(counts.values()) != len(inventory) or not all(card.device for card in inventory):
        raise MisoError(
            f"slurm.conf gives it {sum(counts.values())} GPUs and it has reported {len(inventory)}, "
            "so it is not clear which ones AutoDetect finds. Name them with File= in gres.conf."
        )
    types = {card.device: _type_among(counts, card.name, f"GPU {card.index}") for card in inventory}
    return GpuRemoval({file: types[file] for file in devices}, {it: types[it] for it in types if it not in devices})


def _type_among(counts: Mapping[str, int], name: str, source: object) -> str:
    """As in Slurm, a type matches any name that contains it."""
    matching = [kind for kind in counts if kind.lower() in name.lower().replace(" ", "_")]
    if not matching and len(counts) > 1:
        raise MisoError(f"the type of {source} is none of those in the node's Gres=.")
    return max(matching or counts, key=len)


def dedicate(files: GresFiles, layouts: Mapping[str, MigGres], inventories: Mapping[str, Inventory]) -> None:
    """Edit the site's own files, which must not hold our edits yet, so that each node has its layout."""
    # A site's own lines for `mig` stay in force, unless they are only a count and the GPUs have device files.
    layouts = {
        node: layout
        for node, layout in layouts.items()
        if layout and not files.layout(node).gpus and (layout.gpus or not files.lines_for(node, "mig"))
    }
    removals = {node: removal_for(files, node, it, inventories.get(node, ())) for node, it in layouts.items()}
    undetected = {node for node, it in layouts.items() if _must_not_detect(files, node, it, inventories.get(node, ()))}
    positions = {node: _link_positions(files, node, removal) for node, removal in removals.items()}

    def node_line(line: Line, node: str) -> tuple[str, str]:
        if node not in layouts:
            return line.code, ""
        taken = Counter(removals[node].types.values())
        gres = with_counts(files.gres_of[node], "gpu", Counter(files.gpus(node)) - taken)
        took = ",".join(entry_for("gpu", kind, count) for kind, count in taken.items())
        return with_value(line.code, "Gres", with_counts(gres, "mig", layouts[node].counts)), took and TOOK + took

    def gres_line(line: Line, node: str) -> tuple[str, str]:
        code, comment = line.code, ""
        if node in undetected and "autodetect" in line.pairs:
            code, comment = with_value(code, "AutoDetect", "off"), f"{TOOK}AutoDetect"
        name = line.pairs.get("name", "").lower()
        if node in layouts and name == "mig":
            return TAKEN + line.code, ""
        if node not in layouts or name != "gpu" or not removals[node].types:
            return code, comment
        named = files_of(line.pairs.get("file", ""))
        left = [file for file in named if file not in removals[node].types]
        if not left:
            return TAKEN + line.code, ""
        if left != named:
            code = with_value(
                with_value(code, "File", file_list(left)), "Count", str(len(left)) * ("count" in line.pairs)
            )
            comment += TOOK + file_list([file for file in named if file not in left])
        links = [link for at, link in enumerate(entries_of(line.pairs.get("links", ""))) if at not in positions[node]]
        return with_value(code, "Links", ",".join(links)), comment

    for line in files.conf.node_lines():
        if texts := _by_node(line, nodes_of(line), node_line):
            line.replace(*texts)
    own_switch = set()  # the nodes that have an AutoDetect of their own, which stays in force
    for line in (it for it in files.gres.lines if {"name", "nodename"} & it.pairs.keys()):
        name = line.pairs.get("name", "").lower()
        nodes = nodes_of(line) or [node for node, gres in files.gres_of.items() if counts_of(gres, name)]
        if "autodetect" in line.pairs:
            own_switch |= {node for node in nodes_of(line) if not gres_line(line, node)[0].startswith(TAKEN)}
        if texts := _by_node(line, nodes, gres_line):
            line.replace(*texts)

    for node, layout in layouts.items():
        if node in undetected - own_switch:
            files.gres.add(f"NodeName={node} AutoDetect=off{UNDETECTED}")
        # A pool's files stay in the order of the bus, which is how AutoDetect numbered them.
        others = list(removals[node].others) if layout.has_pool else sorted(removals[node].others)
        for kind, run in groupby(others, removals[node].others.get):
            files.gres.add(f"{_gpu_line(node, kind or '', list(run))}{UNDETECTED}")
        for gpu in layout.gpus:
            for token in gpu.tokens:
                files.gres.add(
                    f"NodeName={node} Name=mig Type={mig_type_of(gpu.index)} MultipleFiles={gpu.device},{token}"
                )
    counted = sorted((it.count, node) for node, it in layouts.items() if it.count)
    for count, alike in groupby(counted, lambda pair: pair[0]):
        files.gres.add(f"NodeName={','.join(node for _, node in alike)} Name=mig Count={count} Flags=CountOnly")


def _must_not_detect(files: GresFiles, node: str, layout: MigGres, inventory: Inventory) -> bool:
    """NVML would count slices as GPUs. Any detection reorders the GPUs, and a lease's prolog must know their order."""
    minors = [card.minor for card in inventory]
    is_ambiguous = layout.has_pool and minors != sorted(minors) and files.autodetect(node) != "off"
    return is_ambiguous or (bool(layout.gpus) and files.autodetect(node) == "nvml")


def offer(files: GresFiles, devices_of: Mapping[str, Mapping[str, str]]) -> GresFiles:
    """The site's own files, with these devices as GPUs for good. Each device comes with its product name.

    This is for a GPU that was taken out by hand, as an earlier release asked, so that no record says what it was.
    """
    added: dict[str, Counter[str]] = {}
    lines = []
    for node, devices in devices_of.items():
        listed = files.gpu_files(node)
        if listed or not files.gpus(node):  # otherwise AutoDetect finds them
            for device in sorted(devices.keys() - listed.keys()):
                kind = _type_among(files.gpus(node) or {"": 0}, devices[device], device)
                added.setdefault(node, Counter())[kind] += 1
                lines.append(_gpu_line(node, kind, [device]))

    def node_line(line: Line, node: str) -> tuple[str, str]:
        if node not in added:
            return line.code, ""
        gres = with_counts(files.gres_of[node], "gpu", Counter(files.gpus(node)) + added[node])
        return with_value(line.code, "Gres", gres), ""

    for line in files.conf.node_lines():
        if codes := _by_node(line, nodes_of(line), node_line):
            line.text = "".join(f"{text}\n" for text in [*re.findall("#.*", line.text), *codes])
    for code in lines:
        files.gres.add(code, marker="")
    types = files.conf.value("GresTypes")
    if lines and "gpu" not in types.split(","):
        if setting := files.conf.line_with("GresTypes"):
            setting.text = with_value(setting.code, "GresTypes", f"{types},gpu") + "\n"
        else:
            files.conf.add("GresTypes=gpu", marker="")
    return GresFiles.read(files.conf.path, files.texts())


def _gpu_line(node: str, kind: str, devices: list[str]) -> str:
    return f"NodeName={node} Name=gpu{f' Type={kind}' * bool(kind)} File={file_list(devices)}"


def _link_positions(files: GresFiles, node: str, removal: GpuRemoval) -> set[int]:
    """Where the departing GPUs are in each list of Links. A GPU's own place in its list holds -1."""
    listed = files.gpu_files(node)
    by_minor = sorted(listed, key=lambda file: minor_in(file) or 0)
    links = {file: entries_of(listed[file].pairs.get("links", "")) for file in removal.types if file in listed}
    return {own.index("-1") if "-1" in own else by_minor.index(file) for file, own in links.items()}


def _by_node(line: Line, nodes: Iterable[str], edit: Callable[[Line, str], tuple[str, str]]) -> list[str]:
    """The lines that replace this one, if `edit` changes its code for any node. The nodes keep their order."""
    runs = [(edited, list(run)) for edited, run in groupby(nodes, lambda node: edit(line, node))]
    if all(edited == (line.code, "") for edited, _ in runs):
        return []
    try:
        return [
            TAKEN * code.startswith(TAKEN) + code_for(code.removeprefix(TAKEN), run) + comment
            for (code, comment), run in runs
        ]
    except ValueError as error:
        raise MisoError(f"{line}: {error}.") from error

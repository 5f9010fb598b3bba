"""The edits to slurm.conf and gres.conf that give GPUs a `mig` type."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby

from slurm_miso.errors import MisoError
from slurm_miso.install.gpus.inventory import Inventory
from slurm_miso.install.gres.layout import GresFiles, MigGres
from slurm_miso.install.gres.whole_gpus import GpuChange, change_for
from slurm_miso.install.slurm_files.undo import TOOK, UNDETECTED
from slurm_miso.model.cluster import mig_type_of
from slurm_miso.slurm.conf_files import TAKEN, Line, code_for, entries_of, nodes_of, with_value
from slurm_miso.slurm.gres_syntax import counts_of, entry_for, file_list, files_of, minor_in, with_counts


@dataclass(frozen=True)
class _Edited:
    """What a line becomes for one node."""

    code: str
    comment: str = ""  # what we took out of the line, for `uninstall` to put back
    is_taken: bool = False  # the whole line is commented out


@dataclass(frozen=True)
class _NodeEdit:
    layout: MigGres
    gres: str  # the node's Gres=, as the site has it
    change: GpuChange
    stops_detection: bool
    link_positions: set[int]  # where the leaving GPUs are in each list of Links

    def node_line(self, line: Line) -> _Edited:
        leaving = Counter(self.change.leaving.values())
        gres = with_counts(self.gres, "gpu", Counter(counts_of(self.gres, "gpu")) - leaving)
        code = with_value(line.code, "Gres", with_counts(gres, "mig", self.layout.counts))
        took = ",".join(entry_for("gpu", kind, count) for kind, count in leaving.items())
        return _Edited(code, TOOK + took if took else "")

    def gres_line(self, line: Line) -> _Edited:
        name = line.pairs.get("name", "").lower()
        if name == "mig":  # the site's own, which names no device file
            return _Edited(line.code, is_taken=True)
        code, comment = line.code, ""
        if self.stops_detection and "autodetect" in line.pairs:
            code, comment = with_value(code, "AutoDetect", "off"), f"{TOOK}AutoDetect"
        if name != "gpu" or not self.change.leaving:
            return _Edited(code, comment)

        named = files_of(line.pairs.get("file", ""))
        staying = [file for file in named if file not in self.change.leaving]
        if not staying:
            return _Edited(line.code, is_taken=True)
        if staying != named:
            code = with_value(code, "File", file_list(staying))
            if "count" in line.pairs:
                code = with_value(code, "Count", str(len(staying)))
            comment += TOOK + file_list([file for file in named if file not in staying])
        links = entries_of(line.pairs.get("links", ""))
        links = [link for position, link in enumerate(links) if position not in self.link_positions]
        return _Edited(with_value(code, "Links", ",".join(links)), comment)


def write_layouts(files: GresFiles, layouts: Mapping[str, MigGres], inventories: Mapping[str, Inventory]) -> None:
    """Edit the site's own files, which must not hold our edits yet, so that each node has its layout.

    A node for which the site itself has written `mig` lines with device files keeps those.
    """
    edits = {
        node: _edit_for(files, node, layout, inventories.get(node, ()))
        for node, layout in layouts.items()
        if layout and not files.layout(node)
    }
    for line in files.conf.node_lines():
        _edit_by_node(line, nodes_of(line), edits, _NodeEdit.node_line)
    with_own_switch = _nodes_that_keep_an_autodetect_line(files, edits)
    for line in files.gres.lines:
        if "name" in line.pairs or "nodename" in line.pairs:
            _edit_by_node(line, _nodes_served_by(files, line), edits, _NodeEdit.gres_line)
    for node, edit in edits.items():
        if edit.stops_detection and node not in with_own_switch:
            files.gres.add(f"NodeName={node} AutoDetect=off{UNDETECTED}")
        for code in [*_gpu_lines(node, edit), *_mig_lines(node, edit.layout)]:
            files.gres.add(code)


def _edit_for(files: GresFiles, node: str, layout: MigGres, inventory: Inventory) -> _NodeEdit:
    change = change_for(files, node, layout, inventory)
    return _NodeEdit(
        layout=layout,
        gres=files.gres_of.get(node, ""),
        change=change,
        stops_detection=_must_not_detect(files, node, layout, inventory),
        link_positions=_link_positions(files, node, change),
    )


def _must_not_detect(files: GresFiles, node: str, layout: MigGres, inventory: Inventory) -> bool:
    """NVML would count slices as GPUs. Any detection reorders the GPUs, and a lease's prolog must know their order."""
    if files.detects_with_nvml(node):
        return True
    minors = [card.minor for card in inventory]
    return bool(layout.pooled) and minors != sorted(minors) and files.autodetect(node) != "off"


def _link_positions(files: GresFiles, node: str, change: GpuChange) -> set[int]:
    """A GPU's own place in its list holds -1."""
    listed = files.gpu_files(node)
    by_minor = sorted(listed, key=lambda file: minor_in(file) or 0)
    positions = set()
    for file in change.leaving.keys() & listed.keys():
        links = entries_of(listed[file].pairs.get("links", ""))
        positions.add(links.index("-1") if "-1" in links else by_minor.index(file))
    return positions


def _nodes_that_keep_an_autodetect_line(files: GresFiles, edits: Mapping[str, _NodeEdit]) -> set[str]:
    lines = [line for line in files.gres.lines if "autodetect" in line.pairs]
    return {
        node for line in lines for node in nodes_of(line) if node in edits and not edits[node].gres_line(line).is_taken
    }


def _nodes_served_by(files: GresFiles, line: Line) -> Iterable[str]:
    """A line of gres.conf with no NodeName serves every node that has its GRES."""
    name = line.pairs.get("name", "").lower()
    return nodes_of(line) or [node for node, gres in files.gres_of.items() if counts_of(gres, name)]


def _edit_by_node(
    line: Line, nodes: Iterable[str], edits: Mapping[str, _NodeEdit], edit: Callable[[_NodeEdit, Line], _Edited]
) -> None:
    """Split the line where its nodes come to differ. The nodes keep their order."""
    unchanged = _Edited(line.code)

    def edited_for(node: str) -> _Edited:
        return edit(edits[node], line) if node in edits else unchanged

    runs = [(edited, list(run)) for edited, run in groupby(nodes, edited_for)]
    if all(edited == unchanged for edited, _ in runs):
        return
    texts = []
    for edited, run in runs:
        try:
            text = code_for(edited.code, run) + edited.comment
        except ValueError as error:
            raise MisoError(f"{line}: {error}.") from error
        texts.append(TAKEN + text if edited.is_taken else text)
    line.replace(*texts)


def _gpu_lines(node: str, edit: _NodeEdit) -> Iterable[str]:
    """A pool's files stay in the order of the bus, which is how AutoDetect numbered them."""
    types = edit.change.to_name
    devices = list(types) if edit.layout.pooled else sorted(types)
    for kind, run in groupby(devices, types.get):
        typed = f" Type={kind}" if kind else ""
        yield f"NodeName={node} Name=gpu{typed} File={file_list(list(run))}{UNDETECTED}"


def _mig_lines(node: str, layout: MigGres) -> Iterable[str]:
    for gpu in layout.gpus:
        for token in gpu.tokens:
            yield f"NodeName={node} Name=mig Type={mig_type_of(gpu.index)} MultipleFiles={gpu.device},{token}"

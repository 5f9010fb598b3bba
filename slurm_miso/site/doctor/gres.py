"""Checks that Slurm's GRES counts match the managed GPUs, and do not depend on which slices exist."""

import re
from contextlib import suppress

from slurm_miso.model import hostlist
from slurm_miso.site.doctor.context import CheckContext
from slurm_miso.site.doctor.findings import Findings, failed, warning
from slurm_miso.site.doctor.settings import REINSTALL
from slurm_miso.site.slurm_edits import nodes_of
from slurm_miso.site.slurm_files import ConfFile, Line


def counts(context: CheckContext) -> Findings:
    """each node's mig count matches its managed GPUs"""
    if "mig" not in context.settings["GresTypes"].split(","):
        yield failed("GresTypes does not include mig", REINSTALL)
    for node in context.nodes:
        if node not in context.gres_of:
            yield failed(f"Slurm has no node named {node}", f"Correct its name under [gpus] in {context.config_path}.")
            continue
        gpus = [context.reported.get((node, index)) for index in context.config.managed.indexes_on(node)]
        sizes = [gpu.model.whole.compute for gpu in gpus if gpu and gpu.model]
        count = _count(context.gres_of[node], "mig")
        if not count or count < sum(sizes) or (count > sum(sizes) and len(sizes) == len(gpus)):
            yield failed(
                f"{node} has Gres=mig:{count}, but its managed GPUs have {sum(sizes) or 'some'} compute slices",
                f"Give it mig:{sum(sizes)} in slurm.conf and gres.conf, and restart Slurm." if sizes else REINSTALL,
            )
    for line, nodes in _gres_lines(context):
        pairs = line.pairs
        if pairs.get("autodetect", "").lower() in ("nvml", "nvidia"):
            if detected := [node for node in nodes if "nodename" in pairs or not _turns_detection_off(context, node)]:
                yield failed(
                    f"{line} has AutoDetect={pairs['autodetect']}, which counts slices as GPUs, "
                    "so restarting slurmd drains the node",
                    f"Add `NodeName={','.join(detected)} AutoDetect=off`, and name its other GPUs with File=.",
                )
        elif "nvidia-cap" in line.code or (pairs.get("name") == "mig" and "file" in pairs):
            yield failed(
                f"{line} names the device files of slices, which change as jobs start and end", "Remove that line."
            )


def whole_gpus(context: CheckContext) -> Findings:
    """no managed GPU is also offered as gres/gpu"""
    for line, nodes in _gres_lines(context):
        offered = _minors(line) if line.pairs.get("name") in ("gpu", "mps", "shard") else set()
        for node, index in (gpu_id for gpu_id in context.config.managed if gpu_id[0] in nodes):
            minor = context.local_minors.get(index) if node == context.node else None
            fix = "Remove the GPU from that line, and lower the node's gpu count in slurm.conf."
            if minor in offered:
                yield failed(f"GPU {index} of {node}, /dev/nvidia{minor}, is also gres/gpu in {line}", fix)
            elif minor is None and index in offered:
                yield warning(f"GPU {index} of {node} is probably also gres/gpu in {line}; check on {node}", fix)


def _gres_lines(context: CheckContext) -> list[tuple[Line, list[str]]]:
    """The lines of gres.conf that apply to managed nodes, each with the managed nodes that it applies to."""
    lines = ConfFile(context.slurm_conf.with_name("gres.conf")).lines
    named = ((line, set(nodes_of(line))) for line in lines)
    applicable = ((line, [node for node in context.nodes if not names or node in names]) for line, names in named)
    return [(line, nodes) for line, nodes in applicable if nodes]


def _turns_detection_off(context: CheckContext, node: str) -> bool:
    own = (line.pairs for line, nodes in _gres_lines(context) if node in nodes and "nodename" in line.pairs)
    return any(pairs.get("autodetect", "").lower() == "off" for pairs in own)


def _minors(line: Line) -> set[int]:
    with suppress(ValueError):
        names = hostlist.expand(line.pairs.get("file", "").replace("/", "_"))
        return {int(number[1]) for name in names if (number := re.search(r"nvidia(\d+)$", name))}
    return set()


def _count(gres: str, name: str) -> int:
    entries = (entry.split(":") for entry in re.sub(r"\([^)]*\)", "", gres).split(","))
    return sum(int(entry[-1]) if entry[-1].isdecimal() else 1 for entry in entries if entry[0] == name)

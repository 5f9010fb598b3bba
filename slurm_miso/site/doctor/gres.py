"""Checks that what Slurm counts matches the listed GPUs, and does not depend on which slices exist."""

import re
from contextlib import suppress

from slurm_miso.model import hostlist
from slurm_miso.site.doctor.findings import Findings, failed, warning
from slurm_miso.site.doctor.patient import Patient
from slurm_miso.site.doctor.settings import REINSTALL
from slurm_miso.site.slurm_edits import nodes_of
from slurm_miso.site.slurm_files import ConfFile, Line


def counts(patient: Patient) -> Findings:
    """each node's mig count is that of its listed GPUs"""
    if "mig" not in patient.settings["GresTypes"].split(","):
        yield failed("GresTypes lacks mig", REINSTALL)
    for node in patient.nodes:
        if node not in patient.gres_of:
            yield failed(f"Slurm knows no node {node}", f"Mend its name under [gpus] in {patient.config_path}.")
            continue
        gpus = [patient.reported.get(gpu_id) for gpu_id in patient.config.managed_gpus() if gpu_id[0] == node]
        sizes = [gpu.model.whole.compute for gpu in gpus if gpu and gpu.model]
        count = _count(patient.gres_of[node], "mig")
        if not count or count < sum(sizes) or (count > sum(sizes) and len(sizes) == len(gpus)):
            yield failed(
                f"{node} has Gres=mig:{count}, and its listed GPUs have {sum(sizes) or 'some'} compute slices",
                f"Give it mig:{sum(sizes)} in slurm.conf and gres.conf, and restart Slurm." if sizes else REINSTALL,
            )
    for line, nodes in _gres_lines(patient):
        pairs = line.pairs
        if pairs.get("autodetect", "").lower() in ("nvml", "nvidia"):
            if detected := [node for node in nodes if "nodename" in pairs or not _turns_detection_off(patient, node)]:
                yield failed(
                    f"{line} has AutoDetect={pairs['autodetect']}, which counts slices, so a restart drains the node",
                    f"Add `NodeName={','.join(detected)} AutoDetect=off`, and name its other GPUs with File=.",
                )
        elif "nvidia-cap" in line.code or (pairs.get("name") == "mig" and "file" in pairs):
            yield failed(f"{line} names the devices of slices, which come and go", "Remove that line.")


def whole_gpus(patient: Patient) -> Findings:
    """no listed GPU is also offered as gres/gpu"""
    for line, nodes in _gres_lines(patient):
        offered = _minors(line) if line.pairs.get("name") in ("gpu", "mps", "shard") else set()
        for node, index in (gpu_id for gpu_id in patient.config.managed_gpus() if gpu_id[0] in nodes):
            minor = patient.local_minors.get(index) if node == patient.node else None
            fix = "Take it out of that line, and lower the node's count in slurm.conf."
            if minor in offered:
                yield failed(f"GPU {index} of {node}, /dev/nvidia{minor}, is also gres/gpu in {line}", fix)
            elif minor is None and index in offered:
                yield warning(f"GPU {index} of {node} is likely gres/gpu too, in {line}: check on {node}", fix)


def _gres_lines(patient: Patient) -> list[tuple[Line, list[str]]]:
    """Those that bear on listed nodes, each with those nodes."""
    lines = ConfFile(patient.slurm_conf.with_name("gres.conf")).lines
    named = ((line, set(nodes_of(line))) for line in lines)
    bearing = ((line, [node for node in patient.nodes if not names or node in names]) for line, names in named)
    return [(line, nodes) for line, nodes in bearing if nodes]


def _turns_detection_off(patient: Patient, node: str) -> bool:
    own = (line.pairs for line, nodes in _gres_lines(patient) if node in nodes and "nodename" in line.pairs)
    return any(pairs.get("autodetect", "").lower() == "off" for pairs in own)


def _minors(line: Line) -> set[int]:
    with suppress(ValueError):
        names = hostlist.expand(line.pairs.get("file", "").replace("/", "_"))
        return {int(number[1]) for name in names if (number := re.search(r"nvidia(\d+)$", name))}
    return set()


def _count(gres: str, name: str) -> int:
    entries = (entry.split(":") for entry in re.sub(r"\([^)]*\)", "", gres).split(","))
    return sum(int(entry[-1]) if entry[-1].isdecimal() else 1 for entry in entries if entry[0] == name)

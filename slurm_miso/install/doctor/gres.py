"""Checks that Slurm's GRES match the managed GPUs, and that each job can open only its own."""

from slurm_miso.install.doctor.context import CheckContext
from slurm_miso.install.doctor.findings import Findings, failed, warning
from slurm_miso.install.gpus.inventory import Inventory, missing_tokens, read_inventory
from slurm_miso.install.gres.layout import GresFiles
from slurm_miso.install.gres.live_nodes import OUR_REASON
from slurm_miso.install.gres.misdirection import misdirection
from slurm_miso.model.cluster import mig_type_of
from slurm_miso.slurm.backend import release_of
from slurm_miso.slurm.gres_syntax import counts_of, files_of, minor_in

_REPAIR = "Run `slurm-miso install --edit-slurm` on the controller, and follow the steps that it prints."


def counts(context: CheckContext) -> Findings:
    """each node's mig count matches its managed GPUs"""
    if "mig" not in context.settings["GresTypes"].split(","):
        yield failed("GresTypes does not include mig", _REPAIR)
    files = GresFiles.read(context.slurm_conf)
    for node in context.nodes:
        if node in context.gres_of:
            yield from _count_on(context, files, node)
        else:
            yield failed(f"Slurm has no node named {node}", f"Correct its name in {context.config_path}.")
    types = {frozenset(counts_of(context.gres_of[node], "mig")) for node in context.nodes if node in context.gres_of}
    if len(types) > 1 and release_of(context.settings["SLURM_VERSION"]) < (23, 2):
        text = "Slurm 22.05 does not start a job on a node that lacks the GPU index on which the job ran before"
        yield warning(text, "Manage the same GPU indexes on every node, or upgrade Slurm.")
    for line in dict.fromkeys(line for node in context.nodes for line in files.lines_for(node)):
        if "nvidia-cap" in line.code:
            yield failed(
                f"{line} names the device files of slices, which change as jobs start and end", "Remove that line."
            )
    for shown in context.show("nodes"):
        if "DRAIN" in shown.get("State", "") and shown.get("Reason", "").startswith(OUR_REASON):
            yield warning(f"{shown['NodeName']} is still drained for a change of its GRES", _REPAIR)


def _count_on(context: CheckContext, files: GresFiles, node: str) -> Findings:
    gpus = [context.reported.get((node, index)) for index in context.config.managed.indexes_on(node)]
    sizes = [gpu.model.whole.compute for gpu in gpus if gpu and gpu.model]
    count = sum(counts_of(context.gres_of[node], "mig").values())
    spare_tokens = sum(len(it.tokens) - it.slices for it in read_inventory(context.config, node) if it.tokens)
    is_too_high = len(sizes) == len(gpus) and count > sum(sizes) + spare_tokens
    if not count or count < sum(sizes) or is_too_high:
        yield failed(
            f"{node} has Gres=mig:{count}, but its managed GPUs have {sum(sizes) or 'some'} compute slices", _REPAIR
        )
    if files.detects_with_nvml(node):  # AutoDetect=nvidia knows nothing of MIG, and so is harmless
        setting = f"AutoDetect={files.autodetect(node)}"
        yield failed(f"{node} has {setting}, which counts slices as GPUs, so a restart drains it", _REPAIR)


def whole_gpus(context: CheckContext) -> Findings:
    """no dedicated GPU is also offered as gres/gpu"""
    files = GresFiles.read(context.slurm_conf)
    for node, index in context.config.dedicated:
        minors = context.local_minors if node == context.node else {}
        minor = ({card.index: card.minor for card in read_inventory(context.config, node)} | minors).get(index)
        for line in files.lines_for(node):
            is_whole = line.pairs.get("name", "").lower() in ("gpu", "mps", "shard")
            offered = set(map(minor_in, files_of(line.pairs.get("file", "")))) - {None} if is_whole else set()
            if minor in offered:
                yield failed(f"GPU {index} of {node}, /dev/nvidia{minor}, is also gres/gpu in {line}", _REPAIR)
            elif minor is None and index in offered:
                yield warning(f"GPU {index} of {node} is probably also gres/gpu in {line}; check on {node}", _REPAIR)


def devices(context: CheckContext) -> Findings:
    """a mig GRES names each managed GPU's device file, so that other jobs are kept off it"""
    files = GresFiles.read(context.slurm_conf)
    for node in context.nodes:
        if node not in context.gres_of:
            continue
        cards = read_inventory(context.config, node)
        yield from _device_files_on(context, files, node, cards)
        if counts_of(context.gres_of[node], "gpu") and any(card.device for card in cards):
            cause, _, fix = misdirection(files.conf, cards, context.config.dedicated.indexes_on(node)).partition(". ")
            if cause:
                yield failed(f"{node}: {cause}", fix)
        if node == context.node and (missing := missing_tokens(cards)):
            yield failed(f"{missing[0]} is missing, so slurmd will not start", "Run `slurm-miso install` here.")


def _device_files_on(context: CheckContext, files: GresFiles, node: str, cards: Inventory) -> Findings:
    types = counts_of(context.gres_of[node], "mig")
    named = {gpu.index: gpu.device for gpu in files.layout(node).gpus}
    minors = {card.index: card.minor for card in cards}
    for index in context.config.managed.indexes_on(node):
        if mig_type_of(index) not in types:
            yield failed(
                f"no GRES names the device file of GPU {index} of {node}, so every job there can open it, "
                "and whole-GPU jobs may be pointed at it",
                _REPAIR if index in minors else f"Run `slurm-miso install --role node` on {node}. Then: {_REPAIR}",
            )
        elif index in minors and index in named and minor_in(named[index]) != minors[index]:
            yield failed(
                f"GPU {index} of {node} has the minor number {minors[index]}, not that of {named[index]}", _REPAIR
            )

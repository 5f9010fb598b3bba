"""Whether Slurm would let a job use a node, by the rules that MIG jobs and whole-GPU jobs share."""

import re
from collections.abc import Collection, Iterable, Iterator

from slurm_miso.model.cluster import SlurmNode


def suits(node: SlurmNode, partitions: Iterable[str], constraint: str, gpu_type: str) -> bool:
    """An empty `gpu_type` allows any."""
    return (
        not node.partitions.isdisjoint(partitions)
        and (not gpu_type or gpu_type.lower() in map(str.lower, node.gpu_types))
        and satisfies(node.features, constraint)
    )


def satisfies(features: Collection[str], constraint: str) -> bool:
    """Slurm reads & and | from left to right, with brackets. On one node, a count such as *1 changes nothing."""
    tokens = re.findall(r"[&,|()\[\]]|[^&,|()\[\]]+", re.sub(r"\*\d+", "", constraint))
    return _evaluate(iter(tokens), features)


def _evaluate(tokens: Iterator[str], features: Collection[str]) -> bool:
    value, operator = True, "&"
    for token in tokens:
        if token in (")", "]"):
            break
        if token in ("&", ",", "|"):
            operator = token
            continue
        operand = _evaluate(tokens, features) if token in ("(", "[") else token in features
        value = (value or operand) if operator == "|" else (value and operand)
    return value

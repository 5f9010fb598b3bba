"""The values that the steps around the policy pass to each other."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from slurm_miso.model.snapshot import Floor, Job, Snapshot


class RoutedSize(NamedTuple):
    floor: Floor
    reason: str


RoutedSizes = Mapping[str, RoutedSize]  # for each waiting `gpu:1` job that routing has offered a slice


@dataclass(frozen=True)
class View:
    """The snapshot, and what was found out while it was built."""

    snapshot: Snapshot
    left_out: Mapping[str, str]  # eligible jobs that could not run anywhere, and why
    immovable: Mapping[str, str]  # running jobs that could save, and why no plan may move them
    releasable: tuple[Job, ...]  # with `order = "slurm"`: jobs that Slurm holds back, and may release at any moment
    qos_depths: Counter[str]  # see `Job.qos_depth`

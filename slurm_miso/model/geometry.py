"""MIG profiles, GPU models and placements. A set of memory slots is a bit mask."""

from collections.abc import Sequence
from functools import lru_cache

from msgspec import Struct

GpuId = tuple[str, int]  # node name, NVML index
MIB_PER_GB = 10**9 / 2**20  # requests are in decimal GB, as the names of profiles are


@lru_cache(maxsize=1 << 14)
def gpu_key(gpu_id: GpuId) -> str:
    """The GPU's id as text, for use as a key in JSON."""
    return "{}/{}".format(*gpu_id)


def slot_mask(start: int, slots: int) -> int:
    return ((1 << slots) - 1) << start


class Profile(Struct, frozen=True):
    """One size of slice, as the driver describes it."""

    name: str
    compute: int  # the "3" of 3g.20gb, and the job's `mig` count in Slurm
    memory_mib: int
    sms: int
    slots: int
    starts: tuple[int, ...]
    max_count: int

    def mask(self, start: int) -> int:
        return slot_mask(start, self.slots)

    def holds(self, parts: Sequence["Profile"]) -> bool:
        """Whether a slice of this size has the memory and the compute slices for all these parts, under MPS."""
        return sum(it.slots for it in parts) <= self.slots and sum(it.compute for it in parts) <= self.compute


class GpuModel(Struct, frozen=True, cache_hash=True):
    name: str
    profiles: tuple[Profile, ...]  # one for each compute size, smallest first; no media or double-memory variants
    # On Hopper, cuBLAS computes wrong products in half precision if MPS caps the threads below 100%.
    allows_mps_caps: bool = True
    is_estimate: bool = False  # scaled from another model's, until the driver has been asked in MIG mode

    @property
    def whole(self) -> Profile:
        return self.profiles[-1]

    def profile(self, name: str) -> Profile | None:
        for profile in self.profiles:
            if profile.name == name:
                return profile
        return None

    def size_of(self, name: str) -> int:
        """The profile's position among `profiles`."""
        return [profile.name for profile in self.profiles].index(name)

    def share(self, profile: Profile) -> float:
        """The fraction of the GPU's multiprocessors that a slice has."""
        return profile.sms / self.whole.sms


class Place(Struct, frozen=True, order=True):
    """What a job holds: a slice of its own, a share of a slice under MPS, or a whole GPU, which is the largest slice.

    The fields are the stored form. To learn what a place means for a job, use the methods: they cover every kind.
    Each `model` is that of the place's GPU.
    """

    node: str
    gpu: int
    profile: str
    start: int
    shared: bool = False  # whether the slice runs an MPS server, for one or more jobs of one user
    cap: int = 100  # the percentage of a shared slice's threads that the job may use
    part: str = ""  # on a shared slice, the profile that sets the job's memory limit and its `mig` count

    @classmethod
    def whole_gpu(cls, gpu_id: GpuId, model: GpuModel) -> "Place":
        return cls(*gpu_id, model.whole.name, 0)

    @classmethod
    def mps_share(cls, gpu_id: GpuId, model: GpuModel, cap: int, part: str) -> "Place":
        """A share of a slice that covers the whole GPU."""
        return cls(*gpu_id, model.whole.name, 0, True, cap, part)

    @property
    def gpu_id(self) -> GpuId:
        return self.node, self.gpu

    @property
    def slice(self) -> "Place":
        """The MIG instance alone. It is the same for all jobs that share it."""
        return Place(self.node, self.gpu, self.profile, self.start)

    def slice_profile(self, model: GpuModel) -> Profile:
        profile = model.profile(self.profile)
        if not profile:
            raise ValueError(f"the {model.name} has no profile {self.profile}")
        return profile

    def billed_profile(self, model: GpuModel) -> Profile:
        """The size that counts as the job's own: for its floor, its memory limit, its `mig` count and its quotas."""
        return (model.profile(self.part) if self.part else None) or self.slice_profile(model)

    def guaranteed_profile(self, model: GpuModel) -> Profile:
        """The size whose compute the job can count on. Under MPS, its neighbours may leave it only the smallest."""
        return model.profiles[0] if self.shared else self.slice_profile(model)

    def is_whole_gpu(self, model: GpuModel) -> bool:
        return self == self.whole_gpu(self.gpu_id, model)

    def slots(self, model: GpuModel) -> int:
        """The memory slots that the slice occupies."""
        return self.slice_profile(model).mask(self.start)

    def can_share_with(self, other: "Place") -> bool:
        """Whether both are shares of the same MPS slice. No other two places may overlap."""
        return self.shared and other.shared and self.slice == other.slice

    def __str__(self) -> str:
        sharing = f", under MPS at {self.cap}%" if self.shared else ""
        return f"{self.profile} on {self.node} GPU {self.gpu} at slot {self.start}{sharing}"

"""The shapes that a GPU can be cut into. A set of memory slots is a bit mask."""

from msgspec import Struct

GpuId = tuple[str, int]  # node name, NVML index
MIB_PER_GB = 10**9 / 2**20  # requests are in decimal GB, as the names of profiles are


def gpu_key(gpu_id: GpuId) -> str:
    """For where only text can be a key."""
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


class GpuModel(Struct, frozen=True, cache_hash=True):
    name: str
    profiles: tuple[Profile, ...]  # one for each compute size, smallest first; no media or double-memory variants

    @property
    def whole(self) -> Profile:
        return self.profiles[-1]

    def profile(self, name: str) -> Profile | None:
        return next((profile for profile in self.profiles if profile.name == name), None)

    def size_of(self, name: str) -> int:
        """The profile's position among `profiles`."""
        return [profile.name for profile in self.profiles].index(name)

    def share(self, profile: Profile) -> float:
        """The part of the GPU's multiprocessors that a slice has."""
        return profile.sms / self.whole.sms


class Place(Struct, frozen=True, order=True):
    """A slice at one position of one GPU."""

    node: str
    gpu: int
    profile: str
    start: int
    shared: bool = False  # under MPS, with the other jobs that have this slice
    cap: int = 100  # of a shared slice's threads, in percent
    part: str = ""  # the profile whose memory and `mig` count it has of a shared slice

    @property
    def gpu_id(self) -> GpuId:
        return self.node, self.gpu

    def __str__(self) -> str:
        sharing = f", under MPS at {self.cap}%" if self.shared else ""
        return f"{self.profile} on {self.node} GPU {self.gpu} at slot {self.start}{sharing}"

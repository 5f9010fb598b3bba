"""What `make test-gpu` saw. It holds raw figures and no verdict, so that later code can be judged by it too."""

from pathlib import Path

import msgspec
from msgspec import Struct

from slurm_miso.nvidia.call_times import CallTimes
from slurm_miso.nvidia.meters import Reading
from slurm_miso.nvidia.whole_card import WholeCard

HARDWARE = "a real GPU"
EMULATOR = "the emulated driver and a CPU: nothing here was measured on a GPU"


class Card(Struct):
    name: str
    total_mib: int
    minor: int
    is_persistent: bool
    supports_mig: bool
    has_gpm: bool
    reset: str
    whole: WholeCard
    multiprocessors: int  # this and the next are CUDA's
    cuda_total_mib: int
    unknown_slice_error: str  # what CUDA says when it is pointed at a slice that does not exist
    nvidia_smi: dict[str, str]  # empty without that program


class Readings(Struct):
    idle: Reading
    holding: Reading  # with a context and the probe's allocation
    busy: list[Reading]
    afterwards: Reading
    wrapper_peak_mib: int | None  # what `slurm-miso run` reports of that program


class Cost(Struct):
    """The medians of the watcher's turns."""

    cpu_s: float
    driver_s: float
    calls: dict[str, CallTimes]


class Kernel(Struct):
    blocks: int
    seconds: float
    reading: Reading


class Failure(Struct):
    status: int
    errors: str


class Training(Struct):
    result: list[str]
    resumes: int
    pinned_because: str
    peak_bytes: int  # the allocator's, at any moment; 0 on a CPU
    reported_mib: int | None
    is_exact: bool


class Resume(Struct):
    undisturbed: Training
    resized: Training
    with_cudnn_dropout: Training


class Recording(Struct):
    """A part is missing if it could not be measured."""

    made_on: str
    versions: dict[str, str]
    card: Card | None = None
    readings: Readings | None = None
    costs: dict[str, Cost] | None = None
    kernels: list[Kernel] | None = None
    failures: dict[str, Failure] | None = None
    resume: Resume | None = None

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n")

    @classmethod
    def read(cls, path: Path) -> "Recording":
        return msgspec.json.decode(path.read_bytes(), type=cls)

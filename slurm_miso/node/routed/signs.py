"""Tells whether a job that has exited with 0 on a slice of our choosing may have been harmed by it."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from slurm_miso.model.watched import RunEnd, peak_tolerance_mib

# A program can catch any of these and go on with a smaller batch, or on the CPU.
_LACK_OF_MEMORY = re.compile(
    r"(?i:\b(cuda|gpu|nccl|device)\b[^\n]{0,40}out[ _]of[ _]memory|out of (gpu|device) memory)"
    r"|OutOfMemoryError|NVML_SUCCESS == r INTERNAL ASSERT FAILED|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY"
    r"|CU[A-Z_]+_ALLOC(ATION)?_FAILED|CUBLAS_STATUS_NOT_INITIALIZED|CUDNN_STATUS_INTERNAL_ERROR|cudaMalloc\w* failed"
    r"|(?<!StatusCode\.)(?<!429 )RESOURCE_EXHAUSTED|ResourceExhaustedError|OOM when allocating"
    r"|Allocator \(GPU\w*\) ran out of memory|[Uu]nable to find (a valid cuDNN algorithm|an engine)"
    r"|(?i:offloaded|dispatched) (to|on) the (?i:cpu|disk)"
)
_FAILURE = re.compile(
    r"(?m)^Traceback \(most recent call last\)|^[\w.]*(Error|Exception)(:|$)|^(?i:error|fatal)\b[: ]|^srun: error"
    r"|Segmentation fault|core dumped|\bAborted\b|terminate called|(?i:cuda error)|CU[A-Z]+_(ERROR|STATUS)_(?!SUCCESS)"
)
_LAST_LINES = 40


def end_by_peak(peak_mib: int | None, proved_mib: int, slice_mib: int, *, hides_failure: bool) -> RunEnd:
    """A program that halves its batch until it fits may print nothing, but it ends up with over half of the slice."""
    if peak_mib is None:
        return RunEnd.COMPLETED
    if peak_mib > max(slice_mib / 2, proved_mib + peak_tolerance_mib(proved_mib)):
        return RunEnd.OUT_OF_MEMORY
    never_reached_its_work = hides_failure and peak_mib < proved_mib / 2
    return RunEnd.FAILED if never_reached_its_work else RunEnd.COMPLETED


def end_by_output(outputs: Sequence[str], *, hides_failure: bool) -> RunEnd:
    if any(map(_LACK_OF_MEMORY.search, outputs)):
        return RunEnd.OUT_OF_MEMORY
    endings = ("\n".join(output.rsplit("\n", _LAST_LINES)[-_LAST_LINES:]) for output in outputs)
    return RunEnd.FAILED if hides_failure and any(map(_FAILURE.search, endings)) else RunEnd.COMPLETED


def is_own_log(path: str, job_id: str, slurm_id: str) -> bool:
    """The tasks of an array share a log, unless its name or its folder's tells them apart."""
    array, is_task, task = job_id.partition("_")
    if not is_task:
        return True
    numbers = [int(it) for part in PurePosixPath(path).parts[-2:] for it in re.findall(r"[0-9]{1,10}", part)]
    if int(array) in numbers:
        numbers.remove(int(array))
    return int(task) in numbers or int(slurm_id) in numbers

"""Copies the program's output on, unchanged, and watches it for progress and for lack of GPU memory."""

import os
import re
import select
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress

_TAIL_BYTES = 1 << 16
_LINE_BYTES = 4096
# gRPC and web services also say RESOURCE_EXHAUSTED, of their quotas.
_OUT_OF_MEMORY = re.compile(
    r"CUDA out of memory|CUDA error: out of memory|torch\.(cuda\.)?OutOfMemoryError"
    r"|NVML_SUCCESS == r INTERNAL ASSERT FAILED|CUBLAS_STATUS_ALLOC_FAILED|CUDNN_STATUS_ALLOC_FAILED"
    r"|(?<!StatusCode\.)(?<!429 )RESOURCE_EXHAUSTED|ResourceExhaustedError"
    r"|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"
    r"|CU(FFT|SOLVER_STATUS|SPARSE_STATUS)_ALLOC_FAILED|CURAND_STATUS_ALLOCATION_FAILED"
    r"|Dst tensor is not initialized|cupy\.cuda\.memory\.OutOfMemoryError|OOM when allocating"
    r"|(?i:\b(cuda|nccl)\b[^\n]{0,40}out[ _]of[ _]memory)"
)
_TRACEBACK = "Traceback (most recent call last)"
OnProgress = Callable[[float, int, int | None], None]


def ran_out_of_memory(errors: str) -> bool:
    return bool(_OUT_OF_MEMORY.search(_last_failure(errors)))


def had_gpu_fault(errors: str) -> bool:
    """Under MPS one client's fault ends them all, and none of them learns which client caused it."""
    return bool(re.search(r"CUDA error|CUDA_ERROR_|cudaError", _last_failure(errors)))


def _last_failure(errors: str) -> str:
    """Only the last failure counts: programs catch and log such errors, and later die of something else."""
    *_, last = [part for part in errors.split(_TRACEBACK) if "ChildFailedError" not in part] or [""]  # torchrun's own
    if _TRACEBACK not in errors:
        last = "\n".join(line for line in last.splitlines()[-20:] if "warn" not in line.lower())
    return last


def read_progress(pattern: re.Pattern[str], line: str) -> tuple[int, int | None] | None:
    """The first group is the batches done, and a second is the total."""
    match = pattern.search(line)
    digits = [re.sub(r"[,_]", "", group or "") for group in match.groups()[:2]] if match else []
    done, total, *_ = [int(text) if re.fullmatch(r"[0-9]{1,15}", text) else None for text in digits] + [None, None]
    return None if done is None else (done, total)


class Relay:
    """A pipe that replaces the program's descriptor `target`, and whose content is copied to ours."""

    def __init__(self, target: int, pattern: re.Pattern[str] | None, on_progress: OnProgress) -> None:
        self._source, self.inlet = os.pipe()
        self._target, self._pattern, self._on_progress = target, pattern, on_progress
        self._wake, self._waker = os.pipe()
        self._line = b""
        self.tail = b""
        self._passing = threading.Lock()
        self._thread = threading.Thread(target=self._copy, daemon=True)

    def start(self) -> None:
        os.close(self.inlet)
        self._thread.start()

    def finish(self) -> None:
        """Once the program has exited: returns when all that it wrote has been passed on."""
        os.close(self._waker)
        self._thread.join()
        os.close(self._wake)

    def has_passed_all_on(self) -> bool:
        with self._passing, suppress(OSError):  # the program has closed the pipe
            return not (self._thread.is_alive() and select.select([self._source], [], [], 0)[0])
        return True

    def _copy(self) -> None:
        try:
            while self._wake not in select.select([self._source, self._wake], [], [])[0]:
                if not self._pass_on():
                    return
            for _ in range(32):  # enough to empty the pipe, but finite in case a background process keeps writing
                if select.select([self._source], [], [], 0)[0] and not self._pass_on():
                    return
            # Something that the program left in the background still has the pipe, and may outlive us.
            subprocess.Popen(["cat"], stdin=self._source, stdout=self._target)
        except BrokenPipeError:
            pass  # closing our end gives the program the same error
        finally:
            os.close(self._source)

    def _pass_on(self) -> bool:
        with self._passing:
            return self._pass_on_a_chunk()

    def _pass_on_a_chunk(self) -> bool:
        chunk = os.read(self._source, 1 << 16)
        self.tail = (self.tail + chunk)[-_TAIL_BYTES:]
        if self._pattern:
            self._watch(self._pattern, chunk)
        rest = memoryview(chunk)
        while rest:
            try:
                rest = rest[os.write(self._target, rest) :]
            except BlockingIOError:
                select.select([], [self._target], [])
            except BrokenPipeError:
                raise
            except OSError:
                break  # a full disk loses some of the log, but not the training
        return bool(chunk)

    def _watch(self, pattern: re.Pattern[str], chunk: bytes) -> None:
        *lines, self._line = re.split(rb"[\r\n]", self._line[-_LINE_BYTES:] + (chunk or b"\n"))
        for line in reversed(lines):
            if found := read_progress(pattern, line[-_LINE_BYTES:].decode(errors="replace")):
                self._on_progress(time.monotonic(), *found)
                return

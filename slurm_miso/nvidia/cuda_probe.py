"""A minimal CUDA program in a process of its own, which shows what a job would find on a device."""

import ctypes
import os
import select
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec

ALLOCATION_MIB = 256
_ANSWER_S = 60


class CudaResult(msgspec.Struct, frozen=True):
    error: str = ""  # the call that failed, and its status
    has_library: bool = True
    devices: int = 0
    total_mib: int = 0


class CudaProcess:
    """It keeps a context and ALLOCATION_MIB of memory until it is stopped."""

    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        self._process = process

    def compute(self) -> CudaResult:
        """Writes to all of its memory, and waits for the GPU to finish."""
        requests, answers = self._process.stdin, self._process.stdout
        assert requests and answers
        with suppress(BrokenPipeError, msgspec.DecodeError):
            requests.write(b"\n")
            if not select.select([answers], [], [], _ANSWER_S)[0]:
                return CudaResult(f"CUDA did not answer in {_ANSWER_S} s")
            return msgspec.json.decode(answers.readline(), type=CudaResult)
        return CudaResult("the CUDA process died")

    def stop(self) -> None:
        try:
            self._process.communicate(timeout=_ANSWER_S)
        except subprocess.TimeoutExpired:
            self._process.kill()


@contextmanager
def cuda_process(visible_devices: str, uid: int) -> Iterator[CudaProcess]:
    process = subprocess.Popen(
        [sys.executable, "-I", "-m", __name__, str(uid)],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": visible_devices},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
    )
    probe = CudaProcess(process)
    try:
        yield probe
    finally:
        probe.stop()


class _CallFailed(Exception):
    pass


def _results() -> Iterator[CudaResult]:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        yield CudaResult("libcuda.so.1 cannot be loaded", has_library=False)
        return

    def call(name: str, *arguments: object) -> None:
        if status := getattr(library, name)(*arguments):
            raise _CallFailed(f"{name} returned {status}")

    count, device, context, address = ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p(), ctypes.c_uint64()
    free, total, size = ctypes.c_size_t(), ctypes.c_size_t(), ctypes.c_size_t(ALLOCATION_MIB << 20)
    try:
        call("cuInit", 0)
        call("cuDeviceGetCount", ctypes.byref(count))
        call("cuDeviceGet", ctypes.byref(device), 0)
        call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        call("cuCtxSetCurrent", context)
        call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        call("cuMemAlloc_v2", ctypes.byref(address), size)
        while True:
            call("cuMemsetD8_v2", address, 1, size)
            call("cuCtxSynchronize")
            yield CudaResult(devices=count.value, total_mib=total.value >> 20)
    except _CallFailed as error:
        yield CudaResult(str(error))


def _answer_requests(uid: int) -> None:
    if uid != os.geteuid():  # only now, because that user may be unable to read this Python
        os.setgroups([])
        os.setgid(uid)
        os.setuid(uid)
    for _, result in zip(sys.stdin, _results(), strict=False):
        print(msgspec.json.encode(result).decode(), flush=True)


if __name__ == "__main__":
    _answer_requests(int(sys.argv[1]))

"""A minimal CUDA program in a process of its own, which shows what a job would find on a device."""

import ctypes
import os
import select
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import UUID

import msgspec

ALLOCATION_MIB = 256
_ANSWER_S = 60
_THREADS_PER_BLOCK = 128
_MULTIPROCESSOR_COUNT = 16  # among cuda.h's device attributes
_ROUNDS = 150_000_000  # about 1.5 s for a lone block, at four cycles for each multiply-add


class CudaResult(msgspec.Struct, frozen=True):
    error: str = ""  # the call that failed, and its status
    has_library: bool = True
    devices: int = 0
    total_mib: int = 0
    kernel_s: float = 0.0
    uuid: str = ""  # of the first device, with no "GPU-" or "MIG-"
    multiprocessors: int = 0


class CudaProcess:
    """From its first work, it keeps a context and ALLOCATION_MIB of memory until it is stopped."""

    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        self._process = process

    def identify(self) -> CudaResult:
        """Says which device CUDA finds first. This alone makes no context, so it disturbs no job on that device."""
        return self._ask("identify")

    def compute(self) -> CudaResult:
        """Writes to all of its memory, and waits for the GPU to finish."""
        return self._ask("compute")

    def launch(self, blocks: int) -> CudaResult:
        """Starts a kernel that runs for seconds. Each block does the same arithmetic."""
        return self._ask(f"launch {blocks}")

    def wait(self) -> CudaResult:
        """Waits for that kernel, and gives its time by the GPU's own clock."""
        return self._ask("wait")

    def _ask(self, request: str) -> CudaResult:
        requests, answers = self._process.stdin, self._process.stdout
        assert requests and answers
        with suppress(BrokenPipeError, msgspec.DecodeError):
            requests.write(f"{request}\n".encode())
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
        env=os.environ | {"CUDA_VISIBLE_DEVICES": visible_devices, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"},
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


class _Cuda:
    def __init__(self, library: ctypes.CDLL, kernel: bytes) -> None:
        self._library, self._kernel = library, kernel
        self._device, self._context = ctypes.c_int(), ctypes.c_void_p()
        self._address, self._size = ctypes.c_uint64(), ctypes.c_size_t(ALLOCATION_MIB << 20)
        self._began, self._ended = ctypes.c_void_p(), ctypes.c_void_p()
        count, multiprocessors, uuid = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
        self._call("cuInit", 0)
        self._call("cuDeviceGetCount", ctypes.byref(count))
        self._call("cuDeviceGet", ctypes.byref(self._device), 0)
        self._call("cuDeviceGetUuid_v2", uuid, self._device)
        self._call("cuDeviceGetAttribute", ctypes.byref(multiprocessors), _MULTIPROCESSOR_COUNT, self._device)
        self._found = CudaResult(
            devices=count.value, uuid=str(UUID(bytes=uuid.raw)), multiprocessors=multiprocessors.value
        )

    def _make_context(self) -> None:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), self._device)
        self._call("cuCtxSetCurrent", self._context)
        self._call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        self._call("cuMemAlloc_v2", ctypes.byref(self._address), self._size)
        self._found = msgspec.structs.replace(self._found, total_mib=total.value >> 20)

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise _CallFailed(f"{name} returned {status}")

    def answer(self, request: str) -> CudaResult:
        if request.strip() == "identify":
            return self._found
        if not self._context:
            self._make_context()
        match request.split():
            case ["launch", blocks]:
                self._launch(int(blocks))
            case ["wait"]:
                return CudaResult(kernel_s=self._wait())
            case _:
                self._call("cuMemsetD8_v2", self._address, 1, self._size)
                self._call("cuCtxSynchronize")
        return self._found

    def _launch(self, blocks: int) -> None:
        module, function, rounds = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_uint32(_ROUNDS)
        self._call("cuModuleLoadData", ctypes.byref(module), self._kernel)
        self._call("cuModuleGetFunction", ctypes.byref(function), module, b"multiply_add")
        self._call("cuEventCreate", ctypes.byref(self._began), 0)
        self._call("cuEventCreate", ctypes.byref(self._ended), 0)
        arguments = (ctypes.c_void_p * 2)(ctypes.addressof(self._address), ctypes.addressof(rounds))
        self._call("cuEventRecord", self._began, None)
        self._call("cuLaunchKernel", function, blocks, 1, 1, _THREADS_PER_BLOCK, 1, 1, 0, None, arguments, None)
        self._call("cuEventRecord", self._ended, None)

    def _wait(self) -> float:
        milliseconds = ctypes.c_float()
        self._call("cuEventSynchronize", self._ended)
        self._call("cuEventElapsedTime", ctypes.byref(milliseconds), self._began, self._ended)
        return milliseconds.value / 1000


def _results(requests: Iterable[str], kernel: bytes) -> Iterator[CudaResult]:
    cuda = None
    try:
        for request in requests:
            cuda = cuda or _Cuda(ctypes.CDLL("libcuda.so.1"), kernel)
            yield cuda.answer(request)
    except OSError:
        yield CudaResult("libcuda.so.1 cannot be loaded", has_library=False)
    except _CallFailed as error:
        yield CudaResult(str(error))


def _answer_requests(uid: int) -> None:
    kernel = Path(__file__).with_name("fma.ptx").read_bytes()
    if uid != os.geteuid():  # only now, because that user may be unable to read this Python
        os.setgroups([])
        os.setgid(uid)
        os.setuid(uid)
    for result in _results(sys.stdin, kernel):
        print(msgspec.json.encode(result).decode(), flush=True)


if __name__ == "__main__":
    _answer_requests(int(sys.argv[1]))

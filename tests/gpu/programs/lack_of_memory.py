"""Runs out of GPU memory in the named library. It uses only plain allocations: managed memory could hang the GPU."""

import importlib.util
import sys

NOT_AVAILABLE = 77
TOO_MANY = 1 << 38  # a terabyte, in floats
library = sys.argv[1]


def fill_the_gpu(torch):
    held = []
    for mib in (1024, 32, 1):
        try:
            while True:
                held.append(torch.empty(mib << 20, dtype=torch.uint8, device="cuda"))
        except torch.cuda.OutOfMemoryError:
            continue
    return held


if library in ("cupy", "jax") and not importlib.util.find_spec(library):
    sys.exit(NOT_AVAILABLE)
elif library == "cupy":
    import cupy

    cupy.empty(TOO_MANY, dtype="float32")
elif library == "jax":
    import jax

    if jax.default_backend() != "gpu":
        sys.exit(NOT_AVAILABLE)
    jax.numpy.ones(TOO_MANY).block_until_ready()
else:
    import torch

    if not torch.cuda.is_available():
        sys.exit(NOT_AVAILABLE)
    if library == "torch":
        torch.empty(TOO_MANY, device="cuda")
    # With room left in PyTorch's cache, but none on the GPU, it is the library's own first allocation that fails.
    matrix, images = torch.ones(1024, 1024, device="cuda"), torch.ones(16, 16, 64, 64, device="cuda")
    filters, room = torch.ones(16, 16, 3, 3, device="cuda"), torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    held = fill_the_gpu(torch)
    del room
    result = matrix @ matrix if library == "cublas" else torch.nn.functional.conv2d(images, filters)
    torch.cuda.synchronize()

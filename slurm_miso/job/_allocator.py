"""What PyTorch's CUDA allocator knows of the program's memory."""

from __future__ import annotations

import sys
from typing import Any


def _cuda() -> Any:
    """None unless the program uses the GPU."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda and cuda.is_initialized() else None


def peak_mib() -> int:
    cuda = _cuda()
    return int(cuda.max_memory_allocated()) >> 20 if cuda else 0


def counts_failures() -> bool:
    """Only the native allocator does, and it knows nothing of another library's memory."""
    cuda = _cuda()
    if not cuda or any(name in sys.modules for name in ("jax", "cupy", "tensorflow", "rmm", "onnxruntime")):
        return False
    return bool(getattr(cuda, "get_allocator_backend", lambda: "native")() == "native")


def has_failed() -> bool:
    """True even if the program has caught the error and gone on with less."""
    cuda = _cuda()
    return bool(cuda and cuda.memory_stats().get("num_ooms"))

"""Checksums of tensors, arrays and tables. Each depends on the order of the values, and copies only a small piece."""

from __future__ import annotations

import ctypes
import sys
import zlib
from typing import Any, Iterator

from slurm_miso.job._resume.pytorch import torch

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}
_PIECE = 1 << 20
_ROW = 1021  # a prime, so that the rows of no usual shape line up with ours


def of_tensor(tensor: Any) -> int | None:
    """None for a tensor that has no values of its own."""
    if type(tensor) is torch.Tensor and tensor.device.type == "cpu" and address_of(tensor) and tensor.is_contiguous():
        return _of_memory(tensor, 0)
    checksum = None
    with torch._C.DisableTorchFunction():  # a subclass may change what each operation means
        for dense in _dense_parts(tensor):
            for piece in [dense] if dense.is_contiguous() else _pieces(dense):
                piece = piece.contiguous()
                for part in [piece] if piece.device.type == "cpu" else row_and_column_sums(piece):
                    checksum = _of_memory(part.cpu(), checksum or 0)
    return checksum


def address_of(tensor: Any) -> int:
    """Of its storage. 0 for a tensor with no plain memory, such as a sparse, lazy or sharded one."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return int(tensor.untyped_storage().data_ptr()) if is_plain and not (tensor.is_meta or tensor.is_quantized) else 0


def _dense_parts(tensor: Any) -> list[Any]:
    if hasattr(tensor, "__tensor_flatten__"):  # a wrapper, such as a sharded tensor
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for it in inner if isinstance(it, torch.Tensor) for part in _dense_parts(it)]
    if tensor.is_meta or tensor.is_mkldnn:
        return []
    tensor = tensor.detach()
    if tensor.is_quantized:
        return [tensor.int_repr()]
    if tensor.layout is torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout is not torch.strided or tensor.is_nested:
        return [tensor.values()]
    return [tensor] if tensor.data_ptr() else []


def _of_memory(tensor: Any, checksum: int) -> int:
    size = tensor.numel() * tensor.element_size()
    return zlib.crc32((ctypes.c_char * size).from_address(tensor.data_ptr()), checksum) if size else checksum


def row_and_column_sums(tensor: Any) -> list[Any]:
    """A thousandth of a contiguous tensor, to copy from its device. A value that moves changes its row or column."""
    values = tensor.resolve_conj().resolve_neg().reshape(-1)
    bits = values.view(_INTEGERS[values.element_size()])
    whole = len(bits) // _ROW * _ROW
    rows = bits[:whole].view(whole // _ROW, _ROW)
    return [rows.sum(1, dtype=bits.dtype), rows.sum(0, dtype=bits.dtype), bits[whole:]]


def _pieces(values: Any) -> Iterator[Any]:
    """Of a tensor or an array."""
    count = values.numel() if isinstance(values, torch.Tensor) else values.size
    if count <= _PIECE:
        yield values
    elif len(values) == 1:
        yield from _pieces(values[0])
    else:
        yield from _pieces(values[: len(values) // 2])
        yield from _pieces(values[len(values) // 2 :])


def of_array(array: Any) -> int:
    numpy = sys.modules["numpy"]
    array = numpy.asarray(array)
    checksum = 0
    for piece in [array] if array.flags.forc else _pieces(array):
        checksum = zlib.crc32(numpy.ravel(piece, "K").view("u1"), checksum)
    return checksum


def of_table(table: Any) -> object:
    """A pickle would also change when pandas rearranges its blocks or fills a cache."""
    try:
        rows = sys.modules["pandas"].util.hash_pandas_object(table)
    except TypeError:  # a cell holds a list
        rows = sys.modules["pandas"].util.hash_pandas_object(table.astype(str))
    return zlib.crc32(rows.to_numpy().tobytes()), tuple(map(str, getattr(table, "columns", ())))


def as_in_format_2(tensor: Any) -> int:
    values = torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor.detach()
    bits = values.view(_INTEGERS[values.element_size()])
    return int(bits.sum(dtype=bits.dtype))

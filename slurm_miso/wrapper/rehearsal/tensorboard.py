"""Reads the scalars of a TensorBoard event file, which is a series of length-prefixed protocol buffers."""

import struct
from collections.abc import Iterator

# Field numbers in TensorBoard's event.proto, summary.proto and tensor.proto.
_EVENT_STEP, _EVENT_SUMMARY, _SUMMARY_VALUE = 2, 5, 1
_VALUE_TAG, _VALUE_SIMPLE, _VALUE_TENSOR = 1, 2, 8
_TENSOR_CONTENT, _TENSOR_FLOATS = 4, 5


def read_scalars(data: bytes) -> Iterator[str]:
    position = 0
    while position + 12 <= len(data):
        (length,) = struct.unpack_from("<Q", data, position)
        record, position = data[position + 12 : position + 12 + length], position + length + 16  # with two checksums
        if len(record) < length:
            return
        event = dict(_fields(record))
        step = _varint(event.get(_EVENT_STEP, b"\0"), 0)[0]
        for number, encoded in _fields(event.get(_EVENT_SUMMARY, b"")):
            value = dict(_fields(encoded)) if number == _SUMMARY_VALUE else {}
            tensor = dict(_fields(value.get(_VALUE_TENSOR, b"")))
            scalar = value.get(_VALUE_SIMPLE) or tensor.get(_TENSOR_FLOATS) or tensor.get(_TENSOR_CONTENT) or b""
            if len(scalar) == 4:
                tag = value.get(_VALUE_TAG, b"").decode(errors="replace")
                yield f"step {step}: {tag}={struct.unpack('<f', scalar)[0]:.9g}"


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    position = 0
    while position < len(message):
        key, start = _varint(message, position)
        if key & 7 == 0:
            position = _varint(message, start)[1]
        elif key & 7 == 2:
            length, start = _varint(message, start)
            position = start + length
        else:
            position = start + (8 if key & 7 == 1 else 4)
        yield key >> 3, message[start:position]


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = shift = 0
    while data[position] & 0x80:
        value, shift, position = value | (data[position] & 0x7F) << shift, shift + 7, position + 1
    return value | data[position] << shift, position + 1

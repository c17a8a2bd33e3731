"""Writes a GGUF file piece by piece.

The `gguf` package's writer takes each tensor whole, and cannot pass a key's bytes through unchanged.
"""

import struct
from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO

import numpy as np
from gguf import GGUF_VERSION, GGUFValueType, LlamaFileType
from numpy.typing import NDArray

from ..graph.types import TensorType
from .gguf_header import MAGIC, TYPE_NUMBERS

_FILE_TYPES = {"f32": 0, "q4_k": 14, "q5_k": 16, "q1_0": 40, "q2_0": 41, "f8_e4m3": 42, "mxfp4": 38, "nvfp4": 39}
"""Those that the `gguf` package may lack, or does not call MOSTLY_ and the label."""
_NUMBER_CODES = {
    GGUFValueType.BOOL: "?",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.FLOAT32: "f",
}


def file_type(label: str) -> int:
    """The value of `general.file_type` for a mixture such as `q4_k_m`."""
    return _FILE_TYPES[label] if label in _FILE_TYPES else LlamaFileType[f"MOSTLY_{label.upper()}"].value


def stored_value(value: Any, *, signed: bool = False) -> bytes:
    """A key's type and value, in the types that llama.cpp asks for: uint32, but int32 in arrays, and float32."""
    if isinstance(value, bytes):
        return struct.pack("<IIQ", GGUFValueType.ARRAY, GGUFValueType.UINT8, len(value)) + value
    items = value if isinstance(value, (list, tuple)) else [value]
    in_array = items is value
    kind = _type_of(items, signed or in_array)
    start = struct.pack("<IIQ", GGUFValueType.ARRAY, kind, len(items)) if in_array else struct.pack("<I", kind)
    if kind == GGUFValueType.STRING:
        return start + b"".join(map(_string, items))
    return start + struct.pack(f"<{len(items)}{_NUMBER_CODES[kind]}", *items)


def write_gguf(
    file: BinaryIO,
    keys: Mapping[str, bytes],
    tensors: Mapping[str, tuple[TensorType, Iterable[NDArray[np.uint8]]]],
    alignment: int,
) -> None:
    """Each key is a `stored_value`. Each tensor is its type, and its bytes in pieces."""
    file.write(MAGIC + struct.pack("<IQQ", GGUF_VERSION, len(tensors), len(keys)))
    for key, value in keys.items():
        file.write(_string(key) + value)
    offset = 0
    for name, (kind, _) in tensors.items():
        shape = kind.bounds
        file.write(_string(name))
        file.write(struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), TYPE_NUMBERS[kind.dtype], offset))
        offset += kind.nbytes + -kind.nbytes % alignment
    file.write(bytes(-file.tell() % alignment))
    for _, pieces in tensors.values():
        for piece in pieces:
            file.write(np.ascontiguousarray(piece).data)
        file.write(bytes(-file.tell() % alignment))


def _type_of(items: Iterable[Any], signed: bool) -> GGUFValueType:
    kinds = set(map(type, items))
    if kinds <= {str}:
        return GGUFValueType.STRING
    if kinds == {bool}:
        return GGUFValueType.BOOL
    if kinds == {int}:
        return GGUFValueType.INT32 if signed or min(items) < 0 else GGUFValueType.UINT32
    return GGUFValueType.FLOAT32


def _string(text: str) -> bytes:
    encoded = text.encode("utf-8", "replace")
    return struct.pack("<Q", len(encoded)) + encoded

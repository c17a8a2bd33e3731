"""The header of one GGUF file. The `gguf` package's reader needs many seconds for a large vocabulary."""

import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from ..errors import ModelFileError, UnsupportedError
from ..graph import dtypes
from ..graph.dtypes import DType
from ..graph.record import record
from ..graph.types import TensorType
from . import limits
from .diagnosis import cut_short, damaged, over_limit, quoted, wrong_content
from .file_tensor import FileTensor, check_extents
from .gguf_strings import leading_strings
from .sources import Source

MAGIC = b"GGUF"
DEFAULT_ALIGNMENT = 32
_SHORTEST_RUN = 1000

TENSOR_TYPES: dict[int, DType] = {
    0: dtypes.F32,
    1: dtypes.F16,
    2: dtypes.Q4_0,
    3: dtypes.Q4_1,
    6: dtypes.Q5_0,
    7: dtypes.Q5_1,
    8: dtypes.Q8_0,
    10: dtypes.Q2_K,
    11: dtypes.Q3_K,
    12: dtypes.Q4_K,
    13: dtypes.Q5_K,
    14: dtypes.Q6_K,
    16: dtypes.IQ2_XXS,
    17: dtypes.IQ2_XS,
    18: dtypes.IQ3_XXS,
    19: dtypes.IQ1_S,
    20: dtypes.IQ4_NL,
    21: dtypes.IQ3_S,
    22: dtypes.IQ2_S,
    23: dtypes.IQ4_XS,
    26: dtypes.I32,
    29: dtypes.IQ1_M,
    30: dtypes.BF16,
    34: dtypes.TQ1_0,
    35: dtypes.TQ2_0,
    39: dtypes.MXFP4,
    40: dtypes.NVFP4,
    41: dtypes.Q1_0,
    42: dtypes.Q2_0,
    43: dtypes.F8_E4M3,
    # Seamline has no such types. Their sizes are known, so they are an error only when read.
    24: DType("i8", 1, 1),
    25: DType("i16", 1, 2),
    27: DType("i64", 1, 8),
    28: DType("f64", 1, 8),
}
TYPE_NUMBERS = {dtype: number for number, dtype in TENSOR_TYPES.items()}

_U32, _U64 = struct.Struct("<I"), struct.Struct("<Q")
_STRING, _ARRAY = 8, 9
_NUMBER_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_NUMBERS = {kind: struct.Struct("<" + code) for kind, code in _NUMBER_CODES.items()}
_FIRST_READ = 1 << 18


@record
class GgufHeader:
    metadata: dict[str, Any]
    tensors: dict[str, FileTensor]
    stored_value: Callable[[str], bytes]


def read_gguf_header(source: Source) -> GgufHeader:
    cursor = _Cursor(source)
    _check_signature(cursor)
    tensor_count = cursor.count(_U64, "tensors", limits.TENSORS)
    key_count = cursor.count(_U64, "metadata keys", limits.METADATA_KEYS)
    metadata: dict[str, Any] = {}
    extents: dict[str, tuple[int, int]] = {}
    for _ in range(key_count):
        key = cursor.string()
        if key in metadata:
            raise damaged(source.name, f"the key {quoted(key)} appears twice")
        start = cursor.position
        metadata[key] = cursor.value(cursor.integer(_U32))
        extents[key] = start, cursor.position - start
    alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise damaged(source.name, f"its alignment, {quoted(alignment)}, is not a power of two")
    return GgufHeader(metadata, _read_tensors(cursor, tensor_count, alignment), lambda key: source.read(*extents[key]))


def _check_signature(cursor: "_Cursor") -> None:
    name = cursor.source.name
    if not cursor.data or not MAGIC.startswith(cursor.data[:4]):
        raise wrong_content(name, cursor.data[:256], "a GGUF model")
    cursor.take(len(MAGIC))
    version = cursor.integer(_U32)
    if version == 1:
        raise ModelFileError(f"{name} is GGUF version 1, which is obsolete. Get a newer file, or convert it again.")
    if version in (1 << 24, 2 << 24, 3 << 24):
        raise ModelFileError(f"{name} is a big-endian GGUF file. Get the ordinary, little-endian one.")
    if version not in (2, 3):
        raise ModelFileError(
            f"{name} claims GGUF version {version}; Seamline reads 2 and 3. Update Seamline, or download it again."
        )


def _read_tensors(cursor: "_Cursor", count: int, alignment: int) -> dict[str, FileTensor]:
    source = cursor.source
    entries: dict[str, tuple[TensorType, int]] = {}
    for _ in range(count):
        name = cursor.string()
        rank = cursor.count(_U32, "dimensions in a tensor", limits.GGUF_DIMENSIONS)
        innermost_first = [cursor.integer(_U64) for _ in range(rank)]
        type_id, offset = cursor.integer(_U32), cursor.integer(_U64)
        if type_id not in TENSOR_TYPES:
            raise UnsupportedError(
                f"Tensor {quoted(name)} of {source.name} has the unknown type {type_id}. "
                "The file may be made for a fork of llama.cpp; use a common quant type such as Q4_K_M."
            )
        if name in entries:
            raise damaged(source.name, f"tensor {quoted(name)} appears twice")
        if offset % alignment:
            raise damaged(source.name, f"tensor {quoted(name)} is not aligned to {alignment} bytes")
        entries[name] = TensorType(TENSOR_TYPES[type_id], tuple(reversed(innermost_first))), offset
    data_start = cursor.position + -cursor.position % alignment
    tensors = {name: FileTensor(name, kind, source, data_start + offset) for name, (kind, offset) in entries.items()}
    check_extents(source, tensors)
    return tensors


class _Cursor:
    """Reads values in order. The header's length is not stored, so the source is fetched in growing pieces."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.data = source.read(0, _FIRST_READ)
        self.position = 0
        self._array_values = 0

    def take(self, count: int) -> int:
        """Step over `count` bytes, and return where they start in `data`."""
        start = self.position
        self.position += count
        if self.position > len(self.data):
            self._fetch_up_to(self.position)
        return start

    def integer(self, layout: struct.Struct) -> int:
        start = self.take(layout.size)
        value: int = layout.unpack_from(self.data, start)[0]
        return value

    def count(self, layout: struct.Struct, what: str, limit: int) -> int:
        count = self.integer(layout)
        if count > limit:
            raise over_limit(self.source.name, what, count, limit)
        return count

    def string(self) -> str:
        start = self.take(self.integer(_U64))
        # Some old vocabularies hold pieces of characters.
        return self.data[start : self.position].decode("utf-8", "replace")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind == _STRING:
            return self.string()
        if kind == _ARRAY:
            return self._array(depth + 1)
        layout = self._number_layout(kind)
        start = self.take(layout.size)
        return layout.unpack_from(self.data, start)[0]

    def _array(self, depth: int) -> list[Any]:
        if depth > limits.ARRAY_NESTING:
            raise over_limit(self.source.name, "levels of nested arrays", depth, limits.ARRAY_NESTING)
        kind, count = self.integer(_U32), self.integer(_U64)
        self._array_values += count
        if self._array_values > limits.METADATA_VALUES:
            raise over_limit(self.source.name, "metadata values", self._array_values, limits.METADATA_VALUES)
        if kind == _STRING:
            return self._strings(count)
        if kind == _ARRAY:
            return [self._array(depth + 1) for _ in range(count)]
        layout = self._number_layout(kind)
        start = self.take(count * layout.size)
        numbers: list[Any] = np.frombuffer(self.data, layout.format, count, start).tolist()
        return numbers

    def _strings(self, count: int) -> list[str]:
        strings: list[str] = []
        while len(strings) < count:
            run: list[str] = []
            if count - len(strings) > _SHORTEST_RUN:
                run, self.position = leading_strings(self.data, self.position, count - len(strings))
                strings += run
            if len(run) < _SHORTEST_RUN:
                strings += self._single_strings(min(count - len(strings), _SHORTEST_RUN))
        return strings

    def _single_strings(self, count: int) -> list[str]:
        """`string`, inlined, since a whole vocabulary may be of the kind that `leading_strings` leaves."""
        strings: list[str] = []
        length_at = _U64.unpack_from
        while len(strings) < count:
            strings.append(self.string())  # handles whatever stopped the loop below
            data, position = self.data, self.position
            available = len(data)
            with suppress(struct.error, UnicodeDecodeError):
                for _ in range(count - len(strings)):
                    start = position + 8
                    end = start + length_at(data, position)[0]
                    if end > available:
                        break
                    strings.append(data[start:end].decode())
                    position = end
            self.position = position
        return strings

    def _number_layout(self, kind: int) -> struct.Struct:
        if kind not in _NUMBERS:
            raise damaged(self.source.name, f"a metadata value has the unknown type {kind}")
        return _NUMBERS[kind]

    def _fetch_up_to(self, end: int) -> None:
        if end > limits.HEADER_BYTES:
            raise over_limit(self.source.name, "bytes of header", end, limits.HEADER_BYTES)
        if end <= self.source.size:
            goal = min(max(end, 3 * len(self.data)), limits.HEADER_BYTES)
            self.data += self.source.read(len(self.data), goal - len(self.data))
        if end > len(self.data):
            raise cut_short(self.source, end)

"""The header of one safetensors file. The `safetensors` package copies tensors, and needs torch for bf16."""

from math import gcd, prod
from typing import Any

from ..graph import dtypes
from ..graph.dtypes import DType
from ..graph.types import TensorType
from . import limits
from .diagnosis import cut_short, damaged, over_limit, quoted, wrong_content
from .file_tensor import FileTensor, check_extents
from .folders import parse_json_object
from .sources import Source

_TYPES = {"F32": dtypes.F32, "F16": dtypes.F16, "BF16": dtypes.BF16, "F8_E4M3": dtypes.F8_E4M3, "I32": dtypes.I32}
_LENGTH_BYTES = 8


def looks_like_safetensors(start: bytes) -> bool:
    return start[_LENGTH_BYTES:].startswith(b"{") and not any(start[4:_LENGTH_BYTES])


def read_safetensors_header(source: Source) -> dict[str, FileTensor]:
    start = source.read(0, 256)
    if 0 < len(start) <= _LENGTH_BYTES:
        raise cut_short(source, _LENGTH_BYTES + 1)
    if not looks_like_safetensors(start):
        raise wrong_content(source.name, start, "a safetensors file")
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    if length > limits.HEADER_BYTES:
        raise over_limit(source.name, "bytes of header", length, limits.HEADER_BYTES)
    data_start = _LENGTH_BYTES + length
    if data_start > source.size:
        raise cut_short(source, data_start)
    entries = parse_json_object(source.read(_LENGTH_BYTES, length), source.name)
    entries.pop("__metadata__", None)
    if len(entries) > limits.TENSORS:
        raise over_limit(source.name, "tensors", len(entries), limits.TENSORS)
    tensors = {name: _tensor(source, data_start, name, entry) for name, entry in entries.items()}
    check_extents(source, tensors)
    return tensors


def _tensor(source: Source, data_start: int, name: str, entry: Any) -> FileTensor:
    match entry:
        case {"dtype": str(type_name), "shape": list(shape), "data_offsets": [begin, end]} if (
            len(shape) <= limits.SAFETENSORS_DIMENSIONS and all(map(_is_size, (*shape, begin, end))) and begin <= end
        ):
            dtype = _TYPES.get(type_name) or _foreign_type(type_name, prod(shape), end - begin)
            kind = TensorType(dtype, tuple(shape))
            if kind.nbytes != end - begin:
                raise damaged(source.name, f"tensor {quoted(name)} has {end - begin} bytes, which is not {kind}")
            return FileTensor(name, kind, source, data_start + begin)
    raise damaged(source.name, f"tensor {quoted(name)} is described as {quoted(entry)}")


def _foreign_type(type_name: str, values: int, nbytes: int) -> DType:
    """A stand-in for a type that Seamline lacks, so that a mask or a counter beside the weights does no harm."""
    name = type_name.lower()
    if name in dtypes.DTYPES or not name.isidentifier() or len(name) > 32:
        name = "unknown"
    if 0 < nbytes < values:  # types narrower than a byte
        common = gcd(values, nbytes)
        return DType(name, values // common, nbytes // common)
    return DType(name, 1, max(1, nbytes // max(1, values)))


def _is_size(value: object) -> bool:
    return type(value) is int and 0 <= value < 1 << 63

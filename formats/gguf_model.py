"""A GGUF model: one file, or a set of shards."""

import re
from collections.abc import Iterable

from ..errors import ModelFileError
from . import limits
from .diagnosis import damaged, over_limit, quoted
from .file_tensor import FileTensor
from .folders import Folder
from .gguf_header import GgufHeader, read_gguf_header
from .model_file import ModelFile
from .ollama.dialects import in_llama_cpps_terms
from .sources import AbsentFileError

SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_COMPANION = re.compile(r"mmproj|(^|[-._])imatrix\.gguf$|^(\.|imatrix)", re.IGNORECASE)
DRAFT_HEAD = re.compile(r"(^|[-._/])(mtp|dflash|eagle3|dspark)[-._/]", re.IGNORECASE)
"""At the start of a name it is one. Further on, it may be a whole model that holds one."""
_QUANTIZED_WITH_IMATRIX = re.compile(r"[-._][IT]?Q\d\w*[-._]imatrix\.gguf$", re.IGNORECASE)


def gguf_models(files: Iterable[str]) -> list[str]:
    """One name for each model among `files`, without the projectors, statistics and draft heads kept beside them."""
    models: dict[str, str] = {}
    for name in sorted(files):
        base = name.rpartition("/")[2].lower()
        is_companion = _COMPANION.search(_QUANTIZED_WITH_IMATRIX.sub("", base)) or DRAFT_HEAD.match(base)
        if base.endswith(".gguf") and not is_companion:
            models.setdefault(shard_names(name)[0], name)
    return list(models.values())


def shard_names(name: str) -> list[str]:
    """All files of the set that `name` belongs to, going by its name alone."""
    match = SHARD_NAME.fullmatch(name)
    if match is None or not 1 <= int(match["number"]) <= int(match["count"]):
        return [name]
    stem, count, suffix = match.group("stem", "count", "suffix")
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def open_gguf(folder: Folder, file: str, model_name: str) -> ModelFile:
    header = read_gguf_header(folder.open(file))
    count = _split_value(header, "split.count", model_name)
    if count > 1:
        header = _join_shards(folder, file, header, count)
    # A GGUF file is complete in itself, so whatever lies beside it must not change it.
    stored = ModelFile(model_name, "gguf", header.metadata, header.tensors, lambda name: None, header.stored_value)
    return in_llama_cpps_terms(stored)


def _join_shards(folder: Folder, file: str, opened: GgufHeader, count: int) -> GgufHeader:
    where = f"{folder.name}/{file}"
    if count > limits.SHARDS:
        raise over_limit(where, "shards", count, limits.SHARDS)
    names = shard_names(file)
    if len(names) != count:
        raise ModelFileError(
            f"{where} is one of {count} shards, but its name does not lead to the others. "
            f"Name them NAME-00001-of-{count:05}.gguf and so on."
        )
    if missing := [name for name in names if name not in folder.files]:
        raise AbsentFileError(
            f"{missing[0]} is missing from {folder.name} ({count - len(missing)} of {count} shards are there). "
            "Download every shard into the same folder."
        )
    headers = [opened if name == file else read_gguf_header(folder.open(name)) for name in names]
    tensors: dict[str, FileTensor] = {}
    for number, (name, header) in enumerate(zip(names, headers, strict=True)):
        place = _split_value(header, "split.no", name), _split_value(header, "split.count", name)
        if place != (number, count):
            raise ModelFileError(
                f"{folder.name}/{name} holds shard {place[0] + 1} of {place[1]}, not {number + 1} of {count}. "
                "Download the shards again, keeping their names."
            )
        if repeated := tensors.keys() & header.tensors.keys():
            raise damaged(where, f"tensor {quoted(min(repeated))} is in two of its shards")
        tensors |= header.tensors
    expected = headers[0].metadata.get("split.tensors.count", len(tensors))
    if expected != len(tensors):
        raise damaged(where, f"its shards hold {len(tensors)} tensors in place of {quoted(expected)}")
    return GgufHeader(headers[0].metadata, tensors, headers[0].stored_value)


def _split_value(header: GgufHeader, key: str, name: str) -> int:
    value = header.metadata.get(key, 0)
    if type(value) is not int or value < 0:
        raise damaged(name, f"{key} is {quoted(value)}")
    return value

"""A folder in the layout of transformers: `config.json`, safetensors weights and tokenizer files."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial

from ..errors import ModelFileError
from ..graph.lazy import lazy
from . import limits
from .diagnosis import damaged, over_limit, quoted
from .file_tensor import FileTensor
from .folders import Folder, read_json, read_text, stays_inside
from .model_file import ModelFile, StoredTensor
from .safetensors_header import read_safetensors_header
from .sentence_modules import module_tensors
from .sources import AbsentFileError

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILE = "adapter_model.safetensors"
TIKTOKEN_FILE = "tiktoken.model"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", TIKTOKEN_FILE)
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")


def weights_entry(files: Collection[str]) -> str | None:
    """The file that holds or lists the weights."""
    for name in (SINGLE_FILE, INDEX):
        if name in files:
            return name
    others = [name for name in files if name.lower().endswith(".safetensors") and "/" not in name]
    return others[0] if len(others) == 1 and "-of-" not in others[0] else None


def holds_checkpoint(files: Collection[str]) -> bool:
    return CONFIG in files and weights_entry(files) is not None


def has_tokenizer(files: Collection[str]) -> bool:
    return any(name in files for name in TOKENIZER_FILES)


def open_safetensors(folder: Folder, model_name: str, *, entry: str | None = None, lazy: bool = False) -> ModelFile:
    """With `lazy`, the weights' headers wait until they are asked for: a tokenizer's user never asks."""
    config = read_json(folder, CONFIG) or {}
    if ADAPTER_CONFIG in folder.files:
        config[ADAPTER_CONFIG] = read_json(folder, ADAPTER_CONFIG)
    named = config.get("transformers_weights")  # transformers loads this file in place of the usual ones
    entry = entry or (str(named) if named else weights_entry(folder.files))
    read = partial(_read_tensors, folder, entry)
    only_a_tokenizer = (entry is None or ADAPTER_CONFIG in folder.files) and has_tokenizer(folder.files)
    tensors = _LazyTensors(read) if lazy or only_a_tokenizer else read()
    return ModelFile(model_name, "safetensors", config, tensors, partial(read_text, folder))


class _LazyTensors(Mapping[str, StoredTensor]):
    def __init__(self, read: Callable[[], Mapping[str, StoredTensor]]) -> None:
        self._read = read

    @lazy
    def _tensors(self) -> Mapping[str, StoredTensor]:
        return self._read()

    def __getitem__(self, name: str) -> StoredTensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def _read_tensors(folder: Folder, entry: str | None) -> dict[str, FileTensor]:
    if ADAPTER_CONFIG in folder.files:
        return _read_adapter(folder)
    if entry is None:
        _check_tokenizer_only(folder)
        return {}
    if CONFIG not in folder.files:
        raise AbsentFileError(f"{folder.name} has weights but no {CONFIG}. Put the model's {CONFIG} beside them.")
    if entry not in folder.files:
        raise AbsentFileError(f"{folder.name} lacks its weights, {quoted(entry)}. Download them into that folder.")
    is_index = entry.endswith(".index.json")
    tensors = _read_shards(folder, entry) if is_index else read_safetensors_header(folder.open(entry))
    return tensors | module_tensors(folder)


def _read_adapter(folder: Folder) -> dict[str, FileTensor]:
    """Such a folder stands for its adapter, whatever else it holds."""
    if ADAPTER_FILE not in folder.files:
        raise AbsentFileError(
            f"{folder.name} has {ADAPTER_CONFIG} but no {ADAPTER_FILE}. Download it, or save the adapter as "
            "safetensors: Seamline never loads PyTorch pickles, because they can run code."
        )
    return read_safetensors_header(folder.open(ADAPTER_FILE))


def _check_tokenizer_only(folder: Folder) -> None:
    names = [name.lower() for name in folder.files if "/" not in name]
    if any(name.endswith(".safetensors") for name in names):
        raise AbsentFileError(f"{INDEX} is missing from {folder.name}. Download it into the folder of the shards.")
    if any(name.endswith(_PICKLE_SUFFIXES) and not name.startswith("training_args") for name in names):
        raise ModelFileError(
            f"{folder.name} has its weights only as PyTorch pickles, which Seamline never loads because they can "
            "run code. Use a safetensors or GGUF version of the model."
        )
    if not has_tokenizer(folder.files):
        raise AbsentFileError(
            f"{folder.name} holds no model. Name a GGUF file, or a folder with {CONFIG} and safetensors weights."
        )


def _read_shards(folder: Folder, index: str) -> dict[str, FileTensor]:
    where = f"{folder.name}/{index}"
    weight_map = (read_json(folder, index) or {}).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
        raise damaged(where, "it has no weight_map from tensors to files")
    shards = sorted(set(weight_map.values()))
    if len(shards) > limits.SHARDS:
        raise over_limit(where, "shards", len(shards), limits.SHARDS)
    for shard in shards:
        if not stays_inside(shard):
            raise damaged(where, f"it names the shard {quoted(shard)}, which is outside its folder")
        if shard not in folder.files:
            raise AbsentFileError(f"{shard} is missing from {folder.name}. Download every shard into that folder.")
    headers = {shard: read_safetensors_header(folder.open(shard)) for shard in shards}
    for name, shard in weight_map.items():
        if name not in headers[shard]:
            raise damaged(where, f"it places tensor {quoted(name)} in {shard}, which has no such tensor")
    # Those that the index leaves out count too, as they do in transformers.
    unlisted = {
        name: tensor for header in headers.values() for name, tensor in header.items() if name not in weight_map
    }
    return {name: headers[shard][name] for name, shard in weight_map.items()} | unlisted

"""The modules that a sentence-transformers folder chains together, and their files."""

import re
from collections.abc import Collection
from typing import NamedTuple

from .diagnosis import damaged, quoted
from .file_tensor import FileTensor
from .folders import Folder, parse_json_object, read_text, stays_inside
from .model_file import TextFiles
from .safetensors_header import read_safetensors_header

MODULES = "modules.json"
TRANSFORMER_CONFIG, PROMPTS_CONFIG = "sentence_bert_config.json", "config_sentence_transformers.json"
_MODULE_CONFIG = re.compile(r"[0-9]{1,2}_\w+/config\.json")
_MOST_MODULES = 32


class Module(NamedTuple):
    kind: str
    """Its class, such as Pooling. One that is not sentence-transformers' own keeps its whole dotted name."""
    path: str


def read_modules(read: TextFiles, name: str) -> list[Module]:
    """None for a folder that is transformers' alone."""
    if (text := read(MODULES)) is None:
        return []
    entries = parse_json_object(f'{{"modules": {text}}}', where := f"{name}/{MODULES}")["modules"]
    if not isinstance(entries, list) or not 0 < len(entries) <= _MOST_MODULES:
        raise damaged(where, f"it must be a list of 1 to {_MOST_MODULES} modules")
    modules = []
    for entry in entries:
        kind, path = (entry.get("type"), entry.get("path")) if isinstance(entry, dict) else (None, None)
        if not isinstance(kind, str) or not isinstance(path, str) or (path and not stays_inside(path)):
            raise damaged(where, f"{quoted(entry)} needs a type, and a path inside the folder")
        modules.append(Module(kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind, path))
    return modules


def module_configs(files: Collection[str]) -> list[str]:
    """The text files among these that describe the modules."""
    if MODULES not in files:
        return []
    return [
        name
        for name in files
        if name in (MODULES, TRANSFORMER_CONFIG, PROMPTS_CONFIG) or _MODULE_CONFIG.fullmatch(name)
    ][: _MOST_MODULES + 3]


def module_tensors(folder: Folder) -> dict[str, FileTensor]:
    """Under names like `2_Dense/linear.weight`."""
    modules = read_modules(lambda name: read_text(folder, name), folder.name)
    files = {path: f"{path}/model.safetensors" for _, path in modules if path}
    return {
        f"{path}/{name}": tensor
        for path, file in files.items()
        if file in folder.files
        for name, tensor in read_safetensors_header(folder.open(file)).items()
    }

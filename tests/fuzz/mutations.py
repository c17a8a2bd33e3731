"""Changes to a model that mostly keep its container readable, so that they reach what lies behind the reader."""

import copy
import json
import struct
from dataclasses import dataclass
from functools import cache
from math import inf, nan
from pathlib import Path
from random import Random

from seamline.formats import open_model
from seamline.formats.gguf_header import TYPE_NUMBERS

INTEGERS = (0, 1, 2, 3, 7, 16, 33, 64, 255, 4096, 10**6, 2**24, 2**31 - 1, 2**31, 2**32 - 1, 2**63 - 1, -1, -(2**31))
FRACTIONS = (0.0, 0.5, 1.0, 1.5, -1.0, 1e-45, 1e-320, 1e9, 3e38, 1e308, inf, -inf, nan)
TEXTS = ("", " ", "é\0", "a b c", "../up", "<0xZZ>", "<|im_end|>", "{{", "(a", "x" * 5000)
WORDS = ("llama", "gpt2", "gemma3", "qwen3moe", "phi3", "granite", "yarn", "linear", "longrope", "llama3", "Sequence")
OTHERS = (True, False, [], [0], [1, 2], [2.5, nan], ["a"], [[1]], [True, False])
ONLY_IN_JSON = (None, {}, {"type": "yarn"}, [None], [{}], "\ud800", 10**400, [10**400] * 8)

# Keys that the seeds lack, and that are read if they are there.
GGUF_KEYS = (
    *(f"{{}}.rope.scaling.{key}" for key in ("type", "factor", "attn_factor", "original_context_length")),
    *(f"{{}}.rope.scaling.yarn_beta_{key}" for key in ("fast", "slow")),
    *(f"{{}}.attention.{key}" for key in ("scale", "sliding_window", "sliding_window_pattern", "value_length")),
    *(f"{{}}.{key}" for key in ("expert_count", "expert_used_count", "logit_scale", "attn_logit_softcapping")),
    *(f"general.sampling.{key}" for key in ("temp", "top_k", "top_p", "penalty_last_n", "penalty_repeat")),
    *(f"tokenizer.ggml.{key}" for key in ("scores", "eot_token_id", "add_bos_token", "add_space_prefix")),
    *("general.alignment", "split.count", "split.no", "tokenizer.chat_template.tool_use"),
)
JSON_KEYS = (
    *("head_dim", "partial_rotary_factor", "rope_scaling", "rope_parameters", "layer_types", "text_config", "factor"),
    *("sliding_window", "use_sliding_window", "sliding_window_pattern", "original_max_position_embeddings", "mscale"),
    *("attention_factor", "beta_fast", "beta_slow", "added_tokens_decoder", "add_bos_token", "n_inner", "top_k"),
)
JSON_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "generation_config.json")
_HEADER = "model.safetensors"


def other_value(rng: Random, old, *, in_json: bool):
    """More often than not of the same type, since a wrong type is refused early."""
    if rng.random() < 0.7:
        match old:
            case bool():
                return not old
            case int():
                return rng.choice((*INTEGERS, *(old - 1, old + 1, old * 2, old // 2) * 3))
            case float():
                return rng.choice((*FRACTIONS, old * 2))
            case str():
                cut = rng.randrange(len(old) + 1)
                return rng.choice((rng.choice(TEXTS), rng.choice(WORDS), old[:cut], old[:cut] + old[cut + 1 :]))
            case [_, *_]:
                return rng.choice((old[:-1], old[:1], old + old[-1:], old + old, old[::-1]))
    return copy.deepcopy(rng.choice(rng.choice((INTEGERS, FRACTIONS, TEXTS, OTHERS, ONLY_IN_JSON)[: 4 + in_json])))


def change_inside(rng: Random, tree, *, in_json: bool, new_keys=()) -> str:
    """Replace, remove or add one value at any depth."""
    path = []
    while True:
        if isinstance(tree, dict) and new_keys and (not tree or rng.random() < 0.15):
            key = rng.choice(new_keys)
            tree[key] = other_value(rng, rng.choice((4, 2.0)), in_json=in_json)
            return f"{[*path, key]} = {tree[key]!r:.60}"
        if not tree:
            return "nothing"
        path.append(key := rng.choice(list(tree) if isinstance(tree, dict) else range(len(tree))))
        if isinstance(tree[key], dict | list) and tree[key] and rng.random() < 0.75:
            tree = tree[key]
        elif rng.random() < 0.12:
            del tree[key]
            return f"{path} removed"
        else:
            tree[key] = other_value(rng, tree[key], in_json=in_json)
            return f"{path} = {tree[key]!r:.60}"


@dataclass
class Tensor:
    name: str
    shape: list
    kind: int | str
    start: int
    nbytes: int


def change_tensor(rng: Random, tensors: list[Tensor], data: bytearray, kinds) -> str:
    tensor = rng.choice(tensors)
    shape, axis = tensor.shape, rng.randrange(len(tensor.shape) or 1)
    match way := rng.choice(("drop", "rename", "smaller", "smaller", "size", "rank", "type", "start", "data", "data")):
        case "drop":
            tensors.remove(tensor)
        case "rename":
            other = rng.choice(tensors)
            renamed = rng.choice((other.name, tensor.name.replace("weight", "bias"), rng.choice(TEXTS)))
            other.name, tensor.name = (tensor.name if renamed == other.name else other.name), renamed
        case "smaller" if shape and shape[axis]:
            size = rng.choice((0, 1, shape[axis] // 2, shape[axis] - 1))
            tensor.nbytes, shape[axis] = tensor.nbytes * size // shape[axis], size
        case "size" if shape:
            shape[axis] = rng.choice(INTEGERS)
        case "rank":
            tensor.shape = rng.choice(([1, *shape], [*shape, 1], shape[::-1], shape[1:], []))
        case "type":
            tensor.kind = rng.choice(kinds)
        case "start":
            tensor.start += rng.choice((1, 2, 32, -32, 2**40, 2**63 - 32))
        case "data" if 0 <= tensor.start < len(data):
            filling = rng.choice((b"\0", b"\xff", b"\x7f", b"\x7b", rng.randbytes(7)))
            count = min(rng.choice((4, 64, tensor.nbytes)), len(data) - tensor.start)
            data[tensor.start : tensor.start + count] = (filling * count)[:count]
    return f"{way}: {tensor!r:.160}"


def resize_everywhere(rng: Random, keys: dict, tensors: list[Tensor]) -> str:
    """Sizes that agree with each other pass the builder, and bring odd shapes to the planner and the kernels."""
    old, new = rng.choice(((96, 1), (96, 33), (96, 0), (32, 2), (32, 6), (64, 32), (64, 8), (384, 301), (4, 1), (6, 2)))
    keys |= {key: new for key, value in keys.items() if value == old}
    for tensor in tensors:
        tensor.nbytes = tensor.nbytes * new ** tensor.shape.count(old) // old ** tensor.shape.count(old)
        tensor.shape = [new if size == old else size for size in tensor.shape]
    return f"each size of {old} made {new}"


def change_bytes(rng: Random, content: bytes, header_bytes: int) -> tuple[bytes, str]:
    place = rng.randrange(rng.choice((24, header_bytes)))
    if rng.random() < 0.2:
        place = rng.choice((place, rng.randrange(len(content))))
        return content[:place], f"cut at {place}"
    new = rng.choice((rng.randbytes(1), struct.pack("<q", rng.choice(INTEGERS))[: rng.choice((4, 8))]))
    return content[:place] + new + content[place + len(new) :], f"{new} at {place}"


def mutate(rng: Random, seed: Path, folder: Path) -> tuple[Path, list[str]]:
    """A changed copy of `seed` in `folder`, and what was changed."""
    count = rng.choice((1, 1, 1, 2, 3))
    return (_mutate_checkpoint if seed.is_dir() else _mutate_gguf)(rng, seed, folder, count)


def _mutate_gguf(rng, seed, folder, count):
    model, stored, data = _read_gguf(seed)
    keys = {key: copy.copy(value) for key, value in model.metadata.items()}
    tensors, data, changes = copy.deepcopy(stored), bytearray(data), []
    new_keys = [key.format(keys["general.architecture"]) for key in GGUF_KEYS]
    ways = rng.choices(("key", "tensor", "bytes", "sizes"), (6, 3, 1, 1), k=count)
    changes += [resize_everywhere(rng, keys, tensors) for way in ways if way == "sizes"]
    changes += [change_inside(rng, keys, in_json=False, new_keys=new_keys) for way in ways if way == "key"]
    changes += [change_tensor(rng, tensors, data, range(44)) for way in ways if way == "tensor"]
    parts = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(keys))]
    for key, value in keys.items():
        unchanged = repr(value) == repr(model.metadata.get(key))
        parts += [_string(key), model.stored_value(key) if unchanged else b"".join(_typed(value))]
    for tensor in tensors:
        sizes, start = [size % 2**64 for size in reversed(tensor.shape)], tensor.start % 2**64
        parts += [_string(tensor.name), struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, tensor.kind, start)]
    header = b"".join(parts)
    content = header + bytes(-len(header) % 32) + data
    if "bytes" in ways:
        content, change = change_bytes(rng, content, len(header))
        changes.append(change)
    (folder / "model.gguf").write_bytes(content)
    return folder / "model.gguf", changes


@cache
def _read_gguf(path):
    model = open_model(path)
    first = min(tensor.start for tensor in model.tensors.values())
    tensors = [
        Tensor(name, list(each.type.shape), TYPE_NUMBERS[each.type.dtype], each.start - first, each.type.nbytes)
        for name, each in model.tensors.items()
    ]
    return model, tensors, path.read_bytes()[first:]


def _typed(value) -> tuple[bytes, bytes]:
    """GGUF's number for the type, and the value. An array keeps the items that are like its last."""
    match value:
        case str():
            return struct.pack("<I", 8), _string(value)
        case list():
            items = [_typed(item) for item in value]
            kind = items[-1][0] if items else struct.pack("<I", 5)
            kept = [content for its_kind, content in items if its_kind == kind]
            return struct.pack("<I", 9), kind + struct.pack("<Q", len(kept)) + b"".join(kept)
        case int() if value >= 2**63 or value < -(2**63):
            return struct.pack("<I", 10), struct.pack("<Q", value % 2**64)
    kind, code = {bool: (7, "?"), int: (11, "q"), float: (12, "d")}[type(value)]
    return struct.pack("<I", kind), struct.pack(f"<{code}", value)


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(encoded := text.encode())) + encoded


def _mutate_checkpoint(rng, seed, folder, count):
    files, changes = {path.name: path.read_bytes() for path in seed.iterdir()}, []
    for name in sorted(rng.choices((*JSON_FILES, _HEADER), (10, 4, 2, 1, 5), k=count)):
        if name == _HEADER:
            continue
        tree = json.loads(files[name])
        changes.append(f"{name}: {change_inside(rng, tree, in_json=True, new_keys=JSON_KEYS)}")
        files[name] = json.dumps(tree).encode()
    if len(changes) < count:
        files[_HEADER], change = _mutate_safetensors(rng, files[_HEADER])
        changes.append(change)
    if rng.random() < 0.08:
        name = rng.choice(sorted(files))
        files[name], change = change_bytes(rng, files[name], min(len(files[name]), 2000))
        changes.append(f"{name}: {change}")
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder, changes


def _mutate_safetensors(rng, content):
    end = 8 + int.from_bytes(content[:8], "little")
    entries, data = json.loads(content[8:end]), bytearray(content[end:])
    entries.pop("__metadata__", None)
    tensors = [
        Tensor(name, entry["shape"], entry["dtype"], (span := entry["data_offsets"])[0], span[1] - span[0])
        for name, entry in entries.items()
    ]
    change = change_tensor(rng, tensors, data, ("I32", "U32", "F16", "BF16", "F8_E4M3", "Q8_0", ""))
    entries = {
        each.name: {"dtype": each.kind, "shape": each.shape, "data_offsets": [each.start, each.start + each.nbytes]}
        for each in tensors
    }
    if rng.random() < 0.2:
        change += f"; {change_inside(rng, entries, in_json=True)}"
    header = json.dumps(entries).encode()  # not padded, so the weights may be at any address
    return struct.pack("<Q", len(header)) + header + data, change

"""Changed copies of model files, and their logits."""

import json
import re
import shutil

import gguf
import numpy as np
from safetensors.numpy import load_file, save_file
from tiny_models import TOKENS

import seamline
from seamline.cli.main import execute


def logits_of(model, tokens=TOKENS, **options):
    with seamline.load(model, **{"devices": "cpu", **options}) as llm:
        return llm.logits(tokens)


def exact_logits(model, tokens=TOKENS, **options):
    """With nothing rounded to f16, so that they can be held to transformers' closely."""
    return logits_of(model, tokens, **{"devices": "reference", "cache_type_k": "f32", "cache_type_v": "f32", **options})


def edited_checkpoint(source, folder, *, config=None, tensors=None):
    """`config` and `tensors` are functions that change a dict in place."""
    shutil.copytree(source, folder)
    if config:
        keys = json.loads((folder / "config.json").read_text())
        config(keys)
        (folder / "config.json").write_text(json.dumps(keys))
    if tensors:
        arrays = load_file(source / "model.safetensors")
        tensors(arrays)
        save_file(
            {name: array.copy() for name, array in arrays.items()}, folder / "model.safetensors", {"format": "pt"}
        )
    return folder


def edited_gguf(source, path, *, keys=None, whole_keys=None, tensors=None, architecture=None, **writer_options):
    """`keys` lack the architecture's prefix, unlike `whole_keys`; None removes one. `tensors` edits a dict."""
    reader = gguf.GGUFReader(source)
    architecture = architecture or reader.fields["general.architecture"].contents()
    changes = {f"{architecture}.{key}": value for key, value in (keys or {}).items()} | (whole_keys or {})
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture" and key not in changes:
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in changes.items():
        if isinstance(value, np.uint32):
            writer.add_uint32(key, int(value))
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    arrays = {tensor.name: tensor.data.copy() for tensor in reader.tensors}
    if tensors:
        tensors(arrays)
    for name, array in arrays.items():
        writer.add_tensor(name, array.copy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def factored_out(tensors):
    """The same model, with scales. Every third matrix has no scale, so that a gate may have one of its two."""
    rng = np.random.default_rng(0)
    for number, name in enumerate([name for name, data in tensors.items() if data.ndim > 1]):
        if number % 3 != 1:
            stem, scales = name.removesuffix("weight"), np.float32(rng.uniform(0.01, 0.5, tensors[name].shape[:-2]))
            tensors[name] /= scales[..., None, None]
            tensors[f"{stem}scale"], tensors[f"{stem}input_scale"] = scales.reshape(-1), scales.reshape(-1) * 3


def keys_of(path):
    """Each key's types and value."""
    fields = gguf.GGUFReader(path).fields.values()
    return {field.name: (field.types, field.contents()) for field in fields if not field.name.startswith("GGUF.")}


def rotated_gguf(source, path, block, signed=True, keys=None):
    """The same model, with its matrices rotated. `keys` change those under `prism.hadamard`."""
    shapes = {tensor.name: tensor.data.shape for tensor in gguf.GGUFReader(source).tensors}
    names = [name for name, shape in shapes.items() if len(shape) > 1 and not re.search("_inp|conv|alpha|beta", name)]
    widths, rng = sorted({shapes[name][-1] for name in names}), np.random.default_rng(0)
    signs = {width: rng.choice([1, -1] if signed else [1], width) for width in widths}
    hadamard = np.array([[(-1) ** (i & j).bit_count() for i in range(block)] for j in range(block)]) / block**0.5

    def rotate(tensors):
        for name in names:
            data = tensors[name]
            if "ssm_out" in name:  # back to a checkpoint's order, for HYBRID's two key heads and four value heads
                data = data.reshape(len(data), 2, 2, -1).swapaxes(1, 2).reshape(data.shape)
            tensors[name] = np.float32((data * signs[data.shape[-1]]).reshape(-1, block) @ hadamard).reshape(data.shape)

    own = {
        "version": 1 if "output.weight" in names else 2,
        "tied_output": "output.weight" not in names,
        "block_size": block,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit" if signed else "identity",
        "sign_widths": widths if signed else None,
        "sign_values": np.concatenate(list(signs.values())).tolist() if signed else None,
        "weight_names": [name for name in names if name != "token_embd.weight"],
        "inverse_weight_names": ["token_embd.weight"],
        "gdn_v_grouped": True,
    }
    whole = {f"prism.hadamard.{key}": value for key, value in (own | (keys or {})).items()}
    unsigned = {key: np.uint32(value) for key, value in whole.items() if type(value) is int}
    return edited_gguf(source, path, whole_keys=whole | unsigned, tensors=rotate)


def written(model, folder, label="f32"):
    """By `seamline quantize`."""
    out = folder / f"written-{label}.gguf"
    assert execute(["quantize", str(model), str(out), label]) == 0
    return out

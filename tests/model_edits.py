"""Changed copies of model files, and their logits."""

import json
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
        if value is not None:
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


def written(model, folder, label="f32"):
    """By `seamline quantize`."""
    out = folder / f"written-{label}.gguf"
    assert execute(["quantize", str(model), str(out), label]) == 0
    return out

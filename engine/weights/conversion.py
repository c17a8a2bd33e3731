"""Writes a model as a GGUF file, with the weights that quantizing at load would give it."""

import os
import struct
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from gguf import GGML_QUANT_VERSION

from ...backends.host_memory import upload_spans
from ...backends.interface import WeightData
from ...errors import ModelFileError, NumericsError, OptionError, SeamlineWarning
from ...formats.atomic import replace_when_done
from ...formats.codec import all_finite
from ...formats.diagnosis import quoted
from ...formats.file_tensor import FileTensor
from ...formats.gguf_header import DEFAULT_ALIGNMENT
from ...formats.gguf_writer import file_type, stored_value, write_gguf
from ...formats.model_file import SIGNED_KEYS
from ...graph.types import TensorType
from ...scheduler.trials import DECODE
from ...text import gguf_tokenizer_metadata
from ...text.sampling.keywords import gguf_sampling_metadata
from ...text.tokenizer.to_gguf import gguf_model_name
from ..embedding.model import EmbeddingModel
from ..model import Model, rows_indexed_by
from ..progress import byte_progress
from .rope_order import in_adjacent_order
from .weight_data import Bytes, converted, with_scales_folded


def write_model(model: Model, path: str | os.PathLike[str], label: str) -> None:
    _spare_the_source(model, path)
    weights = model.weights_as(label, _merged(model, model.stored_weights))
    if original_value := model.file.stored_value:
        keys = {key: original_value(key) for key in model.file.metadata if not key.startswith("split.")}
        for key, value in model.stored.updated_keys.items():  # the weights are in today's form too
            keys[f"{model.architecture.name}.{key}"] = _stored(key, value, model.file.name)
        alignment = model.file.metadata.get("general.alignment", DEFAULT_ALIGNMENT)
    else:
        keys, weights = _from_checkpoint(model, weights)
        alignment = DEFAULT_ALIGNMENT
    written = _with_experts_joined(model, weights)
    keys["general.file_type"] = stored_value(file_type(label))
    keys["general.quantization_version"] = stored_value(GGML_QUANT_VERSION)
    if model.quantizes_again(weights):
        _warn(f"{model.file.name} is quantized already: quantizing it again loses more than starting from f16 or bf16")
    try:
        with (
            replace_when_done(path) as partial,
            partial.open("wb") as file,
            byte_progress(f"Writing {label}", sum(weight.type.nbytes for weight in weights.values())) as advance,
        ):
            tensors = {name: (weight.type, _pieces(name, weight, advance)) for name, weight in written.items()}
            write_gguf(file, keys, tensors, alignment)
    finally:
        model.encoder.close()


def _merged(model: Model, weights: Mapping[str, WeightData]) -> Mapping[str, WeightData]:
    return model.adapters.merged(weights) if model.adapters else weights


def _with_experts_joined(model: Model, weights: dict[str, WeightData]) -> dict[str, WeightData]:
    """Gate and up stay together if they came so: for some architectures llama.cpp reads them in no other way."""
    written = dict(weights)
    for name, whole in with_scales_folded(_merged(model, model.stored.joined_experts)).items():
        gate, _ = (written.pop(name.replace("gate_up", part), None) for part in ("gate", "up"))
        if gate:
            written[name] = converted(whole, gate.type.dtype, model.encoder.convert)
    return written


def _spare_the_source(model: Model, path: str | os.PathLike[str]) -> None:
    """However the model was named: by its folder, by another shard or by its hub name."""
    tensors = (tensor for file in model.files for tensor in file.tensors.values())
    for source in {tensor.source.name for tensor in tensors if isinstance(tensor, FileTensor)}:
        with suppress(OSError):
            if os.path.samefile(source, os.path.expanduser(path)):
                raise OptionError(f"{path} is the model itself, which would be lost. Choose another name.")


def _from_checkpoint(model: Model, weights: dict[str, WeightData]) -> tuple[dict[str, bytes], dict[str, WeightData]]:
    built = model.graph(DECODE, 1, 1)  # this also checks each tensor's shape
    unused = [name for name in built.unused if not model.stored.in_mtp_block(name)]
    if unused:
        _warn(f"the {model.architecture.name} architecture does not use {', '.join(unused[:4])}: left out")
    weights = {name: weight for name, weight in weights.items() if name not in unused}
    if model.architecture.adjacent_rope:
        weights = {name: in_adjacent_order(name, weight, model.params) for name, weight in weights.items()}
    name, logits = model.architecture.name, built.graph.outputs.get("logits")
    vocabulary = logits.type.bounds[-1] if logits else rows_indexed_by(built.graph, "tokens")
    values: dict[str, Any] = {
        "general.architecture": name,
        "general.type": "model",
        "general.name": gguf_model_name(model.file),
        **gguf_sampling_metadata(model.file),
        **{f"{name}.{key}": value for key, value in _architecture_keys(model).items() if value is not None},
        **gguf_tokenizer_metadata(model.file, vocabulary or 0),
    }
    if isinstance(model, EmbeddingModel):
        values = model.with_own_keys(values)
        for doubt in model.llama_cpp_doubts():
            _warn(doubt)
    return {key: _stored(key, value, model.file.name) for key, value in values.items()}, weights


def _architecture_keys(model: Model) -> dict[str, Any]:
    """GGUF counts the blocks that guess further tokens among the others."""
    keys, further = dict(model.params.values), len(model.stored.mtp_blocks)
    if further:
        keys |= {"block_count": model.params.layers + further, "nextn_predict_layers": further}
    return keys


def _stored(key: str, value: Any, model_name: str) -> bytes:
    try:
        return stored_value(value, signed=key in SIGNED_KEYS)
    except (struct.error, OverflowError):
        raise ModelFileError(
            f"{model_name} gives {key} the value {quoted(value)}, which GGUF cannot hold. Correct it in its JSON files."
        ) from None


def _pieces(name: str, weight: WeightData, advance: Callable[[int], None]) -> Iterator[Bytes]:
    kind = TensorType(weight.type.dtype, weight.type.shape or (1,))
    for _, _, span in upload_spans(kind, None) if kind.nbytes else ():
        piece = weight.rows(span)
        if not all_finite(piece, weight.type.dtype):
            raise NumericsError(
                f"The tensor {name} has values that are not finite, or too large for {weight.type.dtype}. "
                "Write bf16 or f32 if they are only large; otherwise download the model again."
            )
        yield piece
        weight.release()
        advance(piece.nbytes)


def _warn(message: str) -> None:
    warnings.warn(message, SeamlineWarning, stacklevel=3)

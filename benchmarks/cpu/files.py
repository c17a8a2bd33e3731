"""The model files that the targets are set for."""

from dataclasses import dataclass
from math import prod
from pathlib import Path

from seamline.formats import open_model

from ..shapes.writing import WEIGHT_TYPES

SMOLLM2_Q8_0, SMOLLM2_Q4_K_M = "smollm2:Q8_0", "smollm2:Q4_K_M"
EIGHT_FILES = {
    SMOLLM2_Q8_0: "SmolLM2-135M Q8_0",
    "smollm2:F16": "SmolLM2-135M F16",
    "qwen3-0.6b:Q8_0": "Qwen3-0.6B Q8_0",
    "llama-3.2-1b:Q4_K_M": "Llama-3.2-1B Q4_K_M",
    "llama-3.2-1b:Q4_0": "Llama-3.2-1B Q4_0",
    "llama-3.2-1b:Q8_0": "Llama-3.2-1B Q8_0",
    "granite-1b-a400m:Q4_K_M": "Granite-1B MoE Q4_K_M",
    "llama-3.1-8b:Q4_K_M": "Llama-3.1-8B Q4_K_M",
}
HYBRIDS = {
    "qwen3.5-0.8b:Q4_K_M": "Qwen3.5-0.8B Q4_K_M",
    "granite-4.0-h-1b:Q4_K_M": "Granite-4.0-H-1B Q4_K_M",
    "qwen3.5-4b:Q4_K_M": "Qwen3.5-4B Q4_K_M",
}
FAMILIES = {
    "gpt-oss-20b-8l:MXFP4": "gpt-oss-20b MXFP4, 8 layers",
    "deepseek-v2-lite-6l:Q4_K_M": "DeepSeek-V2-Lite Q4_K_M, 6 layers",
    "gemma-4-e2b:Q4_K_M": "Gemma 4 E2B Q4_K_M",
    "inkling-2-mini-8l:Q4_K_M": "Inkling-2-Mini Q4_K_M, 8 layers",
}
LLAMA_1B, GRANITE, LLAMA_8B = "llama-3.2-1b:Q4_K_M", "granite-1b-a400m:Q4_K_M", "llama-3.1-8b:Q4_K_M"
SMALL_EXPERTS, ONE_LAYER = "qwen3-30b-a3b-4l:Q4_K_M", "qwen3-0.6b-1l:Q8_0"
EACH_TYPE = {f"llama-3.2-1b-4l:{name}": name for name in sorted(each.name.upper() for each in WEIGHT_TYPES)}
_TITLES = {
    **EIGHT_FILES,
    SMOLLM2_Q4_K_M: "SmolLM2-135M Q4_K_M",
    **FAMILIES,
    **HYBRIDS,
    SMALL_EXPERTS: "Qwen3-30B-A3B Q4_K_M, 4 layers",
    ONE_LAYER: "Qwen3-0.6B Q8_0, 1 layer",
    **EACH_TYPE,
}


def title(name: str) -> str:
    return _TITLES.get(name) or Path(name).name.removesuffix(".gguf")


def in_usual_order(names: list[str]) -> list[str]:
    return [name for name in _TITLES if name in names] + [name for name in names if name not in _TITLES]


@dataclass(frozen=True)
class Weights:
    parameters: int
    bytes_per_token: int
    """What decoding one token has to read, as the file stores it."""


def weights_of(file: Path) -> Weights:
    model = open_model(file)
    prefix = model.metadata["general.architecture"]
    read = 0.0
    for name, tensor in model.tensors.items():
        share = 1.0
        if name == "per_layer_token_embd.weight" or (name == "token_embd.weight" and "output.weight" in model.tensors):
            share = 1 / tensor.type.bounds[0]
        elif "_exps." in name:
            share = model.metadata[f"{prefix}.expert_used_count"] / tensor.type.bounds[0]
        read += share * tensor.type.nbytes
    return Weights(sum(prod(tensor.type.bounds) for tensor in model.tensors.values()), round(read))

"""Sound models to mutate: each architecture as a checkpoint and as a GGUF."""

import json
import shutil
from pathlib import Path

from tiny_models import checkpoint

from seamline.engine.loading import describe
from seamline.engine.weights.conversion import write_model
from seamline.options import Options

_LONG_ROPE = {"type": "longrope", "long_factor": [2.0] * 8, "short_factor": [1.0] * 8}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "beta_fast": 32.0}
SEEDS = {
    "llama": ("q8_0", {}),
    "mixtral": ("q4_0", {}),
    "qwen2": ("f32", {"rope_scaling": _YARN}),
    "qwen3moe": ("f32", {}),
    "phi3": ("f32", {"rope_scaling": _LONG_ROPE, "original_max_position_embeddings": 64}),
    "gemma3": ("f32", {"num_hidden_layers": 2, "sliding_window_pattern": 2}),
    "granitemoe": ("f32", {}),
    "gpt2": ("f16", {"n_layer": 1}),
}
SENTENCEPIECE = ("phi3", "gemma3")


def write_seeds(folder: Path, names=tuple(SEEDS)) -> None:
    for name in names:
        label, changes = SEEDS[name]
        seed = shutil.copytree(checkpoint(name, **{"num_hidden_layers": 1, **changes}), folder / name)
        (seed / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, 2], "temperature": 0.7}))
        if name in SENTENCEPIECE:
            _use_sentencepiece(seed / "tokenizer.json")
        write_model(describe(seed, Options(threads=1), download=False), folder / f"{name}.gguf", label)


def _use_sentencepiece(path: Path) -> None:
    tokenizer = json.loads(path.read_text("utf-8"))
    merges = [["▁", "t"], ["h", "e"], ["▁t", "he"]]
    tokens = [entry["content"] for entry in tokenizer["added_tokens"]]
    tokens += [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁theasky", *map("".join, merges)]
    tokenizer["model"] |= {"vocab": {text: token for token, text in enumerate(tokens)}, "merges": merges}
    tokenizer["model"]["byte_fallback"] = True
    marking = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    tokenizer["normalizer"] = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, marking]}
    tokenizer |= {"pre_tokenizer": None, "decoder": None}
    path.write_text(json.dumps(tokenizer), "utf-8")

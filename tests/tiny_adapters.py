"""Random LoRA adapters that PEFT saves, what PEFT computes with them, and their GGUFs from llama.cpp's converter."""

import json
import sys
import tempfile
import warnings
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from tiny_models import TOKENS

from seamline.benchmarks import llama_cpp
from seamline.benchmarks.lora import write_adapter
from seamline.benchmarks.processes import run
from seamline.engine.diagnostics.random_checkpoint import model_class
from seamline.formats import open_model

_SCRATCH = tempfile.TemporaryDirectory(prefix="tiny-adapters-")


def adapter(base: Path | str, *, seed: int = 0, strength: float = 0.3, **config: Any) -> Path:
    """Of rank 4 on every linear layer, unless `config` says otherwise. It is shared: copy it before changing it."""
    defaults = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"}
    return _adapter(str(base), seed, strength, json.dumps(defaults | config))


@cache
def _adapter(base: str, seed: int, strength: float, config: str) -> Path:
    import peft
    import torch

    folder = Path(tempfile.mkdtemp(dir=_SCRATCH.name))
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = peft.get_peft_model(_loaded(base), peft.LoraConfig(**json.loads(config)))
        generator = torch.Generator().manual_seed(seed)
        for name, values in model.named_parameters():
            if ".lora_" in name and values.dim() == 2:
                spread = strength / 2 if "_B" in name else strength if "embedding" in name else values.shape[1] ** -0.5
                values.copy_(torch.randn(values.shape, generator=generator) * spread)
        model.save_pretrained(folder)
    return folder


def _loaded(base: Path | str) -> Any:
    import torch
    from transformers import AutoConfig

    torch.set_num_threads(1)
    kind = model_class(AutoConfig.from_pretrained(base))
    return kind.from_pretrained(base, dtype=torch.float32, attn_implementation="eager")


@cache
def peft_logits(base: Path | str, *adapters: tuple[Path, float], tokens: tuple[int, ...] = TOKENS) -> np.ndarray:
    """What PEFT computes from the saved files, in f32. Each adapter comes with its scale."""
    import peft
    import torch

    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        names = [f"adapter{number}" for number in range(len(adapters))]
        model = peft.PeftModel.from_pretrained(_loaded(base), adapters[0][0], names[0])
        for name, (folder, _) in zip(names[1:], adapters[1:], strict=True):
            model.load_adapter(folder, name)
        model.base_model.set_adapter(names)
        for layer in model.modules():
            for name, (_, scale) in zip(names, adapters, strict=True):
                if isinstance(layer, peft.tuners.lora.LoraLayer) and name in layer.scaling:
                    layer.scaling[name] *= scale
        return model.eval()(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].numpy()


@cache
def adapter_gguf(folder: Path, base: Path, outtype: str = "f32") -> Path:
    """Needs the marker `programs`."""
    path = Path(tempfile.mkdtemp(dir=_SCRATCH.name), "adapter.gguf")
    script = llama_cpp.source() / "convert_lora_to_gguf.py"
    run(sys.executable, script, folder, "--base", base, "--outfile", path, "--outtype", outtype)
    return path


def random_adapter(model: Path, path: Path, names: Collection[str] = (), rank: int = 4, seed: int = 0) -> Path:
    """A GGUF for a GGUF, with no need of torch. By default it changes every matrix."""
    tensors = open_model(model).tensors.items()
    every = [name for name, tensor in tensors if len(tensor.type.shape) > 1 and "conv" not in name]
    write_adapter(model, sorted(names or every), rank, path, seed=seed, spread=0.15)
    return path

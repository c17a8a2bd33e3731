"""Model files: GGUF, safetensors, quant block formats and hub names."""

from ..graph.record import record  # for text/, which may not import graph/ itself
from .model_file import ModelFile, StoredTensor
from .opening import open_model

__all__ = ["ModelFile", "StoredTensor", "open_model", "record"]

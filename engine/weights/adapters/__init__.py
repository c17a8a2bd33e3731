"""LoRA adapters: from PEFT's folders and llama.cpp's GGUFs to changes of the graph."""

from .adapters import Adapters
from .opening import base_of, open_adapter

__all__ = ["Adapters", "base_of", "open_adapter"]

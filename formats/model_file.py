"""What a reader hands over, whatever the container was."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from ..graph.record import record
from ..graph.types import TensorType
from .sources import MappedFile

SIGNED_KEYS = ("general.sampling.top_k", "general.sampling.penalty_last_n")


class StoredTensor(Protocol):
    @property
    def type(self) -> TensorType: ...

    def data(self) -> NDArray[np.uint8]:
        """The stored bytes, read-only and mapped, not copied. The last axis is one row's bytes.

        Safetensors files promise no alignment, not even to the element size.
        """

    def raw(self) -> NDArray[np.uint8]:
        """The same bytes in one row, even if their type is one that Seamline lacks."""

    def release(self) -> None:
        """Let the mapped pages leave this process's resident memory. `data` still works afterwards."""


class TextFiles(Protocol):
    def __call__(self, name: str) -> str | None:
        """The text of a file beside the weights, such as `tokenizer.json`, or None if there is none.

        A GGUF model has none. The text has no byte-order mark, and its lines end in line feeds.
        """


@record
class ModelFile:
    name: str
    """The model as the user named it, for messages."""
    container: Literal["gguf", "safetensors"]
    metadata: Mapping[str, Any]
    """GGUF's keys, or the contents of `config.json`. Values are plain Python: numbers, strings and lists."""
    tensors: Mapping[str, StoredTensor]
    read_text: TextFiles
    stored_value: Callable[[str], bytes] | None = None
    """A GGUF key's type and value, byte for byte."""
    notes: tuple[str, ...] = ()
    """Choices that the name left open."""
    neighbours: Callable[[], list[str]] = list
    """The files beside a GGUF model, by names that would open them."""

    def with_metadata(self, metadata: Mapping[str, Any]) -> "ModelFile":
        """A GGUF's keys that stay as they were keep their stored form."""

        def stored(key: str) -> bytes:
            from .gguf_writer import stored_value

            if self.stored_value and self.metadata.get(key) is metadata[key]:
                return self.stored_value(key)
            return stored_value(metadata[key], signed=key in SIGNED_KEYS)

        return replace(self, metadata=metadata, stored_value=stored)

    def mapped_files(self) -> list[MappedFile]:
        """Those that its tensors lie in."""
        sources = (getattr(tensor, "source", None) for _, tensor in sorted(self.tensors.items()))
        return list(dict.fromkeys(source for source in sources if isinstance(source, MappedFile)))

    def close(self) -> None:
        """No tensor can be read afterwards."""
        for file in self.mapped_files():
            file.close()

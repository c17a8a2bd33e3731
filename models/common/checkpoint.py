"""How an architecture's safetensors checkpoints map onto GGUF's names and keys."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import OptionError
from .decoder_config import decoder_settings
from .params import Params
from .settings import Settings

Indices = NDArray[np.int64]
Values = NDArray[np.float32]


@dataclass(frozen=True)
class Source:
    """Where a tensor comes from. In `name`, `{layer}` is the block and `{previous}` the one before it; with
    `{expert}`, one matrix each is stacked.

    Changes are made in this order: `stacked_with`, `shape`, `layer_rows`, `transpose`, `half` or `rows`, `row_order`,
    `column_order`, `function`, `add`. A bias follows `half`, `rows` and `row_order`.
    """

    name: str
    transpose: bool | Callable[[Params, Sequence[int]], bool] = False
    """Of a matrix, or of each matrix in a stack. A function decides by the stored shape."""
    add: float = 0.0
    half: int | None = None
    """0 or 1: only that half of each matrix's rows."""
    rows: slice | Callable[[Params], slice] | None = None
    """Only these of each matrix's rows: `slice(1, None, 2)` takes the odd ones."""
    shape: Sequence[int] | Callable[[Params], Sequence[int]] | None = None
    """One size may be -1."""
    row_order: Callable[[Params, Indices], Indices] | None = None
    """From the numbers of a matrix's rows, or of a vector's values, to those that are wanted, in their new order."""
    column_order: Callable[[Params, Indices], Indices] | None = None
    function: Callable[[Values], Values] | None = None
    """Of each value."""
    stacked_with: Sequence[str] = ()
    """Further matrices like it, by their whole names."""
    layer_rows: Callable[[Params, int], Sequence[int]] | None = None
    """Of a matrix that serves several layers: from a layer to its rows, or to none."""

    def _name_for(self, layer: int, expert: int | str) -> str:
        return self.name.format(layer=layer, previous=layer - 1, expert=expert)

    def __post_init__(self) -> None:
        if self.half not in (None, 0, 1) or (self.half is not None and self.rows is not None):
            raise OptionError(f"The Source {self.name} may have half=0, half=1 or `rows`, and only one of them.")


Names = Mapping[str, str | Source | Sequence[str | Source]]
"""From GGUF's names, without `.weight` or `.bias`, to the checkpoint's. Of several, the first that exists counts.

A name with one of these endings takes only that tensor of its source.
"""

DECODER_NAMES: Names = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "blk.{layer}.attn_norm": "layers.{layer}.input_layernorm",
    "blk.{layer}.attn_q": "layers.{layer}.self_attn.q_proj",
    "blk.{layer}.attn_k": "layers.{layer}.self_attn.k_proj",
    "blk.{layer}.attn_v": "layers.{layer}.self_attn.v_proj",
    "blk.{layer}.attn_q_norm": "layers.{layer}.self_attn.q_norm",
    "blk.{layer}.attn_k_norm": "layers.{layer}.self_attn.k_norm",
    "blk.{layer}.attn_output": "layers.{layer}.self_attn.o_proj",
    "blk.{layer}.ffn_norm": "layers.{layer}.post_attention_layernorm",
    "blk.{layer}.ffn_gate": "layers.{layer}.mlp.gate_proj",
    "blk.{layer}.ffn_up": "layers.{layer}.mlp.up_proj",
    "blk.{layer}.ffn_down": "layers.{layer}.mlp.down_proj",
}
"""As most of transformers' decoders have them."""


def stacked_experts(module: str, gate: str, up: str, down: str) -> Names:
    """From a matrix for each expert, or from the two stacks that transformers holds in memory and may save."""
    each, stacks = (
        f"layers.{{layer}}.{module}.experts.{{expert}}",
        [f"layers.{{layer}}.{name}.experts" for name in ("mlp", module)],
    )
    return {
        "blk.{layer}.ffn_gate_inp": [f"layers.{{layer}}.{module}.gate", "layers.{layer}.mlp.gate"],
        "blk.{layer}.ffn_gate_exps": [f"{each}.{gate}", *(Source(f"{stack}.gate_up_proj", half=0) for stack in stacks)],
        "blk.{layer}.ffn_up_exps": [f"{each}.{up}", *(Source(f"{stack}.gate_up_proj", half=1) for stack in stacks)],
        "blk.{layer}.ffn_down_exps": [f"{each}.{down}", *(f"{stack}.down_proj" for stack in stacks)],
    }


@dataclass(frozen=True)
class Checkpoint:
    model_types: Sequence[str]
    """Values of `model_type` in `config.json`."""
    names: Names = field(default_factory=lambda: DECODER_NAMES)
    settings: Callable[[Settings], Mapping[str, Any]] = decoder_settings
    prefixes: Sequence[str] = ("model.",)
    """Taken off the checkpoint's names."""
    ignored: Sequence[str] = ("rotary_emb.inv_freq",)
    """Patterns for tensors that are no weights of the language model."""
    mtp_prefixes: Mapping[str, str] = field(default_factory=dict)
    """Of the block that guesses further tokens. For `names` it is one more layer: the first prefix that matches gives
    way to `layers.{layer}.` and its value here."""
    when: Callable[[Settings], bool] | None = None
    """Where GGUF divides a `model_type`: whether a config is of this kind. The last registered that suits counts."""
    gguf_names: Names = field(default_factory=dict)
    """Like `names`, for older GGUF files that hold a tensor in another form."""
    gguf_settings: Callable[[Settings], Mapping[str, Any]] | None = None
    """From a GGUF's keys, those to add or replace, so that an older file reads like today's."""

    def __post_init__(self) -> None:
        for name in ("model_types", "prefixes", "ignored"):
            if isinstance(text := getattr(self, name), str):  # it would be read letter by letter
                raise OptionError(f"A Checkpoint's {name} must be a list, as in [{text!r}].")

"""Finds the keys of a config that change the mathematics, and that an architecture never looked at."""

import re
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    r"norm_topk_prob|^use_rope$|^use_rotary|layer_norm_before|^scale_attn_weights$": (True,),
    r"attention_multiplier|query_pre_attn_scalar": (),  # they replace a scale that the head size sets
    r"position_embedding_type": ("rope", "rotary"),
    r"norm_type": ("rms_norm", "rmsnorm", "rms"),
    r"soft_?cap|clip|clamp|_limit|window|attention_chunk|alibi|temperature_tuning|scaling_beta": (0,),
    r"multiplier|scal(e|ing|ar)|_alpha|rotary_pct": (1,),
    r"_eps|rope|rotary|dim_model_base": (),
    r"hidden_act|activation": ("silu", "swish"),
    r"scor(e|ing)_func": ("softmax",),
    r"topk_method": ("greedy",),
    r"^n_group|topk_group": (1,),
    r"parallel_(residual|attn|block)|bidirectional|^use_qk_norm$|residual_connection_post": (False,),
}
"""By the words in transformers' keys. The first that matches counts. Sizes need no row: they show in the tensors."""
_OF_NO_EFFECT = re.compile(r"loss|drop|init|mtp|checkpoint|^_|^block_|^time_step|^max_window_layers$")
_SECTIONS = ("text_config", "rope_parameters", "rope_scaling", "full_attention", "sliding_attention")


class Watched(dict[str, Any]):
    """Notes which keys are read, in its sections too. A copy reads them all."""

    def __init__(self, values: Mapping[str, Any], depth: int = 3) -> None:
        super().__init__(values)
        self.read: set[str] = set()
        self.sections = {
            key: Watched(values[key], depth - 1) for key in _SECTIONS if depth and isinstance(values.get(key), dict)
        }
        self.update(self.sections)

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def __iter__(self) -> Iterator[str]:  # with this defined, `{**values}` goes through __getitem__
        return super().__iter__()

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def items(self) -> Any:
        self.read.update(self)
        return super().items()

    def unread(self) -> Iterator[tuple[str, Any]]:
        for key, value in super().items():
            if key in self.sections:
                yield from self.sections[key].unread()
            elif key not in self.read:
                yield key, value


def unread_keys_fault(config: Watched) -> str | None:
    dropped = {key: value for key, value in config.unread() if _changes_mathematics(key, value)}
    if not dropped:
        return None
    listed = ", ".join(f"{key[:80]} is {reprlib.repr(value)}" for key, value in list(dropped.items())[:8])
    return (
        f"{listed}. That changes the mathematics, but the architecture does not read it. Read it in the `settings` "
        "function of a Checkpoint, and use it. If the definition is right as it is, pass "
        f"config.without({next(iter(dropped))[:80]!r}) to decoder_settings there: see docs/architectures.md"
    )


def _changes_mathematics(key: str, value: Any) -> bool:
    neutral = next((values for pattern, values in _NEUTRAL_VALUES.items() if re.search(pattern, key)), None)
    if neutral is None or value is None or value == [] or _OF_NO_EFFECT.search(key):
        return False
    if isinstance(value, bool):  # a switch is usually off, and True is no 1
        return value is not any(each is True for each in neutral)
    return value not in neutral

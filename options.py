"""The options of `load`, `plan` and every command, defined once."""

import difflib
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from .errors import OptionError

CACHE_TYPES = ("f16", "f32", "q8_0", "q4_0")
QUANTIZATIONS = ("q8_0", "q4_0", "q4_k", "q5_k", "q6_k", "q4_k_m", "q5_k_m", "q2_0", "q1_0")
SKIPPABLE_PASSES = ("drop_rows", "precision", "fuse")
LARGEST_SCALE = 1e9
DEFAULT_BATCH = 512
AUTO, NONE, LOOKUP, MTP = DRAFT_WORDS = "auto", "none", "lookup", "mtp"
DEFAULT_DRAFT_TOKENS, MOST_DRAFT_TOKENS = 7, 15
DEFAULT_SNAPSHOTS = 16
DEFAULT_PROMPT_CACHE_GIB = 10
MOST_CONTEXT = 1 << 24
"""Positions are rotated as f32, which counts exactly only this far."""

Check = Callable[[Any], Any]
"""Gives a value in its one spelling, or raises ValueError with what is allowed."""


_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,9})?) ?(?:([kmgt])(ib|b)?|b)?")


def bytes_in(text: str) -> int | None:
    """Of a size such as 24GiB, if it is one. Only 0 needs no unit."""
    parts = _SIZE.fullmatch(text.lower())
    if not parts or (text[-1].isdigit() and float(text) != 0):
        return None
    number, prefix, suffix = parts.groups()
    return int(float(number) * (1000 if suffix == "b" else 1024) ** " kmgt".index(prefix or " "))


def _size(value: Any) -> int:
    size = bytes_in(value) if isinstance(value, str) else value
    if isinstance(size, bool) or not isinstance(size, Integral) or int(size) <= 0:
        raise ValueError("a size above 0 with its unit, as in 10GiB or 500MB")
    return int(size)


def _whole(lowest: int, highest: int) -> Check:
    def check(value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, Integral) or not lowest <= int(value) <= highest:
            raise ValueError(f"a whole number from {lowest} to {highest}")
        return int(value)

    return check


def _positive(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or value <= 0 or not value <= sys.float_info.max:
        raise ValueError("a positive number")
    return float(value)


def _one_of(*choices: str) -> Check:
    spellings = {choice.replace("_", ""): choice for choice in choices}

    def check(value: Any) -> str:
        if not isinstance(value, str) or value.lower().replace("_", "") not in spellings:
            raise ValueError(f"one of {', '.join(choices)}")
        return spellings[value.lower().replace("_", "")]

    return check


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("True or False")
    return value


def _switch(value: Any) -> Any:
    return _one_of("auto", "on", "off")({True: "on", False: "off"}[value] if isinstance(value, bool) else value)


def _path(value: Any) -> str:
    if not isinstance(value, (str, os.PathLike)) or not os.fspath(value):
        raise ValueError("a path or a name")
    return os.fsdecode(value)


def _draft(value: Any) -> str:
    if isinstance(value, str) and value.isdecimal():  # llama.cpp's --draft is the length
        raise ValueError(f"{', '.join(DRAFT_WORDS)} or a model. A draft's length is draft_tokens")
    return _path(value)


def _paths(value: Any) -> tuple[str, ...]:
    return tuple(map(_path, value if isinstance(value, (list, tuple)) else [value]))


def _adapters(value: Any) -> tuple[tuple[str, float], ...]:
    def is_scaled(item: Any) -> bool:
        return isinstance(item, (list, tuple)) and len(item) == 2 and isinstance(item[1], Real)

    items = value if isinstance(value, (list, tuple)) and not is_scaled(value) else [value]
    try:
        adapters = tuple((_path(item[0]), float(item[1])) if is_scaled(item) else (_path(item), 1.0) for item in items)
        if all(abs(scale) <= LARGEST_SCALE for _, scale in adapters):
            return adapters
    except (ValueError, OverflowError):
        pass
    raise ValueError("a path, or a list of paths and of (path, scale) with a finite scale of at most 1e9")


def _projector(value: Any) -> str | bool:
    try:
        return value if isinstance(value, bool) else _path(value)
    except ValueError:
        raise ValueError("a projector's path, True for the model's own, or False for none") from None


def _texts(value: Any, allowed: str) -> list[str]:
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, Sequence) or not all(isinstance(item, str) for item in items):
        raise ValueError(allowed)
    return list(items)


def _devices(value: Any) -> str:
    return ",".join(_texts(value, 'a string such as "cpu" or "cuda@24GiB,cpu@12GiB"'))


def _shares(value: Any) -> tuple[float, ...]:
    try:
        shares = tuple(float(share) for share in (re.split("[,/]", value) if isinstance(value, str) else value))
    except (TypeError, ValueError):
        shares = ()
    if not (all(0 <= share < 1e18 for share in shares) and any(shares)):
        raise ValueError("each card's share, as in 3,1: none negative, and not all zero")
    return shares


def _pins(value: Any) -> tuple[str, ...]:
    allowed = "REGEX=DEVICE, as in exps=CPU, or a list of those"
    pins = []
    for item in _texts(value, allowed):
        # A comma ends a pin only after a device: a pattern may have commas of its own.
        found = re.findall(r"(.+?=[A-Za-z]+:?[0-9]*)(?:,|$)", item)
        if not found or ",".join(found) != item:
            raise ValueError(allowed)
        pins += found
    for pin in pins:
        try:
            re.compile(pin.rpartition("=")[0])
        except (re.error, RecursionError, OverflowError) as error:
            raise ValueError(f"{allowed}, with a valid pattern ({error})") from None
    return tuple(pins)


def _passes(value: Any) -> tuple[str, ...]:
    names = [name for item in _texts(value, "a list of pass names") for name in item.split(",")]
    return tuple(_one_of(*SKIPPABLE_PASSES)(name.strip()) for name in names)


def _option(default: Any, check: Check, flag_type: Any, help: str) -> Any:
    return field(default=default, metadata={"check": check, "flag_type": flag_type, "help": help})


@dataclass(frozen=True)
class Options:
    """None leaves a choice to Seamline."""

    devices: str = _option("auto", _devices, str, "Comma-separated: [rankN/]KIND[:INDEX][@MEMORY][/no-OP].")
    context: int | None = _option(
        None, _whole(0, MOST_CONTEXT), int, "Cache cells for all sequences. 0 insists on the trained length."
    )
    batch: int | None = _option(None, _whole(1, 1 << 16), int, f"Most tokens in one step; {DEFAULT_BATCH} if it fits.")
    parallel: int = _option(1, _whole(1, 1024), int, "Most sequences at once.")
    draft: str | None = _option(None, _draft, str, f"Speculate: {', '.join(DRAFT_WORDS)}, or a smaller model.")
    draft_tokens: int | None = _option(
        None, _whole(1, MOST_DRAFT_TOKENS), int, f"Most tokens guessed in a step; {DEFAULT_DRAFT_TOKENS} by default."
    )
    gpu_layers: int | None = _option(
        None, _whole(-1, 1 << 31), int, "Layers on accelerators; the output head is one more. -1 is all."
    )
    tensor_split: Sequence[float] | None = _option(None, _shares, str, "Each card's share of the layers, as in 3,1.")
    split_mode: str = _option("layer", _one_of("layer", "none"), str, "layer, or none to use only the main card.")
    main_gpu: int | None = _option(None, _whole(0, 63), int, "The card to fill first, by its place in the list.")
    override_tensor: Sequence[str] = _option((), _pins, list[str], "REGEX=DEVICE: pin the weights that match.")
    cpu_moe: int | None = _option(None, _whole(0, 1 << 31), int, "Layers whose experts stay on the host.")
    cache_type_k: str = _option("f16", _one_of(*CACHE_TYPES), str, f"Keys' type: {', '.join(CACHE_TYPES)}.")
    cache_type_v: str = _option("f16", _one_of(*CACHE_TYPES), str, f"Values' type: {', '.join(CACHE_TYPES)}.")
    kv_offload: bool = _option(True, _flag, bool, "Keep each layer's cache on that layer's device.")
    flash_attn: str = _option("auto", _switch, str, "Fuse attention: on, off or auto.")
    cuda_graphs: bool = _option(True, _flag, bool, "Replay each split on a card as a CUDA graph.")
    quantize: str | None = _option(None, _one_of(*QUANTIZATIONS), str, f"At load: {', '.join(QUANTIZATIONS)}.")
    precision: str = _option("fast", _one_of("fast", "high"), str, "Activations of 8 bits (fast) or 16 (high).")
    threads: int | None = _option(None, _whole(1, 1024), int, "Default: the physical cores that may be used.")
    tokenizer: str | None = _option(None, _path, str, "Another tokenizer's file, folder or hub name.")
    chat_template_file: str | None = _option(None, _path, str, "A Jinja template to use instead of the model's.")
    plugin: Sequence[str] = _option(
        (), _paths, list[str], "A Python file that adds an architecture or a rewrite. Repeatable."
    )
    rope_scaling: str | None = _option(None, _one_of("none", "linear", "yarn"), str, "none, linear or yarn.")
    rope_scale: float | None = _option(None, _positive, float, "Stretch the context by this factor.")
    rope_freq_base: float | None = _option(None, _positive, float, "The base of the rotary frequencies.")
    rope_freq_scale: float | None = _option(None, _positive, float, "The inverse of rope_scale.")
    yarn_orig_ctx: int | None = _option(None, _whole(1, MOST_CONTEXT), int, "YaRN: the context before scaling.")
    yarn_attn_factor: float | None = _option(None, _positive, float, "YaRN: a further factor on cos and sin.")
    yarn_beta_fast: float | None = _option(None, _positive, float, "YaRN: pairs with more turns stay unscaled.")
    yarn_beta_slow: float | None = _option(None, _positive, float, "YaRN: pairs with fewer turns scale fully.")
    strict: bool = _option(False, _flag, bool, "Make any fallback an error.")
    skip_passes: Sequence[str] = _option((), _passes, list[str], f"For debugging: {', '.join(SKIPPABLE_PASSES)}.")
    snapshots: int | None = _option(
        None, _whole(0, 1024), int, f"Saved states or windows to resume from; up to {DEFAULT_SNAPSHOTS} by default."
    )
    prompt_cache: str | None = _option(None, _path, str, "A folder in which prefixes outlive the process.")
    prompt_cache_size: int | str | None = _option(
        None, _size, str, f"That folder's limit; {DEFAULT_PROMPT_CACHE_GIB}GiB by default."
    )
    lora: Sequence[tuple[str, float]] = _option(
        (), _adapters, list[str], "An adapter: a PEFT folder, a GGUF file or a hub name. Repeatable."
    )
    mmproj: str | bool | None = _option(None, _projector, str, "A vision projector's file, to read images with.")
    image_max_tokens: int | None = _option(
        None, _whole(1, 1 << 16), int, "Most tokens for a picture, where the model takes pictures of any size."
    )
    pooling: str | None = _option(
        None, _one_of("mean", "cls", "last", "none"), str, "mean, cls or last: how tokens become an embedding. Or none."
    )

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            try:
                checked = option.default if value is None else option.metadata["check"](value)
            except ValueError as allowed:
                raise OptionError(f"{option.name} is {value!r}; it must be {allowed}.") from None
            object.__setattr__(self, option.name, checked)
        if self.rope_scale and self.rope_freq_scale:
            raise OptionError("rope_scale and rope_freq_scale set the same factor. Give only one.")
        if self.split_mode == "none" and self.tensor_split:
            raise OptionError("split_mode none uses one card, so tensor_split has nothing to divide. Drop one of them.")
        if self.draft_tokens and self.draft in (None, NONE):
            raise OptionError(f"draft_tokens needs something to draft with. Set draft to {AUTO}, {MTP} or a model.")
        if self.prompt_cache_size and not self.prompt_cache:
            raise OptionError("prompt_cache_size is the limit of a folder. Name one with prompt_cache.")
        if self.asks_for_drafts and self.batch == 1:
            raise OptionError("batch is 1, which leaves no room to check a draft. Raise it, or leave out draft.")
        if self.batch is not None and self.batch < self.parallel:
            raise OptionError(
                f"batch is {self.batch}, less than parallel ({self.parallel}). Each sequence needs a token."
            )

    @property
    def draft_model(self) -> str | None:
        return None if self.draft in DRAFT_WORDS else self.draft

    @property
    def asks_for_drafts(self) -> bool:
        """`auto` takes them only where they cost nothing."""
        return self.draft not in (None, NONE, AUTO)

    @property
    def most_drafted(self) -> int:
        return self.draft_tokens or DEFAULT_DRAFT_TOKENS

    @property
    def prompt_cache_limit(self) -> int:
        return int(self.prompt_cache_size or DEFAULT_PROMPT_CACHE_GIB << 30)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "Options":
        names = [option.name for option in fields(cls)]
        for keyword in keywords:
            if keyword not in names:
                close = difflib.get_close_matches(keyword, names, 1)
                hint = f"Did you mean {close[0]}?" if close else f"The options are: {', '.join(names)}."
                raise OptionError(f"There is no option {keyword!r}. {hint}")
        return cls(**keywords)


_PATH_CHECKS = (_path, _paths, _draft, _adapters, _projector)
PATH_OPTIONS = tuple(each.name for each in fields(Options) if each.metadata["check"] in _PATH_CHECKS)
"""Those whose values may name files."""

"""The sampling keywords: their defaults, their allowed values, and what a model recommends."""

import difflib
import math
import reprlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from ...errors import OptionError, SeamlineWarning
from ...formats import record
from ...formats.model_file import ModelFile
from ..tokenizer.folders.side_files import read_json
from ..tool_calls.schemas import checked_schema
from .candidates import Positions, Scores
from .processors import LogitsProcessor
from .thinking_budget import ThinkingBudget


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How one reply is drawn. The defaults are llama.cpp's."""

    max_tokens: int | None = None
    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    typical_p: float = 1.0
    top_n_sigma: float = -1.0
    min_keep: int = 0
    dynatemp_range: float = 0.0
    dynatemp_exponent: float = 1.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    repeat_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repeat_last_n: int = 64
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)
    seed: int | None = None
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    json_schema: Mapping[str, Any] | None = field(default=None, hash=False)
    grammar: str | None = None

    # Not keywords: a chat turn or a route sets these.
    lark: str | None = None
    """The grammar of the whole reply, which includes `json_schema` or `grammar`."""
    strict_schema: bool = True
    """Whether a keyword of `json_schema` that cannot be enforced is an error, and not a warning."""
    shown_tokens: tuple[int, ...] = ()
    """The control tokens that the reply's parser must see."""
    said: str = ""
    """The start of the grammar's text, which the prompt holds already."""
    think_tags: tuple[str, str] = ("<think>", "</think>")
    thinking_budget: ThinkingBudget | None = None
    last_filter: Callable[[Positions, Scores], tuple[Positions, Scores]] | None = None
    """It acts after the temperature."""
    processors: tuple[LogitsProcessor, ...] = field(default=(), hash=False)
    """They act first."""

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {"logit_bias": _checked_bias(self.logit_bias), "stop": checked_stops(self.stop)}
        for keyword, allowed in _RANGES.items():
            value = getattr(self, keyword)
            if value is not None or keyword not in ("max_tokens", "seed"):
                checked[keyword] = allowed.checked(keyword, value)
        if not isinstance(self.ignore_eos, bool):
            raise _refusal("ignore_eos", self.ignore_eos, "True or False")
        if self.json_schema is not None:
            checked["json_schema"] = checked_schema(self.json_schema, "json_schema")
        checked["grammar"] = _checked_grammar(self.grammar)
        if checked["grammar"] and self.json_schema is not None:
            raise OptionError("json_schema and grammar cannot be combined. Pass one of them.")
        for keyword, value in checked.items():
            object.__setattr__(self, keyword, value)


@record
class _Range:
    wording: str
    lowest: float
    highest: float = 1e30
    whole: bool = False

    def holds(self, value: Any) -> bool:
        is_number = isinstance(value, Integral if self.whole else Real) and not isinstance(value, bool)
        return is_number and bool(self.lowest <= value <= self.highest)  # NaN fails both comparisons

    def checked(self, keyword: str, value: Any) -> float:
        if not self.holds(value):
            raise _refusal(keyword, value, self.wording)
        return int(value) if self.whole else float(value)


_FRACTION = _Range("a number from 0 to 1", 0, 1)
_FINITE = _Range("a finite number (0 is off)", -1e30)
_BIAS = _Range("a finite number, or -inf to ban the token", -math.inf)
_TOKEN_ID = _Range("a token id, which is a whole number from 0 up", 0, whole=True)
_RANGES = {
    "max_tokens": _Range("a whole number from 0 up, or unset for no limit", 0, whole=True),
    "temperature": _Range("a finite number from 0 up (0 is greedy)", 0),
    "top_k": _Range("a whole number from 0 up (0 is off)", 0, whole=True),
    "top_p": _FRACTION,
    "min_p": _FRACTION,
    "typical_p": _FRACTION,
    "top_n_sigma": _Range("a finite number (0 or less is off)", -1e30),
    "min_keep": _Range("a whole number from 0 up", 0, whole=True),
    "dynatemp_range": _Range("a finite number from 0 up (0 is off)", 0),
    "dynatemp_exponent": _Range("a finite number from 0 up", 0),
    "xtc_probability": _FRACTION,
    "xtc_threshold": _FRACTION,
    "repeat_penalty": _Range("a finite number above 0 (1 is off)", 1e-30),
    "presence_penalty": _FINITE,
    "frequency_penalty": _FINITE,
    "repeat_last_n": _Range("a whole number from -1 up (0 is off, -1 is every token)", -1, whole=True),
    "seed": _Range("a whole number from 0 up, or unset for a random one", 0, whole=True),
}
_SET_BY_A_TURN = (
    "lark",
    "strict_schema",
    "shown_tokens",
    "said",
    "think_tags",
    "thinking_budget",
    "last_filter",
    "processors",
)
SAMPLING_KEYWORDS = tuple(each.name for each in fields(Sampling) if each.name not in _SET_BY_A_TURN)

# Our keyword: its name under `general.sampling.` in a GGUF, and its name in generation_config.json.
_RECOMMENDED_NAMES = {
    "temperature": ("temp", "temperature"),
    "top_k": ("top_k", "top_k"),
    "top_p": ("top_p", "top_p"),
    "min_p": ("min_p", "min_p"),
    "typical_p": (None, "typical_p"),
    "xtc_probability": ("xtc_probability", "xtc_probability"),
    "xtc_threshold": ("xtc_threshold", "xtc_threshold"),
    "repeat_penalty": ("penalty_repeat", "repetition_penalty"),
    "repeat_last_n": ("penalty_last_n", "penalty_last_n"),
}


def resolve_sampling(defaults: Mapping[str, Any], keywords: Mapping[str, Any]) -> Sampling:
    """The caller's `keywords` over the model's `defaults` over llama.cpp's. None means unset."""
    for keyword in (*defaults, *keywords):
        if keyword not in SAMPLING_KEYWORDS:
            raise OptionError(f"{keyword!r} is not a sampling keyword. {_suggestion(str(keyword))}")
    return Sampling(
        **{key: value for layer in (defaults, keywords) for key, value in layer.items() if value is not None}
    )


def recommended_sampling(file: ModelFile) -> dict[str, Any]:
    """The values that the model's publisher stored with it, under our keywords."""
    if file.container == "gguf":
        stored = {key: file.metadata.get(f"general.sampling.{name}") for key, (name, _) in _RECOMMENDED_NAMES.items()}
    else:
        config = read_json(file, "generation_config.json")
        stored = {key: config.get(name) for key, (_, name) in _RECOMMENDED_NAMES.items()}
    if stored["top_k"] == -1:  # how several engines spell "off"
        stored["top_k"] = 0
    recommended = {}
    for keyword, value in stored.items():
        if _RANGES[keyword].holds(value):
            # A GGUF holds 0.7 as the float32 0.699999988.
            recommended[keyword] = float(f"{value:.7g}") if isinstance(value, float) else value
        elif value is not None:
            warnings.warn(
                f"{file.name} recommends {keyword}={reprlib.repr(value)}, which is not {_RANGES[keyword].wording}; "
                "using the default instead.",
                SeamlineWarning,
                stacklevel=2,
            )
    return recommended


def gguf_sampling_metadata(file: ModelFile) -> dict[str, Any]:
    """The recommended values that GGUF has keys for. Only the two counts are integers."""
    return {
        f"general.sampling.{name}": value if keyword in ("top_k", "repeat_last_n") else float(value)
        for keyword, value in recommended_sampling(file).items()
        if (name := _RECOMMENDED_NAMES[keyword][0])
    }


def checked_stops(stop: object) -> tuple[str, ...]:
    stops = (stop,) if isinstance(stop, str) else stop
    if not isinstance(stops, Sequence) or not all(isinstance(text, str) and text for text in stops):
        raise _refusal("stop", stop, "a string or a list of strings, none of them empty")
    return tuple(stops)


def _checked_grammar(grammar: object) -> str | None:
    if not isinstance(grammar, str | None):
        raise _refusal("grammar", grammar, "the text of a GBNF grammar")
    return grammar or None  # llama.cpp's clients send "" for none


def _checked_bias(bias: object) -> dict[int, float]:
    pairs = list(bias.items()) if isinstance(bias, Mapping) else bias
    if not isinstance(pairs, list | tuple) or not all(isinstance(p, list | tuple) and len(p) == 2 for p in pairs):
        raise _refusal("logit_bias", bias, "a mapping from token ids to numbers, or a list of such pairs")
    checked = {}
    for key, value in pairs:
        value = -math.inf if value is False else value  # JSON has no infinity
        token = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key  # JSON keys are text
        checked[int(_TOKEN_ID.checked("a key of logit_bias", token))] = _BIAS.checked(f"logit_bias[{key}]", value)
    return checked


def _refusal(keyword: str, value: object, allowed: str) -> OptionError:
    return OptionError(f"{keyword} is {reprlib.repr(value)}; it must be {allowed}.")


def _suggestion(keyword: str) -> str:
    close = difflib.get_close_matches(keyword, SAMPLING_KEYWORDS, n=1, cutoff=0.5)
    return f"Did you mean {close[0]!r}?" if close else f"The keywords are {', '.join(SAMPLING_KEYWORDS)}."

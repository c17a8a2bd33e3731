"""Sorts the keywords of a call to an `LLM` into those that JSON could give, and the rest."""

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

from ...errors import OptionError
from ...graph.record import record
from ...text import Sampling
from ...text.sampling.processors import LogitsProcessor, checked_processors
from .llama_cpp_python import refuse_foreign

REPLY_KEYWORDS = ("logprobs", "top_logprobs", "logits_processor", "lora")
MOST_TOP_LOGPROBS = 1000


@record
class ReplyKeywords:
    plain: dict[str, Any]
    """Those of sampling and of a chat's turn."""
    top_logprobs: int | None
    processors: tuple[LogitsProcessor, ...]
    model: type | None
    """The Pydantic model that the reply is to be."""
    lora: object

    def applied_to(self, sampling: Sampling) -> Sampling:
        if not (self.processors or self.model):
            return sampling
        # What a grammar cannot enforce of a model, Pydantic checks afterwards.
        return replace(sampling, processors=self.processors, strict_schema=not self.model)


def read_keywords(keywords: Mapping[str, Any]) -> ReplyKeywords:
    refuse_foreign(each for each in keywords if each != "seed")
    plain, model = {name: value for name, value in keywords.items() if name not in REPLY_KEYWORDS}, None
    for name in ("json_schema", "response_format"):
        if isinstance(plain.get(name), type):
            from .schemas import model_schema

            model, schema = plain[name], model_schema(plain[name], name)
            plain[name] = schema if name == "json_schema" else {"type": "json_schema", "schema": schema}
    if isinstance(tools := plain.get("tools"), list | tuple):
        plain["tools"] = [_described(tool) if callable(tool) else tool for tool in tools]
    top = _top_logprobs(keywords.get("logprobs"), keywords.get("top_logprobs"))
    return ReplyKeywords(plain, top, checked_processors(keywords.get("logits_processor")), model, keywords.get("lora"))


def _described(function: Callable[..., object]) -> dict[str, Any]:
    from .schemas import function_tool

    return function_tool(function)


def _top_logprobs(wanted: Any, top: Any) -> int | None:
    """OpenAI's chats take a flag and a count, and its completions a count alone."""
    if not isinstance(wanted, bool | None):
        if top is not None:
            raise OptionError("logprobs and top_logprobs both give a count. Pass logprobs=True with top_logprobs.")
        return _count("logprobs", wanted, "True, or ")
    if top is None:
        return 0 if wanted else None
    if wanted is False:
        raise OptionError("top_logprobs asks for what logprobs=False turns off. Leave out one of them.")
    return _count("top_logprobs", top)


def _count(keyword: str, value: Any, other: str = "") -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 0 <= int(value) <= MOST_TOP_LOGPROBS:
        allowed = f"{other}a whole number from 0 to {MOST_TOP_LOGPROBS}"
        raise OptionError(f"{keyword} is {reprlib.repr(value)}; it must be {allowed}.")
    return int(value)

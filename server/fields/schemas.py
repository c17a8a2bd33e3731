"""The fields of each request. The engine checks sampling values, messages and tools, as it does for Python."""

from itertools import islice
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from ..settings import (
    LONGEST_STOP,
    LONGEST_TO_TOKENIZE,
    MOST_CHOICES,
    MOST_IGNORED,
    MOST_STOPS,
    MOST_TOP_LOGPROBS,
    ReasoningFormat,
)

# JSON has one kind of number, and clients with sliders send 40.0.
_WHOLE = BeforeValidator(lambda value: int(value) if isinstance(value, float) and value.is_integer() else value)
Whole = Annotated[int, _WHOLE]
TopCount = Annotated[int, Field(ge=0, le=MOST_TOP_LOGPROBS), _WHOLE]
ChoiceCount = Annotated[int, Field(ge=1, le=MOST_CHOICES), _WHOLE]
ReplyLength = Annotated[int, Field(ge=-1), _WHOLE]


class Fields(BaseModel):
    """Those that it does not know, at any depth, are named in the `ignored` of the whole request."""

    model_config = ConfigDict(strict=True)
    _ignored: list[str] = []

    @model_validator(mode="before")
    @classmethod
    def _note_unknown(cls, given: Any, info: ValidationInfo) -> Any:
        if isinstance(given, dict) and info.context is not None:
            info.context.update(dict.fromkeys(islice((n for n in given if n not in cls.model_fields), MOST_IGNORED)))
        return given

    @property
    def ignored(self) -> list[str]:
        return self._ignored

    def ignore(self, *names: str) -> None:
        self._ignored = [*dict.fromkeys([*self._ignored, *names])][:MOST_IGNORED]


class StreamOptions(Fields):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None  # padding, which is no part of a reply


class SamplingFields(Fields):
    """Named as the sampling keywords are."""

    temperature: float | None = None
    top_k: Whole | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_last_n: Whole | None = None
    logit_bias: Any = None
    seed: Whole | None = None
    stop: Any = None
    ignore_eos: bool | None = None
    top_n_sigma: float | None = None
    min_keep: Whole | None = None
    dynatemp_range: float | None = None
    dynatemp_exponent: float | None = None
    grammar: str | None = None
    json_schema: Any = None

    @field_validator("top_k")
    @classmethod
    def _minus_one_is_off(cls, top_k: int) -> int:
        return 0 if top_k == -1 else top_k

    @field_validator("seed")
    @classmethod
    def _unsigned(cls, seed: int) -> int | None:
        return None if seed == -1 else seed % (1 << 64)  # -1 is llama.cpp's "random"; OpenAI's seeds have a sign

    @field_validator("stop")
    @classmethod
    def _bounded(cls, stop: Any) -> list[str]:
        stops = stop if isinstance(stop, list) else [stop]
        if len(stops) > MOST_STOPS or not all(isinstance(text, str) and len(text) <= LONGEST_STOP for text in stops):
            raise ValueError(f"it must be up to {MOST_STOPS} strings, of up to {LONGEST_STOP} characters each")
        return [text for text in stops if text]


class AdapterChoice(Fields):
    """It picks among the server's adapters, and never names a file."""

    id: Annotated[Whole, Field(ge=0)]
    scale: float


class ModelFields(SamplingFields):
    """What every protocol's request for a reply has."""

    model: str | None = None
    keep_alive: Any = None
    lora: Annotated[list[AdapterChoice], Field(fail_fast=True)] | None = None

    def adapters(self) -> list[dict[str, Any]] | None:
        return None if self.lora is None else [each.model_dump() for each in self.lora]


class GenerationFields(ModelFields):
    n: ChoiceCount = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: ReplyLength | None = None
    max_completion_tokens: ReplyLength | None = None
    n_predict: ReplyLength | None = None
    response_format: dict[str, Any] | None = None
    repetition_penalty: float | None = None
    cache_prompt: bool = True
    timings_per_token: bool = False

    def sampling(self) -> dict[str, Any]:
        """The keywords that were given. A length of -1 sets no limit."""
        keywords = {name: getattr(self, name) for name in SamplingFields.model_fields.keys() & self.model_fields_set}
        if self.repetition_penalty not in (None, 1):  # transformers and vLLM look back over every token
            keywords = {"repeat_penalty": self.repetition_penalty, "repeat_last_n": -1} | keywords
        lengths = (self.max_completion_tokens, self.max_tokens, self.n_predict)
        if limits := [length for length in lengths if length is not None and length >= 0]:
            keywords["max_tokens"] = min(limits)
        return keywords


class ChatFields(GenerationFields):
    messages: list[Any]
    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: Any = None
    reasoning_effort: str | None = None
    reasoning_budget: ReplyLength | None = None
    reasoning_budget_tokens: ReplyLength | None = None
    thinking_budget_tokens: ReplyLength | None = None
    think: Any = None
    reasoning_format: ReasoningFormat | None = None
    verbosity: str | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0

    @field_validator("think")
    @classmethod
    def _switch_or_effort(cls, think: Any) -> Any:
        if not isinstance(think, bool) and think not in ("low", "medium", "high", "max"):
            raise ValueError("it must be true, false, or one of low, medium, high and max")
        return think


class CompletionFields(GenerationFields):
    prompt: Any
    echo: bool = False
    logprobs: TopCount | None = None
    parse_special: bool = False


class TokenizeFields(Fields):
    model: str | None = None
    content: Annotated[str, Field(max_length=LONGEST_TO_TOKENIZE)]
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeFields(Fields):
    model: str | None = None
    tokens: Annotated[list[int], Field(fail_fast=True)]

"""What /completion and /infill take."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field, field_validator

from ....engine.chat_turn import Sampling
from ....engine.code_completion import Tokenizer, with_infill_filter
from ...fields.schemas import ChoiceCount, Fields, GenerationFields, TopCount, Whole
from ...settings import LONGEST_TO_TOKENIZE

_OFF: dict[str, dict[str, Any]] = {
    "penalties": {"repeat_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0},
    "dry": {},
    "top_n_sigma": {"top_n_sigma": -1.0},
    "top_k": {"top_k": 0},
    "typ_p": {"typical_p": 1.0},
    "top_p": {"top_p": 1.0},
    "min_p": {"min_p": 0.0},
    "xtc": {"xtc_probability": 0.0},
    "temperature": {"temperature": 1.0, "dynatemp_range": 0.0},
    "infill": {},
}
"""The samplers in their one order, with the values that turn each off."""
_MOST_PATHS, _MOST_FILES = 64, 1024
Source = Annotated[str, Field(max_length=LONGEST_TO_TOKENIZE)]


class NativeFields(GenerationFields):
    n_cmpl: ChoiceCount = 1
    n_probs: TopCount = 0
    n_indent: Annotated[Whole, Field(le=1 << 16)] = 0
    t_max_predict_ms: float = 0
    return_tokens: bool = False
    response_fields: Annotated[list[Annotated[str, Field(max_length=256)]], Field(max_length=_MOST_PATHS)] = []
    samplers: Annotated[list[str], Field(fail_fast=True)] = []

    @field_validator("samplers")
    @classmethod
    def _in_order(cls, samplers: list[str]) -> list[str]:
        if samplers != [name for name in _OFF if name in samplers]:
            raise ValueError(f"it may leave some out, but must keep this order: {', '.join(_OFF)}")
        return samplers

    def chained(self, sampling: Sampling, tokenizer: Tokenizer) -> Sampling:
        """With only the `samplers`, if any are named."""
        for name in _OFF.keys() - self.samplers if self.samplers else ():
            sampling = replace(sampling, **_OFF[name])
        return with_infill_filter(sampling, tokenizer) if "infill" in self.samplers else sampling


class PromptFields(NativeFields):
    prompt: Any
    parse_special: bool = True


class OtherFile(Fields):
    filename: Annotated[str, Field(max_length=4096)] = "tmp"
    text: Source
    time: Any = None  # editors note when they took it


class InfillFields(NativeFields):
    input_prefix: Source
    input_suffix: Source
    input_extra: Annotated[list[OtherFile], Field(max_length=_MOST_FILES, fail_fast=True)] = []
    prompt: Source = ""

    @field_validator("input_extra")
    @classmethod
    def _short_enough(cls, files: list[OtherFile]) -> list[OtherFile]:
        if sum(len(each.filename) + len(each.text) for each in files) > LONGEST_TO_TOKENIZE:
            raise ValueError(f"it must have at most {LONGEST_TO_TOKENIZE} characters in all")
        return files

"""What editors' completion plugins need, for fronts, which may not import text/ themselves."""

from dataclasses import replace
from functools import partial

from ..errors import OptionError
from ..text import Sampling, Tokenizer
from ..text.infill import Gap, infill_prompt
from ..text.line_limits import LineLimits
from ..text.sampling.infill_filter import MOST_CANDIDATES, infill_filter

__all__ = ["Gap", "LineLimits", "Tokenizer", "infill_prompt", "with_infill_filter"]


def with_infill_filter(sampling: Sampling, tokenizer: Tokenizer) -> Sampling:
    if not 0 < sampling.top_k <= MOST_CANDIDATES:
        raise OptionError(f"The infill sampler needs top_k before it, from 1 to {MOST_CANDIDATES}.")
    if sampling.ignore_eos or sampling.grammar or sampling.json_schema is not None:
        raise OptionError("The infill sampler may end a reply anywhere. Leave out it, or ignore_eos and any grammar.")
    return replace(sampling, last_filter=partial(infill_filter, tokenizer._vocabulary))

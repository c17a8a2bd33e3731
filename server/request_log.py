"""One line for each request. It holds numbers and the names of fields, and never a user's text."""

from array import array
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple
from urllib.parse import quote

import numpy as np

from ..engine.batching.generation import Timings
from .jobs import timings_json

_MOST_REMEMBERED_FIELDS = 256
_MOST_REMEMBERED_PROMPTS = 16
_LONG_PREFIX = 256
_PROBES, _PROBE_TOKENS = 8, 16


class TextCounts(NamedTuple):
    """Of a request for embeddings or a ranking."""

    texts: int
    tokens: int
    seconds: float


class RequestLog:
    def __init__(self, write: Callable[[str], None]) -> None:
        self._write = write
        self._told: set[str] = set()
        self._prompts: deque[array[int]] = deque(maxlen=_MOST_REMEMBERED_PROMPTS)

    def ignored(self, route: str, names: Sequence[str]) -> str:
        """Tells of each name once. Gives them as a header's value."""
        spelled = [quote(name[:64], safe="[]=:") for name in names]
        for name in spelled:
            if name not in self._told and len(self._told) < _MOST_REMEMBERED_FIELDS:
                self._told.add(name)
                self._write(f"warning: {route} ignores the field {name}. With --strict it is refused.")
        return ", ".join(spelled)

    def near_miss(self, prompt: Sequence[int]) -> int | None:
        """Remembers the prompt. Gives the token where it leaves a recent one that it then rejoins for long."""
        tokens, earlier = array("i", prompt), self._prompts.copy()
        if len(tokens) < _LONG_PREFIX:
            return None
        self._prompts.append(tokens)
        shared, closest = max(((_shared_length(tokens, each), each) for each in earlier), default=(0, tokens[:0]))
        lost, rest = closest[shared:], tokens[shared:].tobytes()
        if len(lost) < _LONG_PREFIX:
            return None
        starts = range(0, len(lost) - _PROBE_TOKENS, len(lost) // _PROBES)
        found = sum(lost[start : start + _PROBE_TOKENS].tobytes() in rest for start in starts)
        return shared if 2 * found >= len(starts) else None

    def request(
        self,
        route: str,
        status: int,
        timings: Sequence[Timings],
        first_token: float | None,
        near_miss: int | None,
        model: str | None = None,
        texts: TextCounts | None = None,
    ) -> None:
        parts = [f"model {model}"] if model else []
        if timings:
            total = Timings(*map(sum, zip(*timings, strict=True)))
            rates = timings_json(total._replace(sampled_tokens=sum(max(t.sampled_tokens - 1, 0) for t in timings) + 1))
            prompt = f"prompt {total.cached_tokens + total.computed_tokens} tokens, {total.cached_tokens} cached"
            parts.append(f"{prompt}, {rates['prompt_per_second']:.1f}/s")
            parts.append(f"new {total.sampled_tokens} tokens, {rates['predicted_per_second']:.1f}/s")
        if texts:
            parts.append(f"texts {texts.texts}, {texts.tokens} tokens, {texts.tokens / texts.seconds:.1f}/s")
        if first_token is not None:
            parts.append(f"first token after {first_token:.2f} s")
        if near_miss is not None and (not timings or timings[0].cached_tokens <= near_miss):
            parts.append(f"differs from an earlier prompt at token {near_miss}")
        self._write(f"POST {route} {status}" + "".join(f" | {part}" for part in parts))


def _shared_length(first: "array[int]", second: "array[int]") -> int:
    length = min(len(first), len(second))
    differs = np.asarray(first)[:length] != np.asarray(second)[:length]
    return int(differs.argmax()) if differs.any() else length

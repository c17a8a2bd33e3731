"""A request, what is told of it, and its reply in the making."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...scheduler.cache.snapshots import Markers
from ...text import Sampling, TextStream, Tokenizer, TokenLogprobs, resolve_sampling, row_logprobs
from ...text.tool_calls.call_forms import THINK
from ..session import Logits
from .samplers import new_sampler


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    sampling: Sampling
    continues_prompt: bool = False
    """Whether the reply is more of the prompt's text, and not a turn of its own."""
    top_logprobs: int | None = None
    """How many alternatives to report for each token. None reports no probabilities at all."""


class Piece(NamedTuple):
    """One token, and the text that it makes final. The last piece may be only text that was held back."""

    text: str
    tokens: list[int]
    logprobs: list[TokenLogprobs]


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: list[int]
    """The ids that were generated, without the one that ended the reply."""
    finish_reason: str
    """`stop` for an end token or a stop string; `length` for `max_tokens` or a full context; or `tool_calls`."""
    prompt_tokens: int
    cached_tokens: int
    """How many of the prompt's tokens were in the cache already."""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    """In OpenAI's shape."""
    reasoning_content: str = ""
    _text_has_reasoning: bool = field(default=False, repr=False, compare=False)

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message, to append to the conversation."""
        reasoning = "" if self._text_has_reasoning else self.reasoning_content
        extras = {"reasoning_content": reasoning, "tool_calls": self.tool_calls}
        content = self.text or (None if self.tool_calls else "")
        return {"role": "assistant", "content": content, **{key: value for key, value in extras.items() if value}}


Event = Piece | Reply | Exception
Listener = Callable[[Event], object]
"""Hears each piece, then one reply or one exception, on the step thread."""


@dataclass(eq=False)
class Caller:
    """Whoever waits for some requests."""

    is_paused: Callable[[], bool] = bool
    """While it is true, they take no steps and give way to others."""
    has_left: bool = False


def check_sampling(keywords: Mapping[str, Any]) -> None:
    """Refuse a bad value before a model has been loaded for nothing."""
    resolve_sampling({}, keywords)


class Generation:
    """A request that the batcher has taken. It is also the handle to cancel it by."""

    def __init__(
        self,
        request: Request,
        listener: Listener,
        caller: Caller,
        tokenizer: Tokenizer,
        vocab_size: int,
        context: int,
    ) -> None:
        prompt, sampling = request.prompt, request.sampling
        self.listener, self.caller, self.is_paused = listener, caller, caller.is_paused
        self.tokens, self.prompt_tokens = list(prompt), len(prompt)
        self.cached_tokens: int | None = None
        """None until it has first run."""
        room = context + 1 - len(prompt)  # the last token is never fed back
        self.tokens_left = room if sampling.max_tokens is None else min(sampling.max_tokens, room)
        self._sampler = new_sampler(sampling, tokenizer, vocab_size, prompt)
        after = prompt if request.continues_prompt else ()
        self._text = TextStream(tokenizer, sampling.stop, after, sampling.shown_tokens)
        self._tokenizer, self._end_ids, self._top_logprobs = tokenizer, tokenizer.end_ids, request.top_logprobs
        self._pieces: list[str] = []
        self._finish_reason = "length"

    @property
    def markers(self) -> Markers:
        vocabulary = self._tokenizer._vocabulary
        ids = vocabulary.markers()
        control = set(filter(vocabulary.is_control, ids.values()))
        return Markers(control, set(ids.values()) - control, *map(ids.get, THINK))

    def advance(self, logits: Logits) -> int | None:
        """Sample a token and tell the listener. None for an end token; an error if a logit is not finite."""
        token = self._sampler.sample(logits)
        if token in self._end_ids:
            self._text.end_with(token)
            self._finish_reason, self.tokens_left = "stop", 0
            return None
        self.tokens.append(token)
        self.tokens_left -= 1
        self._pieces.append(self._text.push(token))
        if self._text.stopped:
            self._finish_reason, self.tokens_left = "stop", 0
        top = self._top_logprobs
        logprobs = [] if top is None else [row_logprobs(logits, token, top, self._tokenizer)]
        self.listener(Piece(self._pieces[-1], [token], logprobs))
        return token

    def finish(self) -> Reply:
        if rest := self._text.finish():
            self._pieces.append(rest)
            self.listener(Piece(rest, [], []))
        text, generated = "".join(self._pieces), self.tokens[self.prompt_tokens :]
        return Reply(text, generated, self._finish_reason, self.prompt_tokens, self.cached_tokens or 0)

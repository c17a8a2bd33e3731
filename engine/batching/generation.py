"""A request, what is told of it, and its reply in the making."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from time import perf_counter
from typing import Any, NamedTuple

from ...backends.interface import Best
from ...errors import ParseError
from ...graph.record import record
from ...scheduler.cache.snapshots import Markers
from ...text import Sampling, TextStream, Tokenizer, TokenLogprobs, resolve_sampling, row_logprobs
from ...text.chat.images import ImageRows
from ...text.line_limits import LineLimits, LineWatch
from ...text.sampling.thinking_budget import ThinkingWatch
from ..attachments import NOTHING_ATTACHED, Attachments
from ..session import Logits, finite
from .samplers import new_sampler


@record
class Request:
    prompt: Sequence[int]
    sampling: Sampling
    continues_prompt: bool = False
    """Whether the reply is more of the prompt's text, and not a turn of its own."""
    top_logprobs: int | None = None
    """How many alternatives to report for each token. None reports no probabilities at all."""
    scores_prompt: bool = False
    """Whether the prompt's tokens after the first get probabilities too, in pieces ahead of the reply's."""
    reuses_prefix: bool = True
    line_limits: LineLimits | None = None
    images: Sequence[tuple[int, ImageRows]] = ()
    """Each with the position of its first row."""
    lora: object = None
    """Its own choice among the loaded adapters, as the user gave it."""


class Timings(NamedTuple):
    """Of a reply so far. The wait in the queue is not counted."""

    cached_tokens: int = 0
    computed_tokens: int = 0
    """The rest of the prompt."""
    prompt_seconds: float = 0.0
    sampled_tokens: int = 0
    """An end token counts."""
    reply_seconds: float = 0.0
    """From the first sampled token to the latest."""


class Piece(NamedTuple):
    """One token, and the text that it makes final. The last piece may be only text that was held back."""

    text: str
    tokens: list[int]
    logprobs: list[TokenLogprobs]
    timings: Timings


class ReplyNotes(NamedTuple):
    timings: Timings = Timings()
    stop_string: str | None = None
    text_has_reasoning: bool = False
    model: Any = None
    """The Pydantic model of `parsed`."""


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
    logprobs: list[TokenLogprobs] | None = field(default=None, repr=False)
    """One for each of `tokens`, if they were asked for."""
    _notes = ReplyNotes()  # no field, so that `asdict` gives only what is the user's

    @cached_property
    def parsed(self) -> Any:
        """The text as the Pydantic model that was the schema. None without one, or if tools were called instead."""
        if self._notes.model is None or self.finish_reason == "tool_calls":
            return None
        name = self._notes.model.__name__
        if self.finish_reason == "length":
            raise ParseError(
                f"The reply was cut off after {len(self.tokens)} tokens, so it is no whole {name}. "
                "Raise max_tokens or the context, or bound the model's strings and lists."
            )
        try:
            return self._notes.model.model_validate_json(self.text)
        except ValueError as error:
            raise ParseError(f"The reply is no valid {name}. Ask again, or read its `text`.\n{error}") from error

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message, to append to the conversation."""
        reasoning = "" if self._notes.text_has_reasoning else self.reasoning_content
        extras = {"reasoning_content": reasoning, "tool_calls": self.tool_calls}
        content = self.text or (None if self.tool_calls else "")
        return {"role": "assistant", "content": content, **{key: value for key, value in extras.items() if value}}


def noted(reply: Reply, notes: ReplyNotes) -> Reply:
    object.__setattr__(reply, "_notes", notes)
    return reply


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
        attachments: Attachments = NOTHING_ATTACHED,
    ) -> None:
        prompt, sampling = request.prompt, request.sampling
        self.listener, self.caller, self.is_paused = listener, caller, caller.is_paused
        self.tokens = attachments.keys(prompt)
        """As the cache knows them. Those of the reply are plain ids."""
        self.attachments, self.prompt_tokens = attachments, len(prompt)
        self.cached_tokens: int | None = None
        """None until it has first run."""
        self.prefilled = 0
        """How many tokens its steps have computed ahead of the one that samples."""
        room = context + 1 - len(prompt)  # the last token is never fed back
        self.tokens_left = room if sampling.max_tokens is None else min(sampling.max_tokens, room)
        self._sampler = new_sampler(sampling, tokenizer, vocab_size, attachments.without_images(prompt))
        wanted = self._sampler._reads_only_best if request.top_logprobs is None else None
        self.best = Best(*wanted) if wanted else None
        """The logits that it needs, unless it needs all."""
        after = prompt if request.continues_prompt else ()
        self._text = TextStream(tokenizer, sampling.stop, after, sampling.shown_tokens)
        self._tokenizer, self._end_ids, self._top_logprobs = tokenizer, tokenizer.end_ids, request.top_logprobs
        self._pieces: list[str] = []
        self._finish_reason, self._think_tags = "length", sampling.think_tags
        self._thinking = sampling.thinking_budget and ThinkingWatch(sampling.thinking_budget, tokenizer)
        self._lines = request.line_limits and LineWatch(request.line_limits)
        self.reuses_prefix = request.reuses_prefix
        self.unscored = range(len(prompt) - 1 if request.scores_prompt else 0)
        """The positions of the prompt whose logits are still wanted."""
        self._timings, self._seated_at, self._first_token_at = Timings(), 0.0, 0.0

    @property
    def most_reused(self) -> int:
        """How many of its tokens may come from the cache."""
        if self.unscored:
            return self.unscored.start
        return len(self.tokens) - 1 if self.reuses_prefix or self.cached_tokens is not None else 0

    def begin(self, cached: int, seated_at: float) -> None:
        self.cached_tokens, self._seated_at = cached, seated_at
        self._timings = Timings(cached, self.prompt_tokens - cached)

    def score(self, positions: range, logits: Logits) -> None:
        """Tell how likely the prompt's next token was at each position."""
        top, following = self._top_logprobs or 0, self.tokens[positions.start + 1 : positions.stop + 1]
        scores = [row_logprobs(*pair, top, self._tokenizer) for pair in zip(finite(logits), following, strict=True)]
        self.unscored = range(positions.stop, self.unscored.stop)
        self.listener(Piece("", [], scores, self._timings))

    @property
    def markers(self) -> Markers:
        vocabulary = self._tokenizer._vocabulary
        ids = vocabulary.markers()
        control = set(filter(vocabulary.is_control, ids.values()))
        # A tag of several markers, as a channel's is, shares them with the answer's.
        tags = ([token for marker, token in ids.items() if marker in tag] for tag in self._think_tags)
        return Markers(control, set(ids.values()) - control, *(each[0] if len(each) == 1 else None for each in tags))

    def advance(self, logits: Logits) -> int | None:
        """Sample a token and tell the listener. None for an end token; an error if a logit is not finite."""
        token = self._within_budget(self._thinking, logits) if self._thinking else self._sampler.sample(logits)
        now = perf_counter()
        cached, computed, _, sampled, _ = self._timings
        first = self._first_token_at = self._first_token_at or now
        self._timings = Timings(cached, computed, first - self._seated_at, sampled + 1, now - first)
        if token in self._end_ids:
            self._text.end_with(token)
            self._finish_reason, self.tokens_left = "stop", 0
            return None
        self.tokens.append(token)
        self.tokens_left -= 1
        self._pieces.append(self._text.push(token))
        if self._text.stopped:
            self._finish_reason, self.tokens_left = "stop", 0
        elif self._lines and (length := self._lines.cut(self._pieces[-1], now - first)) is not None:
            self._pieces[-1], self.tokens_left = self._pieces[-1][:length], 0
            self._text.finish()
        top = self._top_logprobs
        logprobs = [] if top is None else [row_logprobs(logits, token, top, self._tokenizer)]
        self.listener(Piece(self._pieces[-1], [token], logprobs, self._timings))
        return token

    def _within_budget(self, thinking: ThinkingWatch, logits: Logits) -> int:
        token = thinking.forced_token()
        if token is None or not self._sampler.force(token):
            token = self._sampler.sample(logits)
            thinking.record(token)
        else:
            finite(logits)
        self._thinking = None if thinking.is_over else thinking
        return token

    def finish(self) -> Reply:
        if not self._timings.sampled_tokens:
            self._timings = self._timings._replace(prompt_seconds=perf_counter() - self._seated_at)
        if rest := self._text.finish():
            self._pieces.append(rest)
            self.listener(Piece(rest, [], [], self._timings))
        text, generated = "".join(self._pieces), self.tokens[self.prompt_tokens :]
        reply = Reply(text, generated, self._finish_reason, self.prompt_tokens, self.cached_tokens or 0)
        return noted(reply, ReplyNotes(self._timings, self._text.stop_string))

"""A conversation whose oldest turns leave the prompt when the context fills."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ...errors import ContextFullError, SeamlineError
from ..batching.streams import EventStream, ReplyStream
from ..llm import LLM

Message = dict[str, Any]
_ANY_QUESTION = {"role": "user", "content": "?"}


class Turn(NamedTuple):
    """A question that is no part of the conversation until its reply is recorded."""

    stream: ReplyStream | EventStream
    messages: list[Message]
    start: int
    dropped: int
    """How many more turns than before made room for it."""


class Conversation:
    """On an error it stays as it was."""

    def __init__(
        self, llm: LLM, opening: Sequence[Message], keywords: Mapping[str, Any], as_events: bool = False
    ) -> None:
        """Without `as_events`, a reply is streamed as all the text that the model writes."""
        self.llm, self.opening, self.keywords, self._as_events = llm, list(opening), dict(keywords), as_events
        self._turns: list[Message] = []
        self._start = 0
        """Where the turns begin that the model still sees."""

    @property
    def messages(self) -> list[Message]:
        return [*self.opening, *self._turns]

    def ask(self, content: str | list[dict[str, Any]]) -> Turn:
        """A text, or OpenAI's parts, which is how images are attached."""
        return self._turn([*self._turns, {"role": "user", "content": content}])

    def ask_again(self) -> Turn | None:
        """The last question, without what followed it. None if there is none."""
        questions = _questions(self._turns)
        return self._turn(self._turns[: questions[-1] + 1]) if questions else None

    def record(self, turn: Turn) -> None:
        """With as much of the reply as has been read."""
        self._turns, self._start = [*turn.messages, turn.stream.message()], turn.start

    def clear(self) -> None:
        self._turns, self._start = [], 0

    def set_keywords(self, keywords: Mapping[str, Any]) -> None:
        self.begin([_ANY_QUESTION], keywords)
        self.keywords = dict(keywords)

    def set_system(self, text: str) -> None:
        opening = [{"role": "system", "content": text}] if text else []
        self._length([*opening, _ANY_QUESTION])
        self.opening = opening

    def restore(self, messages: Sequence[Message]) -> None:
        """In place of all, the system message included."""
        count = int(bool(messages) and messages[0]["role"] in ("system", "developer"))
        opening, turns = list(messages[:count]), list(messages[count:])
        self._length([*opening, _ANY_QUESTION])
        with suppress(ContextFullError):  # the oldest will make room
            self._length(messages if turns and turns[-1]["role"] == "user" else [*messages, _ANY_QUESTION])
        self.opening, self._turns, self._start = opening, turns, 0

    def begin(self, prompt: str | Sequence[Message], keywords: Mapping[str, Any]) -> ReplyStream | EventStream:
        """Nothing is computed until it is read."""
        if self._as_events or (not isinstance(prompt, str) and self._text_would_lack_thinking(keywords)):
            return self.llm._begin_events(prompt, keywords)
        return self.llm._begin(prompt, keywords, keeps_thinking=True)

    def _text_would_lack_thinking(self, keywords: Mapping[str, Any]) -> bool:
        """As it does where control tokens mark it. With a grammar that is what the user asked for."""
        with suppress(SeamlineError):  # the real question will tell of it
            call = self.llm._call([*self.opening, _ANY_QUESTION], keywords, "kept")
            return call.parser is not None and call.request.sampling.lark is None
        return False

    def _turn(self, turns: list[Message]) -> Turn:
        starts, dropped = [self._start, *(at for at in _questions(turns) if at > self._start)], 0
        if len(starts) > 1 and not self._leaves_room(turns[self._start :]):
            self._length([*self.opening, turns[-1]])  # if the question alone is too long, forgetting will not help
            dropped = bisect_left(starts, True, 1, len(starts) - 1, key=lambda at: self._leaves_room(turns[at:]))
        start = starts[dropped]
        return Turn(self.begin([*self.opening, *turns[start:]], self.keywords), turns, start, dropped)

    def _leaves_room(self, turns: Sequence[Message]) -> bool:
        context = self.llm.plan.context
        reserved: int = min(self.keywords.get("max_tokens") or context, context // 4)
        try:
            return self._length([*self.opening, *turns]) <= context - reserved
        except ContextFullError:
            return False

    def _length(self, messages: Sequence[Message]) -> int:
        return len(self.llm._call(messages, self.keywords).request.prompt)


def _questions(turns: Sequence[Message]) -> list[int]:
    return [at for at, message in enumerate(turns) if message["role"] == "user"]

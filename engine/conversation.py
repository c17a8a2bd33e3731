"""A conversation that forgets its oldest turns when the context fills."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import ContextFullError
from .batching.streams import ReplyStream
from .llm import LLM

Message = dict[str, str]


class Conversation:
    def __init__(self, llm: LLM, opening: Sequence[Message], sampling: Mapping[str, Any]) -> None:
        self._llm, self._opening, self._sampling = llm, opening, sampling
        self._turns: list[Message] = []
        context = llm.plan.context
        self._longest_prompt = context - min(sampling.get("max_tokens") or context, context // 4)

    def ask(self, text: str) -> tuple[ReplyStream, int]:
        """The reply, and how many turns made room for it. On an error the conversation stays as it was."""
        turns, dropped = [*self._turns, {"role": "user", "content": text}], 0
        while len(turns) > 1 and not self._leaves_room(turns):
            turns, dropped = turns[2:], dropped + 1
        generation = self._llm._begin([*self._opening, *turns], self._sampling, keeps_thinking=True)
        self._turns = turns
        return generation, dropped

    def _leaves_room(self, turns: Sequence[Message]) -> bool:
        try:
            return self._length(turns) <= self._longest_prompt
        except ContextFullError:
            self._length(turns[-1:])  # if the question alone is too long, forgetting will not help
            return False

    def _length(self, turns: Sequence[Message]) -> int:
        return len(self._llm._call([*self._opening, *turns], self._sampling).request.prompt)

    def record(self, reply: str) -> None:
        self._turns.append({"role": "assistant", "content": reply})

"""Cuts a reply, as it arrives, into blocks of thinking, text and calls. One block is open at a time."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal, NamedTuple

from ...engine.batching.generation import Piece, Reply
from ...engine.chat_turn import ChatTurn, Delta
from ..encoding import Json
from ..fields.schemas import ChatFields
from ..jobs import Job
from .turns import request_for

Kind = Literal["thinking", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    is_whole: bool = False
    """Whether a call was written to its end. Only a stream has others."""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.pieces)


class Change(NamedTuple):
    what: Literal["opened", "grown", "closed"]
    block: Block
    text: str = ""


class BlocksJob(Job):
    """A stream tells of each change to the blocks, and a whole reply lists them."""

    def __init__(self, turn: ChatTurn, chat: ChatFields) -> None:
        super().__init__([request_for(turn, chat)], chat.stream)
        self.cutter = Cutter(turn, chat.stream)

    @abstractmethod
    def told(self, change: Change) -> list[Json]: ...

    @abstractmethod
    def result(self, reply: Reply) -> Json:
        """Once every block is closed."""

    def events(self, index: int, heard: Piece | Reply) -> list[Json]:
        changes = self.cutter.push(heard) if isinstance(heard, Piece) else self.cutter.finish()
        return [event for change in changes for event in self.told(change)]

    def keep(self, index: int, piece: Piece) -> None:
        list(self.cutter.push(piece))

    def whole(self, replies: Sequence[Reply]) -> Json:
        list(self.cutter.finish())
        return self.result(replies[0])


class Cutter:
    """It moves on only as its changes are read, so a block is seen as it was at that change."""

    def __init__(self, turn: ChatTurn, streams: bool) -> None:
        self.blocks: list[Block] = []
        self.thinking_tokens = 0
        """Up to the last one that added to the thinking."""
        self._parser, self._streams = turn.parser(streams_calls=streams), streams
        self._open: Block | None = None
        self._tokens = 0

    @property
    def has_calls(self) -> bool:
        return any(block.is_whole for block in self.blocks)

    def push(self, piece: Piece) -> Iterator[Change]:
        self._tokens += len(piece.tokens)
        return self._cut(self._parser.push(piece.text))

    def finish(self) -> Iterator[Change]:
        yield from self._cut(self._parser.finish())
        yield from self._close()

    def _cut(self, delta: Delta) -> Iterator[Change]:
        calls = delta.call_parts if self._streams else delta.tool_calls
        parts = [(call.id, call.name, call.arguments) for call in calls]
        whole = {call.id for call in delta.tool_calls}
        # A delta does not say what came first. Only the rest of the open call can be ahead of its text.
        going_on = [part for part in parts if self._open and part[0] == self._open.call_id]
        yield from self._calls(going_on, whole)
        if delta.reasoning_content:
            self.thinking_tokens = self._tokens
            yield from self._add("thinking", delta.reasoning_content)
        if delta.content:
            yield from self._add("text", delta.content)
        yield from self._calls(parts[len(going_on) :], whole)

    def _calls(self, parts: list[tuple[str, str, str]], whole: set[str]) -> Iterator[Change]:
        for identity, group in groupby(parts, lambda part: part[0]):
            for _, name, arguments in group:
                yield from self._add("call", arguments, identity, name)
            if identity in whole:
                self.blocks[-1].is_whole = True
                yield from self._close()

    def _add(self, kind: Kind, text: str, call_id: str = "", name: str = "") -> Iterator[Change]:
        if self._open is None or (self._open.kind, self._open.call_id) != (kind, call_id):
            yield from self._close()
            self._open = Block(len(self.blocks), kind, call_id, name)
            self.blocks.append(self._open)
            yield Change("opened", self._open)
        if text:
            self._open.pieces.append(text)
            yield Change("grown", self._open, text)

    def _close(self) -> Iterator[Change]:
        if self._open:
            block, self._open = self._open, None
            yield Change("closed", block)

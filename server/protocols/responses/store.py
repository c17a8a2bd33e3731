"""Responses that a later request may go on from. They are kept in memory, as JSON, so that their size is known."""

import threading
from collections import OrderedDict
from dataclasses import dataclass

from pydantic_core import from_json

from ...encoding import Json
from ...refusals import ApiError

MOST_RESPONSES, MOST_BYTES = 1024, 128 << 20


@dataclass(frozen=True)
class Stored:
    history: bytes
    """Every item that the model was shown, so that it outlives the responses before it."""
    output: dict[str, bytes]
    """The items by their ids."""
    envelope: bytes
    """The response less its output."""

    @property
    def size(self) -> int:
        return len(self.history) + sum(map(len, self.output.values())) + len(self.envelope)

    def response(self) -> Json:
        return {**from_json(self.envelope), "output": list(map(from_json, self.output.values()))}

    def items(self) -> list[Json]:
        return [*from_json(self.history), *map(from_json, self.output.values())]


class Store:
    """The least recently used go first. Workers read it while the event loop writes."""

    def __init__(self, most_responses: int = MOST_RESPONSES, most_bytes: int = MOST_BYTES) -> None:
        self._most_responses, self._most_bytes = most_responses, most_bytes
        self._kept: OrderedDict[str, Stored] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def put(self, identity: str, stored: Stored) -> None:
        if stored.size > self._most_bytes:
            return
        with self._lock:
            self._kept[identity] = stored
            self._bytes += stored.size
            while len(self._kept) > self._most_responses or self._bytes > self._most_bytes:
                self._bytes -= self._kept.popitem(last=False)[1].size

    def get(self, identity: str) -> Stored | None:
        with self._lock:
            if identity in self._kept:
                self._kept.move_to_end(identity)
            return self._kept.get(identity)

    def delete(self, identity: str) -> Stored | None:
        with self._lock:
            if stored := self._kept.pop(identity, None):
                self._bytes -= stored.size
            return stored


def not_stored(identity: str, status: int = 404, code: str = "not_found", param: str | None = None) -> ApiError:
    message = (
        f"Nothing is stored as {identity[:100]!r}. The server keeps "
        f"the last {MOST_RESPONSES} responses, up to {MOST_BYTES >> 20} MiB, until it stops. "
        "Send the whole conversation as `input`."
    )
    return ApiError(status, message, code=code, param=param)


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It holds its response's id, so that a reference needs no index of its own."""
    return f"{prefix}_{response_id.removeprefix('resp_')}{index:04x}"


def response_of(item: str) -> str:
    return f"resp_{item.partition('_')[2][:-4]}"

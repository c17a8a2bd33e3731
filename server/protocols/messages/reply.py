"""/v1/messages and /v1/messages/count_tokens"""

import json
from collections.abc import Sequence

from ....engine.batching.generation import Piece, Reply
from ....engine.chat_turn import ChatTurn
from ...encoding import Json
from ...fields.schemas import ChatFields
from ...jobs import Job, new_id, timings_json
from ...protocol import Protocol
from ...refusals import ApiError
from ...service import Service
from ..blocks import Block, BlocksJob, Change
from .request import MessagesFields, Translation

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"
"""Some clients send thinking back only if it has one."""


def _error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    # Agents know an overflow by these words, and then shorten the conversation.
    message = f"prompt is too long: {error}" if error.code == "context_length_exceeded" else str(error)
    # Anthropic's tool runner asks for a thread, and on this code goes on without one.
    details = {"details": {"error_code": "thread_unsupported_request"}} if error.param == "thread" else {}
    return {"type": "error", "error": {"type": kind, "message": message, **details}}


ANTHROPIC = Protocol(_error_body, names_events=True)


def message_job(service: Service, fields: MessagesFields) -> Job:
    return _MessageJob(*Translation(fields).turn(service), service.name)


def count_tokens(service: Service, fields: MessagesFields) -> Json:
    turn, _ = Translation(fields).turn(service, must_fit=False)
    return {"input_tokens": len(turn.prompt)}


class _MessageJob(BlocksJob):
    def __init__(self, turn: ChatTurn, chat: ChatFields, model: str) -> None:
        super().__init__(turn, chat)
        self._envelope = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._prompt_tokens, self._max_tokens = len(turn.prompt), turn.sampling.max_tokens
        self._is_started = self._is_cut_off = False

    def events(self, index: int, heard: Piece | Reply) -> list[Json]:
        cached = heard.timings.cached_tokens if isinstance(heard, Piece) else heard.cached_tokens
        self._is_cut_off = isinstance(heard, Reply) and heard.finish_reason == "length"
        return self._start(cached) + super().events(index, heard)

    def waiting(self) -> list[Json]:
        return [*self._start(0), {"type": "ping"}]

    def told(self, change: Change) -> list[Json]:
        block = change.block
        if change.what == "opened":
            return [{"type": "content_block_start", "index": block.index, "content_block": _block(block)}]
        if change.what == "grown":
            kind, key = _DELTAS[block.kind]
            return [_delta(block, {"type": kind, key: change.text})]
        if block.kind == "call" and not (block.is_whole or self._is_cut_off):  # a client would make do with half
            raise ApiError(500, "The model wrote a malformed tool call. Ask again, or make the tool strict.")
        signed = [_delta(block, {"type": "signature_delta", "signature": _SIGNATURE})] * (block.kind == "thinking")
        return [*signed, {"type": "content_block_stop", "index": block.index}]

    def closing(self, replies: Sequence[Reply]) -> list[Json]:
        (reply,) = replies
        return [{"type": "message_delta", "delta": self._stop(reply), **self._counts(reply)}, {"type": "message_stop"}]

    def result(self, reply: Reply) -> Json:
        content = list(map(_block, self.cutter.blocks))
        return {**self._envelope, "content": content, **self._stop(reply), **self._counts(reply)}

    def _start(self, cached: int) -> list[Json]:
        """It waits for the first token, which tells how much was cached."""
        if self._is_started:
            return []
        self._is_started = True
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage(cached, 0)}
        return [{"type": "message_start", "message": self._envelope | empty}]

    def _stop(self, reply: Reply) -> Json:
        if reply.finish_reason == "length":
            reason = "max_tokens" if len(reply.tokens) == self._max_tokens else "model_context_window_exceeded"
        elif self.cutter.has_calls:
            reason = "tool_use"
        else:
            reason = "end_turn" if reply._notes.stop_string is None else "stop_sequence"
        return {"stop_reason": reason, "stop_sequence": reply._notes.stop_string if reason == "stop_sequence" else None}

    def _counts(self, reply: Reply) -> Json:
        return {
            "usage": self._usage(reply.cached_tokens, len(reply.tokens)),
            "timings": timings_json(reply._notes.timings),
        }

    def _usage(self, cached: int, written: int) -> Json:
        """Here the three kinds of input add up to the prompt."""
        return {
            "input_tokens": self._prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": written,
        }


def _block(block: Block) -> Json:
    if block.kind == "thinking":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE if block.text else ""}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": json.loads(block.text or "{}")}


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}

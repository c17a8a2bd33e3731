"""/v1/responses and what is below it."""

import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from pydantic_core import from_json

from ....engine.batching.generation import Reply
from ...encoding import Json, json_bytes
from ...jobs import Job, new_id, timings_json
from ...protocol import Protocol
from ...refusals import ApiError
from ...service import Service
from ..blocks import Block, BlocksJob, Change
from ..conversation import lacking
from .request import ResponseFields, Translation, packed
from .store import Store, Stored, item_id, not_stored

RESPONSES = Protocol(names_events=True)

_ITEMS = {  # an item's type, the start of its id, the name of its text's events, and the text's key in the last of them
    "thinking": ("reasoning", "rs", "reasoning_text", "text"),
    "text": ("message", "msg", "output_text", "text"),
    "function": ("function_call", "fc", "function_call_arguments", "arguments"),
    "custom": ("custom_tool_call", "ctc", "custom_tool_call_input", "input"),
    "tool_search": ("tool_search_call", "tsc", "", ""),
}


def response_job(service: Service, fields: ResponseFields) -> Job:
    return _ResponseJob(service, fields, Translation(service, fields))


def input_tokens(service: Service, fields: ResponseFields) -> Json:
    turn, _ = Translation(service, fields).turn(service, must_fit=False)
    return {"object": "response.input_tokens", "input_tokens": len(turn.prompt)}


def stored_response(store: Store, identity: str, stream: str) -> bytes:
    if stream != "false":
        raise lacking("streaming a stored response", "stream")
    if not (stored := store.get(identity)):
        raise not_stored(identity)
    return json_bytes(stored.response())


def delete_response(store: Store, identity: str) -> Json:
    if not store.delete(identity):
        raise not_stored(identity)
    return {"id": identity, "object": "response.deleted", "deleted": True}


class _ResponseJob(BlocksJob):
    def __init__(self, service: Service, fields: ResponseFields, translation: Translation) -> None:
        turn, chat = translation.turn(service)
        super().__init__(turn, chat)
        self._store, self._tools, self._id = service.responses, translation.tools, new_id("resp_")
        self._history = json_bytes(translation.items) if fields.store else None
        self._packs_reasoning = "reasoning.encrypted_content" in fields.include
        self._numbers = count()
        self._input_told = 0
        """How much of the open custom call's text has been streamed."""
        echoed = ("instructions", "max_output_tokens", "metadata", "previous_response_id", "store", "tool_choice")
        self._envelope = {
            "id": self._id,
            "object": "response",
            "created_at": int(time.time()),
            "model": service.name,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **{name: getattr(fields, name) for name in (*echoed, "tools")},
            "temperature": turn.sampling.temperature,
            "top_p": turn.sampling.top_p,
            "truncation": "disabled",
            "parallel_tool_calls": fields.parallel_tool_calls is not False,
            "reasoning": {"effort": fields.reasoning.effort, "summary": None},
            "text": {"format": fields.text.format or {"type": "text"}},
        }

    def opening(self) -> list[Json]:
        return [self._event("created", response=self._envelope), *self.waiting()]

    def waiting(self) -> list[Json]:
        """Codex gives up on a stream that has only comments."""
        return [self._event("in_progress", response=self._envelope)]

    def told(self, change: Change) -> list[Json]:
        block, kind = change.block, self._kind(change.block)
        _, prefix, name, key = _ITEMS[kind]
        place: Json = {"output_index": block.index, "item_id": item_id(prefix, self._id, block.index)}
        is_call = block.kind == "call"
        place |= {} if is_call else {"content_index": 0}
        logprobs: Json = {"logprobs": []} if kind == "text" else {}
        events: list[tuple[str, Json]] = []
        if change.what == "opened":
            self._input_told = 0
            item = self._item(block, "in_progress")
            if not is_call:
                item["content"] = []
            events.append(("output_item.added", {"output_index": block.index, "item": item}))
            if not is_call:
                events.append(("content_part.added", place | {"part": _part(block)}))
        elif name and (news := self._input_news(block) if kind == "custom" else change.text):
            events.append((f"{name}.delta", place | logprobs | {"delta": news}))
        # An agent runs a call when it is done. Half of a JSON object fails there, but half of a script would run.
        if change.what == "closed" and (block.is_whole or kind in ("thinking", "text", "function")):
            item = self._item(block)
            if name:
                said = {key: item[key], "name": item["name"]} if is_call else {key: block.text}
                events.append((f"{name}.done", place | logprobs | said))
            if not is_call:
                events.append(("content_part.done", place | {"part": _part(block)}))
            events.append(("output_item.done", {"output_index": block.index, "item": item}))
        return [self._event(name, **event) for name, event in events]

    def closing(self, replies: Sequence[Reply]) -> list[Json]:
        response = self.result(replies[0])
        return [self._event(response["status"], response=response)]

    def failure(self, error: ApiError) -> list[Json]:
        """The official client raises at the first event, and agents act on the second."""
        told = error.body()["error"]
        code = "server_error" if error.status >= 500 else error.code or "invalid_prompt"
        response = self._envelope | {"status": "failed", "error": {"code": code, "message": str(error)}}
        first = {**told, "type": "error", "error": told, "sequence_number": next(self._numbers)}
        return [first, self._event("failed", response=response)]

    def result(self, reply: Reply) -> Json:
        output = [self._item(block) for block in self.cutter.blocks]
        is_cut = reply.finish_reason == "length"
        envelope = self._envelope | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": len(reply.tokens),
                "output_tokens_details": {"reasoning_tokens": self.cutter.thinking_tokens},
                "total_tokens": reply.prompt_tokens + len(reply.tokens),
            },
            "timings": timings_json(reply._notes.timings),
        }
        if self._history is not None:
            items = {item["id"]: json_bytes(item) for item in output}
            self._store.put(self._id, Stored(self._history, items, json_bytes(envelope)))
        return envelope | {"output": output}

    def _event(self, kind: str, /, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _kind(self, block: Block) -> str:
        return self._tools[block.name].kind if block.kind == "call" else block.kind

    def _item(self, block: Block, status: str = "") -> Json:
        kind = self._kind(block)
        status = status or ("incomplete" if block.kind == "call" and not block.is_whole else "completed")
        item: Json = {"type": _ITEMS[kind][0], "id": item_id(_ITEMS[kind][1], self._id, block.index), "status": status}
        if kind == "text":
            return item | {"role": "assistant", "content": [_part(block)]}
        if kind == "thinking":
            opaque = packed(block.text) if self._packs_reasoning and block.text else None
            return item | {"summary": [], "content": [_part(block)], "encrypted_content": opaque}
        tool, item["call_id"] = self._tools[block.name], block.call_id
        if kind == "tool_search":
            return item | {"execution": "client", "arguments": _so_far(block)}
        item |= {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
        return item | ({"input": _free_text(block)} if kind == "custom" else {"arguments": block.text})

    def _input_news(self, block: Block) -> str:
        news = _free_text(block)[self._input_told :]
        self._input_told += len(news)
        return news


def _part(block: Block) -> Json:
    if block.kind == "thinking":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _so_far(block: Block) -> Json:
    """The arguments of a call, which may be unfinished."""
    with suppress(ValueError):
        return dict(from_json(block.text, allow_inf_nan=False, allow_partial="trailing-strings"))
    return {}


def _free_text(block: Block) -> str:
    """If the model wrote other arguments, the tool gets them all and can say what is wrong."""
    text = _so_far(block).get("input")
    return text if isinstance(text, str) else block.text if block.is_whole else ""

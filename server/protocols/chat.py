"""/v1/chat/completions"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...engine.batching.generation import Piece, Reply, Request
from ...engine.chat_turn import CallPart, ChatTurn, Delta, TokenLogprobs
from ..encoding import Json
from ..fields.schemas import ChatFields
from ..jobs import Job
from ..refusals import ApiError
from ..service import Service
from .choices import Choice, ChoicesJob, finite, repeated
from .turns import chat_turn, request_for


def chat_job(service: Service, fields: ChatFields) -> Job:
    if fields.top_logprobs and not fields.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs. Set it to true.", code="invalid_value", param="top_logprobs")
    turn = chat_turn(service, fields)
    style = fields.reasoning_format or service.settings.reasoning_format
    in_parts = fields.stream and service.settings.stream_tool_calls
    requests = repeated(request_for(turn, fields), fields.n)
    choices: list[Choice] = [_ChatChoice(each, turn, style, in_parts) for each in requests]
    kind = "chat.completion.chunk" if fields.stream else "chat.completion"
    return ChoicesJob("chatcmpl-", kind, service.name, fields, choices)


class _ChatChoice(Choice):
    def __init__(self, request: Request, turn: ChatTurn, reasoning_format: str, streams_calls: bool) -> None:
        super().__init__(request)
        self._parser, self._streams_calls = turn.parser(streams_calls=streams_calls), streams_calls
        self._reasoning_format, self._think_tags = reasoning_format, turn.reply.think_tags
        self._is_in_tags, self._calls_begun = False, 0

    def opening(self) -> list[Json]:
        return [{"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}]

    def middle(self, piece: Piece) -> list[Json]:
        delta = self._delta(self._parser.push(piece.text))
        if not delta and not piece.logprobs:
            return []
        return [{"delta": delta, "logprobs": self._logprobs(piece), "finish_reason": None}]

    def closing(self, reply: Reply) -> list[Json]:
        rest = self._delta(self._parser.finish(), is_last=True)
        reason = self._parser.finish_reason(reply.finish_reason)
        last: Json = {"delta": {}, "logprobs": None, "finish_reason": reason}
        return [{"delta": rest, "logprobs": None, "finish_reason": None}, last] if rest else [last]

    def whole(self, reply: Reply) -> Json:
        self._parser.push(reply.text)
        self._parser.finish()
        return {
            "message": self._formatted(self._parser.whole(), is_last=True).to_message(),
            "logprobs": self._kept_logprobs(),
            "finish_reason": self._parser.finish_reason(reply.finish_reason),
        }

    def logprobs_of(self, tokens: Sequence[TokenLogprobs]) -> dict[str, list[Any]]:
        return {"content": [_token(token) | {"top_logprobs": list(map(_token, token.top))} for token in tokens]}

    def _delta(self, delta: Delta, is_last: bool = False) -> Json:
        delta = self._formatted(delta, is_last)
        whole = [{"index": call.index, **call.to_dict()} for call in delta.tool_calls]
        calls = list(map(self._part, delta.call_parts)) if self._streams_calls else whole
        parts = {"reasoning_content": delta.reasoning_content, "content": delta.content, "tool_calls": calls}
        return {name: part for name, part in parts.items() if part}

    def _part(self, part: CallPart) -> Json:
        """Clients join all that a call's parts say, so only the first has its id and name."""
        if part.index < self._calls_begun:
            return {"index": part.index, "function": {"arguments": part.arguments}}
        self._calls_begun = part.index + 1
        function = {"name": part.name, "arguments": part.arguments}
        return {"index": part.index, "id": part.id, "type": "function", "function": function}

    def _formatted(self, delta: Delta, is_last: bool) -> Delta:
        """With the thinking in the content, between the model's own tags, if the format wants it there."""
        if self._reasoning_format in ("auto", "deepseek"):
            return delta
        (opener, closer), thought = self._think_tags, delta.reasoning_content
        text = opener + thought if thought and not self._is_in_tags else thought
        self._is_in_tags = self._is_in_tags or bool(thought)
        if self._is_in_tags and (is_last or delta.content or delta.tool_calls or delta.call_parts):
            text, self._is_in_tags = text + closer, False
        kept = "" if self._reasoning_format == "none" else thought
        return replace(delta, content=text + delta.content, reasoning_content=kept)


def _token(token: TokenLogprobs) -> Json:
    return {"token": token.text, "bytes": list(token.bytes), "logprob": finite(token.logprob)}

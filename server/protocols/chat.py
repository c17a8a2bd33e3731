"""/v1/chat/completions"""

from collections.abc import Sequence
from typing import Any

from ...engine.batching.generation import Piece, Reply, Request
from ...engine.chat_turn import ChatTurn, Delta, TokenLogprobs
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
    choices: list[Choice] = [_ChatChoice(each, turn) for each in repeated(request_for(turn, fields), fields.n)]
    kind = "chat.completion.chunk" if fields.stream else "chat.completion"
    return ChoicesJob("chatcmpl-", kind, service.name, fields, choices)


class _ChatChoice(Choice):
    def __init__(self, request: Request, turn: ChatTurn) -> None:
        super().__init__(request)
        self._parser = turn.parser()

    def opening(self) -> list[Json]:
        return [{"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}]

    def middle(self, piece: Piece) -> list[Json]:
        delta = self._parser.push(piece.text)
        if not delta and not piece.logprobs:
            return []
        return [{"delta": _delta(delta), "logprobs": self._logprobs(piece), "finish_reason": None}]

    def closing(self, reply: Reply) -> list[Json]:
        rest = self._parser.finish()
        reason = self._parser.finish_reason(reply.finish_reason)
        last: Json = {"delta": {}, "logprobs": None, "finish_reason": reason}
        return [{"delta": _delta(rest), "logprobs": None, "finish_reason": None}, last] if rest else [last]

    def whole(self, reply: Reply) -> Json:
        self._parser.push(reply.text)
        self._parser.finish()
        return {
            "message": self._parser.whole().to_message(),
            "logprobs": self._kept_logprobs(),
            "finish_reason": self._parser.finish_reason(reply.finish_reason),
        }

    def logprobs_of(self, tokens: Sequence[TokenLogprobs]) -> dict[str, list[Any]]:
        return {"content": [_token(token) | {"top_logprobs": list(map(_token, token.top))} for token in tokens]}


def _delta(delta: Delta) -> Json:
    calls = [{"index": call.index, **call.to_dict()} for call in delta.tool_calls]
    parts = {"reasoning_content": delta.reasoning_content, "content": delta.content, "tool_calls": calls}
    return {name: part for name, part in parts.items() if part}


def _token(token: TokenLogprobs) -> Json:
    return {"token": token.text, "bytes": list(token.bytes), "logprob": finite(token.logprob)}

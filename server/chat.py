"""/v1/chat/completions"""

from collections.abc import Sequence
from typing import Any

from ..engine.batching.generation import Piece, Reply, Request
from ..engine.chat_turn import ChatTurn, Delta, TokenLogprobs, prepare_turn
from ..engine.llm import LLM
from .jobs import Choice, Job, Json, finite, repeated
from .refusals import ApiError
from .schemas import ChatFields
from .service import Service


def chat_job(service: Service, fields: ChatFields) -> Job:
    llm = service.llm
    if fields.top_logprobs and not fields.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs. Set it to true.", code="invalid_value", param="top_logprobs")
    turn = prepare_turn(
        llm.tokenizer,
        fields.messages,
        service.sampling(fields),
        tools=fields.tools,
        tool_choice=fields.tool_choice,
        parallel_tool_calls=fields.parallel_tool_calls,
        response_format=fields.response_format,
        chat_template_kwargs=_effort(llm, fields.reasoning_effort) | fields.chat_template_kwargs,
        continue_final_message=fields.continue_final_message,
        context=llm.plan.context,
    )
    top = fields.top_logprobs if fields.logprobs else None
    request = Request(turn.prompt, turn.sampling, continues_prompt=turn.reply.is_begun, top_logprobs=top)
    choices: list[Choice] = [_ChatChoice(each, turn) for each in repeated(request, fields.n)]
    kind = "chat.completion.chunk" if fields.stream else "chat.completion"
    return Job("chatcmpl", kind, service.name, fields, choices)


def _effort(llm: LLM, effort: str | None) -> Json:
    """The template's variable for it."""
    template = llm.tokenizer.chat_template or ""
    if effort is None:
        return {}
    if "reasoning_effort" in template:
        return {"reasoning_effort": effort}
    if effort == "none" and "enable_thinking" in template:
        return {"enable_thinking": False}
    message = "This model's chat template has no such reasoning_effort. Leave it out."
    raise ApiError(400, message, code="unsupported_parameter", param="reasoning_effort")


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

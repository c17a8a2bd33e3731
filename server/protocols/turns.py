"""The one way from a chat request, in whichever protocol it came, to a request for the engine."""

from ...engine.batching.generation import Request
from ...engine.chat_turn import ChatTurn, prepare_turn
from ..encoding import Json
from ..fields.schemas import ChatFields
from ..service import Service


def chat_turn(service: Service, fields: ChatFields, *, must_fit: bool = True) -> ChatTurn:
    """What the model cannot honour is added to `fields.ignored`."""
    llm = service.llm
    return prepare_turn(
        llm.tokenizer,
        fields.messages,
        service.sampling(fields),
        tools=fields.tools,
        tool_choice=fields.tool_choice,
        parallel_tool_calls=fields.parallel_tool_calls,
        response_format=fields.response_format,
        chat_template_kwargs=_effort(llm.tokenizer.chat_template or "", fields) | fields.chat_template_kwargs,
        continue_final_message=fields.continue_final_message,
        context=llm.plan.context if must_fit else None,
    )


def request_for(turn: ChatTurn, fields: ChatFields) -> Request:
    top = fields.top_logprobs if fields.logprobs else None
    return Request(turn.prompt, turn.sampling, turn.reply.is_begun, top, reuses_prefix=fields.cache_prompt)


def _effort(template: str, fields: ChatFields) -> Json:
    if fields.reasoning_budget == 0 or fields.reasoning_effort == "none":
        return {"enable_thinking": False}
    return {"reasoning_effort": fields.reasoning_effort} if fields.reasoning_effort else {}

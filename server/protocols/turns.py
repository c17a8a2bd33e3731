"""The one way from a chat request, in whichever protocol it came, to a request for the engine."""

from ...engine.batching.generation import Request
from ...engine.chat_turn import ChatTurn, prepare_turn
from ...errors import ContextFullError
from ..encoding import Json
from ..fields.schemas import ChatFields
from ..service import Service
from ..settings import MOST_COUNTED


def chat_turn(service: Service, fields: ChatFields, *, must_fit: bool = True) -> ChatTurn:
    """What the model cannot honour is added to `fields.ignored`."""
    if must_fit:
        return _turn(service, fields, service.llm.plan.context)
    most = max(2 * service.llm.plan.context, MOST_COUNTED)
    try:
        return _turn(service, fields, most)
    except ContextFullError:
        message = f"The prompt has more than {most} tokens, which is the most that this route reads. Shorten it."
        raise ContextFullError(message) from None


def _turn(service: Service, fields: ChatFields, most_tokens: int) -> ChatTurn:
    return prepare_turn(
        service.llm.tokenizer,
        fields.messages,
        service.sampling(fields),
        tools=fields.tools,
        tool_choice=fields.tool_choice,
        parallel_tool_calls=fields.parallel_tool_calls,
        response_format=fields.response_format,
        continue_final_message=fields.continue_final_message,
        context=most_tokens,
        vision=service.llm._vision,
        **_thinking(service, fields),
    )


def request_for(turn: ChatTurn, fields: ChatFields) -> Request:
    top = fields.top_logprobs if fields.logprobs else None
    return Request(
        turn.prompt,
        turn.sampling,
        turn.reply.is_begun,
        top,
        reuses_prefix=fields.cache_prompt,
        lora=fields.adapters(),
        images=turn.images,
    )


def _thinking(service: Service, fields: ChatFields) -> Json:
    """The request's values over the server's, but the server's budget is a limit."""
    template, flags = service.llm.tokenizer.chat_template or "", service.thinking
    effort = fields.reasoning_effort or (fields.think if isinstance(fields.think, str) else None)
    variables = dict(flags.get("chat_template_kwargs", ()))
    if fields.think:
        variables["enable_thinking"] = True
    for name, value in (("reasoning_effort", effort), ("verbosity", fields.verbosity)):
        if value and name in template:
            variables[name] = value
        elif value not in (None, "none", "medium"):
            fields.ignore(name)
    asked = (fields.reasoning_budget, fields.reasoning_budget_tokens, fields.thinking_budget_tokens)
    budgets = [n for n in (*asked, flags.get("reasoning_budget")) if n is not None and n >= 0]
    budget = 0 if fields.think is False or effort == "none" else min(budgets, default=None)
    if budget == 0:
        variables.pop("enable_thinking", None)
    return {
        "chat_template_kwargs": variables | fields.chat_template_kwargs,
        "reasoning_effort": effort or flags.get("reasoning_effort"),
        "reasoning_budget": budget,
    }

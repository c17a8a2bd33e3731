"""How a turn's wishes about thinking reach its template and its sampler."""

import re
import reprlib
from typing import Any

from ...errors import OptionError
from ..sampling.thinking_budget import ThinkingBudget
from ..tool_calls.reply_format import ReplyFormat

NO_EFFORT = "none"
_SWITCH = "enable_thinking"
_OTHER_SWITCH = re.compile(r"(?<![\w.])thinking\s+is\s+(not\s+)?(un)?defined")


def checked_budget(effort: object, budget: object) -> int | None:
    """In tokens. None is no limit."""
    if not isinstance(effort, str | None):
        raise OptionError(f"reasoning_effort is {reprlib.repr(effort)}; it must be a level such as 'low', or 'none'.")
    if budget is not None and (type(budget) is not int or budget < -1):
        rule = "a number of tokens, 0 for no thinking, or -1 for no limit"
        raise OptionError(f"reasoning_budget is {reprlib.repr(budget)}; it must be {rule}.")
    return 0 if effort == NO_EFFORT else None if budget == -1 else budget


def with_thinking(given: dict[str, Any], source: str, effort: object, budget: int | None) -> dict[str, Any]:
    """The template's variables. Those that were given stand."""
    variables = ({"reasoning_effort": effort} if effort else {}) | ({_SWITCH: False} if budget == 0 else {}) | given
    if _SWITCH in variables and _SWITCH not in source and _OTHER_SWITCH.search(source):
        variables.setdefault("thinking", variables[_SWITCH])
    return variables


def budget_for(reply: ReplyFormat, tokens: int | None) -> ThinkingBudget | None:
    if tokens is None or (reply.is_begun and not reply.is_thinking):
        return None
    opener, closer = reply.think_tags
    return ThinkingBudget(tokens, "" if reply.is_thinking else opener, closer)

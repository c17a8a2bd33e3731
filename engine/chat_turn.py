"""Turns of a chat, for `LLM.chat` and for fronts, which may not import text/ themselves."""

from ..text import Sampling, TokenLogprobs
from ..text.chat.turn import TURN_KEYWORDS, ChatTurn, prepare_turn, with_response_format
from ..text.sampling.keywords import SAMPLING_KEYWORDS
from ..text.tool_calls.deltas import CallPart, Delta, ToolCall

__all__ = [
    "SAMPLING_KEYWORDS",
    "TURN_KEYWORDS",
    "CallPart",
    "ChatTurn",
    "Delta",
    "Sampling",
    "TokenLogprobs",
    "ToolCall",
    "prepare_turn",
    "with_response_format",
]

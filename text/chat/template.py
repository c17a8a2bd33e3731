"""Rendering a conversation with a chat template."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ...errors import ContextFullError, ModelFileError, OptionError
from ...formats import record

if TYPE_CHECKING:
    from jinja2 import Template

Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]


@record
class ChatTemplate:
    source: str
    model_name: str | None = None
    """The model that it came with; None if the user supplied it."""

    def __post_init__(self) -> None:
        if not isinstance(self.source, str):
            raise OptionError(f"The chat template is {reprlib.repr(self.source)}; it must be Jinja source text.")
        object.__setattr__(self, "source", self.source.removeprefix("\ufeff").replace("\r\n", "\n"))

    def compiled(self) -> "Template":
        # Raw completion should not wait for Jinja's import.
        from jinja2.exceptions import SecurityError

        from . import sandbox

        try:
            return sandbox.compile_template(self.source)
        except SecurityError as error:
            raise self._broken(f"is refused: {error}") from None
        except (*sandbox.FAULTS, SyntaxError, RecursionError, MemoryError) as error:  # deep nesting overflows parsers
            line = getattr(error, "lineno", None)
            raise self._broken(f"is not valid Jinja{f' at line {line}' if line else ''}: {error}") from None

    def render(self, messages: Messages, tools: Tools | None, variables: Mapping[str, Any]) -> str:
        from jinja2.exceptions import SecurityError

        from . import sandbox

        template = self.compiled()
        defaults = {"documents": None, "add_generation_prompt": True}
        try:
            return sandbox.render(template, {**defaults, **variables, "messages": messages, "tools": tools})
        except sandbox.RefusalError as refusal:
            raise OptionError(f"The chat template refuses these messages: {refusal}") from None
        except (SecurityError, RecursionError, MemoryError) as error:
            raise self._broken(f"was stopped: {error}") from None
        except sandbox.FAULTS as error:
            raise OptionError(
                f"The chat template fails on these messages ({type(error).__name__}: {error}). "
                "Check that they have the fields that this model expects, or pass another template."
            ) from None

    def _broken(self, fault: str) -> Exception:
        fault = fault.rstrip(".")
        if self.model_name is None:
            return OptionError(f"The chat template {fault}. Correct it, or use the model's own.")
        return ModelFileError(
            f"The chat template of {self.model_name} {fault}. "
            "Pass another with --chat-template-file, or complete text without one (--raw, or `generate`)."
        )


def check_size(characters: int) -> None:
    """The sandbox would stop on such messages, and blame the template."""
    from .template_budget import MAX_CHARACTERS

    if characters > MAX_CHARACTERS:
        raise ContextFullError(
            f"The messages have {characters:,} characters, and the limit is {MAX_CHARACTERS:,}. Shorten them."
        )


def check_conversation(messages: object, tools: object) -> None:
    example = '{"role": "user", "content": "Hello"}'
    if not isinstance(messages, list | tuple) or not messages:
        raise OptionError(f"messages is {reprlib.repr(messages)}; it must be a list of one or more such as {example}.")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise OptionError(f"messages[{index}] is {reprlib.repr(message)}; it must have a role, as in {example}.")
        content = message.get("content")
        if not isinstance(content, str | list | tuple) and (content is not None or message["role"] != "assistant"):
            raise OptionError(
                f"The content of messages[{index}] is {reprlib.repr(content)}; it must be text, as in {example}."
            )
    if tools is not None and not (isinstance(tools, list | tuple) and all(isinstance(tool, Mapping) for tool in tools)):
        raise OptionError(f"tools is {reprlib.repr(tools)}; it must be a list of JSON objects, one for each tool.")

"""The commands of a conversation. One table gives their dispatch, help and completion."""

import difflib
import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...engine.chat_turn import SAMPLING_KEYWORDS
from ...engine.conversation.conversation import Conversation, Turn
from ...engine.conversation.files import load_conversation, save_conversation
from ...errors import ContextFullError, OptionError, UnsupportedError
from ..output import notice
from ..prompts import file_text, image_part, with_images
from .display import counted

SETTINGS = (*SAMPLING_KEYWORDS, "reasoning_budget", "reasoning_effort", "chat_template_kwargs")
FENCE = '"""'
_UNSET_BY_MINUS_ONE = ("max_tokens", "seed", "reasoning_budget")  # as the flags are
_AS_A_MESSAGE = "To send it as a message, put a space before it."
_KEYS = f"""\
Alt-Enter begins a new line, and so does Enter between {FENCE} and {FENCE}. A paste waits for Enter.
Tab completes. Up and Ctrl-R recall earlier input. A space before a command makes it a message.
Ctrl-C clears the line or stops a reply. Ctrl-D ends the conversation."""


@dataclass
class Chat:
    conversation: Conversation
    unescape: Callable[[str], str]
    files: list[str] = field(default_factory=list)
    """The texts that will follow the next message."""
    images: list[dict[str, Any]] = field(default_factory=list)
    """The parts that will precede it."""
    _last_file: str = ""

    def take(self, typed: str) -> Turn | None:
        """Obey a command, or ask."""
        name, *rest = typed.strip().split(None, 1)
        argument = "".join(rest)
        if typed.startswith("/") and (command := COMMANDS.get(name)):
            is_missing = not argument and command.argument[:1].isalpha()
            if is_missing or (argument and not command.argument):
                raise OptionError(f"The command is `{command.usage(name)}`. {_AS_A_MESSAGE}")
            return command.act(self, argument)
        if typed.startswith("/") and re.fullmatch("/[A-Za-z?]{1,12}", name):
            close = difflib.get_close_matches(name[1:].lower(), [each[1:] for each in COMMANDS], 1, 0.75)
            if close or not argument:
                hint = f"Did you mean /{close[0]}?" if close else "/help lists them, and Ctrl-D ends the conversation."
                raise OptionError(f"There is no command {name}. {hint} {_AS_A_MESSAGE}")
        return self.ask(self.unescape(typed[1:] if typed.startswith(" /") else _unfenced(typed)))

    def ask(self, text: str) -> Turn:
        try:
            turn = self.conversation.ask(with_images(self.images, "\n\n".join([text, *self.files])))
        except (ContextFullError, OptionError, UnsupportedError) as error:  # no later message might get through
            if self.files and isinstance(error, ContextFullError):
                notice("note: the text from /read is let go.")
                self.files.clear()
            if self.images:
                notice("note: the images are let go.")
            raise
        finally:
            self.images.clear()
        self.files.clear()
        return turn

    def clear(self, _: str) -> None:
        self.conversation.clear()
        self.files.clear()
        self.images.clear()
        notice("The conversation is cleared.")

    def system(self, text: str) -> None:
        if text:
            self.conversation.set_system("" if text == '""' else self.unescape(_unfenced(text)))
        if not (opening := self.conversation.opening):
            notice("There is no system message.")
        else:
            notice("The system message is set." if text else opening[0]["content"])

    def set(self, argument: str) -> None:
        keywords = self.conversation.keywords
        spelled, *text = re.split(r"\s*=\s*|\s+", argument, maxsplit=1)
        name = "temperature" if spelled == "temp" else spelled.replace("-", "_")
        if argument and name not in SETTINGS:
            close = difflib.get_close_matches(name, SETTINGS, 1)
            hint = f"Did you mean {close[0]}?" if close else f"The settings are {', '.join(SETTINGS)}."
            raise OptionError(f"There is no setting {spelled!r}. {hint}")
        if text:
            keywords = {key: value for key, value in keywords.items() if key != name}
            if text[0] != "default" and not (text[0] == "-1" and name in _UNSET_BY_MINUS_ONE):
                keywords[name] = _value(text[0])
            self.conversation.set_keywords(keywords)
        names = [name] if argument else [each for each in keywords if each in SETTINGS]
        values = {each: json.dumps(value, ensure_ascii=False) for each, value in keywords.items()}
        notice("\n".join(f"{each} is {values.get(each, 'the default')}" for each in names) or "All are the defaults.")

    def read(self, path: str) -> None:
        self.files.append(file_text(_unquoted(path), "/read"))
        notice(f"The {counted(len(self.files[-1]), 'character')} of {path} will follow your next message.")

    def image(self, path: str) -> None:
        if self.conversation.llm._vision is None:
            raise OptionError("No projector is loaded, so no image can be read. Start with --vision or --mmproj FILE.")
        self.images.append(image_part(_unquoted(path)))
        notice(f"{path} will go with your next message.")

    def save(self, path: str) -> None:
        messages = self.conversation.messages
        if not messages:
            raise OptionError("There is nothing to save yet. Send a message first.")
        replaced = save_conversation(_unquoted(path), messages, may_replace=self._meets_again(path))
        notice(f"Saved {counted(len(messages), 'message')} to {path}{', over an earlier conversation' * replaced}.")

    def load(self, path: str) -> None:
        self.conversation.restore(load_conversation(_unquoted(path)))
        self._meets_again(path)
        notice(f"Loaded {counted(len(self.conversation.messages), 'message')} from {path}.")

    def _meets_again(self, path: str) -> bool:
        """Whether this is the file of the last /save or /load, be that a /save that was refused."""
        last, self._last_file = self._last_file, os.path.realpath(os.path.expanduser(_unquoted(path)))
        return last == self._last_file

    def retry(self, _: str) -> Turn:
        if (turn := self.conversation.ask_again()) is None:
            raise OptionError("There is nothing to retry yet. Send a message first.")
        if self.conversation.keywords.get("seed") is not None:
            notice("note: a seed gives the same reply again. `/set seed default` draws a new one each time.")
        return turn

    def help(self, _: str) -> None:
        notice("\n".join([*(f"{each.usage(name):20}{each.help}" for name, each in COMMANDS.items()), "", _KEYS]))


class Command(NamedTuple):
    act: Callable[[Chat, str], Turn | None]
    argument: str
    """In brackets if it may be left out."""
    help: str
    choices: Sequence[str] = ()

    def usage(self, name: str) -> str:
        return f"{name} {self.argument}".strip()


COMMANDS = {
    "/clear": Command(Chat.clear, "", "Begin anew, with the same system message and settings."),
    "/system": Command(Chat.system, "[TEXT]", 'Show or set the system message; "" removes it.'),
    "/set": Command(
        Chat.set, "[NAME [VALUE]]", "Show or change a setting, as in /set top_k 20; default unsets.", SETTINGS
    ),
    "/read": Command(Chat.read, "FILE", "Add a file's text to your next message."),
    "/image": Command(Chat.image, "FILE", "Add a picture to your next message."),
    "/save": Command(Chat.save, "FILE", "Write the conversation as JSON."),
    "/load": Command(Chat.load, "FILE", "Go on from a saved conversation, in place of this one."),
    "/retry": Command(Chat.retry, "", "Answer the last message again."),
    "/help": Command(Chat.help, "", "Show this."),
}


def is_unfinished(text: str) -> bool:
    """Whether a fence is open, so that Enter only ends a line."""
    return text.removeprefix("/system ").startswith(FENCE) and text.count(FENCE) == 1


def _unfenced(text: str) -> str:
    before, *rest = text.split(FENCE)
    return rest[0].strip("\n") if not before and len(rest) == 2 and not rest[1].strip() else text


def _unquoted(path: str) -> str:
    """Terminals quote or escape a file that is dropped on them."""
    if "\0" in path:
        raise OptionError("A file's name cannot hold a NUL character. Type it again.")
    if len(path) > 2 and path[0] == path[-1] and path[0] in "'\"":
        return path[1:-1]
    return path if os.name == "nt" else re.sub(r"\\(\W)", r"\1", path)


def _value(text: str) -> object:
    try:
        return json.loads(re.sub(r"^(-?)\.(?=\d+$)", r"\g<1>0.", text))  # JSON has no .5
    except (ValueError, RecursionError):
        return text

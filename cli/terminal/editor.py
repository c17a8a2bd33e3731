"""The line editor: several lines, pastes, history and completion."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.enums import DEFAULT_BUFFER
from prompt_toolkit.filters import has_focus
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from ..output import notice
from .commands import COMMANDS, is_unfinished


class Editor:
    """It draws on stdout, or on stderr if only that is the terminal."""

    def __init__(self, keeps_history: bool) -> None:
        self._session = PromptSession[str](
            "> ",
            multiline=True,
            prompt_continuation="  ",
            key_bindings=_keys(),
            history=_stored_history() if keeps_history else InMemoryHistory(),
            completer=_Commands(),
            complete_while_typing=False,
            complete_style=CompleteStyle.READLINE_LIKE,
            output=create_output(always_prefer_tty=True),
        )

    def read(self) -> str:
        with _signals_kept():
            try:
                return self._session.prompt(handle_sigint=False)
            except SystemExit:  # during its first drawing, it would leave the terminal's modes as it set them
                self._session.app.renderer.reset()
                raise


@contextmanager
def _signals_kept() -> Iterator[None]:
    """An event loop would undo signals.py: it keeps the wakeup descriptor, and swallows what a handler raises."""
    heard: list[int] = []

    def leave(number: int, _: object) -> None:
        heard.append(number)
        raise SystemExit  # which asyncio lets through

    endings = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")]
    handlers = {each: signal.getsignal(each) for each in endings if callable(signal.getsignal(each))}
    wakeup = signal.set_wakeup_fd(-1)
    try:
        for number in handlers:
            signal.signal(number, leave)
        yield
    finally:
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if heard:
            signal.raise_signal(heard[0])


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter", filter=has_focus(DEFAULT_BUFFER))
    def send(event: KeyPressEvent) -> None:
        if is_unfinished(event.current_buffer.text):
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter", filter=has_focus(DEFAULT_BUFFER))
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return keys


class _Commands(Completer):
    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        name, space, argument = document.text_before_cursor.partition(" ")
        if not space and name.startswith("/"):
            yield from (Completion(each, -len(name)) for each in COMMANDS if each.startswith(name))
        elif (command := COMMANDS.get(name)) and command.argument == "FILE":
            yield from PathCompleter(expanduser=True).get_completions(Document(argument), complete_event)
        elif command:
            yield from (Completion(each, -len(argument)) for each in command.choices if each.startswith(argument))


class _PrivateHistory(FileHistory):
    def store_string(self, string: str) -> None:
        with suppress(OSError, UnicodeError):  # a full disk or a garbled line must not cost the message
            _make_private(Path(os.fsdecode(self.filename)))  # it may have been deleted
            super().store_string(string)


def _stored_history() -> History:
    path = platformdirs.user_state_path("seamline") / "history"
    try:
        _make_private(path)
    except OSError as error:
        notice(f"note: input is not remembered, since {path} cannot be written: {error.strerror}.")
        return InMemoryHistory()
    return _PrivateHistory(path)


def _make_private(path: Path) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
    if path.is_file():  # and not a link to the null device
        path.chmod(0o600)

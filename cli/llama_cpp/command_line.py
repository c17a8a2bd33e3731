"""Puts a command line and llama.cpp's variables into our own flags. The parser alone would read `-tb` as `-t b`."""

import difflib
import os
import re
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...errors import OptionError
from ..output import notice
from .rows import SCALE, Exports, Idle, Means, Refused, Row, matches
from .table import SAMPLER_FLAGS, SWEEP, rows_for
from .variables import set_variables, unknown_variables


class Parameter(NamedTuple):
    """What one of a command's flags sets."""

    name: str
    takes_value: bool
    repeats: bool = False


_EVERYWHERE = {flag: Parameter(flag, flag != "--help") for flag in ("--help", "--model", "--hf-repo", "--hf-file")}
_RIVALS = (
    {"--model", "--hf-repo"},
    {"--model", "--hf-file"},
    {"rope_scale", "rope_freq_scale"},
    {"mmproj", "vision"},
    {"raw", "chat_template_file"},
)
"""One of a pair on the command line overrules a variable for the other."""
_HOLD_COMMAS = ("--devices", "--tensor-split", "--override-tensor", "--model", "--draft", "--chat-template-file")


def translate(arguments: Sequence[str], parameters: Mapping[str, Parameter], command: str) -> list[str]:
    """`parameters` has each of the command's flags. A flag's value is never itself read as a flag."""
    line = _CommandLine({**parameters, **_EVERYWHERE}, command)
    line.read_arguments(deque(arguments))
    if "--help" in line.settings:
        return ["--help"]
    if command not in (
        "bench",
        "quantize",
        "devices",
        "pull",
        "list",
        "rm",
    ):  # nor do llama-bench and llama-quantize read any
        line.read_variables()
    words = line.words()
    for note in dict.fromkeys(line.notes):
        notice(note)
    return words


class _CommandLine:
    def __init__(self, parameters: Mapping[str, Parameter], command: str) -> None:
        self._parameters, self._command, self._rows = parameters, command, rows_for(command)
        self._positional: list[str] = []
        self._given: set[str] = set()
        self.settings: dict[str, list[str]] = {}
        """Each parameter's words. One that was left to Seamline in so many words has none."""
        self.notes: list[str] = []

    def read_arguments(self, waiting: deque[str]) -> None:
        while waiting:
            word = waiting.popleft()
            if word == "--":
                self._positional += waiting
                return
            flag, equals, value = word.partition("=")
            if not matches(r"-\S+", flag):
                self._positional.append(word)
                continue
            flag = flag.replace("_", "-")
            row = self._row_of(flag)
            if equals and not row.takes and not isinstance(row.outcome, Refused):
                raise OptionError(f"{flag} takes no value. Write it on its own.")
            self._given.add(flag)
            value = value if equals else self._next_value(flag, row, waiting)
            if row.takes == "N:SCALE" and waiting and matches(SCALE, waiting[0]) and not matches(f".*:{SCALE}", value):
                value += f":{waiting.popleft()}"
            self._apply(flag, row, value)

    def read_variables(self) -> None:
        typed = set(self.settings)
        if self._positional and not typed & {"--model", "--hf-repo"}:
            typed.add("--model")
        overruled = typed.union(*(pair for pair in _RIVALS if pair & typed))
        command, used = "serve" if "serve" in typed else self._command, []
        for name, row, value in set_variables(command, self._given):
            if row.target is None or self._parameters[row.target].name not in overruled:
                self._apply(name, row, value)
                used += [name] if isinstance(row.outcome, Means | Exports) else []
        if used:
            self.notes.append(f"note: taken from the environment: {', '.join(used)}.")
        self.notes += [f"warning: {name} stands for no flag, and is ignored." for name in unknown_variables()]

    def words(self) -> list[str]:
        path, repository, file = (self.settings.pop(flag, [])[1:] for flag in ("--model", "--hf-repo", "--hf-file"))
        if path and repository:
            raise OptionError("-m and -hf (or their variables) both name the model. Give one of them.")
        positional = [*path, *repository, *self._positional]
        if file:
            if path or not positional:
                raise OptionError("-hff names a file in a repository. Name the repository with -hf.")
            positional[0] = f"{re.sub(':[^/]*$', '', positional[0])}:{file[0]}"
        return [*(word for words in self.settings.values() for word in words), "--", *positional]

    def _row_of(self, flag: str) -> Row:
        own, rows = self._parameters.get(flag), [row for row in self._rows if flag in row.spellings]
        for row in rows:
            if (target := self._parameters.get(row.target or "")) and own in (None, target):
                return row
            if not row.target and not own:
                return row
        if own:
            return Row((flag,), Means(flag), "N" * own.takes_value)
        if rows and rows[0].target in SAMPLER_FLAGS:
            return Row((flag,), Idle(f"`seamline {self._command}` samples nothing"), rows[0].takes)
        if rows:
            hint = f"It is for `seamline {max(rows, key=lambda row: 'run' in row.commands).commands[0]}`."
        else:
            known = {*self._parameters, *(spelling for row in self._rows for spelling in row.spellings)}
            close = difflib.get_close_matches(flag, known, 1, cutoff=0.8) if flag.startswith("--") else []
            hint = f"Did you mean {close[0]}?" if close else f"See `seamline {self._command} --help`."
        raise OptionError(f"`seamline {self._command}` has no flag {flag}. {hint}")

    def _next_value(self, flag: str, row: Row, waiting: deque[str]) -> str:
        if not row.takes.startswith("N"):
            return waiting.popleft() if waiting and row.may_take(waiting[0]) else ""
        # After `--alias $UNSET`, a key's flag that was taken for the value would leave the server open.
        forgotten = r"--api[-_]key.*" if row.target else r"--[a-z].*"
        if not waiting or (matches(forgotten, waiting[0]) and row.target != "--prompt"):
            if isinstance(row.outcome, Refused):
                raise OptionError(f"{flag} is not supported: {row.outcome.advice}.")
            raise OptionError(f"{flag} needs a value after it.")
        return waiting.popleft()

    def _apply(self, source: str, row: Row, value: str) -> None:
        """`source` is the flag as it was spelled, or the variable."""
        rule = row.rule_for(value)
        outcome = row.outcome
        if isinstance(rule, Idle | Refused):
            outcome = rule
        if row.rules and isinstance(outcome, Idle | Refused):  # another value might have fared better
            source = f"{source} {value}".strip()
        match outcome:
            case Refused(advice):
                raise OptionError(f"{source} is not supported: {advice}.")
            case Idle(reason):
                self.notes.append(f"{source} changes nothing: {reason}.")
            case Exports(variable):
                os.environ[variable] = str(rule)
        if row.target:
            if self._command == "bench" and row.commands:
                self._check_for_sweep(source, row.target, value)
            if isinstance(rule, Idle):  # it must not undo another flag, as --spec-type would -md
                self.settings.setdefault(self._parameters[row.target].name, [])
            else:
                self._set(row.target, rule if isinstance(rule, str) else None)

    def _set(self, flag: str, value: str | None) -> None:
        name, takes_value, repeats = self._parameters[flag]
        if name in ("--model", "--hf-repo") and name in self.settings:
            raise OptionError(f"{flag} is given twice. Give it once; `serve` takes several models without it.")
        earlier = self.settings.get(name, []) if repeats else []
        self.settings[name] = earlier if value is None else [*earlier, flag, *[value] * takes_value]

    def _check_for_sweep(self, source: str, flag: str, value: str) -> None:
        if flag not in _HOLD_COMMAS and matches(SWEEP, value):
            raise OptionError(f"{source} {value} is not supported: `bench` measures one value. Run it once for each.")
        if self._parameters[flag].name in self.settings and not self._parameters[flag].repeats:
            self.notes.append(f"note: {source} is given more than once, and `bench` measures only the last value.")

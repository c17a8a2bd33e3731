"""What can become of one of llama.cpp's flags, and the notation in which the table says so."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

PREFIX = "LLAMA_ARG_"
TRUE, FALSE, AUTO = "on|enabled|true|1", "off|disabled|false|0", "auto|-1"
_SWITCH = f"({TRUE}|{FALSE}|{AUTO})"
SCALE = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_OPTIONAL = {"[on]": f"{_SWITCH}(,{_SWITCH})*", "[N]": r"[-+]?\d+"}


class Means(NamedTuple):
    """It works, as this flag of ours."""

    flag: str


class Exports(NamedTuple):
    """It works, through a variable that a library reads."""

    variable: str


class Idle(NamedTuple):
    """It is accepted with a note, since it cannot change a result here."""

    reason: str


class Refused(NamedTuple):
    """Why, and the nearest equivalent."""

    advice: str


Outcome = Means | Exports | Idle | Refused
Verdict = str | None | Idle | Refused
"""Another spelling of the value, None to leave the choice to Seamline, or another outcome."""
ValueRule = Verdict | Callable[[str], Verdict]


class Row(NamedTuple):
    spellings: tuple[str, ...]
    outcome: Outcome
    takes: str = ""
    variables: tuple[str, ...] = ()
    rules: Mapping[str, ValueRule] = {}
    commands: tuple[str, ...] = ()
    """Those that stand for the programs of llama.cpp that have the flag."""

    @property
    def target(self) -> str | None:
        return self.outcome.flag if isinstance(self.outcome, Means) else None

    def may_take(self, word: str) -> bool:
        """Whether the next word is the flag's optional value."""
        return self.takes in _OPTIONAL and matches(_OPTIONAL[self.takes], word)

    def rule_for(self, value: str) -> Verdict:
        rule = next((rule for pattern, rule in self.rules.items() if matches(pattern, value)), value)
        return rule(value) if callable(rule) else rule


def matches(pattern: str, value: str) -> bool:
    return re.fullmatch(pattern, value, re.IGNORECASE | re.DOTALL) is not None


def read_rows(
    commands: tuple[str, ...], entries: str, outcome: Outcome | None, rules: Mapping[str, ValueRule]
) -> Iterator[Row]:
    """Commas part the entries. Each has its spellings, then `N` if it needs a value, then its variables after `$`.

    `[N]` and `[on]` are a number and a switch that may be left out; a value that is left out is empty.
    `N:SCALE` is a value whose scale may also be the next word.
    Without an outcome, the first spelling is a flag of ours, and the others are the same flag.
    """
    for entry in entries.split(","):
        words = entry.split()
        spellings = tuple(word for word in words if word[0] == "-")
        takes = "".join(word for word in words if word[0] in "N[")
        variables = tuple(PREFIX + word[1:] for word in words if word[0] == "$")
        yield Row(spellings, outcome or Means(spellings[0]), takes, variables, rules, commands)

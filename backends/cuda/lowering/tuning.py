"""Lowering works out each tile from registers and shared memory, and then asks whether timing found a better one."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .tuned import TUNED


class Question(NamedTuple):
    capability: int
    kind: str
    """Such as "matvec"."""
    shape: Mapping[str, Any]
    """What the best answer depends on."""
    usual: Mapping[str, Any]
    """The answer by arithmetic."""

    @property
    def key(self) -> str:
        return " ".join([self.kind, *(f"{name}={value}" for name, value in self.shape.items())])


Tuning = Callable[[Question], Mapping[str, Any]]
"""Gives the values that replace the usual ones."""


def from_table(question: Question) -> Mapping[str, Any]:
    return TUNED.get(question.capability, {}).get(question.key, {})

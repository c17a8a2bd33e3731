"""A step of whole texts that lie end to end. Each sees only itself, so nothing is cached."""

from functools import partial
from typing import Any, NoReturn

from ...errors import UnsupportedError
from ...graph.builder import Builder
from ...graph.dtypes import I32
from ...graph.node import Node
from ...graph.types import Symbol
from .step import ScoreMod, Step, StepLimits

LENGTHS, TOKEN_TYPES, LONGEST = "lengths", "token_types", "S"
"""For each token the length of its text, and which of a pair it is in; and the symbol of the longest text."""
ALL_ROWS = "all_rows"


class PackedStep(Step):
    """It stands in for `Step`, so a decoder's definition serves as an embedder's."""

    def __init__(self, g: Builder, limits: StepLimits, *, causal: bool, wants_all_rows: bool) -> None:
        super().__init__(g, limits)
        self._causal = causal
        if wants_all_rows:
            self.output_rows = g.input(ALL_ROWS, self.tokens.shape, I32)

    def attend(
        self,
        q: Node,
        k: Node,
        v: Node | int,
        *,
        scale: float,
        window: int | None = None,
        soft_cap: float | None = None,
        sinks: Node | None = None,
        score_mod: ScoreMod | None = None,
        whole_images: bool = False,
    ) -> Node:
        g, longest = self._g, min(self.context, self._limits.tokens)
        if window and not self._causal:  # as in GGUF, it is centred on the token
            window = window // 2 + 1
        attend = partial(
            g.attend_within,
            keys=k,
            values=v if isinstance(v, Node) else g.slice(k, 0, v),
            places=(self.positions, g.input(LENGTHS, self.tokens.shape, I32)),
            columns=Symbol(LONGEST, longest),
            causal=self._causal,
            window=window if window and window < longest else None,
        )

        def attend_plainly(q: Node, *, sinks: Node | None, score_mod: ScoreMod | None, **rest: Any) -> Node:
            if sinks or score_mod:
                _refuse("attention with sinks or modified scores")
            return attend(q, **rest)

        self._attention_by_layer[g.layer] = attend_plainly
        return attend_plainly(q, scale=scale, soft_cap=soft_cap, sinks=sinks, score_mod=score_mod)

    def state(self, *shape: int) -> NoReturn:
        _refuse("recurrent or convolutional layers")


def token_types(g: Builder, step: Step) -> Node:
    """For each token: 0, or 1 in the second text of a pair."""
    return g.input(TOKEN_TYPES, step.tokens.shape, I32)


def _refuse(what: str) -> NoReturn:
    raise UnsupportedError(f"Seamline cannot make embeddings with a model that has {what}. Use another model.")

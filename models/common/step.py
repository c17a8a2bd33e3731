"""What changes from step to step, as input tensors, and the caches that attention adds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from ...errors import OptionError
from ...graph.builder import Builder
from ...graph.dtypes import F16, I32, DType
from ...graph.node import Node
from ...graph.ops import PAGE_CELLS
from ...graph.types import Symbol

TOKENS, OUTPUTS = "T", "R"
"""The names of symbols."""
OUTPUT_ROWS = "output_rows"

ScoreMod = Callable[[Node, Node], Node]
"""From scores, and each key's distance from its query, to scores."""


def for_window(name: str, window: int | None) -> str:
    """Each window size has its own inputs `slots` and `pages`, and its own symbol `S` of visible positions."""
    return name if window is None else f"{name}{window}"


@dataclass(frozen=True)
class StepLimits:
    tokens: int
    outputs: int
    context: int
    batch: int
    """The most tokens of any phase. All phases share one cache."""
    parallel: int = 1
    key_type: DType = F16
    value_type: DType = F16

    def pages(self, window: int | None) -> int:
        # Each sequence may end in a page that is partly empty; a window also starts in one.
        whole = _pages(self.context) + self.parallel - 1
        return whole if window is None else min(whole, self.parallel * (_pages(window) + 2) + self.batch // PAGE_CELLS)


def _pages(cells: int) -> int:
    return -(-cells // PAGE_CELLS)


class Step:
    tokens: Node
    positions: Node
    output_rows: Node
    """The tokens whose logits are wanted."""
    context: int

    def __init__(self, g: Builder, limits: StepLimits) -> None:
        self._g, self._limits = g, limits
        self._count = Symbol(TOKENS, limits.tokens)
        self.tokens = g.input("tokens", [self._count], I32)
        self.positions = g.input("positions", [self._count], I32)
        self.output_rows = g.input(OUTPUT_ROWS, [Symbol(OUTPUTS, limits.outputs)], I32)
        self.context = limits.context
        self.pools: dict[int | None, int] = {}
        """The pages that each window size has."""
        self.notes: list[str] = []
        self._caches_in_layer: dict[int | None, int] = {}

    def note(self, choice: str) -> None:
        """Tell the user, in the plan, of a choice that the architecture made."""
        if choice not in self.notes:
            self.notes.append(choice)

    def attend(
        self,
        q: Node,
        k: Node,
        v: Node,
        *,
        scale: float,
        window: int | None = None,
        soft_cap: float | None = None,
        sinks: Node | None = None,
        score_mod: ScoreMod | None = None,
    ) -> Node:
        """Add this step's keys and values to a new cache, and attend to it. All are [tokens, heads, head size]."""
        g, limits = self._g, self._limits
        window = window if window and window < limits.context else None
        pages = self.pools.setdefault(window, limits.pages(window))
        slots = g.input(for_window("slots", window), [self._count], I32)
        table = g.input(for_window("pages", window), [limits.parallel, _pages(limits.context)], I32)
        addressing = (table, g.input("sequences", [self._count], I32), self.positions)
        number = self._caches_in_layer[g.layer] = self._caches_in_layer.get(g.layer, -1) + 1
        keys = g.write_rows(self._cache("keys", number, pages, k, limits.key_type), k, slots)
        values = g.write_rows(self._cache("values", number, pages, v, limits.value_type), v, slots)
        columns = Symbol(for_window("S", window), window or limits.context)
        return g.attend(
            q,
            keys,
            values,
            addressing,
            columns,
            scale=scale,
            window=window,
            soft_cap=soft_cap,
            sinks=sinks,
            score_mod=score_mod,
        )

    def _cache(self, holds: Literal["keys", "values"], number: int, pages: int, rows: Node, dtype: DType) -> Node:
        size = rows.type.bounds[-1]
        if size % dtype.block_values:
            raise OptionError(
                f"cache_type_{holds[0]} is {dtype}, which stores blocks of {dtype.block_values} values, "
                f"but this model's heads have {size}. Use f16 or f32."
            )
        name = f"{'' if self._g.layer is None else f'blk.{self._g.layer}.'}{holds[0]}_cache{number or ''}"
        return self._g.cache(name, holds, [pages, PAGE_CELLS, *rows.type.bounds[1:]], dtype)

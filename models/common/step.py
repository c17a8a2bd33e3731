"""What changes from step to step, as input tensors, and the caches and states that layers add."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Literal

from ...errors import GraphError, OptionError
from ...graph.builder import Builder
from ...graph.dtypes import F16, I32, DType
from ...graph.node import Node
from ...graph.ops import PAGE_CELLS, Cache, f32
from ...graph.record import record
from ...graph.state_ops import State
from ...graph.types import Symbol, TensorType

TOKENS, OUTPUTS = "T", "R"
"""The names of symbols."""
OUTPUT_ROWS, STATE_LOADS, STATE_STORES = "output_rows", "state_loads", "state_stores"
HIDDEN = "hidden"
"""For multi-token prediction: an output of the model, and both an input and an output of its further block."""
IMAGE_ROWS, IMAGE_ROW_COUNT, IMAGE_ROW_OF, IS_IMAGE = "image_rows", "I", "image_row_of", "is_image"
"""The rows that a vision tower gave, after one of zeros for text; their symbol; each token's row; and 1 or 0."""
AHEAD, AXIS_POSITIONS = "ahead", "axis_positions"
"""How many rows of its image follow each token; and its position in time, height and width."""
SNAPSHOTS_IN_A_WINDOW, LEAST_SNAPSHOT_CELLS = 4, 3 * PAGE_CELLS
"""Those that lie close together share most of a long window's pages, though few of a short one's."""

ScoreMod = Callable[[Node, Node], Node]
"""From scores, and each key's distance from its query, to scores."""


def for_window(name: str, window: int | None) -> str:
    """Each window size has its own inputs `slots` and `pages`, and its own symbol `S` of visible positions."""
    return name if window is None else f"{name}{window}"


@record
class StepLimits:
    tokens: int
    outputs: int
    context: int
    batch: int
    """The most tokens of any phase. All phases share one cache."""
    parallel: int = 1
    key_type: DType = F16
    value_type: DType = F16
    snapshots: int = 0
    drafted: int = 0
    """How many tokens may have to be taken back at once."""
    mtp: Literal["follows", "drafts"] | None = None
    """The block for multi-token prediction only fills its cache behind the model, or runs without the model."""
    has_vision: bool = False
    """Whether a sequence may hold images."""
    image_width: int = 0
    """Of an image's rows, in the one phase that reads them."""

    def pages(self, window: int | None, *, with_snapshots: bool = True) -> int:
        # Each sequence may end in a page that is partly empty; a window also starts in one.
        whole = _pages(self.context) + self.parallel - 1
        if window is None:
            return whole
        live = self.parallel * (_pages(window) + 2) + self.batch // PAGE_CELLS
        if self.parallel == 1:
            live = _pages(window) + pages_of_a_step(self.batch)
        windows = -(-self.snapshots // SNAPSHOTS_IN_A_WINDOW)
        spare = max(windows * (_pages(window) + 1), _pages(self.snapshots * LEAST_SNAPSHOT_CELLS))
        return min(whole, live + spare * with_snapshots)


def pages_of_a_step(batch: int) -> int:
    """The most that a lone sequence may write to. A full batch that starts inside a page is cut to that."""
    return max(_pages(batch), 2)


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
        self.state_slots, self.mtp = 0, limits.mtp
        self.outputs: dict[str, Node] = {}
        """Beside the model's logits, or in their place."""
        self.notes: list[str] = []
        self._names, self._width = Counter[str](), 1
        self._attention_by_layer: dict[int | None, Callable[..., Node]] = {}

    def note(self, choice: str) -> None:
        """Tell the user, in the plan, of a choice that the architecture made."""
        if choice not in self.notes:
            self.notes.append(choice)

    def with_images(self, embedded: Node) -> Node:
        """[tokens, width], with the rows of images in their tokens' places."""
        self._width = embedded.type.bounds[-1]
        rows = self.image_features(0)
        return self._g.where(self._g.input(IS_IMAGE, [self._count, 1]) > 0, rows, embedded) if rows else embedded

    def image_features(self, index: int) -> Node | None:
        """After `embed`: a further part of each image row, for a deeper layer. It is zero for text."""
        g, width, whole = self._g, self._width, self._limits.image_width
        if (index + 1) * width > whole:
            return None
        rows = g.input(IMAGE_ROWS, [Symbol(IMAGE_ROW_COUNT, self._limits.tokens + 1), whole])
        part = rows if whole == width else g.slice(rows, index * width, (index + 1) * width)
        return g.take_rows(part, g.input(IMAGE_ROW_OF, [self._count], I32))

    def axis_positions(self) -> Node | None:
        """[tokens, 3], if images can make them differ from `positions`."""
        return self._g.input(AXIS_POSITIONS, [self._count, 3], I32) if self._limits.has_vision else None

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
        """Add this step's keys and values to a new cache, and attend to it. All are [tokens, heads, head size].

        A number for `v` says that so many of each key's first numbers are its value, so that only keys are cached.
        With `whole_images`, the rows of an image see each other both ways.
        """
        g, limits = self._g, self._limits
        window = window if window and window < limits.context else None
        self.pools[window] = limits.pages(window)
        slots = g.input(for_window("slots", window), [self._count], I32)
        table = g.input(for_window("pages", window), [limits.parallel, _pages(limits.context)], I32)
        addressing = (table, g.input("sequences", [self._count], I32), self.positions)
        keys = g.write_rows(self._cache("keys", window, k, limits.key_type), k, slots)
        values = v
        if isinstance(v, Node):
            values = g.write_rows(self._cache("values", window, v, limits.value_type), v, slots)
        elif limits.value_type != limits.key_type:
            self.note(f"cache_type_v has no effect: the values are a part of the keys, which are {limits.key_type}")
        most_ahead = limits.tokens - 1 if limits.image_width else 0
        columns = Symbol(for_window("S", window), min((window or limits.context) + most_ahead, limits.context))
        attend = partial(g.attend, keys=keys, values=values, addressing=addressing, columns=columns, window=window)
        if whole_images and limits.image_width:
            attend = partial(attend, ahead=g.input(AHEAD, [self._count], I32))
        self._attention_by_layer[g.layer] = attend
        return self.attention_of(g.layer)(q, scale=scale, soft_cap=soft_cap, sinks=sinks, score_mod=score_mod)

    def attention_of(self, layer: int | None) -> Callable[..., Node]:
        """`Builder.attend`, over the cache and within the window that this layer used last."""
        if layer not in self._attention_by_layer:
            raise GraphError(f"layer {layer} has no cache to share: name an earlier layer that calls cached_attention")
        return self._attention_by_layer[layer]

    def convolve(self, x: Node, weight: Node, *, dynamic: Node | None = None) -> Node:
        """Mix each channel of [tokens, channels] with its past, by [channels, taps]. The last tap meets the token.

        `dynamic`, of [tokens, heads, taps], adds to the taps of each head's channels. Its first tap meets the token.
        """
        state, loads, stores = self.state(max(weight.type.bounds[-1] - 1, 1), x.type.bounds[-1])
        return self._g.convolve(state, (loads, stores), x, weight, dynamic=dynamic)

    def recur(
        self, q: Node, k: Node, v: Node, *, log_decay: Node, beta: Node, delta: bool = False, tiled: bool = False
    ) -> Node:
        """A gated linear recurrence over a new state; see `Builder.recur`. q, k and v are [tokens, heads, size]."""
        state, loads, stores = self.state(*v.type.bounds[1:2], k.type.bounds[-1], v.type.bounds[-1])
        return self._g.recur(state, (loads, stores), q, k, v, log_decay=log_decay, beta=beta, delta=delta, tiled=tiled)

    def state(self, *shape: int) -> tuple[Node, Node, Node]:
        """A new state with this shape for each sequence, and the slots to load and store: a `Scan`'s first operands."""
        g, limits, name = self._g, self._limits, self._name("state")
        loads, stores = (g.input(key, [self._count], I32) for key in (STATE_LOADS, STATE_STORES))
        self.state_slots = limits.parallel + limits.drafted + limits.snapshots
        state = State(name, f32(self.state_slots, *shape), for_snapshots=limits.snapshots)
        return g.apply(state, name=name), loads, stores

    def previous_hidden(self, hidden: Node, delay: Node) -> Node:
        """Of the token before each, and zero before the first. `delay` is the convolution that gives it."""
        if self.mtp == "follows":
            return self.convolve(hidden, delay)
        self._g._forget_caches()  # so that the model's own layers are pruned
        return self._g.input(HIDDEN, hidden.shape)

    def predict(self, hidden: Node, next_hidden: Node, next_logits: Node) -> None:
        if self.mtp == "follows":
            self.outputs = {HIDDEN: self._g.take_rows(hidden, self.output_rows)}
        else:
            self.outputs = {"logits": next_logits, HIDDEN: next_hidden}

    def _cache(self, holds: Literal["keys", "values"], window: int | None, rows: Node, dtype: DType) -> Node:
        size = rows.type.bounds[-1]
        if size % dtype.block_values:
            raise OptionError(
                f"cache_type_{holds[0]} is {dtype}, which stores blocks of {dtype.block_values} values, "
                f"but this model's heads have {size}. Use f16 or f32."
            )
        pages, limits = self.pools[window], self._limits
        kind = TensorType(dtype, (pages, PAGE_CELLS, *rows.type.bounds[1:]))
        spare = pages - limits.pages(window, with_snapshots=False)
        return self._g.apply(Cache(name := self._name(f"{holds[0]}_cache"), kind, holds, window, spare), name=name)

    def _name(self, stem: str) -> str:
        name = stem if self._g.layer is None else f"blk.{self._g.layer}.{stem}"
        self._names[name] += 1
        return f"{name}{self._names[name] - 1 or ''}"

"""The builder's views, products, attention and routing."""

from collections.abc import Callable
from typing import Literal

from .. import formulas, ops
from ..alias import alias_of
from ..expressions import TAKE, call
from ..matmuls import ExpertLinear, Linear, Matmul, Projection
from ..node import Node
from ..rotary import Rotary
from ..state_ops import Convolve, Recur
from ..types import Dim, Symbol
from ..within_ops import MaskWithin, ScoresWithin, ValuesWithin
from .arithmetic import Arithmetic
from .nodes import given, mistake, named_after, require_nodes


class Builder(Arithmetic):
    """Nodes run in the order that they are added. Operators on nodes, such as `x + y` and `x > 0`, add nodes too."""

    def reshape(self, x: Node, *shape: Dim) -> Node:
        """A view where strides allow one, else a view of a copy."""
        return self._reshape(x, shape, None)

    def permute(self, x: Node, *axes: int) -> Node:
        return self._view(ops.Permute(axes), x)

    def slice(self, x: Node, start: int, stop: int, axis: int = -1) -> Node:
        return self._view(ops.Slice(axis + len(x.shape) if axis < 0 else axis, start, stop), x)

    def split(self, x: Node, *sizes: int) -> tuple[Node, ...]:
        """Consecutive slices that make up the last axis."""
        if x.shape[-1] != sum(sizes):
            raise mistake(f"split of {x!r}: the last axis must be {sum(sizes)} long, to give parts of {sizes}")
        return tuple(self.slice(x, sum(sizes[:i]), sum(sizes[: i + 1])) for i in range(len(sizes)))

    def split_heads(self, x: Node, head_size: int) -> Node:
        return self.reshape(x, *x.shape[:-1], x.type.bounds[-1] // head_size, head_size)

    def merge_heads(self, x: Node) -> Node:
        return self.reshape(x, *x.shape[:-2], x.type.bounds[-2] * x.type.bounds[-1])

    def take_rows(self, table: Node, rows: Node) -> Node:
        return self.apply(ops.TakeRows(), table, rows)

    def linear(self, x: Node, weight: Node, bias: Node | None = None) -> Node:
        """x · weightᵀ + bias. `weight` may be computed, and may have a matrix for each head."""
        require_nodes("linear", x, weight, *given(bias))
        op = Linear((Projection((bias is not None,)),))
        product = self.apply(op, x, weight, *map(self._as_values, given(bias)), name=named_after(weight))
        if isinstance(weight.op, ops.Weight) and not weight.op.dense:
            return product
        # Only weights are repacked for `linear`'s kernels. That node has checked the shapes, and is now dead.
        if len(weight.shape) == 3:
            product = self.permute(self.matmul(self.permute(x, 1, 0, 2), self.permute(weight, 0, 2, 1)), 1, 0, 2)
        else:
            product = self.matmul(x, self.permute(weight, 1, 0))
        return product if bias is None else product + bias

    def matmul(self, a: Node, b: Node) -> Node:
        """As NumPy's, in f32."""
        require_nodes("matmul", a, b)
        if len(b.shape) == 1:
            product = self.matmul(a, self.reshape(b, *b.shape, 1))
            return self.reshape(product, *product.shape[:-1] or (1,))
        if len(a.shape) == 1:
            product = self.matmul(self.reshape(a, 1, *a.shape), b)
            return self.reshape(product, *product.shape[:-2], product.shape[-1])
        alias = alias_of(b)
        transposed = alias is not None and alias.strides[-1] != 1 and b.shape[-1] != 1
        return self.apply(Matmul(), a, self.copy(b) if transposed else b)

    def rope(self, x: Node, positions: Node, rotary: Rotary, divisors: Node | None = None) -> Node:
        return self.apply(ops.Rope(rotary), x, positions, *given(divisors))

    def attend(
        self,
        queries: Node,
        keys: Node,
        values: Node | int,
        addressing: tuple[Node, Node, Node],
        columns: Symbol,
        *,
        scale: float,
        window: int | None = None,
        soft_cap: float | None = None,
        score_mod: Callable[[Node, Node], Node] | None = None,
        sinks: Node | None = None,
        ahead: Node | None = None,
    ) -> Node:
        """Causal attention over two caches, unfused. `addressing` is the page table, sequences and positions.

        A number in place of the second cache says that so many of each key's first numbers are its value.
        `ahead` is how many later cells, written in this step, each token sees too. They take further columns.
        """
        _require_reach("attend", columns, window)
        at, looks_ahead = (*addressing, *given(ahead)), ahead is not None
        scores = self.apply(ops.Scores(window, columns, ahead=looks_ahead), queries, keys, *at)
        scores = self.soft_cap(self.scale(scores, scale), soft_cap)
        (tokens, heads, _), shape = scores.shape, scores.shape
        if score_mod:
            positions = self._reshape(addressing[2], (tokens, 1, 1), "query_positions")
            scores = score_mod(scores, self._map("distance", formulas.distance(window), scores, positions))
            if not isinstance(scores, Node) or scores.shape != shape:
                raise mistake(f"score_mod must return scores of the shape {list(shape)}, not {scores!r}")
        masked = self.apply(ops.Mask(window), scores, *at[2:])
        if sinks is None:
            weights = self.softmax(masked)
        elif isinstance(sinks, Node) and sinks.shape in ((heads,), (tokens, heads)):
            column = self._reshape(sinks, (*sinks.shape, 1), "sinks")
            weights = self._map("softmax", formulas.SOFTMAX_WITH_SINK, masked, column)
        else:
            raise mistake(f"sinks must be [{heads}], one for each head, or [{tokens},{heads}], not {sinks!r}")
        if isinstance(values, int):
            return self.apply(ops.Values(window, values, ahead=looks_ahead), weights, keys, *at)
        return self.apply(ops.Values(window, ahead=looks_ahead), weights, values, *at)

    def attend_within(
        self,
        queries: Node,
        keys: Node,
        values: Node,
        places: tuple[Node, Node],
        columns: Symbol,
        *,
        scale: float,
        causal: bool = False,
        window: int | None = None,
        soft_cap: float | None = None,
    ) -> Node:
        """Attention with no cache, within texts that lie end to end, unfused.

        `places` is each token's position in its text, and that text's length. `columns` stands for the longest.
        """
        _require_reach("attend_within", columns, window)
        scores = self.apply(ScoresWithin(columns), queries, keys, *places)
        scores = self.soft_cap(self.scale(scores, scale), soft_cap)
        weights = self.softmax(self.apply(MaskWithin(window, bool(causal)), scores, *places))
        return self.apply(ValuesWithin(), weights, values, *places)

    def convolve(
        self, state: Node, addressing: tuple[Node, Node], x: Node, weight: Node, *, dynamic: Node | None = None
    ) -> Node:
        """A causal depthwise convolution. `addressing` is the slots that each token loads and stores."""
        op = Convolve(dynamic=dynamic is not None)
        return self.apply_all(op, state, *addressing, x, weight, *given(dynamic), name=named_after(weight))[1]

    def recur(
        self,
        state: Node,
        addressing: tuple[Node, Node],
        q: Node,
        k: Node,
        v: Node,
        *,
        log_decay: Node,
        beta: Node,
        delta: bool = False,
        tiled: bool = False,
    ) -> Node:
        """S ← exp(log_decay)·S + k ⊗ β·v, and Sᵀq. With `delta`, what S already holds for k is taken off v."""
        return self.apply_all(Recur(bool(delta), bool(tiled)), state, *addressing, q, k, v, log_decay, beta)[1]

    def top_k(self, x: Node, count: int) -> tuple[Node, Node]:
        """The indices of the largest along the last axis, in falling order, and their values."""
        indices = self.apply(ops.TopK(count), x)
        return indices, self.take_along(x, indices)

    def route(
        self,
        logits: Node,
        used: int,
        *,
        renormalise: bool = True,
        gating: Literal["softmax", "sigmoid"] = "softmax",
        bias: Node | None = None,
        groups: tuple[int, int] | None = None,
        scale: float = 1.0,
    ) -> tuple[Node, Node]:
        """The chosen experts, and their weights. `groups` is their number, and how many of them are used."""
        require_nodes("route", logits, *given(bias))
        if len(logits.shape) != 2:
            raise mistake(f"route of {logits!r}: the logits must be f32[tokens, experts]")
        if gating not in formulas.GATINGS:
            raise mistake(f"there is no gating {gating!r}: use softmax or sigmoid, or compose it from g.top_k")
        x, steered = formulas.X, bias is not None or groups is not None
        if gating == "softmax" and renormalise and not steered:  # the experts that lose cancel out
            scores, weights = logits, formulas.SOFTMAX
        else:
            scores = self._map(gating, formulas.GATINGS[gating], logits, name="gating")
            weights = formulas.SHARES if renormalise else x
        keys = scores if bias is None else scores + bias
        keys = self._in_best_groups(keys, *groups, by_sum=bias is not None) if groups else keys
        chosen = self.apply(ops.TopK(used), keys if steered else logits, name="route_result")
        weights = (weights if scale == 1 else weights * scale).of(call(TAKE, x, formulas.Y))
        return chosen, self._map("route_weights", weights, scores, chosen, name="route_result")

    def expert_linear(self, x: Node, experts: Node, chosen: Node, bias: Node | None = None) -> Node:
        require_nodes("expert_linear", chosen, *given(bias))
        if (alias := alias_of(chosen)) and alias.strides != chosen.type.strides:
            chosen = self.copy(chosen)
        op = ExpertLinear((Projection((bias is not None,)),))
        return self.apply(op, x, experts, *map(self._as_values, given(bias)), chosen, name=named_after(experts))

    def combine_experts(self, x: Node, weights: Node) -> Node:
        """Sums [tokens, used, width] over the used experts, by their weights."""
        require_nodes("combine_experts", x, weights)
        if len(x.shape) != 3 or weights.shape != x.shape[:2]:
            raise mistake(f"combine_experts of {x!r}, {weights!r}: they must be [tokens,used,width] and [tokens,used]")
        tokens, used, width = x.shape
        total = self.matmul(self._reshape(weights, (tokens, 1, used), "expert_weights"), x)
        return self._reshape(total, (tokens, width), "combine_experts")

    def _in_best_groups(self, keys: Node, count: int, used: int, *, by_sum: bool) -> Node:
        """A group counts as its best expert, or with `by_sum` as its best two. The experts of the others get -inf."""
        tokens, experts = keys.shape[0], keys.type.bounds[1]
        if not 0 < used <= count or experts % count:
            raise mistake(f"route cannot divide {experts} experts into {count} groups and use {used} of them")
        grouped = self.split_heads(keys, experts // count)
        merits = self.sum(self.top_k(grouped, min(2, experts // count))[1]) if by_sum else self.max(grouped)
        merits = self.reshape(merits, tokens, count)
        best, number = self.top_k(merits, used)[0], self.reshape(self.column_index(merits), tokens, count, 1)
        kept = self.max(self.equal(number, self.reshape(best, tokens, 1, used)))
        # A NaN makes its group the best, and so reaches the weights.
        return self.merge_heads(self.where(kept, grouped, float("-inf")))

    def _reshape(self, x: Node, shape: tuple[Dim, ...], name: str | None) -> Node:
        view = self._view(ops.Reshape(shape), x, name)
        return view if alias_of(view) else self._view(ops.Reshape(shape), self.copy(x), name)

    def _view(self, op: ops.View, x: Node, name: str | None = None) -> Node:
        require_nodes(op.name, x)
        # Back ends store weights in layouts of their own, which strides cannot describe.
        return self.apply(op, self.copy(x) if isinstance(x.op, ops.Weight) else x, name=name)


def _require_reach(method: str, columns: Symbol, window: int | None) -> None:
    if not isinstance(columns, Symbol) or (window is not None and window < 1):
        raise mistake(f"{method} needs a Symbol for its columns and a positive window, not {columns} and {window}")

"""The builder's methods that add an expression. Each adds one node; the fuse pass joins chains of them."""

import warnings
from collections.abc import Sequence
from functools import reduce
from numbers import Real
from operator import mul

from ...errors import GraphError, SeamlineWarning
from .. import formulas
from ..expressions import COLUMN, CONCAT, TAKE, Expression, call, constant, operand
from ..formulas import ACTIVATIONS, ActivationKind, X, Y, Z
from ..node import Condition, Node
from ..ops import Map
from .nodes import NodeList, given, mistake, named_after, require_nodes

Operand = Node | float
_MOST_FACTORS = 16
_FOR_EQUALITY = "x == y asks whether two nodes are one; to compare their values, write g.equal(x, y)"


class Arithmetic(NodeList):
    def add(self, a: Operand, b: Operand) -> Node:
        return self._function("add", a, b)

    def mul(self, a: Operand, b: Operand) -> Node:
        return self._function("mul", a, b)

    def scale(self, x: Node, factor: float) -> Node:
        if not isinstance(factor, Real):
            raise mistake(f"a node is multiplied by a node or a number, not by {type(factor).__name__}")
        if isinstance(factor, bool):
            warnings.warn(
                str(mistake(f"a node is multiplied by {factor}: {_FOR_EQUALITY}")), SeamlineWarning, stacklevel=3
            )
        return x if factor == 1 else self._map("scale", X * Y, x, float(factor))

    def abs(self, x: Node) -> Node:
        return self._function("abs", x)

    def floor(self, x: Node) -> Node:
        return self._function("floor", x)

    def sqrt(self, x: Node) -> Node:
        return self._function("sqrt", x)

    def rsqrt(self, x: Node) -> Node:
        return self._function("rsqrt", x)

    def exp(self, x: Node) -> Node:
        return self._function("exp", x)

    def log(self, x: Node) -> Node:
        return self._function("log", x)

    def tanh(self, x: Node) -> Node:
        return self._function("tanh", x)

    def erf(self, x: Node) -> Node:
        return self._function("erf", x)

    def sigmoid(self, x: Node) -> Node:
        return self._function("sigmoid", x)

    def softplus(self, x: Node) -> Node:
        return self._function("softplus", x)

    def minimum(self, x: Operand, y: Operand) -> Node:
        return self._function("minimum", x, y)

    def maximum(self, x: Operand, y: Operand) -> Node:
        return self._function("maximum", x, y)

    def clamp(self, x: Node, low: Operand | None = None, high: Operand | None = None) -> Node:
        raised = X if low is None else call("maximum", X, Y)
        limited = raised if high is None else call("minimum", raised, Y if low is None else Z)
        return self._map("clamp", limited, x, *(bound for bound in (low, high) if bound is not None))

    def equal(self, x: Operand, y: Operand) -> Node:
        return self._compare("equal", x, y)

    def where(self, condition: Node, a: Operand, b: Operand) -> Node:
        if not isinstance(condition, Node):
            raise mistake(f"the condition of where must be a node, not {condition!r}: {_FOR_EQUALITY}")
        return self._function("where", condition, a, b)

    def sum(self, x: Node) -> Node:
        return self._function("sum", x)

    def mean(self, x: Node) -> Node:
        return self._function("mean", x)

    def max(self, x: Node) -> Node:
        return self._function("max", x)

    def column_index(self, x: Node) -> Node:
        """0, 1, 2… along the last axis, in the shape of `x`."""
        return self._map("column_index", call(COLUMN, X), x)

    def take_along(self, x: Node, indices: Operand) -> Node:
        """Along the last axis. An index beyond either end takes the value at that end."""
        require_nodes(TAKE, x)
        return self._function(TAKE, x, indices)

    def concat(self, parts: Sequence[Node]) -> Node:
        if not isinstance(parts, Sequence) or not parts:
            raise mistake("concat takes a list of nodes, as in g.concat([a, b])")
        require_nodes(CONCAT, *parts)
        return self._function(CONCAT, *parts)

    def activation(self, x: Node, kind: ActivationKind) -> Node:
        if not isinstance(kind, str) or kind not in ACTIVATIONS:
            known = ", ".join(ACTIVATIONS)
            raise mistake(f"there is no activation {kind!r}: use one of {known}, or write it from operators")
        return self._map("activation", ACTIVATIONS[kind], x, name=kind)

    def soft_cap(self, x: Node, cap: float | None) -> Node:
        return self._map("soft_cap", formulas.soft_cap(float(cap)), x) if cap else x

    def softmax(self, x: Node) -> Node:
        return self._map("softmax", formulas.SOFTMAX, x)

    def softmax_mix(self, query: Node, values: Sequence[Node], *, scale: float) -> Node:
        """Attention over a list: the values' sum, by a softmax of their products with the query along the last axis."""
        if not isinstance(values, Sequence) or not values:
            raise mistake("softmax_mix takes a list of nodes, as in g.softmax_mix(query, [a, b], scale=1)")
        require_nodes("softmax_mix", query, *values)
        return self._map("softmax_mix", formulas.softmax_mix(len(values), float(scale)), query, *values)

    def rms_norm(self, x: Node, weight: Node | None, eps: float) -> Node:
        return self._norm("rms_norm", x, weight, None, eps)

    def layer_norm(self, x: Node, weight: Node | None, bias: Node | None, eps: float) -> Node:
        return self._norm("layer_norm", x, weight, bias, eps)

    def _norm(self, label: str, x: Node, weight: Node | None, bias: Node | None, eps: float) -> Node:
        require_nodes(label, x, *(vectors := given(weight, bias)))
        if any(vector.shape != x.shape[-len(vector.shape) :] for vector in vectors):
            raise mistake(f"{label} of {', '.join(map(repr, (x, *vectors)))}: weights must be [{x.shape[-1]}]")
        centred, weighted, biased = label == "layer_norm", weight is not None, bias is not None
        formula = formulas.norm(float(eps), centred=centred, weighted=weighted, biased=biased)
        return self._map(label, formula, x, *vectors, name=named_after(weight))

    def _power(self, x: Operand, exponent: Operand) -> Node:
        if not isinstance(exponent, Real):
            raise mistake("an exponent must be a number: for x ** y, write g.exp(y * log x), with g.log or math.log")
        size = abs(float(exponent))
        if size.is_integer() and 0 < size <= _MOST_FACTORS:
            power = reduce(mul, [X] * int(size))
        elif size.is_integer():
            raise mistake(f"a whole exponent must be from 1 to {_MOST_FACTORS} in size, not {exponent}")
        else:
            power = call("sqrt", X) if size == 0.5 else call("exp", call("log", X) * size)
        return self._map("power", call("div", 1, power) if exponent < 0 else power, x)

    def _compare(self, function: str, a: Operand, b: Operand) -> Node:
        return self._map(function, call(function, X, Y), a, b, kind=Condition)

    def _function(self, function: str, *arguments: Operand) -> Node:
        return self._map(function, call(function, *map(operand, range(len(arguments)))), *arguments)

    def _map(
        self, label: str, formula: Expression, *arguments: Operand, name: str | None = None, kind: type[Node] = Node
    ) -> Node:
        """Numbers among the arguments become the formula's constants."""
        nodes: dict[Node, Expression] = {}
        terms = []
        for argument in arguments:
            if isinstance(argument, Node):
                terms.append(nodes.setdefault(argument, operand(len(nodes))))
            elif isinstance(argument, bool):
                raise mistake(f"{label} takes nodes and numbers, not {argument}: {_FOR_EQUALITY}")
            elif isinstance(argument, Real):
                terms.append(_constant(float(argument)))
            else:
                remedy = ": make an array a weight or an input" * hasattr(argument, "__len__")
                raise mistake(f"{label} takes nodes and numbers, not {type(argument).__name__}{remedy}")
        if not nodes:
            raise mistake(f"{label} takes a node, and was given only numbers: work those out in Python")
        return self._add(Map(formula.of(*terms), label), tuple(nodes), name or label, kind)


def _constant(value: float) -> Expression:
    try:
        return constant(value)
    except GraphError as error:
        raise mistake(str(error)) from None

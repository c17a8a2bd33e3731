"""The Jinja environment for chat templates: transformers' dialect, with limits, because templates are untrusted."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from datetime import datetime
from functools import lru_cache, wraps
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.exceptions import SecurityError, TemplateError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Cycler, Namespace
from jinja2.visitor import NodeTransformer

from .template_budget import Budget, check_bits, check_characters
from .template_costs import foreseen_characters

MAX_SOURCE_CHARACTERS = 1 << 20
FAULTS = (TemplateError, ArithmeticError, AssertionError, AttributeError, LookupError, NameError, TypeError, ValueError)
"""How a template can fail. Any other exception is not its own: a caller's signal handler may have raised it."""
_UNBOUNDED_METHODS = ("encode", "translate", "to_bytes")
_MEASURED_WHOLE = (dict, list, tuple, str)
_JINJAS_OWN_KEYWORDS = ("_loop_vars", "_block_vars")

_budget: ContextVar[Budget] = ContextVar("budget")
"""Unset while compiling, so that Jinja runs no filter then."""


class RefusalError(Exception):
    """The template called `raise_exception`."""


@lru_cache(maxsize=16)
def compile_template(source: str) -> Template:
    if len(source) > MAX_SOURCE_CHARACTERS:
        raise SecurityError(f"it has {len(source):,} characters, and the limit is {MAX_SOURCE_CHARACTERS:,}")
    environment = _Environment()
    tree = _AddChecks().visit(environment.parse(source))
    return environment.from_string(tree.set_environment(environment))


def render(template: Template, variables: Mapping[str, Any]) -> str:
    outer = _budget.set(Budget(variables))
    try:
        return _concatenate(template.generate(variables))
    finally:
        _budget.reset(outer)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "-", "*", "/", "//", "%", "**"})

    def __init__(self) -> None:
        extensions = [loopcontrols, _GenerationBlock]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions, optimized=False)
        self.concat = _concatenate  # type: ignore[method-assign]
        self.filters = {name: _guarded(name, each) for name, each in (self.filters | {"tojson": _to_json}).items()}
        self.filters.update(_timed=_timed, _spent=_spent)
        # Functions stand in for the classes, whose attributes a template could otherwise reach.
        self.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
        self.globals.update(cycler=_cycler, dict=_Dict(), namespace=_namespace)
        del self.globals["lipsum"]

    def handle_exception(self, source: str | None = None) -> NoReturn:
        if source is None:  # Jinja's rewritten traceback is a cycle, and would keep all that its callers hold
            raise
        super().handle_exception(source)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        unbounded = isinstance(obj, str | int) and attr in _UNBOUNDED_METHODS
        return not unbounded and super().is_safe_attribute(obj, attr, value)

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute in obj and not hasattr(obj, attribute):  # spares Jinja an exception
            return obj[attribute]
        return _fetched(obj, super().getattr(obj, attribute))

    def getitem(self, obj: Any, argument: Any) -> Any:
        return _fetched(obj, super().getitem(obj, argument))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        budget.check_time()
        keywords = {key: value for key, value in kwargs.items() if key not in _JINJAS_OWN_KEYWORDS}
        budget.measure_together([*args, *keywords.values()])  # a macro gets them as one value, `varargs`
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps `format`
        if isinstance(text := getattr(method, "__self__", None), str):
            name = {"join": "str.join", "format": "str.format", "format_map": "str.format"}.get(method.__name__)
            check_characters(foreseen_characters(budget, name or method.__name__, text, args, keywords))
        return budget.spend(super().call(context, function, *args, **kwargs))

    def call_test(self, *args: Any, **kwargs: Any) -> Any:
        _budget.get().check_time()
        return super().call_test(*args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        if isinstance(left, int) and isinstance(right, int):
            check_bits(left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length())
        elif operator == "*":
            for repeated, count in ((left, right), (right, left)):
                if isinstance(repeated, str | list | tuple) and isinstance(count, int):
                    check_characters(budget.measure(repeated).characters * count)
        elif operator == "%" and isinstance(left, str):
            check_characters(foreseen_characters(budget, "%", left, [right], {}))
        result = super().call_binop(context, operator, left, right)
        if operator == "+" and isinstance(result, list | tuple):
            budget.joined(result, left, right)
        return budget.spend(result)


def _guarded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = int(hasattr(function, "jinja_pass_arg"))  # such a filter gets its context before its subject

    @wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        check_characters(foreseen_characters(budget, name, args[first], args[first + 1 :], kwargs))
        result = function(*args, **kwargs)
        if isinstance(result, Iterator):  # what a lazy filter holds could not be measured
            return iter(budget.spend(list(_timed(result))))
        return budget.spend(result)

    return guarded


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's words for training. Rendering just prints them."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _AddChecks(NodeTransformer):
    """Loops, literals, slices, comparisons, `~` and output have no hook in the sandbox, so they get filters."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = _through("_timed", node.iter)
        return node

    def visit_Output(self, node: nodes.Output | nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        node.nodes = [_through("_spent", part) for part in node.nodes]
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        return _through("_spent", self.visit_Output(node))

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        return self._count(node) if isinstance(node.arg, nodes.Slice) else self.generic_visit(node)

    def visit_Tuple(self, node: nodes.Tuple) -> nodes.Node:
        return self._count(node) if node.ctx == "load" else node

    def _count(self, node: nodes.Expr) -> nodes.Node:
        return _through("_spent", self.generic_visit(node))

    visit_List = visit_Dict = visit_Compare = visit_Test = _count


def _through(name: str, node: nodes.Node) -> nodes.Expr:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Dict:
    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)

    def fromkeys(self, keys: Iterable[Any], value: Any = None) -> dict[Any, Any]:
        return dict.fromkeys(keys, value)


class _Namespace(Namespace):
    """Without private names: Jinja trusts attributes such as `__html__` on any object."""

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"it gives a namespace the private attribute {name!r}")
        super().__setitem__(name, value)

    def __repr__(self) -> str:
        return "<Namespace>"  # its contents may grow after a list that holds it was measured


def _namespace(*args: Any, **kwargs: Any) -> Namespace:
    namespace = _Namespace()
    for name, value in dict(*args, **kwargs).items():
        namespace[name] = value
    return namespace


def _cycler(first: Any, *others: Any) -> Cycler:
    """Without an item, Jinja's raises an error that is none of `FAULTS`."""
    return Cycler(first, *others)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own `tojson` escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: object) -> NoReturn:
    raise RefusalError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


def _timed(items: Iterable[Any]) -> Iterator[Any]:
    budget = _budget.get()
    for item in items:
        budget.check_time()
        yield item


def _spent(value: Any) -> Any:
    return _budget.get().spend(value)


def _fetched(holder: Any, value: Any) -> Any:
    """What an object such as a namespace holds was not measured with it, and one filter may fetch it many times."""
    return value if isinstance(holder, _MEASURED_WHOLE) else _spent(value)


def _concatenate(pieces: Iterable[str]) -> str:
    kept, length = [], 0
    for piece in pieces:
        length += len(piece)
        check_characters(length)
        kept.append(piece)
    text: str = _spent("".join(kept))
    return text

"""Frozen dataclasses that are quick to define."""

from collections.abc import Callable
from dataclasses import MISSING, Field, FrozenInstanceError, dataclass, field, fields
from operator import attrgetter
from typing import Any, NoReturn, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def record(cls: type[T]) -> type[T]:
    """`dataclass(frozen=True)`, with methods that all records share. Its fields may have defaults, and no other option.

    `dataclass` compiles six methods for each class, which for all of ours took a tenth of the time to the first token.
    Public classes keep it, for their signatures.
    """
    kind: Any = cls
    extends_frozen_dataclass = kind.__setattr__ not in (object.__setattr__, _refuse)
    kind.__doc__ = kind.__doc__ or kind.__name__  # or `dataclass` would work one out, slowly
    own = fields(dataclass(kind, init=False, repr=False, eq=False, frozen=extends_frozen_dataclass))
    assert all(each.init and each.repr and each.compare and each.hash is None and not each.kw_only for each in own), cls
    names = [each.name for each in own]
    key = attrgetter("__class__", *names)
    methods: dict[str, Callable[..., Any]] = {
        "__init__": _initialiser(own, getattr(cls, "__post_init__", None)),
        "__eq__": lambda self, other: key(self) == key(other) if type(other) is type(self) else NotImplemented,
        "__hash__": lambda self: hash(key(self)),
        "__repr__": lambda self: f"{type(self).__qualname__}({', '.join(f'{n}={getattr(self, n)!r}' for n in names)})",
        "__setattr__": _refuse,
        "__delattr__": _refuse,
    }
    for name, method in methods.items():
        if vars(cls).get(name) is None:
            setattr(cls, name, method)
    return cls


def _initialiser(own: tuple[Field[Any], ...], finish: Callable[[Any], None] | None) -> Callable[..., None]:
    names = [each.name for each in own]

    def initialise(self: object, /, *given: Any, **named: Any) -> None:
        values = vars(self)
        values.update(zip(names, given, strict=False))
        for each in own[len(given) :]:
            if (value := named.pop(each.name, each.default)) is MISSING:
                if not callable(each.default_factory):
                    raise TypeError(f"{type(self).__name__}() lacks its argument {each.name!r}")
                value = each.default_factory()
            values[each.name] = value
        if named or len(given) > len(names):
            raise TypeError(f"{type(self).__name__}() takes each of {names} once, and nothing else")
        if finish:
            finish(self)

    return initialise


def _refuse(self: object, name: str, *_: object) -> NoReturn:
    raise FrozenInstanceError(f"cannot change the field {name!r}")

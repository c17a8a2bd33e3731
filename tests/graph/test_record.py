"""A record behaves as the standard library's frozen dataclass does."""

from dataclasses import FrozenInstanceError, asdict, dataclass, field, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seamline.graph.node import Op
from seamline.graph.record import record


def classes(decorate, root):
    @decorate
    class Base(root):
        first: int
        second: int = 2

        def __post_init__(self):
            if self.first < 0:
                raise ValueError

    @decorate
    class Twin(Base):
        pass

    @decorate
    class Longer(Base):
        third: tuple = field(default_factory=tuple)

    return Base, Twin, Longer


NUMBERS = st.integers(-1, 2)
NAMES = st.sampled_from(["first", "second", "third", "self"])
CALLS = st.tuples(st.integers(0, 2), st.lists(NUMBERS, max_size=4), st.dictionaries(NAMES, NUMBERS, max_size=2))


def observed(kinds, calls):
    made, errors = [], []
    for kind, positional, named in calls:
        try:
            made.append(kinds[kind](*positional, **named))
        except (TypeError, ValueError) as error:
            errors.append(type(error))
    made += [replace(each, second=0) for each in made]
    alone = [(repr(each), asdict(each), list(vars(each)), each.__match_args__) for each in made]
    return errors, alone, [[a == b for a in made] for b in made], len(set(made))


@pytest.mark.parametrize("root", [object, Op])
@given(calls=st.lists(CALLS, min_size=4, max_size=12))
def test_it_is_made_compared_hashed_and_printed_alike(root, calls):
    assert observed(classes(record, root), calls) == observed(classes(dataclass(frozen=True), root), calls)


@pytest.mark.parametrize("root", [object, Op])
def test_it_cannot_be_changed(root):
    made = classes(record, root)[2](1)
    with pytest.raises(FrozenInstanceError):
        made.first = 2
    with pytest.raises(FrozenInstanceError):
        del made.third


@pytest.mark.parametrize("option", [{"compare": False}, {"hash": False}, {"repr": False}, {"kw_only": True}], ids=str)
def test_an_option_of_a_field_is_refused_and_not_ignored(option):
    with pytest.raises(AssertionError):
        record(type("Odd", (), {"__annotations__": {"value": int}, "value": field(default=0, **option)}))

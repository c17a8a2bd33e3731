"""The inputs of an embedder or a reranker: many texts or pairs, each framed and within a limit."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice

from ...errors import ContextFullError, OptionError
from .framing import Framed, Framing, truncated

Input = str | Sequence[str]
"""A text, or a pair of them."""

SHORT_TEXT = 1 << 12
"""A text of so many characters is encoded whole, together with others."""
_COUNTED = 1 << 16
"""So many tokens are counted past a limit, to tell a text's length."""
_AT_ONCE = 1 << 9


def encode_inputs(
    inputs: Sequence[Input],
    limit: int | None,
    truncate: bool,
    framing: Framing,
    encode_short: Callable[[list[str]], dict[str, list[int]]],
    runs: Callable[[str], Iterator[list[int]]],
) -> list[Framed]:
    """`encode_short` gives the ids of those texts that it is quicker on, and `runs` those of any, some at a time."""

    def framed(index: int, texts: Sequence[str], known: dict[str, list[int]]) -> Framed:
        def first_ids(count: int | None) -> list[list[int]]:
            return [known[t] if t in known else list(islice(chain.from_iterable(runs(t)), count)) for t in texts]

        if limit is None:
            return framing.frame(first_ids(None))
        added = framing.added(len(texts))
        room = limit - added
        if room < 0:
            raise OptionError(f"The limit is {limit} tokens, but the model adds {added} to each text. Raise it.")
        ids = first_ids(room + 1)
        if sum(map(len, ids)) <= room:
            return framing.frame(ids)
        if not truncate or (len(ids) == 2 and min(map(len, ids)) > room):  # the longer keeps an odd token
            ids = first_ids(room + _COUNTED)
        if truncate:
            return framing.frame(truncated(ids, room))
        at_least = "at least " if max(map(len, ids)) >= room + _COUNTED else ""
        what = f"Text {index} has" if len(ids) == 1 else f"The query and document {index} have"
        raise ContextFullError(
            f"{what} {at_least}{added + sum(map(len, ids))} tokens, but the model takes {limit}. "
            "Split the text, or pass `truncate` (--truncate) to keep its beginning."
        )

    results: list[Framed] = []
    for start in range(0, len(inputs), _AT_ONCE):
        some = [(each,) if isinstance(each, str) else each for each in inputs[start : start + _AT_ONCE]]
        known = encode_short([text for text in dict.fromkeys(chain.from_iterable(some)) if len(text) <= SHORT_TEXT])
        results += [framed(index, texts, known) for index, texts in enumerate(some, start)]
    return results

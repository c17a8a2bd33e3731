"""The tokens that an embedder or a reranker expects around a text or a pair of texts."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from ...formats import record

Framed = tuple[list[int], list[int]]
"""Token ids, and the type id of each."""


class Part(NamedTuple):
    """Fixed tokens, or the place of the first or the second text."""

    content: tuple[int, ...] | int
    type_id: int = 0


@record
class Framing:
    single: tuple[Part, ...] = (Part(0),)
    pair: tuple[Part, ...] = (Part(0), Part(1))

    @classmethod
    def around(cls, before: int | None, after: int | None, between: int | None = None, second_type: int = 0) -> Self:
        """BERT's is `before A after B after`. RoBERTa's also has a token `between`."""
        opening, closing, middle = (() if token is None else (token,) for token in (before, after, between))
        single = Part(opening), Part(0), Part(closing)
        return cls(single, (*single, Part(middle), Part(1, second_type), Part(closing, second_type)))

    @classmethod
    def described(cls, post_processors: Sequence[Mapping[str, Any]], vocab_size: int) -> Self | None:
        """As `tokenizer.json` has it. None if that adds no tokens."""
        for step in post_processors:
            match step["type"]:
                case "BertProcessing":
                    framing = cls.around(step["cls"][1], step["sep"][1], second_type=1)
                case "RobertaProcessing":
                    framing = cls.around(step["cls"][1], step["sep"][1], step["sep"][1])
                case "TemplateProcessing":
                    framing = cls(_template(step, "single", "A"), _template(step, "pair", "AB") or cls.pair)
                case _:
                    continue
            tokens = _fixed(framing.single + framing.pair)
            if not all(type(token) is int and 0 <= token < vocab_size for token in tokens):
                raise ValueError("its post-processor adds a token that the vocabulary lacks")
            return framing
        return None

    @property
    def before(self) -> list[int]:
        return _fixed(self.single[: _place(self.single, 0)])

    @property
    def after(self) -> list[int]:
        return _fixed(self.single[_place(self.single, 0) :])

    @property
    def between(self) -> list[int]:
        return _fixed(self.pair[_place(self.pair, 0) : _place(self.pair, 1)])

    def added(self, texts: int) -> int:
        """How many tokens it adds to one text, or to two."""
        return len(_fixed(self.single if texts == 1 else self.pair))

    def frame(self, texts: Sequence[list[int]]) -> Framed:
        ids: list[int] = []
        type_ids: list[int] = []
        for content, type_id in self.single if len(texts) == 1 else self.pair:
            tokens = texts[content] if isinstance(content, int) else content
            ids += tokens
            type_ids += [type_id] * len(tokens)
        return ids, type_ids


def truncated(texts: Sequence[list[int]], room: int) -> list[list[int]]:
    """As transformers' `longest_first`: the longer of two loses its end, and then both do."""
    if len(texts) == 1:
        return [texts[0][:room]]
    first, second = texts
    shorter = min(len(first), len(second), room // 2)
    kept = room - shorter if len(first) > len(second) else shorter
    return [first[:kept], second[: room - kept]]


def _template(step: Mapping[str, Any], name: str, texts: str) -> tuple[Part, ...]:
    parts = []
    for piece in step.get(name) or ():
        ((kind, entry),) = piece.items()
        content = texts.index(entry["id"]) if kind == "Sequence" else tuple(step["special_tokens"][entry["id"]]["ids"])
        parts.append(Part(content, int(entry.get("type_id", 0))))
    if (parts or name == "single") and len({part.content for part in parts} & {0, 1}) < len(texts):
        raise ValueError("its post-processor leaves out a text")
    return tuple(parts)


def _place(parts: Sequence[Part], text: int) -> int:
    return [part.content for part in parts].index(text)


def _fixed(parts: Sequence[Part]) -> list[int]:
    return [token for content, _ in parts if not isinstance(content, int) for token in content]

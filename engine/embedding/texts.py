"""From what a caller passes to token ids that kernels can trust."""

import re
import reprlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import compress
from numbers import Integral
from typing import Any

from ...errors import ContextFullError, OptionError
from ...graph.record import record
from ...text import Tokenizer
from .packing import Text
from .recipe import Recipe

Naming = Callable[[int], str]
"""What a message calls the text at an index."""

_COUNTED_BEYOND = 1 << 16
_PLACES = re.compile(r"(\{query\}|\{document\})")


@record
class _Marked(Collection[int]):
    """The places of the flags that are set. As a set, those of a long document would take gigabytes."""

    flags: bytearray

    def __contains__(self, place: object) -> bool:
        return isinstance(place, int) and bool(self.flags[place])

    def __iter__(self) -> Iterator[int]:
        return compress(range(len(self.flags)), self.flags)

    def __len__(self) -> int:
        return self.flags.count(1)


@record
class TextReader:
    recipe: Recipe
    tokenizer: Callable[[], Tokenizer]
    """Ids need none."""
    context: int
    most_context: int
    vocabulary: int

    def texts(self, given: object, prompt_name: str | None, truncate: bool, name_of: Naming) -> list[Text]:
        items, prompt = _listed(given, "texts"), self._prompt(prompt_name)
        strings = [
            self._cased(prompt + _valid(item, name_of, i)) for i, item in enumerate(items) if isinstance(item, str)
        ]
        encoded = iter(self._encoded(strings, truncate))
        unpooled = self._prompt_length(prompt) if strings and prompt and not self.recipe.pools_prompt else 0
        texts = [
            self._text(*next(encoded), unpooled) if isinstance(item, str) else self._ids(item, name_of(index), truncate)
            for index, item in enumerate(items)
        ]
        return self._fitting(texts, name_of)

    def pairs(self, query: object, documents: object, truncate: bool) -> list[Text]:
        first = self._cased(_valid(query, lambda _: "The query", 0))
        seconds = [
            self._cased(_valid(each, "Document {}".format, i)) for i, each in enumerate(_listed(documents, "documents"))
        ]
        if template := self.recipe.template:
            texts = [self._asked(template, first, second, truncate) for second in seconds]
        else:
            first = self._cased(self._prompt(None)) + first
            texts = [Text(*each) for each in self._encoded([(first, second) for second in seconds], truncate)]
        return self._fitting(texts, "Document {}, with the query,".format)

    def _prompt(self, name: object) -> str:
        prompts, name = self.recipe.prompts, self.recipe.default_prompt if name is None else name
        if name is not None and (not isinstance(name, str) or name not in prompts):
            known = f"its prompts are {', '.join(prompts)}" if prompts else "it has none: begin each text with your own"
            raise OptionError(f"The model has no prompt named {reprlib.repr(name)}; {known}.")
        return "" if name is None else prompts[name]

    def _cased(self, text: str) -> str:
        return text.lower() if self.recipe.lower_case else text

    def _encoded(self, inputs: Sequence[Any], truncate: bool) -> Sequence[tuple[Sequence[int], Sequence[int]]]:
        limit = self.context if truncate else self._counted
        return self.tokenizer()._encode_inputs(inputs, limit) if inputs else []

    @property
    def _counted(self) -> int:
        """A text that is too long is tokenized only so far, to refuse it quickly."""
        return self.context + _COUNTED_BEYOND

    def _prompt_length(self, prompt: str) -> int:
        """With the tokens that open a text, but not the one that closes it."""
        ((ids, _),) = self._encoded([self._cased(prompt)], False)
        return len(ids) - bool(self.tokenizer()._vocabulary.framing.after)

    def _asked(self, template: str, query: str, document: str, truncate: bool) -> Text:
        """Only the template's own markers become control tokens. Truncation spares its end, which asks."""
        tokenizer, parts, text, plain = self.tokenizer(), _PLACES.split(template), "", bytearray()
        for index, part in enumerate(parts):
            part = {"{query}": query, "{document}": document}.get(part, part)
            text += part
            plain += bytes([index % 2]) * len(part)
        ids = tokenizer._first_ids(text, self.context if truncate else self._counted - 1, True, _Marked(plain))
        if truncate and len(ids) > self.context > len(end := tokenizer.encode(parts[-1], special=True)):
            ids = ids[: self.context - len(end)] + end
        return Text(ids)

    def _text(self, ids: Sequence[int], types: Sequence[int], unpooled: int) -> Text:
        if ids:
            return Text(ids, types, unpooled)
        return Text(sorted(self.tokenizer().end_ids)[:1])  # an empty text, where a decoder adds no token of its own

    def _ids(self, item: object, name: str, truncate: bool) -> Text:
        if isinstance(item, bytes | Mapping) or not isinstance(item, Iterable) or getattr(item, "ndim", 1) != 1:
            raise OptionError(f"{name} is {reprlib.repr(item)}; it must be a str, or a list of token ids.")
        ids = list(item)
        for token in ids:
            if isinstance(token, bool) or not isinstance(token, Integral) or not 0 <= int(token) < self.vocabulary:
                raise OptionError(
                    f"{name} has {reprlib.repr(token)}, which is no token id of this model; "
                    f"they run from 0 to {self.vocabulary - 1}."
                )
        return Text(ids[: self.context] if truncate else ids)

    def _fitting(self, texts: list[Text], name_of: Naming) -> list[Text]:
        for index, (ids, _, _) in enumerate(texts):
            if not ids:
                raise OptionError(f"{name_of(index)} has no tokens. Leave it out.")
            if len(ids) > self.context:
                count = f"{'at least ' * (len(ids) == self._counted)}{len(ids)}"
                longer = ", or raise `context` (-c)" if len(ids) <= self.most_context else ""
                raise ContextFullError(
                    f"{name_of(index)} has {count} tokens, but the limit is {self.context}. "
                    f"Shorten it, or ask for `truncate`{longer}."
                )
            if max(ids) >= self.vocabulary:
                raise OptionError(
                    f"{name_of(index)} has the token {max(ids)}, but the model knows only {self.vocabulary}. "
                    "Use its own tokenizer."
                )
        return texts


def _listed(given: object, name: str) -> list[Any]:
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable) or getattr(given, "ndim", 1) == 0:
        raise OptionError(f"The {name} are {reprlib.repr(given)}; they must be a list, even of one.")
    return list(given)


def _valid(text: object, name_of: Naming, index: int) -> str:
    try:
        if isinstance(text, str):
            text.encode()
            return text
        fault = f"is {reprlib.repr(text)}; it must be a str."
    except UnicodeEncodeError as error:
        lone = error.object[error.start]
        fault = f"holds the lone surrogate {lone!a}, which is no character. Read it with the right encoding."
    raise OptionError(f"{name_of(index)} {fault}")

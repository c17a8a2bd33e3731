"""Images in a chat: how the template is shown them, and where their rows go in the prompt."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, Protocol

from numpy.typing import NDArray

from ...errors import ContextFullError, OptionError, UnsupportedError
from ..tokenizer.tokenizer import Tokenizer, context_full
from .abilities import Abilities
from .messages import IMAGE_MARK, NEXT_PART, ImagePart, Message
from .quoting import Quoted

MAX_IMAGES = 256
ROW_ID = 0
"""What stands in the prompt for each of an image's rows."""


class ImageRows(Protocol):
    """What one run of a vision tower gives."""

    @property
    def count(self) -> int: ...
    @property
    def grid(self) -> tuple[int, int]: ...
    @property
    def digest(self) -> bytes: ...
    @property
    def inputs(self) -> Callable[[], tuple[Mapping[str, NDArray[Any]], Mapping[str, int]]]: ...


class Vision(Protocol):
    @property
    def marker(self) -> str:
        """What the chat template prints for an image."""

    def layout_of(self, url: str) -> Sequence[str | ImageRows]:
        """What replaces the marker: text, whose control tokens are parsed, and runs of rows."""


PlacedRows = tuple[tuple[int, ImageRows], ...]
"""Each run of rows, with its start in the prompt."""


def check_count(images: Sequence[ImagePart]) -> None:
    if len(images) > MAX_IMAGES:
        raise ContextFullError(
            f"The messages have {len(images):,} images, and the limit is {MAX_IMAGES}. Leave some out."
        )


def fit_images(messages: list[Message], abilities: Abilities, marker: str) -> list[Message]:
    """As parts, like transformers' processors. A template that has no use for those finds the marker in the text."""

    def fitted(message: Message) -> Message:
        content = message.get("content")
        if not isinstance(content, str) or IMAGE_MARK not in content:
            return message
        parts = list(_parts(content))
        if abilities.prints_image_parts(message["role"], marker):
            shaped = [{"type": "image"} if part is None else {"type": "text", "text": part} for part in parts]
            return message | {"content": shaped}
        pieces: list[str] = []
        for previous, part in zip([None, *parts], parts, strict=False):
            pieces += [Quoted.trusting(marker)] if part is None else ["" if previous is None else "\n", part]
        return message | {"content": Quoted.joined(*pieces)}

    return list(map(fitted, messages))


def _parts(content: str) -> Iterator[str | None]:
    """Texts, and None for each image. Fitting the history may have joined text to an image's part."""
    for part in Quoted.pieces(content, NEXT_PART):
        first, *later = Quoted.pieces(part, IMAGE_MARK)
        if first or not later:
            yield first
        for text in later:
            yield from (None, text) if text else (None,)


def encode_with_images(
    tokenizer: Tokenizer,
    text: str,
    plain_at: Collection[int],
    images: Sequence[ImagePart],
    vision: Vision,
    context: int | None,
) -> tuple[list[int], PlacedRows]:
    """`text` is what the template printed. No marker or control token begins at a `plain_at`."""
    marker = vision.marker
    starts = [start for start in _occurrences(text, marker) if start not in plain_at]
    if len(starts) != len(images):
        raise UnsupportedError(
            f"The chat template of {tokenizer._name} prints {marker} {len(starts)} times for the {len(images)} images "
            "in these messages. Put the images in the user's last message, or pass another template."
        )
    # Decoding is slow, so it stops as soon as the context is known to overflow.
    least = len(tokenizer._encode_prompt(text, True, context, plain_at))
    least -= len(images) * len(tokenizer.encode(marker, special=True))
    stretches, runs, position = [_Stretch()], list[ImageRows](), 0
    for index, (start, image) in enumerate(zip(starts, images, strict=True)):
        if context is not None and least + len(images) - index > context:
            raise context_full(f"at least {least + len(images) - index}", context)
        stretches[-1].add(text[position:start], {at - position for at in plain_at if position <= at < start})
        for piece in _layout(vision, image):
            if isinstance(piece, str):
                stretches[-1].add(piece, set())
            else:
                runs.append(piece)
                stretches.append(_Stretch())
                least += piece.count
        position = start + len(marker)
    stretches[-1].add(text[position:], {at - position for at in plain_at if at >= position})

    ids, placed = stretches[0].ids(tokenizer, at_start=True), []
    for rows, stretch in zip(runs, stretches[1:], strict=True):
        placed.append((len(ids), rows))
        ids += [ROW_ID] * rows.count + stretch.ids(tokenizer, at_start=False)
    if context is not None and len(ids) > context:
        raise context_full(len(ids), context)
    return ids, tuple(placed)


class _Stretch:
    """The text between two runs of rows. It is tokenized as one, since Gemma's line breaks merge with others."""

    def __init__(self) -> None:
        self._text, self._plain_at = "", set[int]()

    def add(self, text: str, plain_at: set[int]) -> None:
        self._plain_at |= {len(self._text) + at for at in plain_at}
        self._text += text

    def ids(self, tokenizer: Tokenizer, at_start: bool) -> list[int]:
        runs = tokenizer._runs(self._text, at_start and tokenizer.adds_bos, True, self._plain_at, at_start)
        return list(chain.from_iterable(runs))


def _layout(vision: Vision, image: ImagePart) -> Sequence[str | ImageRows]:
    try:
        return vision.layout_of(image.url)
    except (OptionError, UnsupportedError) as error:
        raise type(error)(f"{image.place}: {error}") from None


def _occurrences(text: str, marker: str) -> Iterator[int]:
    start = text.find(marker)
    while start >= 0:
        yield start
        start = text.find(marker, start + len(marker))

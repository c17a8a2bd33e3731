"""Text to token ids and back, and conversations to prompts."""

import codecs
import reprlib
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import chain, islice
from numbers import Integral
from typing import Any

from ...errors import ContextFullError, OptionError, SeamlineWarning, UnsupportedError
from ..chat.abilities import Abilities
from ..chat.messages import with_plain_calls
from ..chat.quoting import Quoting, strings_of
from ..chat.template import ChatTemplate, Messages, Tools, check_conversation, check_size
from ..sampling.constraint import GrammarCompiler
from ..tool_calls.tools import read_toolbox
from .bpe import Encoder
from .framing import Framed
from .inputs import Input, encode_inputs
from .markers import Markers, Spellings
from .vocabulary import Vocabulary

MAX_TEXT_CHARACTERS = 1 << 26
_ALWAYS_COUNTED = 1 << 18
"""A prompt of so many characters is counted to its end, so that a refusal can say how many tokens it has."""
_UNSETTLED_TOKENS = 1 << 11
"""The last tokens of a text's beginning may not be those of the whole text."""
_DECODED_AT_ONCE = 1 << 12
_KEPT_TEMPLATES = 16
_STAND_INS = {"bos_token": "", "eos_token": "</s>"}
"""For probing a template that was meant for a tokenizer with such tokens."""


class Tokenizer:
    """A model's tokenizer and chat template. Get one from `seamline.load_tokenizer` or `llm.tokenizer`."""

    def __init__(
        self, name: str, vocabulary: Vocabulary, markers: Markers, encoder: Encoder, templates: Mapping[str, str]
    ) -> None:
        self._name = name
        self._vocabulary = vocabulary
        self._markers = markers
        self._encoder = encoder
        self._templates = {variant: ChatTemplate(source, name) for variant, source in templates.items()}
        self._grammars = GrammarCompiler(vocabulary, encoder)
        self._probed: dict[tuple[ChatTemplate, str], Abilities] = {}
        self._quoting = cache(partial(_quoting, markers.control))  # raw completion should not wait for it
        self._named_tokens = {name: vocabulary.tokens[token] for name, token in vocabulary.names.items()}

    @property
    def vocab_size(self) -> int:
        """How many ids the tokenizer knows. A model's embedding may have more rows, as padding."""
        return len(self._vocabulary.tokens)

    @property
    def bos_id(self) -> int | None:
        return self._vocabulary.bos_id

    @property
    def adds_bos(self) -> bool:
        """Whether the model expects `bos_id` before a prompt."""
        return self._vocabulary.adds_bos

    @property
    def end_ids(self) -> frozenset[int]:
        """Every token that ends a reply."""
        return self._vocabulary.end_ids

    @property
    def chat_template(self) -> str | None:
        """The Jinja source. Setting it replaces the model's own, with all its variants."""
        template = self._templates.get("default")
        return template.source if template else None

    @chat_template.setter
    def chat_template(self, source: str | None) -> None:
        self._templates = {} if source is None else {"default": ChatTemplate(source)}

    def encode(self, text: str, add_bos: bool = False, special: bool = False) -> list[int]:
        """With `add_bos` the ids begin with one BOS. With `special`, spellings of control tokens become them."""
        if not isinstance(text, str):
            raise OptionError(f"The text to encode is {reprlib.repr(text)}; it must be a str.")
        if add_bos and self.bos_id is None:
            raise OptionError(f"{self._name} has no BOS token. Pass add_bos=False.")
        return list(chain.from_iterable(self._runs(text, add_bos, special)))

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, control tokens included. Bytes that are not UTF-8 become U+FFFD."""
        if not isinstance(ids, Iterable):
            raise OptionError(f"The ids to decode are {reprlib.repr(ids)}; they must be a list of token ids.")
        return "".join(self._decode_runs(ids))

    def render_chat(self, messages: Messages, tools: Tools | None = None, template: str | None = None) -> str:
        """The prompt as text, ready for the reply. `template` is Jinja source to use instead of `chat_template`."""
        chosen, messages = self._as_given(messages, tools, template)
        return chosen.render(messages, tools, self._named_tokens)

    def encode_chat(self, messages: Messages, tools: Tools | None = None, template: str | None = None) -> list[int]:
        """The prompt as ids. Only the template's own markers become control tokens; what messages say stays text."""
        text, plain_at = self._render_conversation(*self._as_given(messages, tools, template), tools, {})
        return self._encode_prompt(text, True, None, plain_at)

    def parse_reply(self, text: str, tools: Tools | None = None, template: str | None = None) -> dict[str, Any]:
        """What a model wrote, as an assistant's message in OpenAI's shape. Markers are known by their spelling."""
        if not isinstance(text, str):
            raise OptionError(f"The reply to parse is {reprlib.repr(text)}; it must be a str.")
        toolbox = read_toolbox(tools, None, None)
        chosen = self._choose_template(toolbox.tools, template)
        chosen.compiled()
        abilities = self._abilities(chosen, {})
        if toolbox.tools and abilities.form is None:
            warnings.warn(
                "The chat template has no form of tool call that Seamline reads, so calls are read in the Hermes form.",
                SeamlineWarning,
                stacklevel=2,
            )
        return abilities.parse(text, toolbox).to_message()

    def __repr__(self) -> str:
        return f"<Tokenizer of {self._name}: {self.vocab_size} tokens>"

    def _as_given(self, messages: Messages, tools: Tools | None, source: str | None) -> tuple[ChatTemplate, Messages]:
        check_conversation(messages, tools)
        template = self._choose_template(tools, source)
        if tools and source is None and "tools" not in template.source:
            warnings.warn(
                f"The chat template of {self._name} prints no tools. `LLM.chat` and the server describe them instead.",
                SeamlineWarning,
                stacklevel=3,
            )
        return template, [with_plain_calls(message, index) for index, message in enumerate(messages)]

    def _render_conversation(
        self,
        template: ChatTemplate,
        messages: Messages,
        tools: Tools | None,
        variables: Mapping[str, Any],
        *,
        special: bool = False,
        context: int | None = None,
        cut: Callable[[str], str] = str,
        marker: str | None = None,
    ) -> tuple[str, Collection[int]]:
        """The prompt, shortened by `cut`, and where the messages spell a control token or the `marker` of images."""

        def render(data: Any) -> str:
            return cut(template.render(data[0], data[1], self._named_tokens | data[2]))

        data = (messages, tools, variables)
        try:
            characters = sum(map(len, strings_of(data)))
            check_size(characters)
            # Quoting reads all that the messages say, and cannot halve their tokens. So long ones are tried without.
            is_long = characters > max(_ALWAYS_COUNTED, _first_look(context or 0))
            if context and is_long and len(self._first_ids(render(data), 2 * context, special=True)) > 2 * context:
                raise context_full(f"at least {context + 1}", context)
            if special and marker is None:
                return render(data), ()
            return self._quoting(special, marker).render(render, data, template.source)
        except RecursionError:
            raise OptionError("The messages or tools are nested too deeply, or contain themselves.") from None

    def _encode_prompt(
        self, text: str, special: bool, context: int | None, plain_at: Collection[int] = ()
    ) -> list[int]:
        """A long text is tokenized only until it has overflowed `context`."""
        if context is None or len(text) <= _ALWAYS_COUNTED:
            ids = list(chain.from_iterable(self._runs(text, self.adds_bos, special, plain_at)))
            length = str(len(ids))
        else:
            ids = self._first_ids(text, context, special, plain_at)
            length = f"at least {len(ids)}"
        if context is not None and len(ids) > context:
            raise context_full(length, context)
        return ids

    def _encode_inputs(
        self, inputs: Sequence[Input], limit: int | None, *, truncate: bool = True, special: bool = False
    ) -> list[Framed]:
        """Texts or pairs, in the model's own framing. One over `limit` is cut, or raises ContextFullError."""

        def encode_short(texts: list[str]) -> dict[str, list[int]]:
            plain = [] if special else [text for text in texts if not self._markers.may_cut(_checked_text(text))]
            return dict(zip(plain, self._encoder.encode_all(plain), strict=True))

        runs = partial(self._runs, add_bos=False, special=special)
        return encode_inputs(inputs, limit, truncate, self._vocabulary.framing, encode_short, runs)

    def _first_ids(self, text: str, count: int, special: bool = False, plain_at: Collection[int] = ()) -> list[int]:
        """The ids of a prompt. If it has more than `count`, only one more than that."""
        length = _first_look(count)
        while True:
            is_whole = length >= len(text)
            beginning = text if is_whole else self._markers.beginning(text, length)
            ids = chain.from_iterable(self._runs(beginning, self.adds_bos, special, plain_at))
            first = list(islice(ids, count + 1 + _UNSETTLED_TOKENS))
            if is_whole or len(first) > count + _UNSETTLED_TOKENS:
                return first[: count + 1]
            length *= 3

    def _abilities(self, template: ChatTemplate, variables: Mapping[str, Any]) -> Abilities:
        """Of the variables, only those about tools can choose the form of a call."""
        chosen = {name: value for name, value in variables.items() if "tool" in name}
        key = template, repr(chosen)
        if not (abilities := self._probed.get(key)):
            fixed, tokens = _STAND_INS | self._named_tokens | chosen, self._vocabulary.tokens
            abilities = Abilities(
                template.source,
                lambda messages, tools, more: template.render(messages, tools, {**fixed, **more}),
                [tokens[token] for token in self.end_ids if tokens[token]],
                self._vocabulary.markers().keys(),
            )
            self._probed = dict(list(self._probed.items())[-_KEPT_TEMPLATES:]) | {key: abilities}
        return abilities

    def _checked_id(self, token: object) -> int:
        if isinstance(token, (int, Integral)) and 0 <= int(token) < self.vocab_size:  # the first is quicker
            return int(token)
        last = self.vocab_size - 1
        raise OptionError(f"{reprlib.repr(token)} is not a token id; those of {self._name} run from 0 to {last}.")

    def _runs(
        self, text: str, add_bos: bool, special: bool, plain_at: Collection[int] = (), at_start: bool = True
    ) -> Iterator[list[int]]:
        """The ids, some at a time."""
        bos = [self.bos_id] if add_bos and self.bos_id is not None else []
        for part in self._markers.cut(_checked_text(text), special, plain_at):
            for run in filter(None, [[part]] if isinstance(part, int) else self._encoder.runs(part, at_start)):
                yield bos + run if at_start and run[:1] != bos else run
                at_start = False
        if at_start and bos:
            yield bos

    def _decode_runs(self, ids: Iterable[int]) -> Iterator[str]:
        """The text, some at a time."""
        utf8, spelling = codecs.getincrementaldecoder("utf-8")("replace"), cache(self._vocabulary.token_bytes)
        checked, drops_space = map(self._checked_id, ids), self._vocabulary.space_prefix
        while run := list(islice(checked, _DECODED_AT_ONCE)):
            text = utf8.decode(b"".join(map(spelling, run)))
            yield text.removeprefix(" ") if drops_space else text
            drops_space = drops_space and not text
        yield utf8.decode(b"", final=True)

    def _choose_template(self, tools: Tools | None, source: str | None) -> ChatTemplate:
        if source is not None:
            return ChatTemplate(source)
        if tools and "tool_use" in self._templates:
            return self._templates["tool_use"]
        if "default" not in self._templates:
            raise UnsupportedError(
                f"{self._name} has no chat template; it may be a base model. "
                "Complete text with it (--raw, or `generate`), or pass a template with --chat-template-file."
            )
        return self._templates["default"]


def _quoting(control: Spellings, special: bool, marker: str | None) -> Quoting:
    return Quoting(Spellings({**({} if special else control.ids), marker: -1}) if marker else control)


def _checked_text(text: str) -> str:
    if len(text) > MAX_TEXT_CHARACTERS:
        raise OptionError(
            f"The text has {len(text):,} characters, and the limit is {MAX_TEXT_CHARACTERS:,}. Encode it in parts."
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise OptionError(
            f"The text holds the lone surrogate {text[error.start]!a}, which is no character. "
            "Check that it was read with the right encoding."
        ) from None
    return text


def context_full(tokens: object, context: int) -> ContextFullError:
    return ContextFullError(
        f"The prompt has {tokens} tokens, but the context holds {context}. Shorten the prompt, or raise `context` (-c)."
    )


def _first_look(tokens: int) -> int:
    """More characters than ordinary text needs for so many tokens."""
    return 6 * (tokens + _UNSETTLED_TOKENS)

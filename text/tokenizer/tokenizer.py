"""Text to token ids and back, and conversations to prompts."""

import reprlib
import warnings
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property, partial
from numbers import Integral
from typing import Any

from ...errors import OptionError, SeamlineWarning, UnsupportedError
from ..chat.abilities import Abilities
from ..chat.messages import with_plain_calls
from ..chat.quoting import Quoting
from ..chat.template import ChatTemplate, Messages, Tools, check_conversation
from ..sampling.constraint import GrammarCompiler
from .bpe import TextEncoder
from .markers import Markers
from .vocabulary import Vocabulary

MAX_TEXT_CHARACTERS = 1 << 26


class Tokenizer:
    """A model's tokenizer and chat template. Get one from `seamline.load_tokenizer` or `llm.tokenizer`."""

    def __init__(
        self, name: str, vocabulary: Vocabulary, markers: Markers, encoder: TextEncoder, templates: Mapping[str, str]
    ) -> None:
        self._name = name
        self._vocabulary = vocabulary
        self._markers = markers
        self._encoder = encoder
        self._templates = {variant: ChatTemplate(source, name) for variant, source in templates.items()}
        self._grammars = GrammarCompiler(vocabulary, encoder)
        self._probed: dict[ChatTemplate, Abilities] = {}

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
        return self._encode(text, add_bos, special)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, control tokens included. Bytes that are not UTF-8 become U+FFFD."""
        if not isinstance(ids, Iterable):
            raise OptionError(f"The ids to decode are {reprlib.repr(ids)}; they must be a list of token ids.")
        text = b"".join(self._vocabulary.token_bytes(self._checked_id(token)) for token in ids).decode(errors="replace")
        return text.removeprefix(" ") if self._vocabulary.space_prefix else text

    def render_chat(self, messages: Messages, tools: Tools | None = None, template: str | None = None) -> str:
        """The prompt as text, ready for the reply. `template` is Jinja source to use instead of `chat_template`."""
        chosen, messages = self._as_given(messages, tools, template)
        return chosen.render(messages, tools, self._named_tokens)

    def encode_chat(self, messages: Messages, tools: Tools | None = None, template: str | None = None) -> list[int]:
        """The prompt as ids. Only the template's own markers become control tokens; what messages say stays text."""
        return self._encode_conversation(*self._as_given(messages, tools, template), tools, {})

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

    def _encode_conversation(
        self,
        template: ChatTemplate,
        messages: Messages,
        tools: Tools | None,
        variables: Mapping[str, Any],
        special: bool = False,
    ) -> list[int]:
        def render(data: Any) -> str:
            return template.render(data[0], data[1], self._named_tokens | data[2])

        try:
            text, plain_at = self._quoting.render(render, (messages, tools, variables), template.source)
        except RecursionError:
            raise OptionError("The messages or tools are nested too deeply, or contain themselves.") from None
        return self._encode(text, self.adds_bos, special=True, plain_at=() if special else plain_at)

    def _abilities(self, template: ChatTemplate) -> Abilities:
        if template not in self._probed:
            self._probed[template] = Abilities(template.source, partial(template.render, variables=self._named_tokens))
        return self._probed[template]

    @cached_property
    def _quoting(self) -> Quoting:
        return Quoting(self._markers.control)

    @cached_property
    def _named_tokens(self) -> dict[str, str]:
        return {name: self._vocabulary.tokens[token] for name, token in self._vocabulary.names.items()}

    def _checked_id(self, token: object) -> int:
        if isinstance(token, Integral) and 0 <= int(token) < self.vocab_size:
            return int(token)
        last = self.vocab_size - 1
        raise OptionError(f"{reprlib.repr(token)} is not a token id; those of {self._name} run from 0 to {last}.")

    def _encode(self, text: str, add_bos: bool, special: bool, plain_at: Collection[int] = ()) -> list[int]:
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
        ids: list[int] = []
        for part in self._markers.cut(text, special, plain_at):
            ids += [part] if isinstance(part, int) else self._encoder.encode(part, at_start=not ids)
        if add_bos and self.bos_id is not None and ids[:1] != [self.bos_id]:
            ids.insert(0, self.bos_id)
        return ids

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

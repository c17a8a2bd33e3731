"""A loaded language model."""

import reprlib
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from ..errors import OptionError, SeamlineError, UnsupportedError
from ..scheduler.plan import Plan
from ..text import Sampling, Tokenizer, recommended_sampling, resolve_sampling
from ..text.chat.images import Vision
from ..text.chat.turn import checked_flag
from .batching.batcher import Batcher
from .batching.events import ReplyEvent
from .batching.generation import Reply, Request
from .batching.replies import Call, await_replies
from .batching.streams import EventStream, ReplyStream
from .chat_turn import TURN_KEYWORDS, prepare_turn
from .keywords.reply_keywords import read_keywords
from .session import Session

if TYPE_CHECKING:
    from .diagnostics.checking import Comparison
    from .weights.adapters.adapters import Adapters

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]
Notify = Callable[[], object] | None
Thinking = Literal["as asked", "kept", "events"]
"""Whether thinking leaves a chat's text: if a keyword of the turn is given, only under a grammar, or always."""


class LLM:
    """Get one from `seamline.load`. Any thread may call it. Keywords named `sampling` are those of docs/text.md."""

    _purpose: Literal["generation", "embedding", "reranking"] = "generation"

    def __init__(self, session: Session, tokenizer: Tokenizer | SeamlineError) -> None:
        self._session, self._tokenizer = session, tokenizer
        self._recommended = recommended_sampling(session.model.file)
        self._batcher = Batcher(session, partial(_usable, tokenizer))

    @property
    def plan(self) -> Plan:
        return self._session.plan

    @property
    def tokenizer(self) -> Tokenizer:
        """A model whose tokenizer is absent or unsupported still gives logits; only this raises."""
        return _usable(self._tokenizer)

    @property
    def _adapters(self) -> "Adapters | None":
        return self._session.model.adapters

    @property
    def _vision(self) -> Vision | None:
        """For one turn."""
        if not (projector := self._session.model.projector):
            return None
        from .images.turn_images import TurnImages

        return TurnImages(projector)

    def generate(self, prompt: Prompt, **sampling: Any) -> Reply:
        """Continue a text or a list of token ids. No chat template is applied.

        Here and in the other methods, `parse_special=True` turns the text's spellings of control tokens into them.
        """
        return await_replies(self._batcher, [self._continuation(prompt, sampling)])[0]

    def generate_many(self, prompts: Iterable[Prompt | Messages], **sampling: Any) -> list[Reply]:
        """A reply to each, in order. Up to `parallel` run at once. A list of messages is answered as by `chat`."""
        if isinstance(prompts, (str, bytes, Mapping)) or not isinstance(prompts, Iterable):
            raise OptionError(f"The prompts are {reprlib.repr(prompts)}; they must be a list of prompts.")
        return await_replies(self._batcher, [self._call(prompt, sampling) for prompt in prompts])

    def chat(self, messages: Messages, **sampling: Any) -> Reply:
        """It also takes OpenAI's `tools`, `tool_choice`, `parallel_tool_calls` and `response_format`.

        With `continue_final_message=True` the reply goes on from the last message, which is the assistant's.
        """
        return await_replies(self._batcher, [self._answer(messages, sampling)])[0]

    def stream(self, prompt: Prompt | Messages, **sampling: Any) -> Iterator[str]:
        """Pieces of text that join to what `generate` gives, or `chat` for a list of messages."""
        return self._begin(prompt, sampling)

    def stream_events(self, prompt: Prompt | Messages, **sampling: Any) -> Iterator[ReplyEvent]:
        """Pieces of text, of thinking and of tool calls, each call once it is whole, and last the `Reply`."""
        return self._begin_events(prompt, sampling)

    async def achat(self, messages: Messages, **sampling: Any) -> Reply:
        """`chat` for asyncio. Cancelling it cancels the request."""
        from .batching.asynchronous import whole_reply  # others need not wait for asyncio to load

        return await whole_reply(self._batcher, partial(self._answer, messages, sampling))

    def astream(self, prompt: Prompt | Messages, **sampling: Any) -> AsyncGenerator[str, None]:
        """`stream` for `async for`."""
        from .batching.asynchronous import items_of

        return items_of(partial(self._begin, prompt, sampling))

    def astream_events(self, prompt: Prompt | Messages, **sampling: Any) -> AsyncGenerator[ReplyEvent, None]:
        """`stream_events` for `async for`."""
        from .batching.asynchronous import items_of

        return items_of(partial(self._begin_events, prompt, sampling))

    def embed(
        self,
        texts: Iterable[Prompt],
        dimensions: int | None = None,
        normalize: bool = True,
        truncate: bool = False,
        prompt_name: str | None = None,
    ) -> NDArray[np.float32]:
        """[texts, width], from an embedding model. A text that is too long is an error, unless `truncate` is set.

        `dimensions` keeps the first so many, before normalising. `prompt_name` picks one of the model's prompts.
        """
        return self._embed(texts, dimensions, normalize, truncate, prompt_name)[0]

    def rerank(self, query: str, documents: Iterable[str], truncate: bool = False) -> NDArray[np.float32]:
        """A reranker's raw score for each document, in their order."""
        return self._rerank(query, documents, truncate)[0]

    def logits(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """[tokens, vocabulary], from an empty context."""
        ids = self._checked(tokens)

        def all_logits(session: Session) -> NDArray[np.float32]:
            result, done = np.empty((len(ids), session.vocab_size), np.float32), 0
            for rows in session.all_logits(ids):
                result[done : done + len(rows)] = rows
                done += len(rows)
            return result

        return self._batcher.alone(all_logits)

    def read(self, tokens: Sequence[int], *names: str) -> dict[str, NDArray[Any]]:
        """The values of named nodes for these tokens, from an empty context. `seamline graph` lists the names."""
        ids = self._checked(tokens)
        from .diagnostics.inspection import read_nodes

        return self._batcher.alone(lambda session: read_nodes(session, ids, names))

    def memory(self) -> dict[str, dict[str, int]]:
        """The bytes that each device has allocated: weights, cache and compute."""
        return self._session.loaded.memory()

    def close(self) -> None:
        """Free all memory, close the files and stop the threads. Replies under way end with an error."""
        self._batcher.close()
        for file in self._session.model.files:
            file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _embed(self, *arguments: Any, **keywords: Any) -> tuple[NDArray[np.float32], int]:
        """With the number of tokens."""
        raise UnsupportedError(
            f"{self._session.model.file.name} is a model for generation. Use an embedding model, "
            "or load this one with `pooling` (--pooling) set to mean or last."
        )

    def _rerank(self, *arguments: Any, **keywords: Any) -> tuple[NDArray[np.float32], int]:
        raise UnsupportedError(f"{self._session.model.file.name} is a model for generation. Use a reranker.")

    def _check(self, text: str) -> "list[Comparison]":
        from .diagnostics.checking import check_nodes

        ids = self._checked(self.tokenizer._first_ids(text, self.plan.context)[: self.plan.context])
        return self._batcher.alone(lambda session: check_nodes(session, ids))

    def _begin(
        self, prompt: Any, keywords: Mapping[str, Any], notify: Notify = None, keeps_thinking: bool = False
    ) -> ReplyStream:
        if keywords.get("tools"):
            raise OptionError(
                "`stream` gives only text, so a tool call would be lost. Pass `tools` to `chat` or `stream_events`."
            )
        call = self._call(prompt, keywords, "kept" if keeps_thinking else "as asked")
        if call.request.top_logprobs is not None:
            raise OptionError("`stream` gives only text. Ask `chat`, `generate` or `stream_events` for logprobs.")
        return ReplyStream(self._batcher, call, notify)

    def _begin_events(self, prompt: Any, keywords: Mapping[str, Any], notify: Notify = None) -> EventStream:
        return EventStream(self._batcher, self._call(prompt, keywords, "events"), notify)

    def _call(self, prompt: Any, keywords: Mapping[str, Any], thinking: Thinking = "as asked") -> Call:
        is_chat = isinstance(prompt, Sequence) and any(isinstance(item, Mapping) for item in prompt[:1])
        return self._answer(prompt, keywords, thinking) if is_chat else self._continuation(prompt, keywords)

    def _continuation(self, prompt: Prompt, keywords: Mapping[str, Any]) -> Call:
        given = read_keywords(keywords)
        ids = self._prompt_ids(prompt, checked_flag("parse_special", given.plain.pop("parse_special", None)))
        sampling = given.applied_to(sampling_for(self, given.plain))
        request = Request(ids, sampling, continues_prompt=True, top_logprobs=given.top_logprobs, lora=given.lora)
        return Call(request, model=given.model)

    def _prompt_ids(self, prompt: Prompt, special: bool) -> list[int]:
        if isinstance(prompt, str):
            prompt = self.tokenizer._encode_prompt(prompt, special, self.plan.context)
        return self._checked(prompt)

    def _answer(self, messages: Messages, keywords: Mapping[str, Any], thinking: Thinking = "as asked") -> Call:
        given = read_keywords(keywords)
        plain = given.plain
        of_turn = {name: plain[name] for name in TURN_KEYWORDS if plain.get(name) is not None}
        sampling = sampling_for(self, {name: plain[name] for name in plain if name not in TURN_KEYWORDS})
        turn = prepare_turn(
            self.tokenizer,
            messages,
            given.applied_to(sampling),
            context=self.plan.context,
            vision=self._vision,
            **of_turn,
        )
        request = Request(
            turn.prompt, turn.sampling, turn.reply.is_begun, given.top_logprobs, images=turn.images, lora=given.lora
        )
        is_asked = thinking == "as asked" and of_turn.keys() - {"parse_special", "continue_final_message"}
        if is_asked or thinking == "events" or turn.sampling.lark is not None or turn.reply.has_unprinted_marks:
            return Call(request, turn.parser(streams_calls=thinking == "events"), model=given.model)
        # The text is all that the model writes, its thinking included.
        request = replace(request, sampling=replace(turn.sampling, shown_tokens=()))
        return Call(request, parts_in=partial(turn.parts_in, self.tokenizer))

    def _checked(self, tokens: object) -> list[int]:
        return self._session.checked(tokens)


def batcher_of(llm: LLM) -> Batcher:
    return llm._batcher


def sampling_for(llm: LLM, keywords: Mapping[str, Any]) -> Sampling:
    """The keywords over the model's recommended values."""
    return resolve_sampling(llm._recommended, keywords)


def _usable(tokenizer: Tokenizer | SeamlineError) -> Tokenizer:
    if isinstance(tokenizer, SeamlineError):
        raise type(tokenizer)(*tokenizer.args)
    return tokenizer

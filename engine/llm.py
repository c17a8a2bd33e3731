"""A loaded language model."""

import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..errors import OptionError, SeamlineError
from ..scheduler.plan import Plan
from ..text import Sampling, Tokenizer, recommended_sampling, resolve_sampling
from ..text.chat.turn import checked_flag
from .batching.batcher import Batcher
from .batching.generation import Reply, Request
from .batching.replies import Call, ReplyStream, await_replies
from .chat_turn import TURN_KEYWORDS, prepare_turn
from .diagnostics.checking import Comparison, check_nodes
from .diagnostics.inspection import read_nodes
from .session import Session

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]


class LLM:
    """Get one from `seamline.load`. Any thread may call it. Keywords named `sampling` are those of docs/text.md."""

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
        return self._batcher.alone(lambda session: read_nodes(session, ids, names))

    def memory(self) -> dict[str, dict[str, int]]:
        """The bytes that each device has allocated: weights, cache and compute."""
        return self._session.loaded.memory()

    def close(self) -> None:
        """Free all memory, close the files and stop the threads. Replies under way end with an error."""
        self._batcher.close()
        for file in filter(None, (self._session.model.file, self._session.model.draft_file)):
            file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check(self, text: str) -> list[Comparison]:
        ids = self._checked(self.tokenizer._first_ids(text, self.plan.context)[: self.plan.context])
        return self._batcher.alone(lambda session: check_nodes(session, ids))

    def _begin(self, prompt: Any, sampling: Mapping[str, Any], keeps_thinking: bool = False) -> ReplyStream:
        if sampling.get("tools"):
            raise OptionError("`stream` gives only text, so a tool call would be lost. Pass `tools` to `chat`.")
        return ReplyStream(self._batcher, self._call(prompt, sampling, keeps_thinking))

    def _call(self, prompt: Any, sampling: Mapping[str, Any], keeps_thinking: bool = False) -> Call:
        is_chat = isinstance(prompt, Sequence) and any(isinstance(item, Mapping) for item in prompt[:1])
        return self._answer(prompt, sampling, keeps_thinking) if is_chat else self._continuation(prompt, sampling)

    def _continuation(self, prompt: Prompt, keywords: Mapping[str, Any]) -> Call:
        sampling = dict(keywords)
        special = checked_flag("parse_special", sampling.pop("parse_special", None))
        return Call(Request(self._prompt_ids(prompt, special), sampling_for(self, sampling), continues_prompt=True))

    def _prompt_ids(self, prompt: Prompt, special: bool) -> list[int]:
        if isinstance(prompt, str):
            prompt = self.tokenizer._encode_prompt(prompt, special, self.plan.context)
        return self._checked(prompt)

    def _answer(self, messages: Messages, keywords: Mapping[str, Any], keeps_thinking: bool = False) -> Call:
        of_turn = {name: keywords[name] for name in TURN_KEYWORDS if keywords.get(name) is not None}
        sampling = sampling_for(self, {name: keywords[name] for name in keywords if name not in TURN_KEYWORDS})
        turn = prepare_turn(self.tokenizer, messages, sampling, context=self.plan.context, **of_turn)
        is_parsed = of_turn.keys() - {"parse_special", "continue_final_message"} and not keeps_thinking
        if is_parsed or turn.sampling.lark is not None:
            return Call(Request(turn.prompt, turn.sampling, turn.reply.is_begun), turn.parser())
        # The text is all that the model writes, its thinking included.
        request = Request(turn.prompt, replace(turn.sampling, shown_tokens=()), turn.reply.is_begun)
        return Call(request, reasoning_in=partial(turn.reasoning_in, self.tokenizer))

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

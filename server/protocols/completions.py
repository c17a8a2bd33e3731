"""/v1/completions"""

import codecs
import reprlib
from collections.abc import Sequence
from typing import Any

from ...engine.batching.generation import Piece, Reply, Request
from ...engine.chat_turn import TokenLogprobs, with_response_format
from ..encoding import Json, inside
from ..fields.schemas import CompletionFields
from ..jobs import Job
from ..refusals import ApiError
from ..service import Service
from .choices import Choice, ChoicesJob, check_choices, finite, repeated


def completion_job(service: Service, fields: CompletionFields) -> Job:
    tokenizer = service.llm.tokenizer
    scores = fields.echo and fields.logprobs is not None
    prompts = _prompts(fields.prompt)
    check_choices(len(prompts), fields.n)
    sampling = with_response_format(service.sampling(fields), fields.response_format)
    choices: list[Choice] = []
    for prompt in prompts:
        ids = service.llm._prompt_ids(prompt, fields.parse_special)
        echo = (prompt if isinstance(prompt, str) else tokenizer.decode(ids)) if fields.echo else ""
        request = Request(ids, sampling, True, fields.logprobs, scores, fields.cache_prompt, lora=fields.adapters())
        spelled = [tokenizer._vocabulary.token_bytes(token) for token in ids] if scores else []
        choices += [_TextChoice(each, echo, spelled) for each in repeated(request, fields.n)]
    return ChoicesJob("cmpl-", "text_completion", service.name, fields, choices)


def _prompts(given: Any) -> list[Any]:
    several = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts: list[Any] = given if several else [given]
    if not all(isinstance(prompt, str | list) for prompt in prompts):
        message = f"prompt is {reprlib.repr(given)}; it must be a text, a list of token ids, or a list of those."
        raise ApiError(400, message, code="invalid_value", param="prompt")
    return prompts


class _TextChoice(Choice):
    def __init__(self, request: Request, echo: str, spelled: Sequence[bytes]) -> None:
        """`spelled` has the bytes of the prompt's tokens, if they are scored."""
        super().__init__(request)
        self._echo, self._utf8 = echo, codecs.getincrementaldecoder("utf-8")("replace")
        # A start token, or a space that the tokenizer put first, is no part of the text.
        self._offset = len(echo) - len(b"".join(spelled).decode(errors="replace")) if spelled else 0
        self._first: dict[str, list[Any]] | None = None
        if spelled:  # nothing comes before the first token, so it has no probability
            unscored = {"token_logprobs": [None], "top_logprobs": [None]}
            self._first = self.logprobs_of([TokenLogprobs(request.prompt[0], spelled[0], 0.0)]) | unscored
            self._kept = {name: [inside(items)] for name, items in self._first.items()}

    def opening(self) -> list[Json]:
        entry = {"text": self._echo, "logprobs": self._first, "finish_reason": None}
        return [entry] if self._echo or self._first else []

    def middle(self, piece: Piece) -> list[Json]:
        if not piece.text and not piece.logprobs:
            return []
        return [{"text": piece.text, "logprobs": self._logprobs(piece), "finish_reason": None}]

    def closing(self, reply: Reply) -> list[Json]:
        return [{"text": "", "logprobs": None, "finish_reason": reply.finish_reason}]

    def whole(self, reply: Reply) -> Json:
        text = self._echo + reply.text
        return {"text": text, "logprobs": self._kept_logprobs(), "finish_reason": reply.finish_reason}

    def logprobs_of(self, tokens: Sequence[TokenLogprobs]) -> dict[str, list[Any]]:
        offsets = []
        for token in tokens:
            offsets.append(max(self._offset, 0))
            self._offset += len(self._utf8.decode(token.bytes))
        return {
            "tokens": [_name(token) for token in tokens],
            "token_logprobs": [finite(token.logprob) for token in tokens],
            "top_logprobs": [{_name(each): finite(each.logprob) for each in (*token.top, token)} for token in tokens],
            "text_offset": offsets,
        }


def _name(token: TokenLogprobs) -> str:
    """Names are keys here, so parts of characters must not all be U+FFFD."""
    spelling: bytes = token.bytes
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

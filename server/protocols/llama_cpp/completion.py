"""/completion and /infill"""

import reprlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from ....engine.batching.generation import Piece, Reply, Request, Timings
from ....engine.chat_turn import TokenLogprobs, with_response_format
from ....engine.code_completion import Gap, LineLimits, infill_prompt
from ....engine.llm import LLM
from ...encoding import Json, LongList, inside
from ...jobs import Job, timings_json
from ...protocol import Protocol
from ...refusals import ApiError
from ...service import Service
from ..choices import check_choices, finite, repeated
from .fields import InfillFields, NativeFields, PromptFields
from .props import generation_settings

LLAMA_CPP = Protocol()
_NO_SLOT = -1


def completion_job(service: Service, fields: PromptFields) -> Job:
    given = fields.prompt
    is_several = isinstance(given, list) and given and not any(isinstance(part, int) for part in given)
    check_choices(len(given) if is_several else 1, fields.n * fields.n_cmpl)
    prompts = [_ids(service.llm, prompt, fields.parse_special) for prompt in (given if is_several else [given])]
    return _CompletionJob(service, fields, prompts)


def infill_job(service: Service, fields: InfillFields) -> Job:
    llm, context = service.llm, service.llm.plan.context
    check_choices(1, fields.n * fields.n_cmpl)
    others = [(each.filename, each.text) for each in fields.input_extra]
    gap, longest = (
        Gap(fields.input_prefix, fields.input_suffix, fields.prompt, others),
        service.sampling(fields).max_tokens,
    )
    reply_tokens = min(context if longest is None else longest, context // 4)
    prompt, is_cut = infill_prompt(llm.tokenizer, gap, context, reply_tokens, service.settings.spm_infill)
    return _CompletionJob(service, fields, [prompt], is_cut)


def _ids(llm: LLM, prompt: Any, special: bool) -> list[int]:
    if not isinstance(prompt, str | list):
        rule = "a text, a list of token ids and texts, or a list of those"
        raise ApiError(
            400, f"prompt is {reprlib.repr(prompt)}; it must be {rule}.", code="invalid_value", param="prompt"
        )
    if isinstance(prompt, str):
        return llm._prompt_ids(prompt, special)
    ids: list[Any] = []
    for is_text, parts in groupby(prompt[: llm.plan.context + 1], lambda part: isinstance(part, str)):
        if is_text:
            found = llm.tokenizer._encode_prompt("".join(parts), special, llm.plan.context)
            ids += found[1:] if ids and llm.tokenizer.adds_bos else found
        else:
            ids += parts
        if len(ids) > llm.plan.context:
            break
    return llm._checked(iter(ids))


class _CompletionJob(Job):
    def __init__(self, service: Service, fields: NativeFields, prompts: list[list[int]], is_cut: bool = False) -> None:
        llm, count = service.llm, fields.n * fields.n_cmpl
        sampling = fields.chained(with_response_format(service.sampling(fields), fields.response_format), llm.tokenizer)
        limits = LineLimits(max(fields.n_indent, 0), max(fields.t_max_predict_ms, 0) / 1000)
        top = fields.n_probs or None
        request = Request((), sampling, True, top, False, fields.cache_prompt, limits, lora=fields.adapters())
        requests = [each for prompt in prompts for each in repeated(replace(request, prompt=prompt), count)]
        super().__init__(requests, fields.stream)
        self._fields, self._is_cut, self._context = fields, is_cut, llm.plan.context
        self._about = {"model": service.name, "generation_settings": generation_settings(sampling)}
        self._texts = [text for text in map(llm.tokenizer.decode, prompts) for _ in range(count)]
        self._probabilities: list[list[bytes]] = [[] for _ in requests]

    def events(self, index: int, heard: Piece | Reply) -> list[Json]:
        if isinstance(heard, Reply):
            return [self._chosen(self._last(index, heard) | {"content": "", "tokens": []})]
        event = self._part(index, heard.text, heard.tokens, heard.timings)
        if self._fields.timings_per_token:
            event["timings"] = timings_json(heard.timings)
        if heard.logprobs:
            event["completion_probabilities"] = list(map(_probabilities, heard.logprobs))
        return [event]

    def keep(self, index: int, piece: Piece) -> None:
        if piece.logprobs:
            self._probabilities[index].append(inside(list(map(_probabilities, piece.logprobs))))

    def whole(self, replies: Sequence[Reply]) -> Json | list[Json]:
        results = []
        for index, reply in enumerate(replies):
            kept = self._probabilities[index]
            results.append(
                self._chosen(self._last(index, reply) | ({"completion_probabilities": LongList(kept)} if kept else {}))
            )
        return results if len(results) > 1 else results[0]

    def _part(self, index: int, text: str, tokens: list[int], timings: Timings) -> Json:
        counts = {"tokens_predicted": timings.sampled_tokens, "tokens_evaluated": len(self.requests[index].prompt)}
        return {"index": index, "content": text, "tokens": tokens, "stop": False, "id_slot": _NO_SLOT, **counts}

    def _last(self, index: int, reply: Reply) -> Json:
        length, is_limit = reply.prompt_tokens + len(reply.tokens), reply.finish_reason == "length"
        return self._part(
            index, reply.text, reply.tokens if self._fields.return_tokens else [], reply._notes.timings
        ) | {
            **self._about,
            "stop": True,
            "prompt": self._texts[index],
            "has_new_line": "\n" in reply.text,
            "truncated": self._is_cut or (is_limit and length > self._context),
            "stop_type": "limit" if is_limit else "eos" if reply._notes.stop_string is None else "word",
            "stopping_word": reply._notes.stop_string or "",
            "tokens_cached": reply.prompt_tokens + max(reply._notes.timings.sampled_tokens - 1, 0),
            "timings": timings_json(reply._notes.timings),
        }

    def _chosen(self, result: Json) -> Json:
        """Only the `response_fields`, each under its whole path."""
        found = {}
        for path in self._fields.response_fields:
            value: Any = result
            for key in path.split("/"):
                value = value.get(key) if isinstance(value, dict) else None
            if value is not None:
                found[path] = value
        return found if self._fields.response_fields else result


def _probabilities(token: TokenLogprobs) -> Json:
    entry = {"id": token.token, "token": token.text, "bytes": list(token.bytes), "logprob": finite(token.logprob)}
    return entry | {"top_logprobs": list(map(_probabilities, token.top))} if token.top else entry

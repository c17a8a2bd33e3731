"""/tokenize and /detokenize, in llama.cpp's shapes. The work is done while the result is encoded."""

from functools import cache
from itertools import chain

from ...encoding import Json, LongList, LongText, inside, json_bytes
from ...fields.schemas import DetokenizeFields, TokenizeFields
from ...models.abilities import GENERATION
from ...service import Service


def tokenize(service: Service, fields: TokenizeFields) -> Json:
    tokenizer = service.llm.tokenizer
    runs = tokenizer._runs(fields.content, fields.add_special and tokenizer.adds_bos, fields.parse_special)
    if fields.add_special and service.llm._purpose != GENERATION:  # such a model's texts are closed too, as by [SEP]
        ((framing, _),) = tokenizer._encode_inputs([""], None)
        runs = chain(runs, [list(framing[tokenizer.adds_bos :])])
    if not fields.with_pieces:
        return {"tokens": LongList(map(inside, runs))}

    @cache
    def entry(token: int) -> bytes:
        return json_bytes({"id": token, "piece": _piece(tokenizer._vocabulary.token_bytes(token))})

    return {"tokens": LongList(b",".join(map(entry, run)) for run in runs)}


def detokenize(service: Service, fields: DetokenizeFields) -> Json:
    return {"content": LongText(service.llm.tokenizer._decode_runs(fields.tokens))}


def _piece(spelling: bytes) -> str | list[int]:
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return list(spelling)

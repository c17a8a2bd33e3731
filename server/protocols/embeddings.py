"""/v1/embeddings, as OpenAI has it, and /v1/rerank, as llama.cpp has it."""

import base64
from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, field_validator

from ..encoding import Json, LongList, json_bytes
from ..fields.schemas import Fields, Whole
from ..jobs import Computation, Computed
from ..refusals import ApiError
from ..service import Service
from ..settings import MOST_QUERY_CHARACTERS, MOST_TEXTS


class _TextsFields(Fields):
    model: str | None = None
    keep_alive: Any = None
    truncate: bool = False


class EmbeddingFields(_TextsFields):
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[Whole, Field(ge=1)] | None = None
    prompt_name: Annotated[str, Field(max_length=256)] | None = None
    embd_normalize: Literal[-1, 2] = 2
    """llama.cpp's: the order of the norm, or -1 for none."""

    @field_validator("input")
    @classmethod
    def _as_a_list(cls, given: Any) -> list[Any]:
        texts = given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
        if len(texts) > MOST_TEXTS:
            raise ValueError(f"it must have at most {MOST_TEXTS} texts, and has {len(texts)}")
        if not all(isinstance(text, str) or _are_ids(text) for text in texts):
            raise ValueError("it must be a text, a list of one or more token ids, or a list of those")
        return texts


class RerankFields(_TextsFields):
    query: str
    documents: Any = None
    top_n: Annotated[Whole, Field(ge=0)] | None = None
    return_documents: bool = False
    # With these, request and result have the shapes of Text Embeddings Inference.
    texts: Any = None
    return_text: bool = False

    @field_validator("documents", "texts")
    @classmethod
    def _as_texts(cls, given: Any) -> list[str]:
        if not isinstance(given, list) or not 1 <= len(given) <= MOST_TEXTS:
            raise ValueError(f"it must be a list of 1 to {MOST_TEXTS} texts")
        texts = [each["text"] if isinstance(each, dict) and each.keys() == {"text"} else each for each in given]
        if not all(isinstance(text, str) for text in texts):
            raise ValueError('each item must be a text, or {"text": "…"}')
        return texts


def embeddings(service: Service, fields: EmbeddingFields) -> Computation:
    def compute(progress: Callable[[int], object]) -> Computed:
        vectors, tokens = service.llm._embed(
            fields.input,
            dimensions=fields.dimensions,
            normalize=fields.embd_normalize == 2,
            truncate=fields.truncate,
            prompt_name=fields.prompt_name,
            progress=progress,
        )
        as_text = fields.encoding_format == "base64"
        data = (
            json_bytes(
                {"object": "embedding", "index": index, "embedding": _base64(vector) if as_text else vector.tolist()}
            )
            for index, vector in enumerate(vectors)
        )
        return Computed(_listing(service, tokens) | {"data": LongList(data)}, len(vectors), tokens)

    return Computation(compute)


def rerank(service: Service, fields: RerankFields) -> Computation:
    if (fields.documents is None) == (fields.texts is None):
        message = "The request needs either the field documents or the field texts."
        raise ApiError(400, message, code="missing_required_parameter", param="documents")
    texts = fields.documents or fields.texts
    if len(fields.query) > (longest := MOST_QUERY_CHARACTERS // len(texts)):
        message = f"With {len(texts)} documents, the query may have {longest} characters. Shorten it, or send fewer."
        raise ApiError(400, message, code="invalid_value", param="query")

    def entry(index: int, score: float) -> Json:
        shown = {"text": texts[index]} if fields.return_documents or fields.return_text else {}
        if fields.texts:
            return {"index": index, "score": score, **shown}
        return {"index": index, "relevance_score": score, **({"document": shown} if shown else {})}

    def compute(progress: Callable[[int], object]) -> Computed:
        scores, tokens = service.llm._rerank(fields.query, texts, truncate=fields.truncate, progress=progress)
        best_first = np.argsort(-scores, kind="stable")[: fields.top_n]
        results = [entry(int(index), float(scores[index])) for index in best_first]
        whole = results if fields.texts else _listing(service, tokens) | {"results": results}
        return Computed(whole, len(texts), tokens)

    return Computation(compute)


def _are_ids(given: Any) -> bool:
    return isinstance(given, list) and bool(given) and all(type(token) is int for token in given)


def _listing(service: Service, tokens: int) -> Json:
    return {"object": "list", "model": service.name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}


def _base64(vector: NDArray[np.float32]) -> str:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()

"""What an embedder does around its layers. All of it is in GGUF's keys, so that `quantize` loses none."""

from collections.abc import Mapping
from typing import Literal, Self

from ...graph.record import record
from ...models.common.settings import Settings

POOLING, RANK = "pooling_type", 4
POOLINGS = {1: "mean", 2: "cls", 3: "last"}
LABELS, YES_AND_NO = "classifier.output_labels", ["yes", "no"]
RERANK_TEMPLATE = "tokenizer.chat_template.rerank"
"""With `{query}` and `{document}`. Unlike the other keys, it has no architecture before it."""
# llama.cpp has no keys for these.
MAX_LENGTH, DIMENSIONS, LOWER_CASE = "embedding.max_length", "embedding.dimensions", "embedding.lower_case"
PROMPT_NAMES, PROMPTS, DEFAULT_PROMPT = "embedding.prompt_names", "embedding.prompts", "embedding.default_prompt"
POOLS_PROMPT, DENSE_ACTIVATIONS = "embedding.pools_prompt", "embedding.dense_activations"


@record
class Recipe:
    purpose: Literal["embedding", "reranking"]
    pooling: str
    causal: bool
    prompts: Mapping[str, str]
    default_prompt: str | None
    pools_prompt: bool
    lower_case: bool
    dimensions: int | None
    template: str | None

    @classmethod
    def read(cls, keys: Settings, pooling: str | None, *, encoder: bool, has_classifier: bool) -> Self:
        """`pooling` is the user's, and makes an embedder of any model."""
        causal = keys.flag("attention.causal", True) and not encoder
        stated = keys.integer(POOLING, 0, lowest=0, highest=RANK)
        ranks = not pooling and (stated == RANK or (has_classifier and not stated))
        if ranks:
            stated = keys.integer("classifier.pooling_type", 3 if causal else 2, highest=3)
        names, prompts = _texts(keys, PROMPT_NAMES), _texts(keys, PROMPTS)
        if len(names) != len(prompts):
            keys.refuse(PROMPTS, f"a text for each of {len(names)} names")
        if DEFAULT_PROMPT in keys and keys.get(DEFAULT_PROMPT) not in names:
            keys.refuse(DEFAULT_PROMPT, f"one of {names}")
        template = keys.get(RERANK_TEMPLATE) if ranks else None
        if template is not None and not (
            isinstance(template, str) and "{query}" in template and "{document}" in template
        ):
            keys.refuse(RERANK_TEMPLATE, "a text with {query} and {document}")
        return cls(
            "reranking" if ranks else "embedding",
            pooling or POOLINGS.get(stated, "last" if causal else "mean"),
            causal,
            dict(zip(names, prompts, strict=True)),
            keys.get(DEFAULT_PROMPT),
            keys.flag(POOLS_PROMPT, True),
            keys.flag(LOWER_CASE, False),
            keys.integer(DIMENSIONS, 0, lowest=0) or None,
            template,
        )


def _texts(keys: Settings, key: str) -> list[str]:
    texts = keys.get(key, [])
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        keys.refuse(key, "a list of texts")
    return texts

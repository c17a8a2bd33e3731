import pytest
from tiny_embedders import TEXTS, embedder, expected_vectors
from tiny_gguf import planned_memory
from tiny_models import quick_for

import seamline
from seamline.benchmarks.embedding import lowest_cosine


@pytest.mark.parametrize("name", quick_for(("bert", "gemma3_text", "qwen3"), "gemma3_text"))
def test_an_embedder_matches_sentence_transformers(name, card):
    texts = TEXTS[1::2]
    with seamline.load(embedder(name), devices=card, batch=32, strict=True) as llm:
        assert llm.memory() == planned_memory(llm.plan)
        assert lowest_cosine(llm.embed(texts), expected_vectors(embedder(name), texts)) > 0.9999

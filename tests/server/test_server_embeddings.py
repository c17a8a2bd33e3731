"""An embedder, a reranker and a chat model with adapters, in one server."""

import json

import numpy as np
import pytest
from server_support import CHAT, COMPLETE, PRINTABLE, refusal, started, until, user
from tiny_adapters import random_adapter
from tiny_embedders import TEXTS, embedder, expected_scores, expected_vectors, reranker

import seamline

EMBED, RERANK = "/v1/embeddings", "/v1/rerank"
SLOW_SEVENS = """
import time
from seamline.engine.embedding.packing import Packer
run = Packer.run
Packer.run = lambda self, texts, *rest: time.sleep(0.1 * (texts[0].ids == [7] * 10)) or run(self, texts, *rest)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("search")
    for seed, name in enumerate(("first.gguf", "second.gguf")):
        random_adapter(tiny, folder / name, seed=seed)
    return folder


@pytest.fixture(scope="module")
def mixed(folder, tiny, template):
    tables = {
        "chat": {"model": tiny, "chat_template_file": template, "lora": "first.gguf", "lora_scaled": "second.gguf:0"},
        "embedder": {"model": embedder("bert"), "precision": "high"},
        "reranker": {"model": reranker("bert"), "precision": "high"},
        "slow": {"model": tiny, "pooling": "mean", "context": 16, "batch": 16},
    }
    lines = [
        line
        for name, table in tables.items()
        for line in (f"[models.{name}]", *(f"{key} = {json.dumps(value, default=str)}" for key, value in table.items()))
    ]
    (folder / "models.toml").write_text("\n".join(lines))
    with started("--config", folder / "models.toml", "-t", 1, "-c", 512, "--vision", prelude=SLOW_SEVENS) as running:
        yield running


def test_openais_client_gets_the_vectors_of_sentence_transformers(mixed):
    create, expected = mixed.openai().embeddings.create, expected_vectors(embedder("bert"), normalize_embeddings=True)
    packed, spelled = (create(model="embedder", input=TEXTS, **each) for each in ({}, {"encoding_format": "float"}))
    assert packed == spelled and [each.index for each in packed.data] == [0, 1, 2, 3]
    np.testing.assert_allclose([each.embedding for each in packed.data], expected, atol=3e-3)

    ids = mixed.ok("/tokenize", model="embedder", content=TEXTS[1], add_special=True)["tokens"]
    by_text, by_ids = (create(model="embedder", input=each, dimensions=8) for each in (TEXTS[1], ids))
    assert by_text == by_ids and by_text.usage.prompt_tokens == by_text.usage.total_tokens == len(ids) == 4
    np.testing.assert_allclose(by_ids.data[0].embedding, expected[1, :8] / np.linalg.norm(expected[1, :8]), atol=1e-2)
    assert mixed.ok(EMBED, model="embedder", input="a " * 300, truncate=True)["usage"]["total_tokens"] == 128


def test_a_ranking_has_the_scores_of_a_cross_encoder_best_first(mixed):
    expected = expected_scores(reranker("bert"), "a river", TEXTS)
    asked, order = {"model": "reranker", "query": "a river"}, np.argsort(-expected).tolist()
    results = mixed.ok(RERANK, **asked, documents=TEXTS)["results"]
    assert [each["index"] for each in results] == order
    np.testing.assert_allclose([each["relevance_score"] for each in results], expected[order], atol=0.02)
    for route in ("/rerank", "/reranking", "/v1/reranking"):
        assert mixed.ok(route, **asked, documents=[{"text": text} for text in TEXTS], top_n=2)["results"] == results[:2]
    best = {"index": order[0], "score": results[0]["relevance_score"], "text": TEXTS[order[0]]}
    assert mixed.ok(RERANK, **asked, texts=TEXTS, return_text=True, top_n=1) == [best]


@pytest.mark.parametrize(
    ("route", "fields", "message"),
    [
        (EMBED, {"input": ["a", "a " * 300]}, "Text 1 has 302 tokens, but the limit is 128"),
        (EMBED, {"input": []}, "input is []"),
        (EMBED, {"input": [1, True]}, "token ids"),
        (EMBED, {"input": [[5], [1 << 70]]}, "no token id"),
        (EMBED, {"input": ["a"] * 4097}, "at most 4096"),
        (EMBED, {"input": "a", "dimensions": 65}, "from 1 to 64"),
        (EMBED, {"input": "a", "lora": [{"id": 0, "scale": 1}]}, "does not support lora"),
        (EMBED, {"input": "a", "model": "chat"}, "chat is a model for generating text, not for embeddings"),
        (CHAT, {"messages": user("a"), "stream": True}, "Call /v1/embeddings"),
        ("/completion", {"prompt": "a", "model": "reranker"}, "Call /v1/rerank"),
        (RERANK, {"query": "a", "documents": ["b"]}, "embedder is a model for embeddings, not for reranking"),
        (RERANK, {"query": "a", "model": "reranker"}, "documents"),
        (RERANK, {"query": "a", "documents": [1], "model": "reranker"}, "each item must be a text"),
        (RERANK, {"query": "a" * 9000, "documents": [""] * 1000, "model": "reranker"}, "8388 characters"),
        (COMPLETE, {"prompt": "a", "model": "chat", "lora": ["first.gguf"]}, "lora.0"),
        (COMPLETE, {"prompt": "a", "model": "chat", "lora": [{"path": "first.gguf", "scale": 1}]}, "lora.0.id"),
        (COMPLETE, {"prompt": "a", "model": "chat", "lora": [{"id": 2, "scale": 1}]}, "not among the 2 loaded"),
    ],
    ids=range(17),
)
def test_refusals(mixed, route, fields, message):
    status, _, said = refusal(mixed.post(route, **{"model": "embedder"} | fields))
    assert status == 400 and message in said


def test_a_decoder_that_embeds_also_completes_text_if_it_is_the_only_model():
    with started(embedder("qwen3", tie_word_embeddings=True), "-t", 1) as alone:
        assert alone.post(EMBED, input="Hi").status_code == 200
        reply = alone.post(COMPLETE, prompt="Hi", max_tokens=2, ignore_eos=True)
        assert reply.json()["usage"]["completion_tokens"] == 2


def test_the_other_routes_cope_with_an_embedder(mixed):
    before = mixed.metric("embedded_tokens_total")
    tokens = mixed.ok(EMBED, model="embedder", input="a")["usage"]["total_tokens"]
    assert mixed.metric("embedded_tokens_total") == before + tokens
    for route in ("/props?model=embedder", "/v1/models/embedder"):
        assert mixed.http.get(route).json()["purpose"] == "embedding"
    assert mixed.http.get("/plan?model=embedder").json()["fits"]
    assert "embedder" in [model["id"] for model in mixed.http.get("/memory").json()["models"]]
    assert mixed.http.get("/lora-adapters?model=embedder").json() == []


def test_long_requests_hold_nobody_up_and_end_when_their_clients_leave(mixed):
    """Each would take minutes. There are as many as the threads for them."""
    endless = {"model": "slow", "input": [[7] * 10] * 4000}
    assert mixed.ok(EMBED, model="slow", input="a")
    connections = [mixed.begin(EMBED, **endless) for _ in range(2)]
    until(lambda: any(model["requests"] == 2 for model in mixed.http.get("/memory").json()["models"]))
    assert mixed.ok(EMBED, model="slow", input="a") and mixed.ok(COMPLETE, model="chat", prompt="a", max_tokens=1)
    for connection in connections:
        connection.close()
    assert mixed.ok(EMBED, model="slow", input="a" * (1 << 15), truncate=True)
    assert mixed.metric("requests_total", route=EMBED, status="499") == 2


def test_every_route_takes_a_requests_adapters(mixed, folder, tiny, template):
    assert mixed.http.get("/lora-adapters?model=chat").json() == [
        {"id": 0, "path": "first.gguf", "scale": 1},
        {"id": 1, "path": "second.gguf", "scale": 0},
    ]
    sampling, replies = {"temperature": 0, "max_tokens": 12}, set()
    for lora, loaded in ((None, ["first.gguf"]), ([], []), ([{"id": 1, "scale": 2}], ["second.gguf"])):
        scaled = [(folder / name, 2 if lora else 1) for name in loaded]
        with seamline.load(tiny, chat_template_file=template, threads=1, lora=scaled) as llm:
            bias = {int(token): -np.inf for token in PRINTABLE}
            answer = llm.chat(user("Hi"), logit_bias=bias, **sampling).text
            more = llm.generate("Hi", logit_bias=bias, **sampling).text
        asked = {"model": "chat", "lora": lora, "logit_bias": PRINTABLE, **sampling}
        assert mixed.ok(CHAT, messages=user("Hi"), **asked)["choices"][0]["message"]["content"] == answer
        assert mixed.ok("/v1/messages", messages=user("Hi"), **asked)["content"][0]["text"] == answer
        response = mixed.ok("/v1/responses", input="Hi", max_output_tokens=12, **asked)
        assert response["output"][0]["content"][0]["text"] == answer
        assert mixed.ok(COMPLETE, prompt="Hi", **asked)["choices"][0]["text"] == more
        assert mixed.ok("/completion", prompt="Hi", **asked)["content"] == more
        replies.add((answer, more))
    assert len(replies) == 3

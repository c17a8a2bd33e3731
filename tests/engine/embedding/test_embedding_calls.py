"""Packing, refusals, threads and the commands, on embedders."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from model_edits import edited_checkpoint
from tiny_embedders import TEXTS, embedder, reranker, write_json, write_modules
from tiny_models import checkpoint

import seamline
from seamline import ContextFullError, ModelFileError, NumericsError, OptionError, SeamlineError, UnsupportedError
from seamline.benchmarks.embedding import lowest_cosine
from seamline.cli.main import execute
from seamline.engine.embedding.model import EmbeddingModel
from seamline.formats import open_model
from seamline.options import Options

IDS = [np.random.default_rng(length).integers(6, 300, length).tolist() for length in (1, 128, 7, 33, 1, 1, 64, 17, 90)]


@pytest.fixture(scope="module")
def llm():
    with seamline.load(embedder("nomic_bert"), devices="cpu") as loaded:
        yield loaded


@pytest.mark.parametrize(("name", "quantize"), [("bert", None), ("gemma3_text", "q8_0"), ("qwen3", "q8_0")])
def test_a_vectors_bits_depend_on_nothing_but_its_text(name, quantize):
    with seamline.load(embedder(name), devices="cpu", quantize=quantize, threads=2) as llm:
        together = llm.embed(IDS)
        np.testing.assert_array_equal(llm.embed(IDS[::-1])[::-1], together)
    with seamline.load(embedder(name), devices="cpu", quantize=quantize, threads=1, batch=16) as llm:
        np.testing.assert_array_equal(np.concatenate([llm.embed([ids]) for ids in IDS]), together)
        np.testing.assert_array_equal(llm.embed(IDS), together)


def test_steps_are_packed_without_padding(llm):
    done = []
    _, tokens = llm._embed([[9] * 100] * 11 + [[9]] * 300, progress=done.append)
    assert tokens == 1400 and done == [5, 5, 128, 128, 45]


def test_dimensions_cut_a_vector_before_it_is_normalised(llm):
    whole = llm.embed(TEXTS, normalize=False)
    np.testing.assert_array_equal(llm.embed(TEXTS, 10, normalize=False), whole[:, :10])
    np.testing.assert_allclose(
        llm.embed(TEXTS, 10), whole[:, :10] / np.linalg.norm(whole[:, :10], axis=1)[:, None], 1e-5
    )
    assert llm.embed([]).shape == (0, 64) and llm.embed(iter([""])).dtype == np.float32


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"texts": ["a", "a " * 200]}, ContextFullError, "Text 1 has 202 tokens, but the limit is 128"),
        ({"texts": "one"}, OptionError, "must be a list"),
        ({"texts": ["a", None]}, OptionError, "Text 1 is None"),
        ({"texts": [[384]]}, OptionError, "no token id"),
        ({"texts": [[-1]]}, OptionError, "no token id"),
        ({"texts": [[]]}, OptionError, "Text 0 has no tokens"),
        ({"texts": ["a", "\ud800"]}, OptionError, "Text 1 holds the lone surrogate"),
        ({"texts": ["a"], "dimensions": 65}, OptionError, "from 1 to 64"),
        ({"texts": ["a"], "prompt_name": "query"}, OptionError, "no prompt named 'query'"),
        ({"texts": ["a"], "truncate": "yes"}, OptionError, "truncate"),
    ],
)
def test_bad_arguments_are_named(llm, arguments, error, words):
    with pytest.raises(error, match=words):
        llm.embed(**arguments)


def test_a_wrong_use_says_what_the_model_is_for(llm):
    chat = [{"role": "user", "content": "Hi"}]
    uses = (lambda: llm.chat(chat), lambda: llm.generate("a"), lambda: llm.stream(chat), lambda: llm.logits([1]))
    for use in (*uses, lambda: llm.rerank("a", ["b"]), lambda: llm.generate_many([])):
        with pytest.raises(UnsupportedError, match="is a model for embedding"):
            use()
    with seamline.load(reranker("bert"), devices="reference") as other:
        with pytest.raises(UnsupportedError, match="is a model for reranking"):
            other.embed(["a"])
        with pytest.raises(ContextFullError, match="Document 1, with the query, has 204 tokens, but the limit is 160"):
            other.rerank("a", ["b", "b " * 200])
        assert other.rerank("a", ["b " * 200], truncate=True).shape == (1,)


def test_the_text_that_is_not_finite_is_named(tmp_path):
    def poison(tensors):
        tensors["embeddings.word_embeddings.weight"][77] = np.nan

    folder = edited_checkpoint(embedder("roberta"), tmp_path / "model", tensors=poison)
    with seamline.load(folder, devices="cpu") as llm:
        with pytest.raises(NumericsError, match="Text 2 gives"):
            llm.embed([[9], [9, 10], [9, 77], [11]])
        assert np.isfinite(llm.embed([[9]])).all()


def test_threads_take_turns_and_close_ends_a_call():
    llm = seamline.load(embedder("nomic_bert"), devices="cpu", batch=32)
    expected = llm.embed(IDS)
    with ThreadPoolExecutor(4) as pool:
        for shift, vectors in enumerate(pool.map(lambda n: llm.embed(IDS[n:] + IDS[:n]), range(8))):
            np.testing.assert_array_equal(np.roll(vectors, shift, 0), expected)
    with pytest.raises(SeamlineError, match="closed"):
        llm._embed(IDS, progress=lambda _: llm.close())
    assert not any(llm.memory()["cpu"].values())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_of_an_idle_embedder_works(llm):
    expected = llm.embed(IDS)
    if not (child := os.fork()):
        try:
            os._exit(int(not np.array_equal(llm.embed(IDS), expected)))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("layers", [0, 1])
def test_layers_may_lie_on_the_host_and_on_a_card(llm, layers):
    with seamline.load(embedder("nomic_bert"), devices="sim,cpu", gpu_layers=layers) as split:
        for texts in (IDS, IDS[2:3]):
            assert lowest_cosine(split.embed(texts), llm.embed(texts)) > 0.9999


@pytest.mark.parametrize(
    ("file", "content", "error", "words"),
    [
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, UnsupportedError, "pools by"),
        ("1_Pooling/config.json", {"pooling_mode": ["mean", "cls"]}, UnsupportedError, "pools by"),
        ("1_Pooling/config.json", None, ModelFileError, "lacks 1_Pooling/config.json"),
        ("2_Dense/model.safetensors", None, ModelFileError, "lacks linear.weight"),
        ("2_Dense/config.json", {"activation_function": "mine.Tanh"}, UnsupportedError, "activation"),
        ("2_Dense/config.json", {"use_residual": True}, UnsupportedError, "use_residual"),
        ("modules.json", [{"type": "mine.Pooling", "path": ""}], UnsupportedError, "mine.Pooling"),
        ("modules.json", [{"type": "a", "path": "../b"}], ModelFileError, "inside the folder"),
        ("modules.json", {}, ModelFileError, "must be a list"),
        ("sentence_bert_config.json", {"model_args": {"variant": "fp16"}}, UnsupportedError, "variant"),
        ("tokenizer_config.json", {"truncation_side": "left"}, UnsupportedError, "truncation_side"),
        ("sentence_bert_config.json", {"query_length": 8}, UnsupportedError, "query_length"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, UnsupportedError, "chat template"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, ModelFileError, "default_prompt"),
    ],
)
def test_what_a_folder_asks_and_cannot_get_is_refused(file, content, error, words, tmp_path):
    folder = shutil.copytree(embedder("xlm-roberta"), tmp_path / "model")
    (folder / file).unlink() if content is None else write_json(folder / file, content)
    with pytest.raises(error, match=words):
        seamline.plan(folder, devices="cpu")


_KEYS = (
    "prompts default_prompt_name truncate_dim max_seq_length do_lower_case modality_config message processing_kwargs "
)
_KEYS += "pooling_mode include_prompt in_features out_features bias activation_function type path"
_JSON = st.recursive(
    st.sampled_from([None, True, 0, -1, 64, 2**70, 0.5, "", "mean", "1_Pooling", "sentence_transformers.Transformer"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(_KEYS.split()), inner, max_size=3),
    max_leaves=4,
)
_FILES = ["modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"]
_FILES += ["1_Pooling/config.json", "2_Dense/config.json"]


@settings(max_examples=150)
@given(st.sampled_from(_FILES), st.sampled_from(_KEYS.split()), _JSON)
def test_any_value_in_a_folders_files_is_read_or_refused(name, key, value):
    file = open_model(embedder("xlm-roberta"))
    own = json.loads(file.read_text(name) or "{}")
    text = json.dumps([own[0], own[1] | {key: value}, own[2]] if name == "modules.json" else own | {key: value})
    changed = replace(file, read_text=lambda asked: text if asked == name else file.read_text(asked))
    with suppress(SeamlineError):
        model = EmbeddingModel(changed, Options())
        model.check()
        assert model.workload().default_context > 0


def test_models_that_cannot_embed_or_rerank_are_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="recurrent"):
        seamline.plan(checkpoint("lfm2"), pooling="mean")
    with pytest.raises(UnsupportedError, match="classifier with 3 labels"):
        seamline.plan(reranker("bert", num_labels=3))
    with pytest.raises(UnsupportedError, match="use_bidirectional_attention"):
        seamline.plan(embedder("qwen3", use_bidirectional_attention=True))
    with pytest.raises(UnsupportedError, match="any --pooling but none"):
        seamline.plan(embedder("bert"), pooling="none")
    with pytest.raises(OptionError, match="only 158 positions"):
        seamline.plan(embedder("roberta"), context=159)
    with pytest.raises(UnsupportedError, match="across ranks"):
        seamline.plan(embedder("bert"), devices="rank0/cpu,rank1/cpu")
    folder = shutil.copytree(embedder("xlm-roberta"), tmp_path / "model")
    write_modules(folder, {"": "Transformer", "1_Pooling": "Pooling", "3_Normalize": "Normalize", "2_Dense": "Dense"})
    with pytest.raises(UnsupportedError, match="has the modules"):
        seamline.plan(folder)


def test_quantize_warns_of_dense_layers_that_llama_cpp_cannot_apply(tmp_path, capsys):
    for name, warns in (("xlm-roberta", True), ("gemma3_text", False)):
        assert execute(["quantize", str(embedder(name)), str(tmp_path / f"{name}.gguf"), "f16"]) == 0
        assert ("cannot apply the dense layers" in capsys.readouterr().err) == warns


def test_the_plan_has_one_phase_no_cache_and_names_idle_options():
    plan = seamline.plan(embedder("bert"), devices="cpu", draft="lookup", cache_type_k="q8_0").to_dict()
    assert list(plan["phases"]) == ["prefill"] and plan["devices"][0]["cache"] == 0 and plan["context"] == 128
    assert "for embedding: up to 128 tokens give 64 numbers, by cls pooling" in plan["choices"]
    assert [warning.split()[0] for warning in plan["warnings"]] == ["draft", "cache_type_k"]


def test_every_command_works_or_says_what_the_model_is_for(tmp_path, capsys):
    model, text = str(embedder("nomic_bert")), tmp_path / "text.txt"
    text.write_text("The river was high. " * 50)
    for words in (
        ["plan"],
        ["plan", "--html", str(tmp_path / "plan.html")],
        ["graph"],
        ["check"],
        ["bench", "--profile"],
    ):
        assert execute([words[0], model, *words[1:]]) == 0, capsys.readouterr().err
    capsys.readouterr()
    assert execute(["bench", model, "--json", "-r", "1"]) == 0
    assert json.loads(capsys.readouterr().out)["decode_tps"] is None
    for words in (["run", "-p", "Hi"], ["perplexity", "-f", str(text)]):
        assert execute([words[0], model, *words[1:]]) != 0
        assert "is a model for embedding" in capsys.readouterr().err


def test_nodes_can_be_read_and_profiled(llm):
    normed = llm.read(IDS[2], "blk.1.layer_output_norm")["blk.1.layer_output_norm"]
    np.testing.assert_allclose(normed.mean(0), llm.embed(IDS[2:3], normalize=False)[0], atol=1e-5)
    assert list(seamline.profile(llm, prompt=40, repeats=1).to_dict()["phases"]) == ["prefill"]

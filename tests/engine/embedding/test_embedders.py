"""Embedders and rerankers against sentence-transformers, transformers and llama.cpp."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from model_edits import edited_gguf
from tiny_embedders import EMBEDDERS, TEXTS, embedder, expected_scores, expected_vectors, reranker, write_json
from tiny_gguf import planned_memory
from tiny_models import TOKENS, checkpoint, ggufs_of, quick_for

import seamline
from seamline.benchmarks.embedding import llama_cpp_embed, lowest_cosine, model_folder, sentences
from seamline.cli.main import execute

pytestmark = pytest.mark.filterwarnings("error::seamline.SeamlineWarning", "ignore:llama.cpp cannot apply")
OLMO2 = {"vocab_size": 384, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "eos_token_id": 0}
QUERY = "How high was the river?"
MINI_LM, CROSS_ENCODER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
REAL = (MINI_LM, "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "intfloat/e5-small-v2")


def vectors_of(model, texts=TEXTS, devices="cpu", precision="high", **options):
    with seamline.load(model, devices=devices, precision=precision, strict=True, **options) as llm:
        assert llm.memory() == planned_memory(llm.plan)
        return llm.embed(texts, normalize=False)


def scores_of(model, documents=TEXTS, precision="high"):
    with seamline.load(model, devices="cpu", precision=precision, strict=True) as llm:
        return llm.rerank(QUERY, documents)


def written(folder, tmp_path, label="f32"):
    path = tmp_path / f"{label}.gguf"
    assert execute(["quantize", str(folder), str(path), label]) == 0
    return path


@pytest.fixture
def judge(tmp_path):
    """Qwen3-Reranker as first published: a chat model's folder, known by its name."""
    folder = shutil.copytree(
        reranker("qwen3", "AutoModelForCausalLM", vocab_size=388), tmp_path / "Qwen3-Reranker-tiny"
    )
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = (folder / "config.json").read_text()
    (folder / "config.json").write_text(config.replace('embeddings": 160', 'embeddings": 512'))
    return folder


def asked(document):
    """From the model's card."""
    return (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
        'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
        "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
        f"<Query>: {QUERY}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )


def verdicts(folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])
    rows = [model(**tokenizer(asked(text), return_tensors="pt")).logits[0, -1].detach() for text in TEXTS]
    return np.array([row[yes] - row[no] for row in rows])


@pytest.mark.parametrize("name", EMBEDDERS)
def test_vectors_match_from_a_folder_and_from_what_quantize_writes(name, tmp_path):
    expected = expected_vectors(folder := embedder(name))
    np.testing.assert_allclose(vectors_of(folder), expected, atol=2e-4)
    np.testing.assert_allclose(vectors_of(written(folder, tmp_path), devices="reference"), expected, atol=2e-4)
    for devices in ("cpu", "sim"):
        assert lowest_cosine(vectors_of(folder, devices=devices, precision="fast"), expected) > 0.9999


@pytest.mark.parametrize("name", ["bert", "xlm-roberta"])
def test_cross_encoders_match(name, tmp_path):
    expected = expected_scores(folder := reranker(name), QUERY, TEXTS)
    for model in (folder, written(folder, tmp_path)):
        np.testing.assert_allclose(scores_of(model), expected, atol=2e-4)


def test_a_decoder_reranks_by_its_logits_of_yes_and_no(judge, tmp_path):
    expected = verdicts(judge)
    for model in (judge, written(judge, tmp_path)):
        np.testing.assert_allclose(scores_of(model), expected, atol=5e-4)
    with seamline.load(judge, devices="reference", context=300) as llm:
        marker, (spelled, cut) = 2, llm._reader.pairs(QUERY, ["<|im_end|>", "river " * 999], truncate=True)
    assert spelled.ids.count(marker) == cut.ids.count(marker) == 2
    assert len(cut.ids) == 300 and cut.ids[-12:] == spelled.ids[-12:]


def test_a_decoder_that_reranks_still_predicts_tokens(judge, capsys):
    from transformers import AutoModelForCausalLM

    expected = AutoModelForCausalLM.from_pretrained(judge)(torch.tensor([TOKENS])).logits[0].detach().numpy()
    with seamline.load(judge, devices="reference", pooling="none") as llm:
        np.testing.assert_allclose(llm.logits(TOKENS), expected, atol=0.02)
        reply, held = llm.generate("Hi", max_tokens=4, temperature=0).text, llm.memory()["reference"]["cache"]
    with seamline.load(judge, devices="reference") as llm:
        with pytest.warns(seamline.SeamlineWarning, match="loaded again"):
            np.testing.assert_allclose(llm.logits(TOKENS), expected, atol=0.02)
        assert llm.generate("Hi", max_tokens=4, temperature=0).text == reply
        assert llm.memory()["reference"]["cache"] == held and llm.rerank(QUERY, ["Hi"]).shape == (1,)
    assert not llm.memory().get("reference", {}).get("weights")
    assert execute(["run", str(judge), "-p", "Hi", "--raw", "-n", "4", "--temp", "0", "--device", "reference"]) == 0
    assert reply.strip() in capsys.readouterr().out


def test_a_classifier_whose_one_row_has_lost_its_axis_still_scores(tmp_path):
    def flatten(tensors):
        tensors["cls.output.weight"] = tensors["cls.output.weight"].ravel()

    whole = written(reranker("bert"), tmp_path)
    edited_gguf(whole, flat := tmp_path / "flat.gguf", tensors=flatten)
    np.testing.assert_array_equal(scores_of(flat), scores_of(whole))


def test_a_roberta_cross_encoder_may_keep_the_pooler_that_it_does_not_use(tmp_path):
    from safetensors.numpy import load_file, save_file

    folder = shutil.copytree(reranker("xlm-roberta"), tmp_path / "model")
    pooler = {"roberta.pooler.dense.weight": np.eye(64, dtype="f4"), "roberta.pooler.dense.bias": np.ones(64, "f4")}
    save_file(load_file(path := folder / "model.safetensors") | pooler, path, {"format": "pt"})
    np.testing.assert_allclose(scores_of(folder), expected_scores(folder, QUERY, TEXTS), atol=2e-4)


def test_a_decoder_that_sentence_transformers_saved_reranks_through_its_chat_template(judge, tmp_path):
    from sentence_transformers import CrossEncoder

    prompts = {"prompts": {"own": "Judge this."}, "default_prompt_name": "own"}
    CrossEncoder(str(judge), device="cpu", **prompts).save(str(saved := tmp_path / "saved"))
    np.testing.assert_allclose(scores_of(saved), expected_scores(saved, QUERY, TEXTS), atol=5e-4)


@pytest.mark.parametrize(
    "name", quick_for(("mistral", "gpt2", "gemma2", "granite", "qwen3moe", "deepseek2"), "mistral")
)
@pytest.mark.parametrize("pooling", ["mean", "last"])
def test_pooling_makes_an_embedder_of_a_decoder(name, pooling):
    from transformers import AutoModel

    model = AutoModel.from_pretrained(checkpoint(name), attn_implementation="eager", dtype=torch.float32)
    texts = [list(TOKENS[:9]), list(TOKENS)]
    states = [model(torch.tensor([ids])).last_hidden_state[0].detach().numpy() for ids in texts]
    expected = [each.mean(0) if pooling == "mean" else each[-1] for each in states]
    np.testing.assert_allclose(vectors_of(checkpoint(name), texts, pooling=pooling), expected, atol=3e-4)


def test_a_plugins_decoder_embeds_as_it_is():
    import transformers

    folder, ids = checkpoint("olmo2", **OLMO2, num_attention_heads=2), list(TOKENS)
    states = transformers.AutoModel.from_pretrained(folder)(torch.tensor([ids])).last_hidden_state.detach().numpy()
    vectors = vectors_of(folder, [ids], pooling="mean", plugin=Path(seamline.__file__).parent / "examples/olmo2.py")
    np.testing.assert_allclose(vectors, states.mean(1), atol=3e-4)


def test_an_adapter_applies_to_an_encoder(tmp_path):
    import peft
    import transformers

    folder, ids = embedder("bert"), [2, 20, 30, 40, 3]
    config = peft.LoraConfig(r=4, target_modules=["query", "intermediate.dense"], init_lora_weights=False)
    model = peft.get_peft_model(transformers.AutoModel.from_pretrained(folder), config).eval()
    model.save_pretrained(tmp_path)
    expected = model(torch.tensor([ids])).last_hidden_state[:, 0].detach().numpy()
    np.testing.assert_allclose(vectors_of(folder, [ids], lora=tmp_path), expected, atol=3e-3)
    assert abs(vectors_of(folder, [ids]) - expected).max() > 0.1


def test_an_adapter_that_sentence_transformers_saved_brings_its_own_pooling(tmp_path):
    import peft
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(embedder("bert")), device="cpu", prompts={"q": "Ask: "}, default_prompt_name="q")
    model.add_adapter(peft.LoraConfig(r=4, target_modules=["query"], init_lora_weights=False))
    model.save(str(tmp_path), create_model_card=False)
    write_json(tmp_path / "1_Pooling/config.json", {"embedding_dimension": 64, "pooling_mode": "mean"})
    np.testing.assert_allclose(vectors_of(tmp_path), expected_vectors(tmp_path), atol=3e-3)


def test_an_adapter_on_the_output_matrix_of_a_decoder_that_reranks_is_refused(judge, tmp_path):
    import peft
    from transformers import AutoModelForCausalLM

    config = peft.LoraConfig(r=2, target_modules=["lm_head"])
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(judge), config)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    with pytest.raises(seamline.UnsupportedError, match="changes the output matrix"):
        seamline.plan(judge, lora=tmp_path / "adapter")


@pytest.mark.parametrize(("mode", "pools_prompt"), [("mean", True), ("mean", False), ("cls", False)])
def test_prompts_case_and_dimensions_are_honoured_and_survive_quantize(mode, pools_prompt, tmp_path):
    folder = shutil.copytree(embedder("roberta"), tmp_path / "model")
    config = {
        "prompts": {"query": "Ask: ", "document": "Text: "},
        "default_prompt_name": "document",
        "truncate_dim": 40,
    }
    write_json(folder / "config_sentence_transformers.json", config)
    limit = {"max_seq_length": 24} | ({} if pools_prompt else {"tokenizer_args": {"model_max_length": 20}})
    write_json(folder / "sentence_bert_config.json", {**limit, "do_lower_case": True})
    pooling = {"embedding_dimension": 64, "pooling_mode": mode, "include_prompt": pools_prompt}
    write_json(folder / "1_Pooling/config.json", pooling)
    expected = {name: expected_vectors(folder, prompt_name=name, normalize_embeddings=True) for name in (None, "query")}
    for model in (folder, written(folder, tmp_path)):
        with seamline.load(model, devices="reference") as llm:
            for name, vectors in expected.items():
                np.testing.assert_allclose(llm.embed(TEXTS, truncate=True, prompt_name=name), vectors, atol=1e-5)


@pytest.mark.parametrize("name", quick_for(REAL, MINI_LM))
def test_real_embedders_match_unquantized_and_in_q8_0(name):
    texts = [*sentences(12), "", "Ça va? Größe 東京 Привет 🙂", "ends with spaces  ", "long " * 600]
    expected = expected_vectors(model_folder(name), texts)
    for label, least in ((None, 0.9999), ("q8_0", 0.999)):
        with seamline.load(name, devices="cpu", quantize=label, strict=True) as llm:
            assert lowest_cosine(llm.embed(texts, truncate=True), expected) >= least


def test_the_real_cross_encoder_matches():
    documents = [*TEXTS, *sentences(6), ""]
    expected = expected_scores(model_folder(CROSS_ENCODER), QUERY, documents)
    np.testing.assert_allclose(scores_of(CROSS_ENCODER, documents, "fast"), expected, atol=0.02)


@pytest.mark.programs
def test_files_pass_both_ways_between_seamline_and_llama_cpp(tmp_path):
    folders = [embedder(name) for name in ("bert", "roberta", "gemma3_text", "qwen3")]
    for folder, file in zip(folders, ggufs_of(folders, dense_modules=True), strict=True):
        np.testing.assert_allclose(vectors_of(file), expected_vectors(folder), atol=2e-4)
    for folder in [*folders, embedder("nomic_bert"), model_folder(MINI_LM)]:
        for label, least in (("f32", 0.9999), ("q8_0", 0.995)):
            theirs, _ = llama_cpp_embed(written(folder, tmp_path, label), TEXTS)
            assert lowest_cosine(theirs, expected_vectors(folder)) > least, folder


@pytest.mark.programs
def test_rerankers_that_llama_cpp_converted(judge):
    with_head, without_pooler, decoder = ggufs_of([reranker("roberta"), reranker("bert"), judge])
    np.testing.assert_allclose(scores_of(decoder), verdicts(judge), atol=5e-4)
    with seamline.load(with_head, devices="cpu") as llm:
        assert llm.rerank(QUERY, TEXTS).shape == (len(TEXTS),)
    with pytest.warns(seamline.SeamlineWarning, match="converter drops"):
        scores_of(without_pooler)

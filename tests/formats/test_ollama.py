"""Files as Ollama's converter writes them, against transformers; and models by their names in its store."""

import hashlib
import json
import re

import numpy as np
import pytest
from model_edits import edited_gguf, exact_logits, written
from tiny_models import MISTRAL3_ROPE, TOKENS, checkpoint, expected_logits

import seamline
from seamline.benchmarks import llama_cpp, llama_cpp_logits
from seamline.formats import open_model
from seamline.formats.ollama import templates
from seamline.text.sampling.keywords import recommended_sampling

MARK = {"tokenizer.ggml.add_padding_token": False}
TOWER = {"v.blk.0.ffn_norm.weight": np.ones(8, np.float32), "mm.mm_soft_emb_norm.weight": np.ones(8, np.float32)}
PUBLISHED_GEMMA = {"rms_norm_eps": 1e-6, "rope_theta": 1e6, "rope_local_base_freq": 1e4, "intermediate_size": 32}
GPT_OSS_ROPE = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "truncate": False}
GPT_OSS = {
    "name": "gptoss",
    "dropped": "scaling.type|yarn_|swiglu|expert_feed_forward|ggml.pre",
    "tensors": {"attn_output": "attn_out", "attn_sinks.weight": "attn_sinks", "post_attention_norm": "ffn_norm"},
}
YARN_KEYS = {"yarn_beta": "beta", "yarn_log_multiplier": "mscale_all_dim"}
CASES = {  # the tiny model, changes to its config, and what Ollama's file has otherwise
    "gemma3-bases": (
        "gemma3",
        {"rope_scaling": None},
        {
            "keys": {"rope.freq_base_swa": "rope.local.freq_base", "rope.freq_base": "rope.global.freq_base"},
            "tower": True,
        },
    ),
    "gemma3-4b": (
        "gemma3",
        PUBLISHED_GEMMA | {"num_hidden_layers": 34},
        {"dropped": r"rope\.|epsilon|pattern|attention\.scale"},
    ),
    "gemma3-1b": (
        "gemma3",
        PUBLISHED_GEMMA | {"num_hidden_layers": 26, "rope_scaling": None, "final_logit_softcapping": None},
        {"added": {"final_logit_softcapping": 30.0}},
    ),
    "gemma4": ("gemma4", {}, {"tower": True}),
    "gemma4-experts": ("gemma4moe", {}, {"tensors": {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"}}),
    "glm-flash": (
        "deepseek2",
        {"rope_scaling": None, "n_group": 1, "topk_group": 1},
        {
            "name": "glm4moelite",
            "dropped": "_mla|expert_group",
            "added": {"attention.head_count_kv": 4, "attention.key_length": 64, "attention.value_length": 96},
        },
    ),
    "gpt-oss": ("gpt-oss", {"rope_scaling": GPT_OSS_ROPE}, GPT_OSS),
    "gpt-oss-interleaved": ("gpt-oss", {"rope_scaling": GPT_OSS_ROPE}, GPT_OSS | {"interleaved": True}),
    "ministral": (
        "mistral3",
        {"rope_parameters": MISTRAL3_ROPE | {"beta_fast": 4.0}},
        {"keys": YARN_KEYS | {"attention.temperature_scale": "rope.scaling_beta"}, "dropped": "attn_factor"},
    ),
    "lfm2": ("lfm2", {}, {"tensors": {"token_embd_norm": "output_norm"}, "added": {"feed_forward_length": 200}}),
    "nemotron": (
        "nemotron_h_moe",
        {"moe_latent_size": 32},
        {"tensors": {"latent_down": "latent_in", "latent_up": "latent_out"}, "dropped": "moe_latent_size"},
    ),
}


def as_ollama_writes(source, path, *, name=None, keys=None, dropped="(?!)", added=None, tensors=None, **layout):
    """`keys` and `tensors` replace parts of names."""

    def renamed(text, parts):
        return next((text.replace(old, new) for old, new in (parts or {}).items() if old in text), text)

    def edit(arrays):
        for old in list(arrays):
            arrays[renamed(old, tensors)] = arrays.pop(old)
        for gate in [each for each in arrays if "gate_exps" in each and layout.get("interleaved")]:
            pair = np.stack([arrays.pop(gate), arrays.pop(gate.replace("gate", "up"))], axis=2)
            arrays[gate.replace("gate", "gate_up")] = pair.reshape(len(pair), -1, *pair.shape[3:])
        arrays.update(TOWER if layout.get("tower") else {})

    stored = open_model(source).metadata
    ours = stored["general.architecture"]
    moved = {
        re.sub(f"^{ours}[.]", f"{name or ours}.", renamed(key, keys)): value
        for key, value in stored.items()
        if not re.search(dropped, key)
    }
    changes = {key: None for key in stored if key not in moved} | {k: v for k, v in moved.items() if k not in stored}
    changes |= {f"{name or ours}.{key}": value for key, value in (added or {}).items()}
    return edited_gguf(source, path, whole_keys=changes | MARK, tensors=edit, architecture=name)


def ollamas_file(case, folder):
    model, changes, differences = CASES[case]
    source = checkpoint(model, **changes)
    return source, as_ollama_writes(written(source, folder), folder / "ollama.gguf", **differences)


@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers(case, tmp_path):
    source, path = ollamas_file(case, tmp_path)
    np.testing.assert_allclose(exact_logits(path, TOKENS[:40]), expected_logits(source)[:40], atol=1e-3)
    assert any("Ollama's converter" in note for note in open_model(path).notes)


@pytest.mark.programs
@pytest.mark.parametrize("case", ["gemma3-4b", "gpt-oss-interleaved", "ministral", "lfm2"])
def test_quantize_writes_a_file_that_llama_cpp_runs(case, tmp_path):
    source, path = ollamas_file(case, tmp_path)
    expected = llama_cpp_logits.logits(written(source, tmp_path), TOKENS)
    np.testing.assert_allclose(llama_cpp_logits.logits(written(path, tmp_path), TOKENS), expected, atol=1e-3)


def test_llama_cpps_gemma_of_a_published_depth_keeps_its_plain_rope(tmp_path):
    file = open_model(written(checkpoint("gemma3", **CASES["gemma3-4b"][1] | {"rope_scaling": None}), tmp_path))
    assert "gemma3.rope.scaling.factor" not in file.metadata and not file.notes


def test_the_tokenizer_has_ollamas_end_tokens_no_token_without_a_row_and_a_template(tmp_path):
    source = written(checkpoint("gemma3"), tmp_path)
    stored = open_model(source).metadata
    keys = {"tokenizer.ggml.eos_token_ids": [0, 77], "tokenizer.chat_template": None}
    keys["tokenizer.ggml.tokens"] = [*stored["tokenizer.ggml.tokens"], "<image_soft_token>"]
    keys["tokenizer.ggml.token_type"] = [*stored["tokenizer.ggml.token_type"], 3]
    tokenizer = seamline.load_tokenizer(edited_gguf(source, tmp_path / "a.gguf", whole_keys=keys))
    assert 77 in tokenizer.end_ids and max(tokenizer.encode("<image_soft_token>", special=True)) < 384
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    turns = "<start_of_turn>user\nBe brief.\n\nWhy?<end_of_turn>\n<start_of_turn>model\n"
    assert tokenizer.render_chat(chat) == f"<|endoftext|>{turns}"


@pytest.mark.programs
@pytest.mark.parametrize(
    ("plain", "published", "first"),
    [
        (templates.GEMMA3, "google-gemma-2-2b-it", 1),  # which takes no system message
        (templates.gemma4(always_opens_thought=True), "google-gemma-4-31B-it", 0),
        (templates.MISTRAL3, "mistralai-Ministral-3-14B-Reasoning-2512", 0),
        (templates.GPT_OSS, "openai-gpt-oss-120b", 0),
    ],
    ids=["gemma3", "gemma4", "mistral3", "gpt-oss"],
)
def test_a_plain_template_gives_the_prompt_of_the_published_one(plain, published, first):
    chat = [{"role": role, "content": f"By {role}."} for role in ("system", "user", "assistant", "user")][first:]
    tokenizer, path = seamline.load_tokenizer(checkpoint("llama")), llama_cpp.source() / "models/templates" / published
    whole = path.with_name(f"{published}.jinja").read_text("utf-8")
    assert tokenizer.render_chat(chat, template=plain) == tokenizer.render_chat(chat, template=whole)


class Store:
    def __init__(self, root):
        self.root = root
        (root / "blobs").mkdir(parents=True)

    def blob(self, content):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        digest = hashlib.sha256(content).hexdigest()
        (self.root / "blobs" / f"sha256-{digest}").write_bytes(content)
        return f"sha256:{digest}"

    def manifest(self, **layers):
        kinds = {f"application/vnd.ollama.image.{kind}": content for kind, content in layers.items()}
        return {"layers": [{"mediaType": kind, "digest": self.blob(content)} for kind, content in kinds.items()]}

    def add(self, place, manifest):
        (self.root / place).parent.mkdir(parents=True, exist_ok=True)
        (self.root / place).write_text(json.dumps(manifest))


LIBRARY = "manifests/registry.ollama.ai/library"


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "my models"))
    return Store(tmp_path / "my models")


@pytest.mark.parametrize(
    ("place", "name"),
    [
        (f"{LIBRARY}/gemma3/4b", "gemma3:4b"),
        (f"{LIBRARY}/gemma3/4b-it-q4_K_M", "Gemma3:4b-it-q4_k_m"),
        (f"{LIBRARY}/llama3.2/latest", "llama3.2"),
        ("manifests/registry.ollama.ai/owner/tuned/v1", "owner/tuned:v1"),
        ("manifests/hf.co/owner/repo-GGUF/Q8_0", "hf.co/owner/repo-GGUF:Q8_0"),
        ("manifests-v2/ollama.com/library/gemma3/4b", "library/gemma3:4b"),
    ],
)
def test_a_name_opens_its_blob_in_place(place, name, store, tiny):
    store.add(place, store.manifest(model=tiny.read_bytes(), license=b"Free."))
    assert {each.source.name for each in open_model(f"ollama:{name}").tensors.values()} == {
        str(store.root / "blobs" / store.blob(tiny.read_bytes()).replace(":", "-"))
    }


def test_a_model_runs_from_the_usual_store_with_its_sampling_parameters(tiny, tmp_path, monkeypatch):
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    store, parameters = Store(tmp_path / ".ollama/models"), {"temperature": 1, "top_k": 64, "stop": ["x"], "top_p": "1"}
    store.add(f"{LIBRARY}/tiny/1b", store.manifest(model=tiny.read_bytes(), params=parameters, system=b"Be kind."))
    np.testing.assert_array_equal(exact_logits("ollama:tiny:1b", [5, 6, 7]), exact_logits(tiny, [5, 6, 7]))
    for model in ("ollama:tiny:1b", written("ollama:tiny:1b", tmp_path)):
        assert recommended_sampling(open_model(model)) == {"temperature": 1.0, "top_k": 64}
    assert "not applied: SYSTEM, PARAMETER stop, PARAMETER top_p" in "".join(seamline.plan("ollama:tiny:1b").choices)


def test_of_a_list_of_manifests_the_gguf_that_was_pulled_counts(store, tiny):
    children = [
        {"format": "safetensors", "runner": "mlx", "digest": store.blob(store.manifest(tensor=b"0"))},
        {"format": "gguf", "runner": "llamacpp", "digest": "sha256:" + "0" * 64},
        {"format": "gguf", "runner": "ggml", "digest": store.blob(store.manifest(model=tiny.read_bytes()))},
    ]
    store.add("manifests-v2/ollama.com/library/tiny/1b", {"manifests": children})
    store.add(f"{LIBRARY}/tiny/1b", store.manifest(model=b"an older one"))
    assert open_model("ollama:tiny:1b").tensors.keys() == open_model(tiny).tensors.keys()


def test_refusals_name_the_remedy(store, tiny):
    def refused(manifest, words, name="tiny"):
        store.add(f"{LIBRARY}/tiny/latest", manifest)
        with pytest.raises(seamline.SeamlineError, match=words):
            open_model(f"ollama:{name}")

    with pytest.raises(seamline.ModelFileError, match=r"my models has no 'tiny:latest'.*set OLLAMA_MODELS"):
        open_model("ollama:tiny")
    refused({}, "has no 'tiny:2b'.*one of: tiny:latest", "tiny:2b")
    refused({}, "has no ", "../library/tiny")
    refused(store.manifest(model=tiny.read_bytes(), adapter=b"0"), "has an adapter")
    refused({"layers": None}, "holds no GGUF")
    refused({"layers": "x"}, "its manifest has 'x' as its layers")
    refused({"layers": [{"mediaType": "image.model", "digest": f"../../{tiny.name}"}]}, "`ollama pull tiny` again")

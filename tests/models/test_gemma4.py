"""What Gemma 4 has that others lack: shared caches, heads of 512, and a table of embeddings for each layer."""

import copy
import json

import numpy as np
import pytest
import transformers
from model_edits import edited_checkpoint, logits_of, written
from safetensors.numpy import load_file
from tiny_gguf import planned_memory
from tiny_models import (
    CONFIGS,
    KL_LIMIT,
    PUBLISHED_HEADS,
    TOKENS,
    checkpoint,
    expected_logits,
    gguf_of,
    worst_kl,
    write_tokenizer,
)

import seamline
from seamline.engine.diagnostics.random_checkpoint import random_model
from seamline.formats import open_model
from seamline.graph.splits import does_work

pytestmark = pytest.mark.filterwarnings("error::seamline.SeamlineWarning")
LOCAL, GLOBAL = "sliding_attention", "full_attention"
DEEP = {"num_hidden_layers": 8, "layer_types": [LOCAL, GLOBAL] * 4, "num_kv_shared_layers": 6}
"""Each of the two caches serves four layers."""
TABLE = "per_layer_token_embd.weight"
_TOWER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
_EXPERT_KEYS = ("enable_moe_block", "num_experts", "top_k_experts", "moe_intermediate_size")
MULTIMODAL = {
    "gemma4": {
        "text_config": CONFIGS["gemma4"] | {"pad_token_id": 0},
        "vision_config": _TOWER | {"intermediate_size": 8, "num_key_value_heads": 1, "position_embedding_size": 4},
        "audio_config": _TOWER | {"output_proj_dims": 8, "subsampling_conv_channels": [8, 4]},
    },
    "gemma4_unified": {
        "text_config": {key: value for key, value in CONFIGS["gemma4moe"].items() if key not in _EXPERT_KEYS}
        | {"model_type": "gemma4_unified_text", "pad_token_id": 0},
        "vision_config": {"patch_size": 2, "mm_embed_dim": 8, "mm_posemb_size": 4, "output_proj_dims": 8},
        "audio_config": {"audio_embed_dim": 8},
    },
}


@pytest.mark.parametrize("container", ["safetensors", pytest.param("gguf", marks=pytest.mark.programs)])
@pytest.mark.parametrize("kind", MULTIMODAL)
def test_the_text_part_of_a_multimodal_checkpoint(kind, container, tmp_path):
    random_model(transformers.AutoConfig.for_model(kind, **copy.deepcopy(MULTIMODAL[kind]))).save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    assert all(any(part in name for name in load_file(tmp_path / "model.safetensors")) for part in ("vision", "audio"))
    model = gguf_of(tmp_path) if container == "gguf" else tmp_path
    for batch in (64, 1):
        assert worst_kl(expected_logits(tmp_path), logits_of(model, batch=batch, strict=True)) < KL_LIMIT


@pytest.mark.parametrize("name", ["gemma4", "gemma4moe"])
def test_heads_of_the_published_sizes_are_fused(name):
    folder = checkpoint(name, **PUBLISHED_HEADS)
    exact = {"cache_type_k": "f32", "cache_type_v": "f32"}
    prefilled = logits_of(folder, strict=True, **exact)
    assert worst_kl(expected_logits(folder), prefilled) < KL_LIMIT
    np.testing.assert_array_equal(logits_of(folder, strict=True, batch=1, **exact), prefilled)


@pytest.mark.parametrize(
    ("label", "options"),
    [(None, {}), (None, {"quantize": "q8_0"}), ("q8_0", {}), (None, {"devices": "sim"})],
    ids=["safetensors", "quantized-at-load", "gguf", "card"],
)
def test_the_table_of_the_layers_embeddings_is_never_loaded(label, options, tmp_path):
    model = written(checkpoint("gemma4"), tmp_path, label) if label else checkpoint("gemma4")
    table = next(
        tensor for name, tensor in open_model(model).tensors.items() if "embed_tokens_per" in name or name == TABLE
    )
    with seamline.load(model, strict=True, **{"devices": "cpu", **options}) as llm:
        host = llm.plan.to_dict()["devices"][-1]
        assert host["mapped"] == table.type.nbytes
        assert llm.plan.choices[-1].startswith(f"{TABLE} stays in the mapped file")
        assert llm.memory() == planned_memory(llm.plan)
        (node,) = (node for node in llm.plan.phases["decode"].graph.nodes if node.name == TABLE)
        read_from = llm._session._runner_for(1)._tensor(node).buffer.memory
        assert np.shares_memory(read_from, llm._session.model.stored_weights[TABLE].rows(slice(None)))
        rounded = label or "quantize" in options
        assert worst_kl(expected_logits(checkpoint("gemma4")), llm.logits(TOKENS)) < (0.5 if rounded else KL_LIMIT)


def test_a_draft_models_table_stays_mapped_too():
    folder = checkpoint("gemma4")
    alone, drafted = (seamline.plan(folder, devices="sim", **each).to_dict() for each in ({}, {"draft": str(folder)}))
    assert drafted["devices"][-1]["mapped"] == 2 * alone["devices"][-1]["mapped"] > 0


def test_only_wanted_rows_go_on_after_the_last_cache_write():
    graph = seamline.plan(checkpoint("gemma4", **DEEP), devices="cpu").phases["prefill"].graph
    work = list(filter(does_work, graph.nodes))
    last_write = max(index for index, node in enumerate(work) if node.op.caches_written)
    assert {node.shape[0].name for node in work[last_write + 1 :]} == {"R"}
    assert [node.layer for node in work[last_write + 1 :] if node.op.name == "attention"] == [*range(1, 8)]


@pytest.mark.parametrize("devices", ["cpu", "sim"])
@pytest.mark.parametrize("fused", ["on", "off"])
def test_dropping_rows_changes_no_logit(devices, fused):
    folder, options = checkpoint("gemma4", **DEEP), {"devices": devices, "flash_attn": fused, "batch": 20}
    with seamline.load(folder, **options) as llm:
        every_row = llm.logits(TOKENS)
        llm._session.cache.release(0, keep=False)
        last_row = llm._session.extend(0, TOKENS).copy()  # the first steps want no row at all
    assert worst_kl(expected_logits(folder), every_row) < KL_LIMIT
    assert worst_kl(expected_logits(folder)[-1], last_row) < KL_LIMIT
    if devices == "cpu":
        np.testing.assert_array_equal(every_row, logits_of(folder, skip_passes=["drop_rows"], **options))


@pytest.mark.parametrize(
    ("options", "copies"),
    [
        ({"devices": "sim", "gpu_layers": 7}, ["blk.0.k_cache.for2"]),
        ({"devices": "sim", "gpu_layers": 4}, ["blk.0.k_cache.for4", "blk.1.k_cache.for5"]),
        ({"devices": "sim,sim", "tensor_split": [7, 2]}, ["blk.1.k_cache.for7"]),
        ({"devices": "sim,sim", "tensor_split": [1, 1], "kv_offload": False}, []),
    ],
    ids=str,
)
def test_a_shared_cache_is_copied_to_each_device_that_reads_it(options, copies):
    folder = checkpoint("gemma4", **DEEP)
    with seamline.load(folder, batch=20, strict=True, **options) as llm:
        decode = llm.plan.phases["decode"]
        copied = [node.name for node in decode.graph.nodes if not node.inputs and "a copy" in node.placement.reason]
        assert [name for name in copied if "k_cache" in name] == copies
        assert not copies or len(decode.splits) == 3
        assert llm.memory() == planned_memory(llm.plan)
        assert worst_kl(expected_logits(folder), llm.logits(TOKENS)) < KL_LIMIT
        branch = (*TOKENS[:-3], 5, 6)  # inside a page, which every copy of the cache must then copy
        assert llm._session.cache.resume(0, list(branch)) == len(branch) - 2
        assert worst_kl(expected_logits(folder, branch)[-1], llm._session.extend(0, branch[-2:])) < KL_LIMIT


@pytest.mark.parametrize("batch", [20, 63, 64])
def test_a_prompt_that_starts_inside_a_page_fits_a_pool_of_one_window_and_one_batch(batch):
    folder, tokens = checkpoint("gemma4", sliding_window=32, max_position_embeddings=512), TOKENS * 3
    with seamline.load(folder, devices="cpu", batch=batch, snapshots=0, draft=str(folder)) as llm:
        assert [len(pool.references) for pool in llm._session.cache.pools if pool.window] == [1 + 2]
        whole = llm.logits(tokens)
        llm._session.cache.clear()
        llm._session.extend(0, tokens[:45])
        np.testing.assert_array_equal(llm._session.extend(0, tokens[45:]), whole[-1])
        llm._session.cache.clear()
        llm.generate(list(tokens[:45]), max_tokens=1)
        reply = llm.generate(list(tokens), max_tokens=12, temperature=0, ignore_eos=True)
    assert (reply.cached_tokens, len(reply.tokens)) == (45, 12)


def test_suppressed_tokens_are_not_drawn_unless_a_bias_names_them(tmp_path):
    best, second = np.argsort(-expected_logits(checkpoint("gemma4"))[19])[:2].tolist()
    folder = edited_checkpoint(checkpoint("gemma4"), tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [best, 10**6]}))
    for model in (folder, written(folder, tmp_path)):
        with seamline.load(model, devices="cpu") as llm:
            for bias, drawn in (({}, second), ({best: 0}, best)):
                assert llm.generate(list(TOKENS[:20]), max_tokens=1, temperature=0, logit_bias=bias).tokens == [drawn]

"""What is peculiar to Inkling-2 and to loops. The tables of tiny models and variants hold the rest."""

import copy

import numpy as np
import pytest
import transformers
from model_edits import edited_checkpoint, edited_gguf, exact_logits, written
from tiny_gguf import planned_memory
from tiny_models import CONFIGS, KL_LIMIT, TOKENS, checkpoint, expected_logits, worst_kl, write_tokenizer

import seamline
from seamline.engine.diagnostics.random_checkpoint import random_model

pytestmark = pytest.mark.filterwarnings("error::seamline.SeamlineWarning")


@pytest.fixture(scope="module")
def looped_gguf(tmp_path_factory):
    return written(checkpoint("inkling2_loop"), tmp_path_factory.mktemp("looped"))


def total(plan, kind):
    return sum(device[kind] for device in plan.to_dict()["devices"])


def test_each_further_pass_adds_a_cache_and_no_weight(looped_gguf, tmp_path):
    files = [edited_gguf(looped_gguf, tmp_path / f"{n}.gguf", keys={"loop.count": n}) for n in (2, 3, 4)]
    plans = [seamline.plan(file, devices="cpu") for file in files]
    assert len({total(plan, "weights") for plan in plans}) == 1
    first, second = np.diff([total(plan, "cache") for plan in plans])
    assert first == second > 0
    assert any(choice.startswith("layers 1 to 2 run 4 times") for choice in plans[-1].choices)


@pytest.mark.parametrize(
    "options", [{"devices": "sim,sim", "tensor_split": [2, 3]}, {"devices": "sim,cpu", "gpu_layers": 2}], ids=str
)
def test_a_core_that_spans_two_devices_is_stored_once(options):
    folder = checkpoint("inkling2_loop")
    with seamline.load(folder, **options) as llm:
        assert worst_kl(expected_logits(folder), llm.logits(TOKENS)) < KL_LIMIT
        assert llm.memory() == planned_memory(llm.plan)
        decode = llm.plan.phases["decode"]
    attentions = [node for node in decode.graph.nodes if node.op.name == "attention" and node.layer in (1, 2)]
    devices = [node.placement.device for node in attentions]
    assert devices == devices[:2] * 3
    assert devices[0] != devices[1]
    assert sum(split.device == devices[1] for split in decode.splits) == 3  # one for each pass
    stored = [node.name for node in decode.graph.nodes if node.op.name == "weight"]
    assert len(stored) == len(set(stored))


@pytest.mark.parametrize("name", ["inkling2", "inkling2_loop"])
def test_a_multimodal_checkpoint_runs_its_text_part(name, tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"text_hidden_size": 64, "patch_size": 2, "posemb_grid_size": 2}
    text = copy.deepcopy(CONFIGS[name]) | {"eos_token_id": 7}
    random_model(transformers.AutoConfig.for_model(name, text_config=text, vision_config=vision)).save_pretrained(
        folder := tmp_path / "whole"
    )
    write_tokenizer(folder)
    for model in (folder, written(folder, tmp_path)):
        np.testing.assert_allclose(exact_logits(model), expected_logits(folder), atol=1e-3)
        assert 7 in seamline.load_tokenizer(model).end_ids


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("scoring_func", "softmax"),
        ("n_shared_experts", 1),
        ("attn_res_normalize_values", False),
        ("layer_types", ["hybrid"] * 3),
        ("layer_types", ["full_attention"] * 4),
    ],
)
def test_a_config_that_is_not_defined_is_refused(key, value, tmp_path):
    folder = edited_checkpoint(checkpoint("inkling2_loop"), tmp_path / "odd", config=lambda c: c.update({key: value}))
    with pytest.raises((seamline.UnsupportedError, seamline.ModelFileError), match=f"{key} is "):
        seamline.plan(folder, devices="cpu")


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"loop.end": 5}, "loop.end"),
        ({"loop.end": 1}, "loop.end"),
        ({"attn_res.block_size": 2}, "loop.start"),
        ({"loop.count": 0}, "loop.count"),
        ({"loop.count": 10**6}, "loop.count"),
        ({"vocab_size_unpadded": 10**6}, "vocab_size_unpadded"),
    ],
)
def test_a_loop_that_cannot_be_is_refused(keys, named, looped_gguf, tmp_path):
    with pytest.raises(seamline.SeamlineError, match=f"{named} is "):
        seamline.plan(edited_gguf(looped_gguf, tmp_path / "odd.gguf", keys=keys), devices="cpu")

"""What Gemma 4 has that others lack: shared caches, a table of embeddings for each layer, and its own markers."""

import numpy as np
import pytest
from model_edits import logits_of
from tiny_gguf import planned_memory
from tiny_models import KL_LIMIT, TOKENS, checkpoint, expected_logits, worst_kl

import seamline
from seamline.graph.splits import does_work

pytestmark = pytest.mark.filterwarnings("error::seamline.SeamlineWarning")
LOCAL, GLOBAL = "sliding_attention", "full_attention"
DEEP = {"num_hidden_layers": 8, "layer_types": [LOCAL, GLOBAL] * 4, "num_kv_shared_layers": 6}
"""Each of the two caches serves four layers."""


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

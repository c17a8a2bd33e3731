import pytest
from tiny_gguf import planned_memory
from tiny_models import KL_LIMIT, TOKENS, quick_for, worst_kl
from tiny_towers import (
    asking,
    expected_reply_logits,
    noise,
    oracle_of,
    processed,
    processor_of,
    reply_logits,
    seeing_checkpoint,
)

import seamline


@pytest.mark.parametrize("name", quick_for(("smolvlm", "gemma3", "gemma4", "qwen3vl"), "qwen3vl"))
def test_a_reply_about_a_picture_matches_transformers(name, card):
    folder, parts, reply = seeing_checkpoint(name), (noise(40, 12), "What?"), TOKENS[:2]
    expected, _ = expected_reply_logits(oracle_of(folder), processed(processor_of(folder), *parts), reply)
    with seamline.load(folder, mmproj=True, devices=card, context=160, strict=True) as llm:
        assert llm.memory() == planned_memory(llm.plan)
        assert worst_kl(expected, reply_logits(llm, asking(*parts), reply)[0]) < KL_LIMIT

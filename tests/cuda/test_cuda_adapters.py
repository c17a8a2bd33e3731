from dataclasses import replace

import numpy as np
import pytest
from tiny_adapters import random_adapter
from tiny_gguf import EXPERTS, LLAMA, planned_memory, relative_error, some_tokens, write_tiny

import seamline

TOKENS = some_tokens(21)
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("shape", "ranks", "quantize"),
    [
        pytest.param(LLAMA, [16], "q8_0", id="quantized"),
        pytest.param(LLAMA, [3, 8], None, id="two", marks=slow),
        pytest.param(EXPERTS, [1, 4], "q8_0", id="experts", marks=slow),
    ],
)
def test_adapters_give_the_references_logits(shape, ranks, quantize, card, tmp_path):
    model = write_tiny(tmp_path / "model.gguf", replace(shape, layers=1))
    lora = [(random_adapter(model, tmp_path / f"{rank}.gguf", rank=rank), 2 / rank) for rank in ranks]

    def prefill_and_decode(**options):
        with seamline.load(model, quantize=quantize, context=64, strict=True, **options) as llm:
            assert llm.memory() == planned_memory(llm.plan)
            return np.array([llm._session.extend(0, part).copy() for part in (TOKENS[:20], TOKENS[20:])])

    wanted = prefill_and_decode(devices="reference", lora=lora)
    assert relative_error(prefill_and_decode(devices=card, lora=lora), wanted) < (4e-2 if quantize else 5e-3)
    assert relative_error(prefill_and_decode(devices="reference"), wanted) > 0.15

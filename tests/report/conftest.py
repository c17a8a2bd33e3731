from dataclasses import replace
from functools import cache

import pytest
from tiny_gguf import LLAMA

import seamline
from seamline.benchmarks.shapes import write_shape

CARD, HOST = "cuda@1GiB", "cpu@2GiB"
SET_UPS = {
    "one card": {"devices": f"{CARD},{HOST}"},
    "input on the host": {"devices": f"{CARD},{HOST}", "override_tensor": ["token_embd=cpu"]},
    "two cards": {"devices": f"{CARD},cuda@2GiB,{HOST}", "tensor_split": (1, 1), "gpu_layers": 14},
    "eight cards": {"devices": [CARD] * 8 + [HOST], "tensor_split": [1] * 8, "kv_offload": False},
    "streaming": {"devices": f"{CARD},{HOST}", "gpu_layers": 0},
    "fallback": {"devices": f"sim/no-rope,{HOST}"},
    "refusal": {"devices": f"cuda@600MiB,{HOST}", "gpu_layers": -1, "context": 4096},
    "host": {"devices": "reference"},
}


@pytest.fixture(scope="session")
def planned(tmp_path_factory):
    """Gives the plan of a set-up. The model has 16 layers and a width of 512."""
    path = tmp_path_factory.mktemp("model") / "model.gguf"
    write_shape(replace(LLAMA, layers=16, width=512, ffn=2048, heads=8, head_size=64, context=4096), "F16", path)
    return cache(lambda name: seamline.plan(path, **SET_UPS[name]))


@pytest.fixture(params=SET_UPS)
def any_plan(request, planned):
    return planned(request.param)

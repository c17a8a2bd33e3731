import json
import shutil

import numpy as np
from model_edits import exact_logits
from tiny_adapters import adapter, peft_logits
from tiny_models import checkpoint

import seamline


def test_an_adapter_finds_its_base_plans_from_headers_and_then_works_offline(hub, repo):
    base = shutil.copytree(checkpoint("llama"), hub.root / "owner/base")
    shutil.copytree(adapter(checkpoint("llama")), repo, dirs_exist_ok=True)
    config = json.loads((repo / "adapter_config.json").read_text())
    (repo / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": "owner/base"}))
    assert any("adapter 0 is owner/repo: rank 4" in note for note in seamline.plan("owner/repo", devices="cpu").choices)
    assert not [name for name in hub.whole_downloads if name.endswith(".safetensors")]
    wanted = peft_logits(base, (repo, 1))
    np.testing.assert_allclose(exact_logits("owner/repo"), wanted, atol=5e-4)
    hub.requests.clear()
    np.testing.assert_allclose(exact_logits("owner/base", lora="owner/repo"), wanted, atol=5e-4)
    assert hub.requests == []

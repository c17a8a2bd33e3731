import threading
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants
from mock_hub import MockHub
from model_file_samples import sample_weights, write_gguf


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with MockHub(tmp_path / "served") as server:
        overrides = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_ASSETS_CACHE": str(tmp_path / "assets"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in overrides.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def repo(hub) -> Path:
    (hub.root / "owner/repo").mkdir(parents=True)
    return hub.root / "owner/repo"


@pytest.fixture
def quants(repo) -> dict[str, dict[str, np.ndarray]]:
    """A repository of GGUF files. Each has weights of its own."""
    labels = "Q4_K", "Q4_K_M", "IQ4_XS", "f16", "bf16", "Q8_0"
    weights = {label: sample_weights(seed=seed) for seed, label in enumerate(labels)}
    for label in labels[:-1]:
        write_gguf(repo / f"Tiny-1.5B.{label}.gguf", weights[label])
    write_gguf(repo / "mmproj-f16.gguf")
    (repo / "Q8_0").mkdir()
    write_gguf(repo / "Q8_0" / "Tiny-Q8_0.gguf", weights["Q8_0"], split_max_tensors=2)
    return weights

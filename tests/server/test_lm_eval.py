"""lm-eval scores a task through the server, as transformers scores it."""

import json
import os
import subprocess
import sys

import pytest
import torch
from huggingface_hub import snapshot_download
from server_support import started
from transformers import AutoModelForCausalLM, AutoTokenizer

from seamline.benchmarks.peer_cache import cached

MODEL, VERSION = "HuggingFaceTB/SmolLM2-135M-Instruct", "0.4.13"
QUESTIONS = [
    ("The capital of France is", ["Paris", "a large bowl of soup", "Rome"]),
    ("When water is cooled below zero degrees Celsius, it", ["turns into ice", "catches fire", "learns to sing"]),
    ("def add(a, b):\n    return", ["a + b", "naïve café ☕", "b - a - 1"]),
    ("She opened the umbrella as she left the house. " * 8 + "The weather was", ["rainy and cold", "square", "dry"]),
]


@pytest.mark.slow
@pytest.mark.programs
def test_log_likelihoods_are_within_a_hundredth_a_token_of_transformers(tmp_path):
    def install(path):
        packages = [f"lm-eval[api]=={VERSION}", "transformers"]
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", path, *packages], check=True)

    folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    (tmp_path / "data.jsonl").write_text("".join(json.dumps({"text": q, "choices": c}) + "\n" for q, c in QUESTIONS))
    task = {"task": "local", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "data.jsonl"}}}
    task |= {"test_split": "test", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    task |= {"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": 0}
    (tmp_path / "local.yaml").write_text(json.dumps(task))
    alone = {"PYTHONPATH": str(cached(f"lm-eval-{VERSION}", install)), "HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    with started(folder, "-c", 1024) as server:
        settings = f"base_url={server.url}/v1/completions,model=any,tokenizer={folder}"
        command = [sys.executable, "-S", "-m", "lm_eval", "--model", "local-completions", "--model_args", settings]
        command += ["--include_path", ".", "--tasks", "local", "--batch_size", "4", "--log_samples", "-o", "out"]
        subprocess.run(command, cwd=tmp_path, env=alone | {"PATH": os.defpath}, check=True)

    (samples,) = (tmp_path / "out").rglob("samples_*.jsonl")
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
        AutoTokenizer.from_pretrained(folder),
    )
    errors = []
    for sample in map(json.loads, samples.read_text("utf-8").splitlines()):
        text = sample["doc"]["text"]
        for choice, (score, _) in zip(sample["doc"]["choices"], sample["filtered_resps"], strict=True):
            ids, start = torch.tensor(tokenizer.encode(f"{text} {choice}")), len(tokenizer.encode(text))
            with torch.no_grad():
                wanted = model(ids[None]).logits[0, start - 1 : -1].log_softmax(-1).gather(1, ids[start:, None])
            errors.append(abs(float(score) - wanted.sum().item()) / len(wanted))
    print("largest error a token:", max(errors))
    assert len(errors) == 12 and max(errors) < 0.01

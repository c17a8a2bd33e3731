"""Tiny random embedders and rerankers as sentence-transformers folders, and what that library makes of them."""

import json
import string
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tiny_models import VOCABULARY, _scratch, write_tokenizer

TEXTS = [
    "The river was high, and the old stone bridge stood in it up to its knees.",
    "Hi",
    "Seven ships left the harbour at dawn; two came back, and nobody in the town would say why not the others.",
    "what is a KV cache?",
]
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 160,
}
_DECODER = {"num_key_value_heads": 1, "head_dim": 32, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
_PLAIN, _TANH = "torch.nn.modules.linear.Identity", "torch.nn.modules.activation.Tanh"
EMBEDDERS: dict[str, dict[str, Any]] = {
    "bert": {"pooling": "cls_token"},
    "roberta": {},
    "xlm-roberta": {"dense": [(32, _TANH, True)], "type_vocab_size": 1, "pad_token_id": 3, "layer_norm_eps": 1e-2},
    "nomic_bert": {},
    "gemma3_text": {
        **_DECODER,
        "use_bidirectional_attention": True,
        "sliding_window": 12,
        "query_pre_attn_scalar": 32,
        "num_hidden_layers": 6,  # the last sees all
        "dense": [(96, _PLAIN, False), (64, _PLAIN, False)],
    },
    "qwen3": {**_DECODER, "pooling": "lasttoken", "tie_word_embeddings": False},
}
"""By `model_type`. A dense layer is its width, its activation and whether it has a bias."""


def embedder(name: str, **changes: Any) -> Path:
    """It is shared: copy it before changing it."""
    return _folder(name, "AutoModel", json.dumps(EMBEDDERS[name] | changes))


def reranker(name: str, head: str = "AutoModelForSequenceClassification", **changes: Any) -> Path:
    own = {key: value for key, value in EMBEDDERS[name].items() if key not in ("pooling", "dense")}
    return _folder(name, head, json.dumps({**own, "num_labels": 1, **changes}))


@cache
def _folder(name: str, head: str, settings: str) -> Path:
    import torch
    import transformers
    from safetensors.torch import save_file

    torch.set_num_threads(1)
    torch.manual_seed(0)
    transformers.utils.logging.disable_progress_bar()
    keys = json.loads(settings)
    pooling, dense = keys.pop("pooling", "mean_tokens"), keys.pop("dense", [])
    model = getattr(transformers, head).from_config(transformers.AutoConfig.for_model(name, **_SIZES | keys))
    for key, value in model.named_parameters():  # biases start at 0 and norms at 1, which would hide their absence
        value.data = torch.randn_like(value) * 0.15 + (value.data if "norm" in key.lower() else 0)
    folder = Path(tempfile.mkdtemp(dir=_scratch().name)) / "tiny"
    model.save_pretrained(folder)
    (write_wordpiece if name in ("bert", "nomic_bert") else write_tokenizer)(folder)
    if head != "AutoModel":
        return folder
    width = _SIZES["hidden_size"]
    modules = {"": "Transformer", "1_Pooling": "Pooling"}
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": width, f"pooling_mode_{pooling}": True})
    for number, (out, activation, bias) in enumerate(dense, 2):
        modules[path := f"{number}_Dense"] = "Dense"
        config = {"in_features": width, "out_features": out, "bias": bias, "activation_function": activation}
        write_json(folder / path / "config.json", config)
        tensors = {"linear.weight": torch.randn(out, width) * 0.2} | ({"linear.bias": torch.randn(out)} if bias else {})
        save_file(tensors, folder / path / "model.safetensors")
        width = out
    write_modules(folder, modules)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 128})
    return folder


def write_modules(folder: Path, kinds: dict[str, str]) -> None:
    entries = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (path, kind) in enumerate(kinds.items())
    ]
    write_json(folder / "modules.json", entries)


def write_json(path: Path, value: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value), "utf-8")


def write_wordpiece(folder: Path) -> None:
    letters = string.ascii_lowercase + string.digits
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *string.punctuation, "the", "was", "and", "river"]
    words += [f"##{letter}" for letter in letters]
    words += [f"[unused{number}]" for number in range(VOCABULARY - len(words))]
    tokenizers.BertWordPieceTokenizer({word: index for index, word in enumerate(words)}).save(
        str(folder / "tokenizer.json")
    )
    names = {f"{word.strip('[]').lower()}_token": word for word in words[:5]}
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "BertTokenizer", "do_lower_case": True, **names})


def expected_vectors(folder: Path | str, texts: list[str] = TEXTS, **keywords: Any) -> np.ndarray:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu").encode(texts, **keywords)


def expected_scores(folder: Path | str, query: str, documents: list[str]) -> np.ndarray:
    import torch
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(str(folder), device="cpu", activation_fn=torch.nn.Identity())
    return model.predict([(query, document) for document in documents], batch_size=1)

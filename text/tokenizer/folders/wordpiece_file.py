"""Shows BERT's `vocab.txt` as the `tokenizer.json` that would say the same."""

from collections.abc import Mapping
from typing import Any

from ....errors import ModelFileError, UnsupportedError
from ....formats.model_file import ModelFile
from ..subwords import bert_steps
from ..words import Step
from .side_files import read_json

_SPECIAL = {"unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "pad": "[PAD]", "mask": "[MASK]"}
_CONFIGURED = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_CLASSES = ("BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer", "MPNetTokenizer")


def configured_normalizer(step: Step, config: Mapping[str, Any]) -> Step:
    """For BERT's, transformers lets tokenizer_config.json overrule tokenizer.json."""
    if step["type"] != "BertNormalizer":
        return step
    return step | {flag: config[key] for key, flag in _CONFIGURED.items() if isinstance(config.get(key), bool)}


def wordpiece_description(file: ModelFile) -> dict[str, Any]:
    """Empty if there is no such file."""
    if (text := file.read_text("vocab.txt")) is None:
        return {}
    config = read_json(file, "special_tokens_map.json") | read_json(file, "tokenizer_config.json")
    kind = str(config.get("tokenizer_class") or _CLASSES[0]).removesuffix("Fast")
    if kind not in _CLASSES:
        raise UnsupportedError(
            f"{file.name} has the vocab.txt of a {kind[:80]}, which splits words unlike BERT. "
            "Pass a tokenizer.json with --tokenizer."
        )
    vocab = {line: token for token, line in enumerate(text.removesuffix("\n").split("\n"))}
    named = {role: config.get(f"{role}_token") or usual for role, usual in _SPECIAL.items()}
    special = {role: str(each.get("content") if isinstance(each, dict) else each) for role, each in named.items()}
    for role in ("unk", "cls", "sep"):
        if special[role] not in vocab:
            raise ModelFileError(
                f"vocab.txt of {file.name} is damaged: it lacks {special[role][:80]}. "
                "Download it again, or pass another tokenizer with --tokenizer."
            )
    added = [{"id": vocab[each], "content": each, "special": True} for each in special.values() if each in vocab]
    further = read_json(file, "added_tokens.json").items()
    added += [{"id": token, "content": each, "normalized": True} for each, token in further if each not in vocab]
    normalizer, pre_tokenizer = bert_steps(lowercase=True, strip_accents=None)
    return {
        "model": {"type": "WordPiece", "vocab": vocab, "unk_token": special["unk"]},
        "added_tokens": added,
        "normalizer": normalizer,
        "pre_tokenizer": pre_tokenizer,
        "post_processor": {"type": "BertProcessing"} | {r: [special[r], vocab[special[r]]] for r in ("cls", "sep")},
    }

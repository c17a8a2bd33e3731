"""Decoders that rerank by answering a question: the score is the logit of yes, less that of no."""

import os
import re
from dataclasses import replace
from typing import Any

import numpy as np

from ...errors import ModelFileError
from ...formats import ModelFile
from ...models.common.settings import Settings
from ...text import read_tokenizer
from ..weights.checkpoint_mapping import Translated
from ..weights.weight_data import rows_in_order
from . import recipe

_QWEN3_QUESTION = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: Given a web '
    "search query, retrieve relevant passages that answer the query\n<Query>: {query}\n<Document>: {document}"
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
"""What the model was trained on. Its first releases have it in no file."""


def is_judge(file: ModelFile) -> bool:
    """Without modules.json, only its name tells Qwen3-Reranker from a chat model."""
    folder = os.path.abspath(file.name)
    own = re.split(r"[\\/]snapshots[\\/]", folder)[0]  # in the hub's cache, the name comes before the commit
    names = f"{os.path.basename(own)} {file.metadata.get('_name_or_path')}"
    return file.metadata.get("model_type") == "qwen3" and "qwen3-reranker" in names.lower()


def with_verdict(file: ModelFile, stored: Translated, transformer: Settings, logits: Settings | None) -> Translated:
    """With the question, and with the answers' rows of the output matrix as the classifier, as llama.cpp has it."""
    keys, weights = dict(stored.settings), dict(stored.weights)
    if "message" in transformer.section("modality_config"):
        keys[recipe.RERANK_TEMPLATE] = _question(file, transformer, keys)
    elif is_judge(file):
        keys[recipe.RERANK_TEMPLATE] = _QWEN3_QUESTION
    if "cls.output.weight" not in weights and (logits or is_judge(file)):
        answers = _answers(file, logits)
        table = weights.pop("output.weight", None) or weights.get("token_embd.weight")
        if not table or len(table.type.shape) != 2 or max(answers) >= table.type.bounds[0]:
            raise ModelFileError(f"{file.name} has no output rows for its answers, {answers}. Download it again.")
        weights["cls.output.weight"] = rows_in_order(table, np.array(answers))
        keys[recipe.LABELS] = recipe.YES_AND_NO[: len(answers)]
    return replace(stored, settings=keys, weights=weights)


def _answers(file: ModelFile, logits: Settings | None) -> list[int]:
    if logits:
        keys = ["true_token_id", *["false_token_id"] * ("false_token_id" in logits)]
        return [logits.integer(key, lowest=0) for key in keys]
    tokenizer = read_tokenizer(file)
    answers = [token for word in recipe.YES_AND_NO for token in tokenizer.encode(word)]
    if len(answers) != 2:
        raise ModelFileError(f"The tokenizer of {file.name} has no tokens for yes and no. Use the model's own.")
    return answers


def _question(file: ModelFile, transformer: Settings, keys: dict[str, Any]) -> str:
    """sentence-transformers puts a pair through the chat template, under roles of its own and after any prompt."""
    transformer.section("modality_config").section("message").require("format", "flat")
    messages = [{"role": role, "content": f"{{{role}}}"} for role in ("query", "document")]
    prompts = dict(zip(keys.get(recipe.PROMPT_NAMES, ()), keys.get(recipe.PROMPTS, ()), strict=True))
    if prompt := prompts.get(str(keys.get(recipe.DEFAULT_PROMPT))):
        messages.insert(0, {"role": "system", "content": prompt})
    variables = transformer.section("processing_kwargs").section("chat_template").values
    tokenizer = read_tokenizer(file)
    variables = {**tokenizer._named_tokens, "add_generation_prompt": False, **variables}
    return tokenizer._choose_template(None, None).render(messages, None, variables)

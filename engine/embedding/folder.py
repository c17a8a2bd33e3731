"""Shows what a sentence-transformers folder or a classifier's says of itself as GGUF's keys and tensors."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...backends.interface import WeightData
from ...errors import ModelFileError, UnsupportedError
from ...formats import ModelFile
from ...formats.diagnosis import quoted
from ...formats.folders import parse_json_object
from ...formats.sentence_modules import MODULES, PROMPTS_CONFIG, TRANSFORMER_CONFIG, Module, read_modules
from ...models.common.settings import Settings
from ..weights.checkpoint_mapping import Translated
from . import recipe
from .head import ACTIVATIONS
from .judges import is_judge, with_verdict

_CHAINS = re.compile(r"Transformer( Pooling( Dense)*( Normalize)?| LogitScore)?")
_MODES = {"mean": 1, "mean_tokens": 1, "cls": 2, "cls_token": 2, "lasttoken": 3}
"""As values of `pooling_mode`, and as the endings of older keys."""
_UNAPPLIED = ("query_length", "document_length", "query_expansion", "config_args", "config_kwargs")
_ARGUMENTS = ("model_args", "model_kwargs", "tokenizer_args", "processor_kwargs")
_HARMLESS_ARGUMENTS = (
    "model_max_length",
    "padding_side",
    "attn_implementation",
    "dtype",
    "torch_dtype",
    "trust_remote_code",
    "use_fast",
)


def describes_an_embedder(file: ModelFile) -> bool:
    return bool(read_modules(file.read_text, file.name)) or is_judge(file) or _is_cross_encoder(file)


def with_modules_of(adapter: ModelFile, base: ModelFile) -> ModelFile:
    """sentence-transformers saves an adapter with the pooling, prompts and limit that it was trained with."""
    modules = read_modules(adapter.read_text, adapter.name)
    if any(kind == "Dense" for kind, _ in modules):
        raise UnsupportedError(
            f"{adapter.name} has Dense layers beside its adapter. Merge it, and save the model again."
        )
    own = {MODULES, TRANSFORMER_CONFIG, PROMPTS_CONFIG, *(f"{path}/config.json" for _, path in modules[1:])}
    return replace(base, read_text=lambda name: (adapter if name in own else base).read_text(name)) if modules else base


def with_modules(file: ModelFile, stored: Translated, *, pooled_by_user: bool) -> Translated:
    modules = read_modules(file.read_text, file.name)
    chain = " ".join(kind for kind, _ in modules)
    if modules and (not _CHAINS.fullmatch(chain) or modules[0].path):
        raise UnsupportedError(
            f"{file.name} has the modules {quoted(chain)}. Seamline runs a Transformer at the top of the folder, then "
            "Pooling, Dense layers and Normalize. Use another model."
        )
    transformer, weights = _config(file, TRANSFORMER_CONFIG), dict(stored.weights)
    weights = {name: each for name, each in weights.items() if not name.startswith("pooler.")}  # RoBERTa's is idle
    keys = {**stored.settings, **_text_keys(file, transformer), **_prompt_keys(_config(file, PROMPTS_CONFIG))}
    by_kind = {kind: _config(file, f"{path}/config.json", needed=kind != "Normalize") for kind, path in modules[1:]}
    if "Pooling" in by_kind:
        keys |= _pooling_keys(by_kind["Pooling"], pooled_by_user)
    if dense := [module for module in modules if module.kind == "Dense"]:
        keys |= dict(_dense_keys(file, dense, weights))
    if "score.weight" in weights:  # a decoder's classifier
        weights["cls.output.weight"] = weights.pop("score.weight")
    judges = "LogitScore" in by_kind or (is_judge(file) and "Pooling" not in by_kind)
    if pooled_by_user or "Pooling" in by_kind or not (judges or _is_classifier(file)):
        if "message" in transformer.section("modality_config"):
            raise UnsupportedError(
                f"{file.name} puts each text through its chat template, which Seamline does not do for embeddings. "
                f"Write the template's text around yours, and take `message` out of {TRANSFORMER_CONFIG}."
            )
        weights = {name: weight for name, weight in weights.items() if not name.startswith("cls.")}
        return replace(stored, settings=keys, weights=weights)
    stored = replace(stored, settings=keys | {recipe.POOLING: recipe.RANK}, weights=weights)
    has_template = file.read_text("chat_template.jinja") or "chat_template" in _config(file, "tokenizer_config.json")
    if has_template and not modules and not judges:  # sentence-transformers then assumes as much
        transformer = transformer.with_values(modality_config={"message": {}})
    return with_verdict(file, stored, transformer, by_kind.get("LogitScore"))


def _is_classifier(file: ModelFile) -> bool:
    return "ForSequenceClassification" in str(file.metadata.get("architectures"))


def _is_cross_encoder(file: ModelFile) -> bool:
    labels = file.metadata.get("id2label")
    return _is_classifier(file) and isinstance(labels, dict) and len(labels) == 1


def _config(file: ModelFile, name: str, *, needed: bool = False) -> Settings:
    text, where = file.read_text(name), f"{file.name}/{name}"
    if text is None and needed:
        raise ModelFileError(f"{file.name} lacks {name}, which its modules.json names. Download the whole folder.")
    return Settings({} if text is None else parse_json_object(text, where), where)


def _text_keys(file: ModelFile, transformer: Settings) -> dict[str, Any]:
    transformer.require("transformer_task", "feature-extraction", "sequence-classification", "text-generation")
    unapplied = [key for key in _UNAPPLIED if transformer.get(key)]
    unapplied += [key for key, value in transformer.section("processing_kwargs").values.items() if value]
    arguments = {key: value for name in _ARGUMENTS for key, value in transformer.section(name).values.items()}
    unapplied += [key for key in arguments if key not in _HARMLESS_ARGUMENTS]
    tokenizer = _config(file, "tokenizer_config.json")
    tokenizer.require("truncation_side", "right")
    if key := next((key for key in unapplied if key != "chat_template"), None):
        raise UnsupportedError(
            f"{transformer.source} sets {quoted(key)}, which Seamline does not apply. Use another model."
        )
    keys: dict[str, Any] = {recipe.LOWER_CASE: True} if transformer.flag("do_lower_case", False) else {}
    if "max_seq_length" in transformer and "model_max_length" not in arguments:
        return keys | {recipe.MAX_LENGTH: transformer.integer("max_seq_length")}
    longest = arguments.get("model_max_length", tokenizer.get("model_max_length"))
    is_set = isinstance(longest, int) and 0 < longest < 1 << 31  # transformers writes 1e30 for none
    return keys | ({recipe.MAX_LENGTH: longest} if is_set else {})


def _prompt_keys(config: Settings) -> dict[str, Any]:
    prompts = {name: text or "" for name, text in config.section("prompts").values.items()}
    keys = {
        recipe.PROMPT_NAMES: list(prompts),
        recipe.PROMPTS: list(prompts.values()),
        recipe.DEFAULT_PROMPT: config.get("default_prompt_name"),
        recipe.DIMENSIONS: config.integer("truncate_dim", 0, lowest=0),
    }
    return {key: value for key, value in keys.items() if value}


def _pooling_keys(config: Settings, pooled_by_user: bool) -> dict[str, Any]:
    prefix = "pooling_mode_"
    older = [key.removeprefix(prefix) for key, chosen in config.values.items() if key.startswith(prefix) and chosen]
    modes = config.get("pooling_mode", older or "mean")
    modes = modes if isinstance(modes, list) else [modes]
    kind = _MODES.get(str(modes[0])) if len(modes) == 1 else None
    if not kind and not pooled_by_user:
        raise UnsupportedError(
            f"{config.source} pools by {quoted(modes)}, but Seamline has only mean, cls and last. "
            "Use another model; --pooling would run this one, with other vectors."
        )
    return {recipe.POOLING: kind} | ({} if config.flag("include_prompt", True) else {recipe.POOLS_PROMPT: False})


def _dense_keys(file: ModelFile, modules: list[Module], weights: dict[str, WeightData]) -> Iterator[tuple[str, Any]]:
    """Their tensors are renamed on the way."""
    activations = []
    for number, (_, path) in enumerate(modules, 2):
        config = _config(file, f"{path}/config.json", needed=True)
        config.require("use_residual", False)
        for key in ("module_input_name", "module_output_name"):
            config.require(key, "sentence_embedding")
        activations.append(_activation(config))
        for part in ("weight", "bias") if config.flag("bias", True) else ("weight",):
            weights[f"dense_{number}.{part}"] = _taken(file, weights, path, f"linear.{part}")
        yield f"dense_{number}_feat_in", config.integer("in_features")
        yield f"dense_{number}_feat_out", config.integer("out_features")
    yield recipe.DENSE_ACTIVATIONS, activations


def _activation(config: Settings) -> str:
    name = str(config.get("activation_function", "torch.nn.Tanh"))
    kind = name.rpartition(".")[2].lower()
    if not name.startswith("torch.") or kind not in ACTIVATIONS:
        raise UnsupportedError(
            f"{config.source} has the activation {quoted(name)}. These work: {', '.join(ACTIVATIONS)}."
        )
    return kind


def _taken(file: ModelFile, weights: dict[str, WeightData], path: str, name: str) -> WeightData:
    if f"{path}/{name}" not in weights:
        raise ModelFileError(
            f"{file.name} lacks {name} in {path}/model.safetensors. Seamline never loads PyTorch pickles: "
            "save the model again with sentence-transformers."
        )
    return weights.pop(f"{path}/{name}")

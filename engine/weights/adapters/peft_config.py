"""PEFT's `adapter_config.json`. A key that could change the mathematics is applied or refused."""

import math
import re
from collections.abc import Mapping
from typing import Any

from ....errors import ModelFileError, UnsupportedError
from ....formats import ModelFile
from ....formats.diagnosis import quoted
from ....formats.safetensors_model import ADAPTER_CONFIG
from ....graph.record import record

MERGE_IT = "Merge it into its model with PEFT's `merge_and_unload`, and load what that saves."
LARGEST_NUMBER = 1e9

_READ = "peft_type r lora_alpha rank_pattern alpha_pattern use_rslora target_parameters init_lora_weights revision"
_SHOWN_BY_TENSORS = """target_modules exclude_modules layers_to_transform layers_pattern fan_in_fan_out bias
    modules_to_save ensure_weight_tying target_modules_to_tie modules_to_tie"""
_WITHOUT_EFFECT = """base_model_name_or_path task_type auto_mapping peft_version inference_mode runtime_config
    lora_dropout megatron_config megatron_core qalora_group_size eva_config corda_config astra_config loftq_config
    lora_ga_config"""
_KNOWN = frozenset(f"{_READ} {_SHOWN_BY_TENSORS} {_WITHOUT_EFFECT}".split())
"""Any other key must be null, false or empty, as each of PEFT's variants is until it is turned on."""
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
"""The others, such as PiSSA, take a part out of the model's own weights first."""
_MOST_EXPRESSIONS, _MOST_REPEATS, _LONGEST_EXPRESSION = 256, 3, 256


class _Pattern:
    """A number for each module: that of the first key which matches the end of its name."""

    def __init__(self, config: Mapping[str, Any], key: str, default: str, source: str) -> None:
        given = config.get(key) or {}
        if not isinstance(given, dict):
            raise _malformed(source, key, given, "an object")
        self._values = [_number(source, key, value) for value in given.values()]
        self._values.append(_number(source, default, config.get(default, 8)))
        self._names = {name: n for n, name in enumerate(given) if re.fullmatch(r"[\w.]+", name)}
        others = {name: n for n, name in enumerate(given) if name not in self._names}
        if len(others) > _MOST_EXPRESSIONS:
            raise _malformed(source, key, given, f"of names, and at most {_MOST_EXPRESSIONS} regular expressions")
        self._expressions = [(_compiled(source, key, name), n) for name, n in others.items()]

    def __call__(self, module: str) -> float:
        parts = module.split(".")
        endings = (".".join(parts[start:]) for start in range(len(parts)))
        found = [self._names[ending] for ending in endings if ending in self._names]
        found += [n for expression, n in self._expressions if expression.fullmatch(module)]
        return self._values[min(found, default=-1)]


@record
class PeftConfig:
    base: str | None
    rank: _Pattern
    alpha: _Pattern
    rank_stabilised: bool
    parameters: tuple[str, ...]
    """The ends of the names of bare parameters that it adapts, such as stacks of experts."""

    def factor(self, module: str) -> float:
        rank = self.rank(module)
        return self.alpha(module) / (math.sqrt(rank) if self.rank_stabilised else rank)


def read_config(file: ModelFile) -> PeftConfig:
    source, config = f"{file.name}/{ADAPTER_CONFIG}", file.metadata[ADAPTER_CONFIG]
    refused = [key for key, value in config.items() if value and key not in _KNOWN]
    refused += ["init_lora_weights"] * (config.get("init_lora_weights") not in _PLAIN_STARTS)
    if config.get("peft_type", "LORA") != "LORA":
        refused = ["peft_type"]
    if refused:
        raise UnsupportedError(
            f"{source} sets {quoted(refused[0])} to {quoted(config[refused[0]])}, but Seamline applies only plain and "
            f"rank-stabilised LoRA. {MERGE_IT}"
        )
    base, revision = (config.get(key) or "" for key in ("base_model_name_or_path", "revision"))
    parameters = config.get("target_parameters") or []
    if not isinstance(base, str) or not base.isprintable():
        raise _malformed(source, "base_model_name_or_path", base, "a name")
    if not isinstance(parameters, list) or not all(isinstance(each, str) for each in parameters):
        raise _malformed(source, "target_parameters", parameters, "a list of names")
    return PeftConfig(
        f"https://huggingface.co/{base}/tree/{revision}"
        if revision and re.fullmatch(r"\w[\w.-]*/[\w.-]+", base)
        else base,
        _Pattern(config, "rank_pattern", "r", source),
        _Pattern(config, "alpha_pattern", "lora_alpha", source),
        bool(config.get("use_rslora")),
        tuple(parameters),
    )


def _number(source: str, key: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) <= LARGEST_NUMBER:
        raise _malformed(source, key, value, "a number")
    return value


def _compiled(source: str, key: str, pattern: str) -> re.Pattern[str]:
    """Only such as cannot take long: few repeats, and none of a group."""
    repeats, groups = len(re.findall(r"[*+?{]", pattern)), pattern.count("(")
    quick = max(repeats, groups) <= _MOST_REPEATS and not re.search(r"\)\s*[*+{]|\(\?[^:]", pattern)
    try:
        if quick and len(pattern) <= _LONGEST_EXPRESSION:
            return re.compile(rf"(.*\.)?({pattern})")
    except (re.error, OverflowError):
        pass
    raise _malformed(source, key, pattern, f"a name, or a regular expression with at most {_MOST_REPEATS} repeats")


def _malformed(source: str, key: str, value: object, expected: str) -> ModelFileError:
    return ModelFileError(f"In {source}, {key} has {quoted(value)}, but must be {expected}. Correct it.")

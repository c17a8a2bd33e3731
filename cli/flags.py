"""The flags that commands share, made from the one definition of the options."""

import json
import re
import reprlib
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from ..errors import OptionError
from ..options import AUTO, DEFAULT_BATCH, Options
from ..server.settings import BODY_MIB, BODY_MIB_WITH_IMAGES, IDLE_SECONDS, KEY_VARIABLE, PARALLEL, Settings
from .llama_cpp.rows import SCALE
from .llama_cpp.table import spellings_of
from .output import notice

LORA_SPELLINGS = ("--lora", "--lora-scaled")
LORA_HELP = "A LoRA adapter's file, folder or hub name; after --lora-scaled, as FILE:SCALE. Repeatable."

_OWN_SPELLINGS: dict[str, tuple[str, ...]] = {
    "quantize": ("--quantize", "--isq"),
    "kv_offload": ("--kv-offload/--no-kv-offload", "-kvo/-nkvo"),
    "cuda_graphs": ("--cuda-graphs/--no-cuda-graphs",),
    "ui": ("--ui/--no-ui", "--webui/--no-webui"),
    "batch_cap": ("--batch-size", "-b"),
    "lora": LORA_SPELLINGS,
    "vision": ("--vision/--no-mmproj",),
}
_FOR_OPTIONS: dict[str, tuple[Any, str]] = {
    "lora": (list[str], LORA_HELP),
    "mmproj": (str, "A vision projector's file or hub name."),
    "vision": (bool, "Read images with the model's own tower; or load none, even if its repository has one."),
    "lora_init_without_apply": (bool, "Give each --lora the scale 0, so that only requests turn one on."),
    "batch_cap": (int, "An upper limit on --batch."),
}
"""Flags that are not simply their options."""
SAMPLING_FLAGS: dict[str, tuple[Any, str]] = {
    "max_tokens": (int, "The longest reply; -1 is no limit."),
    "temperature": (float, "0 is greedy."),
    "top_k": (int, "Keep the k likeliest tokens; 0 is off."),
    "top_p": (float, "Keep the likeliest tokens up to this total; 1 is off."),
    "min_p": (float, "Drop tokens below this share of the likeliest; 0 is off."),
    "typical_p": (float, "Locally typical sampling; 1 is off."),
    "top_n_sigma": (float, "Keep logits within this many deviations of the best; -1 is off."),
    "min_keep": (int, "The fewest tokens that a filter may leave."),
    "dynatemp_range": (float, "Let the entropy move the temperature this far; 0 is off."),
    "dynatemp_exponent": (float, "How steeply the entropy moves it."),
    "xtc_probability": (float, "How often to exclude the top choices; 0 is off."),
    "xtc_threshold": (float, "How likely a token must be to count as a top choice."),
    "repeat_penalty": (float, "1 is off."),
    "presence_penalty": (float, "0 is off."),
    "frequency_penalty": (float, "0 is off."),
    "repeat_last_n": (int, "How many tokens the penalties look back."),
    "logit_bias": (list[str], "TOKEN+BIAS or TOKEN-BIAS, as in 15043-inf."),
    "seed": (int, "-1 is a random one."),
    "stop": (list[str], "End the reply at this text."),
    "ignore_eos": (bool, "Never choose an end token."),
    "json_schema": (str, "A JSON schema for the reply; {} is any JSON."),
    "json_schema_file": (str, "A file with such a schema."),
    "grammar": (str, "A GBNF grammar for the reply."),
    "grammar_file": (str, "A file with such a grammar."),
}
THINKING_FLAGS: dict[str, tuple[Any, str]] = {
    "reasoning": (str, "on or off: whether the model thinks first. Default: as its template has it."),
    "reasoning_budget": (int, "The most tokens of thinking; 0 is none, and -1 is no limit."),
    "reasoning_effort": (str, "A level such as low or high, for templates that read one."),
    "chat_template_kwargs": (str, 'Variables for the chat template, as in {"enable_thinking": false}.'),
}
_SERVING: dict[str, tuple[Any, str]] = {
    "host": (str, f"The address to listen on: {Settings.host}, which only this machine reaches."),
    "port": (int, f"{Settings.port}; 0 takes any free one."),
    "alias": (str, "The model's name in replies."),
    "api_key": (list[str], f"A key that clients must send. Repeatable. Default: ${KEY_VARIABLE} or $LLAMA_API_KEY."),
    "api_key_file": (str, "A file of keys, one to a line."),
    "cors_origins": (list[str], "Web pages that may call, as in http://localhost:3000, or *. Default: none."),
    "allowed_hosts": (list[str], "Names besides localhost that a server without a key answers to, or *."),
    "reasoning_format": (
        str,
        "Thinking goes to reasoning_content (deepseek), content (none) or both (deepseek-legacy).",
    ),
    "stream_tool_calls": (bool, "In chat completions, stream a call's arguments as they are written."),
    "spm_infill": (bool, "In /infill, put the suffix before the prefix."),
    "ui": (bool, "Serve the chat page at /. It is on by default."),
    "max_queue": (int, f"Sequences that may wait, beyond those that run: {Settings.max_queue}."),
    "max_body_mib": (int, f"The largest request: {BODY_MIB}, or {BODY_MIB_WITH_IMAGES} if a model reads images."),
    "timeout": (int, f"Seconds to wait for a client to send or read: {Settings.timeout}."),
    "drain_timeout": (int, f"Seconds that open requests get after SIGTERM: {Settings.drain_timeout}."),
    "models_dir": (str, "Serve the models in this folder."),
    "config": (str, "A TOML file that names models, and gives each its options."),
    "idle_seconds": (int, f"Unload a model that is idle this long: {IDLE_SECONDS}, or with one model -1, for never."),
    "models_max": (int, "The most models that are loaded at once; 0 leaves it to their plans."),
    "models_memory_margin": (int, "MiB of each device that several models leave free."),
}
GROUPS = {
    "options": {each.name: (each.metadata["flag_type"], each.metadata["help"]) for each in fields(Options)}
    | _FOR_OPTIONS,
    "sampling": SAMPLING_FLAGS,
    "thinking": THINKING_FLAGS,
    "serving": _SERVING,
}
"""A command gets a group's flags by having a parameter of its name."""


def shared_flags(group: str) -> list[tuple[str, Any, str, Sequence[str]]]:
    """The name, type, help and spellings of each flag of a group."""
    return [
        (name, kind, help, _OWN_SPELLINGS.get(name) or spellings_of(f"--{name.replace('_', '-')}"))
        for name, (kind, help) in GROUPS[group].items()
    ]


def gathered(command: str, groups: Sequence[str], given: dict[str, Any]) -> dict[str, Any]:
    """A command's arguments, with the flags of each group as one.

    `thinking` has keywords of `chat`, and `serving` the server's flags that were given. Beside `serving` the options
    have the server's defaults, unless the command has a flag `serve` and that is off.
    """
    values = {group: {name: given.pop(name) for name in GROUPS[group]} for group in groups}
    if "serving" in values:
        given["serving"] = {name: value for name, value in values["serving"].items() if value is not None}
        if given.get("serve", True) and values["options"]["parallel"] is None:
            values["options"]["parallel"] = PARALLEL
    if "options" in values:
        if not values.keys() & {"sampling", "serving"} and values["options"]["prompt_cache"]:
            notice("--prompt-cache changes nothing: this command computes every token.")
            values["options"] |= {"prompt_cache": None, "prompt_cache_size": None}
        if command in ("run", "serve"):
            values["options"]["draft"] = values["options"]["draft"] or AUTO
        given["options"] = _options(values["options"])
    if "sampling" in values:
        given["sampling"] = sampling_keywords(values["sampling"])
    if "thinking" in values:
        given["thinking"] = thinking_keywords(**values["thinking"])
    return given


def _options(values: dict[str, Any]) -> Options:
    cap = values.pop("batch_cap")
    if cap is not None and cap < (values["batch"] or DEFAULT_BATCH):
        values["batch"] = cap
    is_off = values.pop("lora_init_without_apply")
    values["lora"] = [(path, 0.0 if is_off else scale) for path, scale in scaled_adapters(values["lora"] or ())]
    values["mmproj"] = projector_of(values["mmproj"], values.pop("vision"))
    return Options(**values)


def scaled_adapters(given: Sequence[str]) -> list[tuple[str, float]]:
    """Each is FILE:SCALE, or several with commas between. `translate` has put --lora in that form."""
    adapters = []
    for text in given:
        found = re.findall(f"(.+?):({SCALE})(?:,|$)", text, re.DOTALL)
        if not found or ",".join(map(":".join, found)) != text:
            raise OptionError(f"{text!r} is no adapter with a scale. Write --lora FILE, or --lora-scaled FILE:0.5.")
        adapters += [(path, float(scale)) for path, scale in found]
    return adapters


def projector_of(mmproj: str | bool | None, vision: bool | None) -> str | bool | None:
    if mmproj and vision is False:
        raise OptionError("--mmproj names a projector, and --no-mmproj forbids one. Use one of them.")
    return vision if mmproj is None else mmproj


def sampling_keywords(values: dict[str, Any]) -> dict[str, Any]:
    schema_file = values["json_schema_file"]
    for name in ("json_schema", "grammar"):
        flag = f"--{name.replace('_', '-')}"
        if (path := values.pop(f"{name}_file")) is not None:
            from ..engine.text_files import read_text_file

            if values[name] is not None:
                raise OptionError(f"{flag} and {flag}-file give the same thing. Use one of them.")
            values[name] = read_text_file(path, f"{flag}-file")
    values["logit_bias"] = dict(map(_bias, values["logit_bias"] or ()))
    given = {name: value for name, value in values.items() if value not in (None, [], {})}
    if "json_schema" in given:
        try:
            given["json_schema"] = json.loads(given["json_schema"])
        except (ValueError, RecursionError) as error:
            remedy = "Give the schema itself, in quotes, or a file of it with -jf"
            raise OptionError(f"{schema_file or '--json-schema'} is not JSON ({error}). {remedy}.") from None
    return given


def thinking_keywords(
    reasoning: str | None, reasoning_budget: int | None, reasoning_effort: str | None, chat_template_kwargs: str | None
) -> dict[str, Any]:
    try:
        variables = json.loads(chat_template_kwargs or "{}", parse_constant=int)
    except (ValueError, RecursionError):
        variables = None
    if not isinstance(variables, dict) or variables.keys() & {"messages", "tools"}:
        rule = """a JSON object such as '{"enable_thinking": false}', without messages or tools"""
        raise OptionError(f"--chat-template-kwargs is {reprlib.repr(chat_template_kwargs)}; it must be {rule}.")
    if reasoning not in (None, "on", "off"):
        raise OptionError(f"--reasoning is {reasoning!r}; it must be on, off or auto.")
    if (reasoning_budget or 0) < -1:
        raise OptionError(
            f"--reasoning-budget is {reasoning_budget}; it must be a number of tokens, or -1 for no limit."
        )
    keywords = {
        "reasoning_budget": 0 if reasoning == "off" else None if reasoning_budget == -1 else reasoning_budget,
        "reasoning_effort": reasoning_effort,
        "chat_template_kwargs": ({"enable_thinking": True} if reasoning == "on" else {}) | variables,
    }
    return {name: value for name, value in keywords.items() if value not in (None, {})}


def _bias(text: str) -> tuple[int, float]:
    amount = text.lstrip("0123456789")
    try:
        if amount[:1] in ("+", "-"):
            return int(text.removesuffix(amount)), float(amount)
    except ValueError:
        pass
    raise OptionError(f"--logit-bias is {text!r}; it must be a token id, then + or -, then a number, as in 15043+1.5.")

"""Known fields that a route does not have. They pass only where they would change no reply."""

import json
from collections.abc import Container, Mapping
from typing import Any

from ..refusals import ApiError

_HARMLESS = {
    *("user", "safety_identifier", "metadata", "store", "service_tier"),  # bookkeeping
    *("prediction", "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "id_slot"),  # hints of speed
    *("mirostat_tau", "mirostat_eta"),  # settings of samplers that must be off
    *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
    *("n_keep", "n_discard"),  # for shifting the context, which is never done
    *("n_cache_reuse", "t_max_prompt_ms", "keep_alive", "sse_ping_interval", "backend_sampling"),  # of time alone
    "adaptive_decay",
}
_OFF_WHEN_EMPTY = """
    allowed_token_ids audio bad_words chat_template documents echo format grammar_lazy grammar_triggers guided_choice
    guided_grammar guided_json guided_regex image_data include_stop_str_in_output min_new_tokens n_indent options
    prompt_logprobs reasoning_budget_message stop_token_ids structured_outputs t_max_predict_ms tools top_logprobs
    truncate_prompt_tokens use_beam_search
"""
_VALUES_THAT_ARE_OFF: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(_OFF_WHEN_EMPTY.split(), (None, False, "", [], {})),
    "adaptive_target": (-1,),
    "length_penalty": (1,),
    "n_cmpl": (1,),
    "web_search_options": (None,),
    "add_generation_prompt": (True,),
    "best_of": (1,),
    "dry_multiplier": (0,),
    "function_call": ("none",),
    "functions": ([],),
    "lora": ([],),
    "min_tokens": (0,),
    "mirostat": (0,),
    "modalities": (["text"],),
    "n_probs": (0,),
    "penalize_nl": (False,),
    "post_sampling_probs": (False,),
    "reasoning_format": ("auto", "deepseek"),
    "samplers": ([], ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]),
    "skip_special_tokens": (True,),
    "suffix": ("",),
    "tfs_z": (1,),
    "top_a": (0,),
    "typ_p": (1,),
}
_INSTEAD = {
    "add_generation_prompt": "continue_final_message, or chat_template_kwargs",
    "function_call": "tool_choice",
    "functions": "tools",
    "format": "response_format",
    "guided_grammar": "grammar",
    "guided_json": "json_schema",
    "n_cmpl": "n",
    "n_probs": "logprobs",
    "prompt_logprobs": "echo with logprobs, in /v1/completions",
    "structured_outputs": "response_format",
    "suffix": "/infill",
    "typ_p": "typical_p",
}


def without_foreign(given: Mapping[str, Any], own: Container[str]) -> dict[str, Any]:
    if given.get("continue_final_message"):  # vLLM's clients must send both
        if given.get("add_generation_prompt"):
            message = "add_generation_prompt cannot be combined with continue_final_message. Leave it out."
            raise ApiError(400, message, code="invalid_value", param="add_generation_prompt")
        given = {name: value for name, value in given.items() if name != "add_generation_prompt"}
    for name, values in _VALUES_THAT_ARE_OFF.items():
        if name in given and name not in own and given[name] not in values:
            remedy = f"Use {_INSTEAD[name]}" if name in _INSTEAD else f"Leave it out, or send {json.dumps(values[0])}"
            raise ApiError(
                400, f"Seamline does not support {name}. {remedy}.", code="unsupported_parameter", param=name
            )
    foreign = _HARMLESS | _VALUES_THAT_ARE_OFF.keys()
    return {name: value for name, value in given.items() if name in own or name not in foreign}

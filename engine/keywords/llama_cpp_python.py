"""What to write in place of each keyword of llama-cpp-python's `Llama` that is not also Seamline's."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import ParamSpec, TypeVar

from ...errors import OptionError

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_REMEDIES = {
    "model_path": "Give the path first, or as `model`",
    "repo_id filename additional_files": 'Give "owner/repo:FILE" or "owner/repo:Q4_K_M" first, or as `model`',
    "local_dir local_dir_use_symlinks cache_dir": "Set the variable HF_HUB_CACHE to choose where downloads go",
    "n_ctx": "Pass `context` to `load`",
    "n_gpu_layers": "Pass `gpu_layers` to `load`",
    "n_threads n_threads_batch": "Pass `threads` to `load`",
    "n_batch n_ubatch": "Pass `batch` to `load`",
    "type_k": 'Pass `cache_type_k` to `load`, with a name such as "q8_0"',
    "type_v": 'Pass `cache_type_v` to `load`, with a name such as "q8_0"',
    "offload_kqv": "Pass `kv_offload` to `load`",
    "rope_scaling_type": 'Pass `rope_scaling` to `load`: "none", "linear" or "yarn"',
    "yarn_ext_factor": 'Pass `rope_scaling="yarn"` and `rope_scale` to `load`',
    "chat_format": "The model's own template is used. For another, pass `chat_template_file` to `load`",
    "chat_handler": "The model's own template is used. Pass `chat_template_file` to `load`, or `mmproj` for images",
    "draft_model": 'Pass `draft` to `load`: "lookup", "mtp" or a smaller model',
    "vocab_only": "Call `seamline.load_tokenizer`",
    "logits_all": "Leave it out: `logprobs` and `LLM.logits` always work",
    "seed": "Pass `seed` with each call, as to `chat`",
    "last_n_tokens_size": "Pass `repeat_last_n` with each call, as to `chat`",
    "use_mmap use_mlock numa op_offload swa_full no_perf verbose model reset": "Leave it out: it is not needed",
    "embedding attention_type": "Leave it out: an embedding model is known as one, and has `embed`",
    "pooling_type": 'Pass `pooling` to `load`: "mean", "cls" or "last"',
    "lora_path lora_base lora_scale": "Pass `lora` to `load`: a path, or a list of (path, scale)",
    "kv_overrides": "Seamline takes the file's metadata as it is. Leave it out",
    "suffix spm_infill": "The server's route /infill fills in the middle. Leave it out here",
    "temp": "Pass `temperature`",
    "stream": "Call `stream` or `stream_events`",
    "functions": "Pass `tools` to `chat`",
    "function_call": "Pass `tool_choice` to `chat`",
    "stopping_criteria": "Pass `stop`, or leave the loop over `stream`",
    "echo": "Leave it out, and put the prompt before the reply's `text`",
    "tfs_z mirostat_mode mirostat_tau mirostat_eta": "Seamline lacks that sampler. Use `min_p` or `top_p`",
    "penalize_nl": "Leave it out: `repeat_penalty` treats all tokens alike",
}
REMEDIES = {keyword: remedy for keywords, remedy in _REMEDIES.items() for keyword in keywords.split()}


class _NoModelError(OptionError, TypeError):
    """A call without its first argument is a TypeError too."""


def refuse_foreign(keywords: Iterable[str], error: type[OptionError] = OptionError) -> None:
    """All of them at once, since a ported call tends to have several."""
    if found := [
        f"{each!r} is a keyword of llama-cpp-python. {REMEDIES[each]}." for each in keywords if each in REMEDIES
    ]:
        raise error("\n".join(found))


def names_our_options(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """For a function of a model and options. Python itself would refuse `model_path=` without a word of it."""

    @wraps(function)
    def checked(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        has_model = arguments or "model" in keywords
        refuse_foreign((each for each in keywords if each != "model"), OptionError if has_model else _NoModelError)
        return function(*arguments, **keywords)

    return checked

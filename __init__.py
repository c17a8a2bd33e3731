"""Seamline: a compiler and scheduler for running language models."""

TYPE_CHECKING = False  # even `typing` takes long enough to import for a Ctrl-C to land in it
if TYPE_CHECKING:
    from .engine.batching.events import TextDelta, ThinkingDelta, ToolCallDelta
    from .engine.batching.generation import Reply
    from .engine.diagnostics.architecture_check import check_architecture
    from .engine.llm import LLM
    from .engine.loading import load, load_tokenizer, plan
    from .engine.profiling.model_profile import profile
    from .engine.profiling.profile import Profile
    from .engine.program import Program, bench, compile
    from .errors import (
        ContextFullError,
        DeviceError,
        DoesNotFitError,
        GraphError,
        ModelFileError,
        NumericsError,
        OptionError,
        ParseError,
        SeamlineError,
        SeamlineWarning,
        UnsupportedError,
    )
    from .models.common.registry import architecture
    from .passes.plugin_rewrites import rewrite
    from .scheduler.plan import Plan
    from .text.sampling.logprobs import TokenLogprobs
    from .text.tokenizer.tokenizer import Tokenizer
    from .text.tool_calls.deltas import ToolCall

# Imported on first use, so that `seamline --help` does not wait for NumPy and LLVM. The rest are in `errors`.
_HOMES = {
    "LLM": "engine.llm",
    "Plan": "scheduler.plan",
    "Profile": "engine.profiling.profile",
    "Program": "engine.program",
    "Reply": "engine.batching.generation",
    "TextDelta": "engine.batching.events",
    "ThinkingDelta": "engine.batching.events",
    "TokenLogprobs": "text.sampling.logprobs",
    "Tokenizer": "text.tokenizer.tokenizer",
    "ToolCall": "text.tool_calls.deltas",
    "ToolCallDelta": "engine.batching.events",
    "architecture": "models.common.registry",
    "bench": "engine.program",
    "check_architecture": "engine.diagnostics.architecture_check",
    "compile": "engine.program",
    "load": "engine.loading",
    "load_tokenizer": "engine.loading",
    "plan": "engine.loading",
    "profile": "engine.profiling.model_profile",
    "rewrite": "passes.plugin_rewrites",
}

__all__ = [
    "LLM",
    "ContextFullError",
    "DeviceError",
    "DoesNotFitError",
    "GraphError",
    "ModelFileError",
    "NumericsError",
    "OptionError",
    "ParseError",
    "Plan",
    "Profile",
    "Program",
    "Reply",
    "SeamlineError",
    "SeamlineWarning",
    "TextDelta",
    "ThinkingDelta",
    "TokenLogprobs",
    "Tokenizer",
    "ToolCall",
    "ToolCallDelta",
    "UnsupportedError",
    "architecture",
    "bench",
    "check_architecture",
    "compile",
    "load",
    "load_tokenizer",
    "plan",
    "profile",
    "rewrite",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name == "errors":
            return import_module(".errors", __name__)
        if name not in __all__:
            raise AttributeError(f"module 'seamline' has no attribute {name!r}")
        return getattr(import_module(f".{_HOMES.get(name, 'errors')}", __name__), name)

    def __dir__() -> list[str]:
        return __all__

"""`seamline serve`"""

import os
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ..errors import UnsupportedError, how_to_install
from ..options import Options
from ..server.settings import Settings, api_keys
from .flags import ModelArgument, shared_flags
from .output import notice

if TYPE_CHECKING:
    from ..engine.llm import LLM

_EXTRA = ("fastapi", "uvicorn", "prometheus_client", "llguidance", "markdown_it")


@shared_flags
def serve(
    model: ModelArgument, options: Options, sampling: dict[str, Any], thinking: dict[str, Any], serving: dict[str, Any]
) -> None:
    """Serve OpenAI's, Anthropic's and llama.cpp's APIs, to 4 sequences at once. Sampling flags set the defaults."""
    settings = server_settings(serving)
    if missing := [name for name in _EXTRA if find_spec(name) is None]:
        raise UnsupportedError(f"The server needs {', '.join(missing)}. {how_to_install('server')}.")
    from ..server.transport.listening import is_loopback, listen

    with listen(settings.host, settings.port) as listener:
        from ..engine.batching.generation import check_sampling
        from ..server.running import run_server
        from ..server.service import Service

        check_sampling(sampling)
        if not settings.api_keys and not is_loopback(listener):
            notice(f"warning: anyone who can reach {settings.host} can use this server. Set --api-key.")
        service = Service(settings.alias or public_name(model), settings, options, sampling, thinking)
        run_server(lambda: _load(model, options), service, listener, notice)


def server_settings(flags: dict[str, Any]) -> Settings:
    given = dict(flags)
    return Settings(api_keys=api_keys(given.pop("api_key", ()), given.pop("api_key_file", None)), **given)


def public_name(model: str) -> str:
    """Others see it, so it holds no folders."""
    return os.path.basename(os.path.abspath(model)) if os.path.exists(os.path.expanduser(model)) else model


def _load(model: str, options: Options) -> "LLM":
    from ..engine.loading import load_for_text as load

    llm = load(model, **vars(options))
    for choice in llm.plan.choices:
        notice(f"note: {choice}")
    return llm

"""`seamline serve`"""

import os
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ..errors import OptionError, SeamlineError, UnsupportedError, how_to_install
from ..options import Options
from ..server.settings import Entry, Settings, api_keys, public_name
from .command import argument, command
from .output import notice

if TYPE_CHECKING:
    from ..server.models.pool import Pool
    from .models.catalog import Catalog

_EXTRA = ("fastapi", "uvicorn", "prometheus_client", "llguidance", "markdown_it")
_MODELS = "Files, folders or hub names. Several load on demand. Default: all that `seamline list` shows."


@command
@argument("models", "[MODEL]...", _MODELS, nargs=-1)
def serve(
    models: list[str] | None,
    options: Options,
    sampling: dict[str, Any],
    thinking: dict[str, Any],
    serving: dict[str, Any],
) -> None:
    """Serve OpenAI's, Anthropic's and llama.cpp's APIs, to 4 sequences at once. Sampling flags set the defaults."""
    settings = server_settings(serving)
    if missing := [name for name in _EXTRA if find_spec(name) is None]:
        raise UnsupportedError(f"The server needs {', '.join(missing)}. {how_to_install('server')}.")
    from ..server.transport.listening import is_loopback, listen

    with listen(settings.host, settings.port) as listener:
        from ..engine.batching.generation import check_sampling
        from ..server.running import run_server
        from ..server.shared import Shared
        from .models.catalog import catalog_of

        check_sampling(sampling)
        if "WORLD_SIZE" in os.environ:
            from ..engine.cluster.ranks import current_launch

            if current_launch():
                model_for_ranks(models, serving)
        catalog = catalog_of(models or [], settings, Entry("", "", options, sampling, thinking), public_name)
        if not settings.api_keys and not is_loopback(listener):
            notice(f"warning: anyone who can reach {settings.host} can use this server. Set --api-key.")
        several = partial(_prepare_several, catalog, options, settings)
        prepare = partial(_load, catalog.entries[0]) if catalog.is_alone else several
        run_server(prepare, Shared(settings, catalog.entries, catalog.is_alone), listener, notice)


def model_for_ranks(models: Sequence[str] | None, serving: dict[str, Any]) -> str:
    if not models or len(models) > 1 or serving.keys() & {"models_dir", "config"}:
        raise UnsupportedError("A server over ranks has one model. Name it, without --models-dir or --config.")
    return models[0]


def server_settings(flags: dict[str, Any]) -> Settings:
    given = dict(flags)
    return Settings(api_keys=api_keys(given.pop("api_key", ()), given.pop("api_key_file", None)), **given)


def _load(entry: Entry, pool: "Pool") -> None:
    from ..engine.loading import load_for_text as load

    llm = load(entry.source, **vars(entry.options))
    pool.adopt(llm)
    for choice in llm.plan.choices:
        notice(f"note: {choice}")
    if llm._purpose == "generation" and llm.tokenizer.chat_template is None:
        notice("note: this model has no chat template, so it only completes text. See --chat-template-file.")


def _prepare_several(catalog: "Catalog", options: Options, settings: Settings, pool: "Pool") -> None:
    """Whatever is downloaded is downloaded now, since no request may start that."""
    from ..engine.local_models.budgets import Budgets
    from ..engine.local_models.hub_changes import fetch

    pool.budgets = Budgets.of(options, settings.models_memory_margin << 20)
    for entry in (entry for entry in catalog.entries if entry.options.devices != options.devices):
        try:
            pool.budgets.devices_for(entry.options)
        except SeamlineError as error:
            raise OptionError(f"{settings.config}, model {entry.name}: {error}") from None
    for entry in catalog.entries:
        fetch(entry.source if entry.name in catalog.named else None, entry.options)

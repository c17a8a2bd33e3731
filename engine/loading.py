"""The ways in: load a model, plan one, or load only its tokenizer."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from ..backends.devices import parse_devices
from ..backends.remote.launch import Launch, current_launch
from ..errors import DoesNotFitError, SeamlineError, SeamlineWarning
from ..formats import ModelFile, open_model
from ..options import Options
from ..scheduler.plan import Plan
from ..text import Tokenizer, read_tokenizer
from .keywords.llama_cpp_python import names_our_options
from .llm import LLM
from .model import Model
from .planning import advised, plan_model
from .plugins import read_plugins
from .session import Session
from .speculative.draft_plan import open_draft
from .text_files import read_text_file

Location = str | os.PathLike[str]
ReadTokenizer = Callable[[ModelFile, Options], Tokenizer | SeamlineError]


@names_our_options
def load(model: Location, **options: Any) -> LLM:
    """Load a GGUF file, a safetensors folder or a hub name. The options are those of docs/options.md.

    Under torchrun only rank 0 gets the model. Any other does its share until that is closed, and raises SystemExit(0).
    """
    return _load(model, options, _tokenizer)


def load_for_text(model: Location, **options: Any) -> LLM:
    """As `load`, but a model without a usable tokenizer is refused, and before it is downloaded."""
    return _load(model, options, needed_tokenizer)


def _load(model: Location, options: dict[str, Any], read: ReadTokenizer) -> LLM:
    with _described(model, Options.from_keywords(options), loading=True, read=read) as (described, planner):
        tokenizer = read(described.file, described.options)
        return LLM(session_of(described, planner(described)), tokenizer)


@names_our_options
def plan(model: Location, **options: Any) -> Plan:
    """What `load` would do with these options. It reads only headers, and returns a plan that does not fit too."""
    with _described(model, Options.from_keywords(options), loading=False) as (described, planner):
        if described.options.tokenizer or described.options.chat_template_file:
            _tokenizer(described.file, described.options)  # refuse what `load` would refuse
        return advised(described, planner(described))


def load_tokenizer(model: Location) -> Tokenizer:
    """A vocabulary-only GGUF, a `tokenizer.json` or a hub name will do. No weights are downloaded."""
    return read_tokenizer(open_model(model, download=False))


def describe(
    model: Location, options: Options, *, download: bool, check: Callable[[Model], None] = Model.check
) -> Model:
    """Before any weights are downloaded, `check` gets the model as its headers describe it."""

    def with_draft(file: ModelFile, download: bool) -> Model:
        draft = open_draft(file, options, download=download, before_download=lambda d: check(Model(file, options, d)))
        return Model(file, options, draft)

    parse_devices(options.devices)  # a typing error should not wait for a download
    read_plugins(options.plugin)
    file = open_model(model, download=download, before_download=lambda headers: check(with_draft(headers, False)))
    return with_draft(file, download)


def start_session(model: Model) -> Session:
    """In this process alone."""
    return session_of(model, plan_model(model))


def open_session(model: Location, options: Options) -> Session:
    """As `load` does, without a tokenizer."""
    with _described(model, options, loading=True) as (described, planner):
        return session_of(described, planner(described))


def do_share(launch: Launch, model: Location, options: Options, *, loading: bool) -> None:
    """For a rank other than 0."""
    from .cluster.ranks import work

    work(launch, partial(describe, model, options, download=loading), loading=loading)


@contextmanager
def _described(
    model: Location, options: Options, *, loading: bool, read: ReadTokenizer | None = None
) -> Iterator[tuple[Model, Callable[[Model], Plan]]]:
    """The model, and what plans it: for this process, or for its cluster."""
    launch = current_launch()
    if launch is None:
        yield describe(model, options, download=loading, check=partial(_check_loadable, read)), plan_model
        return
    if launch.rank:
        do_share(launch, model, options, loading=loading)
        from ..backends.remote.rendezvous import leave_word_at_exit

        leave_word_at_exit(launch)
        raise SystemExit(0)
    from .cluster.ranks import joined, plan_over_ranks

    with joined(launch) as mesh:
        yield describe(model, options, download=loading), partial(plan_over_ranks, mesh, loading=loading)
    if not loading:
        mesh.close()


def _check_loadable(read: ReadTokenizer | None, model: Model) -> None:
    if read:
        read(model.file, model.options)
    if not (planned := plan_model(model)).fits:
        raise DoesNotFitError(planned.refusal())


def session_of(model: Model, planned: Plan) -> Session:
    for warning in planned.warnings if planned.fits else ():
        warnings.warn(warning, SeamlineWarning, stacklevel=3)
    return Session(model, planned)


def needed_tokenizer(file: ModelFile, options: Options) -> Tokenizer:
    if isinstance(tokenizer := _tokenizer(file, options), SeamlineError):
        raise tokenizer
    return tokenizer


def _tokenizer(file: ModelFile, options: Options) -> Tokenizer | SeamlineError:
    try:
        tokenizer = load_tokenizer(options.tokenizer) if options.tokenizer else read_tokenizer(file)
    except SeamlineError as error:
        if options.tokenizer or options.chat_template_file:
            raise
        return error
    if options.chat_template_file:
        tokenizer.chat_template = read_text_file(options.chat_template_file, "chat_template_file")
    return tokenizer

"""The ways in: load a model, plan one, or load only its tokenizer."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from ..backends.devices import parse_devices
from ..backends.remote.launch import Launch, current_launch
from ..errors import DoesNotFitError, ModelFileError, OptionError, SeamlineError, SeamlineWarning, UnsupportedError
from ..formats import ModelFile, open_model
from ..options import Options
from ..scheduler.plan import Plan
from ..text import Tokenizer, read_tokenizer
from .embedding.model import EmbeddingModel, is_embedder, predicting
from .images.finding import open_projector
from .keywords.llama_cpp_python import names_our_options
from .llm import LLM
from .model import Model
from .planning import advised, plan_model
from .plugins import read_plugins
from .session import Session
from .speculative.draft_plan import open_draft
from .text_files import read_text_file
from .weights.adapters.opening import base_of, open_adapter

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
        return llm_of(described, planner(described), tokenizer)


def llm_of(model: Model, planned: Plan, tokenizer: Tokenizer | SeamlineError) -> LLM:
    _warn_of(planned)
    if isinstance(model, EmbeddingModel):
        from .embedding.llm import EmbeddingLLM

        return EmbeddingLLM(model, planned, tokenizer, partial(_predictor_of, model, tokenizer))
    return LLM(Session(model, planned), tokenizer)


def _predictor_of(embedder: EmbeddingModel, tokenizer: Tokenizer | SeamlineError) -> LLM:
    options = replace(predicting(embedder.given_options), mmproj=False)
    return LLM(start_session(_with_companions(embedder.file, options, Model.check, download=True)), tokenizer)


@names_our_options
def plan(model: Location, **options: Any) -> Plan:
    """What `load` would do with these options. It reads only headers, and returns a plan that does not fit too."""
    with _described(model, Options.from_keywords(options), loading=False) as (described, planner):
        if described.options.tokenizer or described.options.chat_template_file:
            _tokenizer(described.file, described.options)  # refuse what `load` would refuse
        return advised(described, planner(described))


def load_tokenizer(model: Location) -> Tokenizer:
    """A vocabulary-only GGUF, a `tokenizer.json` or a hub name will do. No weights are downloaded."""
    file = open_model(model, download=False)
    base = base_of(file) if file.read_text("tokenizer.json") is None else None
    return read_tokenizer(open_model(base, download=False) if base else file)


def describe(
    model: Location,
    options: Options,
    *,
    download: bool,
    check: Callable[[Model], None] = Model.check,
    finds_projector: bool = False,
) -> Model:
    """Before any weights are downloaded, `check` gets the model as its headers describe it.

    With `finds_projector`, that of a hub repository joins the model unasked, if it runs and fits.
    """

    def check_headers(headers: ModelFile) -> None:
        if not base_of(headers):
            check(_with_companions(headers, options, check, download=False))

    parse_devices(options.devices)  # a typing error should not wait for a download
    read_plugins(options.plugin)
    options = replace(options, mmproj=False) if options.mmproj is None and not finds_projector else options
    file = open_model(model, download=download, before_download=check_headers)
    if base := base_of(file):
        options, adapter = _with_adapter(options, os.fsdecode(model), file), file
        try:
            file = open_model(base, download=download, before_download=check_headers)
        except ModelFileError as error:  # it is often a path on the machine that trained it
            remedy = "Or name the model, and give the adapter with --lora."
            raise ModelFileError(f"{model} is an adapter for {base}. {error} {remedy}") from None
        if base_of(file):
            raise OptionError(
                f"The base of {model} is {base}, another adapter. Name their model, and both with --lora."
            )
        from .embedding.folder import with_modules_of

        file = with_modules_of(adapter, file)
    return _with_companions(file, options, check, download=download)


def _with_adapter(options: Options, name: str, adapter: ModelFile) -> Options:
    """One that was named in its model's place. It may have been trained with a tokenizer of its own."""
    has_tokenizer = adapter.read_text("tokenizer.json") is not None
    tokenizer = options.tokenizer or (name if has_tokenizer else None)
    return replace(options, lora=((name, 1.0), *options.lora), tokenizer=tokenizer)


def _with_companions(file: ModelFile, options: Options, check: Callable[[Model], None], *, download: bool) -> Model:
    """With its adapters, draft model and projector."""
    adapters = [(open_adapter(path, download=download), scale) for path, scale in options.lora]
    if is_embedder(file, options):
        return EmbeddingModel(file, options, None, adapters)

    def check_projector(projector: ModelFile) -> None:
        model = Model(file, options, draft, adapters, projector)
        model.check()
        if options.mmproj is None:
            if not (seeing := plan_model(model, remedies=False)).fits:
                raise DoesNotFitError("the model would not fit with it")
            chosen = seeing.trial.arrangement
            if not chosen.units and not chosen.in_file:  # with no card and no paging, nothing was displaced
                return
            blind = plan_model(Model(file, options, draft, adapters), remedies=False)
            if chosen.displaces_more_than(blind.trial.arrangement):
                raise DoesNotFitError(
                    "it would push the model's weights to slower memory; --vision loads it all the same"
                )

    draft = open_draft(
        file, options, download=download, before_download=lambda d: check(Model(file, options, d, adapters))
    )
    file, projector = open_projector(file, options, download=download, check=check_projector)
    return Model(file, options, draft, adapters, projector)


def start_session(model: Model) -> Session:
    """In this process alone."""
    return session_of(model, plan_model(model))


def open_session(model: Location, options: Options) -> Session:
    """As `load` does, without a tokenizer, and with a projector only if that is asked for."""
    options = replace(predicting(options), mmproj=options.mmproj or False)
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
        check = partial(_check_loadable, read)
        described = describe(model, options, download=loading, check=check, finds_projector=True)
        yield described, partial(plan_model, cached=loading)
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
    if isinstance(model, EmbeddingModel):
        raise UnsupportedError(
            f"{model.file.name} is a model for {model.purpose}, and predicts no tokens. Name a language model."
        )
    _warn_of(planned)
    return Session(model, planned)


def _warn_of(planned: Plan) -> None:
    for warning in planned.warnings if planned.fits else ():
        warnings.warn(warning, SeamlineWarning, stacklevel=4)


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

"""Finds the projector that the options ask for, or that a hub repository keeps beside its GGUF models."""

import os
import re
from collections.abc import Callable
from dataclasses import replace

from ...errors import ModelFileError, SeamlineError, UnsupportedError
from ...formats import ModelFile, open_model
from ...formats.hub_names import quant_label
from ...formats.ollama.store import SCHEME, projector_blob
from ...options import Options

PROJECTOR_NAME = re.compile(r"mmproj[^/]*\.gguf$", re.IGNORECASE)
_PREFERRED = ("Q8_0", "F16", "BF16", "F32")


def open_projector(
    file: ModelFile, options: Options, *, download: bool, check: Callable[[ModelFile], object]
) -> tuple[ModelFile, ModelFile | None]:
    """The model's file and its projector's. `check` gets the latter before it is downloaded, and may raise.

    If one that nobody asked for is of no use, the model's file gets a note that says why.
    """
    if isinstance(options.mmproj, str):
        return file, _opened(options.mmproj, download, check)
    if options.mmproj:
        return file, file if file.container == "safetensors" else _opened(_own_projector(file), download, check)
    if options.mmproj is False or not (name := hub_projector(file)):
        return file, None
    from .refusals import Refusal

    refusal = Refusal(file, name, options)

    def remembering(projector: ModelFile) -> None:
        try:
            check(projector)
        except (ModelFileError, UnsupportedError) as error:  # unlike a lack of memory or of a connection, these last
            refusal.keep(str(error))
            raise

    if not (reason := refusal.recall()):
        try:
            found = _opened(name, download, remembering)
        except SeamlineError as error:
            reason = str(error)
        else:
            note = "the repository has a projector; --no-mmproj leaves it out"
            return file, replace(found, notes=(*found.notes, note))
    return replace(file, notes=(*file.notes, f"the repository's projector is left out: {reason}")), None


def _opened(name: str, download: bool, check: Callable[[ModelFile], object]) -> ModelFile:
    def checked(headers: ModelFile) -> None:
        check(headers)

    checked(projector := open_model(name, download=download, before_download=checked))
    return projector


def hub_projector(file: ModelFile) -> str | None:
    """The name of the one in the repository of a hub GGUF."""
    names = [name for name in _beside(file) if not os.path.isabs(name)]
    return _best(names, file) if names else None


def _beside(file: ModelFile) -> list[str]:
    return [name for name in file.neighbours() if PROJECTOR_NAME.search(name)]


def _own_projector(file: ModelFile) -> str:
    if names := _beside(file):
        return _best(names, file)
    if file.name.startswith(SCHEME) and (blob := projector_blob(file.name)):
        return str(blob)
    if any(name.startswith("v.") for name in file.tensors):
        raise UnsupportedError(
            f"{file.name} holds its vision tower in Ollama's own form, which Seamline does not read. "
            "Name the model's mmproj file from llama.cpp's converter, with --mmproj."
        )
    raise ModelFileError(
        f"{file.name} has no mmproj file beside it. Name its projector with --mmproj, or leave out --vision."
    )


def _best(names: list[str], file: ModelFile) -> str:
    """A folder may hold several models' projectors, and each in several types."""

    def rank(name: str) -> tuple[int, int, int, str]:
        base = re.split(r"[:/\\]", name)[-1].upper()
        own, label = _words(base) - {"MMPROJ", "MODEL", "GGUF"}, quant_label(base)
        return (
            len(own - models - _words(label)),
            -len(own & models - _words(label)),
            [*_PREFERRED, label].index(label),
            name,
        )

    models = _words(os.path.basename(file.name.rstrip("/")))
    return min(names, key=rank)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[A-Z0-9]+", name.upper()))

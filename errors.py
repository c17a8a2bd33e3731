"""Every error that Seamline raises on purpose. A message names the cause and the remedy."""

import os
import shlex
import signal
import sys
import traceback

EXTRAS = {
    "cluster": ("torch>=2.11",),
    "cuda": ("torch>=2.11", "triton>=3.6"),
    "server": ("fastapi>=0.168", "llguidance>=1.9", "markdown-it-py>=4", "prometheus-client>=0.26", "uvicorn>=0.58,<1"),
}
"""As in pyproject.toml."""


def how_to_install(extra: str) -> str:
    """Seamline is on no package index, and `pip` may be another environment's: so name the packages and this Python."""
    python = sys.executable if os.name == "nt" else shlex.quote(sys.executable)
    packages = " ".join(f'"{package}"' for package in EXTRAS[extra])
    return f"Install the {extra} extra with `{python} -m pip install {packages}`"


def is_from_signal_handler(error: BaseException) -> bool:
    """For code that must catch any error of a stranger's. A handler raises wherever the main thread happens to be."""
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


class SeamlineError(Exception):
    """Base of all errors below."""


class ModelFileError(SeamlineError):
    """A model is missing, damaged, or not a model."""


class UnsupportedError(SeamlineError):
    """A valid model or request needs something that Seamline does not do."""


class OptionError(SeamlineError):
    """An option or argument has a value that cannot be used."""


class DoesNotFitError(SeamlineError):
    """The plan needs more memory than a device has."""


class ContextFullError(SeamlineError):
    """There are more tokens than the context holds."""


class NumericsError(SeamlineError):
    """The model produced values that are not finite."""


class ParseError(SeamlineError):
    """A reply is cut off, or is not what its Pydantic model allows."""


class DeviceError(SeamlineError):
    """A device is absent, unusable or failed."""


class GraphError(SeamlineError):
    """A graph breaks a type rule or an invariant."""


class SeamlineWarning(UserWarning):
    """Something works, but not in the way that the user may expect."""

"""What a server is told when it starts, and its fixed limits."""

import os
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from ..errors import OptionError, SeamlineWarning
from ..options import Options

PARALLEL = 4
IDLE_SECONDS, MOST_IDLE_SECONDS = 300, 1 << 24
BODY_MIB, BODY_MIB_WITH_IMAGES = 8, 32
KEY_VARIABLE = "SEAMLINE_API_KEY"
_KEY_FILE_VARIABLE = "LLAMA_ARG_API_KEY_FILE"
LLAMA_KEY_VARIABLES = ("LLAMA_API_KEY", "LLAMA_ARG_API_KEY", _KEY_FILE_VARIABLE)
"""llama.cpp does not read the second, but whoever sets it means the server to be closed."""

MOST_NESTING = 64
MOST_CHOICES = 32
MOST_TEXTS = 4096
"""To embed or rank in one request, whose result is held whole."""
MOST_QUERY_CHARACTERS = 1 << 23
"""Of a query's copies, one for each document."""
MOST_IGNORED = 16
MOST_COUNTED = 1 << 17
"""The tokens of a prompt that is only counted or shown, unless twice the context is more."""
MOST_TOP_LOGPROBS = 20
LONGEST_TO_TOKENIZE = 1 << 20
MOST_STOPS, LONGEST_STOP = 64, 1024  # they are searched for at each token, on the thread that all requests share

ReasoningFormat = Literal["auto", "deepseek", "deepseek-legacy", "none"]

_LISTED_KEY = re.compile(r'(?:^|,)(?:"((?:[^"]|"")*)"(?=,|$)|([^,]*))')
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/\s*]+")


@dataclass(frozen=True)
class Entry:
    """A model that the server offers. `sampling` and `thinking` are keywords of `chat`."""

    name: str
    source: str
    options: Options
    sampling: Mapping[str, Any]
    thinking: Mapping[str, Any]
    idle_seconds: float | None = None
    """None keeps it until its room is needed."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 8080
    alias: str | None = None
    api_keys: Sequence[str] = field(default=(), repr=False)
    cors_origins: Sequence[str] = ()
    allowed_hosts: Sequence[str] = ()
    reasoning_format: str = "auto"
    stream_tool_calls: bool = False
    spm_infill: bool = False
    ui: bool = True
    max_queue: int = 128
    max_body_mib: int | None = None
    timeout: int = 60
    drain_timeout: int = 30
    models_dir: str | None = None
    config: str | None = None
    idle_seconds: int | None = None
    models_max: int = 0
    models_memory_margin: int = 0

    def __post_init__(self) -> None:
        for flag, value, lowest, highest in (
            ("--port", self.port, 0, 65535),
            ("--max-queue", self.max_queue, 0, 1 << 20),
            ("--max-body-mib", self.body_mib(False), 1, 1024),
            ("--timeout", self.timeout, 1, 1 << 24),
            ("--drain-timeout", self.drain_timeout, 0, 1 << 24),
            ("--idle-seconds", self.idle_seconds or 0, -1, MOST_IDLE_SECONDS),
            ("--models-max", self.models_max, 0, 1 << 20),
            ("--models-memory-margin", self.models_memory_margin, 0, 1 << 30),
        ):
            if not lowest <= value <= highest:
                raise OptionError(f"{flag} is {value}; it must be a whole number from {lowest} to {highest}.")
        if self.reasoning_format not in get_args(ReasoningFormat):
            known = ", ".join(get_args(ReasoningFormat))
            raise OptionError(f"--reasoning-format is {self.reasoning_format!r}; it must be one of {known}.")
        if not self.host.strip():  # to the system, an empty name means every address
            raise OptionError("--host is empty. Name an address, or 0.0.0.0 for all of them.")
        origins = [origin.strip().rstrip("/").lower() for item in self.cors_origins for origin in item.split(",")]
        for origin in origins:
            if origin != "*" and not _ORIGIN.fullmatch(origin):
                raise OptionError(f"--cors-origins has {origin!r}; an origin is * or like http://localhost:3000.")
        object.__setattr__(self, "cors_origins", tuple(origins))
        hosts = [host.strip().lower().removesuffix(".") for item in self.allowed_hosts for host in item.split(",")]
        for host in hosts:
            if not re.fullmatch(r"\*|[\w.-]+", host, re.ASCII):
                rule = "it takes * or names such as host.docker.internal, with no scheme or port"
                raise OptionError(f"--allowed-hosts has {host!r}; {rule}.")
        object.__setattr__(self, "allowed_hosts", tuple(hosts))

    def body_mib(self, with_images: bool) -> int:
        usual = BODY_MIB_WITH_IMAGES if with_images else BODY_MIB
        return usual if self.max_body_mib is None else self.max_body_mib


def public_name(model: str) -> str:
    """Others see it, so it holds no folders."""
    return os.path.basename(os.path.abspath(model)) if os.path.exists(os.path.expanduser(model)) else model


def api_keys(given: Sequence[str], file: str | None) -> list[str]:
    """From the flags, or else our variable, or else llama.cpp's.

    A source without a key is refused, lest an unset variable open the server.
    """
    sources = {"--api-key": [key for item in given for key in _listed_keys(item)]} if given else {}
    if file is not None:
        sources[f"The file {file}"] = _keys_in_file(file, "--api-key-file")
    if not sources and KEY_VARIABLE in os.environ:
        sources[KEY_VARIABLE] = os.environ[KEY_VARIABLE].split(",")
    variables = {name: os.environ[name] for name in LLAMA_KEY_VARIABLES if name in os.environ}
    if sources and variables:
        message = f"Keys from {' and '.join(variables)} are not accepted, since the server was given others."
        warnings.warn(message, SeamlineWarning, stacklevel=2)
    else:
        for name, value in variables.items():
            is_file = name == _KEY_FILE_VARIABLE and value
            sources[name] = _keys_in_file(value, name) if is_file else [key for key in _listed_keys(value) if key]
    for source, keys in sources.items():
        if not keys or not all(re.fullmatch("[!-~]+", key.strip()) for key in keys):
            raise OptionError(f"{source} gives no usable key. A key is one or more ASCII characters, without spaces.")
    return [key.strip() for keys in sources.values() for key in keys]


def _listed_keys(text: str) -> list[str]:
    """A key in double quotes may hold commas. Unlike in CSV, a quote that is never closed is part of the key."""
    return [plain or quoted.replace('""', '"') for quoted, plain in _LISTED_KEY.findall(text)]


def _keys_in_file(path: str, source: str) -> list[str]:
    from ..engine.text_files import read_text_file

    lines = map(str.strip, read_text_file(path, source).splitlines())
    return [line for line in lines if line and not line.startswith("#")]

"""Finds a model's architecture and rewrites: in the user's plugin files, the registry, or installed packages."""

import hashlib
import os
import sys
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from ..errors import OptionError, UnsupportedError
from ..formats import ModelFile
from ..graph.blame import blame
from ..models.common.registry import Architecture, file_of, registered, withdraw
from ..models.common.settings import Settings
from ..passes.plugin_rewrites import REGISTERED, PluginRewrite

ENTRY_POINTS = "seamline.architectures"
_FAMILY_LETTERS, _ALIKE = 3, 0.7
_GUIDE = "see docs/architectures.md"


class Offered(NamedTuple):
    architectures: list[Architecture]
    rewrites: list[PluginRewrite]


def find_architecture(file: ModelFile, plugins: Sequence[str]) -> Architecture:
    key = "general.architecture" if file.container == "gguf" else "model_type"
    wanted = str(file.metadata.get(key))[:80]

    def suits(architecture: Architecture, kind: str) -> bool:
        if kind != wanted or not architecture.checkpoint.when:
            return True
        with architecture.faults_explained(file.name):
            return architecture.checkpoint.when(Settings(file.metadata, file.name))

    def known(name: str = "") -> dict[str, Architecture]:
        candidates = [*registered(name), *read_plugins(plugins).architectures]
        if file.container == "gguf":
            # A built-in file may add a kind of checkpoint to another's architecture. That is not for a GGUF.
            own = (each for each in candidates if not each.built_in or each.module.endswith(f".{file_of(each.name)}"))
            return {each.name: each for each in own}
        return {kind: each for each in candidates for kind in each.checkpoint.model_types if suits(each, kind)}

    if file.container == "gguf" and (found := known(wanted).get(wanted)):
        return found
    # Listing the installed packages is slow, so it waits until a name is unknown.
    faults = [] if wanted in known() else list(_import_installed())
    if found := known().get(wanted):
        return found
    nearest = _nearest(wanted, {kind: each for kind, each in known().items() if each.built_in})
    raise UnsupportedError(
        f"{file.name} has the {key} {wanted!r}, which Seamline does not know. It knows: {', '.join(sorted(known()))}. "
        f"The nearest built-in one is {nearest.name}. You can add yours in a short Python file like "
        f"models/{nearest.module.rpartition('.')[2]}.py: {_GUIDE}.{''.join(faults)}"
    )


def _nearest(wanted: str, choices: dict[str, Architecture]) -> Architecture:
    """Families share the start of their names. A name like none of them is most likely a plain decoder's."""

    def likeness(name: str) -> tuple[int, float]:
        common_start = max(count for count in range(len(name) + 1) if wanted.lower().startswith(name[:count]))
        return common_start, SequenceMatcher(None, name, wanted.lower()).ratio()

    kin = [name for name in choices if likeness(name)[0] >= _FAMILY_LETTERS or likeness(name)[1] > _ALIKE]
    return choices[max(kin, key=likeness, default="llama")]


def rewrites_for(plugins: Sequence[str]) -> list[PluginRewrite]:
    own = read_plugins(plugins).rewrites  # first, as a plugin may import a module that registers more
    return [*REGISTERED, *own]


def read_plugins(paths: Sequence[str]) -> Offered:
    """What these files add. It is not registered: a model that is loaded without them has none of it."""
    found = Offered([], [])
    for name in paths:
        path = Path(os.path.expanduser(name)).absolute()
        try:
            code = path.read_bytes()
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise OptionError(f"The plugin {name} cannot be read ({reason}). Name a Python file.") from None
        architectures, rewrites = _run_plugin(path, code)
        found = Offered(found.architectures + architectures, found.rewrites + rewrites)
    return found


def plugin_warnings(paths: Sequence[str], used: Architecture) -> Iterator[str]:
    offered, rewrites = read_plugins(paths)
    if offered and used not in offered and not rewrites:
        names = ", ".join(each.name for each in offered)
        yield f"plugin has no effect: it adds {names}, but this model's architecture is {used.name}"


@cache
def _run_plugin(path: Path, code: bytes) -> Offered:
    module = ModuleType(f"seamline_plugin_{hashlib.sha256(bytes(path) + code).hexdigest()[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses look for it there
    before, rewrites_before = len(registered()), len(REGISTERED)
    try:
        exec(compile(code, path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        fault = blame(error, module.__name__)
        if isinstance(error, SyntaxError) and error.lineno:
            fault = f"SyntaxError: {error.msg}\n  at {error.filename}:{error.lineno}: {(error.text or '').strip()}"
        raise OptionError(f"The plugin {path} failed: {fault}") from error
    finally:
        found = Offered(registered()[before:], [each for each in REGISTERED if each.module == module.__name__])
        withdraw(module.__name__)
        REGISTERED[:] = [each for each in REGISTERED if each not in found.rewrites]
    if not any(found) and len(REGISTERED) == rewrites_before:
        raise OptionError(
            f'The plugin {path} adds no architecture. It needs @seamline.architecture("name") or @seamline.rewrite: '
            f"{_GUIDE}."
        )
    return found


def _import_installed() -> Iterator[str]:
    """Gives what went wrong. One broken package must not hide the others."""
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINTS):
        try:
            entry.load()
        except Exception as error:
            yield f"\nThe installed plugin {entry.name} failed: {blame(error, entry.value.partition(':')[0])}"

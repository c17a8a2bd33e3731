"""Turns generated source into functions that a kernel can be given as a constant."""

import hashlib
import linecache
from functools import cache
from pathlib import Path

from . import primitives

_PRIMITIVES = Path(primitives.__file__).read_text("utf-8")


class Functions:
    """Its attributes are the source's functions. They may use all that `primitives` has."""

    def __init__(self, source: str) -> None:
        # Triton caches a kernel by its constants' text, so this names all that the code depends on.
        self._name = f"expression_{hashlib.sha256((_PRIMITIVES + source).encode()).hexdigest()[:24]}"
        # Triton reads a function's source through `inspect`, which looks here before it looks for a file.
        linecache.cache[self._name] = (len(source), None, source.splitlines(keepends=True), self._name)
        scope = {name: value for name, value in vars(primitives).items() if not name.startswith("_")}
        exec(compile(source, self._name, "exec"), scope | {"__name__": self._name}, vars(self))

    def __repr__(self) -> str:
        return self._name


functions_of = cache(Functions)

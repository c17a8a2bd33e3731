"""Seamline's own source, for whatever is valid only while that stays the same."""

import os
from pathlib import Path

ROOT = Path(__file__).parents[1]
COMPILER = ("backends", "engine", "formats", "graph", "models", "passes", "scheduler")
"""The folders that decide a model's graphs and numbers."""


def source_files(*folders: str) -> list[str]:
    """In the same order on every system. An editor's lock, which is a link to nothing, is none of them."""
    found = []
    for top in folders:
        for folder, below, names in os.walk(ROOT / top):
            below[:] = sorted(set(below) - {"__pycache__"})
            found += [os.path.join(folder, name) for name in sorted(names) if name.endswith(".py")]
    return list(filter(os.path.isfile, found))

"""The search's result, as the source of backends/cuda/lowering/tuned.py."""

import json
from collections.abc import Mapping

from seamline.backends.cuda.lowering import tuned

from .candidates import Tile


def tuned_source(capability: int, winners: Mapping[str, Tile]) -> str:
    """What the file has now, with these. An empty tile says that the usual one won."""
    table: dict[int, Mapping[str, Tile]] = {**tuned.TUNED, capability: {**tuned.TUNED.get(capability, {}), **winners}}
    lines = []
    # A value to a line, with a comma after each, is a form that ruff leaves alone.
    for number, tiles in sorted(table.items()):
        entries = []
        for key, tile in sorted(entry for entry in tiles.items() if entry[1]):
            values = [f"            {json.dumps(name)}: {json.dumps(value)}," for name, value in tile.items()]
            opening = f"        {json.dumps(key)}: {{"
            entries += [opening + "  # noqa: E501" * (len(opening) > 120), *values, "        },"]
        lines += [f"    {number}: {{", *entries, "    },"] if entries else []
    body = "\n".join(["{", *lines, "}"]) if lines else "{}"
    return f'"""{tuned.__doc__}"""\n\nTUNED: dict[int, dict[str, dict[str, int | str]]] = {body}\n'

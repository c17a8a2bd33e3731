"""Files of vectors, written as the rows come."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

import numpy as np
from numpy.lib.format import write_array_header_1_0
from numpy.typing import NDArray

from ..errors import OptionError
from ..formats.atomic import replace_when_done

Rows = NDArray[np.float32]


def write_vectors(path: str, batches: Iterable[Rows]) -> None:
    """Whole or not at all. No batch is asked for until the file is known to be writable."""
    write = _WRITERS.get(os.path.splitext(path)[1].lower())
    if write is None:  # which also spares a model or a text that was named by a slip
        raise OptionError(f"The format of {path} is unknown. Give a name that ends in .npy or .jsonl.")
    with replace_when_done(path) as partial, partial.open("wb") as file:
        write(file, batches)


def json_lines(batches: Iterable[Rows]) -> Iterator[str]:
    return (json.dumps(row.tolist(), separators=(",", ":")) for rows in batches for row in rows)


def _write_json_lines(file: BinaryIO, batches: Iterable[Rows]) -> None:
    file.writelines(f"{line}\n".encode() for line in json_lines(batches))


def _write_npy(file: BinaryIO, batches: Iterable[Rows]) -> None:
    """NumPy pads a header so that the count of rows can grow in place."""
    count = 0
    for rows in batches:
        count += len(rows)
        file.seek(0)
        write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (count, rows.shape[1])})
        file.seek(0, os.SEEK_END)
        file.write(rows.astype("<f4", copy=False).tobytes())


_WRITERS: dict[str, Callable[[BinaryIO, Iterable[Rows]], None]] = {
    ".npy": _write_npy,
    ".jsonl": _write_json_lines,
    ".ndjson": _write_json_lines,
    ".json": _write_json_lines,
}

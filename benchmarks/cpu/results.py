"""The figures measured so far, kept in a JSON file."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from seamline.backends.cpu.isa import best_isa

from ..machine import cpu_name
from ..peer_cache import whole_or_absent
from ..processes import BenchmarkError
from .contest import Figures
from .files import in_usual_order

_FORMAT = 3


@dataclass(frozen=True)
class Machine:
    cpu: str
    isa: str
    threads: int

    @classmethod
    def here(cls, threads: int) -> Self:
        return cls(cpu_name(), best_isa().name, threads)

    @property
    def has_vnni(self) -> bool:
        return "vnni" in self.isa

    def __str__(self) -> str:
        return f"{self.cpu}, {self.isa}, {self.threads} thread{'s' * (self.threads > 1)}"


@dataclass
class Results:
    machine: Machine
    rows: dict[str, dict[str, Figures]] = field(default_factory=dict)
    """By row, then by file."""

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            saved = json.loads(path.read_text("utf-8"))
            if saved["format"] != _FORMAT:
                raise ValueError(f"its format is {saved['format']}")
            return cls(Machine(**saved["machine"]), {row: dict(files) for row, files in saved["rows"].items()})
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise BenchmarkError(f"{path} holds no saved figures ({error}). Name another file with --json.") from None

    def write(self, path: Path) -> None:
        with whole_or_absent(path) as draft:
            draft.write_text(json.dumps({"format": _FORMAT, **asdict(self)}, indent=1) + "\n", "utf-8")

    def row(self, name: str) -> dict[str, Figures]:
        files = self.rows.get(name, {})
        return {file: files[file] for file in in_usual_order(list(files))}

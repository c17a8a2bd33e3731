"""Every result, as a line of JSON that is written the moment it is known. Several processes share one journal."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from filelock import FileLock

from ..peer_cache import whole_or_absent

Status = Literal["listed", "started", "passed", "skipped", "failed", "crashed"]
WRONG = ("failed", "crashed")
ITEMS, SETTING_UP = "(items)", "(setting up)"


class Record(NamedTuple):
    stage: str
    item: str
    status: Status
    value: Any = None
    """The figures if it passed; else why not; the process that started it; or the names that were listed."""
    seconds: float = 0.0


class Journal:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "results.jsonl"
        self._lock = FileLock(folder / ".lock")

    def add(self, record: Record) -> None:
        # The break comes first, so that a line that was cut short spoils no other.
        with self._lock, self._path.open("a", encoding="utf-8") as file:
            file.write("\n" + json.dumps(record._asdict()))

    def records(self, stage: str | None = None) -> list[Record]:
        """The latest of each item."""
        latest = {}
        for line in self._path.read_text("utf-8").splitlines() if self._path.exists() else ():
            with suppress(ValueError, TypeError):
                record = Record(**json.loads(line))
                latest[record.stage, record.item] = record
        return [record for record in latest.values() if stage in (None, record.stage)]

    def values(self, stage: str) -> dict[str, Any]:
        return {record.item: record.value for record in self.records(stage) if record.status == "passed"}

    def claim(self, stage: str, item: str) -> bool:
        """Whether nobody had started it. If so, this process now has."""
        with self._lock:
            if free := all(record.item != item for record in self.records(stage)):
                self.add(Record(stage, item, "started", os.getpid()))
        return free

    def forget(self, unwanted: Callable[[Record], bool]) -> None:
        with self._lock, whole_or_absent(self._path) as draft:
            draft.write_text("\n".join(json.dumps(r._asdict()) for r in self.records() if not unwanted(r)), "utf-8")

    def remaining(self, stage: str) -> list[str] | None:
        """The items with no outcome, or None if they are not known yet."""
        records = {record.item: record for record in self.records(stage)}
        if ITEMS not in records:
            return None
        return [name for name in records[ITEMS].value if name not in records or records[name].status == "started"]

    def is_finished(self, stage: str) -> bool:
        return self.remaining(stage) == [] or any(record.item == SETTING_UP for record in self.records(stage))

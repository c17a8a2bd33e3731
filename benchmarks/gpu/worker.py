"""Inside a stage's process: takes the items that nobody has started, and records how each ends."""

import faulthandler
import random
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from .bundle import from_tests
from .journal import ITEMS, SETTING_UP, Record, Status
from .setting import Setting
from .stages import STAGES

Item = Callable[[], Any]
"""Gives its figures, or raises."""
_ITEM_SECONDS = 240
"""A kernel that hangs would else take all of every later call."""


class NotApplicableError(Exception):
    """An item cannot run on this machine, and nothing is wrong."""


@dataclass(frozen=True)
class Worker:
    stage: str
    setting: Setting

    def run(self, items: Mapping[str, Item], spread: bool = False) -> None:
        """With `spread`, each process starts somewhere else: for items that share work with their neighbours."""
        journal = self.setting.journal
        if journal.remaining(self.stage) is None:
            journal.add(Record(self.stage, ITEMS, "listed", list(items)))
        names = journal.remaining(self.stage) or []
        first = random.randrange(len(names)) if spread and names else 0
        for name in names[first:] + names[:first]:
            if not journal.claim(self.stage, name):
                continue
            start = time.monotonic()
            faulthandler.dump_traceback_later(_ITEM_SECONDS, exit=True, file=sys.__stderr__ or 2)
            status, value = _outcome(items.get(name, _removed))
            faulthandler.cancel_dump_traceback_later()
            journal.add(Record(self.stage, name, status, value, round(time.monotonic() - start, 2)))
            if status == "failed" and not card_still_works():
                return  # the driver starts a new process for the rest


def _removed() -> None:
    raise NotApplicableError("the code has changed since this item was listed")


def _outcome(item: Item) -> tuple[Status, Any]:
    try:
        return "passed", item()
    except NotApplicableError as reason:
        return "skipped", str(reason)
    except Exception:
        return "failed", traceback.format_exc()


def card_still_works() -> bool:
    """After a fault such as a wrong address, every call of that process fails."""
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def main(stage: str, setting: Setting) -> None:
    faulthandler.enable()
    try:
        if setting.rehearse:
            tiles = from_tests("interpreter_tiles")
            tiles.tuning.from_table = tiles.large_tiles
        import_module(f".stages.{STAGES[stage].module}", __package__).run(Worker(stage, setting))
    except NotApplicableError as reason:
        setting.journal.add(Record(stage, SETTING_UP, "skipped", str(reason)))
    except Exception:
        setting.journal.add(Record(stage, SETTING_UP, "failed", traceback.format_exc()))

"""Decides which thread may use the model. No thread is there only to run steps: whoever waits for a reply does."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ...errors import SeamlineError

Claim = tuple[int, Callable[[], object] | None]
"""A thread, and what says that it has been served. None if nobody else can serve it."""


class StepLock:
    """A fair lock, whose waiters may be served by its holder and then leave without having held it.

    A stream takes it for every token, so with no rival that is one change to a list, and no system call.
    """

    def __init__(self) -> None:
        self.claims: list[Claim] = []
        """The first one holds it."""
        self._changed = threading.Condition()

    def take(self, mine: Claim) -> bool:
        """False if it was served first. Either way, and after any exception, `withdraw` must follow."""
        self.claims.append(mine)
        if self.claims[0] is mine:
            return True
        served = mine[1] or bool
        with self._changed:
            while (holder := self.claims[0]) is not mine and not served():
                if holder[0] == mine[0]:
                    raise SeamlineError("The model was called from inside one of its own steps. Call it afterwards.")
                self._changed.wait()
        return self.claims[0] is mine

    def withdraw(self, mine: Claim) -> None:
        if mine in self.claims:
            self.claims.remove(mine)
        if self.claims:
            with self._changed:
                self._changed.notify_all()

    @contextmanager
    def claim(self, *, wait: bool = True) -> Iterator[bool]:
        """Whether this thread holds it."""
        mine: Claim = (threading.get_ident(), None if wait else lambda: True)
        try:
            yield self.take(mine)
        finally:
            self.withdraw(mine)

    def is_wanted(self) -> bool:
        """For the holder, between steps: wakes those who are served, and says whether one needs the lock itself."""
        waiters = [served for _, served in self.claims[1:]]
        if any(served and served() for served in waiters):
            with self._changed:
                self._changed.notify_all()
        return None in waiters

"""What becomes of a loaded model in the child of a fork, where only the forking thread lives on."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Protocol, TypeVar

from ..backends.host_memory import HostMemoryBackend
from ..errors import SeamlineError
from ..scheduler.plan import Plan

Result = TypeVar("Result")

INSIDE_A_STEP = "The model was called from inside one of its own steps. Call it afterwards."
_REMEDY = "Load it again in this process, or start processes with multiprocessing's `spawn`."


class Inheritable(Protocol):
    def before_fork(self) -> Callable[[], object]:
        """The result is called in the parent afterwards."""

    def after_fork(self) -> None:
        """Called in the child."""


_watched: weakref.WeakSet[Inheritable] = weakref.WeakSet()
_forking = threading.local()


def tell_of_forks(listener: Inheritable) -> None:
    _watched.add(listener)


def refusal_after_fork(plan: Plan, in_use: bool) -> str | None:
    """Why the child may not touch the model. Memory on the host is copied, so one that was idle there works."""
    if plan.mesh or not all(isinstance(device, HostMemoryBackend) for device in plan.trial.devices.values()):
        return f"This process is a fork, and cannot use its parent's cards or ranks. {_REMEDY}"
    return (
        f"This process was forked while the model was in use, so its copy is half written. {_REMEDY}"
        if in_use
        else None
    )


class Turns:
    """One call at a time, in the caller's thread, and none in a fork that cannot use what is loaded."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._lock, self._is_taken = plan, threading.RLock(), False
        self.refusal: str | None = None
        tell_of_forks(self)

    def take(self, function: Callable[[], Result]) -> Result:
        """No context manager written in Python: an interrupt could land inside one, and leave the lock held."""
        with self._lock:
            if self._is_taken:
                raise SeamlineError(INSIDE_A_STEP)
            try:
                self._is_taken = True
                return function()
            finally:
                self._is_taken = False

    def before_fork(self) -> Callable[[], object]:
        return bool

    def after_fork(self) -> None:
        self.refusal = self.refusal or refusal_after_fork(self._plan, self._is_taken)
        self._lock = threading.RLock()


def _before() -> None:
    _forking.resumptions = []
    for listener in list(_watched):
        _forking.resumptions.append(listener.before_fork())


def _in_parent() -> None:
    for resume in _forking.resumptions:
        resume()


def _in_child() -> None:
    for listener in list(_watched):
        listener.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)

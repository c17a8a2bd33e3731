"""The thread that runs a model's steps. Python raises signals' exceptions only in the main thread, so never here."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue

from ...backends.threads import start_thread
from ...errors import SeamlineError
from ..session import Session
from .generation import Caller, Generation
from .stepper import AbandonedError, Stepper

CLOSED = "This model is closed. Load it again."
_PARKING_SECONDS = 30


@dataclass(eq=False)
class Job:
    """Work that needs the model to itself."""

    function: Callable[[Session], object]
    caller: Caller = field(default_factory=Caller)
    outcome: SimpleQueue[object] = field(default_factory=SimpleQueue)
    """What the function returned or raised."""


class StepThread:
    """Other threads reach it through a queue written in C, where no interrupt can leave a lock held."""

    def __init__(self, session: Session) -> None:
        self.stepper, self._session = Stepper(session), session
        self.jobs: deque[Job] = deque()
        self._commands: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self.wake = partial(self._commands.put, bool)
        self.drop_cancelled = partial(self._commands.put, self.stepper.drop_cancelled)
        self.is_stopping = self.is_parked = False
        self._running = threading.RLock()
        self._thread: threading.Thread | None = None
        self._job: Job | None = None
        self._owed: tuple[Generation, int] | None = None
        """The oldest request that the last job stopped, and how many tokens it had left."""

    def start(self) -> None:
        """If callers race to start it, all but one of the threads end at once."""
        if self._thread is None and not self.is_stopping:
            start_thread("steps", self._run)

    def has_stopped(self) -> bool:
        return self.is_stopping and self._job is None

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def stop(self, then: Callable[[], object] = bool) -> None:
        """Whatever is open ends with an error."""
        self.is_stopping = True
        self.wake()
        writer = self._session.writer
        if not (self.is_current() or (writer and writer.is_current())):  # a finalizer may run on either
            with self._running:
                then()
            if self._thread:
                self._thread.join()

    def park(self) -> Callable[[], object]:
        """Hold it between two steps, until the result is called."""
        parked, resumed = SimpleQueue[None](), SimpleQueue[None]()

        def wait() -> None:
            self.is_parked = True
            parked.put(None)
            resumed.get()
            self.is_parked = False

        if self._thread and not (self.is_current() or self.is_stopping):
            self._commands.put(wait)
            with suppress(Empty):
                parked.get(timeout=_PARKING_SECONDS)
        return partial(resumed.put, None)

    def forget_thread(self) -> bool:
        """In the child of a fork. Whether the thread left the model whole."""
        was_idle = self.is_parked or self._thread is None
        self._running, self._thread, self.is_parked = threading.RLock(), None, False
        if self._session.writer:
            self._session.writer.forget_thread()
        return was_idle

    def _run(self) -> None:
        if not self._running.acquire(blocking=False):
            return
        self._thread = threading.current_thread()
        # Other ranks would wait for the rest of a step for ever.
        devices = () if self._session.plan.mesh else self._session.plan.trial.devices.values()
        try:
            for device in devices:
                device.may_abandon = self._abandon_if_unwanted
            if self._session.writer:
                self._session.writer.start(self.wake)
            self._serve()
        finally:
            self.is_stopping = True
            for device in devices:
                device.may_abandon = bool
            try:
                self.stepper.fail_all(SeamlineError(CLOSED))
                if self._session.writer:
                    self._session.writer.finish()
            finally:
                self._running.release()

    def _serve(self) -> None:
        commands, is_busy = self._commands, True
        while not self.is_stopping:
            if not (is_busy and commands.empty()):
                commands.get()()
                is_busy = True
            elif self.jobs and not self._owes_a_token():
                self._do(self.jobs.popleft())
            else:
                is_busy = self.stepper.step() or bool(self.jobs)

    def _owes_a_token(self) -> bool:
        """A job may evict a half-read prompt, so between two jobs the oldest request gets a token."""
        if self._owed is None:
            return False
        oldest, tokens_left = self._owed
        return oldest.tokens_left == tokens_left and not oldest.is_paused() and self.stepper.is_open(oldest)

    def _do(self, job: Job) -> None:
        if job.caller.has_left:
            return
        self.stepper.requeue()
        oldest = self.stepper.first_in_line()
        self._owed = (oldest, oldest.tokens_left) if oldest else None
        self._job = job
        try:
            outcome = job.function(self._session)
        except BaseException as error:
            outcome = error
        self.stepper.requeue(keep=not isinstance(outcome, BaseException))
        job.outcome.put(outcome)
        self._job = None

    def _abandon_if_unwanted(self) -> None:
        """A diagnostic that has the model to itself may run steps on its own thread."""
        job = self._job
        if (job.caller.has_left if job else self.is_stopping or self.stepper.is_unwanted()) and self.is_current():
            raise AbandonedError

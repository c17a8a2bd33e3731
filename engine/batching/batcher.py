"""Continuous batching as threads see it: requests come from any of them, and one at a time runs the steps."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from ...errors import SeamlineError
from ...text import Tokenizer
from ..forks import refusal_after_fork, tell_of_forks
from ..session import Session
from .generation import Generation, Listener, Request
from .step_lock import StepLock
from .stepper import Counts, Stepper

_CLOSED = "This model is closed. Load it again."


class Batcher:
    """`submit`, `cancel`, `counts` and `stop` never wait for a step. Steps run in `drive` or `run`."""

    def __init__(self, session: Session, tokenizer: Callable[[], Tokenizer]) -> None:
        self._session, self._tokenizer = session, tokenizer
        self._stepper, self._step_lock = Stepper(session), StepLock()
        self._called = threading.Event()
        self._stopping = self._closing = self._closed = False
        self._interrupted: tuple[Generation, int] | None = None
        """The oldest request that `alone` last stopped, and how many tokens it had left."""
        self._fork_refusal: str | None = None
        self._submitting: list[None] = []
        """An item for each call of `submit` that is under way: it may hold a grammar's locks."""
        tell_of_forks(self)

    def submit(self, request: Request, listener: Listener, is_paused: Callable[[], bool] = bool) -> Generation:
        """A bad request raises here. While `is_paused` is true, the request takes no steps and gives way to others."""
        self._check_open()
        request = replace(request, prompt=self._session.checked(request.prompt))
        context = self._session.plan.context
        self._submitting.append(None)
        try:
            generation = Generation(request, listener, is_paused, self._tokenizer(), self._stepper.vocab_size, context)
        finally:
            self._submitting.pop()
        try:
            self._stepper.submitted.append(generation)
            self._called.set()
            self._check_open()  # `close` may have missed it
        except BaseException:  # the caller will have no handle to cancel it by
            self.cancel(generation)
            raise
        return generation

    def cancel(self, generation: Generation) -> None:
        """Its pages are free after the step that is running, or at once if none is. A finalizer may call it."""
        generation.cancelled = True
        self._stepper.cancelled.append(generation)
        self._tidy()

    def drive(self, done: Callable[[], object]) -> None:
        """Run everyone's steps until `done`, or wait while another thread does."""
        lock, mine = self._step_lock, (threading.get_ident(), done)
        while not done():
            try:
                held = lock.take(mine)
                while held and not done():
                    if self._closed:
                        self._check_open()
                    self._stepper.step()
                    held = len(lock.claims) == 1 or not self._gives_way()
            finally:
                lock.withdraw(mine)
                if self._stepper.cancelled:
                    self._tidy()

    def run(self, after_step: Callable[[], object] = bool) -> None:
        """For a server's one thread: run steps while there is work, and sleep while there is none, until `stop`."""
        while not (self._stopping or self._closed):
            self._called.clear()
            with self._step_lock.claim():
                busy = True
                while busy and not (self._stopping or self._closed):
                    busy = self._stepper.step()
                    after_step()
                    if self._gives_way():
                        break
            self._tidy()
            if not (busy or self._stopping or self._closed):
                self._called.wait()
        self._stopping = False

    def wake(self) -> None:
        """Tell `run` that a request is no longer paused."""
        self._called.set()

    def stop(self) -> None:
        self._stopping = True
        self._called.set()

    def counts(self) -> Counts:
        return self._stepper.counts()

    @contextmanager
    def alone(self) -> Iterator[Session]:
        """The session, with every sequence free. Running requests resume afterwards."""
        try:
            with self._step_lock.claim():
                self._check_open()
                try:
                    self._stepper.requeue()
                    oldest = self._stepper.first_in_line()
                    self._interrupted = (oldest, oldest.tokens_left) if oldest else None
                    yield self._session
                    self._stepper.requeue()
                except BaseException:
                    self._stepper.requeue(keep=False)
                    raise
        finally:
            self._called.set()
            self._tidy()

    def close(self) -> None:
        if self._fork_refusal:  # what it would free or tell is the parent's
            return
        self._closing = True
        with self._step_lock.claim():
            self._closed = True
            self._stepper.fail_all(SeamlineError(_CLOSED))
            self._session.loaded.close()
        self._called.set()

    def after_fork(self) -> None:
        if not self._closed:
            self._fork_refusal = refusal_after_fork(
                self._session.plan, bool(self._step_lock.claims or self._submitting)
            )
            self._closed = self._fork_refusal is not None
        self._step_lock, self._called = StepLock(), threading.Event()

    def _gives_way(self) -> bool:
        """`alone` may evict a half-read prompt, so between two such calls the oldest request gets a token."""
        if not self._step_lock.is_wanted():
            return False
        if self._closing or not self._interrupted:
            return True
        oldest, tokens_left = self._interrupted
        return oldest.tokens_left < tokens_left or oldest.is_paused() or not self._stepper.is_open(oldest)

    def _check_open(self) -> None:
        if self._closed:
            raise SeamlineError(self._fork_refusal or _CLOSED)

    def _tidy(self) -> None:
        """Free what was cancelled, unless another thread holds the lock: that one comes here when it lets go."""
        while self._stepper.cancelled and not (self._step_lock.claims or self._fork_refusal):
            with self._step_lock.claim(wait=False) as held:
                try:
                    if held:
                        self._stepper.take_in()
                except BaseException:
                    self._stepper.requeue()
                    raise

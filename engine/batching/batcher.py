"""Continuous batching as callers see it: requests come from any thread, and the step thread runs them."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import TypeVar, cast

from ...errors import SeamlineError
from ...text import Tokenizer
from ..forks import INSIDE_A_STEP, refusal_after_fork, tell_of_forks
from ..session import Session
from .generation import Caller, Generation, Listener, Request
from .step_thread import CLOSED, Job, StepThread
from .stepper import Counts

Result = TypeVar("Result")

_SIGNAL_SECONDS = 0.1  # a signal does not wake a sleeping thread on Windows, or if another thread received it


class Batcher:
    """Only `receive`, `alone` and `close` wait. An exception may land anywhere in a caller's thread.

    So a caller gives up in two statements that run no Python function, and that no signal can therefore come between:
    `caller.has_left = True`, and `drop_cancelled()`.
    """

    def __init__(self, session: Session, tokenizer: Callable[[], Tokenizer]) -> None:
        self._session, self._tokenizer = session, tokenizer
        self._thread = thread = StepThread(session)
        self.wake = thread.wake
        """Call it when a request may no longer be paused."""
        self.drop_cancelled = thread.drop_cancelled
        self._fork_refusal: str | None = None
        self._calls: set[object] = set()
        """An item for each call that waits for the model, or may hold a grammar's locks."""
        thread.start()
        weakref.finalize(self, thread.stop)
        tell_of_forks(self)

    def prepare(self, request: Request, listener: Listener, caller: Caller) -> Generation:
        """A bad request raises here."""
        self.check_open()
        request = replace(request, prompt=self._session.checked(request.prompt))
        vocab_size, context, call = self._thread.stepper.vocab_size, self._session.plan.context, object()
        attachments = self._session.attachments(request.images, request.lora)
        try:
            self._calls.add(call)
            return Generation(request, listener, caller, self._tokenizer(), vocab_size, context, attachments)
        finally:
            self._calls.discard(call)

    def start(self, generations: Iterable[Generation]) -> None:
        """They join the same step, if there is room."""
        self._thread.stepper.submitted.extend(generations)
        self._thread.start()
        self.wake()
        self.check_open()  # `close` may have missed them

    def submit(self, request: Request, listener: Listener, is_paused: Callable[[], bool] = bool) -> Generation:
        generation = self.prepare(request, listener, Caller(is_paused))
        self.start([generation])
        return generation

    def cancel(self, generation: Generation) -> None:
        """Its pages are free after the step that is running. A finalizer may call it."""
        generation.caller.has_left = True
        self.drop_cancelled()

    def receive(self, inbox: SimpleQueue[Result]) -> Result:
        """Wait for the step thread to put something there."""
        self._check_outside()
        call = object()
        try:
            self._calls.add(call)
            while True:
                if self._thread.has_stopped() and inbox.empty():
                    self.check_open()
                self._thread.start()
                try:
                    return inbox.get(timeout=_SIGNAL_SECONDS)
                except Empty:
                    continue
        finally:
            self._calls.discard(call)

    def alone(self, function: Callable[[Session], Result]) -> Result:
        """Call it on the step thread, with every sequence free. Running requests resume afterwards."""
        self.check_open()
        job = Job(function)
        try:
            self._thread.jobs.append(job)
            self.wake()
            outcome = self.receive(job.outcome)
        finally:
            job.caller.has_left = True
        if isinstance(outcome, BaseException):
            raise outcome
        return cast(Result, outcome)

    def counts(self) -> Counts:
        return self._thread.stepper.counts()

    def close(self) -> None:
        self._check_outside()
        if not self._fork_refusal:  # or what it would free or tell is the parent's
            self._thread.stop(then=self._session.loaded.close)

    def before_fork(self) -> Callable[[], object]:
        """With no call under way the model counts as idle, though a stream may be running ahead of its reader."""
        return bool if self._calls else self._thread.park()

    def after_fork(self) -> None:
        was_idle = self._thread.forget_thread() and not self._calls
        if not self._thread.is_stopping:
            self._fork_refusal = refusal_after_fork(self._session.plan, in_use=not was_idle)
            self._thread.is_stopping = self._fork_refusal is not None

    def check_open(self) -> None:
        if self._thread.is_stopping:
            raise SeamlineError(self._fork_refusal or CLOSED)

    def _check_outside(self) -> None:
        if self._thread.is_current():
            raise SeamlineError(INSIDE_A_STEP)

"""Messages between ranks, and the watch for a rank that dies or hangs.

A message is JSON, and may be followed by the bytes of one tensor. Threads do all the waiting on gloo, so that the
caller's own wait can be ended by Ctrl-C, or by the failure of any rank.
"""

import atexit
import json
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import cycle
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ... import errors
from ...errors import DeviceError, SeamlineError
from ..threads import start_thread
from .launch import PATIENCE, TIMEOUT_VARIABLE, Launch
from .rendezvous import FOREVER, break_off

Bytes = NDArray[np.uint8]
Message = dict[str, Any]

_FRAME_BYTES, _LENGTH_BYTES = 512, 4
"""A receiver must know a size beforehand. So JSON starts in a frame of one size, which a decode step fits into."""
_LAST_WORDS_SECONDS = 1
_RESTART = "Start all the ranks again."


class Letter(NamedTuple):
    message: Message
    payload: Bytes
    """It lies in the sender's inbox."""


class _Peer:
    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.letters: deque[Letter] = deque()
        self.inbox: Iterator[Bytes] = iter(())
        self.sending = threading.Lock()
        self.sends: SimpleQueue[tuple[Any, torch.Tensor] | None] = SimpleQueue()
        self.posted = self.delivered = self.silent_seconds = 0
        self.told_goodbye = self.gone = False
        """`gone` once nothing more can come from it."""


class Mesh:
    def __init__(self, launch: Launch, store: Any, group: Any) -> None:
        self.launch, self.rank, self.store, self._group = launch, launch.rank, store, group
        self.peers = [rank for rank in range(launch.size) if rank != launch.rank]
        self.failure: SeamlineError | None = None
        self.on_failure: list[Callable[[], None]] = []
        self.running = False
        """Whether every rank has loaded. From then on a failure is a DeviceError, whatever caused it."""
        self._peers = {rank: _Peer(rank) for rank in self.peers}
        self._changed, self._closed = threading.Condition(), threading.Event()
        self._working, self._worked_seconds = False, 0
        self._threads = [_started(self._watch), *(_started(self._listen, peer) for peer in self._peers.values())]
        self._senders = [_started(self._see_off, peer) for peer in self._peers.values()]
        atexit.register(self.close)  # a thread that is still inside torch would abort the interpreter's exit

    def send(self, rank: int, message: Message, payload: Bytes | None = None) -> int:
        """It does not wait. Leave the payload alone until `wait_sent` has returned for the result."""
        self.check()
        ticket = self._post(self._peers[rank], message, payload)
        self.check()
        return ticket

    def wait_sent(self, rank: int, ticket: int) -> None:
        self._wait(lambda: self._peers[rank].delivered >= ticket)

    def receive(self, rank: int, *kinds: str) -> Letter:
        """The next message from a rank. When one has closed, its last is of the kind `goodbye`."""
        letters = self._peers[rank].letters
        self._wait(lambda: bool(letters))
        letter = letters.popleft()
        if (kind := letter.message["kind"]) not in kinds:
            what = "has ended" if kind == "goodbye" else f"sent {kind!r} out of turn"
            raise self.fail(DeviceError(f"rank {rank} {what}. {_RESTART}"))
        return letter

    def open_inbox(self, rank: int, places: Sequence[Bytes]) -> None:
        """The rank's payloads arrive in these, in turn."""
        self._peers[rank].inbox = cycle(places)

    @property
    def is_open(self) -> bool:
        return not (self.failure or self._closed.is_set())

    def check(self) -> None:
        if self.failure:
            raise type(self.failure)(*self.failure.args)
        if self._closed.is_set():
            raise DeviceError("The cluster is closed. Load the model again.")

    @contextmanager
    def shared_fate(self, *, timed: bool = True) -> Iterator[None]:
        """An error in here ends every rank. If `timed`, so does work that goes on for too long without `progressed`."""
        before, self._working, self._worked_seconds = self._working, timed, 0
        try:
            yield
        except BaseException as error:
            if self.failure and isinstance(error, Exception):
                raise type(self.failure)(*self.failure.args) from error
            self.fail(_as_others_see_it(error, self.rank, self.running))
            raise
        finally:
            self._working = before

    def progressed(self) -> None:
        self._worked_seconds = 0
        self.check()

    def fail(self, error: SeamlineError) -> SeamlineError:
        """Gives the first failure. Every rank passes it on, lest its own end be taken for the cause."""
        with self._changed:
            if self.failure:
                return self.failure
            self.failure = error
            for peer in self._peers.values():
                self._post(peer, {"kind": "failure", "error": type(error).__name__, "text": str(error)}, last=True)
            self._changed.notify_all()
        for callback in self.on_failure:
            callback()
        return error

    def close(self) -> None:
        if self._closed.is_set():
            return
        peers = self._peers.values()
        try:
            for peer in peers if not self.failure else ():
                self._post(peer, {"kind": "goodbye"}, last=True)
            with self._changed:
                self._changed.wait_for(lambda: self.failure or all(peer.gone for peer in peers))
                # Their last words too: gloo never ends a send whose connection is cut just as it writes.
                self._changed.wait_for(
                    lambda: all(peer.gone and peer.delivered >= peer.posted for peer in peers), _LAST_WORDS_SECONDS
                )
        finally:
            self._closed.set()
            break_off(self._group)
            for peer in peers:
                peer.sends.put(None)
            for thread in self._threads:
                thread.join(self.launch.timeout)
            for thread in self._senders:
                thread.join(_LAST_WORDS_SECONDS)
            for peer in peers:
                peer.inbox = iter(())
                peer.letters.clear()
            self._group = None
            atexit.unregister(self.close)

    def _wait(self, ready: Callable[[], bool]) -> None:
        before, self._working = self._working, False
        try:
            with self._changed:
                self._changed.wait_for(lambda: ready() or self.failure or self._closed.is_set())
        finally:
            self._working = before
        self.progressed()

    def _post(self, peer: _Peer, message: Message, payload: Bytes | None = None, *, last: bool = False) -> int:
        announced = message if payload is None else message | {"bytes": len(payload)}
        text = json.dumps(announced, separators=(",", ":")).encode()
        framed = bytearray(len(text).to_bytes(_LENGTH_BYTES, "little") + text).ljust(_FRAME_BYTES)
        whole = np.frombuffer(framed, np.uint8)
        # A connection that is lost is reported by its listener, which may yet read why.
        with peer.sending, suppress(RuntimeError):
            for part in () if peer.told_goodbye else (whole[:_FRAME_BYTES], whole[_FRAME_BYTES:], payload):
                if part is not None and len(part):
                    tensor = torch.from_numpy(part)
                    peer.sends.put((self._group.send([tensor], peer.rank, 0), tensor))
                    peer.posted += 1
            peer.told_goodbye |= last
        return peer.posted

    def _see_off(self, peer: _Peer) -> None:
        while send := peer.sends.get():
            with suppress(RuntimeError):
                send[0].wait(FOREVER)
            with self._changed:
                peer.delivered += 1
                self._changed.notify_all()

    def _listen(self, peer: _Peer) -> None:
        try:
            while not peer.gone:
                letter = self._read(peer)
                peer.silent_seconds, kind = 0, letter.message["kind"]
                if kind == "failure":
                    self.fail(_error_named(letter.message["error"])(letter.message["text"]))
                    return
                if kind != "heartbeat":
                    with self._changed:
                        peer.letters.append(letter)
                        peer.gone = kind == "goodbye"
                        self._changed.notify_all()
        except RuntimeError:
            if not self._closed.is_set():
                self.fail(DeviceError(f"rank {peer.rank} has died, or its connection was cut. {_RESTART}"))
        except (ValueError, LookupError, TypeError, StopIteration):
            self.fail(DeviceError(f"rank {peer.rank} sent what cannot be read. Run one version on every rank."))
        finally:
            with self._changed:
                peer.gone = True
                self._changed.notify_all()

    def _read(self, peer: _Peer) -> Letter:
        def fill(target: Bytes) -> Bytes:
            if len(target):
                self._group.recv([torch.from_numpy(target)], peer.rank, 0).wait(FOREVER)
            return target

        frame = fill(np.empty(_FRAME_BYTES, np.uint8)).tobytes()
        end = _LENGTH_BYTES + int.from_bytes(frame[:_LENGTH_BYTES], "little")
        rest = fill(np.empty(max(end - _FRAME_BYTES, 0), np.uint8)).tobytes()
        message = json.loads(frame[_LENGTH_BYTES:end] + rest)
        place = next(peer.inbox)[: message["bytes"]] if "bytes" in message else np.empty(0, np.uint8)
        return Letter(message, fill(place))

    def _watch(self) -> None:
        """It counts its own seconds awake, so that a machine that was paused does not blame the others."""
        timeout = self.launch.timeout
        remedy = f"{_RESTART} If it is only slow, raise {TIMEOUT_VARIABLE}."
        while not self._closed.wait(1) and not self.failure:
            for peer in self._peers.values():
                self._post(peer, {"kind": "heartbeat"})
                peer.silent_seconds += not peer.gone
                if peer.silent_seconds > timeout:
                    self.fail(DeviceError(f"rank {peer.rank} has not answered for {timeout} seconds. {remedy}"))
            self._worked_seconds += self._working
            if self._worked_seconds > PATIENCE * timeout:
                self.fail(DeviceError(f"rank {self.rank} has been stuck for {PATIENCE * timeout} seconds. {remedy}"))


def _started(job: Callable[..., None], *arguments: object) -> threading.Thread:
    return start_thread("mesh", job, *arguments)


def _as_others_see_it(error: BaseException, rank: int, running: bool) -> SeamlineError:
    if isinstance(error, SeamlineError):
        return (DeviceError if running else _error_named(type(error).__name__))(f"rank {rank}: {error}")
    what = f"failed with {error!r}" if isinstance(error, Exception) else "was interrupted"
    return DeviceError(f"rank {rank} {what}. {_RESTART}")


def _error_named(name: str) -> type[SeamlineError]:
    found = vars(errors).get(name)
    return found if isinstance(found, type) and issubclass(found, SeamlineError) else DeviceError

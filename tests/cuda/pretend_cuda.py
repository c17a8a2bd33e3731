"""A double for torch.cuda, under the production code that captures, replays and copies.

Streams are as lazy as a card may be: work runs only when something waits for it, so a missing wait gives wrong values.
A capture records launches with their addresses and scalars, runs nothing, and refuses whatever a real one would.
Each call is first bound to the signature of the real function.
"""

import inspect
from collections import deque
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from seamline.backends.cuda import discovery
from seamline.backends.cuda.backend import CudaBackend
from seamline.backends.cuda.hardware import Hardware, Interpreter


class CaptureError(RuntimeError):
    pass


def like(real):
    def decorate(double):
        def checked(*arguments, **keywords):
            own = "self" in (signature := inspect.signature(real)).parameters or "cls" in signature.parameters
            signature.bind(*arguments[not own :], **keywords)
            return double(*arguments, **keywords)

        return checked

    return decorate


class _NoOperators(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        raise CaptureError(f"{function} during capture")


class _NoHostReads(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in ("tolist", "numpy", "cpu", "item", "tensor"):
            raise CaptureError(f"{function.__name__} during capture")
        return function(*args, **(kwargs or {}))


class Event:
    def __init__(self, stream):
        self.stream, self.position = stream, stream.submitted

    @like(torch.cuda.Event.synchronize)
    def synchronize(self):
        self.stream.cuda.host_waits_for(self)

    def reach(self):
        while self.stream.submitted - len(self.stream.queue) < self.position:
            self.stream.queue.popleft()()


class Stream:
    def __init__(self, cuda, index):
        self.cuda, self.index = cuda, index
        self.queue, self.submitted, self.recording = deque(), 0, None

    def submit(self, work):
        assert (self.cuda.stream, self.cuda.current_device) == (self, self.index)
        if self.recording is None:
            self.queue.append(work)
            self.submitted += 1
        else:
            self.recording.append(work)

    @like(torch.cuda.Stream.record_event)
    def record_event(self):
        self.cuda.refuse_in_capture("an event")
        return Event(self)

    @like(torch.cuda.Stream.wait_event)
    def wait_event(self, event):
        self.submit(event.reach)

    @like(torch.cuda.Stream.synchronize)
    def synchronize(self):
        self.cuda.host_waits_for(Event(self))


class Graph:
    def __init__(self, cuda):
        self.cuda, self.launches, self.modes = cuda, [], ExitStack()

    @like(torch.cuda.CUDAGraph.capture_begin)
    def capture_begin(self, capture_error_mode):
        assert capture_error_mode == "thread_local"
        self.stream = self.cuda.stream
        assert self.stream is not None, "the default stream cannot be captured"
        self.stream.recording, self.cuda.capturing = self.launches, True
        self.modes.enter_context(_NoOperators())
        self.modes.enter_context(_NoHostReads())

    @like(torch.cuda.CUDAGraph.capture_end)
    def capture_end(self):
        self.modes.close()
        self.stream.recording, self.cuda.capturing = None, False
        if self.cuda.captures_fail:
            raise CaptureError("operation failed due to a previous error during capture")
        self.cuda.graphs.append(self)

    @like(torch.cuda.CUDAGraph.replay)
    def replay(self):
        self.cuda.replays += 1
        for launch in self.launches:
            self.stream.submit(launch)


class PretendCuda:
    def __init__(self):
        self.stream, self.current_device = None, 0
        self.capturing = self.captures_fail = False
        self.graphs, self.replays, self.eager_launches, self.allocations, self.host_waits = [], 0, 0, 0, 0
        self.free = 1 << 30
        self.before_launch = lambda: None

    def refuse_in_capture(self, what):
        if self.capturing:
            raise CaptureError(f"{what} during capture")

    def host_waits_for(self, event):
        self.refuse_in_capture("a wait")
        self.host_waits += 1
        event.reach()

    @like(torch.cuda.Stream.__new__)
    def Stream(self, index):
        return Stream(self, index)

    @like(torch.cuda.CUDAGraph.__new__)
    def CUDAGraph(self):
        return Graph(self)

    @contextmanager
    def _setting(self, name, value):
        before = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, before)

    @like(torch.cuda.device)
    def device(self, index):
        return self._setting("current_device", index)

    @like(torch.cuda.current_stream)
    def current_stream(self, index):
        assert index == self.current_device
        return self.stream

    @like(torch.cuda.set_stream)
    def set_stream(self, stream):
        self.stream = stream

    @like(torch.cuda.mem_get_info)
    def mem_get_info(self, index):
        return self.free, 1 << 30

    @like(torch.cuda.get_device_capability)
    def get_device_capability(self, index):
        return 8, 9

    @like(torch.cuda.empty_cache)
    def empty_cache(self):
        self.refuse_in_capture("freeing")


class PretendHardware(Hardware):
    """Only what touches memory is replaced."""

    interpreted = True

    def __init__(self, cuda, index):
        super().__init__(index)
        self.cuda, self.device, self._warm = cuda, torch.device("cpu"), set()

    def zeros(self, nbytes):
        self.cuda.refuse_in_capture("an allocation")
        if nbytes > self.cuda.free:
            raise torch.OutOfMemoryError("CUDA out of memory")
        self.cuda.allocations += 1
        self.cuda.free -= nbytes
        return super().zeros(nbytes)

    def pinned(self, nbytes):
        self.cuda.allocations += 1
        return torch.zeros(nbytes, dtype=torch.uint8)

    def copy(self, target, source):
        self.cuda.refuse_in_capture("a copy from the host")
        self._stream.submit(partial(super().copy, target, source))

    def multiply(self, *operands):
        self._stream.submit(partial(super().multiply, *operands))

    def launch(self, kernel, grid, arguments):
        self.cuda.before_launch()
        specialisation = (kernel, *(getattr(value, "dtype", value) for value in arguments.values()))
        if specialisation not in self._warm:
            self.cuda.refuse_in_capture("compiling")
            self._warm.add(specialisation)
        self.cuda.eager_launches += not self.cuda.capturing
        self._stream.submit(partial(Interpreter().launch, kernel, tuple(grid), dict(arguments)))


def install(monkeypatch):
    cuda = PretendCuda()

    def open_card(settings, capability, graphs):
        hardware = PretendHardware(cuda, int(settings.name.partition(":")[2]))
        return CudaBackend(settings, capability or hardware.capability(), hardware, graphs)

    monkeypatch.setattr(discovery, "open_card", open_card)
    return cuda

"""Every call to torch.cuda and every launch. The interpreter stands in for all of it on host memory."""

import gc
import subprocess
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from triton.runtime import OutOfResources, driver

from ...graph.lazy import lazy


class Mark(Protocol):
    """A point in a card's work."""

    def synchronize(self) -> None: ...


class Hardware:
    """One card. All its work goes through one stream, so it happens in the order given."""

    cuda: ClassVar[Any] = torch.cuda
    interpreted: ClassVar[bool] = False

    def __init__(self, index: int) -> None:
        self.index = index
        self.device = torch.device("cuda", index)

    @lazy
    def _stream(self) -> Any:
        # Not the default stream, which cannot be captured.
        return self.cuda.Stream(self.index)

    @contextmanager
    def _current(self) -> Iterator[None]:
        # torch.cuda.stream does the same, but asks three times which device is current, and a token waits for that.
        with self.cuda.device(self.index):
            before = self.cuda.current_stream(self.index)
            self.cuda.set_stream(self._stream)
            try:
                yield
            finally:
                self.cuda.set_stream(before)

    def current(self) -> AbstractContextManager[None]:
        """Copies, launches, captures and replays happen inside this. Triton follows torch's device and stream."""
        return self._current()

    def capability(self) -> int:
        major, minor = self.cuda.get_device_capability(self.index)
        return int(10 * major + minor)

    def check(self) -> None:
        """Runs one of torch's kernels and builds Triton's launcher."""
        self.zeros(1)
        try:
            with self.current():
                driver.active.get_current_target()
        except (subprocess.CalledProcessError, AssertionError, OSError, ImportError) as error:
            raise RuntimeError(f"Triton cannot start ({error})") from None
        self.release()

    def free_bytes(self) -> int:
        return int(self.cuda.mem_get_info(self.index)[0])

    def zeros(self, nbytes: int) -> torch.Tensor:
        with self.current():
            return torch.zeros(nbytes, dtype=torch.uint8, device=self.device)

    def pinned(self, nbytes: int) -> torch.Tensor:
        with self.current():
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def release(self) -> None:
        """Hand what torch has cached back to the driver."""
        with self.current():
            self.cuda.empty_cache()
            if empty_host_cache := getattr(torch.accelerator, "empty_host_cache", None):  # new in later versions
                empty_host_cache()

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """A side on the host is pinned, and must be left alone until a later mark is reached."""
        target.copy_(source, non_blocking=True)

    def launch(self, kernel: Any, grid: tuple[int, ...], arguments: dict[str, Any]) -> None:
        """A kernel that overflows shared memory gets fewer pipeline stages, which stay in `arguments`."""
        while True:
            try:
                kernel[grid](**arguments)
                return
            except OutOfResources:
                if arguments.get("num_stages", 1) == 1:
                    raise
                arguments["num_stages"] -= 1

    def multiply(self, x: torch.Tensor, transposed_weight: torch.Tensor, result: torch.Tensor) -> None:
        if result.dtype == x.dtype:
            torch.mm(x, transposed_weight, out=result)
        else:
            torch.mm(x, transposed_weight, out_dtype=result.dtype, out=result)

    def mark(self) -> Mark:
        event: Mark = self._stream.record_event()
        return event

    def follow(self, mark: Mark) -> None:
        """Later work waits for another card's mark. The host does not."""
        self._stream.wait_event(mark)

    def synchronize(self) -> None:
        self._stream.synchronize()

    def capture(self, submit: Callable[[], None]) -> Callable[[], None]:
        """Gives a function that replays what `submit` launches. Capturing runs none of it."""
        graph, collecting = self.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # freeing another model's graphs or memory would spoil the capture
        try:
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                submit()
            finally:
                graph.capture_end()
        finally:
            if collecting:
                gc.enable()
        replay: Callable[[], None] = graph.replay
        return replay


class Interpreter(Hardware):
    """TRITON_INTERPRET=1: the real kernels, run at once by NumPy."""

    interpreted = True

    def __init__(self) -> None:
        self.device = torch.device("cpu")

    def current(self) -> AbstractContextManager[None]:
        return nullcontext()

    def free_bytes(self) -> int:
        return 0

    def pinned(self, nbytes: int) -> torch.Tensor:
        return self.zeros(nbytes)

    def release(self) -> None:
        return

    def launch(self, kernel: Any, grid: tuple[int, ...], arguments: dict[str, Any]) -> None:
        with np.errstate(all="ignore"):  # masked lanes hold anything
            super().launch(kernel, grid, arguments)

    def multiply(self, x: torch.Tensor, transposed_weight: torch.Tensor, result: torch.Tensor) -> None:
        result.copy_(x.float() @ transposed_weight.float())  # only a card has `out_dtype`

    def mark(self) -> Mark:
        return self

    def follow(self, mark: Mark) -> None:
        return

    def synchronize(self) -> None:
        return

    def capture(self, submit: Callable[[], None]) -> Callable[[], None]:
        return submit

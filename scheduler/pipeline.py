"""The steps that rank 0 has started and not ended. They end in the order that they began."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray


class Pipeline:
    def __init__(self, depth: int) -> None:
        self.depth = depth
        self.steps: deque[Step] = deque()

    def end_all_but(self, count: int) -> None:
        while len(self.steps) > count:
            self.steps[0].end()


@dataclass(eq=False)
class Step:
    pipeline: Pipeline
    end: Callable[[], None]
    """It takes the step out of the pipeline itself, so that Ctrl-C cannot lose one whose values are yet to come."""
    read: Callable[[str], NDArray[Any]]

    def output(self, name: str, best: object = None) -> NDArray[Any]:
        while self in self.pipeline.steps:
            self.pipeline.steps[0].end()
        return self.read(name)

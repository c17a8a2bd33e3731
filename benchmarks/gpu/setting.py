"""What one run of the check works on: its folder, and its models and sizes."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from ..peer_cache import cached
from ..shapes import SHAPES, Shape, delta_keys, write_shape
from .journal import Journal

CARD = "cuda:0"
FACTS = ("card", "facts")
UNTESTED = "untested"
"""The job that opens a card without its self-test, and the fact that all others must too."""
_ROOM_FOR_8B = 20 << 30
"""For the peer in bf16."""


class Model(NamedTuple):
    name: str
    shape: Shape
    mix: str = "Q4_K_M"

    @property
    def file(self) -> Path:
        """With random weights."""
        return cached(f"shapes/{self.name}-{self.mix}.gguf", lambda path: write_shape(self.shape, self.mix, path, True))


def _published(name: str) -> Model:
    return Model(name, SHAPES[name])


@dataclass(frozen=True)
class Workload:
    dense: Model
    hybrid: Model
    on_cpu: Model
    prompt: int = 512
    generate: int = 128
    repeats: int = 3
    depths: tuple[int, ...] = (0, 4096, 16384)
    sequences: tuple[int, ...] = (1, 4, 16)
    later_steps: tuple[int, ...] = (24, 3, 1, 1)
    """The lengths that follow a prompt where logits are compared. Each takes other kernels."""
    probe_side: int = 8192
    """Of the square matrices that measure the card."""
    beyond_l2: int = 192 << 20
    """A tile is timed on so many bytes of weights or cache."""
    cases: int | None = None
    """How many of each long list are run."""

    @property
    def models(self) -> tuple[Model, Model]:
        return self.dense, self.hybrid


_LARGE = Workload(_published("llama-3.1-8b"), _published("qwen3.5-4b"), _published("llama-3.2-1b"))
_SMALL = replace(_LARGE, dense=_LARGE.on_cpu, hybrid=_published("qwen3.5-0.8b"))
_TINY = Model("rehearsal-dense", Shape("llama", 1, 64, 64, 2, 1, 32, 288, 512, 1e4), "Q8_0")
_HYBRID_KEYS = {**delta_keys(1, 1, size=32, rope_dims=8), "full_attention_interval": 2}
_TINY_HYBRID = replace(_TINY.shape, architecture="qwen35", layers=2, extra_keys=_HYBRID_KEYS)
REHEARSAL = Workload(
    _TINY,
    Model("rehearsal-hybrid", _TINY_HYBRID, "F32"),
    _TINY,
    prompt=8,
    generate=1,
    repeats=1,
    depths=(0, 8),
    sequences=(1, 2),
    later_steps=(1,),
    probe_side=32,
    beyond_l2=1,
    cases=1,
)


@dataclass(frozen=True)
class Setting:
    out: Path
    rehearse: bool = False
    llama_bench: Path | None = None

    def to_json(self) -> str:
        return json.dumps([self.out, self.rehearse, self.llama_bench], default=str)

    @classmethod
    def from_json(cls, text: str) -> Self:
        out, rehearse, llama_bench = json.loads(text)
        return cls(Path(out), rehearse, llama_bench and Path(llama_bench))

    @cached_property
    def journal(self) -> Journal:
        return Journal(self.out)

    @property
    def facts(self) -> dict[str, Any]:
        """Of the card. They are empty before the first call."""
        return dict(self.journal.values(FACTS[0]).get(FACTS[1], {}))

    @cached_property
    def workload(self) -> Workload:
        return REHEARSAL if self.rehearse else _LARGE if self.facts["free_bytes"] >= _ROOM_FOR_8B else _SMALL

"""The rows that time Seamline against its peers. Each function gives one file's figures."""

import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import seamline
from seamline.backends.cpu.backend import CpuBackend
from seamline.backends.cpu.limits import read_bandwidth, read_buffer
from seamline.backends.interface import DeviceSettings

from .. import accuracy
from ..processes import BenchmarkError
from .contest import Contest, Figures
from .engines import OURS, Setup, llama_cpp_timers, seamline_timer
from .files import weights_of
from .further_peers import FURTHER_PEERS, IK

DEPTH, HYBRID_DEPTH, LONG_DEPTH = 4096, 8192, 32768
_PROMPT_OF_A_TYPE = 128
"""llama.cpp takes a minute for 512 tokens of some types."""
_SPIN_WHILE_PARENT_LIVES = """
import os
parent = os.getppid()
print(flush=True)
while os.getppid() == parent:
    sum(range(100_000))
"""


@dataclass(frozen=True)
class Settings:
    threads: int
    rounds: int = 3
    prompt: int = 512
    generate: int = 64
    depth: int | None = None
    """None leaves it to each row."""
    peers: Sequence[str] = ()
    peer_rounds: int = 1
    flash_attention: Sequence[str] = ("on", "off")

    def setup(self, file: Path) -> Setup:
        return Setup(file, self.threads, self.prompt, self.generate)

    def with_built_peers(self) -> "Settings":
        """Without those that come as wheels."""
        return replace(self, peers=[peer for peer in self.peers if peer == IK])


def speed(file: Path, settings: Settings, avx2_only: bool = False) -> Figures:
    """Prefill and decode of every engine, and the read bandwidth just after each of our turns of decode."""
    setup, bandwidths = replace(settings.setup(file), avx2_only=avx2_only), []
    visits: dict[str, list[dict[str, float]]] = {peer: [] for peer in settings.peers}
    failures: dict[str, str] = {}
    probe = CpuBackend(DeviceSettings("cpu"), settings.threads)

    def after_turn(phase: str, engine: str) -> None:
        if (phase, engine) == ("decode", OURS):
            bandwidths.append(read_bandwidth(probe, memory))

    with closing(probe), read_buffer(probe) as memory, _contest(setup, settings) as contest:
        for number in range(settings.rounds):
            contest.play_round(after_turn)
            for peer in settings.peers if number < settings.peer_rounds else ():
                try:
                    visits[peer] += [] if peer in failures else [FURTHER_PEERS[peer](setup)]
                except BenchmarkError as error:
                    failures[peer] = str(error)
    figures = contest.figures()
    for phase in setup.tokens:
        figures[phase] |= {peer: [visit[phase] for visit in own] for peer, own in visits.items() if own}
    return figures | asdict(weights_of(file)) | {"read_bandwidth": bandwidths, "failures": failures}


def of_a_type(file: Path, settings: Settings) -> Figures:
    return speed(file, replace(settings.with_built_peers(), prompt=min(settings.prompt, _PROMPT_OF_A_TYPE)))


def alone_with_llama_cpp(file: Path, settings: Settings) -> Figures:
    return speed(file, replace(settings, peers=()))


def at_depth(file: Path, settings: Settings, cache_type: str = "f16", usual_depth: int = DEPTH) -> Figures:
    setup = replace(settings.setup(file), depth=settings.depth or usual_depth, cache_type=cache_type)
    return _duel(setup, settings) | {"depth": setup.depth}


def hybrid(file: Path, settings: Settings) -> Figures:
    """Also each op's share of a profiled prefill."""
    figures = alone_with_llama_cpp(file, settings)
    with seamline.load(file, devices="cpu", threads=settings.threads, context=settings.prompt) as llm:
        prefill = seamline.profile(llm, prompt=settings.prompt, generate=0, repeats=1).to_dict()["phases"]["prefill"]
    return figures | {"shares": {op["op"]: op["seconds"] / prefill["total"]["seconds"] for op in prefill["ops"]}}


def avx2(file: Path, settings: Settings) -> Figures:
    return speed(file, settings.with_built_peers(), avx2_only=True)


def beside_a_busy_process(file: Path, settings: Settings) -> Figures:
    setup = replace(settings.setup(file), prompt=0)
    with seamline_timer(setup) as ours, llama_cpp_timers(setup, settings.flash_attention) as theirs:
        quiet, busy = (Contest(ours, theirs, setup.tokens) for _ in range(2))
        for _ in range(settings.rounds):
            quiet.play_round()
            with _busy_process():
                busy.play_round()
    return {"quiet": quiet.figures(), "busy": busy.figures()}


def divergence(file: Path, settings: Settings, precision: str = "fast") -> Figures:
    return {"kl": asdict(accuracy.measure(file, devices="cpu", threads=settings.threads, precision=precision))}


def high_precision(file: Path, settings: Settings) -> Figures:
    setup = replace(settings.setup(file), prompt=0, precision="high")
    return divergence(file, settings, "high") | _duel(setup, settings)


def _duel(setup: Setup, settings: Settings) -> Figures:
    with _contest(setup, settings) as contest:
        for _ in range(settings.rounds):
            contest.play_round()
    return contest.figures()


@contextmanager
def _contest(setup: Setup, settings: Settings) -> Iterator[Contest]:
    with seamline_timer(setup) as ours, llama_cpp_timers(setup, settings.flash_attention) as theirs:
        yield Contest(ours, theirs, setup.tokens)


@contextmanager
def _busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", _SPIN_WHILE_PARENT_LIVES], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            process.stdout.readline()
            yield
        finally:
            process.kill()

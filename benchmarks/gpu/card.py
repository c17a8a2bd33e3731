"""The card: what it is, and how work on it is timed."""

import os
import platform
import time
import warnings
from collections.abc import Callable
from importlib.metadata import version
from statistics import median
from typing import Any

import torch
import triton

from seamline import LLM, SeamlineError, load
from seamline.backends.cuda.backend import CudaBackend
from seamline.backends.cuda.discovery import product_name
from seamline.backends.cuda.hardware import Hardware
from seamline.backends.devices import open_devices

from ..machine import cpu_name
from ..processes import BenchmarkError
from .setting import CARD, Model


def open_card() -> CudaBackend:
    card = next(device for device in open_devices(CARD) if device.name == CARD)
    assert isinstance(card, CudaBackend)
    return card


def facts() -> dict[str, Any]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            card = open_card()
        except SeamlineError as error:
            raise BenchmarkError(f"{error}\nWithout a card, `--rehearse` goes through the check itself.") from None
    versions = {"Python": platform.python_version(), "torch": torch.__version__, "Triton": triton.__version__}
    return {
        "card": "Triton's interpreter" if card.hardware.interpreted else product_name(CARD),
        "capability": card.capability,
        "free_bytes": card.hardware.free_bytes(),
        "plain": sorted(card.traits.plain),
        "warnings": [*(str(warning.message) for warning in caught), *card.settings.doubts],
        "versions": versions | {"llvmlite": version("llvmlite")},
        "cpu": cpu_name(),
        "cores": len(os.sched_getaffinity(0)),
    }


def load_on_card(model: Model, **options: Any) -> LLM:
    """All of it. A capture that fails is an error, or eager launches would pass for replays."""
    warnings.filterwarnings("error", message=".*cannot capture CUDA graphs")
    return load(model.file, devices=CARD, gpu_layers=-1, strict=True, **options)


def seconds_of(work: Callable[[], object], hardware: Hardware, repeats: int) -> float:
    """Under a CUDA graph, after a warm-up. Replays follow one another, so that the host's share is small."""

    def submit() -> None:
        work()

    times = []
    with hardware.current():
        submit()
        replay = hardware.capture(submit)
        for _ in range(repeats):
            hardware.synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                replay()
            hardware.synchronize()
            times.append((time.perf_counter() - start) / repeats)
    return median(times)

"""The rates that a plan's estimate uses: those that were stated, and this processor's, measured once and kept."""

import hashlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...backends.interface import Backend
from ...errors import OptionError
from ...formats.atomic import replace_when_done
from .rates import PRODUCTS, STAND_INS, Rates, fixed_rates, kind_of

MEASURE = "`seamline devices --measure`"
_UNDISTURBED = 0.8
"""The least share of the time for which the threads must have had their cores."""
_BUSY_SECONDS = 3600
"""For how long a disturbed measurement serves."""
_MOST_SECONDS = 60
_unsaved: dict[Path, str] = {}
"""A folder that cannot be written costs one measurement for each process."""


class UnknownRatesError(Exception):
    """Says why, and what would make them known."""


def rates_of(device: Backend, kinds: Collection[str], may_measure: bool = True) -> Rates:
    """With at least those `kinds` of product."""
    if device.settings.stated.bandwidth and (stated := fixed_rates(device)):
        return stated
    if kind_of(device) == "cpu":
        if saved := saved_rates(device.threads, kinds):
            return saved
        if may_measure:
            return _measure_once(device.threads, kinds)
        raise UnknownRatesError(
            "this processor has not been timed. Run `seamline plan` once, with the same file and threads"
        )
    if device.is_host:
        raise UnknownRatesError(f"some nodes run on {device.name}, which has no rates")
    raise UnknownRatesError(
        f"the rates of {device.name} are unknown. Add its memory bandwidth to the device, as in cuda@24GiB/1008GBps"
    )


def _measure_once(threads: int, kinds: Collection[str]) -> Rates:
    """Processes that measured at the same time would halve each other's rates."""
    from filelock import FileLock

    with ExitStack() as held:
        with suppress(OSError):  # the folder cannot be written, or the holder hangs
            held.enter_context(FileLock(_path(threads).with_name("lock"), timeout=_MOST_SECONDS))
        return saved_rates(threads, kinds) or measure_and_save(threads, kinds)


def saved_rates(threads: int, kinds: Collection[str] = ()) -> Rates | None:
    """None if the file is absent, damaged or out of date, or lacks one of `kinds`."""
    path = _path(threads)
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        saved = json.loads(_unsaved.get(path) or path.read_bytes())
        measured = saved["measured"]
        if saved["checksum"] == _digest(measured) and {*kinds} <= measured["rates"]["single_macs"].keys():
            rates = Rates(**measured["rates"])
            if measured["share"] >= _UNDISTURBED:
                return rates
            if 0 <= time.time() - measured["time"] < _BUSY_SECONDS:
                return replace(rates, source=f"{rates.source}, while the machine was busy: {MEASURE} tries again")
    return None


def measure_and_save(threads: int, kinds: Collection[str] = PRODUCTS) -> Rates:
    """In a process of its own, so that this one gets no large buffer, no threads and no compiled code."""
    timed = STAND_INS if {*kinds} <= {*STAND_INS} else PRODUCTS  # all at once, so that there is no third time
    command = [sys.executable, "-P", "-m", f"{__package__}.measuring", str(_usable(threads)), *timed]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(os.path.abspath, sys.path)))}
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, env=environment, timeout=_MOST_SECONDS, check=True
        )
        measured = json.loads(done.stdout) | {"time": time.time()}
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        cause = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip().rpartition("\n")[2]
        raise UnknownRatesError(
            f"measuring this processor failed ({cause or type(error).__name__}). State its bandwidth, as in cpu/80GBps"
        ) from error
    path, text = _path(threads), json.dumps({"checksum": _digest(measured), "measured": measured})
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replace_when_done(path) as partial:
            partial.write_text(text, "ascii")
    except (OSError, OptionError):
        _unsaved[path] = text
    return saved_rates(threads, timed) or Rates(**measured["rates"])


def _usable(threads: int) -> int:
    return min(threads, os.cpu_count() or 1)


def _path(threads: int) -> Path:
    from ...backends.cpu.jit import machine_identity
    from ...backends.cpu.kernel_cache import cache_root

    method = Path(__file__).with_name("measuring.py").read_text("utf-8")
    return cache_root() / "rates" / f"{_digest([machine_identity(), _usable(threads), method])}.json"


def _digest(facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:24]

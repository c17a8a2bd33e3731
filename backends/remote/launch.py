"""This process's place in a cluster, from the variables that torchrun sets."""

import math
import os

from ...errors import OptionError
from ...graph.record import record

SWITCH_VARIABLE, TIMEOUT_VARIABLE = "SEAMLINE_CLUSTER", "SEAMLINE_RANK_TIMEOUT"
MOST_RANKS = 64
DEFAULT_TIMEOUT, _TIMEOUTS = 30, range(3, 86401)
PATIENCE = 20
"""Joining, and one step's work on one rank, may take this many timeouts."""


@record
class Launch:
    rank: int
    size: int
    local_rank: int = 0
    local_size: int = 1
    """How many ranks share this machine."""
    timeout: int = DEFAULT_TIMEOUT
    """The seconds of silence after which a rank counts as hung."""


def current_launch() -> Launch | None:
    """None for a process that runs on its own."""
    if not all(os.environ.get(name) for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        return None
    switch = os.environ.get(SWITCH_VARIABLE, "").strip().lower() or "on"
    if switch not in ("on", "off", "1", "0"):
        raise OptionError(f"{SWITCH_VARIABLE} is {switch!r}; it must be on or off.")
    size = 1 if switch in ("off", "0") else _number("WORLD_SIZE", range(1, MOST_RANKS + 1))
    if size == 1:
        return None
    local_size = _number("LOCAL_WORLD_SIZE", range(1, size + 1), 1)
    local_rank = _number("LOCAL_RANK", range(size), 0) % local_size
    timeout = _number(TIMEOUT_VARIABLE, _TIMEOUTS, DEFAULT_TIMEOUT)
    return Launch(_number("RANK", range(size)), size, local_rank, local_size, timeout)


def _number(variable: str, allowed: range, default: float = math.nan) -> int:
    text = os.environ.get(variable, "").strip()
    value = default if not text else int(text) if text.isascii() and text.isdigit() and len(text) < 10 else math.nan
    if not allowed[0] <= value <= allowed[-1]:
        raise OptionError(f"{variable} is {text!r}; it must be a whole number from {allowed[0]} to {allowed[-1]}.")
    return int(value)

"""How many cores and how much memory this process may use."""

import ctypes
import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
PROCESSORS = Path("/sys/devices/system/cpu")


def usable_cores() -> int:
    """Physical cores, within the affinity mask and any cgroup quota. Every stage would wait for an efficiency core."""
    cores = _apple_performance_cores() or psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        allowed = _without_efficiency_cores(os.sched_getaffinity(0))
        siblings = {_read(PROCESSORS / f"cpu{n}" / "topology" / "thread_siblings_list") for n in allowed}
        cores = min(cores, len(allowed)) if "" in siblings else len(siblings)
    for folder in _cgroup_folders("cpu"):
        limit = _read(folder / "cpu.max").split() or [_read(folder / f"cpu.cfs_{n}_us") for n in ("quota", "period")]
        with suppress(ValueError, ZeroDivisionError):  # no quota here
            quota, period = map(int, limit)
            cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


def _without_efficiency_cores(allowed: set[int]) -> set[int]:
    """Intel lists its own. On Arm, they are those with under half the capacity of the fastest."""
    spans = [span.split("-") for span in _read(PROCESSORS.parents[1] / "cpu_atom" / "cpus").split(",") if span]
    if spans:
        return allowed - {n for span in spans for n in range(int(span[0]), int(span[-1]) + 1)} or allowed
    capacities = {n: int(_read(PROCESSORS / f"cpu{n}" / "cpu_capacity") or 0) for n in allowed}
    return {n for n in allowed if 2 * capacities[n] >= max(capacities.values())}


def _apple_performance_cores() -> int:
    cores = ctypes.c_int(0)
    if sys.platform == "darwin":
        size = ctypes.c_size_t(ctypes.sizeof(cores))
        ctypes.CDLL(None).sysctlbyname(b"hw.perflevel0.physicalcpu", ctypes.byref(cores), ctypes.byref(size), None, 0)
    return cores.value


def free_memory() -> int | None:
    """The least of what the system and each cgroup have left. None if no probe answers: unknown is not zero."""
    answers = []
    with suppress(OSError, psutil.Error):
        answers.append(psutil.virtual_memory().available or None)
    for folder in _cgroup_folders("memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            # Cached files are given up on demand, so only anonymous memory counts as used.
            facts = dict(line.split()[:2] for line in _read(folder / "memory.stat").splitlines())
            answers.append(max(int(limit) - int(facts.get("anon") or facts.get("total_rss") or 0), 0))
    return min((answer for answer in answers if answer is not None), default=None)


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's groups and all their ancestors, in both versions of cgroups."""
    for line in _read(OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (CGROUPS / controllers / part for part in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""

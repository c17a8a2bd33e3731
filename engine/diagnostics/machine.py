"""What this machine offers, as `load` would find it, and what keeps any of it from being used."""

import os
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec

import psutil

from ...backends import host_probe
from ...backends.cpu.isa import HOST, ISA_VARIABLE, ISAS, best_isa, missing_features
from ...backends.cpu.pool import ThreadPool
from ...backends.cuda import discovery
from ...backends.cuda.described import Card
from ...errors import SeamlineError, how_to_install
from ...scheduler.speed.known_rates import MEASURE, UnknownRatesError, measure_and_save, saved_rates

Fact = tuple[str, str]
"""A label, and what to say beside it."""


def describe_machine(*, measure: bool = False) -> dict[str, list[Fact]]:
    return {
        "cpu": [*_instruction_sets(), ("threads", _threads()), ("memory", _memory()), ("rates", _rates(measure))],
        "cuda": list(_cards()),
        "ranks": [("usable", "under torchrun") if find_spec("torch") else _no_torch()],
    }


def _instruction_sets() -> Iterator[Fact]:
    try:
        chosen = best_isa()
        ThreadPool(1, chosen).close()  # some systems forbid code that is compiled at run time
    except SeamlineError as error:
        yield "not usable", str(error)
        return
    yield "instruction set", f"{chosen.name} on {HOST}"
    own = [isa for isa in ISAS.values() if isa.architecture == HOST]
    for faster in own[: own.index(chosen)]:
        lacking = ", ".join(missing_features(faster))
        yield f"not {faster.name}", f"the processor lacks {lacking}" if lacking else f"{ISA_VARIABLE} rules it out"


def _threads() -> str:
    present = os.cpu_count() or "an unknown number of"
    return f"{host_probe.usable_cores()}: the performance cores that this process may use, of {present} logical ones"


def _memory() -> str:
    free = host_probe.free_memory()
    text = "unknown" if free is None else f"{_gibibytes(free)} free for this process"
    with suppress(OSError, psutil.Error):
        text += f", of {_gibibytes(psutil.virtual_memory().total)}"
    return text


def _rates(measure: bool) -> str:
    try:
        rates = (measure_and_save if measure else saved_rates)(host_probe.usable_cores())
    except (SeamlineError, UnknownRatesError) as error:
        return str(error)
    return rates.source if rates else f"not measured yet: the first `seamline plan` does that, or {MEASURE}"


def _cards() -> Iterator[Fact]:
    if reason := discovery.why_no_card_is_sought():
        yield "none", reason
        return
    cards, missed = discovery.usable_cards(graphs=False)
    for card in cards:
        assert isinstance(card, Card) and card.settings.budget is not None
        product = discovery.product_name(card.name)
        yield card.name, f"{product}, sm_{card.capability}, {_gibibytes(card.settings.budget)} free"
    for reason in missed:
        yield "not usable", reason.removesuffix(discovery.HOW_TO_SILENCE)


def _no_torch() -> Fact:
    return "not usable", f"torch is not installed. {how_to_install('cluster')}"


def _gibibytes(nbytes: int) -> str:
    return f"{nbytes / 2**30:,.1f} GiB"

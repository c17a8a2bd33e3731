"""What a device gets done in a second: as it was stated, or as is typical of its kind."""

from collections.abc import Mapping

from ...backends.interface import Backend, local_name
from ...formats.quants import BLOCK_FORMATS
from ...graph.dtypes import DTYPES, F8_E4M3, DType
from ...graph.record import record

STAND_INS = ("f16", "q8_0", "q6_k", "q4_k")
"""Weights of each of these types stand for those that are multiplied in about the same way."""
_LIMITED_BY_UNPACKING = (F8_E4M3, *(each for each in DTYPES.values() if 8 * each.block_bytes < 4 * each.block_values))
"""Their rates differ up to fivefold, so none stands for another."""
PRODUCTS = (*STAND_INS, *(each.name for each in _LIMITED_BY_UNPACKING))
ATTENTION = "attention"
"""It stands for all arithmetic that has no matrix of weights."""
DISK_BYTES = 2e9
TRANSFER_SECONDS = 20e-6
_REACHED = 0.8
"""Of a figure on a data sheet."""
_NODE_SECONDS = 5e-6
_LINK_BYTES = 16e9
_TYPICAL = {"cpu": (60e9, 20), "cuda": (500e9, 100)}
"""Bytes a second, and operations for each of them."""


@record
class Rates:
    read_bytes: float
    batch_macs: Mapping[str, float]
    """By kind of product, when many tokens share each weight."""
    single_macs: Mapping[str, float]
    """The same for one token."""
    node_seconds: float
    """What starting and ending a node takes."""
    source: str
    """Where the figures are from, in words."""
    link_bytes: float = _REACHED * _LINK_BYTES


def product_kind(dtype: DType) -> str:
    if dtype in _LIMITED_BY_UNPACKING:
        return dtype.name
    if dtype not in BLOCK_FORMATS:
        return "f16"
    bits = BLOCK_FORMATS[dtype].codes.bits
    return "q8_0" if bits > 6 else "q6_k" if bits > 4 else "q4_k"


def kind_of(device: Backend) -> str:
    return local_name(device.name).partition(":")[0]


def fixed_rates(device: Backend) -> Rates | None:
    """They depend on no timing, so fitting may use them. What was not stated is taken to be typical."""
    stated = device.settings.stated
    if not stated.bandwidth and kind_of(device) not in _TYPICAL:
        return None
    typical, intensity = _TYPICAL["cpu" if device.is_host else "cuda"]
    bandwidth = stated.bandwidth or typical
    operations, link = stated.operations or intensity * bandwidth, stated.link or _LINK_BYTES
    figures = [
        (f"{bandwidth / 1e9:g} GB/s", stated.bandwidth),
        (f"{operations / 1e12:.3g} TFLOPS", stated.operations),
        *[(f"a link of {link / 1e9:g} GB/s", stated.link)] * (not device.is_host),
    ]
    source = ", ".join(f"{figure} ({'stated' if given else 'assumed'})" for figure, given in figures)
    macs = dict.fromkeys((*PRODUCTS, ATTENTION), _REACHED * operations / 2)
    return Rates(_REACHED * bandwidth, macs, macs, _NODE_SECONDS, source, _REACHED * link)

"""The instruction sets that kernels are tuned for, and which of them this processor runs."""

import ctypes
import os
import sys
from functools import cache
from typing import Literal

from llvmlite import binding

from ...errors import OptionError
from ...graph.record import record

ISA_VARIABLE = "SEAMLINE_CPU_ISA"
X86, ARM = "x86_64", "aarch64"
HOST: str = binding.get_process_triple().split("-")[0].replace("arm64", ARM)
"""The architecture of this process, which is not the machine's where x86 programs are translated for Arm."""

_AT_HWCAP = 16
_HWCAP_ATOMICS_AND_DOT = 1 << 8 | 1 << 20
_PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE = 43

_FAR, _NEAR = 1024, 256
"""Most processors' own prefetchers stop at the end of a page. Zen 4's does best if ours stays behind it."""
_HOST_HAS = binding.get_host_cpu_features() if HOST == X86 else {}
_ZEN_4 = _HOST_HAS.get("sse4a") and not _HOST_HAS.get("avxvnni")
_STREAMING = 1 if _HOST_HAS.get("sse4a") else 16
"""Intel's cores, which lack SSE4a, read one stream too slowly to keep a few tokens busy."""


@record
class Isa:
    name: str
    features: tuple[str, ...]
    lanes: int
    """How many f32 values a vector register holds."""
    registers: int
    dot: Literal["vnni", "maddubs", "sdot", "portable"]
    """How four byte products are summed into a 32-bit lane."""
    architecture: str
    schedule_for: str = ""
    """The processor whose timings order the instructions. LLVM's default for Arm is a small core, and spills tiles."""
    fetch_ahead: int = _FAR
    """How far ahead of one token's use weights are fetched, in bytes."""
    streaming_tokens: int = 1
    """Up to so many read several bands side by side. More read them as one stream."""

    @property
    def portable(self) -> bool:
        return self.dot == "portable"


_AVX2 = ("avx", "avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_VNNI = (*_AVX512, "avx512vnni", *filter(_HOST_HAS.get, ["avx512vbmi"]))
"""All but the first processors with VNNI can also permute bytes, which halves the work of a grid's look-ups."""

ISAS = {
    isa.name: isa
    for isa in (
        Isa(
            "avx512vnni", _VNNI, 16, 32, "vnni", X86, fetch_ahead=_NEAR if _ZEN_4 else _FAR, streaming_tokens=_STREAMING
        ),
        Isa("avx512", _AVX512, 16, 32, "maddubs", X86, streaming_tokens=_STREAMING),
        Isa("avxvnni", (*_AVX2, "avxvnni"), 8, 16, "vnni", X86, streaming_tokens=_STREAMING),
        Isa("avx2", _AVX2, 8, 16, "maddubs", X86, streaming_tokens=_STREAMING),
        Isa("neondot", ("neon", "dotprod", "lse"), 4, 32, "sdot", ARM, "neoverse-n1"),
        Isa("portable", (), 4, 16, "portable", HOST),
    )
}
"""Fastest first."""


@cache
def runnable_isas() -> tuple[Isa, ...]:
    present = _host_features()
    return tuple(isa for isa in ISAS.values() if present.issuperset(isa.features))


def missing_features(isa: Isa) -> list[str]:
    present = _host_features()
    return [feature for feature in isa.features if feature not in present]


def _host_features() -> set[str]:
    if HOST == ARM:
        return set(ISAS["neondot"].features if arm_has_dot_product() else ())
    if HOST == X86:
        return {feature for feature, present in _HOST_HAS.items() if present}
    return set()


def arm_has_dot_product() -> bool:
    """Asks the system, since LLVM's answer for Arm leaves this out."""
    if sys.platform == "darwin":
        return True  # every Apple processor in a Mac has it
    if sys.platform == "win32":
        return bool(ctypes.windll.kernel32.IsProcessorFeaturePresent(_PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE))
    auxiliary_value = getattr(ctypes.CDLL(None), "getauxval", None)
    if auxiliary_value is None:
        return False
    return bool(auxiliary_value(ctypes.c_ulong(_AT_HWCAP)) & _HWCAP_ATOMICS_AND_DOT == _HWCAP_ATOMICS_AND_DOT)


def best_isa() -> Isa:
    """The fastest set that this processor runs, and that is not above the one named in the environment."""
    names = [name for name, isa in ISAS.items() if isa.architecture == HOST]
    cap = os.environ.get(ISA_VARIABLE, "").strip().lower() or names[0]
    if cap not in names:
        raise OptionError(f"{ISA_VARIABLE} is {cap!r}. Unset it, or use one of: {', '.join(names)}.")
    return next(isa for isa in runnable_isas() if isa.name in names[names.index(cap) :])

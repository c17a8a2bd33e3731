"""Element types. A quant format is a type whose values come in blocks along the last axis."""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class DType:
    """Each is made once, so they compare by identity."""

    name: str
    block_values: int
    block_bytes: int

    @property
    def quantized(self) -> bool:
        return self.block_values > 1

    @property
    def encoded(self) -> bool:
        """Whether only matmuls, look-ups of rows and copies can read it: a quant format, or a float of one byte."""
        return self.quantized or self.block_bytes == 1

    def nbytes(self, values: int) -> int:
        return values // self.block_values * self.block_bytes

    def __repr__(self) -> str:
        return self.name


F32 = DType("f32", 1, 4)
F16 = DType("f16", 1, 2)
BF16 = DType("bf16", 1, 2)
F8_E4M3 = DType("f8_e4m3", 1, 1)
I32 = DType("i32", 1, 4)
Q4_0 = DType("q4_0", 32, 18)
Q4_1 = DType("q4_1", 32, 20)
Q5_0 = DType("q5_0", 32, 22)
Q5_1 = DType("q5_1", 32, 24)
Q8_0 = DType("q8_0", 32, 34)
IQ4_NL = DType("iq4_nl", 32, 18)
MXFP4 = DType("mxfp4", 32, 17)
NVFP4 = DType("nvfp4", 64, 36)
Q2_0 = DType("q2_0", 64, 18)
Q1_0 = DType("q1_0", 128, 18)
Q2_K = DType("q2_k", 256, 84)
Q3_K = DType("q3_k", 256, 110)
Q4_K = DType("q4_k", 256, 144)
Q5_K = DType("q5_k", 256, 176)
Q6_K = DType("q6_k", 256, 210)
IQ1_S = DType("iq1_s", 256, 50)
IQ1_M = DType("iq1_m", 256, 56)
IQ2_XXS = DType("iq2_xxs", 256, 66)
IQ2_XS = DType("iq2_xs", 256, 74)
IQ2_S = DType("iq2_s", 256, 82)
IQ3_XXS = DType("iq3_xxs", 256, 98)
IQ3_S = DType("iq3_s", 256, 110)
IQ4_XS = DType("iq4_xs", 256, 136)
TQ1_0 = DType("tq1_0", 256, 54)
TQ2_0 = DType("tq2_0", 256, 66)

FLOATS = (F32, F16, BF16)
CACHE_TYPES = (F32, F16, Q8_0, Q4_0)
DTYPES = {dtype.name: dtype for dtype in list(globals().values()) if isinstance(dtype, DType)}

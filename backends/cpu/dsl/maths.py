"""Elementary functions on f32 lanes. Each is within a few units in the last place, and keeps a NaN a NaN."""

import math
from collections.abc import Sequence

from .primitives import fma
from .values import Value, f32, f64, i32, i64, intrinsic, maximum, minimum, select

LOWEST = -3.4028234663852886e38
"""The most negative finite f32."""

_ROUNDER = 1.5 * 2**23
_ROUNDER_BITS = 0x4B400000
_SQRT_HALF_BITS = 0x3F3504F3
_LN2_HIGH = 0.693359375  # has few bits, so that its product with an exponent is exact
_EXP2_MINIMAX = (1, 0.693146978, 0.240222421, 0.0555073375, 0.00967151297, 0.00132647274)  # for sizes up to ½
_ERF_IS_ONE = 3.92
# A minimax fit up to there, in the square of the argument.
_ERF_NUMERATOR = (1.12837911, 0.190406576, 0.0527487434, 0.00376562262, 0.00028488299, 2.05008814e-06)
_ERF_DENOMINATOR = (1, 0.502076209, 0.114109159, 0.0149692278, 0.00116253714, 3.80917372e-05)


def sqrt(x: Value) -> Value:
    return intrinsic("sqrt", x)


def round_to_int(x: Value) -> Value:
    """The nearest i32, for sizes below 2²². A NaN gives some integer, where a cast would be undefined."""
    return (x + _ROUNDER).view(i32) - _ROUNDER_BITS


def exp(x: Value) -> Value:
    """Exactly 1 at 0, and exactly 0 below -87."""
    x = minimum(maximum(x, -87.25), 89.0)
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    exponent = shifted - _ROUNDER
    rest = fma(exponent, _LN2_HIGH - math.log(2), fma(exponent, -_LN2_HIGH, x))
    # Half the power of two, as the whole one overflows before the result does.
    half = ((shifted.view(i32) + 126) << 23).view(f32)
    return _polynomial(rest, [2 / math.factorial(n) for n in range(7)]) * half


def log(x: Value) -> Value:
    subnormal = x < 2.0**-126
    bits = select(subnormal, x * 2.0**24, x).view(i32)
    exponent = (bits - _SQRT_HALF_BITS) >> 23
    mantissa = (bits - (exponent << 23)).view(f32)  # from √½ to √2
    twos = exponent.to(f32) - select(subnormal, f32(24), 0.0)
    ordinary = fma(twos, math.log(2), _twice_atanh((mantissa - 1.0) / (mantissa + 1.0)))
    return select((x > 0) & (x < math.inf), ordinary, select(x.equals(0), -math.inf, sqrt(x)))


def softplus(x: Value) -> Value:
    small = exp(-intrinsic("fabs", x))
    return maximum(x, 0.0) + _twice_atanh(small / (small + 2.0))


def _twice_atanh(x: Value) -> Value:
    """The logarithm of (1 + x) / (1 - x), for sizes up to ⅓."""
    return x * _polynomial(x * x, [2 / (2 * n + 1) for n in range(7)])


def floor(x: Value) -> Value:
    """Without an instruction for it, LLVM's own would be a call into the C library."""
    fractional = intrinsic("fabs", x) < 2.0**23
    cut = select(fractional, x, 0.0).to(i32).to(f32)
    return select(fractional, cut - (cut > x).to(f32), x)


def exp2_negative(x: Value) -> Value:
    """2 to a power that is not positive, in fewer steps than `exp`. Exactly 1 at 0, and exactly 0 from -127 down."""
    x = maximum(x, -127.0)
    shifted = x + (_ROUNDER + 127)
    return _polynomial(x - (shifted - (_ROUNDER + 127)), _EXP2_MINIMAX) * (shifted.view(i32) << 23).view(f32)


def tanh(x: Value) -> Value:
    square = x * x
    near_zero = x * _polynomial(square, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    return select(square < 0.09, near_zero, 1.0 - 2.0 / (exp(2.0 * x) + 1.0))


def erf(x: Value) -> Value:
    """A ratio of polynomials, which takes fewer steps than any form with an `exp`."""
    within = minimum(maximum(x, -_ERF_IS_ONE), _ERF_IS_ONE)
    square = within * within
    ratio = within * _polynomial(square, _ERF_NUMERATOR) / _polynomial(square, _ERF_DENOMINATOR)
    return minimum(maximum(ratio, -1.0), 1.0)


def cos_and_sin(angle: Value) -> tuple[Value, Value]:
    # Angles reach a million radians, so whole quarter turns come off in f64.
    wide = angle.to(f64)
    shifted = wide * (2 / math.pi) + 1.5 * 2**52
    quarter = shifted.view(i64).to(i32)
    rest = (wide - (shifted - 1.5 * 2**52) * (math.pi / 2)).to(f32)
    square = rest * rest
    cos = _polynomial(square, [(-1) ** n / math.factorial(2 * n) for n in range(5)])
    sin = rest * _polynomial(square, [(-1) ** n / math.factorial(2 * n + 1) for n in range(5)])
    odd = (quarter & 1).differs(0)
    cos, sin = select(odd, sin, cos), select(odd, cos, sin)
    return select((quarter + 1 & 2).differs(0), -cos, cos), select((quarter & 2).differs(0), -sin, sin)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = f32(coefficients[-1], x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result

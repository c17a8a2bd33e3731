"""PTX's instructions that work within one thread. A register is its bits, in a uint64."""

import operator

import numpy as np

TYPES = {"pred": np.uint8, "f16x2": np.uint32, "s16x2": np.uint32, "bf16": np.uint16, "tf32": np.uint32} | {
    f"{letter}{bits}": np.dtype(f"{kind}{bits // 8}").type
    for letter, kind in (("b", "u"), ("u", "u"), ("s", "i"), ("f", "f"))
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("f", 8)
}
_PLAIN = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "min": np.fmin,
    "max": np.fmax,
    "popc": np.bitwise_count,
    "rem": np.fmod,
    "ex2": np.exp2,
    "rcp": np.reciprocal,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: a.astype(np.float64) * b + c,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "copysign": lambda a, b: np.copysign(b, a),
}


def as_type(bits, name):
    return bits.astype(f"u{TYPES[name]().itemsize}").view(TYPES[name])


def to_bits(values):
    return np.ascontiguousarray(values).view(f"u{values.itemsize}").astype(np.uint64)


def arithmetic(name, bits):
    op, kind = name[0], name[-1]
    if op == "cvt":
        return _convert(name, bits)
    if kind in ("s16x2", "f16x2"):
        halves = [arithmetic([op, kind[:3]], [x >> np.uint64(shift) for x in bits]) for shift in (0, 16)]
        return halves[0] | halves[1] << np.uint64(16)
    x, width = [as_type(each, kind) for each in bits], 8 * TYPES[kind]().itemsize
    if "wide" in name or "hi" in name:
        wide = f"{kind[0]}{2 * width}"
        product = x[0].astype(TYPES.get(wide, object)) * x[1].astype(TYPES.get(wide, object))  # NumPy lacks 128 bits
        product = (product >> width).astype(TYPES[kind]) if "hi" in name else product
        return to_bits(product + as_type(bits[2], kind if "hi" in name else wide) if op == "mad" else product)
    match op:
        case "setp":
            return _compare(name[1], *x).astype(np.uint64)
        case "selp":
            return to_bits(np.where(bits[2] != 0, x[0], x[1]))
        case "not":
            return bits[0] ^ np.uint64(1) if kind == "pred" else to_bits(~x[0])
        case "shl" | "shr":  # NumPy, like PTX, shifts everything out once the amount reaches the width
            amount = np.minimum(as_type(bits[1], "u32"), width).astype(TYPES[kind])
            return to_bits(x[0] << amount if op == "shl" else x[0] >> amount)
        case "shf":
            pair, amount = to_bits(x[1]) << np.uint64(32) | to_bits(x[0]), bits[2] & np.uint64(31)
            return to_bits(as_type(pair << amount >> np.uint64(32) if name[1] == "l" else pair >> amount, kind))
        case "bfe":
            return to_bits(x[0] << (width - x[1] - x[2]) >> (width - x[2]))
        case "bfi":
            mask = ((1 << x[3]) - 1) << x[2]
            return to_bits(x[1] & ~mask | x[0] << x[2] & mask)
        case "prmt":
            return _permute(*x)
        case "dp4a":
            a, b = (each.view(np.int8).reshape(-1, 4).astype(np.int32) for each in x[:2])
            assert name == ["dp4a", "s32", "s32"]
            return to_bits((a * b).sum(1, dtype=np.int32) + x[2])
    result = to_bits(_PLAIN[op](*x).astype(TYPES[kind]))
    return result & np.uint64(1) if kind == "pred" else result


def _compare(how, a, b):
    unordered = (a != a) | (b != b)
    if how in ("nan", "num"):
        return unordered == (how == "nan")
    holds = getattr(operator, how[:2])(a, b)
    return holds | unordered if how.endswith("u") else holds & ~unordered


def _permute(low, high, selector):
    held, result = to_bits(high) << np.uint64(32) | to_bits(low), np.zeros(len(low), np.uint64)
    for place in range(4):
        nibble = to_bits(selector >> 4 * place & 15)
        byte = held >> 8 * (nibble & 7) & 255
        result |= np.where(nibble & 8, (byte >> 7) * 255, byte) << 8 * place
    return result


def _convert(name, bits):
    target, source = name[-2:]
    if target == "f16x2":
        high, low = (to_bits(as_type(each, source).astype(np.float16)) for each in bits)
        return high << np.uint64(16) | low
    if target == "tf32":
        return (bits[0] + np.uint64(0x1000)) & np.uint64(0xFFFFE000)
    values = as_type(bits[0] << np.uint64(16), "f32") if source == "bf16" else as_type(bits[0], source)
    if rounding := {"rni": np.rint, "rzi": np.trunc}.get(name[1]):
        values = np.nan_to_num(rounding(values))
    values = values.astype(TYPES[target])
    return to_bits(values.astype(np.int64) if target[0] == "s" else values)  # the sign fills a wider register

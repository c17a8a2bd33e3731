"""The shared op table, and the cases that only a card's kernels and fused forms need."""

from functools import partial

import numpy as np
import op_cases
from op_cases import INT8, RUNS, Case, attention, convolve, experts, linear, recur

from seamline.formats.codec import decode
from seamline.formats.quants import BLOCK_FORMATS, PACKED_FORMATS
from seamline.graph import DTYPES, Rotary, Symbol

F16_PRODUCTS = 3e-3
"""Tensor cores take f16, where the cpu back end keeps f32."""


def tolerance_of(case):
    multiplies = any(word in case.name for word in ("linear", "experts", "attention", "heads", "recur"))
    exact = case.options.get("precision") == "high" or "unfused" in case.name or "linear-f32" in case.name
    return F16_PRODUCTS if multiplies and not exact else 0.0


def check_on(device, case, **options):
    return op_cases.check_case(case, device, tolerance_of(case), **options)


def stored_weight(m, name, *shape):
    """Of any type that can be decoded: random bytes, from the blocks whose values come out near 1."""
    dtype = DTYPES[name]
    pool = m.rng.integers(0, 256, (2**18 // dtype.block_values, dtype.block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        sizes = np.abs(decode(pool, dtype)).max(-1)
    typical = np.nanmedian(sizes) if name == "nvfp4" else 1
    pool = pool[(sizes > typical / 4) & (sizes < typical * 4)]
    blocks = pool[m.rng.integers(0, len(pool), int(np.prod(shape)) // dtype.block_values)]
    return m.weight(*shape, dtype=name, values=blocks.reshape(*shape[:-1], -1))


def whole_numbers(m, *shape):
    """With 127 in each slab, so that rounding them to 8 bits hides no error."""
    x = m.floats(*shape)
    m.inputs[x.name] = m.rng.integers(-127, 128, m.inputs[x.name].shape).astype(np.float32)
    m.inputs[x.name][..., 5::32] = 127
    return x


def unrounded(m, name):
    weight = stored_weight(m, name, 21, 512)
    rows = m.g.take_rows(weight, m.ints([20, 0, 7], m.symbol("R", 3)))
    return m.g.linear(whole_numbers(m, m.symbol("T", 1), 512), weight), rows


def packed_linear(m, name):
    return m.g.linear(m.floats(m.symbol("T", 9), 256), stored_weight(m, name, 21, 256))


def heads(m, rotary, normed=False, divided=False, types=("f16", "f16"), size=64, tokens=7):
    """A layer's way from one stacked projection to its attention."""
    g, count = m.g, m.symbol("T", tokens)
    q, k, v = (g.split_heads(x, size) for x in g.split(m.floats(count, 10 * size), 6 * size, 2 * size, 2 * size))
    positions, slots = m.ints(range(tokens), count), m.ints(range(32, 32 + tokens), count)
    if normed:
        q, k = (g.rms_norm(x, m.weight(size), 1e-5) for x in (q, k))
    if rotary:
        divisors = m.weight(rotary.dims // 2, values=m.rng.uniform(1, 8, rotary.dims // 2)) if divided else None
        q, k = (g.rope(x, positions, rotary, divisors) for x in (q, k))
    caches = [
        g.write_rows(g.cache(holds, holds, (2, 32, 2, size), DTYPES[dtype]), x, slots)
        for holds, dtype, x in zip(("keys", "values"), types, (k, v), strict=True)
    ]
    addressing = (m.ints([[1]], 1, 1), m.ints([0] * tokens, count), positions)
    return g.attend(q, *caches, addressing, Symbol("S", 32), scale=size**-0.5)


def many_maps(m, tokens):
    x = m.g.rms_norm(m.floats(m.symbol("T", tokens), 64), m.weight(64), 1e-5)
    return [m.g.linear(x, m.weight(rows, 64, dtype="f16")) for rows in (5, 40, 17, 33)]


def huge_activations(m, dtype, tokens):
    return m.g.linear(m.floats(m.symbol("T", tokens), 96, scale=1e7), m.weight(40, 96, dtype=dtype))


def norm_add(m):
    shape = (m.symbol("T", 5), 77)
    return m.floats(*shape) + m.g.rms_norm(m.floats(*shape, scale=1e4), m.weight(77), 1e-6)


def _own_cases():
    for dtype in (*BLOCK_FORMATS, *PACKED_FORMATS, DTYPES["f8_e4m3"]):
        yield Case(f"unrounded-{dtype}", partial(unrounded, name=dtype.name))
    for name in (*(dtype.name for dtype in PACKED_FORMATS), "tq2_0", "q1_0", "q2_0", "nvfp4", "f8_e4m3"):
        yield Case(f"linear-{name}-9", partial(packed_linear, name=name))
    for name, settings in {
        "no-rope": {"rotary": None},
        "adjacent-divided": {"rotary": Rotary(64, adjacent=True), "divided": True, "tokens": 1},
        "normed": {"rotary": Rotary(64), "normed": True},
        "partial-96": {"rotary": Rotary(48, magnitude=1.2), "normed": True, "divided": True, "size": 96},
        "q8_0": {"rotary": Rotary(64), "types": ("q8_0", "q8_0")},
    }.items():
        yield Case(f"heads-{name}", partial(heads, **settings), op_cases.ROUNDED_CACHE, "rotate_and_write")
    for tokens in (3, 20):
        yield Case(f"norm_linear-four-maps-{tokens}", partial(many_maps, tokens=tokens), runs="linear prologue")
        yield Case(f"linear-beyond-f16-{tokens}", partial(huge_activations, dtype="q8_0", tokens=tokens), INT8)
        activated = lambda m, tokens=tokens: m.g.activation(linear(m, "f16", tokens, bias=True), "gelu_tanh")  # noqa: E731
        yield Case(f"linear_activation-{tokens}", activated, runs="linear epilogue")
    yield Case("norm_add", norm_add, runs="map")
    yield Case("experts-f32-19", partial(experts, dtype="f32", tokens=19))
    for keys, values in ((k, v) for k in ("f16", "f32", "q8_0", "q4_0") for v in ("f16", "f32", "q8_0", "q4_0")):
        build = partial(attention, new=(6,), lengths=(40,), size=96, heads=(2, 1), types=(keys, values))
        yield Case(f"attention-pairing-{keys}-{values}", build, op_cases.ROUNDED_CACHE, "attention")
    for keys, size in (("q8_0", 96), ("f16", 64)):
        build = partial(attention, new=(6,), lengths=(40,), size=size, value_size=64, heads=(3, 1), types=(keys,))
        yield Case(f"attention-pairing-latent-{keys}", build, op_cases.ROUNDED_CACHE, "attention")
    for delta in (True, False):
        build = partial(recur, runs=RUNS["prefill"], delta=delta, heads=(1, 2))
        yield Case(f"recur-exact-{'delta' if delta else 'plain'}", build, options={"precision": "high"})
    yield Case("recur-wide-keys", partial(recur, runs=RUNS["draft"], delta=True, heads=(1, 1), sizes=(200, 9)))
    # Further apart than a kernel searches at a time.
    runs = [(0, 300, {150: 0, 299: 4}), (1, 5, {2: 1})]
    yield Case("convolve-long", partial(convolve, runs=runs))
    yield Case("recur-long", partial(recur, runs=runs, delta=True, heads=(1, 1), sizes=(16, 16)))


CASES = [*op_cases.CASES, *_own_cases()]

"""One table of op cases, with ragged sizes, that every back end runs against the reference."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from gguf import GGMLQuantizationType, quants

import seamline
from seamline.formats.quants import BLOCK_FORMATS
from seamline.graph import DTYPES, I32, Builder, Rotary, Symbol
from seamline.graph.formulas import ACTIVATIONS
from seamline.graph.rotary import Yarn
from seamline.graph.splits import needs_kernel
from seamline.graph.state_ops import FROM_ZERO, NO_SLOT, Convolve, Recur

FLOAT_TYPES = ["f32", "f16", "bf16"]
QUANT_TYPES = [
    "q8_0",
    "q4_0",
    "q4_1",
    "q5_0",
    "q5_1",
    "q2_k",
    "q3_k",
    "q4_k",
    "q5_k",
    "q6_k",
    "iq4_nl",
    "iq4_xs",
    "mxfp4",
]
EXACT, INT16, ROUNDED_CACHE, INT8 = 2e-5, 1e-3, 5e-3, 2.5e-2


def random_blocks(rng, dtype, shape):
    """Random stored bytes, so that every code occurs, with scales that keep the weights near 1."""
    form = BLOCK_FORMATS[dtype]
    blocks = rng.integers(0, 256, (int(np.prod(shape)) // dtype.block_values, dtype.block_bytes), np.uint8)
    spread = max(form.code_book or [2**form.codes.bits]) * 2 ** (form.group_scales.bits if form.group_scales else 0)
    for factor in form.factors.values():
        if factor.encoding == "f16":
            scales = rng.uniform(1, 4, len(blocks)) * rng.choice([-1, 1], len(blocks)) / spread
            blocks[:, factor.byte : factor.byte + 2] = scales.astype(np.float16)[:, None].view(np.uint8)
        else:
            blocks[:, factor.byte] = rng.integers(123, 128, len(blocks))
    return blocks.reshape(*shape[:-1], -1)


def dequantized(stored, dtype):
    return quants.dequantize(stored, GGMLQuantizationType[dtype.name.upper()]).astype(np.float64)


class Maker:
    """Builds a graph together with random values for its inputs and weights."""

    def __init__(self, seed=0):
        self.g, self.rng = Builder(), np.random.default_rng(seed)
        self.inputs, self.weights, self.sizes = {}, {}, {}

    def symbol(self, name, size, bound=None):
        self.sizes[name] = size
        return Symbol(name, bound or (size + 3 if size > 1 else 1))

    def _concrete(self, shape):
        return [self.sizes[dim.name] if isinstance(dim, Symbol) else dim for dim in shape]

    def floats(self, *shape, scale=1.0):
        name = f"x{len(self.inputs)}"
        self.inputs[name] = (self.rng.standard_normal(self._concrete(shape)) * scale).astype(np.float32)
        return self.g.input(name, shape)

    def ints(self, values, *shape):
        name = f"i{len(self.inputs)}"
        self.inputs[name] = np.array(values, np.int32)
        return self.g.input(name, shape, I32)

    def weight(self, *shape, dtype="f32", values=None):
        name, kind = f"w{len(self.weights)}", DTYPES[dtype]
        if values is None:
            values = random_blocks(self.rng, kind, shape) if kind.quantized else self.rng.standard_normal(shape)
        self.weights[name] = values
        return self.g.weight(name, shape, kind)


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable
    tolerance: float = EXACT
    """Of the largest error against the largest value, where activations keep f32."""
    runs: str = ""
    """For the cases of fused ops: an op that the compiled graph must hold, then the slots that it must have filled."""
    options: dict = field(default_factory=dict)

    def make(self):
        maker = Maker()
        outputs = self.build(maker)
        outputs = outputs if isinstance(outputs, (tuple, list)) else [outputs]
        return maker.g.finish(**{f"y{index}": node for index, node in enumerate(outputs)}), maker


def ops_of(graph, layer=None):
    """What runs, in order, as in "linear prologue epilogue"."""
    nodes = (node for node in graph.nodes if needs_kernel(node) and layer in (None, node.layer))
    return [" ".join(node.op.refusable_as()) for node in nodes]


def check_case(case, devices, least_tolerance=0.0, **options):
    """The first of `devices` must run every node itself, and give what the unfused reference does."""
    graph, maker = case.make()
    with seamline.compile(graph, maker.weights, devices="reference", skip_passes=["fuse"]) as reference:
        expected = reference(**maker.inputs)
    with seamline.compile(graph, maker.weights, devices=devices, strict=True, **case.options | options) as program:
        actual = program(**maker.inputs)
        assert not case.runs or case.runs in ops_of(program.plan.phases["run"].graph)
    for name, wanted in expected.items():
        assert_close(actual[name], wanted, max(case.tolerance, least_tolerance))
    return actual


def assert_close(actual, wanted, tolerance):
    assert actual.shape == wanted.shape
    assert np.array_equal(np.isneginf(actual), np.isneginf(wanted))
    actual, wanted = (np.where(np.isneginf(wanted), 0, values) for values in (actual, wanted))
    assert np.abs(actual - wanted).max() <= (tolerance * np.abs(wanted).max() if wanted.dtype.kind == "f" else 0)


def _width(dtype):
    return {1: 77, 32: 96}.get(DTYPES[dtype].block_values, 512)


def _tolerance(*dtypes):
    return INT8 if any(DTYPES[dtype].quantized for dtype in dtypes) else EXACT


def linear(m, dtype, tokens, rows=83, bias=False):
    x = m.floats(m.symbol("T", tokens), _width(dtype))
    return m.g.linear(x, m.weight(rows, _width(dtype), dtype=dtype), m.weight(rows) if bias else None)


def take_rows(m, dtype):
    return m.g.take_rows(m.weight(45, _width(dtype), dtype=dtype), m.ints([44, 0, 17, 17, 31], m.symbol("T", 5)))


def norm_linear(m, dtypes, tokens):
    x = m.g.rms_norm(m.floats(m.symbol("T", tokens), 256, scale=30), m.weight(256, dtype="bf16"), 1e-5)
    shapes = zip(dtypes, (70, 33, 16), strict=False)
    return [m.g.linear(x, m.weight(n, 256, dtype=t), m.weight(n) if n == 33 else None) for t, n in shapes]


def norm_gated_linear(m, gate, up, kind, tokens):
    x = m.g.rms_norm(m.floats(m.symbol("T", tokens), 256), m.weight(256, values=np.full(256, 0.1)), 1e-5)
    activated = m.g.activation(m.g.linear(x, m.weight(75, 256, dtype=gate)), kind)
    return activated * m.g.linear(x, m.weight(75, 256, dtype=up))


def linear_add(m, dtype, tokens, scale):
    product = linear(m, dtype, tokens, bias=scale != 1)
    return m.floats(*product.shape, scale=5) + product * scale


def experts(m, dtype, tokens):
    count, width = m.symbol("T", tokens), _width(dtype)
    # Only five of the seven are ever chosen, and the first more often than a tile holds.
    chosen = m.ints([[0, *m.rng.choice([1, 3, 4, 6], 2, replace=False)] for _ in range(tokens)], count, 3)
    shared = m.g.expert_linear(m.floats(count, width), m.weight(7, 70, width, dtype=dtype), chosen)
    own = m.g.expert_linear(m.floats(count, 3, width), m.weight(7, 21, width, dtype=dtype), chosen)
    return shared, m.g.combine_experts(own, m.floats(count, 3))


def gated_experts(m, dtypes, tokens):
    """With biases and a clamped gate."""
    g, count = m.g, m.symbol("T", tokens)
    chosen = m.ints([m.rng.choice(5, 2, replace=False) for _ in range(tokens)], count, 2)
    x = g.rms_norm(m.floats(count, 96), m.weight(96, values=np.full(96, 0.1)), 1e-5)
    gate, up = (g.expert_linear(x, m.weight(5, 37, 96, dtype=t), chosen, m.weight(5, 37, dtype="f16")) for t in dtypes)
    gate = g.minimum(gate, 1.5)
    return gate * g.sigmoid(gate * 1.702) * (g.clamp(up, -2, 2) + 1) * m.floats(count, 2, 1)


def per_head(m, dtype, tokens):
    x = m.g.permute(m.floats(3, m.symbol("T", tokens), 96), 1, 0, 2)
    return m.g.tanh(m.g.linear(x, m.weight(3, 41, 96, dtype=dtype), m.weight(3, 41)) * 0.05)


def slots(m, dtype, tokens):
    """Slots whose operands broadcast, have strides or are integers, and a prologue with nested reductions."""
    g, count = m.g, m.symbol("T", tokens)
    x = g.layer_norm(m.floats(count, 3, 96) * m.floats(count, 1, 1), m.weight(96), m.weight(3, 96), 1e-5)
    product = g.linear(x, m.weight(35, 96, dtype=dtype))
    across = g.permute(m.floats(35, 3), 1, 0)
    return product * across + m.ints(np.arange(tokens)[:, None, None], count, 1, 1) - g.column_index(product)


def products_of_values(m):
    g, count, depth = m.g, m.symbol("T", 7), m.symbol("K", 45)
    return (
        m.floats(count, depth) @ m.floats(depth, 77),
        m.floats(count, 1, 9, 20) @ m.floats(3, 20, 5),
        g.permute(m.floats(count, 2, 40), 1, 0, 2) @ g.permute(m.floats(count, 2, 40), 1, 2, 0),
        g.linear(m.floats(count, 40), m.floats(70, 40), m.weight(70)),
        g.linear(m.floats(count, 3, 40), m.floats(3, 6, 40)),
        m.floats(40) @ m.weight(40, 19, dtype="f16"),
        m.floats(count, 40) @ m.floats(40),
    )


def weights_as_values(m):
    g, x = m.g, m.floats(m.symbol("T", 5), 6, 64)
    shared = m.weight(6, 64, dtype="bf16")
    per_head = g.reshape(m.weight(6, dtype="f16"), 6, 1)
    return x * shared + per_head, g.take_rows(shared, m.ints([5, 0], 2)), x - m.weight(6, 64, dtype="q5_1")


def first_choice(m):
    tokens = m.symbol("T", 3)
    chosen = m.g.slice(m.ints([[2, 0], [1, 2], [2, 1]], tokens, 2), 0, 1)
    return m.g.expert_linear(m.floats(tokens, 40), m.weight(3, 9, 40), chosen)


def butterfly(m):
    """Each level looks up in the one before. In one kernel, the code would double at each."""
    x = m.floats(m.symbol("T", 3), 32)
    for level in range(16):
        x = x * 0.5 + m.g.take_along(x, m.ints(np.arange(32) ^ 1 << level % 5, 32))
    return x


def concatenated(m):
    first, second = m.g.split(m.floats(m.symbol("T", 5), 3, 42), 21, 21)
    return m.g.concat([-second, first, m.g.max(first), m.floats(1, 2)])


def modified_attention(m, new, lengths, own_sinks=False, **settings):
    """Biases by distance, from a slope and from a table; a temperature for each token; and sinks."""
    slopes, heat = m.weight(6, values=m.rng.uniform(0, 0.1, 6)), m.floats(m.symbol("T", sum(new)), 1, 1)

    def score_mod(scores, distance):
        table = m.g.softmax(m.floats(heat.shape[0], 6, 20)) * 9
        learned = m.g.where(distance < 20, m.g.take_along(table, distance), 0)
        return scores * m.g.sigmoid(heat) - m.g.reshape(slopes, 6, 1) * distance + learned

    sinks = m.floats(heat.shape[0], 6, scale=4) if own_sinks else m.weight(6, values=[-np.inf, -3, 0, 2, 5, 200])
    return attention(m, new, lengths, score_mod=score_mod, sinks=sinks, **settings)


def rope(m, rotary, head_size=64, divided=False):
    tokens = m.symbol("T", 6)
    divisors = m.weight(rotary.dims // 2, values=m.rng.uniform(1, 8, rotary.dims // 2)) if divided else None
    positions = [0, 1, 2, 700, 9000, 131071]
    at = (
        m.ints([[p, p // 3, 5, 40 - p % 7] for p in positions], tokens, 4) if rotary.axes else m.ints(positions, tokens)
    )
    return m.g.rope(m.floats(tokens, 3, head_size), at, rotary, divisors)


def within(m, lengths, heads=(4, 4), size=32, value_size=None, sizes=(1, 1, 1), **settings):
    """Texts of these lengths. Queries, keys and values are slices of one value, and of about these `sizes`."""
    g, tokens, head_sizes = m.g, m.symbol("T", sum(lengths)), (size, size, value_size or size)
    widths = [count * each for count, each in zip((*heads, heads[1]), head_sizes, strict=True)]
    x = m.floats(tokens, sum(widths), scale=np.repeat(sizes, widths) * 1.7)
    q, k, v = map(g.split_heads, g.split(x, *widths), head_sizes)
    positions = m.ints([position for length in lengths for position in range(length)], tokens)
    places = positions, m.ints(np.repeat(lengths, lengths), tokens)
    return g.attend_within(q, k, v, places, Symbol("S", max(lengths) + 2), scale=size**-0.5, **settings)


def attention(m, new, lengths, heads=(6, 2), size=64, value_size=None, types=("f16", "f16"), ahead=None, **settings):
    """Each sequence has `lengths` positions in scattered pages, of which the last `new` are queried.

    With a single type there is a single cache, and the values lie in the keys. `ahead` is a function of a
    token's position, and is cut to its sequence.
    """
    g, per_sequence = m.g, -(-max(lengths) // 32)
    table = m.rng.permutation(len(lengths) * per_sequence).reshape(len(lengths), -1)
    cells = [(s, p) for s, length in enumerate(lengths) for p in range(length)]
    asked = [(s, p) for s, p in cells if p >= lengths[s] - new[s]]
    written, tokens = m.symbol("N", len(cells)), m.symbol("T", len(asked))
    slots = m.ints([table[s, p // 32] * 32 + p % 32 for s, p in cells], written)
    caches = []
    for holds, dtype, width in zip(("keys", "values"), types, (size, value_size or size), strict=False):
        cache = g.cache(holds, holds, (table.size, 32, heads[1], width), DTYPES[dtype])
        caches.append(g.write_rows(cache, m.floats(written, heads[1], width), slots))
    caches += [value_size] * (len(types) == 1)
    addressing = (m.ints(table, *table.shape), *(m.ints(column, tokens) for column in zip(*asked, strict=True)))
    columns = Symbol("S", (not ahead and settings.get("window")) or per_sequence * 32)
    if ahead:
        settings["ahead"] = m.ints([min(ahead(p), lengths[s] - 1 - p) for s, p in asked], tokens)
    return g.attend(
        m.floats(tokens, heads[0], size, scale=3), *caches, addressing, columns, scale=size**-0.5, **settings
    )


SLOTS = 8
RUNS = {
    "decode": [(0, 1, {0: 0})],
    "batch": [(2, 1, {0: 2}), (0, 1, {0: 5}), (FROM_ZERO, 1, {0: 7}), (0, 1, {}), (3, 1, {0: 3})],
    "draft": [(1, 4, {0: 1, 1: 4, 2: 6, 3: 5}), (2, 2, {0: 7, 1: 2})],
    "prefill": [(3, 77, {0: 5, 31: 4, 33: 6, 76: 3}), (FROM_ZERO, 2, {1: 0}), (1, 37, {20: 1}), (2, 1, {0: 2})],
    "stray": [(NO_SLOT, 3, {0: SLOTS, 2: 1}), (SLOTS, 2, {0: -7, 1: 2}), (-(2**31), 1, {0: 2**31 - 1}), (10**9, 1, {})],
}
"""The runs of a step: the slot that each loads, its length, and the slots that it stores after some of its tokens."""


def addressing_of(runs):
    loads = [NO_SLOT if token else load for load, length, _ in runs for token in range(length)]
    return loads, [stores.get(token, NO_SLOT) for _, length, stores in runs for token in range(length)]


def scanned(m, runs, slot_shape, apply):
    """Three steps: one fills every slot, one has `runs`, and one shows what each slot then holds."""
    state, results = m.g.state("state", (SLOTS, *slot_shape)), []
    fill = [(FROM_ZERO, 2 + slot % 4, {1 + slot % 4: slot}) for slot in range(SLOTS)]
    for name, step in (("F", fill), ("T", runs), ("P", [(slot, 3, {}) for slot in range(SLOTS)])):
        loads, stores = addressing_of(step)
        tokens = m.symbol(name, len(loads))
        state, result = apply(tokens, state, m.ints(loads, tokens), m.ints(stores, tokens))
        results.append(result)
    return results


def convolve(m, runs, channels=77, taps=4, dtype="f32", gated=False, heads=0):
    weight = m.weight(channels, taps, dtype=dtype)

    def apply(tokens, *addressed):
        x = m.g.slice(m.floats(tokens, channels + 5), 3, channels + 3)
        gate = m.g.permute(m.floats(channels, tokens), 1, 0) if gated else None
        dynamic = [m.g.permute(m.floats(tokens, taps, heads), 0, 2, 1)] if heads else []
        state, y = m.g.apply_all(Convolve(dynamic=bool(heads)), *addressed, x, weight, *dynamic)
        return state, m.g.activation(y + m.weight(channels), "silu") * gate * m.floats(tokens, 1) if gated else y

    return scanned(m, runs, (taps - 1, channels), apply)


def recur(m, runs, delta, tiled=False, heads=(2, 6), sizes=(32, 48)):
    """q, k and v are slices of one value, as are the gates. Decays are slow, so that a lost state shows."""
    g, widths = m.g, (heads[0] * sizes[0], heads[0] * sizes[0], heads[1] * sizes[1])

    def apply(tokens, *addressed):
        parts = g.split(m.floats(tokens, sum(widths), scale=sizes[0] ** -0.5), *widths)
        q, k, v = map(g.split_heads, parts, (sizes[0], *sizes))
        gates = g.sigmoid(m.floats(tokens, heads[1], 2)) * m.weight(2, values=[-0.1, 0.8])
        log_decay, beta = (g.reshape(gate, tokens, heads[1]) for gate in g.split(gates, 1, 1))
        return g.apply_all(Recur(delta, tiled), *addressed, q, k, v, log_decay, beta)

    return scanned(m, runs, (heads[1], *sizes), apply)


def views(m):
    g, x = m.g, m.floats(m.symbol("T", 5), 6, 22)
    a, b = g.split(x, 11, 11)
    swapped = g.permute(x, 0, 2, 1)
    return a * b, g.copy(swapped), g.reshape(swapped, x.shape[0], 132) * 2.0, g.softmax(g.slice(x, 1, 4, axis=1))


def _matmul_cases():
    for dtype in FLOAT_TYPES + QUANT_TYPES:
        for tokens in (1, 71):
            yield Case(f"linear-{dtype}-{tokens}", partial(linear, dtype=dtype, tokens=tokens), _tolerance(dtype))
        yield Case(f"take_rows-{dtype}", partial(take_rows, dtype=dtype))
    for dtype in ("q8_0", "q4_k", "q6_k"):
        for tokens in (1, 5):
            build = partial(linear, dtype=dtype, tokens=tokens)
            yield Case(f"linear-{dtype}-{tokens}-high", build, 1e-4, options={"precision": "high"})
    # Enough rows for several bands in a unit, and not the same number in each.
    for dtype, tokens in (("q4_k", 1), ("q8_0", 1), ("q6_k", 1), ("q6_k", 7), ("q6_k", 71), ("f16", 1), ("f16", 71)):
        build = partial(linear, dtype=dtype, tokens=tokens, rows=1101)
        yield Case(f"linear-tall-{dtype}-{tokens}", build, _tolerance(dtype))
    yield Case("linear-bias-one-row", partial(linear, dtype="f16", tokens=3, rows=1, bias=True))
    yield Case("linear-of-heads", lambda m: m.g.linear(m.floats(m.symbol("T", 5), 3, 40), m.weight(9, 40)))
    for tokens in (1, 67):
        for dtypes in (("q4_k", "q8_0", "q6_k"), ("f16", "q8_0"), ("f32",)):
            build = partial(norm_linear, dtypes=dtypes, tokens=tokens)
            yield Case(f"norm_linear-{'-'.join(dtypes)}-{tokens}", build, _tolerance(*dtypes), "linear prologue")
        for gate, up, kind in (("q4_k", "q6_k", "silu"), ("f16", "f16", "gelu_tanh")):
            build = partial(norm_gated_linear, gate=gate, up=up, kind=kind, tokens=tokens)
            yield Case(f"norm_gated_linear-{gate}-{tokens}", build, _tolerance(gate), "linear prologue epilogue")
        for dtype, scale in (("q5_0", 1), ("bf16", 0.22)):
            build = partial(linear_add, dtype=dtype, tokens=tokens, scale=scale)
            yield Case(f"linear_add-{dtype}-{tokens}", build, _tolerance(dtype), "linear epilogue")
        for dtype in ("q4_k", "f16"):
            yield Case(f"experts-{dtype}-{tokens}", partial(experts, dtype=dtype, tokens=tokens), _tolerance(dtype))
        for dtypes in (("mxfp4", "mxfp4"), ("q8_0", "q4_0"), ("f16", "f16")):
            build = partial(gated_experts, dtypes=dtypes, tokens=tokens)
            name = f"gated-experts-{'-'.join(dtypes)}-{tokens}"
            yield Case(name, build, _tolerance(*dtypes), "expert_linear prologue epilogue")
        for dtype in ("q8_0", "f16"):
            build = partial(per_head, dtype=dtype, tokens=tokens)
            yield Case(f"linear-per-head-{dtype}-{tokens}", build, _tolerance(dtype), "linear epilogue")
            build = partial(slots, dtype=dtype, tokens=tokens)
            yield Case(f"linear-slots-{dtype}-{tokens}", build, _tolerance(dtype), "linear prologue epilogue")


def _attention_cases():
    variants = {
        "plain": {},
        "no-groups-80": {"heads": (2, 2), "size": 80},
        "group-7": {"heads": (7, 1), "size": 32},
        "window-cap": {"window": 70, "soft_cap": 5.0, "size": 96, "value_size": 32},
        "q8_0-q4_0": {"types": ("q8_0", "q4_0")},
        "q4_0-f32": {"types": ("q4_0", "f32"), "heads": (4, 1)},
        "f32-q8_0-256": {"types": ("f32", "q8_0"), "heads": (2, 1), "size": 256},
        "latent-576": {"types": ("f16",), "heads": (20, 1), "size": 576, "value_size": 512},
        "latent-q4_0": {"types": ("q4_0",), "heads": (50, 1), "size": 128, "value_size": 96},
        "latent-odd": {"types": ("f32",), "heads": (2, 2), "size": 50, "value_size": 43, "window": 70},
    }
    steps = {"prefill": ((41, 1, 9), (290, 33, 9)), "decode": ((1,), (531,)), "few": ((1, 2), (257, 2))}
    # The second sequence's positions go on where the first one's end.
    yield Case("attention-positions-run-on", partial(attention, new=(5, 5), lengths=(5, 10)), runs="attention")
    for step, (new, lengths) in steps.items():
        build = partial(modified_attention, new=new, lengths=lengths, window=300 if step == "decode" else None)
        yield Case(f"attention-modified-{step}", build, runs="attention")
        yield Case(f"attention-sinks-by-token-{step}", partial(build, own_sinks=True), runs="attention")
    build = partial(modified_attention, new=(5, 1), lengths=(101, 33), window=40, soft_cap=5.0)
    yield Case("unfused-attention-modified", build, runs="scores", options={"flash_attn": "off"})
    for variant, settings in variants.items():
        tolerance = ROUNDED_CACHE if "types" in settings else EXACT
        for step, (new, lengths) in steps.items():
            build = partial(attention, new=new, lengths=lengths, **settings)
            yield Case(f"attention-{variant}-{step}", build, tolerance, "attention")
        build = partial(attention, new=(5, 1), lengths=(101, 33), **settings)
        yield Case(f"unfused-attention-{variant}", build, tolerance, "scores", {"flash_attn": "off"})
    # Images of 50 rows, which cross tiles and segments; and reaches that fall as well as rise.
    for variant, ahead in {"images": lambda p: p // 50 % 2 * (49 - p % 50), "ragged": lambda p: p * 7 % 40}.items():
        build = partial(attention, new=(60, 3), lengths=(310, 60), ahead=ahead)
        yield Case(f"attention-ahead-{variant}", build, runs="attention")
        yield Case(
            f"attention-ahead-{variant}-few", partial(build, new=(6, 1), lengths=(259, 9), window=20), runs="attention"
        )
    build = partial(modified_attention, new=(12, 1), lengths=(70, 60), ahead=lambda p: 9 - p % 10, window=6)
    yield Case("attention-ahead-modified", build, runs="attention")
    yield Case("unfused-attention-ahead", build, runs="scores", options={"flash_attn": "off"})


def _within_cases():
    short = (1, 7, 8, 9, 2, 25, 16, 49, 3)
    variants = {
        "short": {"lengths": short},
        "causal-groups-128": {"lengths": (70, 1, 13), "heads": (4, 2), "size": 128, "causal": True},
        "window-256": {"lengths": (5, 150), "heads": (3, 1), "size": 256, "window": 33},
        "causal-window-cap": {"lengths": (290, 6), "heads": (2, 1), "causal": True, "window": 9, "soft_cap": 5.0},
        "image-72": {"lengths": (221,), "heads": (2, 2), "size": 72},
        "exact-64": {"lengths": (200, 30), "heads": (1, 1), "size": 64},
        "odd": {"lengths": short, "heads": (3, 3), "size": 13, "value_size": 5, "window": 2},
    }
    for variant, settings in variants.items():
        options = {"precision": "high"} if "exact" in variant else {}
        yield Case(f"attention-within-{variant}", partial(within, **settings), EXACT, "attention_within", options)
    yield Case("attention-within-beyond-f16", partial(within, lengths=(9, 140), heads=(1, 1), sizes=(1e-9, 1e9, 1e12)))
    for variant in ("causal-window-cap", "odd"):
        build = partial(within, **variants[variant] | {"lengths": (3, 14, 1)})
        yield Case(f"unfused-attention-within-{variant}", build, runs="scores_within", options={"flash_attn": "off"})
    for dtype, tokens, width in (("f16", 277, 392), ("q8_0", 1, 416)):
        build = partial(encoder_products, dtype=dtype, tokens=tokens, width=width)
        yield Case(f"products-beside-attention-{dtype}", build, INT16, "linear prologue epilogue")


def encoder_products(m, dtype, tokens, width):
    """Beside attention within texts, products may be in 16-bit integers. One column is far larger than the rest."""
    g, attended = m.g, within(m, (tokens,), heads=(1, 1), size=8)
    x = m.floats(attended.shape[0], width)
    m.inputs[x.name][:, 3] *= 30
    normed = g.rms_norm(x, m.weight(width, values=np.full(width, 0.1)), 1e-5)
    gate, up = (g.linear(normed, m.weight(139, width, dtype=dtype), m.weight(139)) for _ in range(2))
    return attended, g.activation(gate, "gelu") * up, g.linear(normed, m.weight(20, width, dtype=dtype))


def _state_cases():
    for step, runs in RUNS.items():
        yield Case(f"convolve-{step}", partial(convolve, runs=runs))
        yield Case(f"recur-delta-{step}", partial(recur, runs=runs, delta=True, tiled=step in ("batch", "prefill")))
        yield Case(f"recur-plain-{step}", partial(recur, runs=runs, delta=False, tiled=step == "draft"))
    for dtype, channels, taps in (("f16", 1100, 3), ("f32", 3400, 4), ("bf16", 64, 2), ("f32", 1, 7)):
        build = partial(convolve, runs=RUNS["prefill"], channels=channels, taps=taps, dtype=dtype)
        yield Case(f"convolve-{dtype}-{channels}-{taps}", build)
    for step in ("batch", "prefill"):
        build = partial(convolve, runs=RUNS[step], channels=300, gated=True)
        yield Case(f"convolve-gated-{step}", build, runs="convolve epilogue")
        for channels, heads in ((77, 7), (288, 3)):
            build = partial(convolve, runs=RUNS[step], channels=channels, gated=True, heads=heads)
            yield Case(f"convolve-dynamic-{channels}-{step}", build, runs="convolve epilogue")
        for name, settings in {
            "delta-128": {"delta": True, "heads": (1, 2), "sizes": (128, 128)},
            "plain-128": {"delta": False, "heads": (1, 3), "sizes": (128, 64)},
            "delta-odd": {"delta": True, "heads": (3, 3), "sizes": (7, 83)},
            "plain-tiny": {"delta": False, "heads": (1, 1), "sizes": (1, 3)},
        }.items():
            yield Case(f"recur-{name}-{step}", partial(recur, runs=RUNS[step], **settings))


def _rows(m, width=77, scale=1.0):
    return m.floats(m.symbol("T", 5), width, scale=scale)


CASES = [
    *_matmul_cases(),
    *_attention_cases(),
    *_within_cases(),
    *_state_cases(),
    Case("add", lambda m: _rows(m) + _rows(m)),
    Case("add-vector", lambda m: m.floats(m.symbol("T", 5), 3, 37) + m.weight(37, dtype="f16")),
    Case("mul", lambda m: _rows(m, 3) * _rows(m, 3)),
    Case("scale", lambda m: _rows(m) * -0.3),
    *(Case(k, lambda m, k=k: m.g.activation(_rows(m, scale=40), k)) for k in ACTIVATIONS),
    Case("gelu-small", lambda m: m.g.activation(_rows(m, scale=1.5), "gelu"), 1e-6),
    Case("silu-small", lambda m: m.g.activation(_rows(m, scale=0.01), "silu")),
    Case("gate", lambda m: m.g.activation(_rows(m), "silu") * _rows(m), runs="map"),
    Case("soft_cap", lambda m: m.g.soft_cap(_rows(m, scale=100), 30)),
    Case("soft_cap-small", lambda m: m.g.soft_cap(_rows(m, scale=0.01), 30)),
    Case("softmax", lambda m: m.g.softmax(_rows(m, scale=50))),
    Case("rms_norm", lambda m: m.g.rms_norm(m.floats(m.symbol("T", 5), 3, 37, scale=1e4), m.weight(37), 1e-6)),
    Case("rms_norm-eps", lambda m: m.g.rms_norm(_rows(m, 64, 1e-3), m.weight(64), 1e-5)),
    Case("layer_norm", lambda m: m.g.layer_norm(_rows(m) + m.weight(77), m.weight(77), m.weight(77), 1e-5)),
    Case("layer_norm-no-bias", lambda m: m.g.layer_norm(_rows(m), m.weight(77), None, 1e-5)),
    Case("rope", partial(rope, rotary=Rotary(64))),
    Case("rope-adjacent-divided", partial(rope, rotary=Rotary(64, 5e5, adjacent=True), divided=True)),
    Case("rope-partial", partial(rope, rotary=Rotary(20, magnitude=1.2), head_size=42)),
    Case("rope-axes", partial(rope, rotary=Rotary(44, axes=(0, 1, 3) * 7 + (2,)))),
    Case("rope-yarn", partial(rope, rotary=Rotary(38, adjacent=True, factor=4, yarn=Yarn(4096)), head_size=38)),
    Case(
        "take_rows-of-integers",
        lambda m: m.g.take_rows(m.ints([7, 1, 0, 70001], 4), m.ints([3, 1, 3], m.symbol("R", 3))),
    ),
    Case("take_rows-of-values", lambda m: m.g.take_rows(_rows(m), m.ints([4, 1], m.symbol("R", 2)))),
    Case("route", lambda m: m.g.route(_rows(m, 37), 5)),
    Case("route-plain-softmax", lambda m: m.g.route(_rows(m, 8), 8, renormalise=False)),
    Case("route-in-groups", lambda m: m.g.route(_rows(m, 24), 3, gating="sigmoid", bias=m.weight(24), groups=(4, 2))),
    Case("top_k-of-a-view", lambda m: m.g.top_k(m.g.permute(m.floats(m.symbol("T", 5), 40, 3), 0, 2, 1), 4)),
    Case("linear-taken-along", lambda m: m.g.take_along(linear(m, "f32", 5), m.ints(range(82, -1, -1), 83))),
    Case("copy-quantized", lambda m: m.g.copy(m.weight(3, 5, 64, dtype="q5_1"))),
    Case("experts-first-choice", first_choice),
    Case("butterfly", butterfly),
    Case("products-of-values", products_of_values),
    Case("weights-as-values", weights_as_values),
    Case("concat", concatenated, runs="map"),
    Case("views", views),
]

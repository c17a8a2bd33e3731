"""The few operations that know the instruction set."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import groupby

from llvmlite import ir

from ..isa import ARM, X86
from .function import current, target
from .memory import Pointer, stack, table
from .values import Element, Operand, Value, f16, f32, i8, i16, i32, intrinsic, join, minimum, select, u8, u16, u32

_FLUSH_RESULTS_AND_OPERANDS = 1 << 15 | 1 << 6
_MOST_PERMUTED_SHORTS = 1024


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """a · b + c. Without an instruction for it, `fma` would be a call into the C library."""
    return intrinsic("fmuladd" if target().portable else "fma", a, b, c)


def widen_f16(bits: Value) -> Value:
    """u16 lanes that hold f16 values, as f32."""
    if _converts_f16():
        return bits.view(f16).to(f32)
    wide = bits.to(u32)
    shifted = (wide & 0x7FFF) << 13
    finite = (shifted.view(f32) * 2.0**112).view(u32)
    return (select(shifted >= 0x7C00 << 13, shifted | 0x7F800000, finite) | (wide & 0x8000) << 16).view(f32)


def narrow_to_f16(values: Value) -> Value:
    """The bits of the nearest f16, as u16."""
    if _converts_f16():
        return values.to(f16).view(u16)
    bits = values.view(u32)
    size = bits & 0x7FFFFFFF
    subnormal = (size.view(f32) + 0.5).view(u32) - 0x3F000000
    normal = minimum((size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13, 0x7C00)
    rounded = select(size > 0x7F800000, 0x7E00, select(size < 113 << 23, subnormal, normal))
    return (rounded | bits >> 16 & 0x8000).to(u16)


def _converts_f16() -> bool:
    return "f16c" in target().features or target().architecture == ARM


def look_up(entries: Sequence[int], codes: Value) -> Value:
    """One of 16 bytes for each u8 lane."""
    isa = target()
    if isa.architecture == ARM:
        book = u8([entry & 0xFF for entry in entries])
        return join([_neon("tbl1.v16i8", book, book, part) for part in codes.parts(16)])
    if isa.portable:
        return _chosen([u8(entry & 0xFF, codes.lanes) for entry in entries], [(codes, 1 << n) for n in range(4)])
    repeated = u8([entry & 0xFF for entry in entries] * (len(codes) // 16))
    return _x86("avx2.pshuf.b", "avx512.pshuf.b.512", u8, repeated, codes)


def permutes_shorts(count: int) -> bool:
    """Whether `look_up_shorts` serves a table of this length. `look_up_words` serves any, more slowly."""
    return "avx512vbmi" in target().features or (target().lanes == 16 and count <= _MOST_PERMUTED_SHORTS)


def look_up_shorts(entries: Sequence[int], low: Value, high: Value) -> Callable[[int], Value]:
    """One of a power of two of entries for each u8 lane, whose index comes as two bytes.

    The result gives, as u16, those of the even lanes (0) or of the odd ones (1).
    """
    if "avx512vbmi" in target().features:
        planes = cache(lambda: _byte_planes(entries, low, high))
        return lambda odd: _paired(*planes(), odd)
    return lambda odd: _permuted(entries, _paired(low, high, odd))


def look_up_words(entries: Sequence[int], low: Value, high: Value) -> Callable[[int], Value]:
    """Begins to find an entry for each u8 lane, whose index comes as two bytes.

    For 0 to 3, the result gives as u32 those of every fourth lane, from lane 0, 2, 1 or 3. Call it as late as possible.
    """
    # Plain loads beat a gather, which some processors' microcode also slows tenfold; and they beat extracting lanes.
    words, waiting, half = table(u32, entries), stack(u16, len(low)), len(low) // 2
    for odd in (0, 1):
        _hidden(waiting + odd * half).store(_paired(low, high, odd))

    def loaded(first: int) -> Value:
        found = u32(0, 4)
        for lane in range(4):
            entry = words[waiting[first + 2 * lane].to(u32)]
            found = found.like(current().builder.insert_element(found.llvm, entry.llvm, i32(lane).llvm))
        return settled(found)

    return lambda which: join([loaded(which // 2 * half + which % 2 + first) for first in range(0, half, 8)])


def _byte_planes(entries: Sequence[int], low: Value, high: Value) -> tuple[Value, Value]:
    """The low bytes of the entries, and their high ones."""
    upper_nibbles = [entry >> 4 & 0x0F | entry >> 8 & 0xF0 for entry in entries]
    spans = [upper_nibbles[first : first + 16] for first in range(0, len(entries), 16)]
    if any(len(list(groupby(span))) > 2 for span in spans):
        return _permuted([e & 0xFF for e in entries], low, high), _permuted([e >> 8 for e in entries], low, high)
    # In IQ1's sorted table these change at most once in a span, so three short tables stand in for half of it.
    of_span = partial(_permuted, indices=low >> 4 | high << 4)
    last_before_change = of_span([16 * n + span.count(span[0]) - 1 & 0xFF for n, span in enumerate(spans)])
    upper = select(low > last_before_change, *(of_span([span[end] for span in spans]) for end in (-1, 0)))
    lower = _permuted([entry & 0x0F | entry >> 4 & 0xF0 for entry in entries], low, high)
    return lower & 0x0F | upper << 4, lower >> 4 | upper & 0xF0


def _paired(low: Value, high: Value, odd: int) -> Value:
    low, high = low.view(u16), high.view(u16)
    return low >> 8 | high & 0xFF00 if odd else low & 0xFF | high << 8


def _permuted(entries: Sequence[int], indices: Value, *higher: Value) -> Value:
    """One instruction picks from two registers of entries, and the indices' further bits choose among such pairs."""
    lanes, element = len(indices), indices.element
    parts = [element(entries[first : first + lanes]) for first in range(0, len(entries), lanes)]
    name = f"avx512.vpermi2var.{'qi' if element == u8 else 'hi'}"
    permute = partial(_x86, f"{name}.256", f"{name}.512", element)
    choices = [permute(first, indices, second) for first, second in zip(parts[::2], parts[1::2], strict=True)]
    bits = [(each, 1 << bit) for each in (indices, *higher) for bit in range(element.bits)]
    return _chosen(choices, bits[lanes.bit_length() :])


def _chosen(choices: Sequence[Value], bits: Sequence[tuple[Value, int]]) -> Value:
    """By these bits of these vectors, the lowest first."""
    for vector, bit in bits[: len(choices).bit_length() - 1]:
        is_set = (vector & bit).differs(0)
        choices = [select(is_set, high, low) for low, high in zip(choices[::2], choices[1::2], strict=True)]
    return choices[0]


def _hidden(pointer: Pointer) -> Pointer:
    """The same address, so that LLVM leaves in memory what is stored there."""
    signature = ir.FunctionType(pointer.llvm.type, [pointer.llvm.type])
    return Pointer(current().builder.asm(signature, "", "=r,0", [pointer.llvm], side_effect=False), pointer.element)


def broadcast_item(source: Pointer, index: int) -> Value:
    """A 32-bit value in every lane. The whole run of four that it lies in must be readable.

    x86 broadcasts as it loads. Arm multiplies by one lane of a register, so four values share a load and a register.
    """
    lanes = target().lanes
    if target().architecture == ARM:
        return (source + (index - index % lanes)).load(lanes).shuffle([index % lanes] * lanes)
    return source[index].broadcast(lanes)


def add_byte_quads(sums: Value, weights: Value, activations: Value) -> Value:
    """Add to each i32 lane the four products of its bytes. Weights are u8 on x86, and i8 on Arm."""
    if target().dot == "sdot":
        return _neon("sdot.v4i32.v16i8", sums, sums, weights, activations)
    return _x86("avx512.vpdpbusd.256", "avx512.vpdpbusd.512", i32, sums, weights, activations)


def add_short_pairs(sums: Value, a: Value, b: Value) -> Value:
    """Add to each i32 lane the two products of its i16. With VNNI, LLVM makes this one instruction."""
    if target().portable:
        return sums + add_neighbours(a.to(i32) * b.to(i32))
    return sums + _x86("avx2.pmadd.wd", "avx512.pmaddw.d.512", i32, a, b)


def add_neighbours(values: Value) -> Value:
    if target().architecture == ARM:
        low, high = values.parts(target().lanes)
        return _neon("addp.v4i32", low, low, high)
    return values.shuffle(range(0, len(values), 2)) + values.shuffle(range(1, len(values), 2))


def byte_pairs(unsigned: Value, signed: Value) -> Value:
    """In each i16 lane, the sum of the two products of its bytes. It saturates."""
    return _x86("avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512", i16, unsigned, signed)


def with_sign_of(values: Value, signs: Value) -> Value:
    """i8 `values`, negated where `signs` is negative. Where that is 0, the lane is 0 or is kept."""
    if target().lanes == 8:
        return _x86("avx2.psign.b", "", i8, values, signs)
    return select(signs < 0, -values, values)


def settled(vector: Value, *, in_order: bool = False) -> Value:
    """The same vector, hidden from LLVM, which would regroup a chain of integer sums until the registers spill.

    Where not one register is spare, `in_order` also keeps it from moving later loads up.
    """
    isa, bits = target(), len(vector) * vector.element.bits
    if isa.portable or bits > (512 if "avx512f" in isa.features else 32 * min(isa.lanes, 8)):
        return vector
    signature = ir.FunctionType(vector.llvm.type, [vector.llvm.type])
    constraint = "=w,0" if isa.architecture == ARM else "=v,0"
    return vector.like(current().builder.asm(signature, "", constraint, [vector.llvm], side_effect=in_order))


def _x86(name_256: str, name_512: str, result: Element, *operands: Value) -> Value:
    bits = 32 * target().lanes
    lanes = bits // result.bits
    name = f"llvm.x86.{name_512 if bits == 512 else name_256}"
    return Value(current().call(name, result.llvm(lanes), [operand.llvm for operand in operands]), result, lanes)


def _neon(name: str, like: Value, *operands: Value) -> Value:
    return like.like(current().call(f"llvm.aarch64.neon.{name}", like.llvm.type, [each.llvm for each in operands]))


@contextmanager
def flushing_denormals() -> Iterator[None]:
    """On x86, take them as zero: some of its processors need a hundred times as long for them. Arm's do not."""
    if target().architecture != X86:
        yield
        return
    saved, flushing = stack(i32, 1), stack(i32, 1)
    current().call("llvm.x86.sse.stmxcsr", ir.VoidType(), [saved.llvm])
    flushing[0] = saved[0] | _FLUSH_RESULTS_AND_OPERANDS
    current().call("llvm.x86.sse.ldmxcsr", ir.VoidType(), [flushing.llvm])
    yield
    current().call("llvm.x86.sse.ldmxcsr", ir.VoidType(), [saved.llvm])


def pause() -> None:
    """Tell the processor that this is a spin loop."""
    if target().architecture == X86:
        current().call("llvm.x86.sse2.pause", ir.VoidType(), [])
    elif target().architecture == ARM:
        # Most cores ignore `yield`. An instruction barrier takes about as long as x86's pause.
        current().call("llvm.aarch64.isb", ir.VoidType(), [i32(15).llvm])

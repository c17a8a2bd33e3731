"""Runs PTX on NumPy, one lane for each thread of the whole grid. The lanes at the earliest instruction go first.

It executes what the interpreter cannot: inline assembly, tensor-core layouts and the tiles of a real card. It checks
the bounds and alignment of every access. It finds no races.
"""

import ctypes
import re

import numpy as np
from ptx_arithmetic import TYPES, arithmetic, as_type, to_bits

_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")
_POISON = np.uint64(0x7FFFFFFF_7FFF7FFF)
_LOCAL_BYTES = 64


def _parse(ptx):
    ptx = re.sub(r"//.*|(?m:^\s*\.(loc|file|pragma)\b.*)", "", ptx)
    head, body = re.search(r"\.entry(.*?)\n\{(.*?)\n\}\s*(?:\.section|$)", ptx, re.DOTALL).groups()
    program, labels = [], {}
    for statement in body.split(";"):
        while found := re.match(r"\s*(?:([\w$]+):(?!:)|[{}])", statement):
            labels[found[1]], statement = len(program), statement[found.end() :]
        if found := re.match(r"\s*(?:@(!?)(\S+)\s+)?([a-z][\w.:]*)(.*)", statement, re.DOTALL):
            negated, guard, name, operands = found.groups()
            program.append((negated, guard, name.replace("::cta", "").split("."), _OPERAND.findall(operands)))
    tables = re.findall(r"\.global .*\.b8 (\w+)\[\d+\] = \{([^}]*)\}", ptx)
    return program, labels, re.findall(r"\w+_param_\d+", head), tables


class Machine:
    def __init__(self, ptx, grid, threads, shared_bytes, parameters, spans):
        self.program, self.labels, names, tables = _parse(ptx)
        grid = (*grid, 1, 1)[:3]
        self.lanes = np.arange(int(np.prod(grid)) * threads)
        self.block, self.in_warp = self.lanes // threads, self.lanes % 32
        self.shared = np.full((int(np.prod(grid)), max(shared_bytes, 1)), 0xFF, np.uint8)
        self.local = np.zeros((len(self.lanes), _LOCAL_BYTES), np.uint8)
        self.tables = {name: np.array(values.split(","), np.uint8) for name, values in tables}
        self.spans = [*spans, *((table.ctypes.data, table.nbytes) for table in self.tables.values())]
        known = {"%tid.x": self.lanes % threads, "%laneid": self.in_warp, "global_smem": 0, "__local_depot0": 0}
        known |= dict(zip(names, [*parameters, 0, 0], strict=True))  # Triton adds two scratch pointers
        known |= {name: table.ctypes.data for name, table in self.tables.items()}
        for axis, size, index in zip("xyz", grid, np.unravel_index(self.block, grid), strict=True):
            known |= {f"%ctaid.{axis}": index, f"%nctaid.{axis}": size}
        self.registers = {name: np.zeros_like(self.lanes, np.uint64) + np.uint64(v) for name, v in known.items()}
        self.executed = set()

    def run(self):
        places, end = np.zeros_like(self.lanes), len(self.program)
        with np.errstate(all="ignore"):
            while (place := places.min()) < end:
                negated, guard, name, operands = self.program[place]
                self.active = places == place
                places += self.active
                if guard:
                    self.active &= (self.read(guard) != 0) != bool(negated)
                if name[0] in ("bra", "ret"):
                    places[self.active] = self.labels[operands[0]] if operands else end
                elif self.active.any():
                    self.executed.add(name[0])
                    getattr(self, f"_{name[0]}", self._arithmetic)(name, *operands)

    def read(self, text):
        if text[0] == "!":
            return self.read(text[1:]) ^ np.uint64(1)
        if text[0] not in "-0123456789":
            return self.registers.get(text, np.full(len(self.lanes), _POISON))
        number = int(text[2:], 16) if text[:2] in ("0f", "0d") else int(text.rstrip("U"), 0)
        return np.full(len(self.lanes), number % 2**64, np.uint64)

    def write(self, text, bits):
        self.registers[text] = np.where(self.active, bits, self.read(text))

    def _arithmetic(self, name, target, *sources):
        values = [self.read(source) for source in sources]
        if name[0] in ("madc", "addc") or "cc" in name:  # only in the slow path of sine and cosine
            product = values[0] * values[1] if name[0].startswith("mad") else values[0]
            total = (product >> np.uint64(32 * ("hi" in name)) & np.uint64(2**32 - 1)) + values[-1]
            total += self.read("carry") if name[0].endswith("c") else np.uint64(0)
            self.write("carry", total >> np.uint64(32))
            self.write(target, total & np.uint64(2**32 - 1))
        else:
            self.write(target, arithmetic(name, values))

    def _mov(self, name, target, source):
        targets, sources, bits = _items(target), _items(source), 8 * TYPES[name[-1]]().itemsize
        whole = sum(
            (self.read(item) & np.uint64(2 ** (bits // len(sources)) - 1)) << np.uint64(bits // len(sources) * index)
            for index, item in enumerate(sources)
        )
        for index, item in enumerate(targets):
            part = whole >> np.uint64(bits // len(targets) * index) & np.uint64(2 ** (bits // len(targets)) - 1)
            self.write(item, part & np.uint64(1) if name[-1] == "pred" else part)

    def _address(self, text):
        base, _, offset = text.strip("[] ").partition("+")
        return self.read(base.strip()).astype(np.int64) + int(offset or "0", 0)

    def _memory(self, space, addresses, size, active):
        """An array of bytes, and the active lanes' indices into it."""
        addresses = addresses[active]
        if space == "global":
            low, high = int(addresses.min()), int(addresses.max()) + size
            assert any(start <= low and high <= start + length for start, length in self.spans), "out of bounds"
            memory, starts = np.ctypeslib.as_array((ctypes.c_uint8 * (high - low)).from_address(low)), addresses - low
        else:
            rows, owners = (self.shared, self.block) if space == "shared" else (self.local, self.lanes)
            addresses &= 2**32 - 1
            assert addresses.max() + size <= rows.shape[1], "out of bounds"
            memory, starts = rows.reshape(-1), owners[active] * rows.shape[1] + addresses
        assert not (addresses % size).any(), "misaligned"
        return memory, starts[:, None] + np.arange(size)

    def _load(self, space, addresses, size, active):
        loaded = np.zeros((len(self.lanes), size), np.uint8)
        if active.any():
            memory, indices = self._memory(space, addresses, size, active)
            loaded[active] = memory[indices]
        return loaded

    def _ld(self, name, target, address):
        kind, targets = TYPES[name[-1]], _items(target)
        if name[1] == "param":
            values = as_type(self.read(address.strip("[] ")), name[-1])[:, None]
        else:
            values = self._load(name[1], self._address(address), kind().itemsize * len(targets), self.active).view(kind)
        for item, column in zip(targets, values.T, strict=True):
            self.write(item, column.astype(np.int64).view(np.uint64) if name[-1][0] == "s" else to_bits(column))

    def _st(self, name, address, source):
        values = np.stack([as_type(self.read(item), name[-1]) for item in _items(source)], 1).view(np.uint8)
        memory, indices = self._memory(name[1], self._address(address), values.shape[1], self.active)
        memory[indices] = values[self.active]

    def _atom(self, name, target, address, source):
        """Lane after lane."""
        assert name[-2:] == ["add", "u32"]
        memory, indices = self._memory("global", self._address(address), 4, self.active)
        before = np.zeros(len(self.lanes), np.uint32)
        for lane, own, addend in zip(self.lanes[self.active], indices, self.read(source)[self.active], strict=True):
            before[lane] = memory[own].view(np.uint32)[0]
            memory[own] = np.array([before[lane] + addend], np.uint32).view(np.uint8)
        self.write(target, to_bits(before))

    def _cp(self, name, target=None, source=None, size=None, wanted=None):
        if source:
            reading = self.active & (self.read(wanted or size) != 0)
            memory, indices = self._memory("shared", self._address(target), int(size, 0), self.active)
            memory[indices] = self._load("global", self._address(source), int(size, 0), reading)[self.active]

    def _bar(self, name, *_):
        arrived = self.active.reshape(-1, 32 if "warp" in name else len(self.lanes) // len(self.shared))
        assert (arrived.all(1) == arrived.any(1)).all(), "only some threads reached a barrier"

    def _shfl(self, name, target, source, lane, *_):
        other = self.read(lane).astype(np.int64) & 31
        origin = {"bfly": self.in_warp ^ other, "idx": other, "up": self.in_warp - other}[name[2]]
        self.write(target, self.read(source)[np.where(origin < 0, self.lanes, self.lanes - self.in_warp + origin)])

    def _redux(self, name, target, source, _):
        values = as_type(self.read(source), name[-1]).reshape(-1, 32)
        reduced = {"max": np.max, "min": np.min, "add": np.sum}[name[2]](values, 1).astype(values.dtype)
        self.write(target, to_bits(reduced.repeat(32)))

    def _ldmatrix(self, name, target, address):
        targets = _items(target)
        rows = self._load("shared", self._address(address), 16, self.active & (self.in_warp < 8 * len(targets)))
        matrices = rows.view(np.uint16).reshape(-1, 4, 8, 8)
        for index, item in enumerate(targets):
            matrix = matrices[:, index].transpose(0, 2, 1) if "trans" in name else matrices[:, index]
            self.write(item, to_bits(np.ascontiguousarray(matrix).reshape(-1).view(np.uint32)))

    def _mma(self, name, target, a, b, c):
        """Each register is a matrix of eight rows, with four lanes to a row."""

        def matrices(text):
            words = [self.read(item).astype(np.uint32) for item in _items(text)]
            if "tf32" in name:
                return [(word & np.uint32(0xFFFFE000)).view(np.float32).reshape(-1, 8, 4) for word in words]
            if "s8" in name:
                return [word.view(np.int8).astype(np.int32).reshape(-1, 8, 16) for word in words]
            return [word.view(np.float16).astype(np.float32).reshape(-1, 8, 8) for word in words]

        a0, a1, a2, a3 = matrices(a)
        product = np.block([[a0, a2], [a1, a3]]) @ np.concatenate(matrices(b), 2).transpose(0, 2, 1)
        addends = [as_type(self.read(item), "s32" if "s8" in name else "f32") for item in _items(c)]
        for index, item in enumerate(_items(target)):
            part = product[:, index // 2 * 8 :][:, :8, index % 2 :: 2].reshape(-1)
            self.write(item, to_bits(part + addends[index]))


def _items(text):
    return re.findall(r"[^{},\s]+", text)

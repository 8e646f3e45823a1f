"""A small builder of LLVM IR with explicit vectors, in which all kernels are written.

A kernel is `void kernel(begin, end, arguments)`. A Python `for` over `Code.range` emits a loop and
runs its body once; any other Python loop unrolls. No fast-math flag is set, so NaN and infinity
behave as in torch, and sums run in the order written.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import torch


class Registers(NamedTuple):
    """The size of a vector register, and how many there are."""

    bits: int
    number: int


@cache
def host_registers() -> Registers:
    from llvmlite import binding

    features = binding.get_host_cpu_features()
    if features.get("avx512f"):
        return Registers(512, 32)
    if features.get("avx"):
        return Registers(256, 16)
    return Registers(128, 16 if features.get("sse2") else 32)


@dataclass(frozen=True)
class Int:
    """A 64-bit integer."""

    code: Code
    name: str

    def _with(self, instruction: str, other: Int | int) -> Int:
        return Int(self.code, self.code.assign(f"{instruction} i64 {self}, {other}"))

    def __add__(self, other: Int | int) -> Int:
        return self._with("add", other)

    def __sub__(self, other: Int | int) -> Int:
        return self._with("sub", other)

    def __mul__(self, other: Int | int) -> Int:
        return self._with("mul", other)

    def at_most(self, other: Int | int) -> Int:
        less = self._with("icmp slt", other)
        return Int(self.code, self.code.assign(f"select i1 {less}, i64 {self}, i64 {other}"))

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Vector:
    """`lanes` floats. In arithmetic, a number or a vector of one lane is broadcast."""

    code: Code
    name: str
    lanes: int

    @property
    def type(self) -> str:
        return f"<{self.lanes} x {self.code.real}>"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def _like(self, instruction: str) -> Vector:
        return Vector(self.code, self.code.assign(instruction), self.lanes)

    def _aligned(self, *others: Vector | float) -> list[Vector]:
        vectors = [v if isinstance(v, Vector) else self.code.constant(v) for v in (self, *others)]
        lanes = max(v.lanes for v in vectors)
        return [v.widened(lanes) for v in vectors]

    def widened(self, lanes: int) -> Vector:
        return self if self.lanes == lanes else self.shuffled([0] * lanes)

    def _with(self, instruction: str, other: Vector | float) -> Vector:
        a, b = self._aligned(other)
        return a._like(f"{instruction} {a}, {b.name}")

    def __add__(self, other: Vector | float) -> Vector:
        return self._with("fadd", other)

    def __sub__(self, other: Vector | float) -> Vector:
        return self._with("fsub", other)

    def __mul__(self, other: Vector | float) -> Vector:
        return self._with("fmul", other)

    def __truediv__(self, other: Vector | float) -> Vector:
        return self._with("fdiv", other)

    def __neg__(self) -> Vector:
        return self._like(f"fneg {self}")

    def fma(self, factor: Vector | float, term: Vector | float | None) -> Vector:
        """self · factor + term."""
        if term is None:
            return self * factor
        a, b, c = self._aligned(factor, term)
        function = f"{a.type} @llvm.fmuladd.v{a.lanes}f{self.code.bits}"
        self.code.declarations.add(f"declare {function}({a.type}, {a.type}, {a.type})")
        return a._like(f"call {function}({a}, {b}, {c})")

    def clamped(self, low: float, high: float) -> Vector:
        """NaN stays NaN."""
        value = self
        for comparison, limit in (("ogt", low), ("olt", high)):
            bound = self.code.constant(limit, self.lanes)
            beyond = self.code.assign(f"fcmp {comparison} {bound}, {value.name}")
            value = self._like(f"select <{self.lanes} x i1> {beyond}, {bound}, {value}")
        return value

    def bits_shifted_left(self, places: int) -> Vector:
        element = f"i{self.code.bits}"
        integers = f"<{self.lanes} x {element}>"
        bits = self.code.assign(f"bitcast {self} to {integers}")
        bits = self.code.assign(f"shl {integers} {bits}, splat ({element} {places})")
        return self._like(f"bitcast {integers} {bits} to {self.type}")

    def shuffled(self, lanes: Sequence[int]) -> Vector:
        """The chosen lanes. Lane number `self.lanes` is zero."""
        mask = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        name = self.code.assign(f"shufflevector {self}, {self.type} zeroinitializer, {mask}")
        return Vector(self.code, name, len(lanes))

    def summed(self) -> Vector:
        """The sum of the lanes, in one lane. Their number must be a power of two."""
        if self.lanes == 1:
            return self
        half = self.lanes // 2
        return (self.shuffled(range(half)) + self.shuffled(range(half, self.lanes))).summed()


@dataclass(frozen=True)
class Floats:
    """A pointer to floats."""

    code: Code
    name: str

    def __add__(self, offset: Int | int) -> Floats:
        step = f"getelementptr {self.code.real}, ptr {self.name}, i64 {offset}"
        return Floats(self.code, self.code.assign(step))

    def load(self, lanes: int = 1) -> Vector:
        load = f"load <{lanes} x {self.code.real}>, ptr {self.name}, align {self.code.bits // 8}"
        return Vector(self.code, self.code.assign(load), lanes)

    def store(self, value: Vector) -> None:
        self.code.emit(f"store {value}, ptr {self.name}, align {self.code.bits // 8}")

    def prefetch(self) -> None:
        """Start to move this cache line to the second-level cache. Any address is safe."""
        self.code.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.code.emit(f"call void @llvm.prefetch.p0(ptr {self.name}, i32 0, i32 2, i32 1)")

    def add(self, value: Vector, factor: Vector | None = None) -> None:
        """Add value · factor to what is stored here."""
        before = self.load(value.lanes)
        self.store(before + value if factor is None else value.fma(factor, before))


@dataclass(frozen=True)
class Ints:
    """A pointer to 64-bit integers."""

    code: Code
    name: str

    def _address(self, offset: Int | int) -> str:
        return self.code.assign(f"getelementptr i64, ptr {self.name}, i64 {offset}")

    def __getitem__(self, offset: Int | int) -> Int:
        return Int(self.code, self.code.assign(f"load i64, ptr {self._address(offset)}"))

    def __setitem__(self, offset: Int | int, value: Int) -> None:
        self.code.emit(f"store i64 {value}, ptr {self._address(offset)}")


class Sum:
    """A running sum of vectors, kept in a register."""

    def __init__(self, code: Code) -> None:
        self._zero = code.constant(0, code.lanes)
        self._place = code.scratch(code.lanes)
        self._place.store(self._zero)

    def add(self, value: Vector, factor: Vector | None = None) -> None:
        lanes = self._zero.lanes
        if value.lanes == lanes:
            self._place.add(value, factor)
        else:
            value = value if factor is None else value * factor
            self._place.add(value.shuffled([min(lane, value.lanes) for lane in range(lanes)]))

    def total(self) -> Vector:
        return self._place.load(self._zero.lanes).summed()


class Code:
    """The text of one kernel, and the names of its arguments in order."""

    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        self.real, self.bits = {torch.float32: ("float", 32), torch.float64: ("double", 64)}[dtype]
        self.registers = host_registers()
        self.lanes = self.registers.bits // self.bits
        self.begin, self.end = Int(self, "%begin"), Int(self, "%end")
        self.arguments: dict[str, str] = {}
        self.declarations: set[str] = set()
        self._sections: list[list[str]] = [[], []]
        self._lines, self._names = self._sections[1], 0

    def emit(self, line: str) -> None:
        self._lines.append(line)

    def _name(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def assign(self, instruction: str) -> str:
        name = f"%{self._name()}"
        self.emit(f"{name} = {instruction}")
        return name

    def here(self) -> list[str]:
        """A place to which `at` can add code later, such as the start of a loop's invariants."""
        place, self._lines = self._lines, []
        self._sections.append(self._lines)
        return place

    @contextmanager
    def at(self, place: list[str]) -> Iterator[None]:
        before, self._lines = self._lines, place
        yield
        self._lines = before

    def _argument(self, name: str) -> str:
        if name not in self.arguments:
            with self.at(self._sections[0]):
                slot = self.assign(f"getelementptr ptr, ptr %arguments, i64 {len(self.arguments)}")
                self.arguments[name] = self.assign(f"load ptr, ptr {slot}")
        return self.arguments[name]

    def floats(self, name: str) -> Floats:
        """The float tensor that is passed under this name."""
        return Floats(self, self._argument(name))

    def ints(self, name: str) -> Ints:
        """The int64 tensor that is passed under this name."""
        return Ints(self, self._argument(name))

    def scratch(self, count: int) -> Floats:
        """Uninitialized floats on the stack."""
        with self.at(self._sections[0]):
            return Floats(self, self.assign(f"alloca [{max(count, 1)} x {self.real}], align 64"))

    def constant(self, value: float, lanes: int = 1) -> Vector:
        # IR spells a float as the bits of the double that equals it.
        exact = float(np.float32(value)) if self.bits == 32 else value
        return Vector(self, f"splat ({self.real} 0x{struct.pack('>d', exact).hex()})", lanes)

    def range(self, start: Int | int, stop: Int | int, step: int = 1) -> Iterator[Int]:
        before, body, latch, after, i, following = (self._name() for _ in range(6))
        self.emit(f"br label %{before}\n{before}:")
        enter = self.assign(f"icmp slt i64 {start}, {stop}")
        self.emit(f"br i1 {enter}, label %{body}, label %{after}")
        self.emit(f"{body}:\n%{i} = phi i64 [{start}, %{before}], [%{following}, %{latch}]")
        yield Int(self, f"%{i}")
        self.emit(f"br label %{latch}\n{latch}:\n%{following} = add nsw i64 %{i}, {step}")
        again = self.assign(f"icmp slt i64 %{following}, {stop}")
        self.emit(f"br i1 {again}, label %{body}, label %{after}\n{after}:")

    def blocks(self, count: int, size: int) -> Iterator[tuple[Int | int, int]]:
        """(start, length): a loop over the whole blocks of `size` in `count`, then the rest."""
        whole = count - count % size
        if whole:
            for start in self.range(0, whole, size) if whole > size else [0]:
                yield start, size
        if count > whole:
            yield whole, count - whole

    def vectors(self, count: int) -> Iterator[tuple[Int | int, int]]:
        """(start, lanes) of the vectors that cover `count` floats, and reach no further."""
        return self.blocks(count, self.lanes)

    def fill_zeros(self, place: Floats, count: int) -> None:
        for start, lanes in self.vectors(count):
            (place + start).store(self.constant(0, lanes))

    def copy(self, place: Floats, source: Floats, count: int) -> None:
        for start, lanes in self.vectors(count):
            (place + start).store((source + start).load(lanes))

    def opaque(self, counter: Int) -> Int:
        """Hide a loop's counter from LLVM's strength reduction.

        In a long unrolled body that pass takes half of the time to compile, and gains nothing.
        """
        return Int(self, self.assign(f'call i64 asm "", "=r,0"(i64 {counter}) memory(none)'))

    def text(self) -> str:
        body = "\n".join(line for section in self._sections for line in section)
        # Without the width, LLVM splits 512-bit vectors in two on processors that prefer 256.
        options = f'nounwind "min-legal-vector-width"="{self.registers.bits}"'
        header = f"define void @kernel(i64 %begin, i64 %end, ptr %arguments) {options}"
        return "\n".join([*sorted(self.declarations), f"{header} {{\n{body}\nret void\n}}"])

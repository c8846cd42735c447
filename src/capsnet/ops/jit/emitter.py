"""Writes a kernel as LLVM assembly, by running Python code on stand-ins for its values.

    code = Code(torch.float32, lanes=16)
    source, target, count = code.array(), code.array(), code.integer()
    for k in code.loop(*code.share(count)):
        target[16 * k] = 2 * source[16 * k]
    code.compile()(parts, x, y, x.numel() // 16)

`code.loop` is a loop in the kernel, and any other Python loop is unrolled. A kernel has neither shapes nor bounds, so
the caller answers for the layout. Parts may run in any order and on any thread, so they must not share output.
"""

import math
import struct
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from capsnet.ops.jit import runtime
from capsnet.ops.jit.assembly import compile_assembly

Kernel = Callable[..., None]

_INTEGER = "i64"


class Value:
    """An integer or a vector in the kernel. Arithmetic also takes Python's numbers, and fuses a * b + c."""

    def __init__(self, code: "Code", kind: str, name: str) -> None:
        self.code, self.kind, self.name = code, kind, name

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"

    def like(self, other: "Value | float") -> "Value":
        return other if isinstance(other, Value) else self.code.constant(other, self.kind)

    def _apply(self, operation: str, other: "Value | float") -> "Value":
        operation = operation if self.kind == _INTEGER else f"f{operation} contract"
        return self.code.emit(self.kind, f"{operation} {self}, {self.like(other).name}")

    def __add__(self, other: "Value | float") -> "Value":
        return self._apply("add", other)

    def __sub__(self, other: "Value | float") -> "Value":
        return self._apply("sub", other)

    def __rsub__(self, other: float) -> "Value":
        return self.like(other) - self

    def __mul__(self, other: "Value | float") -> "Value":
        return self._apply("mul", other)

    def __truediv__(self, other: "Value | float") -> "Value":
        return self._apply("div", other)

    def __floordiv__(self, other: "Value | int") -> "Value":
        return self._apply("udiv", other)

    def __mod__(self, other: "Value | int") -> "Value":
        return self._apply("urem", other)

    __radd__, __rmul__ = __add__, __mul__

    def __lt__(self, other: "Value | float") -> "Value":
        """False where either is NaN."""
        test, kind = ("icmp slt", "i1") if self.kind == _INTEGER else ("fcmp olt", f"{self.kind.split()[0]} x i1>")
        return self.code.emit(kind, f"{test} {self}, {self.like(other).name}")

    def __gt__(self, other: "Value | float") -> "Value":
        return self.like(other) < self

    def equals(self, other: "Value | int") -> "Value":
        return self.code.emit("i1", f"icmp eq {self}, {self.like(other).name}")

    def differs(self, other: "Value | int") -> "Value":
        return self.code.emit("i1", f"icmp ne {self}, {self.like(other).name}")

    def where(self, condition: "Value", otherwise: "Value | float") -> "Value":
        return self.code.emit(self.kind, f"select {condition}, {self}, {self.like(otherwise)}")

    def at_least(self, other: "Value | float") -> "Value":
        """The larger in each lane. A NaN here stays, and one in `other` is passed over."""
        return self.like(other).where(self < other, self)

    def at_most(self, other: "Value | float") -> "Value":
        return self.like(other).where(self.like(other) < self, self)

    def call(self, name: str, *others: "Value") -> "Value":
        """One of LLVM's own functions, such as sqrt, whose arguments and result are all like this vector."""
        return self.code.intrinsic(name, self.kind, self, *others)

    def shuffled(self, order: Sequence[int], other: "Value | None" = None) -> "Value":
        """The lanes in this order. Those of `other` are counted after this vector's."""
        lanes = f"<{len(order)} x i32> <{', '.join(f'i32 {lane}' for lane in order)}>"
        return self.code.emit(self.code.vector(len(order)), f"shufflevector {self}, {other or self}, {lanes}")

    def exp(self) -> "Value":
        """In float32 it is good to 3e-7, and 0 below exp(-60), which keeps slow subnormals away."""
        if self.code.dtype == torch.float64:
            return self.call("exp")
        # x = n ln 2 + rest. Adding `rounder` leaves n + 127, the exponent of 2ⁿ, in the lowest bits.
        x, rounder, integers = self.at_most(88.8), 1.5 * 2**23 + 127, self.kind.replace("float", "i32")
        rounded = x * (1 / math.log(2)) + rounder
        rest = (rounded - rounder) * -math.log(2) + x
        series = self.like(1 / math.factorial(6))
        for power in reversed(range(6)):
            series = series * rest + 1 / math.factorial(power)
        bits = self.code.emit(integers, f"bitcast {rounded} to {integers}")
        bits = self.code.emit(integers, f"shl {bits}, splat (i32 23)")
        return self.like(0).where(x < -60, series * self.code.emit(self.kind, f"bitcast {bits} to {self.kind}"))


Index = Value | int


@dataclass(frozen=True)
class Array:
    """A pointer to numbers. array[k] reads and writes the vector that starts `step` × k numbers on, aligned or not."""

    pointer: Value
    step: int = 1

    def at(self, index: Index, step: int | None = None) -> "Array":
        """The array that starts at this index."""
        code, offset = self.pointer.code, index if self.step == 1 else index * self.step
        address = (
            f"getelementptr {code.number}, {self.pointer}, {offset if isinstance(offset, Value) else f'i64 {offset}'}"
        )
        return Array(code.emit("ptr", address), step or self.step)

    def read(self, index: Index, count: int) -> Value:
        """A vector of `count` numbers."""
        kind = self.pointer.code.vector(count)
        return self.pointer.code.emit(kind, f"load {kind}, {self.at(index).pointer}, align 4")

    def repeated(self, index: Index, count: int = 1, lanes: int | None = None) -> Value:
        """A vector that holds the same `count` numbers again and again."""
        return self.read(index, count).shuffled([lane % count for lane in range(lanes or self.pointer.code.lanes)])

    def __getitem__(self, index: Index) -> Value:
        return self.read(index, self.pointer.code.lanes)

    def __setitem__(self, index: Index, value: Value) -> None:
        self.pointer.code.lines.append(f"store {value}, {self.at(index).pointer}, align 4")

    def prefetch(self, index: Index, to_write: bool = False) -> None:
        """Start to bring this place into the second-level cache. Any address is safe.

        `to_write` also takes it from the other cores' caches, for which a store would otherwise wait.
        """
        code, place = self.pointer.code, self.at(index).pointer
        code.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        code.lines.append(f"call void @llvm.prefetch.p0({place}, i32 {to_write:d}, i32 2, i32 1)")


@dataclass(frozen=True)
class Table:
    """A pointer to 64-bit words, which are integers or addresses."""

    pointer: Value

    def at(self, index: Index) -> "Table":
        code = self.pointer.code
        return Table(code.emit("ptr", f"getelementptr i64, {self.pointer}, {code.part.like(index)}"))

    def read(self, index: Index, kind: str = _INTEGER) -> Value:
        return self.pointer.code.emit(kind, f"load {kind}, {self.at(index).pointer}")

    __getitem__ = read

    def __setitem__(self, index: Index, value: Value) -> None:
        self.pointer.code.lines.append(f"store {value}, {self.at(index).pointer}")


class Variable:
    """A value that changes from one step of a loop to the next."""

    def __init__(self, start: Value) -> None:
        self.code, self.kind, self.name = start.code, start.kind, start.code.new_name()
        self.code.variables.append(f"{self.name} = alloca {self.kind}")
        self.value = start

    @property
    def value(self) -> Value:
        return self.code.emit(self.kind, f"load {self.kind}, ptr {self.name}")

    @value.setter
    def value(self, value: Value) -> None:
        self.code.lines.append(f"store {value}, ptr {self.name}")


class Code:
    """A kernel that is being written. Its arguments are declared in order, by `array` and `integer`."""

    def __init__(self, dtype: torch.dtype, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        self.number = {torch.float32: "float", torch.float64: "double"}[dtype]
        self.lines: list[str] = []
        self.variables: list[str] = []
        self.declarations: set[str] = set()
        self.part, self.parts = Value(self, _INTEGER, "%part"), Value(self, _INTEGER, "%parts")
        self._names = self._arguments = 0

    def new_name(self) -> str:
        self._names += 1
        return f"%v{self._names}"

    def emit(self, kind: str, instruction: str) -> Value:
        name = self.new_name()
        self.lines.append(instruction if kind == "void" else f"{name} = {instruction}")
        return Value(self, kind, name)

    def intrinsic(self, name: str, kind: str, *arguments: Value | str) -> Value:
        """Call one of LLVM's own functions on this kernel's vectors. The result is of this kind."""
        symbol = f"@llvm.{name}.v{self.lanes}f{8 * self.dtype.itemsize}{'.p0' if name.startswith('masked') else ''}"
        kinds = [x.kind if isinstance(x, Value) else x.split()[0] for x in arguments]
        self.declarations.add(f"declare {kind} {symbol}({', '.join(kinds)})")
        return self.emit(kind, f"call {kind} {symbol}({', '.join(map(str, arguments))})")

    def vector(self, lanes: int | None = None) -> str:
        return f"<{lanes or self.lanes} x {self.number}>"

    def constant(self, number: float, kind: str | None = None) -> Value:
        if kind == _INTEGER:
            return Value(self, kind, str(number))
        exact = array("f", [number])[0] if self.dtype == torch.float32 else number
        return Value(self, kind or self.vector(), f"splat ({self.number} 0x{struct.pack('>d', exact).hex()})")

    def lanes_below(self, count: Value) -> Value:
        """True in the first `count` lanes."""
        kind = f"<{self.lanes} x i32>"
        limit = self.emit("i32", f"trunc {count.at_most(self.lanes)} to i32")
        limit = self.emit(kind, f"insertelement {kind} poison, {limit}, i32 0")
        limit = self.emit(kind, f"shufflevector {limit}, {limit}, {kind} zeroinitializer")
        lanes = ", ".join(f"i32 {lane}" for lane in range(self.lanes))
        return self.emit(f"<{self.lanes} x i1>", f"icmp slt {kind} <{lanes}>, {limit.name}")

    def integer(self) -> Value:
        return self._argument(_INTEGER)

    def array(self, step: int = 1) -> Array:
        return Array(self._argument("ptr"), step)

    def table(self) -> Table:
        return Table(self._argument("ptr"))

    def _argument(self, kind: str) -> Value:
        self._arguments += 1
        return Table(Value(self, "ptr", "%words")).read(self._arguments - 1, kind)

    def stack(self, size: int) -> Value:
        """The address of so many bytes, which are this call's own."""
        self.variables.append(f"{(name := self.new_name())} = alloca [{size} x i8], align 64")
        return Value(self, "ptr", name)

    def call(self, address: Value, *arguments: Value) -> None:
        """Run another kernel as one part."""
        words = Table(self.stack(8 * len(arguments)))
        for k, argument in enumerate(arguments):
            words[k] = argument
        function = self.emit("ptr", f"inttoptr {address} to ptr")
        self.lines.append(f"call void {function.name}(i64 0, i64 1, {words.pointer})")

    def share(self, count: Value) -> tuple[Value, Value]:
        """The start and the end of this part's share of range(count)."""
        return count * self.part // self.parts, count * (self.part + 1) // self.parts

    def loop(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
        """What is written inside the Python loop, which runs once, runs for each index in the kernel."""
        index = Variable(self.part.like(start))
        test, body, end = (self.new_name() for _ in range(3))
        self.lines += [f"br label {test}", f"{test[1:]}:"]
        current = index.value
        self.lines += [f"br {current < stop}, label {body}, label {end}", f"{body[1:]}:"]
        yield current
        index.value = current + step
        self.lines += [f"br label {test}", f"{end[1:]}:"]

    def branches(self, condition: Value) -> Iterator[bool]:
        """True and then False. What is written for each runs in the kernel if the condition is so."""
        labels, end = {True: self.new_name(), False: self.new_name()}, self.new_name()
        self.lines.append(f"br {condition}, label {labels[True]}, label {labels[False]}")
        for holds, label in labels.items():
            self.lines.append(f"{label[1:]}:")
            yield holds
            self.lines.append(f"br label {end}")
        self.lines.append(f"{end[1:]}:")

    def only_if(self, condition: Value) -> Iterator[bool]:
        return filter(None, self.branches(condition))

    def address(self, optimised: bool = False) -> int:
        """Of its machine code."""
        wide = '"min-legal-vector-width"="512"'  # else LLVM halves the vectors on some of Intel's processors
        head = f"define void @kernel(i64 %part, i64 %parts, ptr %words) {wide} {{"
        lines = [*sorted(self.declarations), head, *self.variables, *self.lines, "ret void", "}"]
        return compile_assembly("\n".join(lines), optimised)

    def compile(self, optimised: bool = False) -> Kernel:
        """The function that takes the number of parts and then the arguments: CPU tensors and integers."""
        address, count = self.address(optimised), self._arguments

        def launch(parts: int, *arguments: Any) -> None:
            if len(arguments) != count:
                raise TypeError(f"This kernel takes {count} arguments, and was given {len(arguments)}.")
            runtime.run_parts(address, parts, [x if isinstance(x, int) else x.data_ptr() for x in arguments])

        return launch


def transposed_square(lines: list[Value]) -> list[Value]:
    """The columns of as many vectors as each has lanes. Each round swaps one bit of the row with that of the lane."""
    side, lines = len(lines), list(lines)
    for bit in (1 << power for power in range(side.bit_length() - 1)):
        lower = [side + lane - bit if lane & bit else lane for lane in range(side)]
        for k in (k for k in range(side) if not k & bit):
            orders = lower, [lane + bit for lane in lower]
            lines[k], lines[k + bit] = [lines[k].shuffled(order, lines[k + bit]) for order in orders]
    return lines


def dot(x: Sequence[Value], y: Sequence[Value]) -> Value:
    return total([a * b for a, b in zip(x, y, strict=True)])


def total(values: Sequence[Value]) -> Value:
    """The sum, taken in pairs."""
    half = len(values) // 2
    return total(values[:half]) + total(values[half:]) if half else values[0]

"""Max pooling and batch normalisation over a map whose channels lie last.

All the channels of a position are one vector. Normalising takes two sweeps each way: the first leaves each part's sums,
and the second adds those up before it starts. Maps may be bfloat16, and the arithmetic is float32.
"""

from collections.abc import Iterator
from functools import cache, reduce

import torch

from capsnet.ops.jit.emitter import Array, Code, Kernel, Value, Variable, total


class Map:
    """The next argument of a kernel: a vector for each position, stored in `dtype`."""

    def __init__(self, code: Code, dtype: torch.dtype) -> None:
        self.code, self.array, self.is_narrow = code, code.array(code.lanes), dtype == torch.bfloat16
        self.halves, self.words = f"<{code.lanes} x i16>", f"<{code.lanes} x i32>"

    def __getitem__(self, position: Value) -> Value:
        if not self.is_narrow:
            return self.array[position]
        emit, floats = self.code.emit, self.code.vector()
        bits = emit(self.halves, f"load {self.halves}, {self._address(position)}, align 2")
        bits = emit(self.words, f"shl {emit(self.words, f'zext {bits} to {self.words}')}, splat (i32 16)")
        return emit(floats, f"bitcast {bits} to {floats}")

    def __setitem__(self, position: Value, value: Value) -> None:
        if not self.is_narrow:
            self.array[position] = value
            return
        emit = self.code.emit
        bits = emit(self.words, f"bitcast {value} to {self.words}")
        bits = emit(self.words, f"lshr {emit(self.words, f'add {bits}, splat (i32 32768)')}, splat (i32 16)")  # rounds
        bits = emit(self.halves, f"trunc {bits} to {self.halves}")
        self.code.lines.append(f"store {bits}, {self._address(position)}, align 2")

    def _address(self, position: Value) -> Value:
        return self.code.emit("ptr", f"getelementptr i16, {self.array.pointer}, {position * self.code.lanes}")


def _as_vector(count: Value) -> Value:
    code = count.code
    number = code.emit("float", f"sitofp {count} to float")
    return code.emit(code.vector(1), f"bitcast {number} to {code.vector(1)}").shuffled([0] * code.lanes)


def _means(sums: Array, parts: int, positions: Value) -> list[Value]:
    return [total([sums[2 * part + which] for part in range(parts)]) / _as_vector(positions) for which in (0, 1)]


def _sigmoid(z: Value) -> Value:
    return z.like(1) / (1 + (0 - z).at_most(80).exp())


@cache
def sum_moments(dtype: torch.dtype, channels: int) -> Kernel:
    """Each part's sums and sums of squares. They are taken about the first position, so that little cancels."""
    code = Code(torch.float32, channels)
    positions, x, sums = code.integer(), Map(code, dtype), code.array(channels)
    origin, first, second = x[positions.like(0)], Variable(code.constant(0)), Variable(code.constant(0))
    for position in code.loop(*code.share(positions)):
        offset = x[position] - origin
        first.value, second.value = first.value + offset, second.value + offset * offset
    sums[2 * code.part], sums[2 * code.part + 1] = first.value, second.value
    return code.compile()


@cache
def normalise(dtype: torch.dtype, channels: int, parts: int, momentum: float, eps: float, activation: str) -> Kernel:
    """The output. Part 0 also moves the running statistics, and saves the batch's mean and inverse deviation."""
    code = Code(torch.float32, channels)
    positions, x, y = code.integer(), Map(code, dtype), Map(code, dtype)
    sums, weight, bias, saved, running_mean, running_variance = (code.array(channels) for _ in range(6))
    offset, square = _means(sums, parts, positions)
    mean, variance = x[positions.like(0)] + offset, (square - offset * offset).at_least(0)
    inverse = code.constant(1) / (variance + eps).call("sqrt")
    scale, shift = weight[0] * inverse, bias[0]
    for _ in code.loop(code.part, 1):
        unbiased = variance * _as_vector(positions) / _as_vector(positions - 1)
        running_mean[0] = (1 - momentum) * running_mean[0] + momentum * mean
        running_variance[0] = (1 - momentum) * running_variance[0] + momentum * unbiased
        saved[0], saved[1] = mean, inverse
    for position in code.loop(*code.share(positions)):
        z = (x[position] - mean) * scale + shift
        y[position] = z.at_least(0) if activation == "relu" else z * _sigmoid(z) if activation == "silu" else z
    return code.compile()


@cache
def sum_gradients(dtype: torch.dtype, channels: int, activation: str) -> Kernel:
    """The gradient before the activation, and each part's share of those of the bias and of the weight."""
    code = Code(torch.float32, channels)
    positions, x, result = code.integer(), Map(code, dtype), Map(code, dtype)
    (sums, weight, bias, saved), grad = [code.array(channels) for _ in range(4)], Map(code, dtype)
    mean, scale, shift, zero = saved[0], weight[0] * saved[1], bias[0], code.constant(0)
    first, second = Variable(zero), Variable(zero)
    for position in code.loop(*code.share(positions)):
        centred = x[position] - mean
        z = centred * scale + shift
        passed = grad[position]
        if activation == "relu":
            passed = passed.where(zero < z, 0)
        elif activation == "silu":
            gate = _sigmoid(z)
            passed = passed * gate * (1 + z * (1 - gate))
        result[position] = passed
        first.value, second.value = first.value + passed, second.value + passed * centred
    sums[2 * code.part], sums[2 * code.part + 1] = first.value, second.value * saved[1]
    return code.compile()


@cache
def input_gradient(dtype: torch.dtype, channels: int, parts: int) -> Kernel:
    """Carries what `sum_gradients` left through the normalisation, in place."""
    code = Code(torch.float32, channels)
    positions, x, result = code.integer(), Map(code, dtype), Map(code, dtype)
    sums, weight, _, saved = (code.array(channels) for _ in range(4))
    level, slope = _means(sums, parts, positions)
    mean, scale, slope = saved[0], weight[0] * saved[1], slope * saved[1]
    for position in code.loop(*code.share(positions)):
        result[position] = (result[position] - level - (x[position] - mean) * slope) * scale
    return code.compile()


def _windows(batch: Value, height: Value, width: Value) -> Iterator[tuple[Value, list[Value]]]:
    """A loop over this part's 2×2 windows: each one's number, and its four positions."""
    code, rows, columns = batch.code, height // 2, width // 2
    for row in code.loop(*code.share(batch * rows)):
        start = (row // rows * height + row % rows * 2) * width
        for column in code.loop(0, columns):
            corner = start + 2 * column
            yield row * columns + column, [corner, corner + 1, corner + width, corner + width + 1]


@cache
def pool(dtype: torch.dtype, channels: int) -> Kernel:
    code = Code(torch.float32, channels)
    sizes, x, y = [code.integer() for _ in range(3)], Map(code, dtype), Map(code, dtype)
    for window, positions in _windows(*sizes):
        values = [x[position] for position in positions]
        largest, summed = reduce(Value.at_least, values), total(values)
        y[window] = summed.where(code.emit(f"<{channels} x i1>", f"fcmp uno {summed}, {summed.name}"), largest)  # NaN
    return code.compile()


@cache
def unpool(dtype: torch.dtype, channels: int) -> Kernel:
    """Gives each window's gradient to the first of its largest values, as PyTorch does."""
    code = Code(torch.float32, channels)
    sizes, (x, grad, result) = [code.integer() for _ in range(3)], [Map(code, dtype) for _ in range(3)]
    for window, positions in _windows(*sizes):
        values, left = [x[position] for position in positions], grad[window]
        largest = reduce(Value.at_least, values)
        for position, value in zip(positions, values, strict=True):
            result[position], left = left.like(0).where(value < largest, left), left.where(value < largest, 0)
    batch, height, width = sizes
    for row in code.loop(*code.share(batch * height)):  # an odd side's last positions are in no window
        for column in code.loop((width // 2 * 2).where(row % height < height // 2 * 2, 0), width):
            result[row * width + column] = code.constant(0)
    return code.compile()

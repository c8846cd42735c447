"""Linear algebra on arrays of vectors. Each lane is one sample."""

from capsnet.ops.cpu.jit import subroutine
from capsnet.ops.cpu.simd import Pointer, Vector, at, splat


@subroutine
def dot(a: Pointer, b: Pointer, count: int) -> Vector:
    even = odd = splat(a, 0)  # two sums, so that an addition need not wait for the one before
    k = 0
    while k + 4 <= count:
        even += a[k] * b[k] + a[k + 2] * b[k + 2]
        odd += a[k + 1] * b[k + 1] + a[k + 3] * b[k + 3]
        k += 4
    while k < count:
        even += a[k] * b[k]
        k += 1
    return even + odd


@subroutine
def add_scaled(out: Pointer, scales: Pointer, x: Pointer, rows: int, columns: int) -> None:
    """out[row, column] += scales[row] · x[row, column]."""
    for row in range(rows):
        scale = scales[row]
        for k in range(row * columns, (row + 1) * columns):
            out[k] += scale * x[k]


@subroutine
def clear(out: Pointer, count: int) -> None:
    for k in range(count):
        out[k] = splat(out, 0)


@subroutine
def multiply(
    out: Pointer, matrix: Pointer, down: int, across: int, x: Pointer, rows: int, columns: int, add: bool
) -> None:
    """out[row] = Σ matrix[row · down + column · across] · x[column], or += if `add`. The matrix holds plain numbers."""
    zero = splat(x, 0)
    whole = rows - rows % 8
    for row in range(0, whole, 8):  # eight sums at a time keep two multiply-add units of latency four busy
        o, m = at(out, row), at(matrix, row * down)
        s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = zero
        if add:
            s0, s1, s2, s3, s4, s5, s6, s7 = o[0], o[1], o[2], o[3], o[4], o[5], o[6], o[7]
        for column in range(columns):
            factor = x[column]
            s0 += m[0] * factor
            s1 += m[down] * factor
            s2 += m[2 * down] * factor
            s3 += m[3 * down] * factor
            s4 += m[4 * down] * factor
            s5 += m[5 * down] * factor
            s6 += m[6 * down] * factor
            s7 += m[7 * down] * factor
            m = at(m, across)
        o[0], o[1], o[2], o[3], o[4], o[5], o[6], o[7] = s0, s1, s2, s3, s4, s5, s6, s7
    for row in range(whole, rows, 4):  # rows past the end repeat the last one
        r1, r2, r3 = min(row + 1, rows - 1), min(row + 2, rows - 1), min(row + 3, rows - 1)
        s0, s1, s2, s3 = (out[row], out[r1], out[r2], out[r3]) if add else (zero, zero, zero, zero)
        for column in range(columns):
            factor, m = x[column], at(matrix, column * across)
            s0 += m[row * down] * factor
            s1 += m[r1 * down] * factor
            s2 += m[r2 * down] * factor
            s3 += m[r3 * down] * factor
        out[row], out[r1], out[r2], out[r3] = s0, s1, s2, s3

"""Codelets: machine code that multiplies one line of a tile by a fixed matrix. This loads numba.

With the matrix written into the code, zeros cost nothing and the points x and -x share their sums: less than half the
work of a general product. A line compiles in milliseconds, so the kernels take its address and are compiled only once.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from capsnet.ops.convolution.tiling import Matrix
from capsnet.ops.jit.assembly import compile_assembly
from capsnet.ops.jit.simd import LANES, emit_load, emit_store, instruction, vector_type

_INDEX = ir.IntType(64)
_ROUNDING = 1e-9  # smaller entries are what solving for a matrix left of a zero

_compiled: dict[tuple[Any, ...], int] = {}


def compile_line(matrix: Matrix, transposed: bool, bits: int, streaming: bool) -> int:
    """The address for `apply_line` of the code that multiplies by the matrix, or by its transpose.

    With `streaming` it writes past the caches, to aligned rows. The atomic step that ends a part publishes such writes.
    """
    key = (matrix.tobytes(), matrix.shape, transposed, bits, streaming)
    if key not in _compiled:
        sums, butterflies = _factor(matrix)
        module = _emit([butterflies.T, sums.T] if transposed else [sums, butterflies], bits, streaming)
        _compiled.setdefault(key, compile_assembly(str(module), "line"))
    return _compiled[key]


@instruction()
def apply_line(builder: Any, address: Any, source: Any, source_step: Any, target: Any, target_step: Any) -> None:
    """Multiply the panel rows that lie `source_step` apart, and write the results `target_step` apart."""
    kind = ir.FunctionType(ir.VoidType(), [source.type, _INDEX, target.type, _INDEX])
    builder.call(builder.inttoptr(address, kind.as_pointer()), [source, source_step, target, target_step])


def _factor(matrix: Matrix) -> tuple[Matrix, Matrix]:
    """matrix = butterflies @ sums. Two rows that read even + odd and ±(even - odd) get one part each."""
    sums, butterflies = matrix.copy(), np.eye(len(matrix))
    odd = np.arange(matrix.shape[1]) % 2 == 1
    for p, q in zip(*np.triu_indices(len(matrix), 1), strict=True):
        for sign in (1, -1):
            if np.abs(sums[q] - sign * np.where(odd, -sums[p], sums[p])).max() < _ROUNDING:
                sums[p], sums[q] = sums[p] * ~odd, sums[p] * odd
                step = np.eye(len(matrix))
                step[np.ix_((p, q), (p, q))] = [[1, 1], [sign, -sign]]
                butterflies = butterflies @ step
                break
    return sums, butterflies


def _emit(factors: Sequence[Matrix], bits: int, streaming: bool) -> Any:
    module = ir.Module()
    pointer = (ir.FloatType() if bits == 32 else ir.DoubleType()).as_pointer()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [pointer, _INDEX, pointer, _INDEX]), "line")
    source, source_step, target, target_step = function.args
    builder, kind = ir.IRBuilder(function.append_basic_block()), vector_type(source)

    def offset(step: Any, index: int, lane: int) -> Any:
        return builder.add(builder.mul(step, _INDEX(index)), _INDEX(lane))

    def combine(weights: Matrix, values: list[Any]) -> Any:
        total = kind([-0.0] * LANES)  # LLVM drops the addition of -0 and the multiplication by 1
        for weight, value in zip(weights.tolist(), values, strict=True):
            if abs(weight) > _ROUNDING:
                term = builder.fmul(value, kind([weight] * LANES), flags=["contract"])
                total = builder.fadd(total, term, flags=["contract"])
        return total

    writes = []
    for lane in (0, LANES):
        values = [emit_load(builder, source, offset(source_step, k, lane)) for k in range(factors[0].shape[1])]
        for factor in factors:
            values = [combine(weights, values) for weights in factor]
        for k, value in enumerate(values):
            if streaming:
                writes.append((k, lane, value))
            else:
                emit_store(builder, target, offset(target_step, k, lane), value)
    for k, lane, value in sorted(writes, key=lambda write: write[:2]):  # each cache line at one go
        write = emit_store(builder, target, offset(target_step, k, lane), value)
        write.align = 4 * LANES
        write.set_metadata("nontemporal", module.add_metadata([ir.IntType(32)(1)]))
    builder.ret_void()
    return module

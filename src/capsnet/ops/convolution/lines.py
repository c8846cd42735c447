"""Machine code that multiplies one line of a tile by a fixed matrix. This imports numba.

With the matrix written into the code, zeros cost nothing and the points x and -x share their sums: less than half the
work of a general product. A line compiles in milliseconds, so the kernels take its address and are compiled only once.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from capsnet.ops.convolution.algorithms import Matrix
from capsnet.ops.cpu.simd import LANES, VectorType, emit_load, emit_store

_INDEX = ir.IntType(64)
_ROUNDING = 1e-9  # smaller entries are what solving for a matrix left of a zero

_compiled: dict[tuple[Any, ...], tuple[int, Any]] = {}  # the address, and the engine that owns the code


def compile_line(matrix: Matrix, transposed: bool, bits: int, streaming: bool) -> int:
    """The address for `apply_line` of the code that multiplies by the matrix, or by its transpose.

    With `streaming` it writes past the caches, to aligned rows. The atomic step that ends a part publishes such writes.
    """
    key = (matrix.tobytes(), matrix.shape, transposed, bits, streaming)
    if key not in _compiled:
        sums, butterflies = _factor(matrix)
        module = _emit([butterflies.T, sums.T] if transposed else [sums, butterflies], bits, streaming)
        _compiled.setdefault(key, _load(module))
    return _compiled[key][0]


@intrinsic
def apply_line(_: Any, address: Any, source: Any, source_step: Any, target: Any, target_step: Any) -> Any:
    """Multiply the panel rows that lie `source_step` apart, and write the results `target_step` apart."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        function = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments[1:]])
        builder.call(builder.inttoptr(arguments[0], function.as_pointer()), arguments[1:])

    return types.void(types.int64, source, types.int64, target, types.int64), emit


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
    kind = VectorType(types.float32 if bits == 32 else types.float64)
    module = ir.Module()
    pointer = kind.llvm.element.as_pointer()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [pointer, _INDEX, pointer, _INDEX]), "line")
    source, source_step, target, target_step = function.args
    builder = ir.IRBuilder(function.append_basic_block())

    def row(start: Any, step: Any, index: int, lane: int) -> Any:
        return builder.gep(start, [builder.add(builder.mul(step, _INDEX(index)), _INDEX(lane))])

    def combine(weights: Matrix, values: list[Any]) -> Any:
        total = kind.llvm([-0.0] * LANES)  # LLVM drops the addition of -0 and the multiplication by 1
        for weight, value in zip(weights.tolist(), values, strict=True):
            if abs(weight) > _ROUNDING:
                term = builder.fmul(value, kind.llvm([weight] * LANES), flags=["contract"])
                total = builder.fadd(total, term, flags=["contract"])
        return total

    writes = []
    for lane in (0, LANES):
        values = [emit_load(builder, row(source, source_step, k, lane), kind) for k in range(factors[0].shape[1])]
        for factor in factors:
            values = [combine(weights, values) for weights in factor]
        for k, value in enumerate(values):
            if streaming:
                writes.append((k, lane, value))
            else:
                emit_store(builder, row(target, target_step, k, lane), kind, value)
    for k, lane, value in sorted(writes, key=lambda write: write[:2]):  # each cache line at one go
        address = builder.bitcast(row(target, target_step, k, lane), kind.llvm.as_pointer())
        write = builder.store(value, address, align=4 * LANES)
        write.set_metadata("nontemporal", module.add_metadata([ir.IntType(32)(1)]))
    builder.ret_void()
    return module


def _load(module: Any) -> tuple[int, Any]:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        cpu=binding.get_host_cpu_name(), features=binding.get_host_cpu_features().flatten(), jit=True
    )
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine)
    engine.finalize_object()
    return engine.get_function_address("line"), engine

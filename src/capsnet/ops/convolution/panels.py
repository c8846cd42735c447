"""Instructions on panels, which are PANEL columns of a matrix: two vectors a row. This imports numba."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from capsnet.ops.cpu.simd import LANES, VectorType, emit_load, emit_splat, emit_store

PANEL = 2 * LANES
ROWS = 6  # their 12 sums, a row of the panel and one factor fill AVX2's 16 registers
PACKED_ROWS = 4096 // PANEL  # a packed panel takes half of a small first-level cache

_INDEX = ir.IntType(64)


@intrinsic
def packing_space(_: Any, like: Any) -> Any:
    """Room on the stack for PACKED_ROWS rows of a panel."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        space = cgutils.alloca_once(builder, context.get_value_type(like.dtype), size=PACKED_ROWS * PANEL)
        space.align = 64
        return space

    return like(like), emit


@intrinsic
def multiply_rows(_: Any, a: Any, rows: Any, columns: Any, height: Any, depth: Any, panel: Any, sums: Any) -> Any:
    """sums[i] = Σ a[rows[i] + columns[k]] × panel[k], for `height` rows, ROWS at most. `sums` is a panel too."""
    kind = VectorType(panel.dtype)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        a, rows, columns, height, depth, panel, sums = arguments
        for count in range(ROWS, 0, -1):
            with builder.if_then(builder.icmp_signed("==", height, _INDEX(count))):
                starts = [builder.gep(a, [builder.load(builder.gep(rows, [_INDEX(row)]))]) for row in range(count)]
                for index, total in enumerate(_emit_sums(builder, kind, starts, columns, depth, panel)):
                    emit_store(builder, builder.gep(sums, [_INDEX(index * LANES)]), kind, total)

    return types.void(a, rows, columns, types.int64, types.int64, panel, sums), emit


def _emit_sums(builder: Any, kind: VectorType, starts: list[Any], columns: Any, depth: Any, panel: Any) -> list[Any]:
    """The innermost loop, whose sums stay in registers: two vectors for each row."""
    sums = [[cgutils.alloca_once_value(builder, kind.llvm(None)) for _ in range(2)] for _ in starts]
    with cgutils.for_range(builder, depth) as loop:
        row = builder.gep(panel, [builder.mul(loop.index, _INDEX(PANEL))])
        halves = [emit_load(builder, builder.gep(row, [_INDEX(lane)]), kind) for lane in (0, LANES)]
        column = builder.load(builder.gep(columns, [loop.index]))
        for start, pair in zip(starts, sums, strict=True):
            factor = emit_splat(builder, builder.load(builder.gep(start, [column])))
            for half, total in zip(halves, pair, strict=True):
                term = builder.fmul(factor, half, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
    return [builder.load(total) for pair in sums for total in pair]


@intrinsic
def read_row(_: Any, pointer: Any, stride: Any, count: Any) -> Any:
    """A panel's row, as two vectors, from `count` numbers that lie `stride` apart. The rest is zeros or repeats."""
    kind = VectorType(pointer.dtype)
    pair = types.UniTuple(kind, 2)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, stride, count = arguments
        halves = {lane: cgutils.alloca_once(builder, kind.llvm) for lane in (0, LANES)}
        for adjacent, whole in _cases(builder, stride, count):
            for lane, half in halves.items():
                if adjacent:
                    rest = None if whole else builder.sub(count, _INDEX(lane))
                    vector = emit_load(builder, builder.gep(pointer, [_INDEX(lane)]), kind, rest)
                else:
                    vector = kind.llvm(None)
                    for k in range(LANES):
                        index = _INDEX(lane + k)
                        index = builder.select(builder.icmp_signed("<", index, count), index, _INDEX(0))
                        number = builder.load(builder.gep(pointer, [builder.mul(index, stride)]))
                        vector = builder.insert_element(vector, number, _INDEX(k))
                builder.store(vector, half)
        return context.make_tuple(builder, pair, [builder.load(half) for half in halves.values()])

    return pair(pointer, types.int64, types.int64), emit


@intrinsic
def pack_transposed(_: Any, pointer: Any, stride: Any, panel: Any) -> Any:
    """Fill LANES rows of a panel, whose columns are runs of adjacent numbers that lie `stride` apart."""
    kind = VectorType(pointer.dtype)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, stride, panel = arguments
        for lane in (0, LANES):
            starts = [builder.gep(pointer, [builder.mul(_INDEX(lane + k), stride)]) for k in range(LANES)]
            for k, vector in enumerate(_emit_transpose(builder, [emit_load(builder, x, kind) for x in starts])):
                emit_store(builder, builder.gep(panel, [_INDEX(k * PANEL + lane)]), kind, vector)

    return types.void(pointer, types.int64, panel), emit


def _emit_transpose(builder: Any, rows: list[Any]) -> list[Any]:
    """Swap the square's two off-diagonal quarters, then those of each quarter, and so on."""
    indices = ir.VectorType(cgutils.int32_t, LANES)
    for side in (LANES >> level for level in range(1, LANES.bit_length())):
        upper = indices([LANES + k - side if k & side else k for k in range(LANES)])
        lower = indices([LANES + k if k & side else k + side for k in range(LANES)])
        rows = [
            builder.shuffle_vector(rows[k & ~side], rows[k | side], lower if k & side else upper) for k in range(LANES)
        ]
    return rows


@intrinsic
def write_row(_: Any, pointer: Any, stride: Any, count: Any, low: Any, high: Any) -> Any:
    """Write the first `count` numbers of a panel's row, `stride` apart."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, stride, count, *halves = arguments
        for adjacent, whole in _cases(builder, stride, count):
            for lane, half in zip((0, LANES), halves, strict=True):
                if adjacent:
                    rest = None if whole else builder.sub(count, _INDEX(lane))
                    emit_store(builder, builder.gep(pointer, [_INDEX(lane)]), low, half, rest)
                    continue
                for k in range(LANES):
                    with builder.if_then(builder.icmp_signed("<", _INDEX(lane + k), count)):
                        target = builder.gep(pointer, [builder.mul(_INDEX(lane + k), stride)])
                        builder.store(builder.extract_element(half, _INDEX(k)), target)

    return types.void(pointer, types.int64, types.int64, low, high), emit


def _cases(builder: Any, stride: Any, count: Any) -> Any:
    """Enter one branch after another, and say whether in it a row's numbers are adjacent, and whether it is whole."""
    with builder.if_else(builder.icmp_signed("==", stride, _INDEX(1)), likely=True) as (adjacent, apart):
        with adjacent, builder.if_else(builder.icmp_signed("==", count, _INDEX(PANEL))) as (whole, partial):
            with whole:
                yield True, True
            with partial:
                yield True, False
        with apart:
            yield False, False


@intrinsic
def where_positive(_: Any, gate: Any, vector: Any) -> Any:
    """The vector, with zeros where the gate is 0 or less: the gradient through a ReLU."""

    def emit(context: Any, builder: Any, signature: Any, x: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<=", x[0], vector.llvm(None)), vector.llvm(None), x[1])

    return vector(gate, vector), emit


@intrinsic
def prefetch(_: Any, pointer: Any, index: Any) -> Any:
    """Start to bring pointer[index] into the cache. The address need not be valid."""

    def emit(context: Any, builder: Any, signature: Any, x: Any) -> None:
        address = builder.bitcast(builder.gep(x[0], [x[1]]), cgutils.voidptr_t)
        arguments = [address, *map(cgutils.int32_t, (0, 2, 1))]  # to read, for the second level, as data
        function = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        builder.call(cgutils.get_or_insert_function(builder.module, function, "llvm.prefetch.p0"), arguments)

    return types.void(pointer, types.int64), emit

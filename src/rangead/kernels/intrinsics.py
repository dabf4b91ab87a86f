"""Explicit vector code, for the loops that Numba cannot vectorise in a fixed order.

A fixed order of additions gives a row the same bits in every batch, thread and process.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from rangead.kernels.rule import ramp

# A tile of 6 rows by 16 lanes fills the registers of AVX2. LLVM splits vectors to suit the CPU.
TILE_ROWS, LANES = 6, 16
# A single row takes this many panels at once instead, to have as many sums under way.
STRIP_PANELS = 4
_FLOAT, _LANE = ir.FloatType(), ir.IntType(32)
_VECTOR = ir.VectorType(_FLOAT, LANES)
_LANE_NUMBERS = ir.VectorType(_LANE, LANES)


def _widen(builder: Any, stored: Any) -> Any:
    """A number or vector as float32. A bfloat16, held in 16 bits, is a float32's upper half."""
    vector = isinstance(stored.type, ir.VectorType)
    whole, real = (_LANE_NUMBERS, _VECTOR) if vector else (_LANE, _FLOAT)
    if stored.type == real:
        return stored
    return builder.bitcast(builder.shl(builder.zext(stored, whole), whole(16)), real)


class _Code:
    """Vector loads, stores and arithmetic on the arguments of an intrinsic."""

    def __init__(self, context: Any, builder: Any, signature: Any, args: Any) -> None:
        self.context, self.builder, self.types, self.args = context, builder, signature.args, args

    def array(self, argument: int) -> Any:
        return self.context.make_array(self.types[argument])(self.context, self.builder, self.args[argument])

    def address(self, argument: int, *index: Any) -> Any:
        return cgutils.get_item_pointer(self.context, self.builder, self.types[argument], self.array(argument), index)

    def vector_address(self, argument: int, *index: Any) -> Any:
        vector = ir.VectorType(self.context.get_data_type(self.types[argument].dtype), LANES)
        return self.builder.bitcast(self.address(argument, *index), vector.as_pointer())

    def load(self, argument: int, *index: Any) -> Any:
        size = self.types[argument].dtype.bitwidth // 8
        stored = self.builder.load(self.vector_address(argument, *index), align=size)
        return _widen(self.builder, stored)

    def broadcast(self, number: Any) -> Any:
        single = self.builder.insert_element(ir.VectorType(number.type, LANES)(None), number, _LANE(0))
        return self.builder.shuffle_vector(single, single, _LANE_NUMBERS(None))

    def larger(self, first: Any, second: Any) -> Any:
        return self.builder.select(self.builder.fcmp_ordered(">", first, second), first, second)

    def fold(self, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
        """Combine a vector's halves until one number is left."""
        while (half := vector.type.count // 2) > 0:
            lanes = (ir.VectorType(_LANE, half)(list(range(at, at + half))) for at in (0, half))
            vector = combine(*(self.builder.shuffle_vector(vector, vector, side) for side in lanes))
        return self.builder.extract_element(vector, _LANE(0))


@intrinsic
def _peak_and_total(_: Any, line: Any) -> Any:
    """Maximum and sum of at least 16 adjacent values. Only the sum is sure to keep a NaN."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        code = _Code(context, builder, signature, args)
        size = code.array(0).nitems
        step = size.type(LANES)
        whole = builder.and_(size, size.type(-LANES))
        # The last vector overlaps the whole ones; the sum takes only its new lanes.
        last = code.load(0, builder.sub(size, step))
        overlap = builder.trunc(builder.sub(builder.add(whole, step), size), _LANE)
        new = builder.icmp_signed(">=", _LANE_NUMBERS(list(range(LANES))), code.broadcast(overlap))
        peak = cgutils.alloca_once_value(builder, last)
        total = cgutils.alloca_once_value(builder, builder.select(new, last, _VECTOR(None)))
        with cgutils.for_range_slice(builder, size.type(0), whole, step) as (index, _):
            values = code.load(0, index)
            builder.store(code.larger(builder.load(peak), values), peak)
            builder.store(builder.fadd(builder.load(total), values), total)
        results = [code.fold(builder.load(peak), code.larger), code.fold(builder.load(total), builder.fadd)]
        return context.make_tuple(builder, signature.return_type, results)

    return (types.UniTuple(types.float32, 2)(line), generate) if line.layout == "C" else None


def _multiplier(height: int, breadth: int) -> Any:
    @intrinsic
    def multiply(_: Any, rows: Any, at: Any, panels: Any, span: Any, out: Any) -> Any:
        """`height` rows from r on, times `breadth` panels from p on, over their rows a to b.

        For (r, p) = at and (a, b) = span. Panel p fills the 16 columns of `out` from 16 p on.
        """

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            code = _Code(context, builder, signature, args)
            row, panel = cgutils.unpack_tuple(builder, args[1])
            first, last = cgutils.unpack_tuple(builder, args[3])
            three = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
            name, index = f"llvm.fmuladd.v{LANES}f32", row.type
            fused = cgutils.get_or_insert_function(builder.module, three, name)
            lines = [builder.add(row, index(offset)) for offset in range(height)]
            strip = [builder.add(panel, index(offset)) for offset in range(breadth)]
            sums = [(line, part, cgutils.alloca_once_value(builder, _VECTOR(None))) for line in lines for part in strip]
            with cgutils.for_range(builder, last, start=first) as loop:
                for line, part, total in sums:
                    value = code.broadcast(builder.load(code.address(0, line, loop.index)))
                    weights = code.load(2, part, loop.index, index(0))
                    builder.store(builder.call(fused, [value, weights, builder.load(total)]), total)
            for line, part, total in sums:
                target = code.vector_address(4, line, builder.mul(part, index(LANES)))
                builder.store(builder.load(total), target, align=4)
            return context.get_dummy_value()

        pair = types.UniTuple(types.intp, 2)
        return types.void(rows, pair, panels, pair, out), generate

    return multiply


class _Lanes:
    """A vector, with the operators that `rule.ramp` uses. The class is its namespace too."""

    def __init__(self, builder: Any, vector: Any) -> None:
        self.builder, self.vector = builder, vector

    def __sub__(self, other: _Lanes) -> _Lanes:
        return _Lanes(self.builder, self.builder.fsub(self.vector, other.vector))

    def __mul__(self, other: _Lanes) -> _Lanes:
        return _Lanes(self.builder, self.builder.fmul(self.vector, other.vector))

    def _pick(self, comparison: str, other: _Lanes) -> _Lanes:
        first = self.builder.fcmp_ordered(comparison, self.vector, other.vector)
        return _Lanes(self.builder, self.builder.select(first, self.vector, other.vector))

    def minimum(self, other: _Lanes) -> _Lanes:
        return self._pick("<", other)

    def maximum(self, other: _Lanes) -> _Lanes:
        return self._pick(">", other)


@intrinsic
def _bend_lanes(_: Any, lines: Any, at: Any, ramps: Any, count: Any) -> Any:
    """For (r, c) = at: row r's 16 values from 16 c on become the sums of their `count` ramps."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        code = _Code(context, builder, signature, args)
        row, chunk = cgutils.unpack_tuple(builder, args[1])
        place = (row, builder.mul(chunk, chunk.type(LANES)))
        values, total = _Lanes(builder, code.load(0, *place)), cgutils.alloca_once_value(builder, _VECTOR(None))
        with cgutils.for_range(builder, args[3]) as loop:
            terms = (_Lanes(builder, code.load(2, chunk, loop.index, chunk.type(LANES * i))) for i in range(4))
            builder.store(builder.fadd(builder.load(total), ramp(_Lanes, values, *terms).vector), total)
        builder.store(builder.load(total), code.vector_address(0, *place), align=4)
        return context.get_dummy_value()

    return types.void(lines, types.UniTuple(types.intp, 2), ramps, types.intp), generate


@intrinsic
def _pointer(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], cgutils.voidptr_t)

    return types.voidptr(address), generate


@intrinsic
def _number(_: Any, stored: Any) -> Any:
    """One element of an activation, as float32."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _widen(builder, args[0])

    return (types.float32(stored), generate) if stored in (types.float32, types.uint16) else None


# Callers leave out the typing context, which type checkers cannot know.
peak_and_total: Any = _peak_and_total
multiply_tile, multiply_strip = _multiplier(TILE_ROWS, 1), _multiplier(1, STRIP_PANELS)
bend_lanes: Any = _bend_lanes
pointer: Any = _pointer
number: Any = _number

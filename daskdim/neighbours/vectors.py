"""The vector code at the heart of the cells search, which numba's own vectoriser cannot find.

Each step multiplies a few rows with a panel of LANES others, and tests the products while they are still
in registers. The LLVM types are generic, so it compiles for any processor. The `plain_` functions say
the same in NumPy: read them first. The tests hold the two alike.
"""

from collections.abc import Callable
from typing import Any

import numba
import numba.extending
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from daskdim.core.rows import Array

HEIGHT, LANES = 4, 16  # rows by lanes in one step, so that the answers fill 64 bits
LINE_BYTES = 64  # of the processor's cache

intrinsic: Any = numba.extending.intrinsic  # its functions are called without their first argument

_INT, _LONG = ir.IntType(32), ir.IntType(64)
_INTS, _FLOATS = ir.VectorType(_INT, LANES), ir.VectorType(ir.FloatType(), LANES)
_SHORTS, _WIDENED = ir.VectorType(ir.IntType(16), 2 * LANES), ir.VectorType(_INT, 2 * LANES)


def plain_near_pairs(rows: Array, row_terms: Array, row: int, panels: Array, query_terms: Array, panel: int) -> int:
    """What `near_pairs` computes."""
    own, queries = (words.copy().view(np.int16).astype(int) for words in (rows[row : row + HEIGHT], panels[panel].T))
    (row_units, offsets), (units, limits) = row_terms[row : row + HEIGHT].T, query_terms[panel]
    is_near = (own @ queries.T) * row_units[:, None] * units - offsets[:, None] >= limits
    return int(np.packbits(is_near, bitorder="little").view("<i8")[0])


def plain_lowest_products(rows: Array, panels: Array, out: Array, panel: int) -> None:
    """What `lowest_products` computes."""
    out[panel, 0] = (rows @ panels[0]).argmin(axis=0)


class _Emitter:
    """Writes the instructions of one intrinsic. Its arrays are C-contiguous, and those of panels end in LANES."""

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        self.builder = builder
        self.arguments = [
            context.make_array(kind)(context, builder, value) if isinstance(kind, numba.types.Array) else value
            for kind, value in zip(signature.args, arguments)
        ]

    def size(self, array: Any, axis: int) -> Any:
        return self.builder.extract_value(array.shape, axis)

    def address(self, array: Any, line: Any, column: Any, *, lanes: bool = False) -> Any:
        """Of `array[line, column]`."""
        start = array.data
        if lanes:
            start = self.builder.bitcast(start, ir.VectorType(start.type.pointee, LANES).as_pointer())
        return self.builder.gep(start, [self.builder.add(self.builder.mul(line, self.size(array, 1)), column)])

    def lanes(self, panels: Any, panel: Any, column: Any) -> Any:
        return self.builder.load(self.address(panels, panel, column, lanes=True), align=4)

    def pick(self, vector: Any, lanes: Any) -> Any:
        return self.builder.shuffle_vector(vector, vector, _INTS(list(lanes)))

    def spread(self, value: Any) -> Any:
        """The value in every lane."""
        first = self.builder.insert_element(ir.VectorType(value.type, LANES)(None), value, _INT(0))
        return self.pick(first, [0] * LANES)

    def repeated(self, array: Any, line: Any, column: Any) -> Any:
        return self.spread(self.builder.load(self.address(array, line, column)))

    def lines_from(self, first: Any) -> list[Any]:
        return [self.builder.add(first, _LONG(offset)) for offset in range(HEIGHT)]

    def fold(self, count: Any, step: Callable[[Any, list[Any]], list[Any]], initial: list[Any], by: int = 1) -> Any:
        """`for index in range(0, count, by): values = step(index, values)`, for a count of at least 1."""
        builder = self.builder
        entry, body, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        index, *values = carried = [builder.phi(value.type) for value in (_LONG(0), *initial)]
        updated = [builder.add(index, _LONG(by)), *step(index, values)]
        for value, first, later in zip(carried, (_LONG(0), *initial), updated):
            value.add_incoming(first, entry)
            value.add_incoming(later, builder.block)
        builder.cbranch(builder.icmp_signed("<", updated[0], count), body, after)
        builder.position_at_end(after)
        return updated[1:]


@intrinsic
def near_pairs(_: Any, rows: Any, row_terms: Any, row: Any, panels: Any, query_terms: Any, panel: Any) -> Any:
    """Bit LANES * i + j says, for row `row + i` and query j of the panel, that

        dot product * row's unit * query's unit - row's offset >= query's limit.

    `rows` (n, w) and `panels` (m, w, LANES) hold two 16-bit coordinates in each int32, which most processors
    multiply twice as fast as float32. `row_terms` (n, 2) has the units and offsets, and `query_terms`
    (m, 2, LANES) the units and limits.
    """

    def generate(*call: Any) -> Any:
        emit = _Emitter(*call)
        rows, row_terms, row, panels, query_terms, panel = emit.arguments
        builder, lines = emit.builder, emit.lines_from(row)

        def widened(vector: Any) -> Any:
            return builder.sext(builder.bitcast(vector, _SHORTS), _WIDENED)

        def add_products(word: Any, sums: list[Any]) -> list[Any]:
            queries = widened(emit.lanes(panels, panel, word))
            products = [builder.mul(queries, widened(emit.repeated(rows, line, word))) for line in lines]
            pairs = [builder.add(*(emit.pick(each, range(odd, 2 * LANES, 2)) for odd in (0, 1))) for each in products]
            return list(map(builder.add, sums, pairs, strict=True))

        sums = emit.fold(emit.size(rows, 1), add_products, [_INTS(None)] * HEIGHT)
        units, limits = (emit.lanes(query_terms, panel, _LONG(i)) for i in (0, 1))
        bits = _LONG(0)
        for index, (line, total) in enumerate(zip(lines, sums)):
            unit, offset = (emit.repeated(row_terms, line, _LONG(i)) for i in (0, 1))
            product = builder.fmul(builder.fmul(builder.sitofp(total, _FLOATS), unit), units, flags=["contract"])
            value = builder.fsub(product, offset, flags=["contract"])
            near = builder.bitcast(builder.fcmp_ordered(">=", value, limits), ir.IntType(LANES))
            bits = builder.or_(bits, builder.shl(builder.zext(near, _LONG), _LONG(LANES * index)))
        return bits

    return numba.int64(rows, row_terms, numba.int64, panels, query_terms, numba.int64), generate


@intrinsic
def lowest_products(_: Any, rows: Any, panels: Any, out: Any, panel: Any) -> Any:
    """For each lane of `panels[0]` (w, LANES), the first of `rows` (n, w) whose product with it is lowest.

    The indices go to `out[panel, 0]`. n is a multiple of HEIGHT.
    """

    def generate(*call: Any) -> Any:
        emit = _Emitter(*call)
        rows, panels, out, panel = emit.arguments
        builder, kind = emit.builder, ir.VectorType(rows.data.type.pointee, LANES)

        def improve(first: Any, best: list[Any]) -> list[Any]:
            lines, (lowest, index) = emit.lines_from(first), best

            def add_products(column: Any, sums: list[Any]) -> list[Any]:
                points = emit.lanes(panels, _LONG(0), column)
                terms = [builder.fmul(points, emit.repeated(rows, line, column), flags=["contract"]) for line in lines]
                return [builder.fadd(total, term, flags=["contract"]) for total, term in zip(sums, terms)]

            for line, total in zip(lines, emit.fold(emit.size(rows, 1), add_products, [kind(None)] * HEIGHT)):
                lower = builder.fcmp_ordered("<", total, lowest)
                lowest = builder.select(lower, total, lowest)
                index = builder.select(lower, emit.spread(builder.trunc(line, _INT)), index)
            return [lowest, index]

        _, index = emit.fold(emit.size(rows, 0), improve, [kind([float("inf")] * LANES), _INTS(None)], by=HEIGHT)
        builder.store(index, emit.address(out, panel, _LONG(0), lanes=True), align=4)

    return numba.void(rows, panels, out, numba.int64), generate


@intrinsic
def prefetch(_: Any, rows: Any, row: Any) -> Any:
    """Start to bring `rows[row]` into the cache."""

    def generate(*call: Any) -> Any:
        emit = _Emitter(*call)
        (rows, row), builder = emit.arguments, emit.builder
        start = builder.bitcast(emit.address(rows, row, _LONG(0)), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [start.type, _INT, _INT, _INT])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")

        def fetch_line(offset: Any, _: list[Any]) -> list[Any]:
            builder.call(hint, [builder.gep(start, [offset]), _INT(0), _INT(3), _INT(1)])
            return []

        row_bytes = builder.mul(emit.size(rows, 1), rows.itemsize)
        emit.fold(builder.add(row_bytes, _LONG(LINE_BYTES - 1)), fetch_line, [], by=LINE_BYTES)

    return numba.void(rows, numba.int64), generate


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(1))

    return numba.int64(numba.int64), generate

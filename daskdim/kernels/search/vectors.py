"""The vector code at the heart of the cells search, which numba's own vectoriser cannot find.

It multiplies 16-bit integers, which most processors do twice as fast as float32, and tests the products
while they are still in registers. The LLVM types are generic, so it compiles for any processor.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic

HEIGHT, LANES = 4, 16  # rows by queries in one step, so that the answers fill 64 bits

_INT, _LONG = ir.IntType(32), ir.IntType(64)
_SUMS, _FLOATS = ir.VectorType(_INT, LANES), ir.VectorType(ir.FloatType(), LANES)
_SHORTS, _WIDENED = ir.VectorType(ir.IntType(16), 2 * LANES), ir.VectorType(_INT, 2 * LANES)


def _near_pairs(_: Any, rows: Any, row_terms: Any, row: Any, panels: Any, query_terms: Any, panel: Any) -> Any:
    """Bit LANES * i + j says, for row `row + i` and query j of the panel, that

        dot product * row's unit * query's unit - row's offset >= query's limit.

    `rows` (n, w) and `panels` (m, w, LANES) hold two 16-bit coordinates in each int32. `row_terms` (n, 2)
    has the units and offsets, and `query_terms` (m, 2, LANES) the units and limits.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        row, panel = arguments[2], arguments[5]
        rows, row_terms, panels, query_terms = (
            context.make_array(signature.args[index])(context, builder, arguments[index]) for index in (0, 1, 3, 4)
        )
        words = builder.extract_value(rows.shape, 1)

        def address(array: Any, line: Any, length: Any, column: Any, kind: Any = None) -> Any:
            start = builder.bitcast(array.data, kind.as_pointer()) if kind else array.data
            return builder.gep(start, [builder.add(builder.mul(line, length), column)])

        def pick(vector: Any, lanes: Any) -> Any:
            return builder.shuffle_vector(vector, vector, _SUMS(list(lanes)))

        def repeated(pointer: Any, kind: Any) -> Any:
            return pick(builder.insert_element(kind(None), builder.load(pointer), _INT(0)), [0] * LANES)

        def widened(vector: Any) -> Any:
            return builder.sext(builder.bitcast(vector, _SHORTS), _WIDENED)

        lines = [builder.add(row, _LONG(offset)) for offset in range(HEIGHT)]

        def add_products(word: Any, sums: list[Any]) -> list[Any]:
            queries = widened(builder.load(address(panels, panel, words, word, _SUMS), align=4))
            products = [builder.mul(queries, widened(repeated(address(rows, i, words, word), _SUMS))) for i in lines]
            pairs = [builder.add(*(pick(each, range(odd, 2 * LANES, 2)) for odd in (0, 1))) for each in products]
            return list(map(builder.add, sums, pairs))

        sums = _fold(builder, words, add_products, [_SUMS(None)] * HEIGHT)
        units, limits = (
            builder.load(address(query_terms, panel, _LONG(2), _LONG(i), _FLOATS), align=4) for i in (0, 1)
        )
        bits = _LONG(0)
        for index, (line, total) in enumerate(zip(lines, sums)):
            unit, offset = (repeated(address(row_terms, line, _LONG(2), _LONG(i)), _FLOATS) for i in (0, 1))
            value = builder.fsub(builder.fmul(builder.fmul(builder.sitofp(total, _FLOATS), unit), units), offset)
            near = builder.bitcast(builder.fcmp_ordered(">=", value, limits), ir.IntType(LANES))
            bits = builder.or_(bits, builder.shl(builder.zext(near, _LONG), _LONG(LANES * index)))
        return bits

    return numba.int64(rows, row_terms, numba.int64, panels, query_terms, numba.int64), generate


def _fold(builder: Any, count: Any, step: Callable[[Any, list[Any]], list[Any]], initial: list[Any]) -> list[Any]:
    """Emit `for index in range(count): values = step(index, values)`, for a count of at least 1."""
    entry, body, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    index, *values = carried = [builder.phi(value.type) for value in (_LONG(0), *initial)]
    updated = [builder.add(index, _LONG(1)), *step(index, values)]
    for value, first, later in zip(carried, (_LONG(0), *initial), updated):
        value.add_incoming(first, entry)
        value.add_incoming(later, body)
    builder.cbranch(builder.icmp_signed("<", updated[0], count), body, after)
    builder.position_at_end(after)
    return updated[1:]


def _lowest_bit(_: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(1))

    return numba.int64(numba.int64), generate


near_pairs: Any = intrinsic(_near_pairs)
lowest_bit: Any = intrinsic(_lowest_bit)

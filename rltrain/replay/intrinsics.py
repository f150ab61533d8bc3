"""LLVM operations that Numba has no name for. Each takes offsets into contiguous arrays.

Those on a tree node load its 16 children as one vector, and add in a fixed order on every processor.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

WIDTH = 16

_NODE = ir.VectorType(ir.DoubleType(), WIDTH)
_ZEROS = ir.Constant(_NODE, [0.0] * WIDTH)


def _address(context: Any, builder: Any, array_type: Any, array: Any, offset: Any, kind: Any = None) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [offset]), kind.as_pointer() if kind else cgutils.voidptr_t)


def _children(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.load(_address(context, builder, signature.args[0], arguments[0], arguments[1], _NODE), align=8)


def _shuffle(builder: Any, vector: Any, lanes: list[int]) -> Any:
    """Lane `WIDTH` is a zero."""
    return builder.shuffle_vector(vector, _ZEROS, ir.Constant(ir.VectorType(cgutils.int32_t, WIDTH), lanes))


def _fold(builder: Any, vector: Any, combine: Any) -> Any:
    for distance in (8, 4, 2, 1):
        vector = combine(vector, _shuffle(builder, vector, [lane ^ distance for lane in range(WIDTH)]))
    return builder.extract_element(vector, cgutils.int32_t(0))


def _node_sum(_typing: Any, array: Any, offset: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _fold(builder, _children(context, builder, signature, arguments), builder.fadd)

    return types.float64(array, types.intp), generate


def _node_minimum(_typing: Any, array: Any, offset: Any) -> Any:
    """The smallest child above 0, or infinity."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        children = _children(context, builder, signature, arguments)
        infinity = ir.Constant(_NODE, [float("inf")] * WIDTH)
        children = builder.select(builder.fcmp_ordered(">", children, _ZEROS), children, infinity)
        return _fold(builder, children, lambda a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))

    return types.float64(array, types.intp), generate


def _node_search(_typing: Any, array: Any, offset: Any, target: Any) -> Any:
    """The last child above 0 whose predecessors sum to at most `target`, and that sum."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def shifted(vector: Any, by: int) -> Any:
            return _shuffle(builder, vector, [lane - by if lane >= by else WIDTH for lane in range(WIDTH)])

        children = _children(context, builder, signature, arguments)
        before = shifted(children, 1)
        for distance in (1, 2, 4, 8):
            before = builder.fadd(before, shifted(before, distance))
        targets = _shuffle(builder, builder.insert_element(_ZEROS, arguments[2], cgutils.int32_t(0)), [0] * WIDTH)
        reached = builder.and_(builder.fcmp_ordered("<=", before, targets), builder.fcmp_ordered(">", children, _ZEROS))
        bits = builder.zext(builder.bitcast(reached, ir.IntType(WIDTH)), ir.IntType(64))
        child = builder.sub(ir.IntType(64)(63), builder.ctlz(bits, cgutils.false_bit))
        return context.make_tuple(builder, signature.return_type, [child, builder.extract_element(before, child)])

    return types.Tuple([types.int64, types.float64])(array, types.intp, types.float64), generate


def _prefetch(_typing: Any, array: Any, offset: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for_reading, keep_close, as_data = (cgutils.int32_t(flag) for flag in (0, 3, 1))
        address = _address(context, builder, signature.args[0], *arguments)
        builder.call(function, [address, for_reading, keep_close, as_data])

    return types.void(array, types.intp), generate


def _copy_bytes(_typing: Any, target: Any, at: Any, source: Any, start: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        to = _address(context, builder, signature.args[0], *arguments[0:2])
        origin = _address(context, builder, signature.args[2], *arguments[2:4])
        cgutils.raw_memcpy(builder, to, origin, arguments[4], 1)

    return types.void(target, types.intp, source, types.intp, types.intp), generate


node_sum: Any = intrinsic(_node_sum)
node_minimum: Any = intrinsic(_node_minimum)
node_search: Any = intrinsic(_node_search)
prefetch: Any = intrinsic(_prefetch)
copy_bytes: Any = intrinsic(_copy_bytes)

"""Compiles replay's kernels with Numba, and records calls of them, which native code can then repeat with no Python.

Code that takes a `run` touches its data only through `run(kernel, *arguments)`. With `DIRECTLY` it does the work at
once, and with a `Recording` it notes the calls. An argument that changes between two repeats must be an array.
"""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.caching import FunctionCache
from numba.extending import intrinsic

from rltrain.backends.native.calls import NativeCall
from rltrain.utils.errors import RltrainError
from rltrain.utils.trees import Array

F = TypeVar("F", bound=Callable[..., Any])
Run: TypeAlias = Callable[..., Any]
DIRECTLY: Run = operator.call

_WORD = ir.IntType(64)


class _ContextForLoading:
    """Numba's target context, less the refresh that precedes a load from the cache.

    That imports all of Numba's implementations, and SciPy, which takes a second. A compiled kernel that allocates
    nothing needs none of them, and the compiler refreshes the real context for itself.
    """

    def __init__(self, context: Any) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def refresh(self) -> None:
        pass


class _Cache(FunctionCache):
    def load_overload(self, signature: Any, context: Any) -> Any:
        """Numba numbers its files with no lock, so a job that starts beside another may find the wrong kernel in one."""
        found = super().load_overload(signature, _ContextForLoading(context))  # type: ignore[no-untyped-call]
        return found if found and found.signature.args == tuple(signature) else None


def kernel(function: F, is_for_c: bool = False) -> F:
    options: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": not is_for_c, "_nrt": False}
    compiled = numba.njit(**options)(function)
    # If Numba can write neither beside this file nor in the home folder, each process compiles for itself.
    with contextlib.suppress(RuntimeError):
        compiled._cache = _Cache(function)  # type: ignore[no-untyped-call]
    return cast(F, compiled)


class Recording:
    def __init__(self, error: Exception | None = None) -> None:
        """A call fails with `error` if its kernel raises or returns true."""
        self._calls: list[NativeCall] = []
        self._error = error or RltrainError("One of replay's kernels failed. trainer.compile=eager shows where.")

    def __call__(self, function: Any, *arguments: Any) -> None:
        self._calls.append(_call_of(function, arguments, self._error))

    def as_one(self) -> NativeCall:
        """Makes the calls in turn, until one fails."""
        table = np.array([(call.function, call.words.ctypes.data) for call in self._calls], np.int64)
        return _call_of(_make_calls, (table,), self._error, held=self._calls)


def _call_of(function: Any, arguments: tuple[Any, ...], error: Exception, held: Any = None) -> NativeCall:
    kinds = tuple(map(numba.typeof, arguments))
    compiled = _compiled(function, kinds)
    words = [compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)]
    for value in arguments:
        if isinstance(value, np.ndarray):
            words += [value.ctypes.data, value.itemsize, *value.shape, *value.strides]
        else:
            words += np.frombuffer(np.array(value).tobytes().ljust(8, b"\0"), np.int64).tolist()
    entry = _compiled(_entry, (types.CPointer(types.Tuple([compiled.signature.return_type, *kinds])),))
    address = entry.library.get_pointer_to_function(entry.fndesc.llvm_cfunc_wrapper_name)
    return NativeCall(address, np.array(words, np.int64), error, (arguments, held))


def _compiled(function: Any, kinds: tuple[Any, ...]) -> Any:
    if kinds not in function.overloads:
        function.compile(kinds)
    return function.overloads[kinds]


def _call_from_words(_typing: Any, pointer: Any) -> Any:
    """The pointer's type names the kernel's result and arguments. What it points at is the words of a `Recording`."""
    result, *kinds = pointer.dtype.types

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first, places = builder.bitcast(arguments[0], _WORD.as_pointer()), itertools.count()

        def next_word(kind: Any = _WORD) -> Any:
            return builder.bitcast(builder.gep(first, [_WORD(next(places))]), kind.as_pointer())

        def next_value(kind: Any) -> Any:
            if not isinstance(kind, types.Array):
                return context.unpack_value(builder, kind, next_word(context.get_data_type(kind)))
            array = context.make_array(kind)(context, builder)
            data, itemsize = builder.load(next_word(array.data.type)), builder.load(next_word())
            shape, strides = ([builder.load(next_word()) for _ in range(kind.ndim)] for _ in range(2))
            context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=itemsize, meminfo=None)
            return array._getvalue()

        function = builder.load(next_word(context.call_conv.get_function_type(result, kinds).as_pointer()))
        status, value = context.call_conv.call_function(builder, function, result, kinds, list(map(next_value, kinds)))
        failed = builder.select(status.is_error, status.is_error, value) if result == types.boolean else status.is_error
        return builder.zext(failed, ir.IntType(8))

    return types.uint8(pointer), generate


def _call_at(_typing: Any, function: Any, words: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(8), [_WORD])
        return builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), arguments[1:])

    return types.uint8(types.int64, types.int64), generate


call_from_words: Any = intrinsic(_call_from_words)
call_at: Any = intrinsic(_call_at)


@functools.partial(kernel, is_for_c=True)
def _entry(words: Any) -> Any:
    return call_from_words(words)


@kernel
def _make_calls(table: Array) -> bool:
    for row in range(len(table)):  # noqa: SIM110
        if call_at(table[row, 0], table[row, 1]):
            return True
    return False

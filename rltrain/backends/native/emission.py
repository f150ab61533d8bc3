"""A nest as the body of a C++ function. It holds no address, so every nest of one form shares that function."""

import itertools
from collections.abc import Container

import torch

from rltrain.backends.native.formulas import C_TYPES
from rltrain.backends.native.fusion import Nest
from rltrain.backends.native.operations import Access, Statement

_VECTOR, _LONGEST_ROW, _LONG_NEST = 16, 512, 8
_FOLDS = {"{total} +": "Sum", "larger(": "Largest", "smaller(": "Smallest"}
"""By how a reduction's formula begins."""


class Emission:
    """With several `parts`, the kernel does that share of the outermost loop."""

    def __init__(self, nest: Nest, discarded: Container[int], parts: int, is_cpp: bool = True) -> None:
        """Nothing is stored in the `discarded` storages, since nothing loads from them."""
        self._spans = [1, *nest.spans]
        self._lengths = [outer // inner for inner, outer in itertools.pairwise(self._spans)] or [1]
        self._lengths[-1] //= parts
        self._is_cpp = is_cpp
        self._accumulated = {statement.target for statement in nest.statements if statement.kind != "store"}
        self._has_rows = is_cpp and _VECTOR <= self._lengths[0] <= _LONGEST_ROW
        """Whether the innermost loop may keep a value's whole row on the stack."""
        self._is_long = len(nest.statements) >= _LONG_NEST
        self.pointers: list[Access] = []
        self._values: dict[Access, str] = {}
        self._names = (f"v{number}" for number in itertools.count())
        self._first: list[str] = []
        self._before: list[str] = []
        self._inner: list[str] = []
        self._after: list[str] = []
        self._sums: list[str] = []
        self._is_vector_safe = True
        for statement in nest.statements:
            self._add(statement)
        for access in dict.fromkeys(statement.target for statement in nest.statements if statement.kind == "store"):
            if access.storage not in discarded:
                self._store(access)

    def kernel(self) -> str:
        """Exports `kernel_@`, which takes an array of the pointers and says whether an index was out of range."""
        # Without permission to reorder a sum, the compiler would add one number at a time.
        may_reorder = self._sums and self._is_vector_safe and self._lengths[0] >= _VECTOR
        pragma = [f"#pragma omp simd reduction(+: {', '.join(self._sums)})"] if may_reorder else []
        body, types = "\n".join(self.lines(*pragma)), list(map(self._stored_type, self.pointers))
        parameters = ", ".join(f"{kind}* __restrict p{i}" for i, kind in enumerate(types))
        arguments = ", ".join(f"({kind}*)pointers[{i}]" for i, kind in enumerate(types))
        return (
            f"static bool nest_@({parameters}) {{\nbool failed = false;\n{body}\nreturn failed;\n}}\n"
            f"EXPORT bool kernel_@(const long long* pointers) {{ return nest_@({arguments}); }}\n"
        )

    def lines(self, *pragmas: str) -> list[str]:
        """The loops, which name the pointers `p0`, `p1` and so on. `pragmas` go before the innermost one."""
        innermost, *outer = map(self._loop, range(len(self._lengths)))
        inside = [*self._before, *pragmas, innermost, *self._inner, "}", *self._after]
        return [*self._first, *outer[::-1], *inside, *["}"] * len(outer)]

    def part_bytes(self, access: Access) -> int:
        """How far apart the parts begin."""
        return self._lengths[-1] * access.stride_over(self._spans[-2:][0]) * access.dtype.itemsize

    def _add(self, statement: Statement) -> None:
        target, sources = statement.target, [self._load(source) for source in statement.reads]
        self._is_vector_safe &= not any(access.is_indirect for access in (target, *statement.reads))
        if statement.kind == "store":
            self._values[target] = self._define(C_TYPES[target.dtype], statement.formula.format(*sources))
        elif statement.kind == "scatter":
            self._inner.append(statement.formula.format(*sources, target=self._element(target)) + ";")
        else:
            self._reduce(statement, sources[0])

    def _reduce(self, statement: Statement, source: str) -> None:
        target, formula = statement.target, statement.formula
        element = total = self._element(target)
        count = 1 + sum((length - 1) * stride for length, stride in target.loops)
        self._first.append(f"for (long i = 0; i < {count}; i++) {self._pointer(target)}[i] = {statement.initial};")
        way = next((way for start, way in _FOLDS.items() if formula.startswith(start)), None)
        if way and self._has_rows and target.dtype is torch.float32 and not target.stride_over(1):
            # A compiler's own vectorised reductions keep their totals in memory, and add up the lanes one by one.
            row = self._row("float")
            self._inner.append(f"{row}[i0] = {source};")
            folded = f"folded<{way}, {self._lengths[0]}, 1>({row})[0]"
            self._after.append(f"{element} = {formula.format(folded, total=element)};")
            return
        if not target.stride_over(1):
            total = next(self._names)
            self._before.append(f"{C_TYPES[target.dtype]} {total} = {statement.initial};")
            self._after.append(f"{element} = {formula.format(total, total=element)};")
            if formula.startswith("{total} +") and target.dtype.is_floating_point:
                self._sums.append(total)
            else:
                self._is_vector_safe = False
        self._inner.append(f"{total} = {formula.format(source, total=total)};")

    def _load(self, access: Access) -> str:
        if access.is_indirect:
            return self._element(access)
        if access not in self._values:
            self._values[access] = self._loaded(access)
        return self._values[access]

    def _loaded(self, access: Access) -> str:
        if not self._is_widened(access):
            return self._define(self._stored_type(access), self._element(access))
        row = self._row("int")
        self._before.append(f"{self._loop(0)} {row}[i0] = {self._element(access)}; }}")
        return self._define("int", f"{row}[i0]")

    def _store(self, access: Access) -> None:
        place = self._element(access)
        if self._is_widened(access):
            row = self._row("int")
            self._after.append(f"{self._loop(0)} {place} = {row}[i0]; }}")
            place = f"{row}[i0]"
        self._inner.append(f"{place} = {self._values[access]};")

    def _is_widened(self, access: Access) -> bool:
        """A loop with bytes in it is unrolled until they fill a vector, which makes a long one slow to compile."""
        return self._has_rows and self._is_long and access.dtype is torch.bool and access.stride_over(1) > 0

    def _row(self, kind: str) -> str:
        name = next(self._names)
        self._before.append(f"alignas(64) {kind} {name}[{self._lengths[0]}];")
        return name

    def _loop(self, depth: int) -> str:
        return f"for (long i{depth} = 0; i{depth} < {self._lengths[depth]}; i{depth}++) {{"

    def _define(self, kind: str, expression: str) -> str:
        name = next(self._names)
        self._inner.append(f"const {kind} {name} = {expression};")
        return name

    def _stored_type(self, access: Access) -> str:
        # GCC vectorises loads and stores of bytes, but not of booleans. A sum of bytes would not stop at 1.
        is_byte = self._is_cpp and access.dtype is torch.bool and access not in self._accumulated
        return C_TYPES[torch.uint8 if is_byte else access.dtype]

    def _pointer(self, access: Access) -> str:
        if access not in self.pointers:
            self.pointers.append(access)
        return f"p{self.pointers.index(access)}"

    def _element(self, access: Access) -> str:
        strides = enumerate(access.stride_over(span) for span in self._spans[:-1])
        return f"{self._pointer(access)}[{' + '.join(f'i{d} * {stride}' for d, stride in strides if stride) or 0}]"

"""A trace as one C function with its constants, whose intermediate results are all on the stack."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rltrain.backends.c99.dialect import PRELUDE, constant_array, helpers_of, in_c, type_name
from rltrain.backends.c99.folding import fold_constants
from rltrain.backends.c99.lowering import CompleteLowering, UnsupportedOperationError
from rltrain.backends.native.emission import Emission
from rltrain.backends.native.formulas import C_TYPES
from rltrain.backends.native.fusion import Nest, fuse
from rltrain.backends.native.operations import Access, Statement, storage_of
from rltrain.backends.steps import UntraceableError
from rltrain.backends.tracing import Trace, draws_at_random

# Bounds on what a compiler adds, in bytes. `benchmarks/c_export.py` compares them with real builds.
_CODE_PER_LINE, _CODE_PER_FUNCTION = 30, 150
_STACK_PER_LINE, _STACK_FOR_FRAMES = 12, 640
_ALIGNMENT = 32


@dataclass(frozen=True)
class Source:
    text: str
    constant_bytes: int
    code_bytes: int
    """At most, when it is optimised with `-Os` or `-O2`."""
    stack_bytes: int
    """At most, at any level of optimisation. Neither bound allows for wide vectors, as with `-march=native`."""


def as_c(trace: Trace, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> Source:
    """Defines `static bool compute(inputs..., outputs...)`, which says whether an index was out of range.

    Raises `UnsupportedOperationError` or `UntraceableError`.
    """
    for node in filter(draws_at_random, trace.calls):
        raise UnsupportedOperationError(node.target, ())
    lowered = CompleteLowering(fold_constants(trace, list(inputs.values())))
    statements = [in_c(operation) for operation in lowered.operations if isinstance(operation, Statement)]
    if {s.target.storage for s in statements} - {*lowered.temporaries, *map(storage_of, outputs.values())}:
        raise UntraceableError("it writes to a tensor that it keeps between calls")
    nests = [stage for stage in fuse(statements, lowered.temporaries) if isinstance(stage, Nest)]
    discarded = lowered.temporaries.keys() - {access.storage for nest in nests for access in nest.reads}
    emissions = [Emission(nest, discarded, parts=1, is_cpp=False) for nest in nests]
    memory = _Memory({**inputs, **outputs}, lowered, [emission.pointers for emission in emissions])
    functions: dict[str, str] = {}
    calls = []
    for nest, emission in zip(nests, emissions, strict=True):
        name = functions.setdefault(function := _function(nest, emission), f"loops_{len(functions)}")
        arguments = [*map(memory.address, emission.pointers), *(["&failed"] if "failed" in function else [])]
        calls.append(f"{name}({', '.join(arguments)});")
    parameters = [_pointer(t.dtype, name, name in inputs) for name, t in {**inputs, **outputs}.items()]
    arrays = [f"{C_TYPES[dtype]} work_{type_name(dtype)}[{size}];" for dtype, size in memory.work.items()]
    body = _indented([*arrays, "bool failed = false;", *calls, "return failed;"])
    code = [f"LOOPS {name}{function}" for function, name in functions.items()]
    code = [*helpers_of("".join(code)), *code, f"static bool compute({', '.join(parameters)}) {{\n{body}\n}}"]
    constants = [constant_array(name, values) for name, values in memory.constants.items()]
    work_bytes = _aligned(size * dtype.itemsize for dtype, size in memory.work.items())
    return Source(
        "\n\n".join([PRELUDE, *constants, *code]),
        constant_bytes=_aligned(values.nbytes for values in memory.constants.values()),
        code_bytes=sum(_CODE_PER_FUNCTION + _CODE_PER_LINE * function.count("\n") for function in code),
        stack_bytes=work_bytes + _STACK_FOR_FRAMES + _STACK_PER_LINE * max(text.count("\n") for text in functions),
    )


class _Memory:
    """Puts each storage in an argument, in a constant array, or in the work array of its type."""

    def __init__(
        self, arguments: Mapping[str, Tensor], lowered: CompleteLowering, uses: Sequence[list[Access]]
    ) -> None:
        """`uses` has what each nest accesses."""
        self.constants: dict[str, Tensor] = {}
        self.work: defaultdict[torch.dtype, int] = defaultdict(int)
        """The length of each work array."""
        self._places = {storage_of(tensor): (name, 0) for name, tensor in arguments.items()}
        self._names: dict[tuple[torch.dtype, bytes], str] = {}
        fixed = {storage_of(tensor): tensor for tensor in lowered.fixed}
        last_use = {access.storage: position for position, accesses in enumerate(uses) for access in accesses}
        live: defaultdict[torch.dtype, dict[int, tuple[int, int]]] = defaultdict(dict)
        for position, accesses in enumerate(uses):
            for access in (access for access in accesses if access.storage not in self._places):
                storage, dtype = access.storage, access.dtype
                if storage in fixed:
                    self._places[storage] = self._constant(fixed[storage]), 0
                    continue
                live[dtype] = {other: span for other, span in live[dtype].items() if last_use[other] >= position}
                start, end = live[dtype][storage] = _first_fit(
                    live[dtype].values(), lowered.temporaries[storage] // dtype.itemsize
                )
                self._places[storage], self.work[dtype] = (
                    (f"work_{type_name(dtype)}", start),
                    max(self.work[dtype], end),
                )

    def address(self, access: Access) -> str:
        name, start = self._places[access.storage]
        start += access.offset // access.dtype.itemsize
        return f"{name} + {start}" if start else name

    def _constant(self, tensor: Tensor) -> str:
        """Equal constants share an array, as do the weights of a layer that is applied several times."""
        values = tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0)
        name = self._names.setdefault((values.dtype, values.numpy().tobytes()), f"constant_{len(self._names)}")
        self.constants[name] = values
        return name


def _first_fit(taken: Iterable[tuple[int, int]], length: int) -> tuple[int, int]:
    start = 0
    for first, end in sorted(taken):
        if start + length <= first:
            break
        start = end
    return start, start + length


def _function(nest: Nest, emission: Emission) -> str:
    """Its parameters and body. Nests of the same form give the same text, and so share a function."""
    lines, written = emission.lines(), set(nest.writes)
    # A value may go unread, as the contents of a tensor that is being filled do, and C would warn of that.
    uses = Counter(re.findall(r"\bv\d+\b", "\n".join(lines)))
    lines = [
        re.sub(r"^const .*? (v\d+) = .*", lambda m: m[0] + f" (void){m[1]};" * (uses[m[1]] == 1), x) for x in lines
    ]
    parameters = [_pointer(a.dtype, f"restrict p{i}", a not in written) for i, a in enumerate(emission.pointers)]
    parameters += ["bool *failed"] if any("failed" in line for line in lines) else []
    return f"({', '.join(parameters)}) {{\n{_indented(lines)}\n}}"


def _pointer(dtype: torch.dtype, name: str, is_const: bool) -> str:
    return f"{'const ' * is_const}{C_TYPES[dtype]} *{name}"


def _indented(lines: Iterable[str]) -> str:
    depth, result = 1, []
    for line in lines:
        depth -= line == "}"
        result.append("    " * depth + line)
        depth += line.endswith("{")
    return "\n".join(result)


def _aligned(sizes: Iterable[int]) -> int:
    return sum(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)

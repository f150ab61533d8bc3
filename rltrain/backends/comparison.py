"""Compares one call of a fast program with an eager call on the same inputs.

No fixed tolerance separates rounding from error: one ReLU at its kink, or one near tie in an argmax, can move a
gradient by a tenth. So a larger difference is allowed only if eager's own results move as far when its inputs are
perturbed by a little more than rounding.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rltrain.backends.probes import Probe
from rltrain.backends.steps import Program, Step, Twins
from rltrain.backends.torch_settings import own_torch_settings
from rltrain.utils.errors import describe
from rltrain.utils.trees import leaves, walk

if TYPE_CHECKING:
    from rltrain.backends.tracing import Trace

_TOLERANCE = 1e-3
"""Relative to each tensor's own norm, so that a small layer counts as much as a large one."""
_PERTURBATION, _PERTURBED_PAIRS = 1e-5, 8
_CANCELLED = 1e-5
"""A gradient that is this much smaller than the largest may be a sum that cancels, as for a bias before batch norm."""


@dataclass(frozen=True)
class _Result:
    name: str
    value: Tensor
    start: Tensor | None = None
    """The earlier value of a tensor that is updated, such as the weights. It is the change that is compared."""

    @functools.cached_property
    def change(self) -> Tensor:
        if not _is_inexact(self.value):
            return self.value
        wide = self.value.to(torch.complex128 if self.value.is_complex() else torch.float64)
        return wide if self.start is None else wide - self.start.nan_to_num(0, 0, 0)


class Comparison:
    """`fast` does what the `steps` do in turn, and was made from their `traces`."""

    def __init__(
        self, fast: Program, steps: Sequence[Step], traces: Sequence["Trace"], is_learning: bool, device: torch.device
    ) -> None:
        self._fast, self._steps, self._traces, self._is_learning = fast, steps, traces, is_learning
        self._probed = [tensor for trace in traces for tensor in trace.probed]
        self._inputs = {id(tensor) for step in steps for tensor in leaves(step.inputs)}
        self._tensors = {id(tensor): tensor for step in steps for tensor in leaves((step.inputs, step.outputs))}
        self._names = {id(t): ".".join(map(str, path)) for step in steps for path, t in walk(step.outputs)}
        self._backend: Any = torch.get_device_module(device)
        # The generators are shared with other threads, so only a function that draws from them may rewind them.
        is_random, is_on_gpu = any(trace.is_random for trace in traces), device.type == "cuda"
        self._generators: list[Any] = [torch, *[self._backend] * is_on_gpu] * is_random
        dtypes = {dtype for trace in traces for dtype in trace.dtypes if dtype.is_floating_point}
        if is_on_gpu and (torch.backends.cuda.matmul.allow_tf32 or torch.backends.cudnn.allow_tf32):
            # TF32 has float16's precision.
            dtypes.add(torch.float16)
        self._epsilon = max((torch.finfo(dtype).eps for dtype in dtypes), default=0.0)

    @functools.cached_property
    def fingerprint(self) -> str:
        return " ".join(trace.fingerprint() for trace in self._traces)

    @own_torch_settings()
    def mismatch(self, applies: bool) -> str | None:
        """What differs, if anything. If nothing does and it `applies`, this was an ordinary call of the fast program.

        Otherwise every tensor and generator is left as it was.
        """
        self._backend.synchronize()
        before, rewind = self._snapshot()
        try:
            self._fast()
            failure = None
        except Exception as error:
            failure = f"it raised {describe(error).splitlines()[0]}"
        after, redo = self._snapshot()
        rewind()
        try:
            # If eager raises too, its error is the one to show.
            eager = self._run_eagerly(before)
            problem = failure or self._difference(eager, before, after)
        finally:
            rewind()
        if applies and not problem:
            redo()
        self._backend.synchronize()
        return problem

    def _snapshot(self) -> tuple[Twins, Callable[[], None]]:
        """Copies of the tensors, and a function that goes back to this moment."""
        copies = {key: tensor.clone() for key, tensor in self._tensors.items()}
        states = [generator.get_rng_state() for generator in self._generators]

        def restore() -> None:
            for key, tensor in self._tensors.items():
                if not torch.equal(tensor, copies[key]):
                    tensor.copy_(copies[key])
            for generator, state in zip(self._generators, states, strict=True):
                generator.set_rng_state(state)

        return copies, restore

    def _difference(self, eager: list[_Result], before: Twins, after: Twins) -> str | None:
        fast = self._results(self._probed, before, after)
        if [result.value.shape for result in fast] != [result.value.shape for result in eager]:
            return "it runs other operations"
        gaps, allowed = {}, {}
        for n, (got, expected) in enumerate(zip(fast, eager, strict=True)):
            if (differs := got.value != expected.value).any():
                gap, allowed[n] = _distance(got.change, expected.change), self._rounding(expected, differs)
                if gap > allowed[n]:
                    gaps[n] = gap
        gradients = eager[: len(self._probed)] if gaps and self._is_learning else []
        cancelled = _CANCELLED * max((_norm(result.value) for result in gradients), default=0.0)
        perturbed = self._perturbed_results(before)
        while gaps and (other := next(perturbed, None)) is not None:
            for n in list(gaps):
                spread = _distance(other[n].change, eager[n].change)
                is_noise = n < len(gradients) and gaps[n] <= cancelled and 10 * spread >= _norm(eager[n].value)
                if is_noise or gaps[n] <= allowed[n] + 2 * spread:
                    del gaps[n]
        for n, gap in gaps.items():
            size = _norm(eager[n].change)
            return f"{eager[n].name} differs" + (f" by {gap / size:.1%}" if size and math.isfinite(gap) else "")
        return None

    def _rounding(self, result: _Result, differs: Tensor) -> float:
        """The allowed difference. Equal elements are left out, since they may be huge, as an illegal action's score is."""
        if not _is_inexact(result.value):
            return 0.0
        size = _norm(result.value * differs)
        change = size if result.start is None else _norm(result.change * differs)
        return max(_TOLERANCE, self._epsilon) * change + 4 * torch.finfo(result.value.dtype).eps * size

    def _run_eagerly(self, before: Twins) -> list[_Result]:
        """On copies. It goes on from the fast program's gradients, since Adam magnifies the rounding of one near 0."""
        copies, probed = {key: tensor.clone() for key, tensor in before.items()}, list[Tensor]()
        states = [generator.get_rng_state() for generator in self._generators]

        def visit(value: Tensor) -> Tensor:
            fast = self._probed[len(probed) :][:1]
            probed.append(value.detach().clone())
            return fast[0].clone() if fast and fast[0].shape == value.shape else value

        for step in self._steps:
            step.moved(copies, copies).run_eagerly(Probe(visit, self._is_learning))
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_rng_state(state)
        return self._results(probed, before, copies)

    def _results(self, probed: list[Tensor], before: Twins, after: Twins) -> list[_Result]:
        noun = "a gradient" if self._is_learning else "the input of an argmax"
        results = [_Result(f"{noun} of shape {list(value.shape)}", value) for value in probed]
        for key, name in self._names.items():
            start = before[key] if key in self._inputs else None
            results.append(_Result(f"its output {name}".strip(), after[key], start))
        return results

    def _perturbed_results(self, before: Twins) -> Iterator[list[_Result]]:
        """Each perturbation is also taken in reverse, so one of the two crosses any kink that lies within rounding."""
        size = max(_PERTURBATION, self._epsilon / 4)
        for seed, sign in itertools.product(range(_PERTURBED_PAIRS), (1, -1)):
            random = torch.Generator().manual_seed(seed)
            try:
                yield self._run_eagerly({key: _perturbed(t, sign * size, random) for key, t in before.items()})
            except Exception:
                # The perturbed input is outside the function's domain.
                continue


def _perturbed(tensor: Tensor, size: float, random: torch.Generator) -> Tensor:
    """Whole numbers stay as they are, since they may be flags, counts or indices."""
    if tensor.dtype != torch.float32:
        return tensor
    factors = 1 + size * torch.randn(tensor.shape, generator=random).to(tensor.device)
    return tensor.where(tensor == tensor.round(), tensor * factors)


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _norm(tensor: Tensor) -> float:
    """Of the finite elements. Integers have no scale."""
    if not _is_inexact(tensor):
        return 0.0
    # In the tensor's own dtype this is much quicker, but squares may overflow or vanish.
    if 1e-3 < (norm := float(torch.linalg.vector_norm(tensor))) < math.inf:
        return norm
    return float(torch.linalg.vector_norm(tensor.abs().double().nan_to_num(0, 0, 0)))


def _distance(first: Tensor, second: Tensor) -> float:
    if not _is_inexact(first):
        return math.sqrt((first != second).sum())
    if math.isfinite(distance := float(torch.linalg.vector_norm(first - second))):
        return distance
    return _norm(first - second) if torch.equal(first.isfinite(), second.isfinite()) else math.inf

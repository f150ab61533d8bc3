"""Seeded random programs, compiled and against eager. `-m slow` runs many more seeds."""

import contextlib
import math
import random
import warnings

import pytest
import torch
from torch.nn import functional as F

from rltrain.backends.native import libraries, program
from rltrain.backends.native.formulas import C_TYPES
from rltrain.backends.tracing import trace

pytestmark = pytest.mark.skipif(not libraries.has_compiler(), reason="there is no C++ compiler")

FOREIGN = [torch.float16, torch.bfloat16, torch.complex64, torch.uint16]
DTYPES = [*C_TYPES, torch.float32, torch.float32, torch.float64, torch.int64]
SCALARS = [0, 1, -1, 2, 3, True, 0.5, -2.5, 300, -129, 2**31, 2**40, -(2**63), 2**63, 1e30, 1e300, math.inf, math.nan]


def seeds(quick, more):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, more))]


def steps(text):
    """Each is an expression of the tensors `a` and `b`, the number `s`, the dtype `t` and the axis `d`."""
    return [step.strip() for step in text.replace("\n", ";").split(";") if step.strip()]


def evaluate(step, **names):
    return eval(step, {"torch": torch, "F": F, **names})


def shuffled(inputs):
    return [x.flatten().roll(1).view(x.shape) for x in inputs]


def results_of_both(functions, inputs):
    """Each function's results, compiled and eager. They share one build, which is traced on other values."""
    buffers = list(map(shuffled, inputs))

    def everything(given):
        return [[y.detach() for y in function(*own)] for function, own in zip(functions, given, strict=True)]

    expected = everything(inputs)
    outputs = [[torch.empty(y.shape, dtype=y.dtype) for y in own] for own in expected]

    def writes():
        return [pair for own in zip(outputs, everything(buffers), strict=True) for pair in zip(*own, strict=True)]

    run = program.compile_trace("the test", trace(writes), {})
    # The second call finds what the first left in the arena.
    run()
    torch._foreach_copy_([x for own in buffers for x in own], [x for own in inputs for x in own])
    run()
    return zip(outputs, expected, strict=True)


@contextlib.contextmanager
def unless_torch_refuses():
    with contextlib.suppress(RuntimeError, TypeError, IndexError, ValueError, OverflowError):
        yield


@pytest.fixture(autouse=True)
def _no_warnings():
    with warnings.catch_warnings(action="ignore"):
        yield


def extremes(dtype):
    if dtype.is_floating_point or dtype.is_complex:
        largest = torch.finfo(dtype).max
        numbers = [
            0,
            -0.0,
            1,
            -1,
            0.5,
            -2.5,
            300,
            2**31,
            -(2**31),
            2**63,
            1e-40,
            largest,
            math.inf,
            -math.inf,
            math.nan,
        ]
        return torch.tensor(numbers, dtype=torch.float64).to(dtype)
    low, high = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return torch.tensor([0, 0, 1, -1, 2, -3, 7, 63, 64, 100, 2**24 + 1, low, low + 1, high - 1, high]).to(dtype)


OPERATIONS = steps("""
    a + b; a - b; a * b; a / b; a + s; s - a; a * s; a / s; s / a; -a; a.abs(); a.sign(); a.floor(); a.add(b, alpha=2)
    a * 6364136223846793005 < 0; a + 1 > a; a.abs() < 0; -a < 0; a * 2 > b; a ** 2; a ** 3; a ** 0.5; a ** s
    a == b; a != b; a < b; a <= b; a > b; a >= b; a == s; a < s; a >= s; a > b[0, 6]; a * b[0, 9]; a.isnan()
    a & b; a | b; a ^ b; ~a; a & s; a << b; a >> b; a.logical_and(b); a.logical_or(b[0, 10]); a.logical_not()
    a // b.masked_fill(b.abs() <= 1, 3); a % b.masked_fill(b.abs() <= 1, 3); a.round(); a.trunc(); a.ceil()
    a.to(t); a.long(); a.int(); a.byte(); a.bool(); a.float().double(); a.clone().copy_(b); a.view(t)
    a.clone().add_(b); a.clone().sub_(b); a.clone().mul_(b); a.clone().div_(b); a.clone().lt_(b); a.clone().fill_(s)
    a.clone().logical_and_(b); a.clone().clamp_(min=b); a.clone().fill_(b[0, 5]); torch.full_like(a, s)
    a.maximum(b); a.minimum(b); a.clamp(s); a.clamp(max=s); a.clamp(1, s); a.clamp(b, b.t()); a.clamp_min(b)
    a.clamp_max(s); a.relu(); F.hardshrink(a, 1); a.nan_to_num(); a.nan_to_num(s); a.where(a > b, b); a.where(b > 0, s)
    a.masked_fill(b > 0, s); torch.cat([a, b], d); torch.stack([a, b], d); a.addcmul(b.sign(), b.sign(), value=2)
    a.exp(); a.expm1(); a.log(); a.log1p(); a.tanh(); a.sqrt(); a.rsqrt(); a.reciprocal(); a.sigmoid()
    F.softplus(a); F.elu(a); F.silu(a); F.huber_loss(a, b, reduction="none"); a.clamp(-9, 9).lerp(b, -1.0)
    torch.stack([a, b]).amax(0); torch.stack([a, b], 2).amin(2); torch.stack([a, b, a]).argmax(0); a.argmax(d)
    torch.stack([a, b]).sum(0); torch.stack([a, b]).sum(0, dtype=t); a.any(d); b.all(d); a.amax(); a.argmin(d)
    torch.stack([a, b]).softmax(0); torch.stack([a, b], 2).log_softmax(2); torch.stack([a, b]).mean(0)
""")


@pytest.mark.parametrize("seed", seeds(1, 40))
def test_each_operation_on_extreme_values_of_any_dtype(seed):
    draw, cases = random.Random(seed), []
    for step in OPERATIONS:
        for _ in range(20):
            first, other, t = draw.choices(DTYPES * 2 + FOREIGN, k=3)
            a, b = extremes(first)[:, None], extremes(draw.choice([first, other]))
            pair = [x.contiguous() for x in torch.broadcast_tensors(a, b)]
            names = {"s": draw.choice(SCALARS), "t": t, "d": draw.choice([0, -1])}
            with unless_torch_refuses():
                if not (step == "a.view(t)" and t is torch.bool) and evaluate(step, a=pair[0], b=pair[1], **names).ndim:
                    cases.append((step, names, pair))
                    break
    assert len(cases) > 0.9 * len(OPERATIONS)
    functions = [lambda a, b, case=case: [evaluate(case[0], a=a, b=b, **case[1])] for case in cases]
    wrong = []
    for case, ([output], [expected]) in zip(cases, results_of_both(functions, [c[2] for c in cases]), strict=True):
        rtol = 1e-6 if output.dtype is torch.float32 else 1e-14 if output.dtype is torch.float64 else 0
        try:
            torch.testing.assert_close(output, expected, rtol=rtol, atol=rtol * 1e-31, equal_nan=True)
        except AssertionError as error:
            wrong.append(f"{case[0]} of {[x.dtype for x in case[2]]} with {case[1]}: {error}")
    assert not wrong, "\n".join(wrong)


# On small multiples of 1/4 these do not round, so their results must be equal and may decide ties in later steps.
EXACT = steps("""
    a + b; a - b; a * b; a * s; s - a; -a; a.abs(); a.sign(); a.floor(); a ** 2; a.addcmul(b, b); a.lerp(b, 0.5)
    a.maximum(b); a.minimum(b); a.clamp(-1, 1); a.clamp(min=b); a.relu(); a.where(a > b, b); a.masked_fill(b == 0, s)
    a <= b; a != s; a.isnan(); a.nan_to_num(1, 2, 3); a.to(t); a.to(t) + b; a.float(); a.clone(); a.detach(); a % 3
    a.sum(d); a.sum(d, keepdim=True); a.sum(); a.amax(d); a.amin(d, True); a.max(d).values; a.argmax(d); a.any(d)
    a @ b; a @ a.mT; a.mT @ b; F.linear(a, b, b[..., 0]); a.cumsum(d); a.sort(dim=d, stable=True).values; a.flip(d)
    a.transpose(0, d); a.mT; a.flatten(); a.reshape(-1, 6); a.reshape(2, -1, 3); a.unsqueeze(d); a.select(d, -1)
    a[1:]; a[..., ::2]; a[..., :1]; a[:0]; a.expand(2, *a.shape); a.diagonal(); a.unfold(d, 2, 1); a.chunk(2, d)[-1]
    torch.cat([a, b], d); torch.cat([a, a[:0], b]); torch.stack([a, b], d); a.repeat(2, 1); F.pad(a, (1, 2)); a.roll(1, d)
    a.gather(d, b.argmax(d, True)); a.gather(d, (a > 0).long()); a[(b > 0).long().flatten()[:5] - 1]
    a.index_select(d, (b > 0).int().flatten()[:4]); a.scatter_add(d, (b > 0).long(), a); a[:, (b > 0).long().flatten()[:3]]
    a.index_add(0, (a > 0).long().reshape(len(a), -1)[:, 0], a, alpha=s); a.scatter(d, a.argmax(d, True), s)
    a.add_(b); a.mul_(s); a.copy_(b); a.clamp_(-1, 2); a.relu_(); a[0].zero_(); a[..., 1].fill_(s); a.mT.sub_(b)
    a[..., 1:].copy_(a[..., :-1]); a[..., 1:].add_(a[..., :-1]); a.sub_(a[..., :1]); a.unfold(d, 2, 1).add_(1)
    a.masked_fill_(b > 0, s); a.clone().t_(); a.clone().unsqueeze_(d); torch.zeros_like(a); a.view(torch.int32)
    torch.complex(a, a + 1) * b; a.conj(); a.conj() * b; a.real; a.imag; a.conj().imag; torch.view_as_real(a)
""")
# These round, so nothing is computed from their results.
ROUNDED = steps("""
    a / (b + 0); a.exp(); a.tanh(); a.sigmoid(); a.abs().log(); a.abs().log1p(); a.abs().sqrt(); a.mean(d); a.sin()
    a.softmax(d); a.log_softmax(d); F.softplus(a, 2, 3); F.silu(a); F.elu(a, 0.5); F.selu(a); F.huber_loss(a, b)
    F.layer_norm(a, a.shape[-1:], eps=0.1); F.layer_norm(a, a.shape[-1:], b[0], b[-1], 0.1); a.logsumexp(d)
""")


class RandomProgram:
    """Returns every value that it works out, as later writes in place have left it, and its inputs' gradients."""

    def __init__(self, draw, length):
        self.lines, rows, columns = [], *draw.choices([2, 3, 6, 18, 33], k=2)
        shapes = [(rows, columns), *draw.choices([(rows, columns), (columns, rows), (rows, 1), (columns,), ()], k=2)]
        dtypes = [draw.choice([torch.float32] * 3 + [torch.float64]), *draw.choices([torch.float32] * 8 + DTYPES, k=2)]
        numbers = [-2, -1, -0.5, 0, 0, 0.5, 1, 1, 2] * 5 + draw.choice([[], [], [math.inf, -math.inf, math.nan]])
        self.inputs = [
            torch.tensor(draw.choices(numbers if dtype.is_floating_point else [0, 1, 2], k=math.prod(shape)))
            .view(shape)
            .to(dtype)
            for shape, dtype in zip(shapes, dtypes, strict=True)
        ]
        for _ in range(50 * length):
            is_exact = len(self.lines) < length - 2
            a, b = draw.choices(range(min(len(self.lines), length - 2) + 3), k=2)
            names = {
                "s": draw.choice([2, -1, 0.5, 0]),
                "t": draw.choice(DTYPES + FOREIGN),
                "d": draw.choice([0, 1, -1]),
            }
            self.lines.append((draw.choice(EXACT if is_exact else ROUNDED), a, b, names))
            if not self._is_sound(is_exact):
                self.lines.pop()
            if len(self.lines) == length:
                return
        pytest.fail(f"No step could be added to:\n{self}")

    def _is_sound(self, is_exact):
        with unless_torch_refuses():
            # An index must be in range for the values that it is traced on too.
            self(*shuffled(self.inputs))
            values = self(*self.inputs)[: len(self.lines) + 3]
            parts = [torch.view_as_real(y.detach().to(torch.complex128).resolve_conj()) for y in values]
            finite = torch.cat([part[part.isfinite()] for part in parts[-1 - len(parts) * is_exact :]])
            is_small = values[-1].numel() < 3000 and bool((finite.abs() < 200).all())
            return is_small and not (is_exact and (finite * 4).frac().any())
        return False

    def __call__(self, *inputs):
        leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
        values = [x.clone() for x in leaves]
        for step, a, b, names in self.lines:
            values.append(evaluate(step, a=values[a], b=values[b], **names))
        ends = [y for y in values if y.requires_grad]
        weights = [(torch.arange(y.numel()) % 3 - 0.5).view(y.shape).to(y.dtype) for y in ends]
        wanted = [x for x in leaves if x.requires_grad]
        return [*values, *torch.autograd.grad(ends, wanted, weights, materialize_grads=True)]

    def __str__(self):
        lines = [f"{n}: {step} with a={a}, b={b}, {names}" for n, (step, a, b, names) in enumerate(self.lines, 3)]
        return "\n".join([str([(x.dtype, x.shape) for x in self.inputs]), *lines])


@pytest.mark.parametrize("seed", seeds(1, 60))
def test_random_programs_give_eagers_outputs_and_gradients(seed):
    draw, length = random.Random(seed), 10
    programs = [RandomProgram(draw, length) for _ in range(8)]
    for made, (outputs, expected) in zip(
        programs, results_of_both(programs, [p.inputs for p in programs]), strict=True
    ):
        has_halves = any(y.dtype in (torch.float16, torch.bfloat16) for y in expected)
        for number, (output, wanted) in enumerate(zip(outputs, expected, strict=True)):
            is_exact = number < length + 1 or not wanted.numel()
            rtol = 0 if is_exact else 1e-2 if has_halves else 1e-5
            atol = rtol and rtol * (1 + wanted.abs().nan_to_num(0, 0).max().item())
            torch.testing.assert_close(
                output,
                wanted,
                rtol=rtol,
                atol=atol,
                equal_nan=True,
                msg=lambda text: f"{made}\nResult {number}: {text}",  # noqa: B023
            )

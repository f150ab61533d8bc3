"""The matrix kernel, convolutions and the passes over copies, against torch."""

import math
import random

import pytest
import torch
from torch.nn import functional as F

from rltrain.backends.native import libraries, stages
from rltrain.backends.native.program import compile_trace
from rltrain.backends.tracing import trace
from tests.backends.compiling import check, compiled, with_gradients

pytestmark = pytest.mark.skipif(not libraries.has_compiler(), reason="there is no C++ compiler")


def products(*factors):
    return [left @ right for left, right in zip(factors[::2], factors[1::2], strict=True)]


def sparse(rows, columns, density):
    return torch.randn(rows, columns) * (torch.rand(rows, columns) < density)


def test_products_with_any_share_of_zeros(left_to_torch):
    draw, factors = random.Random(0), []
    for _ in range(60):
        rows, terms, columns = draw.choices([3, 5, 8, 17, 47, 64, 65, 128, 131, 300], k=3)
        for shape in ((rows, terms), (terms, columns)):
            matrix = sparse(*shape, draw.choice([0, 0.1, 0.3, 1]))
            spread = torch.empty(shape[0], 2 * shape[1])[:, ::2].copy_(matrix)
            factors.append(draw.choice([matrix, matrix, matrix.t().contiguous().t(), spread]))
    check(products, *factors, atol=1e-4)
    assert not left_to_torch


def test_a_zero_times_infinity_or_nan_is_not_skipped():
    torch.manual_seed(0)
    zeros, weights = sparse(128, 150, 0.1), torch.randn(150, 140)
    weights[3, 5], weights[149, 139], zeros[7, 9] = math.inf, math.nan, math.nan
    check(products, zeros, weights, weights.t(), zeros.t(), atol=1e-4)


def test_a_row_of_a_product_has_the_same_bits_whatever_the_other_rows_hold():
    """Those decide whether zeros are skipped, and which tile a row falls in."""
    torch.manual_seed(0)
    left, right = sparse(128, 200, 0.1), torch.randn(200, 150)
    among_dense = torch.cat([left[:11], torch.randn(117, 200)])
    run, outputs = compiled(products, left, right, among_dense, right, left[:11], right, right.t(), left.t())
    run()
    assert all(torch.equal(output[:11], outputs[0][:11]) for output in (*outputs[1:3], outputs[3].t()))


def random_convolution(draw, groups=1):
    """A function, and its image, weight and any bias."""
    axes, inputs, outputs = draw.choice([1, 2, 2, 2, 3]), *(groups * n for n in draw.choices([1, 3, 4, 9, 16], k=2))
    kernel, stride, dilation = (draw.choices(sizes, k=axes) for sizes in ([1, 2, 3], [1, 1, 2, 4], [1, 1, 2]))
    padding = draw.choice([[0] * axes, [1], draw.choices([0, 1, 3], k=axes)])
    sides = [(size - 1) * gap + draw.randint(1, 7) for size, gap in zip(kernel, dilation, strict=True)]
    x = torch.randn(draw.choice([1, 2, 5]), inputs, *sides)
    x = draw.choice([x, x.movedim(1, -1).contiguous().movedim(-1, 1), x.mT.contiguous().mT])
    weight, bias = torch.randn(outputs, inputs // groups, *kernel) / 4, [torch.randn(outputs)] * draw.randrange(2)
    convolve = getattr(F, f"conv{axes}d")

    def function(*tensors):
        return [convolve(*tensors, stride=stride, padding=padding, dilation=dilation, groups=groups).tanh()]

    return function, [x, weight, *bias]


@pytest.mark.parametrize(("groups", "count", "left"), [(1, 12, set()), (2, 2, {"convolution", "convolution_backward"})])
def test_convolutions_and_their_gradients(left_to_torch, groups, count, left):
    draw = random.Random(0)
    cases = [random_convolution(draw, groups) for _ in range(count)]

    def all_cases(*tensors):
        rest = iter(tensors)
        return [y for function, own in cases for y in with_gradients(function)(*(next(rest) for _ in own))]

    check(all_cases, *(tensor for _, own in cases for tensor in own), rtol=1e-4, atol=1e-4)
    assert left_to_torch == left


def test_convolutions_of_booleans_and_their_gradients(monkeypatch):
    draw, cases, names, fuse = random.Random(0), [], [], stages.fuse
    torch.manual_seed(0)
    for _ in range(8):
        kernel, inputs = draw.choices([1, 2, 3, 5], k=2), draw.choice([3, 4, 7])
        x = torch.rand(draw.choice([1, 3]), *draw.choices([5, 8, 11], k=2), inputs) < draw.choice([0.05, 0.5, 1])
        x = draw.choice([x.movedim(-1, 1), x.movedim(-1, 1).contiguous()])
        weight = torch.randn(draw.choice([16, 48]), inputs, *kernel) / 4
        cases.append(([draw.randrange(size) for size in kernel], x, weight, torch.randn(len(weight))))
    cases.append(([0, 0], torch.rand(2, 4, 6, 6) < 0.05, torch.randn(16, 4, 3, 3), torch.zeros(16)))
    cases[-1][2][5, 1, 2, 0] = math.inf

    def all_cases(*tensors):
        triples = zip(cases, tensors[::3], tensors[1::3], tensors[2::3], strict=True)
        return [F.conv2d(x.float(), weight, bias, padding=case[0]).tanh() for case, x, weight, bias in triples]

    monkeypatch.setattr(
        stages, "fuse", lambda ops, *rest: names.extend(vars(op).get("name") for op in ops) or fuse(ops, *rest)
    )
    check(with_gradients(all_cases), *(tensor for case in cases for tensor in case[1:]), rtol=1e-4, atol=1e-4)
    assert names.count("planes") == 2 * len(cases)


def test_a_large_or_transposed_convolution_is_left_to_torch(left_to_torch):
    check(lambda x, w: [F.conv_transpose2d(x, w)], torch.randn(1, 2, 4, 4), torch.randn(2, 2, 3, 3))
    assert left_to_torch == {"convolution"}
    left_to_torch.clear()
    compiled(lambda x, w: [F.conv2d(x, w, stride=4)], torch.ones(32, 4, 84, 84), torch.ones(32, 4, 8, 8))
    assert left_to_torch == {"convolution"}


def test_transposed_reads_short_rows_and_reductions_of_any_length(left_to_torch):
    def various(stack, wide):
        rows = [wide[:, 1 : 1 + length] for length in (6, 17, 31, 51, 135)]
        costly = [(row.exp() * row[0]).log1p() for row in (rows[0].abs(), rows[1].abs().double())]
        reduced = [reduce(row, 1) for row in (*costly, *rows[2:]) for reduce in (torch.sum, torch.amax, torch.amin)]
        return [
            stack.mT.contiguous(),
            stack.mT.contiguous() + stack.mT,
            wide.t().flatten(),
            torch.cat(costly, 1),
            *reduced,
        ]

    wide = torch.randn(40, 150)
    wide[3, 51], wide[4, 1] = math.nan, math.inf
    check(various, torch.randn(3, 35, 21), wide)
    assert not left_to_torch


def test_the_logarithm_of_a_double_is_right_over_the_whole_range():
    sizes = torch.cat([torch.logspace(-323, 308, 4000, dtype=torch.float64), torch.linspace(0.5, 2, 4000).double()])
    odd = torch.tensor([0, -1, -0.5, -2, math.inf, -math.inf, math.nan])
    check(lambda x: [x.log(), x.log1p()], torch.cat([sizes, odd]), rtol=1e-15, atol=1e-300)


def test_large_numbers_become_the_same_integers():
    sizes = torch.logspace(-1, 18.9, 500, dtype=torch.float64)
    check(lambda x: [x.long(), x.float().long()], torch.cat([sizes, -sizes]))


def test_a_copy_is_dropped_only_if_neither_side_changes_later():
    def copying(a, b):
        first, second, third, fourth = a @ b, b @ a, a @ a, b @ b
        kept, changed, joined = first.clone(), second.clone(), torch.cat([third, fourth])
        before = a.t().contiguous(), first.t().contiguous()
        first.mul_(2), changed.add_(1), joined[:3].zero_()
        after = a.t().contiguous().add_(1), first.t().contiguous()
        return [x @ a for x in (first, kept, second, changed, third, fourth, joined, *before, *after)]

    torch.manual_seed(0)
    check(copying, torch.randn(9, 9), torch.randn(9, 9), atol=1e-4)


@pytest.mark.parametrize("is_scaled_in_place", [False, True])
def test_gradients_are_probed_where_the_update_computes_them(is_scaled_in_place):
    torch.manual_seed(0)
    x, weights, output = torch.randn(20, 9), torch.randn(2, 9, 9), torch.zeros(9, 9)

    def gradients():
        first, second = (weight.requires_grad_() for weight in weights.detach().unbind())
        with torch.enable_grad():
            return torch.autograd.grad(((x @ first) @ second).square().sum(), [first, second])

    def step():
        flat = torch.cat(gradients())
        flat = flat.mul_(2) if is_scaled_in_place else flat
        # Later results are as large as the flat gradient, and must not take its memory.
        return [(output, (((flat @ weights[0]) @ weights[1]) @ weights[0])[:9] + 1)]

    recorded = trace(step, is_learning=True)
    run = compile_trace("the test", recorded, {})
    x.normal_()
    run()
    torch.testing.assert_close(recorded.probed, list(gradients()), rtol=1e-4, atol=1e-2)
    if not is_scaled_in_place:
        with_probes, without = (
            stages.Stages("the test", trace(step, is_learning), {}, 1) for is_learning in (True, False)
        )
        assert len(with_probes.stages) == len(without.stages)
        assert recorded.probed[1].data_ptr() == recorded.probed[0].data_ptr() + recorded.probed[0].nbytes

"""Traced programs against eager, on operations whose arguments TorchScript could mistake."""

import pytest
import torch
from torch.nn import functional as F

from rltrain.backends.interpreter import interpret
from rltrain.backends.tracing import trace


def numbers(x, whole):
    byte, flag, half = whole.byte(), x > 0, x.bfloat16()
    yield from (x * 0.1, x * 1e300, x * -0.0, x * 0.0, 1 - x, x.double() / 3, x.sum().double() * 0.1, x * 1j)
    yield from (
        whole + 1,
        whole + 1.0,
        whole / 3,
        whole // 2,
        torch.sub(2, whole),
        whole - 2**60,
        byte + 300,
        byte / 300,
    )
    yield from (half * 0.1, half.sum() / 3, half + True, flag + True, flag * 2, flag == False, x**2, 2**x)  # noqa: E712
    yield from (flag.masked_fill(~flag, True), torch.full((2,), True), torch.where(flag, x, 0), x.clone().copy_(2))


def options(x, whole):
    picture = x.view(1, 2, 2, 3)
    yield from (x.sum(dtype=torch.float64), x.sum(()), x.std(0), x.var(1, correction=0), x.view(torch.int32))
    yield from (
        x.div(2, rounding_mode="floor"),
        F.gelu(x, approximate="tanh"),
        x.clamp(max=0),
        x.norm(1),
        x[:1, :1].view(()),
    )
    yield from (
        picture.contiguous(memory_format=torch.channels_last),
        x.t().contiguous(),
        torch.arange(3),
        x.to("cpu", torch.half),
    )
    yield from (F.interpolate(picture, scale_factor=2.0), F.max_pool2d(picture, 2), F.pad(x, (1, 0), value=0.5))
    yield from (x[:, whole[0].abs()], *x.max(1), *(x + 1).chunk(2), *x.sort(stable=True), x.roll(1), x.cumsum(1))
    yield from torch._foreach_add([x, x], [1.0, 2.0])


def changes_in_place(x, whole):
    """Each repeats a call, which must not be shared."""
    first, second = x + 1, x + 1
    first[0].mul_(2)
    total, before = x.new_zeros(4), x.new_zeros(4)
    earlier = total.exp()
    total.unsafe_split(2)[1].add_(x[0, :2])
    doubled = whole * 2
    whole.add_(1)
    yield from (first, second, earlier, total.exp(), before, doubled, whole * 2, torch.rand(3), torch.rand(3))


@pytest.mark.parametrize("function", [numbers, options, changes_in_place])
def test_a_replay_gives_eagers_bits(function):
    def inputs(seed):
        torch.manual_seed(seed)
        return torch.randn(3, 4), torch.randint(-3, 4, (3, 4))

    expected, bound = list(function(*inputs(0))), inputs(1)
    outputs = [torch.zeros_like(value) for value in expected]
    replay = interpret(trace(lambda: list(zip(outputs, function(*bound), strict=True)), has_users_code=False))
    # TorchScript would optimize a function only after its first calls.
    for _ in range(3):
        torch._foreach_copy_(bound, inputs(0))
        replay()
        torch.testing.assert_close(outputs, expected, rtol=0, atol=0, equal_nan=True)

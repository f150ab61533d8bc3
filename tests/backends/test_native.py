"""Compiled programs against torch itself, operation by operation."""

import itertools
import math
import random
import sys
import threading
import types

import pytest
import torch
from torch.nn import functional as F

from rltrain.backends.native import helpers, libraries, program, stages
from rltrain.system import resources
from rltrain.utils.errors import RltrainError
from tests.backends.compiling import check, compiled, with_gradients

pytestmark = pytest.mark.skipif(not libraries.has_compiler(), reason="there is no C++ compiler")

ODD = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, 1e-42, -1, 1, 88.5, 89, -87, -103, -110, 3e38, -3e38])


def test_functions_of_one_number_are_right_over_the_whole_range(left_to_torch):
    sizes = torch.cat([torch.logspace(-37, 38, 4000), torch.linspace(0, 90, 4000), torch.linspace(0.5, 2, 1000)])
    names = [
        "exp",
        "expm1",
        "log",
        "log1p",
        "tanh",
        "sqrt",
        "rsqrt",
        "sigmoid",
        "relu",
        "abs",
        "floor",
        "reciprocal",
        "nan_to_num",
        "isnan",
    ]
    check(lambda x: [getattr(x, name)() for name in names], torch.cat([sizes, -sizes, ODD]), rtol=6e-7, atol=1e-37)
    assert not left_to_torch


def test_nan_and_ties_come_out_as_in_torch(left_to_torch):
    def choices(a, b):
        both = torch.stack([a, b, a], dim=2)
        reduced = [both.amax(2), both.amin(2), both.argmax(2), both.argmax(0, True), (both > 0).any(2), both.all(2)]
        return [
            torch.maximum(a, b),
            torch.minimum(a, b),
            a.clamp(-1, 1),
            F.hardshrink(a, 1),
            a.sign(),
            a <= b,
            *reduced,
        ]

    check(choices, *(grid.contiguous() for grid in torch.meshgrid(ODD, ODD, indexing="ij")))
    assert not left_to_torch


def test_types_are_promoted_as_in_torch(left_to_torch):
    def mixed(byte, whole, double, flag):
        arithmetic = [
            byte + byte,
            byte * 0.5,
            whole / 2,
            whole - 2**40,
            double.float() * double,
            flag + flag,
            double.exp(),
        ]
        logic = [~flag, ~whole, flag & (whole > 0.5), byte.bool() | flag, torch.where(flag, whole, 0.5), double.long()]
        return [*arithmetic, *logic, byte.sum(), flag.sum(0), whole.amin(), byte.amax(1), flag.float().mean()]

    whole = torch.randint(-3, 3, (5, 7))
    check(mixed, torch.randint(256, (5, 7)).byte(), whole, 3 * torch.randn(5, 7).double(), torch.rand(5, 7) < 0.5)
    assert not left_to_torch


def test_layers_and_their_gradients(left_to_torch):
    def layers(x, weight, bias, index):
        norms = [F.layer_norm(x, [20], weight, bias), F.layer_norm(x, [3, 20]), x.softmax(1), x.log_softmax(2)]
        curves = [F.softplus(9 * x), F.silu(x), F.elu(x), x.tanh(), x.sigmoid(), x.lerp(x * x, weight), x**3]
        picks = [x.gather(2, index), x.index_select(2, index[0, 0]), x[:, :, index[0, 0] - 20], x[1, :, 3:17:2]]
        losses = [F.huber_loss(x, x.detach() * 3, reduction=kind, delta=0.7) for kind in ("none", "mean", "sum")]
        return [*norms, *curves, *picks, *losses, torch.cat([x, x[:, :0].detach(), x.mean(1, True)], 1)]

    inputs = torch.randn(4, 3, 20), torch.rand(20), torch.randn(20), torch.randint(20, (4, 3, 9))
    check(with_gradients(layers), *inputs, rtol=1e-4, atol=1e-3)
    assert left_to_torch == {"index_put"}


def test_a_linear_layer_compiles_without_the_slow_import_of_sympy(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.fx.experimental.symbolic_shapes", None)
    run, (output,) = compiled(lambda a, b: [torch.addmm(b[0], a, b)], torch.ones(16, 16), torch.ones(16, 4))
    run()
    assert (output == 17).all()


def test_products_of_every_size_and_layout(left_to_torch):
    draw = random.Random(0)

    def matrix(rows, columns):
        layouts = torch.randn(rows, columns), torch.randn(columns, rows).t(), torch.randn(rows, 2 * columns)[:, ::2]
        return draw.choice(layouts)

    sizes = [draw.choices([1, 2, 3, 7, 9, 16, 33, 50, 64, 131, 270], k=3) for _ in range(60)]
    pairs = [factor for rows, terms, columns in sizes for factor in (matrix(rows, terms), matrix(terms, columns))]
    check(lambda *x: [torch.addmm(b[0], a, b) for a, b in zip(x[::2], x[1::2], strict=True)], *pairs, atol=1e-4)
    assert not left_to_torch


def test_what_it_does_not_know_is_left_to_torch(left_to_torch):
    def mixed(images, kernel):
        features = F.max_pool2d(F.conv2d(images, kernel, groups=2).relu(), 2).flatten(1)
        return [
            (features.bfloat16() * 2).float().cumsum(1),
            features.sort(1).values,
            features.div(2, rounding_mode="floor"),
        ]

    check(with_gradients(mixed), torch.randn(2, 6, 8, 8), torch.randn(4, 3, 3, 3), rtol=1e-4, atol=1e-2)
    assert {"convolution", "convolution_backward", "cumsum", "sort", "div"} <= left_to_torch


def test_any_mix_of_views_and_writes_in_place():
    steps = [
        lambda a, b: a + b,
        lambda a, b: a.t() * 0.5 - b,
        lambda a, b: (a - b.mean(1, True)).tanh(),
        lambda a, b: a.reshape(4, 9).t().reshape(6, 6) + b.amax(0),
        lambda a, b: a.reshape(9, 4).softmax(1).view(6, 6),
        lambda a, b: (a @ b).tanh(),
        lambda a, b: a.t(),
        lambda a, b: torch.cat([a[:, 2:], b[:, :2]], 1),
        lambda a, b: a.mul_(0.5),
        lambda a, b: (a[1:3].copy_(b[3:5] + 1), a)[1],
        lambda a, b: (a[:, 0].zero_(), b * a[2, 0])[1],
        lambda a, b: a.t().add_(b.sum() / 99).clamp_(-2, 2),
        lambda a, b: (a[0].cos_(), a.clone())[1],
    ]

    def mix(first, second):
        draw, values = random.Random(0), [first.clone(), second.clone()]
        for _ in range(120):
            values.append(draw.choice(steps)(*draw.choices(values[-5:], k=2)))
        return values[::7]

    torch.manual_seed(0)
    check(mix, torch.randn(6, 6), torch.randn(6, 6), rtol=1e-3, atol=1e-3)


def test_a_shape_that_changes_in_place_leaves_earlier_steps_as_they_were():
    def reshaping(a, b):
        later = a + 1
        return [(a @ b).t_() + 0, a.sin().t_() + 0, later.cumsum(0), later.t_() + 0, (a @ b).unsqueeze_(1).cos()]

    check(reshaping, torch.randn(16, 16), torch.randn(16, 16))


def test_long_sums_do_not_drift_and_any_number_has_a_truth_value():
    def various(x, whole):
        return [
            x.mean(0),
            x.mean(),
            whole.clone().logical_and_(whole + 1),
            x[0].clone().logical_or_(x[1]),
            1 / (-0.0 * x[0]).abs(),
        ]

    check(various, torch.randn(100_000, 2) * 0.01 + 100.1, torch.tensor([2, 1, 0]), rtol=1e-6)


def test_a_lazy_conjugate_is_left_to_torch_and_what_it_cannot_follow_is_refused():
    check(lambda x: [torch.fft.rfft(x).conj().imag * 2], torch.randn(8))
    with pytest.raises(NotImplementedError, match="takes bytes for booleans"):
        compiled(lambda x: [~x.view(torch.bool)], torch.ones(8, dtype=torch.uint8))


def test_an_index_out_of_range_raises():
    run, _ = compiled(lambda x, index: [x.gather(0, index)], torch.ones(3), torch.tensor([0, 3]))
    with pytest.raises(RltrainError, match="out of range in the test"):
        run()


def test_a_helper_changes_no_bit(monkeypatch):
    made = []
    monkeypatch.setattr(program, "Helpers", lambda *arguments: made.append(helpers.Helpers(*arguments)) or made[0])
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    function, inputs = (
        with_gradients(lambda x, w: [(x @ w).tanh() @ w]),
        (torch.randn(202, 150), torch.randn(150, 150) / 12),
    )
    run, outputs = compiled(function, *inputs)
    run()
    alone = [output.clone() for output in outputs]
    torch.testing.assert_close(alone, function(*inputs), rtol=1e-4, atol=1e-3)
    made[0]._are_wanted = True
    for _ in range(50):
        outputs[0].zero_()
        run()
        assert all(map(torch.equal, outputs, alone))
    assert "rltrain helper" in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize(("free", "limit", "helps"), [(2.0, "", True), (1.2, "", False), (2.0, "1", False)])
def test_a_helper_comes_only_while_a_core_is_idle_and_allowed(monkeypatch, free, limit, helps):
    readings = iter([(0, 0), (1, free)])
    monkeypatch.setattr(resources, "_reading", lambda: next(readings))
    monkeypatch.setattr(resources, "usable_cores", lambda: 2)
    monkeypatch.setattr(helpers, "_CHECK_SECONDS", 0)
    monkeypatch.setenv("OMP_NUM_THREADS", limit)
    (runtime,) = libraries.load_libraries("the test", [libraries.own_source("runtime.cpp")])
    assert helpers.Helpers(stages.address_of(runtime.help), threads=1).wake() is helps


def test_a_helper_that_keeps_losing_its_core_rests_longer_each_time(monkeypatch):
    clock, asked = [0.0], []
    answers = iter([True, False, True, False, True, False, True, True, False, True])
    monkeypatch.setattr(helpers, "time", types.SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(resources.Load, "leaves_cores", lambda *_: asked.append(clock[0]) or next(answers))
    monkeypatch.setattr(helpers, "_alarm_of", lambda *_: threading.Event())
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    helper = helpers.Helpers(None, threads=1)
    while len(asked) < 10:
        clock[0] += 0.25
        helper.wake()
    assert [4 * (after - before) for before, after in itertools.pairwise(asked)] == [1, 1, 1, 2, 1, 4, 1, 1, 1]


def test_a_damaged_library_is_built_again_and_a_read_only_cache_is_done_without(monkeypatch, tmp_path):
    def answer(number):
        return libraries.load_libraries("the test", [f"EXPORT int answer() {{ return {number}; }}"])[0].answer()

    said = []
    monkeypatch.setattr(libraries.log, "info", lambda text, *_: said.append("cannot be written" in text))
    monkeypatch.setenv("RLTRAIN_CACHE_DIR", "first")
    assert (answer(1), answer(2)) == (1, 2)
    (tmp_path / "second").mkdir()
    for file in (tmp_path / "first").iterdir():
        (tmp_path / "second" / file.name).write_bytes(file.read_bytes()[:5000])
    monkeypatch.setenv("RLTRAIN_CACHE_DIR", "second")
    assert answer(1) == 1
    (tmp_path / "file").touch()
    monkeypatch.setenv("RLTRAIN_CACHE_DIR", "file/cache")
    assert answer(3) == 3
    assert said == [False, False, False, True]


def test_the_key_covers_the_processor_and_the_compiler(monkeypatch):
    keys = [libraries.cache_key("a"), libraries.cache_key("b")]
    monkeypatch.setattr(libraries, "compiler_version", lambda: "another")
    keys.append(libraries.cache_key("a"))
    monkeypatch.setattr(libraries, "compiler_target", lambda: "another")
    assert len({*keys, libraries.cache_key("a")}) == 4

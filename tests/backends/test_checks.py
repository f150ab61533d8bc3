"""Every fast program is compared with eager, and a trace that would freeze a value is refused."""

import threading

import numpy as np
import pytest
import torch
from frozen import unseen
from support import flat, random_batch, small_model, updater_for

from rltrain import load_policy
from rltrain.backends.checks import Check
from rltrain.backends.cuda.executor import GpuExecutor
from rltrain.backends.executor import Executor
from rltrain.backends.native import libraries
from rltrain.backends.steps import Step

needs_compiler = pytest.mark.skipif(not libraries.has_compiler(), reason="there is no C++ compiler")
EXECUTORS = {"cpu": Executor, "gpu": lambda mode: GpuExecutor(mode, torch.device("cpu"), overlaps=False, tf32=False)}


def bound(function, executor, role="scoring", size=3):
    """The program, as a function from a list to a list."""
    x = torch.zeros(size)
    output = torch.zeros_like(function(x))
    program = executor.bind(role, Step("the test", function, {"x": x}, output, data=x))

    def call(values):
        x.copy_(torch.as_tensor(values))
        program()
        return output.tolist()

    return call


class ThroughNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.tensor(ctx.saved_tensors[0].detach().numpy())


def gradient_of(function, x):
    leaf = x.detach().requires_grad_()
    return torch.autograd.grad(function(leaf).sum(), leaf)[0]


def hooked(x):
    squares = x * x
    squares.register_hook(lambda gradient: gradient * sum(x.tolist()))
    return squares


ESCAPES = {
    "tensor": lambda x: torch.tensor([[x[0], x[1]]]),
    "as_tensor": lambda x: torch.as_tensor([x[0] > 1]),
    "new_tensor": lambda x: x.long().new_tensor([x[0].long()]),
    "Tensor": lambda x: torch.Tensor([x[0]]),
    "index": lambda x: x[[[x[0].long()]]],
    "item": lambda x: x * x[0].item(),
    "float": lambda x: x * float(x[0]),
    "tolist": lambda x: torch.tensor(x.tolist()),
    "numpy": lambda x: torch.tensor(np.asarray(x)),
    "backward": lambda x: gradient_of(ThroughNumpy.apply, x),
    "hook": lambda x: gradient_of(hooked, x),
}


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
@pytest.mark.parametrize("name", ESCAPES)
def test_a_value_that_leaves_torch_is_refused_while_tracing(name, caplog):
    call = bound(ESCAPES[name], Executor("traced"))
    assert "cannot be traced" in caplog.text
    assert call([2, 3, 4]) == ESCAPES[name](torch.tensor([2.0, 3, 4])).tolist()


def test_a_literal_tensor_is_traced_and_other_threads_read_values_meanwhile(caplog):
    read = []

    def function(x):
        thread = threading.Thread(target=lambda: read.append(torch.ones(1).tolist()))
        thread.start()
        thread.join()
        return x * torch.tensor([1.0, 2, 3])

    assert bound(function, Executor("traced"))([1, 1, 1]) == [1, 2, 3]
    assert (caplog.text, read) == ("", [[1.0]] * 3)


@pytest.mark.parametrize("role", ["scoring", "acting"])
@pytest.mark.parametrize("kind", EXECUTORS)
def test_a_frozen_trace_gives_no_wrong_result_after_many_identical_inputs(kind, role, caplog):
    call = bound(lambda x: torch.tensor(unseen(x)) + 0 * x, EXECUTORS[kind]("traced"), role)
    assert [call([0, 0, 0]) for _ in range(11)] == [[0, 0, 0]] * 11
    assert [call([n, 0, 0]) for n in range(1, 9)] == [[n, 0, 0] for n in range(1, 9)]
    assert caplog.text.count("does not match eager") == 1


def test_wrong_scores_are_found_while_their_argmax_is_right(caplog):
    legal = torch.tensor([True, True, False])
    call = bound(lambda x: (torch.tensor(unseen(x)) + 0 * x + 1).where(legal, -1e9).argmax(), Executor("traced"))
    assert [call([n, 5.5, 0]) for n in range(12, 0, -1)] == [0] * 7 + [1] * 5
    assert "the input of an argmax" in caplog.text


class Rounding(Executor):
    """Its programs see each input one place higher, as if they rounded otherwise."""

    def _interpret(self, recorded):
        program, x = super()._interpret(recorded), next(t for t in recorded.tensors if t is self.x)

        def run():
            before = x.clone()
            x[0] = x[0].nextafter(torch.tensor(9.0))
            program()
            x.copy_(before)

        return run


@pytest.mark.parametrize(
    ("role", "function"),
    [("scoring", lambda x: x.flip(0).argmax()), ("learning", lambda x: gradient_of(lambda y: (y - 0.3).relu(), x))],
)
def test_a_tie_or_a_kink_is_no_mismatch(role, function, caplog):
    executor = Rounding("traced")
    executor.x, output = torch.zeros(2), torch.zeros_like(function(torch.zeros(2)))
    program = executor.bind(role, Step("the test", function, {"x": executor.x}, output))
    executor.x.fill_(0.3)
    program()
    assert not torch.equal(output, function(executor.x))
    assert caplog.text == ""


def after_updates(overrides, mode, updates=4):
    model = small_model(overrides)
    updater = updater_for(model, batch := random_batch(model), mode)
    for step in range(updates):
        batch.rewards.add_(0.1)
        updater.update(0, step)
    return flat(model.arrays()).tobytes(), updater._executor


@pytest.mark.parametrize(
    ("overrides", "shape"),
    [
        ("network._target_=frozen.OneWrongGradient", [2]),
        ("agent=sac network._target_=frozen.OneWrongGradient", [2]),
        ("agent._target_=frozen.SignDescent +agent.way=backward", [1]),
        ("agent._target_=frozen.SignDescent +agent.way=functional", [1]),
    ],
)
def test_one_small_wrong_gradient_is_found_before_it_is_applied(overrides, shape, caplog):
    assert after_updates(overrides, "traced")[0] == after_updates(overrides, "eager")[0]
    assert f"a gradient of shape {shape} differs by 4.8%. No wrong result was used" in caplog.text


@pytest.mark.parametrize("mode", ["traced", pytest.param("compiled", marks=needs_compiler)])
def test_checking_changes_no_weight_and_no_random_number(mode, monkeypatch):
    def outcome(is_due):
        monkeypatch.setattr(Check, "is_due", lambda _: is_due)
        weights, executor = after_updates("network._target_=parts.Regularised", mode)
        executor.check_last_updates()
        return weights, torch.get_rng_state().tolist(), executor.mode

    assert outcome(True) == outcome(False)
    assert outcome(True)[2] == mode


def test_a_program_that_raises_where_eager_does_not_is_a_mismatch(caplog):
    class Raising(Executor):
        def _interpret(self, recorded):
            return lambda: 1 / 0

    assert bound(torch.neg, Raising("traced"))([1, 2, 3]) == [-1, -2, -3]
    assert "it raised ZeroDivisionError" in caplog.text


def test_a_run_and_its_policy_act_and_learn_as_eager_does(train, rltrain):
    network = "network._target_=frozen.FrozenInputs network.hidden=null trainer.total_steps=80"
    run, eager = train(network), train(network, "trainer.compile=eager")
    assert (run.weights, run.summary["eval_return"]) == (eager.weights, eager.summary["eval_return"])
    assert (run.err.count("does not match eager"), "updates_in_doubt" in run.summary) == (1, False)
    policy, observations = load_policy(run.folder), np.random.default_rng(0).normal(size=(20, 4)) * 9
    actions = [policy.act(observation) for observation in [*np.zeros((9, 4)), *observations]][9:]
    assert (actions, len(set(actions))) == (policy.act(observations).tolist(), 2)


LATE = "network._target_=frozen.TurnsLate network.hidden=null"


@pytest.mark.parametrize(("steps", "doubts"), [(240, [3, 31]), (140, [3, 25])], ids=["in mid-run", "at the end"])
def test_a_late_mismatch_names_the_updates_in_doubt(train, steps, doubts):
    run = train(LATE, f"trainer.total_steps={steps}")
    assert "Updates {} to {} are in doubt".format(*doubts) in run.err
    assert run.summary["updates_in_doubt"] == [doubts]


def test_a_resumed_run_falls_back_where_an_unbroken_one_does(train, stopping_after):
    updates = []
    for looks in (130, 160):
        with stopping_after(looks):
            updates.append(train(LATE, folder="stopped").summary["updates"])
    assert 8 < updates[0] < 19 and 32 < updates[1] < 50, updates
    resumed, unbroken = train(LATE, folder="stopped"), train(LATE)
    assert (resumed.weights, resumed.summary["resume_exact"]) == (unbroken.weights, True)
    assert (resumed.summary["updates_in_doubt"], "does not match eager" in resumed.err) == ([[3, 31]], True)

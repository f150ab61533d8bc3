import threading

import numpy as np
import pytest
import torch
from support import AGENTS, DISCRETE, flat, random_batch, small_model, updater_for

from rltrain.compile import aot
from rltrain.compile.executor import Executor
from rltrain.compile.steps import Step
from rltrain.compile.tracing import trace
from rltrain.storage.checkpoints import Checkpoints

needs_compiler = pytest.mark.skipif(not aot.has_compiler(), reason="there is no C++ compiler")


VARIANTS = {
    "dqn": "agent.dueling=true agent.target_every_updates=2 network._target_=parts.Regularised",
    "rainbow": "agent.head_hidden=0 network.layer_norm=true normalizer.observations=true",
    "iqn": "agent.head_hidden=0 agent.munchausen=true",
    "td3": "agent.actor_every_updates=1",
    "crossq": "agent.actor_every_updates=1",
}


def after_updates(agent, mode):
    model = small_model(f"agent={agent} agent.lr=1e-3 {VARIANTS.get(agent, '')}", masks=agent in DISCRETE)
    updater = updater_for(model, random_batch(model), mode)
    assert not updater._executor._notices
    assert updater._executor.compiled_programs == (mode == "compiled")
    errors = [updater.update(step / 5, step).copy() for step in range(5)]
    return np.array(errors), flat(model.arrays(optimizers=False))


@pytest.mark.parametrize("agent", AGENTS)
def test_traced_updates_give_eagers_bits(agent):
    for eager, traced in zip(after_updates(agent, "eager"), after_updates(agent, "traced"), strict=True):
        assert eager.tobytes() == traced.tobytes()


def test_traced_convolutions_agree_with_eager(train):
    overrides = "env.id=toys:Spaces +env.kwargs.observations=nested network.layer_norm=true trainer.total_steps=60"
    runs = train(overrides), train(overrides, "trainer.compile=eager")
    traced, eager = (flat(Checkpoints(run.folder).load_latest()["policy"]["weights"]) for run in runs)
    assert runs[0].err == ""
    assert traced == pytest.approx(eager, abs=1e-5)


@needs_compiler
@pytest.mark.parametrize(
    "agent", [name if name in ("dqn", "td3") else pytest.param(name, marks=pytest.mark.slow) for name in AGENTS]
)
def test_compiled_updates_agree_with_eager(agent, monkeypatch):
    if agent == "td3":
        monkeypatch.setattr("rltrain.compile.rewrites._PREFERS_ONEDNN", True)
        monkeypatch.setattr("rltrain.compile.rewrites._LARGE", 0)
    (errors, weights), (compiled_errors, compiled_weights) = (
        after_updates(agent, mode) for mode in ("eager", "compiled")
    )
    assert compiled_errors == pytest.approx(errors, abs=5e-3)
    # Adam turns the rounding noise of a gradient that should be 0, as before batch norm, into whole steps.
    assert np.mean(np.abs(compiled_weights - weights) < 1e-5) > 0.8


def products(pairs):
    return tuple(torch.bmm(a, b) if a.ndim == 3 else torch.addmm(b[0], a, b) for a, b in pairs)


def products_in_every_layout():
    """Two tests share this program, since even the smallest takes seconds to build."""
    torch.manual_seed(0)
    draw = torch.randn
    pairs = (
        (draw(3, 19, 3), draw(3, 21, 3).mT),
        (draw(3, 33, 17).mT, draw(3, 33, 2)),
        (draw(33, 3, 17).permute(1, 2, 0), draw(3, 33, 8)[..., ::2]),
        (draw(19, 8)[:, 1::2], draw(4, 1).expand(4, 9)),
        (draw(19, 8), draw(9, 8).mT),
    )
    return Step("products", products, {"pairs": pairs}, tuple(map(torch.zeros_like, products(pairs))))


@needs_compiler
def test_jobs_that_share_the_cache_build_once_and_replace_a_damaged_program(monkeypatch):
    step, builds = products_in_every_layout(), []
    recorded = trace(step.writes)
    package = aot.cache_folder() / f"{aot.cache_key(recorded)}.pt2"
    package.parent.mkdir(exist_ok=True)
    package.write_bytes(b"cut short")
    build = aot._build
    monkeypatch.setattr(aot, "_build", lambda *arguments: builds.append(build(*arguments)))
    other = threading.Thread(target=aot.compile_trace, args=("products", recorded))
    other.start()
    aot.compile_trace("products", recorded)()
    other.join()
    assert len(builds) == 1
    torch.testing.assert_close(step.outputs, products(**step.inputs))


@needs_compiler
def test_rewritten_products_agree_with_eager_in_every_layout():
    step, executor = products_in_every_layout(), Executor("compiled")
    executor.bind("learning", step)()
    assert executor.compiled_programs == 1
    torch.testing.assert_close(step.outputs, products(**step.inputs))


@needs_compiler
def test_a_compiled_run_shares_its_cache_and_resumes_exactly(train, stopping_after, monkeypatch):
    unbroken = train("trainer.compile=true")
    assert ("Compiling the update" in unbroken.out, unbroken.err) == (True, "")
    with stopping_after(200):
        stopped = train("trainer.compile=true", folder="stopped")
    assert "Compiling" not in stopped.out + train("trainer.compile=true seed=1 agent.lr=0.1 agent.gamma=0.5").out
    assert train("trainer.compile=true", folder="stopped").weights == unbroken.weights
    assert Checkpoints(unbroken.folder).load_latest()["record"]["execution"].startswith("compiled")
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not train("trainer.compile=true trainer.total_steps=260", folder="stopped").summary["resume_exact"]


def test_the_key_covers_whatever_changes_the_program(monkeypatch):
    def key(overrides=""):
        model = small_model(f"network._target_=parts.Scaled {overrides}")
        states, actions = torch.zeros(1, 3), torch.zeros(1, dtype=torch.int64)
        return aot.cache_key(trace(lambda: [(actions, model.act(model.state, states, None, None, {}))]))

    keys = [key(), key("+network.power=2"), key("agent.dueling=true")]
    # A captured tensor is an input of the program, so its values need no new one.
    assert key("+network.offset=3.0") == keys[0]
    monkeypatch.setattr(torch, "__version__", "9.9")
    keys.append(key())
    monkeypatch.setattr(aot.binding, "get_host_cpu_name", lambda: "another")
    assert len({*keys, key()}) == 5


def test_writes_do_not_disturb_later_reads():
    pair = {"a": torch.zeros(2), "b": torch.ones(2)}
    Executor("traced").bind("learning", Step("swapping", lambda a, b: {"a": b, "b": a}, pair, pair))()
    assert (pair["a"].tolist(), pair["b"].tolist()) == ([1, 1], [0, 0])


@pytest.mark.parametrize("network", ["Branching", "ThroughNumpy", "Counting", "Augmenting"])
def test_an_untraceable_network_runs_eagerly_with_one_line(train, network):
    run = train(f"network._target_=parts.{network} network.hidden=null trainer.total_steps=60")
    assert run.status == 0
    assert run.err.startswith("Warning: Running eagerly")
    assert len(run.err.splitlines()) == 1


def test_with_no_compiler_everything_still_runs(train, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    run = train("trainer.compile=true")
    assert "no C++ compiler" in run.err
    assert run.weights == train("trainer.compile=eager").weights

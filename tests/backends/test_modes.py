import sys

import numpy as np
import pytest
import torch
from support import AGENTS, DISCRETE, flat, random_batch, small_model, updater_for

from rltrain.backends.executor import Executor
from rltrain.backends.native import libraries
from rltrain.backends.steps import Step
from rltrain.storage.checkpoints import Checkpoints

needs_compiler = pytest.mark.skipif(not libraries.has_compiler(), reason="there is no C++ compiler")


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
    assert updater._executor.mode == mode
    errors = [updater.update(step / 5, step).copy() for step in range(5)]
    return np.array(errors), flat(model.arrays(optimizers=False))


@pytest.mark.parametrize("agent", AGENTS)
def test_traced_updates_give_eagers_bits(agent):
    for eager, traced in zip(after_updates(agent, "eager"), after_updates(agent, "traced"), strict=True):
        assert eager.tobytes() == traced.tobytes()


def test_each_kind_of_update_has_its_own_name_in_messages(monkeypatch):
    names = []
    monkeypatch.setattr(
        Executor, "_fastest", lambda self, role, name, trace: names.append(name) or self._interpret(trace)
    )
    model = small_model("agent=td3")
    updater_for(model, random_batch(model), "traced")
    assert names == ["the update (1 of 2)", "the update (2 of 2)"]


def test_an_eager_run_that_goes_on_traced_is_not_called_exact(train, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "rltrain.backends.tracing", None)
        assert "Running eagerly" in train(folder="run").err
    assert "updates ran eagerly" in train("trainer.total_steps=260", folder="run").err


def test_a_torch_with_no_torchscript_still_traces(monkeypatch):
    monkeypatch.delattr(torch.jit, "trace", raising=False)
    assert after_updates("dqn", "traced")[1].tobytes() == after_updates("dqn", "eager")[1].tobytes()


def test_traced_convolutions_agree_with_eager(train):
    overrides = "env.id=toys:Spaces +env.kwargs.observations=nested network.layer_norm=true trainer.total_steps=60"
    runs = train(overrides), train(overrides, "trainer.compile=eager")
    traced, eager = (flat(Checkpoints(run.folder).load_latest()["policy"]["weights"]) for run in runs)
    assert runs[0].err == ""
    assert traced == pytest.approx(eager, abs=1e-5)


@needs_compiler
def test_a_compiled_run_shares_its_cache_and_resumes_exactly(train, stopping_after, monkeypatch):
    monkeypatch.setenv("RLTRAIN_CACHE_DIR", "cache")
    unbroken = train("trainer.compile=true")
    assert ("Compiling the update" in unbroken.out, unbroken.err) == (True, "")
    with stopping_after(200):
        stopped = train("trainer.compile=true", folder="stopped")
    other = train("trainer.compile=true seed=1 agent.lr=0.1 agent.gamma=0.5 trainer.total_steps=48")
    assert "Compiling" not in stopped.out + other.out
    assert train("trainer.compile=true", folder="stopped").weights == unbroken.weights
    assert (
        Checkpoints(unbroken.folder)
        .load_latest()["record"]["execution"]
        .endswith(f"(target {libraries.compiler_target()})")
    )
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not train("trainer.compile=true trainer.total_steps=260", folder="stopped").summary["resume_exact"]


def lacking_module(patch):
    patch.setitem(sys.modules, "torch.utils._python_dispatch", None)
    for name in ("tracing", "interpreter"):
        patch.delitem(sys.modules, f"rltrain.backends.{name}", raising=False)


def lacking_schemas(patch):
    patch.setattr("rltrain.backends.tracing.changes_arguments", lambda operation: operation._no_schema)


@pytest.mark.parametrize(
    ("remove", "overrides"),
    [
        (lacking_module, ""),
        (lacking_schemas, ""),
        pytest.param(
            lambda patch: patch.delattr(torch._C, "_InferenceMode"),
            "",
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="only TorchScript's replay uses it"),
        ),
        (
            lambda patch: patch.setattr(torch.Tensor, "_version", property()),
            "network._target_=parts.Scaled network.hidden=null",
        ),
        pytest.param(
            lambda patch: patch.delattr(torch._ops.OpOverload, "decompose"),
            "trainer.compile=true",
            marks=needs_compiler,
        ),
    ],
    ids=["TorchDispatchMode", "_schema", "_InferenceMode", "_version", "decompose"],
)
def test_a_torch_that_lacks_a_private_name_trains_slower_with_one_line(monkeypatch, caplog, remove, overrides):
    def weights(mode):
        model = small_model(overrides.replace("trainer.compile=true", ""))
        updater_for(model, random_batch(model), mode).update(0, 0)
        return flat(model.arrays()).tobytes()

    expected = weights("eager")
    remove(monkeypatch)
    assert weights("compiled" if "compile" in overrides else "traced") == expected
    assert ["slower" in record.message for record in caplog.records if record.name.startswith("rltrain")] == [True], (
        caplog.text
    )


def test_writes_do_not_disturb_later_reads():
    pair = {"a": torch.zeros(2), "b": torch.ones(2)}
    Executor("traced").bind("learning", Step("swapping", lambda a, b: {"a": b, "b": a}, pair, pair))()
    assert (pair["a"].tolist(), pair["b"].tolist()) == ([1, 1], [0, 0])


@pytest.mark.parametrize("network", ["Branching", "ThroughNumpy", "Counting", "Augmenting"])
def test_an_untraceable_network_runs_eagerly_with_one_line(network, caplog):
    model = small_model(f"network._target_=parts.{network} network.hidden=null")
    updater_for(model, random_batch(model), "traced").update(0, 0)
    assert [message.startswith("Running eagerly") for message in caplog.messages] == [True]


def test_with_no_compiler_everything_still_runs(train, trained, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    run = train("trainer.compile=true")
    assert "no C++ compiler" in run.err
    assert run.weights == trained().weights

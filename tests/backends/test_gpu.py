"""Each test runs the GPU's executor and replay on the CPU, where streams do nothing, and on a GPU if there is one."""

import contextlib
import gc
import sys
import weakref
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from devices import DEVICES, Stepwise
from gymnasium import spaces
from support import AGENTS, DISCRETE, composed, random_batch, small_model
from torch.utils._python_dispatch import TorchDispatchMode

from rltrain import PerConfig, load_policy
from rltrain.backends.cuda.executor import GpuExecutor
from rltrain.backends.steps import Step
from rltrain.config.schema import Config
from rltrain.learning.actor import Actor
from rltrain.networks.history import History
from rltrain.networks.noise import Noise
from rltrain.policy.models import build_model, describe_model
from rltrain.replay.device import DeviceReplay
from rltrain.specs.batch import fields_of
from rltrain.specs.spaces import EnvSpec
from rltrain.storage.checkpoints import Checkpoints
from rltrain.training.learner import Learner
from rltrain.utils.trees import leaves, tree_map


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    """The override that takes a run to the GPU's code. `ON_CPU` keeps it on the CPU's."""
    if request.param == "cpu":
        monkeypatch.setattr(Config, "uses_gpu", property(lambda config: config.trainer.log_every != 41))
        monkeypatch.setattr("rltrain.run.replay.free_bytes", lambda _: 10**8)
    return request.param


ON_CPU = "device=cpu trainer.log_every=41"


def saved(run):
    assert run.status == 0, run.err
    return Checkpoints(run.folder).load_latest()


def flat(state):
    return np.concatenate([np.ravel(array) for array in leaves(state["policy"]["weights"])])


CASES = {
    agent: f"agent={agent}" + " env=pendulum buffer=per" * (agent not in DISCRETE)
    for agent in ("rainbow", "sac", "ppo")
} | {
    "game": "env=pettingzoo env.id=boards:Nim buffer.n_step=3 normalizer.rewards=true",
    "frames": "env.id=toys:Spaces +env.kwargs.observations=nested env.frame_stack=3 normalizer.observations=true",
}


@pytest.mark.parametrize("name", CASES)
def test_first_updates_match_the_cpus(train, device, name):
    common = f"{CASES[name]} trainer.total_steps=64 trainer.eval_max_steps=10 agent.lr=1e-3 trainer.overlap=false"
    run = train(common, f"device={device}")
    there, here = saved(run), saved(train(common, ON_CPU, "trainer.compile=eager trainer.eval_episodes=0"))
    assert "slower" not in run.err
    assert np.mean(np.abs(flat(there) - flat(here)) < 1e-5) > 0.99
    if name != "ppo":
        assert there["training"]["buffer"]["leaves"] == pytest.approx(here["training"]["buffer"]["leaves"], abs=0.01)


@pytest.mark.parametrize(("replay_on", "more"), [("device", "trainer.bf16=true trainer.tf32=true"), ("host", "")])
def test_it_learns_while_acting_lags(train, trained, device, replay_on, more):
    run = train(
        f"env.id=toys:Match device={device} trainer.replay_on={replay_on} agent.lr=1e-2 trainer.total_steps=600", more
    )
    policy = load_policy(run.folder)
    assert (
        run.summary["eval_return"]
        == trained("env.id=toys:Match agent.lr=1e-2 trainer.total_steps=600", ON_CPU).summary["eval_return"]
    )
    assert policy.act(np.float32([1, 0])) != policy.act(np.float32([-1, 0]))
    assert run.metrics[-1]["replay/priority_min"] < run.metrics[-1]["replay/priority_max"]


def test_auto_finds_hidden_state_and_keeps_its_novelty_bonus(train, device):
    pipe = "agent=auto env=gym env.id=dead_time:Pipe trainer.learning_starts=400 buffer.capacity=420"
    run = train(f"{pipe} trainer.total_steps=448 trainer.eval_every=null device={device}")
    assert (run.status, "slower" in run.err, "So the inputs gain" in run.out) == (0, False, True), run.err
    sparse = train(f"agent=auto env=mountaincar network.history=null trainer.eval_episodes=0 device={device}")
    assert saved(sparse)["training"]["novelty"] is not None


def test_acting_sees_weights_only_when_they_are_published(device):
    model = model_on(device, "agent=td3")
    executor = GpuExecutor("traced", torch.device(device), overlaps=True, tf32=False)
    actor, observations = Actor(model, 1, executor, np.random.default_rng(0)), np.ones((1, 3), np.float32)
    model.state["actor"]["params"].fill_(torch.nan)
    assert np.isfinite(actor(observations, None)).all()
    actor.publish()
    assert np.isnan(actor(observations, None)).all()


class MockGraph:
    def replay(self):
        self.run()


class MockCapture(GpuExecutor):
    """On a CPU, decides what to capture as it would on a GPU."""

    def _as_one(self, *arguments):
        with (
            mock.patch.object(self, "device", torch.device("cuda")),
            mock.patch("torch.cuda.CUDAGraph", MockGraph),
            mock.patch("torch.cuda.graph", lambda graph, stream: contextlib.nullcontext()),
        ):
            return super()._as_one(*arguments)

    def _capture(self, run, stream):
        replay = super()._capture(run, stream)
        self._graphs[-1].run = run
        return replay


@pytest.mark.parametrize(("mode", "graphs"), [("traced", 2), ("eager", 0)])
def test_acting_and_publishing_are_captured_once_traced(device, mode, graphs):
    kind = GpuExecutor if device == "cuda" else MockCapture
    executor = kind(mode, torch.device(device), overlaps=True, tf32=False)
    Actor(model_on(device, "agent=td3"), 1, executor, np.random.default_rng(0))(np.ones((1, 3), np.float32), None)
    assert executor.captured_programs == graphs


def test_no_graph_is_destroyed_before_its_run_ends_nor_outlives_it(train, monkeypatch):
    graphs, alive_at_each_capture = [], []

    def note(graph):
        alive_at_each_capture.append(sum(earlier() is not None for earlier in graphs))
        graphs.append(weakref.ref(graph))

    monkeypatch.setattr(MockGraph, "__init__", note)
    monkeypatch.setattr(Config, "uses_gpu", True)
    monkeypatch.setattr("rltrain.run.replay.free_bytes", lambda _: 10**8)
    monkeypatch.setattr("rltrain.run.model.GpuExecutor", MockCapture)
    # The update is bound again, as when replay's tables move.
    store = Learner.store
    monkeypatch.setattr(Learner, "store", lambda self, block: (self.buffer.on_move(), store(self, block)))
    with collector_off():
        assert train("trainer.total_steps=8").status == 0
        assert [graph for graph in graphs if graph()] == []
    assert len(graphs) > 5
    assert alive_at_each_capture == list(range(len(graphs)))


@contextlib.contextmanager
def collector_off():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def test_earlier_jobs_hold_no_memory_when_the_next_measures_it(sweep, monkeypatch):
    events = []

    def measure(_):
        events.append(sum(type(thing) is DeviceReplay for thing in gc.get_objects()))
        return 10**8, 10**8

    monkeypatch.setattr(Config, "uses_gpu", True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", measure)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append("emptied"))
    with collector_off():
        assert sweep("seed=0,1 trainer.total_steps=48").status == 0
    assert events == ["emptied", 0] * 2


def test_a_draw_on_the_host_is_not_captured(device):
    kind = GpuExecutor if device == "cuda" else MockCapture
    executor, target = kind("traced", torch.device(device), overlaps=False, tf32=False), torch.zeros(())
    normal, before = torch.distributions.Normal(0.0, 1.0, validate_args=False), torch.get_rng_state()
    program = executor.bind("acting", Step("drawing", lambda x: x + normal.sample(), {"x": torch.zeros(())}, target))
    assert torch.equal(before, torch.get_rng_state())
    assert (executor.mode, len({(program(), target.item()) for _ in range(3)})) == ("traced", 3)


class Recurrent(torch.nn.Module):
    def __init__(self, space):
        super().__init__()
        self.rnn = torch.nn.GRU(1, 8, batch_first=True)

    def forward(self, observations):
        return self.rnn(observations[..., None])[0][:, -1]


@pytest.mark.parametrize("has_rnn", [False, True])
def test_an_rnn_trains_without_cudnn(train, device, monkeypatch, has_rnn):
    seen, update = set(), Learner.update
    monkeypatch.setitem(sys.modules, "mine", SimpleNamespace(Recurrent=Recurrent))
    monkeypatch.setattr(Learner, "update", lambda *both: seen.add(torch.backends.cudnn.enabled) or update(*both))
    network = "network._target_=mine.Recurrent network.hidden=null" if has_rnn else ""
    run = train(f"agent=ppo device={device} trainer.total_steps=40", network)
    assert (run.status, seen, torch.backends.cudnn.enabled) == (0, {not has_rnn}, True), run.err


@pytest.mark.parametrize(("gpus", "words", "mentions"), [(1, "", 1), (1, "device=cpu", 0), (0, "", 0)])
def test_an_idle_gpu_is_mentioned_once(train, monkeypatch, gpus, words, mentions):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert train("trainer.total_steps=48", words).out.count("device=cuda") == mentions


def test_late_results_come_one_call_late_and_others_at_once(device):
    executor, results = GpuExecutor("traced", torch.device(device), overlaps=False, tf32=False), {}
    for role in ("learning", "acting"):
        source, target, results[role] = torch.zeros(()), torch.tensor(-1.0), []
        program = executor.bind(role, Step("doubling", lambda x: 2 * x, {"x": source}, target))
        for value in range(100):
            source.fill_(value)
            program()
            results[role].append(target.item())
    assert results == {"learning": [-1, *range(0, 198, 2)], "acting": [*range(0, 200, 2)]}


def test_checkpoints_move_both_ways(train, device):
    before = saved(train(f"device={device}", folder="run"))
    back = train(ON_CPU, "trainer.total_steps=242", folder="run")
    priorities = [state["training"]["buffer"]["leaves"] for state in (before, saved(back))]
    assert np.mean(priorities[0] == priorities[1]) > 0.9
    again = train(f"device={device} trainer.total_steps=244", folder="run")
    assert np.mean(priorities[1] == saved(again)["training"]["buffer"]["leaves"]) > 0.7
    assert (len(set(priorities[0])) > 20, again.summary["resume_exact"], again.summary["updates"]) == (True, False, 51)


def test_a_replay_too_large_for_the_device_stays_on_the_host(train, device, monkeypatch):
    monkeypatch.setattr("rltrain.run.replay.free_bytes", lambda _: 1000)
    assert "Replay stays in host memory" in train(f"device={device} trainer.total_steps=60").out
    assert "trainer.replay_on: replay needs" in train(f"device={device} trainer.replay_on=device").err


def test_a_diverged_run_stops_before_it_saves(train, device):
    run = train(f"device={device} agent.lr=1e30")
    assert (run.status, "diverged" in run.err, Checkpoints(run.folder).states()) == (1, True, [])


def test_the_compiled_priority_step_loses_no_write(device, monkeypatch):
    if device == "cpu":
        # This still rewrites the writes in place, and leaves out Inductor's C++ build, which a GPU does not use.
        compile_graph = torch.compile
        monkeypatch.setattr(torch, "compile", lambda graph, **_: compile_graph(graph, backend="aot_eager"))
    buffer = Stepwise(spaces.Discrete(2), spaces.Discrete(2), 4, PerConfig(alpha=0.5), device=torch.device(device))
    for _ in range(3):
        buffer.add([0], [0], [0], [0], [False], [False])
    batch, td_errors = buffer.on_device.empty_batch(2), torch.tensor([[-9.0], [4.0]], device=device)
    batch.indices.copy_(torch.tensor([0, 2]))
    executor = GpuExecutor("compiled", torch.device(device), overlaps=False, tf32=False)
    program = executor.bind("learning", buffer.on_device.steps_around(batch, td_errors)[1])
    program()
    # A new transition shows whether the largest priority was written.
    buffer.add([0], [0], [0], [0], [False], [False])
    assert buffer.state_views()["leaves"][:4] == pytest.approx([3, 1, 2, 3])
    assert (executor.compiled_programs, buffer.on_device.priorities["has_diverged"]) == (1, False)
    td_errors.fill_(torch.nan)
    program()
    assert buffer.on_device.priorities["has_diverged"]


@pytest.mark.slow
@pytest.mark.parametrize("words", ["", "agent=auto env=pendulum trainer.replay_on=device"])
def test_compiled_graphs_agree(train, device, words):
    common = f"device={device} trainer.total_steps=64 buffer.n_step=3 {words}"
    run = train(common, "trainer.compile=true")
    assert run.err == ""
    compiled, traced = saved(run), saved(train(common))
    assert compiled["training"]["buffer"]["leaves"] == pytest.approx(traced["training"]["buffer"]["leaves"], abs=1e-3)
    assert flat(compiled) == pytest.approx(flat(traced), abs=1e-5)


def model_on(device, overrides, masks=False):
    spec = small_model(overrides).spec
    config = composed("tuned=none", "network.hidden=[16]", *overrides.split())
    return build_model(describe_model(config, spec, masks), spec, torch.device(device))


@pytest.mark.parametrize("agent", AGENTS)
def test_no_agent_makes_a_tensor_on_the_host(agent):
    """A copy from the host cannot be captured. The meta device shows one without a GPU."""
    model = model_on("meta", f"agent={agent} normalizer.observations=true", masks=agent in DISCRETE)
    batch = random_batch(model)
    state, fields = tree_map(lambda tensor: tensor.to("meta"), (model.state, fields_of(batch)))
    hyper = {name: torch.zeros((), device="meta") for name in model.agent.hyperparameters(0, 0)}
    with OnlyOn("meta"):
        model.act(state, fields["states"], fields["masks"], Noise(device=model.device), hyper)
        model.agent.update(state, model.prepare_batch(state, type(batch)(**fields)), Noise(device=model.device), hyper)


def test_history_makes_no_tensor_on_the_host():
    history = History(EnvSpec(spaces.Box(0, 9, (1,)), spaces.Discrete(3)), 3, 1)
    observations, carry = torch.zeros(2, 1, device="meta"), torch.zeros(2, history.size, device="meta")
    with OnlyOn("meta"):
        carry = history.next_carry(observations, torch.zeros(2, device="meta"), carry)
        assert history.extend(observations, carry)[1].shape == (2, *history.space[1].shape)


class OnlyOn(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        assert getattr(result, "device", torch.device(self.device)).type == self.device, func
        return result

import functools

import numpy as np
import pytest
import torch
from support import random_batch, small_model

from rltrain.learning import recurrent
from rltrain.networks.memory import Gru
from rltrain.networks.noise import Noise
from rltrain.policy.loading import read_policy
from rltrain.replay import views
from rltrain.utils.errors import RltrainError
from rltrain.utils.trees import tree_map, walk

GRU = "network.memory=gru"
SHORT = "trainer.total_steps=100 trainer.eval_every=null trainer.compile=eager"


@pytest.fixture(autouse=True)
def _short_sequences(monkeypatch):
    """Tracing takes as long as a sequence is."""
    monkeypatch.setattr(views, "LENGTH", 4)
    monkeypatch.setattr("rltrain.replay.rollout.LENGTH", 8)


def recurrent_model(agent):
    """A model with random weights, and a batch of two sequences of four steps."""
    np.savez("logs.npz")
    own = "agent.entropy_weight=0" if agent == "ppo" else "data.source=logs.npz"
    model = small_model(f"agent={agent} {GRU} {own}")
    for network in ("critics", "target_critics"):
        model.state.get(network, {"params": torch.zeros(1)})["params"].normal_(0, 0.3)
    batch, steps = random_batch(model), torch.arange(8)
    batch.sequences = {"states": batch.states.view(4, 2, 3), "memories": torch.rand(4, 2, model.memory_size)}
    batch.sequences |= {"steps": steps, "last_steps": steps, "last_actions": batch.actions}
    return model, batch


def test_the_unrolled_gru_and_its_gradients_are_torchs():
    torch.manual_seed(0)
    ours, theirs = Gru(3, 5), torch.nn.GRUCell(3, 5)
    pairs = [
        (ours.from_input.weight, theirs.weight_ih),
        (ours.from_state.weight, theirs.weight_hh),
        (ours.from_input.bias, theirs.bias_ih),
        (ours.from_state.bias, theirs.bias_hh),
    ]
    for own, other in pairs:
        other.data = own.data
    inputs, state, keeps, pull = torch.randn(7, 2, 3), torch.randn(2, 5), torch.ones(7, 2, 1), torch.randn(7, 2, 5)
    keeps[3, 1] = 0
    unrolled, stepped = ours.unroll(inputs, state, keeps), []
    for step in range(7):
        stepped.append(state := theirs(inputs[step], state * keeps[step]))
    ((unrolled + torch.stack(stepped)) * pull).sum().backward()
    torch.testing.assert_close(unrolled, torch.stack(stepped))
    for own, other in pairs:
        torch.testing.assert_close(own.grad, other.grad)


@pytest.mark.parametrize("overrides", ["agent=auto buffer.n_step=3 trainer.learning_starts=60", "agent=ppo"])
def test_unrolling_gives_what_acting_gave_and_no_sequence_leaks(train, monkeypatch, overrides):
    """With frozen weights, a state that is unrolled must be the one that was stored a step later."""
    with_features, checked = recurrent.unroll, []

    def check(memory, state, batch, unroll=None):
        result, given = with_features(memory, state, batch, unroll), batch.sequences
        memories, (seeds, times) = given["memories"], given["states"].unbind(-1)
        features = memory(state["memory"], given["states"], memories, True)
        follows = memories[1:, :, -1] == memories[:-1, :, -1] + 1
        if "ppo" in overrides:
            follows &= batch.weights.view(*memories.shape[:2])[1:] > 0
        else:
            follows = follows.cumprod(0).bool()
            assert (seeds == seeds[0]).all()
            assert (batch.next_states[:, 1] == times.flatten()[given["last_steps"]] + 1).all() or not seeds.any()
        torch.testing.assert_close(features[:-1, :, -64:][follows], memories[1:, :, :64][follows])
        assert (memories[..., -1] == times).all()
        assert (given["states"].flatten(0, 1)[given["steps"]] == batch.states).all()
        checked.append(int(follows.sum()))
        return result

    monkeypatch.setattr(recurrent, "unroll", check)
    frozen = "agent.lr=1e-30 normalizer.observations=false trainer.compile=eager sampler.num_envs=3"
    assert train(GRU, overrides, frozen, "env.id=toys:Tagged trainer.total_steps=150").status == 0
    assert sum(checked) > 50


def test_ppos_first_ratio_is_one(train):
    run = train(GRU, "agent=ppo agent.lr=1e-30 env.id=toys:Match", SHORT)
    assert max(abs(line["agent/kl"]) + line["agent/clipped_share"] for line in run.metrics) < 1e-7


@pytest.mark.parametrize(("agent", "steps"), [("auto", 1400), ("ppo", 2400)])
def test_it_learns_what_no_memory_can(train, agent, steps):
    pace = "trainer.updates_per_step=0.5 buffer.capacity=1000" if agent == "auto" else "buffer.epochs=4"
    run = train(
        GRU,
        f"agent={agent} env.id=controls:Cue trainer.total_steps={steps} trainer.eval_every=null",
        pace,
        "agent.lr=3e-3 trainer.eval_episodes=20 trainer.batch_size=40",
    )
    assert (run.summary["eval_return"], "eagerly" in run.err) == (1, False)


@pytest.mark.parametrize(
    "overrides",
    [
        "agent=auto env.id=controls:Guarded +env.kwargs.form=nested",
        "agent=auto env.id=toys:Spaces +env.kwargs.observations=nested env.frame_stack=2 sampler=threads",
        "agent=ppo env.id=toys:vector env.vectorized=true +env.kwargs.mode=NextStep",
    ],
)
@pytest.mark.filterwarnings("ignore:.*Casting input x")
def test_it_resumes_exactly_in_the_middle_of_an_episode(train, stopping_after, overrides):
    with stopping_after(59):
        assert train(GRU, SHORT, overrides, folder="run").summary["status"] == "interrupted"
    resumed = train(GRU, SHORT, overrides, folder="run")
    assert (resumed.weights, resumed.summary["resume_exact"]) == (train(GRU, SHORT, overrides).weights, True)


@pytest.mark.parametrize(
    ("agent", "losses"), [("bc", ["actor"]), ("iql", ["actor", "critic"]), ("ppo", ["policy", "value"])]
)
def test_the_memory_gets_the_gradient_of_the_agents_losses(monkeypatch, agent, losses):
    """Autograd through the GRU and the agent in one graph is the reference."""
    model, batch = recurrent_model(agent)
    state, hyper = model.state, tree_map(torch.tensor, model.agent.hyperparameters(0, 0) | {"value_weight": 1.0})
    learned = model.update(model.agent.update, state, batch, Noise(), hyper | {"max_grad_norm": torch.tensor(1e9)})[0]
    monkeypatch.setattr(torch.autograd, "grad", functools.partial(torch.autograd.grad, retain_graph=True))
    memory = model.memory.trainable(state["memory"])
    unrolled = recurrent.unroll(model.memory, state, model.prepare_batch(state, batch), memory)
    metrics = model.agent.update(state, unrolled, Noise(), hyper)[2]
    expected = memory.gradients(sum(metrics[f"loss/{name}"] for name in losses))[0]
    # After one step, Adam's mean is a tenth of the gradient.
    torch.testing.assert_close(10 * learned["memory_optimizer"]["mean"], expected, atol=1e-5 * expected.norm(), rtol=0)
    assert expected.any()


def test_an_update_that_drops_the_memorys_gradient_is_refused():
    model, batch = recurrent_model("bc")

    def rebuilding(*arguments):
        state, *rest = model.agent.update(*arguments)
        return state | {"actor": {key: state["actor"][key] for key in ("params", "buffers")}}, *rest

    hyper = tree_map(torch.tensor, model.agent.hyperparameters(0, 0))
    with pytest.raises(RltrainError, match="must return actor with every key"):
        model.update(rebuilding, model.state, batch, Noise(), hyper)


@pytest.mark.parametrize(
    ("overrides", "name"),
    [
        ("agent=dqn", "DQN. Use agent=auto"),
        ("agent=auto env=tictactoe", "two-player games"),
        ("agent=auto buffer._target_=edits.Doubling", "a buffer of your own"),
    ],
)
def test_what_it_does_not_work_with_is_named(train, overrides, name):
    assert f"network.memory: does not work with {name}" in train(GRU, overrides).err


@pytest.mark.parametrize("overrides", ["agent=auto", f"agent=ppo {GRU}"])
def test_an_encoders_subclass_keeps_its_forward(train, overrides):
    assert "my own forward" in train(overrides, "network._target_=edits.Broken").err


@pytest.mark.parametrize("agent", ["auto", "ppo"])
def test_a_batch_norm_sees_the_steps_as_they_come(train, monkeypatch, agent):
    monkeypatch.setattr(views, "LENGTH", 16)
    network = "network._target_=edits.Normed network.hidden=null network.layer_norm=null normalizer.observations=false"
    run = train(GRU, SHORT, f"agent={agent} env.id=controls:Cue", network)
    # The second input counts 0, 1, 2.
    means = [
        array
        for path, array in walk(read_policy(run.folder, False)["weights"]["memory"])
        if "running_mean" in str(path)
    ]
    assert means[0][1] == pytest.approx(1, abs=0.15)


def test_a_warm_start_needs_the_same_memory(train, trained):
    assert "network.memory must be" in train(GRU, f"agent=auto trainer.init_from={trained().folder}").err

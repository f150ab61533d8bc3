import numpy as np
import onnxruntime
import pytest
import torch

from rltrain import load_policy
from rltrain.learning import recurrent
from rltrain.networks.gru import Gru
from rltrain.policy.loading import read_policy
from rltrain.replay import sequences
from rltrain.utils.trees import walk

GRU = "network.memory=gru"
SHORT = "trainer.total_steps=120 trainer.eval_every=null"


@pytest.fixture(autouse=True)
def _short_sequences(monkeypatch):
    """Tracing takes as long as a sequence is."""
    monkeypatch.setattr(sequences, "LENGTH", 4)
    monkeypatch.setattr("rltrain.replay.rollout.LENGTH", 8)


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
    assert train(GRU, overrides, frozen, "env.id=toys:Tagged trainer.total_steps=400").status == 0
    assert sum(checked) > 50


def test_ppos_first_ratio_is_one(train):
    run = train(GRU, "agent=ppo agent.lr=1e-30 env.id=toys:Match", SHORT)
    assert max(abs(line["agent/kl"]) + line["agent/clipped_share"] for line in run.metrics) < 1e-7


@pytest.mark.parametrize(("agent", "steps"), [("auto", 900), ("ppo", 4000)])
def test_it_learns_what_no_memory_can(train, agent, steps):
    pace = "trainer.updates_per_step=0.5 buffer.capacity=1000" if agent == "auto" else "buffer.epochs=4"
    run = train(
        GRU,
        f"agent={agent} env.id=controls:Cue trainer.total_steps={steps} trainer.eval_every=null",
        pace,
        "agent.lr=3e-3 trainer.eval_episodes=20 trainer.batch_size=40",
    )
    assert run.summary["eval_return"] == 1


@pytest.mark.parametrize(
    "overrides",
    [
        "agent=auto env.id=controls:Guarded +env.kwargs.form=nested",
        "agent=auto env.id=toys:Spaces +env.kwargs.observations=nested env.frame_stack=2 sampler=threads trainer.compile=eager",
        "agent=ppo env.id=toys:vector env.vectorized=true +env.kwargs.mode=NextStep",
    ],
)
@pytest.mark.filterwarnings("ignore:.*Casting input x")
def test_it_resumes_exactly_in_the_middle_of_an_episode(train, stopping_after, overrides):
    with stopping_after(59):
        assert train(GRU, SHORT, overrides, folder="run").summary["status"] == "interrupted"
    resumed = train(GRU, SHORT, overrides, folder="run")
    assert (resumed.weights, resumed.summary["resume_exact"]) == (train(GRU, SHORT, overrides).weights, True)
    assert "eagerly" not in resumed.err


def test_it_deploys(train, rltrain):
    run = train(GRU, SHORT, "agent=ppo env=pendulum env.max_episode_steps=9")
    policy = load_policy(run.folder)
    with pytest.raises(ValueError, match=r"policy\.start\(\)"):
        policy.act(np.zeros(3))
    assert "memory: float32[batch, 66]" in rltrain("export", run.folder, "--output", "policy.onnx").out
    session, memory = onnxruntime.InferenceSession("policy.onnx"), np.zeros((1, 66), np.float32)
    actor, other, actions = policy.start(), policy.start(), []
    for _ in range(4):
        other(np.zeros(3))
        action, memory = session.run(
            ["action", "next_memory"], {"observation": np.ones((1, 3), np.float32), "memory": memory}
        )
        actions.append(actor(np.ones(3))[0])
        assert actions[-1] == pytest.approx(action[0, 0], abs=1e-6)
    assert len(set(actions)) == 4


@pytest.mark.parametrize(
    ("overrides", "name"),
    [
        ("agent=dqn", "DQN, but with agent=auto"),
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
    monkeypatch.setattr(sequences, "LENGTH", 16)
    network = "network._target_=edits.Normed network.hidden=null network.layer_norm=null normalizer.observations=false"
    run = train(GRU, SHORT, f"agent={agent} env.id=controls:Cue trainer.compile=eager", network)
    # The second input counts 0, 1, 2.
    means = [
        array
        for path, array in walk(read_policy(run.folder, False)["weights"]["memory"])
        if "running_mean" in str(path)
    ]
    assert means[0][1] == pytest.approx(1, abs=0.15)


def test_a_warm_start_needs_the_same_memory(train, trained):
    assert "network.memory must be" in train(GRU, f"agent=auto trainer.init_from={trained().folder}").err

"""History as an input: when a run adds it, what replay gathers, and the policy that results."""

import functools
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from dead_time import Geared, Pipe, Season, blind_pendulum
from gymnasium import spaces

from rltrain import ReplayBuffer, load_policy
from rltrain.learning.feeds import Hold
from rltrain.networks.history import History
from rltrain.policy import export
from rltrain.policy.loading import read_policy
from rltrain.replay.history import TransitionsWithHistory
from rltrain.sampler.core import DirectSamplerCore
from rltrain.sampler.random_play import random_actions, random_draws
from rltrain.specs.spaces import EnvSpec
from rltrain.storage.checkpoints import Checkpoints
from rltrain.training.hidden_state import find_hidden_state

PIPE = (
    "agent=auto env=gym env.id=dead_time:Pipe trainer.learning_starts=400 buffer.capacity=420 trainer.total_steps=448 "
    "trainer.eval_every=300 trainer.compile=eager"
)


def found_in(make_env):
    with DirectSamplerCore.build(make_env) as core:
        core.reset_all_envs()
        hold = Hold(32, random := np.random.default_rng(0))
        for _ in range(800):
            if hold.is_over():
                draws = random_draws(core.spec.actions.layout, 1, False, random)
            core.step(random_actions(core.spec.actions.layout, draws, None))
    buffer = ReplayBuffer(core.spec.observation_space, core.spec.agent_action_space, 800)
    buffer.add_block(core.block)
    return find_hidden_state(buffer.ring, core.spec)


@pytest.mark.parametrize("options", [{"delay": 1}, {"delay": 12, "wild": 0.003}, {"discrete": True, "useless": 40}])
def test_dead_time_is_measured(options):
    finding = found_in(functools.partial(Pipe, **options))
    assert (finding.actions, finding.changes) == (options.get("delay", 3), 0)


def test_a_hidden_velocity_calls_for_changes_in_the_observation():
    assert found_in(blind_pendulum).changes


@pytest.mark.parametrize(
    "make_env",
    [lambda: Pipe(0, wild=0.02), lambda: Pipe(shows_pipe=True), Geared, Season, lambda: gym.make("Acrobot-v1")],
    ids=["wild readings", "a pipe that shows", "a pipe that is hard to read", "a season", "strong nonlinearity"],
)
def test_nothing_is_found_where_no_action_has_a_hidden_effect(make_env):
    assert found_in(make_env) is None


def test_replay_gathers_the_carries_that_acting_had():
    """Across two envs, episodes' ends, cuts, 2-step returns and the ring's wrap."""
    spec = EnvSpec(spaces.Box(0, 1e3, (1,)), spaces.MultiDiscrete([2, 3]))
    history, random = History(spec, 3, 2), np.random.default_rng(0)
    buffer = ReplayBuffer(spec.observation_space, spec.agent_action_space, 60, num_envs=2, n_step=2)
    buffer.view = TransitionsWithHistory(history)
    # Each observation is unique, and so names its carry.
    states, carry, carries = np.float32([[0], [500]]), torch.zeros(2, history.size), {}
    for step in range(50):
        actions, ends = random.integers(0, [2, 3], (2, 2)), random.random(2) < 0.15
        after = history.next_carry(torch.from_numpy(states), torch.from_numpy(actions), carry)
        carries |= zip([*states[:, 0], *states[:, 0] + 1], [*carry.tolist(), *after.tolist()], strict=True)
        buffer.add(states, actions, [0, 0], states + 1, ends, [False, False])
        ends[0] |= step % 13 == 0
        states, carry = states + 1 + ends[:, None], after * torch.from_numpy(~ends[:, None])
    batch = buffer.sample(400)
    # The oldest steps have lost those before them.
    rows = batch.indices >= 40 + 2 * history.steps
    for states, name in ((batch.states, "memories"), (batch.next_states, "next_memories")):
        assert batch.extras[name][rows].tolist() == [carries[state] for state in states[rows, 0].tolist()]
    assert not batch.extras["memories"][batch.indices < 42].any()


def test_the_inputs_are_actions_then_changes_then_missing_steps():
    history = History(EnvSpec(spaces.Box(0, 99, (1,)), spaces.Discrete(3)), 3, 1)
    carry = torch.zeros(1, history.size)
    for observation, action in ((10.0, 0), (14.0, 2)):
        carry = history.next_carry(torch.tensor([[observation]]), torch.tensor([action]), carry)
    assert history.extend(torch.tensor([[21.0]]), carry)[1].tolist() == [[2, 0, 0, 1, 0, 1, 0, 0, 0, 0, 0, 0, 7, 1]]


def test_a_run_adds_history_and_its_policy_needs_an_episodes_actor(trained, _one_table_of_onnx_operators):
    run = trained(PIPE)
    assert "So the inputs gain the last 3 actions," in run.out + run.err
    assert (run.summary["updates"], run.summary["resume_exact"]) == (12, True)
    policy = load_policy(run.folder)
    with pytest.raises(ValueError, match=r"last 3 actions .* policy\.start\(\)"):
        policy.act(np.zeros(1))
    export.export_policy(read_policy(run.folder, best=True), Path("policy.onnx"))
    session, memory = onnxruntime.InferenceSession("policy.onnx"), np.zeros((1, 4), np.float32)
    actor, actions = policy.start(), []
    for _ in range(4):
        action, memory = session.run(None, {"observation": np.ones((1, 1), np.float32), "memory": memory})
        actions.append(actor(np.ones(1))[0])
        assert actions[-1] == pytest.approx(action[0, 0], abs=1e-6)
    assert len(set(actions)) == 4


def test_null_forbids_history(train):
    assert load_policy(train(PIPE, "network.history=null").folder).act(np.zeros(1)).shape == (1,)


@pytest.mark.parametrize("has_updates", [False, True], ids=["at the decision", "after it"])
def test_a_killed_run_resumes_exactly(trained, train, rltrain, monkeypatch, has_updates):
    """Only one checkpoint is written, while config.yaml and the best policy run ahead of it."""
    whole, save, saves = trained(PIPE), Checkpoints.save_state, []

    def save_one(checkpoints, state):
        is_kept = state["policy"]["updates"] > 0 if has_updates else state["training"]["phase"] == "learning"
        if is_kept and not saves:
            saves.append(save(checkpoints, state))

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "save_state", save_one)
        run = train(PIPE, "trainer.checkpoint_every=210")
    (run.folder / "summary.json").unlink()
    assert "Resuming from" in (resumed := rltrain("resume", run.folder)).out + resumed.err
    assert (run.weights, run.summary["resume_exact"]) == (whole.weights, True)


def test_init_from_keeps_the_history(trained, train):
    start = f"trainer.init_from={trained(PIPE).folder} trainer.total_steps=16"
    run = train(PIPE.replace("trainer.total_steps=448", start))
    assert read_policy(run.folder, best=False)["config"]["network"]["history"] == [3, 0]
    refused = train(PIPE.replace("trainer.total_steps=448", start), "network.history=null")
    assert "network.history must be as it was" in refused.err

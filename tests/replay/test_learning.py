"""Features together, through the command. Each score is out of reach without either feature."""

import numpy as np
import pytest

from rltrain.replay import views

GRU = "network.memory=gru trainer.batch_size=64 trainer.eval_every=null trainer.eval_episodes=20"
CUE = "env.id=controls:Cue data.source=logs.npz"
GRID = "agent=auto env.id=goals:Grid network.hidden=[64] agent.lr=1e-2 sampler.num_envs=8 buffer.capacity=4000"


@pytest.fixture(autouse=True)
def _short_sequences(monkeypatch):
    """Tracing takes as long as a sequence is, and these episodes are short."""
    monkeypatch.setattr(views, "LENGTH", 4)
    monkeypatch.setattr(views, "_TRANSITIONS_PER_SEQUENCE", 4)


def write_cue_logs(share_right):
    """Episodes of `controls:Cue`, whose last action is the right one this often."""
    random = np.random.default_rng(0)
    signs, actions = random.choice([-1, 1], 100), random.integers(2, size=(100, 3))
    actions[:, 2] = (signs > 0) == (random.random(100) < share_right)
    states = np.zeros((100, 4, 2), np.float32)
    states[:, 0, 0], states[..., 1] = signs, np.arange(4)
    ends = np.tile([False, False, True], 100)
    rewards = ends * (actions[:, 2] == (signs > 0)).repeat(3)
    pairs = {"observations": states[:, :3].reshape(-1, 2), "next_observations": states[:, 1:].reshape(-1, 2)}
    np.savez("logs.npz", **pairs, actions=actions.ravel(), rewards=np.float32(rewards), terminals=ends)


@pytest.mark.parametrize(
    ("share_right", "overrides"),
    [
        (1.0, "agent=bc data.updates=60 trainer.total_steps=0"),
        (0.5, "agent=iql data.updates=200 trainer.total_steps=0"),
        (0.5, "agent=auto data.updates=200 trainer.total_steps=60 data.share=0.5 buffer.n_step=1 agent.polyak=0.3"),
    ],
)
def test_a_memory_learns_from_logs(train, share_right, overrides):
    """With no memory, each scores 0.65, which is chance over these 20 episodes."""
    write_cue_logs(share_right)
    assert train(GRU, CUE, "agent.lr=3e-3", overrides).summary["eval_return"] == 1


def test_a_memory_learns_with_hindsight(train, monkeypatch):
    """The goals are out of random play's reach, and only the first observation shows which way the controls work."""
    monkeypatch.setattr(views, "LENGTH", 7)
    run = train(
        GRU,
        GRID,
        "+env.kwargs.cue=true trainer.total_steps=4000 trainer.updates_per_step=0.25 trainer.log_every=1000",
        "agent.explore_middle=0.5 agent.lr=5e-3 agent.shrink=0.03 agent.hold_steps=4 buffer.n_step=1",
    )
    assert run.summary["success_rate"] >= 0.85


def test_hindsight_learns_a_reward_that_reads_info(train):
    """The best return is -4. Each toll costs 0.5 more, and with no hindsight it scores -6.7."""
    others = GRU.removeprefix("network.memory=gru")
    run = train(GRID, others, "+env.kwargs.toll=0.5 trainer.total_steps=1600 trainer.log_every=1000")
    assert "Hindsight is on" in run.out
    assert run.summary["eval_return"] > -4.4


@pytest.mark.parametrize(
    "overrides", [f"{CUE} data.updates=10", "env.id=goals:Tolled buffer.n_step=2 env.frame_stack=2"]
)
def test_they_resume_exactly(train, stopping_after, overrides):
    write_cue_logs(0.5)
    settings = "agent=auto network.memory=gru trainer.compile=eager trainer.total_steps=80 trainer.eval_episodes=0"
    with stopping_after(45):
        stopped = train(settings, overrides, folder="stopped").summary
    assert stopped["status"] == "interrupted" and stopped["updates"] > 0 and stopped["env_steps"] > 40
    resumed = train(settings, overrides, folder="stopped")
    assert (resumed.weights, resumed.summary["resume_exact"]) == (train(settings, overrides).weights, True)
    assert "Hindsight is off" not in resumed.err

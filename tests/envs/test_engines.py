import sys

import numpy as np
import pytest
import toys
from gymnasium import spaces
from sampling import play, resume, sampled

from rltrain import BatchEngine, DirectSamplerCore
from rltrain.envs.arcade import AtariEnvs, MinAtarEnvs
from rltrain.envs.builders import GymEnvs

MODES = [(mode, hidden) for mode in ("NextStep", "SameStep", "Disabled") for hidden in (False, True)]


@pytest.mark.parametrize(("mode", "hidden"), MODES)
def test_autoreset_never_joins_two_episodes(mode, hidden):
    core = sampled(GymEnvs("toys:vector", {"mode": mode, "hidden": hidden}, vectorized=True, frame_stack=2), 20)
    episodes, buffer = core.drain_episodes(), core.buffers_mut()[1]
    assert len(episodes) >= 10
    assert {(episode.score, episode.length) for episode in episodes} == {(3, 3)}
    times = np.concatenate([buffer.states, buffer.next_states], axis=1)[~buffer.dropped, :, 0]
    assert times[:15].tolist() == [[0, 0, 0, 1], [0, 1, 1, 2], [1, 2, 2, 3]] * 5


@pytest.mark.parametrize(
    "builder",
    [
        GymEnvs("toys:vector", {"mode": "NextStep", "hidden": True, "masked": True}, vectorized=True),
        GymEnvs("toys:vector", {"mode": "SameStep", "hidden": True, "masked": True}, vectorized=True),
        GymEnvs("toys:Masked-v0", {"way": "method"}, vectorized=True),
    ],
)
def test_a_vector_envs_masks_are_those_of_each_state(builder):
    """The env refuses an illegal action. It allows two actions in a live state, and none in a final one."""
    steps = sampled(builder, 30).buffers_mut()[0]
    assert set(steps.masks[~steps.dropped].sum(axis=1)) == {2}
    assert set(steps.next_masks[steps.terminated].sum(axis=1)) == {0}


def test_gymnasiums_own_native_cartpole_trains(train):
    last = train("agent=ppo env.vectorized=true trainer.total_steps=80 trainer.compile=eager").metrics[-1]
    assert last["eval/return"] == last["eval/length"] > 5


class Counts(toys.Toy):
    def __init__(self):
        super().__init__(length=3)

    def info(self):
        return {"t": self.t, "parts": {"twice": 2.0 * self.t}, "note": "text"}


def counting_vector(num_envs, mode):
    return toys.Native(toys.gym.vector.SyncVectorEnv([Counts] * num_envs, autoreset_mode=mode))


class CountingBatch(BatchEngine):
    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(2)

    def __init__(self, num_envs):
        self.t = np.zeros(num_envs, np.int64)

    def reset(self, rows, seeds, out):
        self.t[rows] = out.obs[rows] = 0

    def step(self, actions, out):
        self.t += 1
        out.obs[:], out.decision_id[:], out.terminated[:] = self.t, self.t, self.t == 3
        return {"t": self.t, "parts": {"twice": 2.0 * self.t}}


@pytest.mark.parametrize(
    ("builder", "mode"),
    [
        (Counts, "inline"),
        (GymEnvs(f"{__name__}:Counts", frame_stack=2), "threads"),
        (GymEnvs(f"{__name__}:counting_vector", {"mode": "SameStep"}, vectorized=True), "inline"),
        (GymEnvs(f"{__name__}:counting_vector", {"mode": "NextStep"}, vectorized=True), "threads"),
        (GymEnvs(f"{__name__}:CountingBatch", frame_stack=2), "inline"),
    ],
)
def test_each_steps_info_is_recorded_with_it_and_summed(builder, mode):
    with DirectSamplerCore.build(builder, mode, 3, num_workers=2) as core:
        core.records_info = True
        block, means = play(core, 7).block, core.drain_info().means()
    steps = {name: column[:7, 2][~block.dropped[:7, 2]][:6].tolist() for name, column in block.extras.items()}
    assert (steps["info/t"], steps["info/parts/twice"]) == ([1, 2, 3] * 2, [2, 4, 6] * 2)
    assert (means["final_info/t"], means["info/parts/twice"]) == (3, 2 * means["info/t"])


def test_info_comes_from_worker_processes():
    with DirectSamplerCore.build(toys.Informative, "processes", 2, num_workers=1) as core:
        core.records_info = True
        assert play(core, 6).block.extras["info/is_success"][:6, 1].tolist() == [0, 0, 0, 0, 1, 0]


def test_atari_scores_are_the_games_own_and_its_episodes_are_restored():
    core = sampled(AtariEnvs("ALE/SpaceInvaders-v5", frame_stack=4), 150, num_envs=1)
    assert (core.out.obs.shape, core.block.rewards.max() >= 5) == ((1, 4, 84, 84), True)
    assert resume(AtariEnvs("pong", max_episode_steps=25, frame_stack=4), 30, num_envs=1) == ("", True)


@pytest.mark.parametrize(
    "builder",
    [
        pytest.param(
            GymEnvs("LunarLander-v3"),
            marks=pytest.mark.skipif(sys.version_info >= (3, 14), reason="Box2D has no wheels"),
        ),
        GymEnvs("Hopper-v5"),
        MinAtarEnvs("MinAtar/Breakout-v1"),
    ],
)
def test_each_extras_envs_resume_exactly(builder):
    assert resume(builder, 45) == ("", True)


def test_the_atari_preset_trains(train):
    short = "trainer.total_steps=44 trainer.batch_size=2 trainer.eval_episodes=0 trainer.compile=eager"
    assert train("env=atari sampler.num_envs=1 trainer.updates_per_step=0.5", short).summary["updates"] == 2

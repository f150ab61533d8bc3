import sys

import numpy as np
import pytest

from rltrain import DirectSampler, DirectSamplerCore, load_policy
from rltrain.envs.atari import AtariEnvs
from rltrain.envs.builders import GymEnvs
from rltrain.sampler.hooks import StepsHook

MODES = [(mode, hidden) for mode in ("NextStep", "SameStep", "Disabled") for hidden in (False, True)]


@pytest.mark.parametrize(("mode", "hidden"), MODES)
def test_autoreset_never_joins_two_episodes(mode, hidden):
    builder = GymEnvs("toys:vector", {"mode": mode, "hidden": hidden}, vectorized=True, frame_stack=2)
    with DirectSamplerCore.build(builder, num_envs=2) as core:
        DirectSampler(core, StepsHook(20)).collect(lambda *_: np.zeros(2, np.int64))
        episodes, buffer = core.drain_episodes(), core.buffers_mut()[1]
    assert len(episodes) >= 10
    assert {(episode.score, episode.length) for episode in episodes} == {(3, 3)}
    times = np.concatenate([buffer.states, buffer.next_states], axis=1)[~buffer.dropped, :, 0]
    assert times[:15].tolist() == [[0, 0, 0, 1], [0, 1, 1, 2], [1, 2, 2, 3]] * 5


@pytest.mark.parametrize(("mode", "agent"), [("NextStep", "ppo"), ("NextStep", "dqn"), ("SameStep", "dqn")])
def test_masks_of_a_native_vector_env(train, mode, agent):
    run = train(
        f"agent={agent} env.id=toys:vector env.vectorized=true +env.kwargs={{mode:{mode},hidden:true,masked:true}}"
    )
    assert (run.status, run.err) == (0, "")
    assert run.metrics[-1]["train/length"] == 5


def test_a_vector_env_gives_the_masks_of_its_envs_method(train):
    run = train("env.id=toys:Masked-v0 env.vectorized=true +env.kwargs.way=method")
    assert (run.status, run.metrics[-1]["train/length"]) == (0, 5)


def test_gymnasiums_own_native_cartpole(train):
    last = train("env.vectorized=true").metrics[-1]
    assert last["eval/return"] == last["eval/length"] > 5


def test_atari_scores_are_the_games_own():
    with DirectSamplerCore.build(AtariEnvs("ALE/SpaceInvaders-v5", frame_stack=4), num_envs=2) as core:
        DirectSampler(core, StepsHook(150)).collect(lambda *_: np.ones(2, np.int64))
        assert core.out.obs.shape == (2, 4, 84, 84)
        assert core.block.rewards.max() >= 5


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param(
            "env=lunarlander", marks=pytest.mark.skipif(sys.version_info >= (3, 14), reason="Box2D has no wheels")
        ),
        "env=mujoco agent=sac",
        "env=minatar agent=rainbow",
        "env=atari env.max_episode_steps=25 trainer.batch_size=2 trainer.eval_episodes=1",
    ],
)
def test_each_extra_trains_and_resumes_exactly(train, stopping_after, overrides):
    overrides += " trainer.total_steps=100 trainer.eval_max_steps=30"
    with stopping_after(90):
        assert train(overrides, folder="stopped").status == 143
    resumed = train(overrides, folder="stopped")
    assert resumed.weights == train(overrides).weights
    assert resumed.summary["resume_exact"]
    policy = load_policy(resumed.folder)
    assert policy.action_space.contains(policy.act(policy.observation_space.sample()))

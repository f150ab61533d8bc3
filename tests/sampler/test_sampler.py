import functools
from pathlib import Path

import numpy as np
import pytest
import toys
from gymnasium import spaces
from sampling import sampled

from rltrain import BatchOutMinimalBuffers, Collect, DirectSampler, DirectSamplerCore, SamplerExecutionMode
from rltrain.sampler.direct import StepsHook
from rltrain.utils.errors import EnvError


def first_action(observations, masks):
    return np.zeros(len(observations), np.int64)


def test_the_nine_buffers_and_their_views():
    out = BatchOutMinimalBuffers.allocate(4, spaces.Box(0, 9, (2,), np.int32), spaces.Discrete(3))
    assert {name: array.dtype.name for name, array in vars(out).items()} == {
        "obs": "int32", "masks": "uint8", "rewards": "float32", "terminated": "bool", "truncated": "bool",
        "actor": "int8", "decision_id": "uint32", "engine_status": "uint8", "spec_hash": "uint64",
    }  # fmt: skip
    out.view_mut(range(1, 3)).rewards[:] = 7
    assert out.view_mut().rewards.tolist() == [0, 7, 7, 0]


@pytest.mark.parametrize("mode", SamplerExecutionMode)
def test_steps_stay_in_their_episode_though_the_env_reuses_its_array(mode):
    with DirectSamplerCore.build(toys.Tagged, mode, 3, num_workers=2) as core:
        DirectSampler(core, StepsHook(30)).collect(first_action)
        for env, buffer in enumerate(core.buffers_mut()):
            assert len(buffer) == 30
            assert (buffer.next_states == buffer.states + np.array([0, 1])).all()
            assert (buffer.terminated[:-1] == (buffer.states[1:, 1] == 0)).all()
            assert core.out.decision_id[env] == core.out.obs[env, 1]
        assert set(core.out.spec_hash.tolist()) == {core.spec.hash}
        core.reset_all_envs()
        assert len(core.buffers_mut()[0]) == 0
        assert not core.out.obs[:, 1].any()


def test_no_two_envs_runs_or_evaluations_share_a_seed():
    seeds = []
    for seed in range(10):
        for evaluation in (False, True):
            with DirectSamplerCore.build(toys.Tagged, num_envs=4, seed=seed, evaluation=evaluation) as core:
                core.reset_all_envs()
                seeds += core.out.obs[:, 0].tolist()
    assert len(set(seeds)) == 80


def test_each_episode_has_its_own_seed():
    with DirectSamplerCore.build(toys.Tagged) as core:
        DirectSampler(core, StepsHook(30)).collect(first_action)
        seeds, times = core.buffers_mut()[0].states.T
    assert len(set(seeds)) == sum(times == 0) > 4


def test_a_time_limit_is_recorded_and_resets_the_env():
    with DirectSamplerCore.build(lambda: toys.Toy(2, terminates=False)) as core:
        DirectSampler(core, StepsHook(5)).collect(first_action)
        (steps,) = core.buffers_mut()
        assert (steps.states[:, 0].tolist(), steps.next_states[:, 0].tolist()) == ([0, 1, 0, 1, 0], [1, 2, 1, 2, 1])
        assert (steps.truncated.tolist(), steps.terminated.any()) == ([0, 1, 0, 1, 0], False)
        assert [(episode.score, episode.length) for episode in core.drain_episodes()] == [(2, 2), (2, 2)]


def test_a_failed_step_is_dropped_and_cuts_its_episode_in_that_round_alone():
    Path("armed").touch()
    with DirectSamplerCore.build(lambda: toys.Faulty("raise"), max_restarts=1) as core:
        sampler = DirectSampler(core, StepsHook(4))
        for marks in ([0, 0, 1, 0], [0, 0, 0, 0]):
            sampler.collect(first_action)
            assert core.block.dropped[:4, 0].tolist() == core.block.cut_before[:4, 0].tolist() == marks


def test_a_paused_round_keeps_its_steps():
    with DirectSamplerCore.build(toys.Toy) as core:
        sampler = DirectSampler(core, StepsHook(4))
        assert not sampler.collect(first_action, pause=lambda: core.env_steps == 2)
        assert sampler.collect(first_action)
        assert core.buffers_mut()[0].states[:, 0].tolist() == [0, 1, 2, 3]


def test_episodes_are_a_quota_for_each_env():
    class TwoEpisodes:
        def next_collect(self, core):
            return None if core.env_steps else Collect(episodes=2)

    with DirectSamplerCore.build([functools.partial(toys.Toy, n) for n in (2, 5)]) as core:
        DirectSampler(core, TwoEpisodes()).collect(first_action)
        assert [int(buffer.terminated.sum()) for buffer in core.buffers_mut()] == [5, 2]


@pytest.mark.parametrize("mode", ["inline", "threads"])
def test_spaces_must_agree(mode):
    with pytest.raises(EnvError, match="spec_hash"):
        DirectSamplerCore.build([toys.Toy, toys.Spaces], mode)


def test_one_seed_gives_the_same_steps_in_every_mode():
    def steps(mode, seed=0):
        return sampled(toys.Toy, 20, mode, 3, seed=seed, num_workers=2).block.state_dict()["next_states"].tolist()

    assert steps("inline") == steps("threads") == steps("processes") != steps("inline", seed=1)

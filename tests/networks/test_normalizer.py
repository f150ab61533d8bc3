import json

import numpy as np
import pytest
import toys

from rltrain import DirectSampler, DirectSamplerCore
from rltrain.networks.normalizer import Normalizer
from rltrain.sampler.hooks import StepsHook


def test_running_statistics_equal_those_of_all_the_data():
    normalizer, seen = Normalizer(observations=True, signed_log=False, rewards=True, clip=10), []
    state = normalizer.initial_state(toys.Toy.observation_space)
    with DirectSamplerCore.build(lambda: toys.Toy(2), num_envs=3) as core:
        for steps in (1, 4, 3):
            DirectSampler(core, StepsHook(steps)).collect(lambda *_: np.zeros(3, np.int64))
            normalizer.observe_states(state, core.block)
            normalizer.observe_rewards(state, core.block, gamma=0.5, reward_clip=0.1)
            seen += [buffer.states.copy() for buffer in core.buffers_mut()]
    assert state["observation0"]["shift"].numpy() == pytest.approx(np.concatenate(seen).mean(0), rel=1e-5)
    assert state["observation0"]["scale"].numpy() == pytest.approx(1 / np.concatenate(seen).std(0), rel=1e-5)
    assert state["returns"]["scale"].item() == pytest.approx(((0.1**2 + 0.15**2) / 2) ** -0.5)


def test_each_policy_reproduces_its_score_and_evaluation_changes_nothing(train, rltrain):
    overrides = "env=pendulum agent=td3 env.max_episode_steps=20 normalizer.observations=true agent.lr=0.05"
    run = train(overrides, "trainer.eval_every=20")
    assert run.weights == train(overrides, "trainer.eval_every=null").weights
    assert run.summary["best_eval_return"] > run.summary["eval_return"]
    for flags, key in (([], "eval_return"), (["--best"], "best_eval_return")):
        assert json.loads(rltrain("eval", run.folder, "--json", *flags).out)["return_mean"] == run.summary[key]


def test_the_first_rollout_is_already_learned_from_scaled_rewards(train):
    def first_value_loss(is_scaled):
        run = train(f"agent=ppo env=acrobot trainer.log_every=1 normalizer.rewards={is_scaled}")
        return next(line["loss/value"] for line in run.metrics if "loss/value" in line)

    assert first_value_loss(True) < first_value_loss(False) / 5

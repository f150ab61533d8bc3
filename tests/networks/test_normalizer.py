import json
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from gymnasium import spaces

from rltrain import BatchOutMinimalBuffers, DirectSampler, DirectSamplerCore
from rltrain.networks.inputs import ImageSpace, Inputs, bytes_as_measurements
from rltrain.networks.normalizer import Normalizer
from rltrain.sampler.direct import StepsHook
from rltrain.specs.spaces import EnvSpec
from rltrain.specs.trajectory import TrajectoryBlock
from rltrain.storage.migrations.checkpoints import migrate_checkpoint
from rltrain.utils.trees import tree_map

SPEC = EnvSpec(spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(2))


def after_seeing(values, dropped=(), signed_log=False, spec=SPEC):
    """A normalizer and its state, after one env's steps. Each value is a step's observation and its reward."""
    block = TrajectoryBlock(spec, 1, has_masks=False)
    out = BatchOutMinimalBuffers.allocate(1, spec.observation_space, spec.action_space)
    for step, value in enumerate(values):
        out.obs[:], out.rewards[:] = value, value
        block.begin_step(out, np.zeros(1))
        block.end_step()
        if step in dropped:
            block.drop([0])
    normalizer = Normalizer(observations=True, signed_log=signed_log, rewards=True, clip=3)
    state = normalizer.initial_state(spec.observation_space)
    normalizer.observe_states(state, block)
    normalizer.observe_rewards(state, block, gamma=0.5, reward_clip=np.inf)
    return normalizer, state


def test_observations_are_standardised_and_clipped():
    # The mean is 3 and the deviation 2.
    normalizer, state = after_seeing([1, 999, 5], dropped=[1])
    scaled = normalizer.scale_observations(state, torch.tensor([[4.0], [99], [-99]]))
    assert scaled[:, 0].tolist() == pytest.approx([0.5, 3, -3])


@pytest.mark.parametrize("dtype", [np.float64, np.int64, np.int32])
def test_a_small_change_on_a_large_offset_survives(dtype):
    spec = EnvSpec(spaces.Box(0, 2e9, (1,), dtype), SPEC.action_space)
    normalizer, state = after_seeing([1_700_000_001, 1_700_000_005], spec=spec)
    scaled = normalizer.scale_observations(state, torch.from_numpy(np.array([[1_700_000_004]], dtype)))
    assert (scaled.item(), scaled.dtype) == (pytest.approx(0.5), torch.float32)


def test_the_signed_log_applies_to_statistics_and_inputs_alike():
    # The logs are -1 and 3, of mean 1 and deviation 2.
    normalizer, state = after_seeing([1 - np.e, np.e**3 - 1], signed_log=True)
    scaled = normalizer.scale_observations(state, torch.tensor([[1 - np.e**2], [np.e**2 - 1]]))
    assert scaled[:, 0].tolist() == pytest.approx([-1.5, 0.5], abs=1e-5)


def test_statistics_saved_without_unit_free_scale_inputs_as_they_did():
    # A float32 input whose spread is near its rounding error, one in tiny units, and a constant float64 one.
    mean, variance = np.array([1e6 + 0.03, 0, 1e5 + 1e-3]), np.array([0.01, 1e-12, 0])
    old = {"mean": mean, "variance": variance, "count": np.array(1e9), "largest": np.array(0.0)}
    old |= {"shift": np.float32(mean), "scale": np.float32((variance + 1e-8) ** -0.5)}
    inputs = np.array([[1e6 + 0.125, 1e-6, 1e5 + 1e-3]])
    expected = (np.float32(inputs) - old["shift"]) * old["scale"]
    config = {"agent": {}, "normalizer": {"unit_free": False}}
    policy = {"config": config, "weights": {"normalizer": {"observation0": old}}}
    saved = migrate_checkpoint({"policy": policy}, 2, Path("run/checkpoints/best.npz"))["policy"]
    assert saved["config"]["normalizer"] == {}
    state = tree_map(torch.tensor, saved["weights"]["normalizer"])
    normalizer = Normalizer(observations=True, signed_log=False, rewards=False, clip=10)
    assert normalizer.scale_observations(state, torch.tensor(inputs)).numpy() == pytest.approx(expected)
    # A resumed run computes its next scale from the variance, and must get the same one.
    assert state["observation0"]["variance"].rsqrt().numpy() == pytest.approx(old["scale"])


def test_a_return_runs_on_through_a_dropped_step():
    # The returns are 2 and 6 + 2 / 2.
    normalizer, state = after_seeing([2, 999, 6], dropped=[1])
    assert normalizer.scale_rewards(state, torch.ones(1)).item() == pytest.approx(((2**2 + 7**2) / 2) ** -0.5)


def test_a_rare_reward_is_scaled_to_five_at_most():
    # The root mean square is 0.1, and alone would make it 10.
    normalizer, state = after_seeing([0] * 99 + [1])
    assert normalizer.scale_rewards(state, torch.ones(1)).item() == pytest.approx(5)


def test_running_statistics_equal_those_of_all_the_data():
    normalizer, seen = Normalizer(observations=True, signed_log=False, rewards=True, clip=10), []
    state = normalizer.initial_state(toys.Toy.observation_space)
    with DirectSamplerCore.build(lambda: toys.Toy(2), num_envs=3) as core:
        for steps in (1, 4, 3):
            DirectSampler(core, StepsHook(steps)).collect(lambda *_: np.zeros(3, np.int64))
            normalizer.observe_states(state, core.block)
            normalizer.observe_rewards(state, core.block, gamma=0.5, reward_clip=0.1)
            seen += [buffer.states.copy() for buffer in core.buffers_mut()]
    assert state["observation0"]["mean"].numpy() == pytest.approx(np.concatenate(seen).mean(0), rel=1e-5)
    assert state["observation0"]["scale"].numpy() == pytest.approx(1 / np.concatenate(seen).std(0), rel=1e-5)
    assert state["returns"]["scale"].item() == pytest.approx(((0.1**2 + 0.15**2) / 2) ** -0.5)


def test_each_policy_reproduces_its_score_and_evaluation_changes_nothing(train, rltrain):
    overrides = "env=pendulum agent=td3 env.max_episode_steps=20 normalizer.observations=true agent.lr=0.05 trainer.compile=eager"
    run = train(overrides, "trainer.eval_every=20")
    assert run.weights == train(overrides, "trainer.eval_every=null").weights
    assert run.summary["best_eval_return"] > run.summary["eval_return"]
    for flags, key in (([], "eval_return"), (["--best"], "best_eval_return")):
        assert json.loads(rltrain("eval", run.folder, "--json", *flags).out)["return_mean"] == run.summary[key]


def test_the_first_rollout_is_already_learned_from_scaled_rewards(train):
    def first_value_loss(is_scaled):
        run = train(
            f"agent=ppo env=acrobot trainer.log_every=1 trainer.total_steps=80 trainer.eval_max_steps=2 trainer.compile=eager normalizer.rewards={is_scaled}"
        )
        return next(line["loss/value"] for line in run.metrics if "loss/value" in line)

    assert first_value_loss(True) < first_value_loss(False) / 5


@pytest.mark.parametrize(("shape", "size"), [((3,), 1), ((7, 7), 1), ((7, 7, 3), 1), ((36, 36, 3), 2 / 255)])
def test_bytes_are_standardised_unless_they_are_frames(shape, size):
    spec = EnvSpec(spaces.Box(0, 255, shape, np.uint8), spaces.Discrete(2))
    space, normalizer = bytes_as_measurements(spec.observation_space), Normalizer(True, False, False, clip=3)
    block = TrajectoryBlock(spec, 2, has_masks=False)
    block.length, block.states[0, 1] = 1, 2
    normalizer.observe_states(state := normalizer.initial_state(space), block)
    inputs = Inputs(space, torch.device("cpu"))
    prepared = inputs(normalizer.scale_observations(state, torch.from_numpy(block.states[0])))
    assert prepared[1].unique().item() == pytest.approx(size)
    assert isinstance(inputs.space, ImageSpace) == (len(shape) > 1)

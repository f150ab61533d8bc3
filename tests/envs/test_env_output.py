"""Arguments that an env must get, and output of its own that must not be misread."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from rltrain import BatchEngine, DirectSampler, DirectSamplerCore
from rltrain.envs.builders import GymEnvs
from rltrain.sampler.direct import StepsHook
from rltrain.specs.actions import ActionMap
from rltrain.utils.errors import EnvError

HERE = __name__


def scores(builder, steps=12, evaluation=False):
    builder.place(0, 0, evaluation)
    with DirectSamplerCore.build(builder, num_envs=2) as core:
        actions = np.zeros((2, *core.spec.agent_action_space.shape), np.int64)
        DirectSampler(core, StepsHook(steps)).collect(lambda *_: actions)
        return {episode.score for episode in core.drain_episodes()}


class Tariff(gym.Env):
    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(3)

    def __init__(self, plant=None):
        self.plant = plant

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, float(sum(self.plant["prices"].values())), True, False, {}


gym.register("Tariff-v0", Tariff, kwargs={"plant": {"prices": {"day": 1, "night": 20}}})


def test_eval_kwargs_keep_their_siblings_at_any_depth():
    kwargs, changes = {"plant": {"prices": {"day": 1, "night": 20}}}, {"plant": {"prices": {"day": 3}}}
    builder = GymEnvs(f"{HERE}:Tariff", kwargs, eval_kwargs=changes)
    assert (scores(builder, evaluation=True), scores(builder)) == ({23}, {21})


@pytest.mark.parametrize("vectorized", [False, True])
def test_kwargs_keep_their_siblings_among_the_registered_arguments(vectorized):
    assert scores(GymEnvs("Tariff-v0", {"plant": {"prices": {"day": 3}}}, vectorized=vectorized)) == {23}
    assert scores(GymEnvs("Tariff-v0", vectorized=vectorized)) == {21}


class Gate(gym.Env):
    """Shows `mask` in one of the three ways. An env with an odd `index` shows `odd_mask`, if there is one."""

    observation_space = spaces.Dict(x=spaces.Discrete(1))

    def __init__(self, mask, way="info", sizes=None, index=0, odd_mask=None):
        self.mask, self.way = np.float32(odd_mask if odd_mask and index % 2 else mask), way
        self.action_space = spaces.MultiDiscrete(sizes) if sizes else spaces.Discrete(len(mask))
        if way == "method":
            self.action_masks = lambda: self.mask
        if way == "observation":
            self.observation_space = spaces.Dict(x=spaces.Discrete(1), action_mask=spaces.Box(-np.inf, 9, (len(mask),)))

    def reset(self, *, seed=None, options=None):
        shown = {"action_mask": self.mask.copy()}
        return {"x": 0} | (shown if self.way == "observation" else {}), shown if self.way == "info" else {}

    def step(self, action):
        observation, info = self.reset()
        return observation, 1.0, True, False, info


gym.register("Gate-v0", Gate)


@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.parametrize("way", ["info", "method", "observation"])
def test_a_mask_that_is_added_to_logits_is_refused(way, vectorized):
    assert scores(GymEnvs("Gate-v0", {"mask": [1.0, 0.0], "way": way}, vectorized=vectorized)) == {1}
    with pytest.raises(EnvError, match=r"action mask.* holds -inf, but each entry must be 1"):
        scores(GymEnvs("Gate-v0", {"mask": [0, -np.inf], "way": way}, vectorized=vectorized))


@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (spaces.Discrete(3), [0, -1e9, 0]),
        (spaces.Discrete(3), [0, 1, 2]),
        (spaces.Discrete(2), [0.5, 0.5]),
        (spaces.Discrete(2), [1, np.nan]),
        (spaces.MultiDiscrete([2, 3]), ([1, 1], [1, -1, 1])),
        (spaces.MultiBinary(2), [2, -1]),
        (spaces.Dict(gear=spaces.Discrete(2), power=spaces.Box(0, 1)), {"gear": [0, -np.inf]}),
    ],
)
def test_every_form_of_mask_has_its_entries_checked(space, mask):
    with pytest.raises(ValueError, match="it holds"):
        ActionMap(space).flat_mask(mask)


class ByteMasks(BatchEngine):
    observation_space, action_space, has_masks = spaces.Discrete(1), spaces.Discrete(2), True

    def __init__(self, num_envs):
        self.mask = [0, 255]

    def reset(self, rows, seeds, out):
        out.masks[rows] = self.mask

    def step(self, actions, out):
        out.decision_id[:] += 1


def test_a_batch_engines_mask_is_checked_too():
    with pytest.raises(EnvError, match="action mask holds 255"):
        scores(GymEnvs(f"{HERE}:ByteMasks"))


def test_a_dimension_with_no_legal_value_is_named():
    kwargs = {"sizes": [2, 3], "mask": [1] * 5, "odd_mask": [1, 1, 0, 0, 0]}
    with pytest.raises(EnvError, match=r"Env 1 .* no value for action\[1\] .*allow any one value") as caught:
        scores(GymEnvs("Gate-v0", kwargs, index_kwarg="index"))
    assert "instance" not in str(caught.value)
    nested = spaces.Dict(a=spaces.Box(0, 1), b=spaces.Discrete(2), c=spaces.MultiDiscrete([2, 2]))
    assert "action['c'][0]" in ActionMap(nested).why_no_action(np.uint8([1, 0, 0, 0, 1, 1]))


class Laps(gym.vector.VectorEnv):
    """Episodes of three steps that pay 1 each. It resets as `does`, declares `says`, and gives `key` in its info."""

    single_observation_space, single_action_space = spaces.Discrete(9), spaces.Discrete(2)

    def __init__(self, num_envs, does, says=None, key=None, pay=1.0):
        self.num_envs, self.does, self.key, self.pay = num_envs, does, key, pay
        self.metadata = {"autoreset_mode": AutoresetMode(says)} if says else {}

    def reset(self, *, seed=None, options=None):
        self.t = np.zeros(self.num_envs, np.int64)
        return self.t, {}

    def step(self, actions):
        is_reset = (self.t == 3) & (self.does == "NextStep")
        final = np.where(is_reset, 0, self.t + 1)
        ended = final >= 3
        self.t = np.where(ended & (self.does == "SameStep"), 0, final)
        info = {self.key: final, f"_{self.key}": ended} if self.key else {}
        return self.t, self.pay * ~is_reset, ended, ended & False, info


def laps(wrappers=(), **kwargs):
    return GymEnvs(f"{HERE}:Laps", kwargs, wrappers, vectorized=True)


@pytest.mark.parametrize(
    "kwargs",
    [
        {"does": "SameStep", "key": "final_obs", "pay": 0.0},
        {"does": "SameStep", "key": "final_observation", "pay": 0.0},
        {"does": "SameStep"},
        {"does": "SameStep", "says": "NextStep"},
        {"does": "SameStep", "says": "Disabled", "key": "final_obs"},
        {"does": "SameStep", "says": "SameStep"},
        {"does": "NextStep", "says": "SameStep"},
        {"does": "Disabled", "pay": 0.0},
    ],
    ids=str,
)
def test_a_vector_env_that_contradicts_its_autoreset_mode_is_refused(kwargs):
    with pytest.raises(EnvError, match="its autoreset_mode is"):
        scores(laps(**kwargs))


def test_a_vector_env_that_keeps_to_its_autoreset_mode_is_not():
    assert scores(laps(does="NextStep")) == scores(laps(does="NextStep", key="final_obs")) == {3}
    assert scores(laps(does="SameStep", says="SameStep", key="final_obs")) == {3}
    shifted = [lambda env: gym.wrappers.vector.TransformReward(env, lambda reward: reward + 1)]
    assert scores(laps(shifted, does="NextStep", says="NextStep")) == {6}

"""With their output weights at 0, as they start, the critics give their biases whatever they see."""

import functools
import math
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support import CPU, composed, flat

from benchmarks.envs import messy
from rltrain import Encoder, Normalizer
from rltrain.config.parsing import parse
from rltrain.config.resolving import resolve
from rltrain.networks.noise import Noise
from rltrain.policy.loading import read_policy
from rltrain.policy.models import build_model, describe_model
from rltrain.specs.batch import TransitionBatch
from rltrain.specs.spaces import EnvSpec
from rltrain.storage.folder import read_config

OBSERVATIONS = spaces.Box(-5, 5, (3,))
HYBRID = spaces.Dict(litres=spaces.Box(0, 8, (1,)), supplier=spaces.Discrete(2))
# Values are so small beside this spread that they are linear in the critics' outputs, to a thousandth.
SPREAD = 1000
about = functools.partial(pytest.approx, rel=2e-3)


def model_for(actions, *overrides):
    spec = EnvSpec(OBSERVATIONS, actions)
    config = composed("agent=auto", "tuned=none", "network.hidden=[8]", *overrides)
    config = resolve(config, spec)
    return build_model(describe_model(config, spec, True), spec, CPU)


def set_critics(model, name, *outputs, centre=0.0):
    """Each critic's output is a value, and then its advantages or the short horizon's value and 0."""
    tensors = model.agent.critics.unflatten(model.state[name]["params"])
    for critic, (value, *advantages) in enumerate(outputs):
        tensors[f"critics.{critic}.output.bias"].copy_(10 * torch.tensor([value, 0.0, *advantages]) / SPREAD)
    for key in model.state:
        if key.endswith("value_scale") and key.startswith("target") == name.startswith("target"):
            model.state[key] = {"centre": torch.tensor(float(centre)), "spread": torch.tensor(float(SPREAD))}


def batch_of(actions, rewards, discounts, weights, masks=None, next_masks=None):
    rewards, discounts, weights = (torch.tensor(column).float()[:, None] for column in (rewards, discounts, weights))
    masks, next_masks = (mask and torch.tensor(mask).bool() for mask in (masks, next_masks))
    states, indices = torch.ones(len(actions), 3), torch.arange(len(actions))
    return TransitionBatch(
        states, -states, torch.tensor(actions), rewards, discounts == 0, discounts, weights, indices, masks, next_masks
    )


def update(model, batch, progress=0):
    """The errors are in the values' units, and the metrics in spreads."""
    hyper = {name: torch.tensor(value) for name, value in model.agent.hyperparameters(progress, 0).items()}
    noise = Noise({"normal": torch.zeros(100), "uniform": torch.zeros(100)})
    state, errors, metrics = model.agent.update(model.state, batch, noise, hyper)
    return state, (SPREAD * errors).ravel().tolist(), {name: value.item() for name, value in metrics.items()}


def test_a_discrete_action():
    model = model_for(spaces.Discrete(3))
    # Advantages are centred, so the actions are worth 1, 2, 6 online, and 9, 5, 4 to the target.
    set_critics(model, "critics", [2, 0, 1, 5], centre=1)
    set_critics(model, "target_critics", [4, 5, 1, 0], centre=2)
    masks, next_masks = [[1, 1, 1], [1, 1, 0], [1, 1, 1]], [[1, 1, 1], [1, 1, 0], [1, 1, 1]]
    batch = batch_of([[2], [0], [1]], [1, 2, 7], [0.5, -0.5, 0], [0.2, 0.1, 0.1], masks, next_masks)
    state, errors, metrics = update(model, batch)
    # The online critic selects a legal action, and the target evaluates it: 1 + 4/2, 2 - 5/2 for an opponent's turn, and 7.
    # Half of each gap to the best legal action, 0, 1 and 4, comes off: 3, -1 and 5, for values of 6, 1 and 2.
    assert errors == about([3, 2, 3])
    assert metrics["loss/critic"] * SPREAD**2 == about((9 / 2 + 4 / 4 + 9 / 4) / 2)
    assert metrics["agent/q_mean"] == about(3)
    # Before the gaps come off, the targets are 2 and 6 above the centre and 1.5 below it. Those above pull harder.
    centre = 1 + 0.05 * (1.8 * (2 / 2 + 6 / 4) - 0.2 * 1.5 / 4)
    assert state["value_scale"]["centre"].item() == about(centre)
    assert state["target_value_scale"]["centre"].item() == about(2 + 0.05 * (centre - 2))


def test_a_multi_discrete_action():
    model = model_for(spaces.MultiDiscrete([2, 3]))
    set_critics(model, "critics", [1, -2, 2, 3, 0, -3])
    set_critics(model, "target_critics", [2, 1, -1, 6, -2, -4])
    batch = batch_of([[0, 1], [1, 0]], [1, 0], [0.5, 1], [1, 1], [[1] * 5] * 2, [[1] * 5, [1, 0, 0, 1, 1]])
    _, errors, metrics = update(model, batch)
    # Several dimensions are centred on their legal maxima, so the values are 1 + (-4 - 3)/2 and 1, the best.
    # Next values are 2 + (-2 + 0)/2, and 2 + (0 + 0)/2 masked. So the targets are 1 + 1/2 - 3.5/2 and 2.
    assert errors == about([2.25, 1])
    assert metrics["loss/critic"] * SPREAD**2 == about((2.25**2 + 1**2) / 4)


def test_a_hybrid_action():
    model = model_for(HYBRID, "agent.initial_temperature=2", "agent.lr=1e-9", "agent.pessimistic_fraction=1")
    # The actor gives a standard normal, and the noise is 0.
    model.state["actor"]["params"].zero_()
    bonus = 2 * 0.5 * math.log(2 * math.pi)
    # Together the two prefer the second value, though one of them does not.
    set_critics(model, "critics", [1, -3, 3], [2, 1, -1])
    set_critics(model, "target_critics", [5, 1, -1], [0, -6, 6])
    _, errors, metrics = update(model, batch_of([[0, 0.3]], [1], [0.5], [1]))
    # The lower next value is 4, with no entropy bonus. The critics' values are -2 and 3, and their gaps 6 and -2.
    target = 1 + 0.5 * 4
    first, second = target - 3 + 2, target + 1 - 3
    assert errors == about([first])
    assert metrics["loss/critic"] * SPREAD**2 == about((first**2 + second**2) / 2)
    # The lower of 4 and 1.
    assert (metrics["loss/actor"] + bonus) * SPREAD == about(-1)


def test_the_mean_of_two_critics_counts_until_an_episode_has_ended_in_failure():
    model = model_for(spaces.Box(-1, 1, (1,)), "agent.initial_temperature=1e-12", "agent.lr=1e-9", "agent.polyak=1e-9")
    set_critics(model, "critics", [1, 1, 0], [3, 3, 0])
    set_critics(model, "target_critics", [10, 10, 0], [30, 30, 0])
    going_on = batch_of([[0.3]], [1], [0.5], [1])
    goal, failure = (batch_of([[0.3], [0.3]], [1, reward], [0.5, 0], [1, 1]) for reward in (1, 0))
    found = []
    for batch in (going_on, goal, failure, going_on):
        state, errors, metrics = update(model, batch)
        model.state["has_terminated"] = state["has_terminated"]
        found += [errors[0], -metrics["loss/actor"] * SPREAD]
    assert found == about([10, 2, 10, 2, 5, 1, 5, 1])


@pytest.mark.parametrize(("gamma", "is_typed", "long_share"), [(0.99, False, 0.3), (0.99, True, 1), (0.999, False, 1)])
def test_a_short_horizon_has_its_own_discount_and_counts_unless_gamma_is_typed_or_near_one(gamma, is_typed, long_share):
    model = model_for(
        spaces.Box(-1, 1, (1,)), "agent.initial_temperature=1e-12", "agent.lr=1e-9", f"agent.gamma={gamma}"
    )
    model.agent.chooses_horizon = not is_typed
    set_critics(model, "critics", [1, 5, 0], [1, 5, 0])
    set_critics(model, "target_critics", [10, 20, 0], [10, 20, 0])
    _, errors, metrics = update(model, batch_of([[0.3]], [0], [0.98], [1]), progress=0.5)
    assert errors == about([long_share * (0.98 * 10 - 1) + (1 - long_share) * (0.9 * 20 - 5)])
    assert -metrics["loss/actor"] * SPREAD == about(long_share * 1 + (1 - long_share) * 5)


def test_a_constant_reward_leaves_no_error_in_either_horizon_whatever_a_returns_length():
    model = model_for(spaces.Box(-1, 1, (1,)))
    model.agent.chooses_horizon = True
    _, errors, _ = update(
        model, batch_of([[0.3]] * 3, [1990, 1990, 1000], [0.99**2, 0.99**2, 0.99], [1] * 3), progress=0.5
    )
    # The value of 100,000 is kept in float32, and the first spread is 0.1.
    assert max(errors) / SPREAD < 0.1


class Upkeep(gym.Env):
    """Each unit of upkeep costs 1 now, and returns 1.8 over the following hundred steps."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.condition = self.np_random.random(1, np.float32)
        return self.condition, {}

    def step(self, action):
        reward, self.condition = 1.8 * self.condition - action, 0.97 * self.condition + 0.03 * action
        return self.condition.clip(0, 1), reward.item(), False, False, {}


def test_the_short_horizon_gives_way_where_an_action_pays_later(train):
    run = train(
        f"agent=auto env=gym env.id={__name__}:Upkeep env.max_episode_steps=400 trainer.total_steps=4000",
        "trainer.learning_starts=200 trainer.batch_size=128 network.hidden=[64,64,64] trainer.updates_per_step=1",
        "sampler.num_envs=1 buffer.capacity=4000 buffer.n_step=auto",
        "trainer.eval_every=null trainer.eval_episodes=1 trainer.compile=true trainer.log_every=1000",
    )
    # Full upkeep earns about 300, random play 160, and none 30.
    assert run.summary["eval_return"] > 220


@pytest.mark.parametrize(("mean", "action"), [(-2.7, -1), (2.7, 1), (0, 0)])
def test_an_action_reaches_its_bound_before_the_actor_saturates(mean, action):
    model = model_for(spaces.Box(0, 3100, (1,)))
    *_, weight, bias = model.agent.actor.unflatten(model.state["actor"]["params"]).values()
    weight.zero_(), bias.fill_(mean)
    assert model.act(model.state, torch.zeros(1, 3), None, None, {})[0].item() == action


@pytest.mark.parametrize(("output", "direction"), [(-1.95, -1), (-2.05, 1)])
def test_a_rare_huge_penalty_keeps_its_full_weight_in_the_mean(output, direction):
    """One step in 50 has it. An output of -2 stands for -sinh(4) spreads, which is the mean."""
    model = model_for(spaces.Discrete(2))
    set_critics(model, "critics", [output * SPREAD, 0, 0])
    state, _, _ = update(model, batch_of([[0]] * 50, [-50 * math.sinh(4) * SPREAD] + [0] * 49, [0] * 50, [1] * 50))
    bias = model.agent.critics.unflatten(state["critics"]["params"])["critics.0.output.bias"][0].item()
    assert np.sign(bias - 10 * output * (1 - model.agent.lr * model.agent.shrink)) == direction


@pytest.mark.parametrize(("fraction", "expected"), [(0, [0, 0, 0, 0]), (0.25, [1, 1, 0, 0]), (1, [1, 1, 1, 1])])
def test_clipped_double_q_applies_for_its_fraction_of_the_run(fraction, expected):
    agent = model_for(HYBRID, f"agent.pessimistic_fraction={fraction}").agent
    assert [agent.hyperparameters(progress, 0)["is_pessimistic"] for progress in (0, 0.2, 0.3, 1)] == expected


def test_a_setting_that_is_typed_overrules_its_default():
    def resolved(*overrides):
        spec = EnvSpec(OBSERVATIONS, spaces.Box(-1, 1, (6,)))
        config = resolve(composed("agent=auto", "tuned=none", *overrides), spec)
        return config.network.get("layer_norm"), config.agent.get("gamma"), "agent.gamma" in config.derived

    assert resolved() == resolved("agent.gamma=null", "buffer=uniform") == (True, 0.99, True)
    assert resolved("network.layer_norm=false", "agent.gamma=0.9") == (False, 0.9, False)


def test_a_typed_gamma_stops_following_the_time_limit_of_a_saved_config():
    saved = composed("agent=auto", "tuned=none", "agent.gamma=0.99", "+derived=[agent.gamma]").to_dict()
    assert [parse(saved, typed).derived for typed in ([], ["agent.gamma"])] == [("agent.gamma",), ()]


def test_both_networks_get_weight_decay_and_the_error_scale_is_trained():
    model = model_for(HYBRID, "agent.lr=0.5", "agent.shrink=0.5")
    # The layers after them are 0, so these first weights get no gradient.
    model.state["actor"]["params"].zero_()
    model.state["actor"]["params"][0] = model.state["critics"]["params"][0] = 2
    set_critics(model, "critics")
    state, _, _ = update(model, batch_of([[0, 0.3]], [5 * SPREAD], [0], [1]))
    assert [state[name]["params"][0].item() for name in ("actor", "critics")] == [1.5, 1.5]
    assert model.agent.critics.unflatten(state["critics"]["params"])["critics.0.output.bias"][1] > 0


def test_exploration_falls_quickly_and_then_to_nothing():
    agent = model_for(spaces.Discrete(2)).agent
    epsilons = [agent.hyperparameters(progress, 0)["epsilon"] for progress in (0, 0.05, 0.1, 0.55, 1)]
    assert epsilons == pytest.approx([1, 0.525, 0.05, 0.025, 0])


class InUnits(gym.Wrapper):
    """Its last sensor never moves."""

    def __init__(self, env_id, factor, offset, reward_factor):
        super().__init__(gym.make(env_id, max_episode_steps=30))
        self.factor, self.offset, self.reward_factor = factor, offset, reward_factor
        self.observation_space = spaces.Box(-np.inf, np.inf, (self.env.observation_space.shape[0] + 1,), np.float64)

    def convert(self, observation):
        return np.append(observation, 1.0) * self.factor + self.offset

    def reset(self, **arguments):
        observation, info = self.env.reset(**arguments)
        return self.convert(observation), info

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return self.convert(observation), reward * self.reward_factor, *rest


def test_units_do_not_change_what_is_learned(train):
    def learned(**units):
        kwargs = [f"+env.kwargs.{name}={value}" for name, value in (units | {"env_id": "Pendulum-v1"}).items()]
        run = train(
            f"agent=auto env.id={__name__}:InUnits trainer.total_steps=90 trainer.eval_max_steps=2 trainer.compile=eager",
            *kwargs,
        )
        assert run.status == 0, run.err
        weights = read_policy(run.folder, best=False)["weights"]
        return flat({name: part for name, part in weights.items() if name != "normalizer"})

    plain = learned(factor=1.0, offset=0.0, reward_factor=1.0)
    assert learned(factor=1e-9, offset=0.0, reward_factor=1e4) == pytest.approx(plain, abs=1e-4)
    assert learned(factor=1e3, offset=1e9, reward_factor=1e-4) == pytest.approx(plain, abs=1e-4)


@pytest.mark.parametrize("env", ["Spike", "Offset", "SmallBytes"])
def test_a_wild_reading_a_constant_reward_or_a_small_byte_does_not_hide_a_plain_signal(rltrain, env):
    settings = "trainer.total_steps=1200 trainer.eval_every=null trainer.compile=false hydra.run.dir=run"
    run = rltrain(f"env.id=benchmarks.envs.messy:{env}", *settings.split())
    run.folder = Path("run")
    assert run.summary["eval_return"] - 10 * getattr(messy, env).reward_offset > 9.5, run.err


def test_it_trains_with_no_normaliser_and_traces_with_a_users_own(train):
    settings = "agent=auto env=gym env.id=dead_time:Pipe +env.kwargs.wild=0.02 agent.actor_every_updates=1"
    raw = train(settings, "normalizer.observations=false normalizer.rewards=false trainer.compile=eager")
    own = train(settings, f"normalizer._target_={__name__}.OwnNormalizer trainer.learning_starts=160")
    assert (raw.status, own.status, "eagerly" in own.err) == (0, 0, False), raw.err + own.err


class OwnNormalizer(Normalizer):
    def scale_rewards(self, state, rewards):
        return super().scale_rewards(state, rewards) / 2


def test_a_key_cannot_refer_to_one_that_is_still_auto(train):
    run = train("agent=auto env.id=toys:Toy +env.kwargs.length=${agent.gamma}")
    assert run.status == 1
    assert "agent.gamma: another key refers to it" in run.err


class Forwarding(Encoder):
    def __init__(self, observation_space, **settings):
        super().__init__(observation_space, **settings)


class OwnWidth(torch.nn.Linear):
    def __init__(self, observation_space, hidden=7, activation=None):
        super().__init__(observation_space.shape[0], hidden)


def test_a_users_network_keeps_its_own_default_and_hears_of_settings_that_pass_it_by(caplog):
    def network(name):
        config = composed("agent=auto", "tuned=none", f"network._target_={__name__}.{name}").to_dict()
        return {key: value for key, value in config["network"].items() if key not in ("_target_", "memory", "history")}

    assert network("OwnWidth") == {}
    assert not caplog.text
    assert network("Forwarding") == {}
    assert "network.hidden, network.activation, network.layer_norm is ignored" in caplog.text


def test_initial_weights_bring_the_network_that_they_were_trained_in(train):
    settings = "agent=auto env.id=toys:Match trainer.total_steps=2 trainer.compile=eager"
    first = train(settings, "network.layer_norm=false network.activation=tanh")
    second = train(settings, f"trainer.init_from={first.folder}")
    assert second.status == 0, second.err
    network = read_config(second.folder / "config.yaml")["network"]
    assert (network["layer_norm"], network["activation"]) == (False, "tanh")


def test_exploration_is_logged_for_both_kinds_of_action():
    model = model_for(HYBRID, "agent.actor_every_updates=1")
    batch = batch_of([[0.0, 0.5]], [1], [0.9], [1])
    hyper = {name: torch.tensor(value) for name, value in model.agent.hyperparameters(0.0, 0).items()}
    model.state["actor"]["params"].zero_()
    *_, metrics = model.agent.update(model.state, batch, Noise(), hyper)
    # The actor's mean is 0 and its deviation 1, and a `Noise` with no vectors draws 0.5.
    assert (metrics["agent/epsilon"].item(), metrics["agent/action_noise"].item()) == pytest.approx((1, math.tanh(0.5)))


def test_the_long_horizon_counts_alone_at_first_and_never_for_more_than_that():
    agent = model_for(spaces.Box(-1, 1, (1,))).agent
    agent.chooses_horizon = True
    shares = [agent.hyperparameters(progress, 0)["long_share"] for progress in (0, 0.3, 0.4, 0.5, 1)]
    assert shares == pytest.approx([1, 1, 0.65, 0.3, 0.3])

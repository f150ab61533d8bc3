"""With their output weights at 0, as they start, the critics give their biases whatever they see."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support import CPU, composed, flat

from rltrain import Encoder, ReplayBuffer
from rltrain.agents import Auto
from rltrain.config.resolving import Facts, resolve
from rltrain.networks.noise import Noise
from rltrain.policy.loading import read_policy
from rltrain.policy.models import build_model, describe_model
from rltrain.specs.batch import TransitionBatch
from rltrain.specs.spaces import EnvSpec
from rltrain.storage.folder import read_config

OBSERVATIONS = spaces.Box(-5, 5, (3,))
HYBRID = spaces.Dict(amount=spaces.Box(0, 8, (1,)), choice=spaces.Discrete(2))


def model_for(actions, *overrides):
    spec = EnvSpec(OBSERVATIONS, actions)
    config = composed("agent=auto", "tuned=none", "network.hidden=[8]", *overrides)
    config = resolve(config, Facts(spec=spec))
    return build_model(describe_model(config, spec, True), spec, CPU)


def set_critics(model, name, *outputs, centre=0.0):
    """Each critic's output is a value and its advantages."""
    tensors = model.agent.critics.unflatten(model.state[name]["params"])
    for critic, (value, *advantages) in enumerate(outputs):
        tensors[f"critics.{critic}.output.bias"].copy_(10 * torch.tensor([value, 0.0, *advantages]))
    model.state[name]["buffers"]["centre"].fill_(centre)


def batch_of(actions, rewards, discounts, weights, masks=None, next_masks=None):
    rewards, discounts, weights = (torch.tensor(column).float()[:, None] for column in (rewards, discounts, weights))
    masks, next_masks = (mask and torch.tensor(mask).bool() for mask in (masks, next_masks))
    states, indices = torch.ones(len(actions), 3), torch.arange(len(actions))
    return TransitionBatch(
        states, -states, torch.tensor(actions), rewards, discounts == 0, discounts, weights, indices, masks, next_masks
    )


def update(model, batch):
    hyper = {name: torch.tensor(value) for name, value in model.agent.hyperparameters(0, 0).items()}
    noise = Noise({"normal": torch.zeros(100), "uniform": torch.zeros(100)})
    state, errors, metrics = model.agent.update(model.state, batch, noise, hyper)
    return state, errors.ravel().tolist(), {name: value.item() for name, value in metrics.items()}


def test_a_discrete_action():
    model = model_for(spaces.Discrete(3))
    # Advantages are centred, so the choices are worth 1, 2, 6 online, and 9, 5, 4 to the target.
    set_critics(model, "critics", [2, 0, 1, 5], centre=1)
    set_critics(model, "target_critics", [4, 5, 1, 0], centre=2)
    masks, next_masks = [[1, 1, 1], [1, 1, 0], [1, 1, 1]], [[1, 1, 1], [1, 1, 0], [1, 1, 1]]
    batch = batch_of([[2], [0], [1]], [1, 2, 7], [0.5, -0.5, 0], [0.2, 0.1, 0.1], masks, next_masks)
    state, errors, metrics = update(model, batch)
    # The online critic picks among the legal, and the target judges: 1 + 4/2, 2 - 5/2 for an opponent's turn, and 7.
    # Half of each gap to the best legal choice, 0, 1 and 4, comes off: 3, -1 and 5, for values of 6, 1 and 2.
    assert errors == pytest.approx([3, 2, 3])
    assert metrics["loss/critic"] == pytest.approx((9 / 2 + 4 / 4 + 9 / 4) / 2)
    centre = 1 + 0.05 * (3 / 2 - 0.5 / 4 + 7 / 4 - 1)
    assert state["critics"]["buffers"]["centre"].item() == pytest.approx(centre)
    assert state["target_critics"]["buffers"]["centre"].item() == pytest.approx(2 + 0.05 * (centre - 2))


def test_a_multi_discrete_action():
    model = model_for(spaces.MultiDiscrete([2, 3]))
    set_critics(model, "critics", [1, -2, 2, 3, 0, -3])
    set_critics(model, "target_critics", [2, 1, -1, 6, -2, -4])
    batch = batch_of([[0, 1], [1, 0]], [1, 0], [0.5, 1], [1, 1], [[1] * 5] * 2, [[1] * 5, [1, 0, 0, 1, 1]])
    _, errors, metrics = update(model, batch)
    # Values are 1 + (-2 + 0)/2 and 1 + (2 + 3)/2, the best. Next values are 2 + (-1 + 6)/2, and 2 + (1 - 2)/2 masked.
    # So the targets are 1 + 4.5/2 - 3.5/2 and 1.5.
    assert errors == pytest.approx([1.5, 2])
    assert metrics["loss/critic"] == pytest.approx((1.5**2 + 2**2) / 4)


def test_a_hybrid_action():
    model = model_for(HYBRID, "agent.initial_temperature=2", "agent.lr=1e-9", "agent.pessimistic_fraction=1")
    # The actor gives a standard normal, and the noise is 0.
    model.state["actor"]["params"].zero_()
    bonus = 2 * 0.5 * math.log(2 * math.pi)
    # Together the two prefer the second choice, though one of them does not.
    set_critics(model, "critics", [1, -3, 3], [2, 1, -1])
    set_critics(model, "target_critics", [5, 1, -1], [0, -6, 6])
    _, errors, metrics = update(model, batch_of([[0, 0.3]], [1], [0.5], [1]))
    # The lower next value is 4. The critics' values are -2 and 3, and their gaps 6 and -2.
    target = 1 + 0.5 * (4 + bonus)
    first, second = target - 3 + 2, target + 1 - 3
    assert errors == pytest.approx([first])
    assert metrics["loss/critic"] == pytest.approx((first**2 + second**2) / 2)
    # The lower of 4 and 1, and the step that the centre has just taken.
    assert metrics["loss/actor"] == pytest.approx(-bonus - 1 - 0.05 * target)


def test_the_mean_of_two_critics_counts_until_an_episode_has_terminated():
    model = model_for(spaces.Box(-1, 1, (1,)), "agent.initial_temperature=1e-12", "agent.lr=1e-9", "agent.polyak=1e-9")
    set_critics(model, "critics", [1], [3])
    set_critics(model, "target_critics", [10], [30])
    going_on, ending = batch_of([[0.3]], [1], [0.5], [1]), batch_of([[0.3], [0.3]], [1, 1], [0.5, 0], [1, 1])
    found = []
    for batch in (going_on, going_on, ending, going_on):
        state, errors, metrics = update(model, batch)
        model.state["has_terminated"] = state["has_terminated"]
        found += [errors[0], -metrics["loss/actor"]]
    assert found == pytest.approx([10, 2, 10, 2, 5, 1, 5, 1], abs=1e-5)


@pytest.mark.parametrize(
    ("amounts", "has_data", "expected"), [(2, False, [0, 0, 0, 0]), (3, False, [1, 1, 0, 0]), (2, True, [1, 1, 1, 1])]
)
def test_the_lower_critic_counts_early_with_many_amounts_and_always_with_data(amounts, has_data, expected):
    actions = spaces.Box(-1, 1, (amounts,))
    fraction = Auto.auto_settings(EnvSpec(OBSERVATIONS, actions), 1000, has_data)["agent.pessimistic_fraction"]
    agent = model_for(actions, f"agent.pessimistic_fraction={fraction}").agent
    assert [agent.hyperparameters(progress, 0)["is_pessimistic"] for progress in (0, 0.2, 0.3, 1)] == expected


def test_many_amounts_get_a_deeper_network_and_a_shorter_window_unless_they_are_set():
    def settled(amounts, *overrides):
        config = composed("agent=auto", "tuned=none", *overrides)
        config = resolve(config, Facts(spec=EnvSpec(OBSERVATIONS, spaces.Box(-1, 1, (amounts,))))).to_dict()
        alpha = (config["buffer"].get("per") or {}).get("alpha")
        return len(config["network"]["hidden"]), config["buffer"]["n_step"], "agent.gamma" in config["derived"], alpha

    assert (settled(1), settled(2)) == ((2, 2, True, 0.5), (2, 3, True, 0.5))
    assert settled(3) == settled(3, "agent.gamma=null") == (3, 1, True, 0.2)
    assert settled(3, "agent.gamma=0.9", "network.hidden=[8]", "buffer.per.alpha=0.7") == (1, 1, False, 0.7)
    assert settled(3, "buffer=uniform") == (3, 1, True, None)


@pytest.mark.parametrize(
    ("amounts", "data", "overrides", "expected"),
    [
        (5, None, "", (True, None, 2)),
        (6, None, "", (False, "silu", 1)),
        (6, "logs.npz", "", (True, None, 2)),
        (6, None, "network.layer_norm=true network.activation=relu agent.actor_every_updates=3", (True, "relu", 3)),
    ],
)
def test_a_body_goes_without_layer_norm_unless_there_is_data(amounts, data, overrides, expected):
    config = composed("agent=auto", "tuned=none", *overrides.split())
    config = config.updated({"data.source": data})
    config = resolve(config, Facts(spec=EnvSpec(OBSERVATIONS, spaces.Box(-1, 1, (amounts,))))).to_dict()
    network = config["network"]
    assert (network["layer_norm"], network["activation"], config["agent"]["actor_every_updates"]) == expected


def test_an_error_counts_for_less_where_large_ones_are_expected():
    model = model_for(spaces.Discrete(2), "network.hidden=[]")
    # Spreads of 0.1 and 0.4.
    model.agent.critics.unflatten(model.state["critics"]["params"])["critics.0.output.weight"][1, 0] = math.log(4)
    batch = batch_of([[0], [0]], [0.3, 0.2], [0, 0], [1, 1])
    batch.states = torch.tensor([[0.0, 1, 0], [1, 0, 0]])
    state, errors, metrics = update(model, batch)
    assert errors == pytest.approx([0.3, 0.2])
    assert metrics["loss/critic"] == pytest.approx((0.09 / 0.101 + 0.04 / 0.401) / (1 / 0.101 + 1 / 0.401) / 2)
    falling, rising, _ = model.agent.critics.unflatten(state["critics"]["params"])["critics.0.output.weight"][1]
    assert falling < math.log(4) - 2e-3
    assert rising > 1e-3


def test_weights_with_no_gradient_shrink_to_exactly_zero():
    model = model_for(spaces.Discrete(2), "agent.lr=0.5", "agent.shrink=0.5")
    model.state["critics"]["params"][:2] = torch.tensor([2, 1.1e-15])
    state, _, _ = update(model, batch_of([[0]], [1], [0], [1]))
    assert state["critics"]["params"][:2].tolist() == [1.5, 0]


def test_exploration_falls_quickly_and_then_to_nothing():
    agent = model_for(spaces.Discrete(2)).agent
    epsilons = [agent.hyperparameters(progress, 0)["epsilon"] for progress in (0, 0.05, 0.1, 0.55, 1)]
    assert epsilons == pytest.approx([1, 0.525, 0.05, 0.025, 0])


@pytest.mark.parametrize(
    ("actions", "steps", "updates_per_step"),
    [
        (spaces.Discrete(2), 50_000, 1 / 4),
        (spaces.Discrete(2), 10**7, 1 / 16),
        (HYBRID, 3000, 1),
        (spaces.Box(-1, 1, (6,)), 200_000, 0.6),
        (spaces.Box(-1, 1, (2,)), 40_000, 0.5),
        (HYBRID, 10**6, 1 / 4),
    ],
)
def test_the_budget_sets_the_pace(actions, steps, updates_per_step):
    settings = Auto.auto_settings(EnvSpec(OBSERVATIONS, actions), steps)
    assert settings.keys() == set(Auto.auto_keys)
    assert settings["trainer.updates_per_step"] == updates_per_step


def test_a_game_explores_more_and_bootstraps_sooner():
    alone, game = (Auto.auto_settings(EnvSpec(OBSERVATIONS, spaces.Discrete(9), seats), 10**5) for seats in (1, 2))
    assert game["agent.explore_middle"] > alone["agent.explore_middle"]
    assert game["buffer.n_step"] < alone["buffer.n_step"]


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


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_units_do_not_change_what_is_learned(train, env_id):
    def learned(**units):
        kwargs = [f"+env.kwargs.{name}={value}" for name, value in (units | {"env_id": env_id}).items()]
        run = train(f"agent=auto env.id={__name__}:InUnits trainer.total_steps=120 trainer.compile=eager", *kwargs)
        assert run.status == 0, run.err
        weights = read_policy(run.folder, best=False)["weights"]
        return flat({name: part for name, part in weights.items() if name != "normalizer"})

    plain = learned(factor=1.0, offset=0.0, reward_factor=1.0)
    assert learned(factor=1e-9, offset=0.0, reward_factor=1e4) == pytest.approx(plain, abs=1e-4)
    assert learned(factor=1e3, offset=1e9, reward_factor=1e-4) == pytest.approx(plain, abs=1e-4)


@pytest.mark.parametrize(
    ("overrides", "gamma"),
    [
        ("+env.kwargs.terminates=false +env.kwargs.length=50", 0.96),
        ("+env.kwargs.terminates=false +env.kwargs.length=5", 0.95),
        ("+env.kwargs.terminates=false +env.kwargs.length=5 agent.gamma=0.99", 0.99),
        ("+env.kwargs.length=5", 0.99),
        # Its episodes are truncated at many lengths.
        ("+env.kwargs.terminates=false env.id=toys:Tagged", 0.99),
    ],
)
def test_gamma_follows_a_time_limit_that_the_env_does_not_declare(train, monkeypatch, overrides, gamma):
    discounts, sample = [], ReplayBuffer.sample

    def watched(*given):
        discounts.append((batch := sample(*given)).discounts.max().item())
        return batch

    monkeypatch.setattr(ReplayBuffer, "sample", watched)
    assert train("agent=auto env.id=toys:Toy buffer.n_step=1", overrides).status == 0
    assert discounts[-1] == pytest.approx(gamma)


def test_a_typed_gamma_overrules_a_saved_configs_following_of_the_time_limit(train):
    toy = "agent=auto env.id=toys:Toy +env.kwargs.terminates=false +env.kwargs.length=5 agent.gamma=0.99"
    assert train(toy, "+derived=[agent.gamma]", folder="saved").weights == train(toy).weights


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
        return {key: value for key, value in config["network"].items() if key != "_target_"}

    assert network("OwnWidth") == {}
    assert not caplog.text
    assert network("Forwarding") == {}
    assert "does not name network.hidden, network.activation, network.layer_norm" in caplog.text


def test_initial_weights_bring_the_network_that_they_were_trained_in(train):
    settings = "agent=auto env.id=toys:Match"
    first = train(settings, "network.layer_norm=false network.activation=tanh")
    second = train(settings, f"trainer.init_from={first.folder}")
    assert second.status == 0, second.err
    network = read_config(second.folder / "config.yaml")["network"]
    assert (network["layer_norm"], network["activation"]) == (False, "tanh")


@pytest.mark.parametrize("looks", [8, 150])
def test_a_time_limit_is_remembered_across_a_stop(train, stopping_after, looks):
    overrides = "agent=auto env.id=toys:Match +env.kwargs.terminates=false"
    with stopping_after(looks):
        assert train(overrides, folder="stopped").status == 143
    resumed = train(overrides, folder="stopped")
    assert (resumed.weights, resumed.summary["resume_exact"]) == (train(overrides).weights, True)


def test_exploration_is_logged_for_both_kinds_of_action():
    model = model_for(HYBRID, "agent.actor_every_updates=1")
    batch = batch_of([[0.0, 0.5]], [1], [0.9], [1])
    hyper = {name: torch.tensor(value) for name, value in model.agent.hyperparameters(0.0, 0).items()}
    model.state["actor"]["params"].zero_()
    *_, metrics = model.agent.update(model.state, batch, Noise(), hyper)
    # The actor's mean is 0 and its deviation 1, and a `Noise` with no vectors draws 0.5.
    assert (metrics["agent/epsilon"].item(), metrics["agent/action_noise"].item()) == pytest.approx((1, math.tanh(0.5)))

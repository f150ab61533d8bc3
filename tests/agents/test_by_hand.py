"""Each agent's target, loss and gradient, against values worked out by hand.

The encoder passes on its one input x, which unless a test says otherwise is 0 in a state and 1 in the next.
"""

import math
from pathlib import Path

import pytest
import torch
import yaml
from gymnasium import spaces
from torch import nn, tensor

from rltrain.agents import DQN, IQN, PPO, SAC, TD3, CrossQ, Rainbow
from rltrain.networks.noise import Noise
from rltrain.specs.batch import RolloutBatch

CONFIGS = Path(__file__).parents[2] / "conf" / "agent"
LINE = spaces.Box(-1, 1, (1,))
PLAIN = {"double": False, "dueling": False}


def near(expected):
    return pytest.approx(expected, abs=2e-4)


def build(kind, actions, **settings):
    """An agent whose weights are all 0, and stay where a test puts them."""
    defaults = yaml.safe_load((CONFIGS / f"{kind.__name__.lower()}.yaml").read_text())["agent"]
    del defaults["_target_"]
    settings = defaults | {"lr": 0.0, "max_grad_norm": None} | settings
    agent = kind(observation_space=LINE, action_space=actions, network=lambda _: nn.Flatten(), **settings)
    state = agent.build()
    for part in state.values():
        if isinstance(part, dict) and "params" in part:
            part["params"].zero_()
    return agent, state


def put(network, weights, layer, **values):
    for name, value in values.items():
        view = network.unflatten(weights["params"])[f"{layer}.{name}" if layer else name]
        view.copy_(torch.as_tensor(value).view_as(view))


def put_line(network, weights, layer, at_0, at_1):
    """Sets a linear layer by its outputs at x = 0 and at x = 1."""
    put(network, weights, layer, bias=at_0, weight=torch.as_tensor(at_1) - torch.as_tensor(at_0))


def batch_of(actions, masks=None, **columns):
    """A number stands for a column of that number."""
    defaults = {"states": 0, "next_states": 1, "rewards": 1, "discounts": 0.5, "weights": 1, "dones": 0, "indices": 0}
    columns = defaults | {"log_probs": 0, "advantages": 0, "returns": 0} | columns
    columns = {name: tensor(value).float().expand(len(actions))[:, None] for name, value in columns.items()}
    return RolloutBatch(actions=tensor(actions)[:, None], masks=masks, next_masks=None, **columns)


def noise_of(**vectors):
    return Noise({kind: torch.as_tensor(vector).float() for kind, vector in vectors.items()})


def hyper_of(agent):
    return {name: tensor(value) for name, value in agent.hyperparameters(1, 0).items()}


def update(agent, state, batch, **noise):
    state, td_errors, metrics = agent.update(state, batch, noise_of(**noise), hyper_of(agent))
    return state, td_errors[:, 0].tolist(), {name: value.item() for name, value in metrics.items()}


def act(agent, state, x, **noise):
    return agent.act(state, tensor([[x]]), None, noise_of(**noise) if noise else None, hyper_of(agent)).item()


def gradient(network, moments, name, beta_1=0.9):
    """After one step, Adam's mean is (1 - beta_1) times the gradient."""
    return network.unflatten(moments["mean"] / (1 - beta_1))[name].flatten().tolist()


@pytest.mark.parametrize(
    ("double", "huber", "td_error", "loss", "slope"),
    [
        # The target is 1 + 0.5 * 9 and the value 1. The second row adds 0.5 * 0.5 ** 2 / 2 = 0.0625 to each loss.
        (False, False, 4.5, (4.5**2 / 2 + 0.0625) / 2, -4.5 / 2),
        (False, True, 4.5, (4.5 - 0.5 + 0.0625) / 2, -1 / 2),
        # The online network picks action 1, which the target network values at 2: 1 + 0.5 * 2.
        (True, True, 1, (0.5 + 0.0625) / 2, -1 / 2),
    ],
)
def test_dqn(double, huber, td_error, loss, slope):
    agent, state = build(DQN, spaces.Discrete(3), double=double, huber=huber)
    put_line(agent.q, state["online"], "advantage.output", [1, 2, 3], [0, 5, 1])
    put_line(agent.q, state["target"], "advantage.output", [0, 0, 0], [9, 2, 4])
    batch = batch_of([0, 2], rewards=[1, 2.5], discounts=[0.5, 0], weights=[1, 0.5])
    state, td_errors, metrics = update(agent, state, batch)
    assert td_errors == near([td_error, 2.5 - 3])
    assert metrics["loss/q"] == near(loss)
    assert gradient(agent.q, state["optimizer"], "advantage.output.bias") == near([slope, 0, 0.5 * 0.5 / 2])


@pytest.mark.parametrize(("masks", "baseline"), [(None, (1 + 2 + 6) / 3), ([True, True, False], (1 + 2) / 2)])
def test_dueling_subtracts_the_mean_legal_advantage(masks, baseline):
    agent, state = build(DQN, spaces.Discrete(3), dueling=True)
    put(agent.q, state["online"], "advantage.output", bias=[1, 2, 6])
    put(agent.q, state["online"], "value.output", bias=[10])
    _, _, metrics = update(agent, state, batch_of([1], masks=masks and tensor([masks])))
    assert metrics["agent/q_mean"] == near(10 + 2 - baseline)


@pytest.mark.parametrize(
    ("double", "target"),
    [
        # 0.5 + 0.5 z moves the atoms -1, 0, 1 to 0, 0.5, 1, so the middle one's mass is split between 0 and 1.
        (False, [0, 0.2 + 0.15, 0.15 + 0.5]),
        (True, [0, 0.6 + 0.1, 0.1 + 0.2]),
    ],
)
def test_rainbow(double, target):
    support = {"atoms": 3, "v_min": -1, "v_max": 1}
    agent, state = build(
        Rainbow, spaces.Discrete(2), double=double, dueling=False, noisy=False, head_hidden=0, **support
    )
    now = tensor([[0.25, 0.5, 0.25], [0.8, 0.1, 0.1]]).log()
    # Next, the online network's means are -0.25 and 0.25, and the target network's 0.3 and -0.4.
    put_line(agent.q, state["online"], "advantage.output", now, tensor([[0.5, 0.25, 0.25], [0.25, 0.25, 0.5]]).log())
    put_line(agent.q, state["target"], "advantage.output", now, tensor([[0.2, 0.3, 0.5], [0.6, 0.2, 0.2]]).log())
    state, priorities, metrics = update(agent, state, batch_of([0], rewards=0.5))
    divergence = target[1] * math.log(target[1] / 0.5) + target[2] * math.log(target[2] / 0.25)
    assert [*priorities, metrics["loss/q"]] == near([divergence, divergence])
    slopes = [0.25, 0.5 - target[1], 0.25 - target[2], 0, 0, 0]
    assert gradient(agent.q, state["optimizer"], "advantage.output.bias") == near(slopes)


def test_noisy_layers():
    agent, state = build(Rainbow, spaces.Discrete(2), categorical=False, head_hidden=0, **PLAIN)
    for name in ("online", "target"):
        put(agent.q, state[name], "advantage.output", weight=[1, 0], weight_sigma=[0.5, 0.5], bias_sigma=[0.25, 0.25])
    # Signed roots: 2 for the input, -1 and 3 for the outputs. The weights become 1 - 0.5 * 2 and 0.5 * 2 * 3, and the
    # biases -0.25 and 0.75. At x = 2 the values are -0.25 and 6.75, where with no noise they are 2 and 0.
    normal = [4, -1, 9]
    assert (act(agent, state, 2.0), act(agent, state, 2.0, normal=normal, uniform=[0.5] * 3)) == (0, 1)
    # The target network draws its own noise. With ones, its best next value is 1 + 0.5 + 0.25.
    _, td_errors, _ = update(agent, state, batch_of([1], states=2), normal=[1, 1, 1, *normal])
    assert td_errors == near([1 + 0.5 * 1.75 - 6.75])


def iqn_with_a_gamble(**settings):
    """The embedding is 1 + cos(pi tau), and online, action 0 is worth x times that.

    To the target network, action 1 is worth 1. Action 0 is worth 2 cos(pi tau) - 2 at x = 1, and 4 cos(pi tau) at x = 2.
    """
    agent, state = build(IQN, spaces.Discrete(2), quantiles=2, head_hidden=0, **PLAIN | settings)
    for name in ("online", "target"):
        put(agent.q, state[name], "embedding", weight=[1] + [0] * 63, bias=[1])
    put(agent.q, state["online"], "advantage.output", weight=[1, 0])
    put(agent.q, state["target"], "advantage.output", weight=[2, 0], bias=[-4, 1])
    return agent, state


# Quantiles. The online values at OWN are 1.5 and 0.5. The gamble pays 4 and 2 at LUCKY, and 0 and -2 at UNLUCKY.
OWN, LUCKY, UNLUCKY = [1 / 3, 2 / 3], [0, 1 / 3], [1 / 2, 2 / 3]


@pytest.mark.parametrize(
    ("double", "for_target", "for_choice", "td_error", "loss"),
    [
        # The sure action: both targets are 0.5 + 0.5 * 1. The errors -0.5 and 0.5 each have the slope 2/3.
        (False, LUCKY, UNLUCKY, 0, 2 * 2 / 3 * 0.125),
        # The gamble: the targets are 0.5 and -0.5. The errors -1, -2 have the slope 2/3, and 0, -1 the slope 1/3.
        (False, UNLUCKY, LUCKY, -1, 2 / 3 * (0.5 + 1.5) / 2 + 1 / 3 * 0.5 / 2),
        # The online network picks the gamble.
        (True, UNLUCKY, [], -1, 0.75),
    ],
)
def test_iqn(double, for_target, for_choice, td_error, loss):
    batch = batch_of([0], states=1, next_states=2, rewards=0.5)
    _, td_errors, metrics = update(*iqn_with_a_gamble(double=double), batch, uniform=OWN + for_target + for_choice)
    assert [*td_errors, metrics["loss/q"]] == near([td_error, loss])


# The state's values are -2 and 1, so 2 log softmax([-2, 1] / 2) = -3.4028, -0.4028. The first is clipped.
@pytest.mark.parametrize(("action", "bonus", "value"), [(0, -1, 1), (1, -0.4028, 0)])
def test_munchausen(action, bonus, value):
    agent, state = iqn_with_a_gamble(munchausen=True, munchausen_temperature=2.0, munchausen_scale=0.9)
    batch = batch_of([action], states=1, next_states=2, rewards=0.5)
    _, td_errors, _ = update(agent, state, batch, uniform=OWN + LUCKY + UNLUCKY)
    # The unlucky draws give the policy softmax([-1, 1] / 2), of entropy 0.5822. The lucky ones give the values 3 and 1.
    soft_value = 0.26894 * 3 + 0.73106 * 1 + 2 * 0.5822
    assert td_errors == near([0.5 + 0.9 * bonus + 0.5 * soft_value - value])


@pytest.mark.parametrize("munchausen", [False, True])
def test_iqn_does_not_overvalue_a_gamble(munchausen):
    agent, state = iqn_with_a_gamble(munchausen=munchausen, munchausen_scale=0.0)
    # Both actions are now worth 0. Choosing with the target's own draws would make that 0.8.
    put(agent.q, state["target"], "advantage.output", bias=[-4, 0])
    batch = batch_of([1] * 4000, next_states=2, rewards=0, discounts=1)
    uniform = torch.rand(6 * 4000, generator=torch.Generator().manual_seed(0))
    assert sum(update(agent, state, batch, uniform=uniform)[1]) / 4000 == pytest.approx(0, abs=0.1)


def with_linear_critics(kind, **settings):
    """Each critic is a multiple of x + action + 2: online 2 and 0.5 times it, and as targets 1 and 2 times."""
    agent, state = build(kind, LINE, critic_hidden=[1], huber=False, target_rate=0.25, **settings)
    for name, slopes in {"critics": [2, 0.5], "target_critics": [1, 2]}.items():
        for index, slope in enumerate(slopes):
            put(agent.critics, state[name], f"critics.{index}.layers.0", weight=[1, 1], bias=[2])
            put(agent.critics, state[name], f"critics.{index}.layers.2", weight=[slope])
    return agent, state


def target_slopes(agent, state):
    weights = agent.critics.unflatten(state["target_critics"]["params"])
    return [weights[f"critics.{index}.layers.2.weight"].item() for index in range(2)]


def put_soft_actor(agent, state):
    """Its deviation is 0.5. A normal draw of 0 gives the action 0 now, and one of 1 gives the action 0.5 next."""
    put_line(agent.actor, state["actor"], "1", [0, math.log(0.5)], [math.atanh(0.5) - 0.5, math.log(0.5)])


# log pi = -draw ** 2 / 2 - log 0.5 - log(2 pi) / 2 - log(1 - action ** 2)
LOG_PROB, NEXT_LOG_PROB = 0.69315 - 0.91894, -0.5 + 0.69315 - 0.91894 + 0.28768


def test_sac():
    agent, state = with_linear_critics(SAC, initial_temperature=2.0)
    put_soft_actor(agent, state)
    assert act(agent, state, 1.0, normal=[1]) == near(0.5)
    state, td_errors, metrics = update(agent, state, batch_of([0.0]), normal=[1, 0])
    # The values are 4 and 1, and the next ones 3.5 and 7.
    target = 1 + 0.5 * (3.5 - 2 * NEXT_LOG_PROB)
    assert td_errors == near([target - 1])
    assert metrics["loss/critic"] == near(((target - 4) ** 2 + (target - 1) ** 2) / 2)
    assert metrics["loss/actor"] == near(2 * LOG_PROB - 1)
    # The mean climbs the lower critic's slope, and the log deviation earns the temperature.
    assert gradient(agent.actor, state["actor_optimizer"], "1.bias") == near([-0.5, -2])
    # The entropy is above its goal of -1, so the temperature is to fall.
    assert state["temperature_optimizer"]["mean"].item() / 0.1 == near(-LOG_PROB + 1)
    assert target_slopes(agent, state) == near([0.75 * 1 + 0.25 * 2, 0.75 * 2 + 0.25 * 0.5])


def test_td3():
    agent, state = with_linear_critics(TD3)
    put_line(agent.actor, state["target_actor"], "1", [0], [math.atanh(0.6)])
    assert [act(agent, state, 0.0, normal=[draw]) for draw in (2, 20)] == near([0.1 * 2, 1])
    state, td_errors, metrics = update(agent, state, batch_of([0.0] * 3), normal=[1, -10, 10])
    # Smoothing adds 0.2, -0.5 and 0.5 to 0.6, so the next actions are 0.8, 0.1 and the bound, 1.
    # The lower next values are 3.8, 3.1 and 4, the targets 2.9, 2.55 and 3, and the values 4 and 1.
    assert td_errors == near([1.9, 1.55, 2])
    assert metrics["loss/critic"] == near((1.1**2 + 1.9**2 + 1.45**2 + 1.55**2 + 1**2 + 2**2) / 6)
    # The actor follows the first critic, though it is the higher.
    assert metrics["loss/actor"] == near(-4)
    assert gradient(agent.actor, state["actor_optimizer"], "1.bias") == near([-2])
    assert target_slopes(agent, state) == near([1.25, 1.625])
    assert state["target_actor"]["params"].tolist() == near([0.75 * math.atanh(0.6), 0])


def test_crossq():
    agent, state = build(CrossQ, LINE, critic_hidden=[1], huber=False, initial_temperature=2.0)
    put_soft_actor(agent, state)
    for index, (slope, bias) in enumerate([(1, 3), (2, 5)]):
        layers = f"critics.{index}.layers"
        put(agent.critics, state["critics"], f"{layers}.0", weight=[1, 1])
        put(agent.critics, state["critics"], f"{layers}.1", weight=[0, 20], bias=[30])
        put(agent.critics, state["critics"], f"{layers}.3", weight=[1])
        put(agent.critics, state["critics"], f"{layers}.4", weight=[slope], bias=[bias])
    state, td_errors, metrics = update(agent, state, batch_of([0.0]), normal=[1, 0])
    # Normalised together, the actions 0 and 0.5 become -1 and 1. The values are 2 and 3, and the next ones 4 and 7.
    target = 1 + 0.5 * (4 - 2 * NEXT_LOG_PROB)
    assert td_errors == near([target - 2])
    assert metrics["loss/critic"] == near(((target - 2) ** 2 + (target - 3) ** 2) / 2)
    # No gradient flows through the next value, which would halve this.
    assert gradient(agent.critics, state["critics_optimizer"], "critics.0.layers.4.bias", 0.5) == near([2 - target])
    assert metrics["loss/actor"] == near(2 * LOG_PROB - 2)


def test_ppo():
    agent, state = build(PPO, spaces.Discrete(2), entropy_weight=0.1)
    put(agent.model, state["model"], "policy", bias=[0, math.log(3)])
    put(agent.model, state["model"], "value", bias=[1])
    # Action 0 has the probability 0.25. The advantages standardise to 1, 1, -1, -1, and the last row is only filling.
    log_probs = [math.log(0.25 / ratio) for ratio in (1.5, 0.5, 1.5, 0.5, 9)]
    columns = {"advantages": [3, 3, -1, -1, 99], "returns": [2, 0, 3, 1, 99], "weights": [1, 1, 1, 1, 0]}
    state, _, metrics = update(agent, state, batch_of([0] * 5, log_probs=log_probs, **columns))
    # Clipping bites only where it lowers the gain: in the first row and the fourth.
    assert metrics["loss/policy"] == near(-(1.2 + 0.5 - 1.5 - 0.8) / 4)
    assert metrics["loss/value"] == near((1 + 1 + 4 + 0) / 4)
    assert metrics["agent/entropy"] == near(0.25 * math.log(4) + 0.75 * math.log(4 / 3))
    # By the first logit, log pi has the slope 0.75, and the entropy 0.25 * (log 4 - 0.5623) = 0.206.
    slope = -(0.5 - 1.5) / 4 * 0.75 - 0.1 * 0.206
    assert gradient(agent.model, state["optimizer"], "policy.bias") == near([slope, -slope])
    assert gradient(agent.model, state["optimizer"], "value.bias") == near([0.5 * -2 * (1 - 1 + 2 + 0) / 4])


def test_ppo_assesses_only_legal_actions():
    agent, state = build(PPO, spaces.Discrete(3))
    put(agent.model, state["model"], "policy", bias=[0, math.log(3), 5])
    put_line(agent.model, state["model"], "value", [1], [4])
    assessed = agent.assess(state, batch_of([1], masks=tensor([[True, True, False]])))
    expected = {"log_probs": math.log(3 / 4), "values": 1, "td_errors": 1 + 0.5 * 4 - 1}
    assert {name: assessed[name].item() for name in expected} == near(expected)


def test_ppo_with_continuous_actions():
    agent, state = build(PPO, LINE)
    put(agent.model, state["model"], "policy", bias=[1])
    put(agent.model, state["model"], "", log_std=[math.log(2)])
    assert (act(agent, state, 0.0), act(agent, state, 0.0, normal=[0.5])) == near((1, 1 + 2 * 0.5))
    # 3 is one deviation out, so log pi = -1/2 - log 2 - log(2 pi) / 2, which is also minus the entropy.
    assert agent.assess(state, batch_of([3.0]))["log_probs"].item() == near(-2.1121)
    batch = batch_of([3.0, 1.0], log_probs=[-2.1121, -1.6121], advantages=[1, -1])
    state, _, metrics = update(agent, state, batch)
    assert metrics["agent/entropy"] == near(2.1121)
    # At z = 1 and z = 0, log pi has the slope z / 2 by the mean, and z ** 2 - 1 by the log deviation.
    assert gradient(agent.model, state["optimizer"], "policy.bias") == near([-(0.5 - 0) / 2])
    assert gradient(agent.model, state["optimizer"], "log_std") == near([-(0 + 1) / 2])

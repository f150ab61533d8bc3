import copy

import numpy as np
import onnxruntime
import pytest
import torch
from controls import ACTIONS
from gymnasium import spaces
from sampling import resume, sampled

from rltrain import ActBatch, ReplayBuffer, load_policy
from rltrain.envs.builders import GymEnvs
from rltrain.learning.distributions import ActionDistribution
from rltrain.specs.actions import ActionLayout, ActionMap
from rltrain.utils.trees import leaves

pytestmark = pytest.mark.filterwarnings("ignore:.*Casting input x")
ZIGZAG = "env.id=controls:Zigzag +env.kwargs.actions="
QUICK = "agent.lr=1e-2 agent.gamma=0 trainer.eval_every=null trainer.batch_size=32 trainer.log_every=2000"


def test_an_agents_row_maps_to_each_part_and_back():
    actions = ActionMap(ACTIONS["nested"])
    assert actions.layout == ActionLayout((2, 2, 2, 3), 1)
    continuous, parts = actions.to_env(np.float32([[1, 0, 1, 2, -0.5]]))
    assert (continuous.tolist(), parts["a"].tolist(), parts["b"].tolist()) == ([-0.5], [[1, 0]], [[1, 2]])
    for space in copy.deepcopy(ACTIONS).values():
        space.seed(0)
        action, actions = space.sample(), ActionMap(space)
        for there, back in zip(leaves(action), leaves(actions.to_env(actions.from_env(action)[None])), strict=True):
            assert back[0] == pytest.approx(there)


def test_log_probabilities_and_entropies_add_over_the_parts():
    logits = torch.tensor([[0.25, 0.75, 0.2, 0.3, 0.5]]).log()
    masks = torch.tensor([[True, True, True, True, False]])
    policy = ActionDistribution(
        ActionLayout((2, 3), 1), torch.cat([logits, torch.ones(1, 1)], 1), torch.zeros(1), masks
    )
    log_prob, entropy = policy.log_prob_and_entropy(torch.tensor([[1.0, 0.0, 2.0]]))
    # 0.75, times 0.2 / 0.5, times the normal density at 1; and 0.5623 + 0.6730 + 1.4189.
    assert (log_prob.exp().item(), entropy.item()) == pytest.approx((0.75 * 0.4 * 0.24197, 2.6543), abs=1e-4)
    assert policy.sample(None).tolist() == [[1, 1, 1]]


@pytest.mark.parametrize(
    ("agent", "actions"),
    [
        ("auto", "hybrid"),
        ("ppo", "nested"),
        ("sac", "boxes"),
    ],
)
def test_agents_learn_in_any_space(train, agent, actions):
    steps = "trainer.total_steps=1200" if agent == "ppo" else "trainer.total_steps=500 trainer.updates_per_step=0.5"
    cool = "agent.initial_temperature=0.01" if agent == "sac" else ""
    run = train(f"agent={agent} {ZIGZAG}{actions}", QUICK, steps, cool)
    assert run.summary["eval_return"] > 4
    policy = load_policy(run.folder)
    assert policy.action_space.contains(policy.act(np.float32([1, 0]), stochastic=True))


@pytest.mark.parametrize(("form", "mode"), [("nested", "processes"), ("heads", "threads"), ("flat", "inline")])
def test_each_dimensions_mask_holds_through_a_resume(form, mode):
    assert resume(GymEnvs("controls:Guarded", {"form": form}), mode=mode) == ("", True)


@pytest.mark.parametrize("actions", ACTIONS)
def test_random_actions_reach_the_env_in_its_own_space(actions):
    sampled(GymEnvs("toys:Toy", wrappers=[lambda env: setattr(env.unwrapped, "action_space", ACTIONS[actions]) or env]))


def test_a_nested_action_exports_with_its_mask(trained, rltrain, _one_table_of_onnx_operators):
    run = trained(
        "agent=auto env.id=controls:Guarded +env.kwargs.form=nested trainer.total_steps=60 trainer.compile=eager"
    )
    result = rltrain("export", run.folder, "--output", "policy.onnx")
    assert "action_0: float64[batch], action_1_a: int64[batch, 2], action_1_b: int64[batch, 2]" in result.out
    inputs = {"observation": np.zeros((1, 2), np.float32), "mask": np.bool_([[0, 1, 1, 0, 0, 1, 0, 0, 1]])}
    _, switches, levels = onnxruntime.InferenceSession("policy.onnx").run(None, inputs)
    assert (switches.tolist(), levels.tolist()) == ([[1, 0]], [[1, 2]])


def test_cost_grows_with_the_sum_of_the_choices():
    assert ActionMap(spaces.MultiDiscrete([10] * 30)).layout.mask_size == 300


def test_an_agent_that_cannot_names_those_that_can(train):
    assert "DQN cannot act in MultiBinary(3). These can: auto, ppo." in train(f"{ZIGZAG}multi_binary").err


def test_replay_stores_nested_actions():
    space = spaces.Dict(
        tool=spaces.Discrete(3, start=1), rest=spaces.Tuple([spaces.Box(0, 1, (2,)), spaces.MultiBinary(3)])
    )
    action = {"tool": [3], "rest": ([[0.25, 0.5]], [[1, 0, 1]])}
    buffer, column = ReplayBuffer(spaces.Discrete(2), space, 4), ActBatch(4, space)
    buffer.add([0], action, [1], [1], [True], [False])
    column.push(2, action)
    for stored in (buffer.sample(1).actions, column.sample([2])):
        assert (stored["tool"].tolist(), *(part.tolist() for part in stored["rest"])) == ([3], *action["rest"])

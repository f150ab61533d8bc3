import json

import numpy as np
import pytest
import torch
import toys
from sampling import sampled
from support import CPU, DISCRETE

from rltrain import load_policy
from rltrain.envs.builders import GymEnvs
from rltrain.networks.inputs import Inputs
from rltrain.specs.spaces import EnvSpec
from rltrain.storage.checkpoints import Checkpoints
from rltrain.utils.trees import tree_map

OBSERVATIONS = [name for name in toys.SPACES if name != "text"]
SHORT = "trainer.total_steps=48 trainer.eval_episodes=1 env.id=toys:Spaces"


@pytest.mark.parametrize(
    ("observations", "overrides"),
    [
        ("multi_discrete", "agent=ppo env.frame_stack=3"),
        ("nested", "agent=crossq +env.kwargs.actions=grid normalizer.observations=true trainer.compile=eager"),
        ("channels_last", "agent=iqn buffer.n_step=2 trainer.compile=eager"),
        ("discrete", "agent=rainbow env.frame_stack=2 trainer.compile=eager"),
        ("channels_first", "network=impala network.spectral_norm=true trainer.compile=eager trainer.batch_size=2"),
        ("scalar", "agent=td3 +env.kwargs.actions=box normalizer.observations=true trainer.compile=eager"),
        ("matrix", "agent=ppo +env.kwargs.actions=unbounded trainer.compile=eager"),
        ("multi_binary", "agent=sac +env.kwargs.actions=unbounded env.action_bounds=[-2,2] trainer.compile=eager"),
    ],
)
def test_any_space_trains_and_acts(train, observations, overrides):
    run = train(SHORT, f"+env.kwargs.observations={observations}", overrides)
    assert (run.status, run.err) == (0, "")
    policy = load_policy(run.folder)
    samples = [policy.observation_space.sample() for _ in range(3)]
    single = [policy.act(sample) for sample in samples]
    assert all(policy.action_space.contains(action) for action in [*single, policy.act(samples[0], stochastic=True)])
    assert policy.act(tree_map(lambda *rows: np.stack(rows), *samples)) == pytest.approx(np.array(single), abs=1e-5)


@pytest.mark.parametrize("name", OBSERVATIONS)
def test_stacked_observations_of_any_space_come_through_a_worker(name):
    builder = GymEnvs("toys:Spaces", {"observations": name}, frame_stack=2)
    inline, threads = (sampled(builder, 6, mode).block.state_dict()["next_states"] for mode in ("inline", "threads"))
    np.testing.assert_equal(threads, inline)
    assert toys.SPACES[name].contains(tree_map(lambda stacks: stacks[5, 1, -1, ...], threads))


@pytest.mark.parametrize("name", OBSERVATIONS)
def test_a_spec_survives_json(name):
    spec = EnvSpec(toys.SPACES[name], toys.ACTIONS["box"])
    restored = EnvSpec.from_json(json.loads(json.dumps(spec.to_json())))
    assert (restored, restored.hash) == (spec, spec.hash)


def test_actions_reach_the_env_on_its_own_scale():
    box = EnvSpec(toys.SPACES["scalar"], toys.ACTIONS["box"])
    assert box.actions.to_env(np.float32([[0, 0], [-1, 1], [5, -5]])).tolist() == [[0.5, 10], [0, 30], [1, -10]]
    assert EnvSpec(toys.SPACES["scalar"], toys.ACTIONS["discrete"]).actions.to_env(np.arange(3)).tolist() == [-1, 0, 1]


def test_warm_up_is_stored_on_the_agents_scale(train):
    run = train(SHORT, "agent=sac +env.kwargs.actions=box trainer.learning_starts=46 trainer.compile=eager")
    stored = Checkpoints(run.folder).load_latest()["training"]["buffer"]["actions"].view(np.float32)
    assert -1 <= stored.min() < -0.9
    assert 0.9 < stored.max() <= 1


def test_inputs_are_one_hot_or_channels_first():
    assert Inputs(toys.SPACES["discrete"], CPU)(torch.tensor([-2, 1])).tolist() == [[1, 0, 0, 0], [0, 0, 0, 1]]
    hot = Inputs(toys.SPACES["multi_discrete"], CPU)(torch.tensor([[[1, -1], [8, 0]]]))
    assert hot.tolist() == [[0, 1, 1, 0, 0, 0, 0, 0, 1, 1, 0]]
    image = torch.zeros(1, 8, 8, 3, dtype=torch.uint8)
    image[0, 1, 2, 0] = 255
    prepared = Inputs(toys.SPACES["nested"]["camera"], CPU)(image)
    assert (prepared.shape, prepared[0, 0, 1, 2], prepared.sum()) == ((1, 3, 8, 8), 1, 1)


@pytest.mark.parametrize(("agent", "way"), [*zip(DISCRETE, ["info", "method", "observation", "info"], strict=True)])
def test_no_illegal_action_is_ever_taken(train, agent, way):
    run = train(f"agent={agent} env.id=toys:Masked +env.kwargs.way={way} trainer.total_steps=80 trainer.compile=eager")
    assert (run.status, run.err) == (0, "")
    env, policy = toys.Masked(way), load_policy(run.folder)
    for seed in range(20):
        observation, _ = env.reset(seed=seed)
        mask = None if way == "observation" else env.mask
        assert env.mask[policy.act(observation, mask, stochastic=seed % 2) + 1]


def test_wrappers_come_from_config_and_returns_stay_raw(train):
    wrappers = (
        "env.wrappers=[gymnasium.wrappers.TimeAwareObservation,{_target_:gymnasium.wrappers.ClipReward,max_reward:0.5}]"
    )
    run = train(
        "env.id=toys:Toy sampler=threads env.max_episode_steps=4 normalizer.rewards=true buffer.reward_clip=0.1",
        "trainer.total_steps=120 trainer.compile=eager",
        wrappers,
    )
    assert run.metrics[-1]["train/return"] == run.summary["eval_return"] == 4
    assert set(Checkpoints(run.folder).load_latest()["training"]["buffer"]["steps"]["reward"].tolist()) == {0.5}
    assert load_policy(run.folder).observation_space.shape == (3,)

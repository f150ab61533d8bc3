"""The exploration bonus for sparse rewards."""

import json

import numpy as np
import pytest
from gymnasium import spaces

from rltrain.specs.batch import BatchLayout
from rltrain.specs.spaces import EnvSpec
from rltrain.specs.trajectory import TrajectoryBlock
from rltrain.training.novelty import NoveltyBonus

ACTIONS, LINE = spaces.Discrete(2), spaces.Box(-np.inf, np.inf, (1,))
STEPS = np.arange(1000)
CAR = (
    "agent=auto env=gym env.id=MountainCar-v0 env.max_episode_steps=20 trainer.learning_starts=560 "
    "trainer.schedule_steps=640 trainer.eval_every=1000 trainer.compile=eager network.history=null"
)


def block_of(space, states, rewards=0, terminated=False):
    def column(values, dtype):
        return np.broadcast_to(values, len(states)).astype(dtype)[:, None]

    columns = TrajectoryBlock(spec := EnvSpec(space, ACTIONS), 1, has_masks=False).state_dict()
    columns |= {"rewards": column(rewards, np.float32), "terminated": column(terminated, bool)}
    columns |= {
        "next_states": np.reshape(states, (-1, 1, *space.shape)).astype(space.dtype),
        "dropped": column(False, bool),
    }
    return TrajectoryBlock.of(spec, columns)


@pytest.mark.parametrize(
    ("space", "unit"), [(LINE, 1e-4), (LINE, 1e4), (spaces.Discrete(9), 1), (spaces.Box(0, 9, (1,), np.float16), 0.5)]
)
def test_the_bonus_falls_with_visits_in_any_unit(space, unit):
    novelty = NoveltyBonus(space, strength=3)
    novelty.observe(block_of(space, STEPS % 2 * unit))
    novelty.observe(block_of(space, np.repeat([0, 1], [100, 4]) * unit))
    batch = BatchLayout(space, ACTIONS).allocate(4, 0, np.zeros)
    batch.next_states.numpy().flat = np.array([0, 1, 5, 5]) * unit
    batch.dones[3] = 1
    novelty.set_size(progress=0.5, reward_scale=1.5)
    novelty.add_to(batch)
    assert batch.rewards[:, 0].tolist() == pytest.approx([0.1, 0.5, 1, 0])


@pytest.mark.parametrize(
    ("rewards", "terminated", "weight"),
    [
        (-1, False, 1),
        (0, STEPS % 10 == 0, 1),
        (STEPS % 100 == 50, False, 0.9),
        (-1, STEPS % 100 == 0, 0.95),
        (1, STEPS % 20 == 0, 0),
        (STEPS, False, 0),
    ],
)
def test_the_bonus_fades_as_the_reward_informs(rewards, terminated, weight):
    novelty = NoveltyBonus(LINE, strength=1)
    novelty.observe(block_of(LINE, STEPS, rewards, terminated))
    assert (novelty.weight(progress=0), novelty.is_on) == (pytest.approx(weight), weight > 0)


def test_the_bonus_is_learned_from_never_reported_and_resumes_exactly(train):
    whole, without = train(CAR, "trainer.total_steps=640"), train(CAR, "trainer.total_steps=640 agent.novelty=1e-30")
    assert whole.weights != without.weights
    lines = [json.loads(line) for line in (whole.folder / "metrics.jsonl").read_text().splitlines()]
    assert {line[key] for line in lines for key in ("train/return", "eval/return") if key in line} == {-20}
    train(CAR, "trainer.total_steps=592", folder="parts")
    assert train(CAR, "trainer.total_steps=640", folder="parts").weights == whole.weights

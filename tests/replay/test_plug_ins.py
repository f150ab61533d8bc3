import copy
import pickle

import numpy as np
import pytest
from edits import Doubling, NamedArguments
from gymnasium import spaces

from rltrain import PerConfig, ReplayBuffer
from rltrain.config.conflicts import is_composable
from rltrain.specs.spaces import EnvSpec
from rltrain.specs.trajectory import TrajectoryBlock


def test_a_rule_gets_the_batch_its_errors_and_its_ages():
    def rule(batch, td_errors, ages):
        return 100 * batch.rewards + 10 * td_errors + ages

    buffer = ReplayBuffer(spaces.Discrete(9), spaces.Discrete(2), 8, PerConfig(alpha=1), priority=rule)
    for step in range(3):
        buffer.add([step], [0], [step], [step + 1], [False], [False])
    batch = buffer.sample(64)
    buffer.update_priorities(batch.indices, np.full(64, 2.0))
    assert buffer.state_dict()["leaves"][:3].tolist() == [23, 122, 221]


def test_a_function_in_a_file_sets_the_priorities(train):
    last = train("buffer.priority._target_=edits.by_reward +buffer.priority.offset=4").metrics[-1]
    assert [last["replay/priority_min"], last["replay/priority_max"]] == pytest.approx([5, 5])


@pytest.mark.parametrize(
    ("overrides", "is_exact"),
    [
        ("buffer.priority._target_=edits.SavedAnnealed", True),
        ("buffer.priority._target_=edits.Annealed", False),
        ("buffer._target_=edits.Doubling", True),
    ],
)
def test_a_rules_or_a_subclasss_state_resumes_or_is_named(train, stopping_after, overrides, is_exact):
    overrides += " trainer.compile=eager trainer.total_steps=100 trainer.eval_episodes=0"
    with stopping_after(60):
        train(overrides, folder="run")
    resumed, unbroken = train(overrides, folder="run"), train(overrides)
    assert (resumed.summary["resume_exact"], resumed.weights == unbroken.weights) == (is_exact, is_exact)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            "buffer.priority._target_=edits.negative",
            "buffer.priority must give 16 finite numbers that are not negative",
        ),
        ("buffer._target_=edits.NamedArguments agent.gamma=0.5", "its gamma is 0.99, and the run's is 0.5"),
    ],
)
def test_what_would_be_silently_wrong_is_refused(train, overrides, message):
    assert message in train(overrides).err


def test_a_subclasss_add_gets_each_step_and_one_with_no_add_takes_a_memory():
    block = TrajectoryBlock(EnvSpec(spaces.Discrete(2), spaces.Discrete(2)), 1, has_masks=False)
    block.length, block.rewards[:] = 1, 3
    buffer = Doubling(spaces.Discrete(2), spaces.Discrete(2), 2)
    buffer.add_block(block), buffer.add_block(block)
    assert set(buffer.sample(50).rewards[:, 0].tolist()) == {3, 6}
    assert (is_composable(Doubling), is_composable(NamedArguments), is_composable(object)) == (False, True, False)


class Scaled(ReplayBuffer):
    def __init__(self, scale=1, **kwargs):
        self.scale = scale
        super().__init__(**kwargs)


def test_a_subclass_is_copied_with_its_own_attributes_and_names_those_that_are_not_saved():
    two = spaces.Discrete(2)
    buffer = Scaled(
        3, observation_space=two, action_space=two, capacity=8, per=PerConfig(alpha=1), min_priority=5, reward_clip=2
    )
    buffer.add([0], [0], [9], [1], [False], [False])
    for clone in (copy.deepcopy(buffer), pickle.loads(pickle.dumps(buffer))):
        batch = clone.sample(1)
        clone.update_priorities(batch.indices, [0.0])
        assert (type(clone), clone.scale, batch.rewards.item(), clone.state_dict()["leaves"][0]) == (Scaled, 3, 2, 5)
    before, buffer.scale = buffer.unsaved_state(), 4
    assert buffer.unsaved_state() != before

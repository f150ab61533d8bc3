from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from rltrain import BatchOutMinimalBuffers
from rltrain.replay.rollout import RolloutBuffer
from rltrain.specs.spaces import EnvSpec
from rltrain.specs.trajectory import TrajectoryBlock

SPEC = EnvSpec(spaces.Box(0, 16, (1,)), spaces.Discrete(6))


def three_steps():
    """Two envs go through the states 2, 4, 8, 16 for the rewards 1, 2, 4. Each action numbers its transition."""
    block = TrajectoryBlock(SPEC, 2, has_masks=False)
    out = BatchOutMinimalBuffers.allocate(2, SPEC.observation_space, SPEC.action_space)
    out.obs[:] = 2
    for step in range(3):
        block.begin_step(out, np.array([step, 3 + step]))
        out.obs[:], out.rewards[:] = 2 * out.obs, 2**step
        block.end_step()
    return block


def one_epoch(block, reward_clip=None):
    """Each transition's advantage, in the order of their numbers. A state is its own value."""
    buffer = RolloutBuffer(SPEC.observation_space, SPEC.action_space, 0, 0.5, 0.5, 1, reward_clip)
    batch, rows = buffer.empty_batch(4), []

    def assess():
        td_errors = batch.rewards + batch.discounts * batch.next_states - batch.states
        return {"values": batch.states.numpy(), "td_errors": td_errors.numpy(), "log_probs": -batch.states.numpy()}

    buffer.assess = assess
    buffer.add_block(block)
    while buffer.batches_left:
        buffer.sample(4, batch)
        assert (batch.log_probs == -batch.states).all()
        assert (batch.returns == batch.advantages + batch.states).all()
        counts = batch.weights[:, 0] == 1
        rows += zip(batch.actions[counts, 0].tolist(), batch.advantages[counts, 0].tolist(), strict=True)
    return [advantage for _, advantage in sorted(rows)]


# The TD errors are 1 + 2 - 2, 2 + 4 - 4 and 4 + 8 - 8. Each advantage adds gamma * lambda = 1/4 of the next.
UNBROKEN = [1 + 3 / 4, 2 + 4 / 4, 4]


@pytest.mark.parametrize(
    ("middle_step", "advantages"),
    [
        ({}, UNBROKEN),
        # It still bootstraps from its last state, but takes nothing from the next episode.
        ({"truncated": True}, [1 + 2 / 4, 2, 4]),
        # Its TD error is 2 - 4.
        ({"terminated": True}, [1 - 2 / 4, -2, 4]),
        ({"cut_before": True}, [1, 2 + 4 / 4, 4]),
        # An env that failed.
        ({"cut_before": True, "dropped": True}, [1, 4]),
        # An opponent's move, which the trace passes through.
        ({"dropped": True}, [1 + 4 / 4, 4]),
        # The other seat moves next: its TD error is 2 - 4 - 4, and what follows counts against it.
        ({"same_seat": False}, [1 - 7 / 4, -6 - 4 / 4, 4]),
    ],
)
def test_gae(middle_step, advantages):
    block = three_steps()
    for name, value in middle_step.items():
        getattr(block, name)[1, 0] = value
    assert one_epoch(block) == advantages + UNBROKEN


def test_gae_of_clipped_rewards():
    # Every TD error is 1.
    assert one_epoch(three_steps(), reward_clip=1) == [1 + 1.25 / 4, 1 + 1 / 4, 1] * 2


def test_a_subclasss_state_dict_is_saved():
    class Counting(RolloutBuffer):
        def state_dict(self):
            return super().state_dict() | {"count": 3}

    assert Counting(SPEC.observation_space, SPEC.action_space, 0, 0.5, 0.5, 1, None).state_to_save()["count"] == 3


def test_a_subclass_may_pass_on_every_keyword_that_a_run_offers(train):
    Path("passing.py").write_text(
        "from rltrain import RolloutBuffer\n"
        "class Passing(RolloutBuffer):\n"
        "    def __init__(self, **kwargs): super().__init__(**kwargs)"
    )
    run = train("agent=ppo buffer._target_=passing.Passing")
    assert run.status == 0, run.err

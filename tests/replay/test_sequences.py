import numpy as np
import pytest
from gymnasium import spaces

from rltrain import PerConfig, ReplayBuffer
from rltrain.replay import views
from rltrain.replay.mixed import MixedReplay
from rltrain.replay.views import Transitions
from rltrain.specs.spaces import EnvSpec
from rltrain.specs.trajectory import TrajectoryBlock

SPEC = EnvSpec(spaces.Box(0, 99, (2,)), spaces.Discrete(100))


@pytest.fixture(autouse=True)
def _short_sequences(monkeypatch):
    monkeypatch.setattr(views, "LENGTH", 4)


def steps_of(episode, first, stop, ends=True, **extras):
    """The observation is the episode and the step, and the action is 1 more than the step."""
    t = np.arange(first, stop)[:, None]
    states, never = np.stack([0 * t + episode, t], axis=2).astype(np.float32), t < 0
    columns = {"states": states, "next_states": states + np.float32([0, 1]), "actions": t + 1, "rewards": np.float32(t)}
    columns |= {"terminated": (t == stop - 1) & ends, "truncated": never, "dropped": never, "cut_before": never}
    columns |= {"same_seat": ~never, "masks": None, "next_masks": None}
    return TrajectoryBlock.of(SPEC, columns | {name: function(t) for name, function in extras.items()})


def memories(t):
    """A state of 7, the previous action, and the step."""
    return np.stack([7 * (t > 0), t, t], axis=2).astype(np.float32)


def replay(is_logged=False, **settings):
    return ReplayBuffer(SPEC.observation_space, SPEC.action_space, 40, **settings).compose(3, is_logged=is_logged)


def test_a_sequences_priority_is_mostly_its_largest_error():
    buffer = replay(per=PerConfig(alpha=1))
    buffer.add_block(steps_of(0, 0, 6, memories=memories))
    batch = buffer.sample(16)
    buffer.update_priorities(batch.indices, np.float32([-17] + [1] * 15))
    # 0.9 of 17, and 0.1 of 2, for one of the sequences of steps 0 to 3, and 4 and 5.
    expected = [15.5] * 4 + [1] * 2 if batch.indices[0] < 4 else [1] * 4 + [15.5] * 2
    assert buffer.state_dict()["leaves"][:6] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("share", [1.0, 0.3])
def test_logged_sequences_have_a_burn_in_and_mix_with_stored_ones(share):
    data, online = replay(is_logged=True, n_step=2), replay(n_step=2)
    for block in (steps_of(1, 0, 3), steps_of(2, 0, 5, ends=False), steps_of(2, 5, 9)):
        data.add_logged(block)
    online.add_block(steps_of(3, 0, 9, memories=memories))
    mixed = MixedReplay(data, online, share, [0, 8], 1)
    batch = mixed.sample(1600, mixed.empty_batch(1600))
    given, (episodes, t) = batch.sequences, batch.states.T
    assert (batch.is_logged[:, 0] == (episodes < 3)).all() and batch.is_logged.sum() == 1600 * share
    assert len(set(batch.indices[episodes < 3].tolist())) == 12
    assert (given["states"].flatten(0, 1)[given["steps"]] == batch.states).all()
    assert (given["states"].flatten(0, 1)[given["last_steps"], 1] + 1 == batch.next_states[:, 1]).all()
    assert (given["last_actions"][:, 0] == batch.next_states[:, 1]).all()
    is_online, times = given["states"][..., :1] == 3, given["states"][..., 1:]
    assert (given["memories"][..., 1:] == times).all()
    assert (given["memories"][..., :1] == 7 * is_online * (times > 0)).all()
    steps_before = given["steps"] // given["states"].shape[1]
    assert (steps_before >= t.clamp(max=2))[episodes < 3].all()


def test_an_extra_column_reaches_the_batch_and_is_saved():
    buffers = [ReplayBuffer(SPEC.observation_space, SPEC.action_space, 8) for _ in range(2)]
    buffers[0].add_block(steps_of(1, 0, 8, cost=lambda t: t + 0.5))
    # These overwrite the oldest steps, and have no cost.
    buffers[0].add_block(steps_of(2, 0, 5))
    buffers[1].load_state_dict(buffers[0].state_dict())
    buffers[1].view = Transitions({"cost": np.zeros(())})
    batch = buffers[1].sample(100)
    assert (batch.extras["cost"] == (batch.states[:, 0] == 1) * (batch.states[:, 1] + 0.5)).all()

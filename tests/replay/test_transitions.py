import copy
import pickle

import numpy as np
import pytest
from gymnasium import spaces

from rltrain import ActBatch, BatchBase, BatchOutMinimalBuffers, PerConfig, ReplayBuffer
from rltrain.specs.spaces import EnvSpec
from rltrain.specs.trajectory import TrajectoryBlock
from rltrain.storage.archive import read_archive, write_archive
from rltrain.utils.trees import leaves

LINE = spaces.Box(-np.inf, np.inf, (1,))


def first_target(steps, final_value, gamma=0.5, n_step=3, position=0, **settings):
    """`steps` are (reward, terminated, truncated, same seat)."""
    buffer = ReplayBuffer(LINE, spaces.Discrete(2), 10, n_step=n_step, gamma=gamma, **settings)
    for t, (reward, terminated, truncated, same_seat) in enumerate(steps):
        buffer.add([[t]], [0], [reward], [[t + 1]], [terminated], [truncated], same_seat=[same_seat])
    batch = buffer.sample(200)
    return (batch.rewards + batch.discounts * final_value)[batch.indices == position][0].item()


def test_targets_at_episode_ends(every_replay):
    after = [(1000, 0, 0, 1)] * 3
    assert first_target([(1, 0, 0, 1), (2, 0, 1, 1), *after], 16) == 6
    assert first_target([(1, 0, 0, 1), (2, 1, 0, 1), *after], 16) == 2
    assert first_target([(1, 0, 0, 1), (2, 0, 0, 1), (4, 0, 0, 1), *after], 16) == 5


def test_rewards_are_clipped_step_by_step(every_replay):
    assert first_target([(7, 0, 0, 1), (-9, 0, 0, 1), (0.5, 1, 0, 1)], 0, reward_clip=1) == 0.625


def test_values_change_sign_only_when_the_seat_changes(every_replay):
    game = [(0, 0, 0, True), (0, 0, 0, False), (-1, 1, 0, True)]
    assert [first_target(game, 0, gamma=1, position=t) for t in range(3)] == [1, 1, -1]
    assert [first_target(game, v, gamma=1, n_step=1, position=t) for t, v in enumerate([1, -1, 0])] == [1, 1, -1]


@pytest.mark.parametrize(("mark", "rewards"), [("cut", [1, 2 + 4 / 2, 4]), ("drop", [1 + 4 / 2, 4])])
def test_a_blocks_cuts_and_dropped_steps(every_replay, mark, rewards):
    # The state never changes, so only the mark on the middle step can tell the buffer.
    block = TrajectoryBlock(EnvSpec(LINE, spaces.Discrete(2)), 1, has_masks=False)
    out = BatchOutMinimalBuffers.allocate(1, LINE, spaces.Discrete(2))
    for step in range(3):
        block.begin_step(out, np.zeros(1))
        out.rewards[:], out.terminated[:] = 2**step, step == 2
        block.end_step()
        if step == 1:
            getattr(block, mark)([0])
    buffer = ReplayBuffer(LINE, spaces.Discrete(2), 10, n_step=3, gamma=0.5)
    buffer.add_block(block)
    batch = buffer.sample(200)
    assert batch.rewards[np.unique(batch.indices, return_index=True)[1], 0].tolist() == rewards


def test_a_step_that_one_env_drops_is_kept_for_the_other(every_replay):
    block = TrajectoryBlock(EnvSpec(LINE, spaces.Discrete(2)), 2, has_masks=False)
    out = BatchOutMinimalBuffers.allocate(2, LINE, spaces.Discrete(2))
    for step in range(3):
        block.begin_step(out, np.zeros(2))
        out.rewards[:], out.terminated[:] = (step, 10 + step), step == 2
        block.end_step()
        if step == 1:
            block.drop([0])
    buffer = ReplayBuffer(LINE, spaces.Discrete(2), 10, num_envs=2)
    buffer.add_block(block)
    assert np.unique(buffer.sample(200).rewards).tolist() == [0, 2, 10, 11, 12]


class Oracle:
    """Keeps every step whole in a list, and works out each n-step return the slow way."""

    def __init__(self, random):
        self.random = random
        self.num_envs, self.n_step, self.stack = (int(random.integers(1, high)) for high in (4, 5, 5))
        self.rows = int(random.integers(self.n_step, 12))
        self.steps = [[] for _ in range(self.num_envs)]
        self.shown = [None] * self.num_envs
        stacked = (self.stack,) if self.stack > 1 else ()
        space = spaces.Dict(
            a=spaces.Box(0, 255, (*stacked, 3), np.uint8), b=spaces.Box(0, 1, (*stacked, 2), np.float64)
        )
        self.arguments = (space, spaces.Discrete(11, start=-3), self.rows * self.num_envs, PerConfig(alpha=0.1))
        self.settings = {"num_envs": self.num_envs, "n_step": self.n_step, "gamma": 0.9, "frame_stack": self.stack}
        self.buffer = ReplayBuffer(*self.arguments, **self.settings)

    def frame(self):
        return self.random.integers(256, size=3, dtype=np.uint8), self.random.random(2)

    def begin(self):
        first, padding = self.frame(), self.random.integers(3)
        zeros = tuple(np.zeros_like(part) for part in first)
        return [*([first, zeros, self.frame()][padding] for _ in range(self.stack - 1)), first], self.mask()

    def mask(self):
        return self.random.random(11) < 0.5

    def observation(self, frames):
        return {
            key: np.stack(part) if self.stack > 1 else part[0]
            for key, part in zip("ab", zip(*frames, strict=True), strict=True)
        }

    def close(self, env):
        if self.steps[env]:
            self.steps[env][-1]["ends"] = True

    def step(self, envs):
        random = self.random
        for env in envs:
            if self.shown[env] is None or random.random() < 0.05:
                self.close(env)
                self.shown[env] = self.begin()
            frames, mask = self.shown[env]
            self.shown[env] = [*frames[1:], self.frame()], self.mask()
            terminated, truncated = random.random(2) < 0.1
            self.steps[env].append({
                "states": self.observation(frames), "next_states": self.observation(self.shown[env][0]),
                "masks": mask, "next_masks": self.shown[env][1], "actions": random.integers(-3, 8),
                "rewards": random.normal(), "terminated": terminated, "truncated": truncated,
                "same_seat": random.random() < 0.7, "ends": terminated or truncated,
            })  # fmt: skip
            # Some ends, such as a lost life, are followed by no reset.
            if (terminated or truncated) and random.random() < 0.8:
                self.shown[env] = None
        rows = [self.steps[env][-1] for env in envs]
        columns = {key: [row[key] for row in rows] for key in rows[0] if key != "ends"}
        for key in ("states", "next_states"):
            columns[key] = {part: np.array([row[part] for row in columns[key]]) for part in "ab"}
        self.buffer.add(**columns, env_ids=None if envs == list(range(self.num_envs)) else envs)

    def windows(self):
        for env, steps in enumerate(self.steps):
            for t in range(max(0, len(steps) - self.rows), len(steps)):
                window = steps[t : t + self.n_step]
                window = window[: next((i + 1 for i, step in enumerate(window) if step["ends"]), None)]
                if len(window) == self.n_step or window[-1]["ends"]:
                    yield t * self.num_envs + env, window

    def check(self):
        expected = dict(self.windows())
        assert len(self.buffer) == sum(min(len(steps), self.rows) for steps in self.steps)
        assert self.buffer.can_sample == bool(expected)
        if not expected:
            return
        batch = self.buffer.sample(1500)
        found, rows = np.unique(batch.indices, return_index=True)
        assert found.tolist() == sorted(expected)
        for index, row in zip(found, rows, strict=True):
            window, total, discount = expected[index], 0, 1
            for step in window:
                total += discount * step["rewards"]
                discount *= 0.9 if step["same_seat"] else -0.9
            terminated = int(window[-1]["terminated"])
            scalars = [float(field[row]) for field in (batch.rewards, batch.discounts, batch.dones, batch.actions)]
            assert scalars == pytest.approx(
                [total, discount * (not terminated), terminated, window[0]["actions"]], abs=1e-5
            )
            for prefix, step in (("", window[0]), ("next_", window[-1])):
                got = leaves((getattr(batch, prefix + "states"), getattr(batch, prefix + "masks")))
                wanted = leaves((step[prefix + "states"], step[prefix + "masks"]))
                assert [part[row].numpy().tobytes() for part in got] == [part.tobytes() for part in wanted]
        self.buffer.update_priorities(batch.indices[:5], self.random.uniform(0.5, 2, 5))


@pytest.mark.parametrize("seed", range(12))
def test_against_a_naive_oracle(every_replay, seed, tmp_path):
    oracle = Oracle(random := np.random.default_rng(seed))
    for t in range(120):
        envs = list(range(oracle.num_envs))
        oracle.step(random.permutation(envs)[: random.integers(1, 4)].tolist() if seed % 2 else envs)
        if random.random() < 0.05:
            oracle.close(env := random.choice(envs))
            oracle.buffer.cut([env])
        if t in (3, 70):
            write_archive(tmp_path / "saved", oracle.buffer.state_dict())
            oracle.buffer = ReplayBuffer(*oracle.arguments, **oracle.settings)
            oracle.buffer.load_state_dict(read_archive(tmp_path / "saved"))
        if t % 9 == 0:
            oracle.check()


def test_sampling_in_place_gives_what_a_new_batch_would():
    buffers = [ReplayBuffer(LINE, spaces.Box(-1, 1, (2, 2)), 50, PerConfig(), seed=3) for _ in range(2)]
    for buffer in buffers:
        for t in range(50):
            buffer.add([[t]], np.full((1, 2, 2), t), [t], [[t + 1]], [False], [False])
    reused, _ = (buffer.sample(8) for buffer in buffers)
    assert buffers[0].sample(8, out=reused) is reused
    assert reused.actions.tolist() == buffers[1].sample(8).actions.tolist()
    assert reused.actions[:, 0, 0].tolist() == reused.states[:, 0].tolist()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"states": [0.0]}, "states must have shape"),
        ({"actions": [2]}, "action 2 is not one of 0 to 1"),
        ({"actions": [0.5]}, "action 0.5"),
        ({"rewards": [np.nan]}, "rewards must be finite"),
        ({"terminated": [0, 0]}, "terminated must have one value"),
        ({"env_ids": [1]}, "env_ids"),
        ({"masks": [[1, 1]]}, "masks and next_masks"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(change, message):
    buffer = ReplayBuffer(LINE, spaces.Discrete(2), 10)
    step = {"states": [[0]], "actions": [1], "rewards": [1], "next_states": [[1]], "terminated": [0], "truncated": [0]}
    with pytest.raises(ValueError, match=message):
        buffer.add(**step | change)
    with pytest.raises(ValueError, match="nothing to sample"):
        buffer.sample(1)
    buffer.add(**step)
    assert buffer.sample(1).next_states.item() == 1


def test_columns():
    assert [ActBatch(4, spaces.Discrete(n)).m for n in (256, 257)] == [1, 2]
    actions = ActBatch(4, spaces.Discrete(256, start=-1))
    actions.push(3, [254, -1])
    assert (actions.n, actions.buf.shape, actions.sample([3, 0]).tolist()) == (4, (4, 1), [[254], [-1]])
    column = BatchBase(3, (2,), np.int16)
    column.push(2, [[1, 2], [3, 4]])
    assert column.sample([0, 2]).tolist() == [[3, 4], [1, 2]]
    with pytest.raises(IndexError):
        column.sample([3])


def test_episode_ends_do_not_grow_the_side_pool_for_ever():
    buffer = ReplayBuffer(LINE, spaces.Discrete(2), 100)
    for t in range(2000):
        buffer.add([[t]], [0], [0], [[-t]], [True], [False])
    assert len(buffer.state_dict()["frames"]["pool"][0]) < 130


def counting(buffer, steps):
    for t in steps:
        buffer.add([[t]], [0], [t], [[t + 1]], [False], [False])
    return buffer


def test_copies_and_saved_states_are_independent():
    original = counting(ReplayBuffer(LINE, spaces.Discrete(2), 8, PerConfig()), range(4))
    saved = original.state_dict()
    for clone in (copy.deepcopy(original), pickle.loads(pickle.dumps(original))):
        assert set(counting(clone, range(4, 12)).sample(500).states[:, 0].tolist()) == set(range(4, 12))
    counting(original, range(4, 7)).load_state_dict(saved)
    assert set(original.sample(500).next_states[:, 0].tolist()) == {1, 2, 3, 4}
    with pytest.raises(ValueError, match="capacity"):
        ReplayBuffer(LINE, spaces.Discrete(2), 16, PerConfig()).load_state_dict(saved)


def test_a_refill_leaves_no_stale_field():
    buffer = counting(ReplayBuffer(LINE, spaces.Discrete(2), 50), range(50))
    batch = buffer.sample(8)
    batch.rewards = batch.rewards * 2
    assert buffer.sample(8, out=batch).rewards.tolist() == batch.states.tolist()
    with pytest.raises(ValueError, match="not a copy"):
        buffer.sample(8, out=copy.deepcopy(batch))


@pytest.mark.parametrize(("state", "problem"), [(0.7, "fractions"), (300, "holds 300")])
def test_a_state_is_not_cut_down_to_an_integer_space(state, problem):
    with pytest.raises(ValueError, match=problem):
        ReplayBuffer(spaces.Box(0, 255, (1,), np.uint8), spaces.Discrete(2), 8).add(
            [[state]], [0], [0], [[1]], [0], [0]
        )

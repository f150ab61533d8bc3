from collections import Counter, defaultdict

import numpy as np
import pytest
from goals import Line, ends_at

from rltrain.envs.goals import GoalFunctions
from rltrain.replay.goals import GoalRule
from rltrain.replay.hindsight import HindsightReplay
from rltrain.specs.spaces import EnvSpec
from rltrain.specs.trajectory import TrajectoryBlock

LINE = "agent=auto env.id=goals:Line"


class Oracle:
    """Keeps every step whole, and works out each drawn row the slow way."""

    def __init__(self, patch, stops, stack):
        self.steps, self.stops, self.stack, self.seen = defaultdict(dict), stops, stack, Counter()
        add_block, sample = HindsightReplay.add_block, HindsightReplay.sample
        patch.setattr(HindsightReplay, "add_block", lambda buffer, block: (self.add(block), add_block(buffer, block)))
        patch.setattr(HindsightReplay, "sample", lambda buffer, *rest: self.check(buffer, sample(buffer, *rest)))

    def read(self, observations, row):
        seed, t, place, goal = np.concatenate(
            [np.atleast_2d(observations[key][row])[-1] for key in ("observation", "achieved_goal", "desired_goal")]
        )
        return seed, int(t), place, goal

    def add(self, block):
        for row in zip(*np.nonzero(~block.dropped[: block.length]), strict=True):
            seed, t, place, goal = self.read(block.next_states, row)
            self.steps[seed][t - 1] = place, goal
            self.seen["real successes"] += place == goal

    def check(self, buffer, batch):
        relabelled = round(0.8 * len(batch.rewards))
        for row in range(len(batch.rewards)):
            seed, t, _, goal = self.read(batch.states, row)
            later = [self.steps[seed][step] for step in range(t, len(self.steps[seed]))]
            assert goal in [place for place, _ in later] if row < relabelled else goal == later[0][1]
            assert (batch.states["desired_goal"][row] == goal).all()
            total, is_done = 0, False
            for length, (place, _) in enumerate(later[: buffer.n_step], 1):
                total += buffer.gamma ** (length - 1) * ((place == goal) - 1)
                if is_done := place == -3 or (place == goal and ends_at(self.stops, goal)):
                    break
            assert self.read(batch.next_states, row) == (seed, t + length, place, goal)
            assert (batch.rewards[row].item(), batch.dones[row].item()) == (pytest.approx(total), is_done)
            assert batch.discounts[row].item() == pytest.approx(0 if is_done else buffer.gamma**length)
            self.seen["past the old goal"] += (
                not is_done and place == later[0][1] and ends_at(self.stops, place) == bool(self.stops)
            )
            self.seen["falls"] += place == -3 != goal
            self.seen["far goals"] += row < relabelled and goal not in [place for place, _ in later[:4]]
        return batch


@pytest.mark.parametrize(
    ("stops", "overrides"),
    [
        (True, "buffer.n_step=3"),
        (False, "buffer.n_step=3 buffer=uniform"),
        ("even", "buffer.n_step=3 +env.kwargs.says_so=true"),
        (True, "buffer.n_step=1 +env.kwargs.says_so=true sampler=threads trainer.eval_envs=0"),
        (False, "buffer.n_step=4 +env.kwargs.says_so=true env.frame_stack=2 sampler.num_envs=3"),
        (True, "buffer.n_step=3 sampler=processes sampler.num_workers=1 trainer.eval_episodes=0"),
    ],
)
def test_relabelled_windows_agree_with_an_oracle_while_the_ring_wraps(train, monkeypatch, stops, overrides):
    oracle = Oracle(monkeypatch, stops, 2 if "frame_stack" in overrides else 1)
    run = train(LINE, f"+env.kwargs.stops={stops} trainer.total_steps=600 trainer.learning_starts=200", overrides)
    assert run.status == 0, run.err
    assert "Hindsight is on" in run.out and "Hindsight is off" not in run.err
    assert min(oracle.seen[kind] for kind in ("real successes", "falls", "far goals")) > 0
    assert oracle.seen["past the old goal"] or stops is True


def test_it_learns_a_goal_that_random_play_never_reaches(train):
    settings = "agent=auto env.id=goals:Bits network.hidden=[64,64] trainer.total_steps=20000 trainer.compile=auto"
    sizes = "buffer.capacity=auto trainer.batch_size=64 trainer.learning_starts=auto sampler.num_envs=8 trainer.log_every=7000"
    run = train(settings, sizes, "trainer.updates_per_step=0.4 trainer.eval_episodes=30 trainer.eval_every=null")
    assert run.summary["success_rate"] >= 0.9


def test_a_stop_changes_nothing(train, stopping_after):
    with stopping_after(150):
        assert train(LINE, folder="stopped").status == 143
    resumed = train(LINE, folder="stopped")
    assert (resumed.weights, resumed.summary["resume_exact"]) == (train(LINE).weights, True)
    assert resumed.weights != train(LINE, "buffer.hindsight=0").weights


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("env.id=goals:Lacking", "has no compute_reward"),
        ("env.id=goals:NeedsInfo", "compute_reward failed with KeyError"),
        ("env.id=goals:Line +env.kwargs.bonus=5", "compute_reward gives -1 for a step that paid 4"),
        ("env.id=goals:Line network.memory=gru", "network.memory"),
    ],
)
def test_what_it_cannot_work_with_is_refused_if_asked_for_and_else_named(train, overrides, cause):
    asked, unasked = (
        train("agent=auto trainer.total_steps=60", overrides, extra) for extra in ("buffer.hindsight=0.5", "")
    )
    assert (asked.status, asked.summary["updates"] if asked.folder.exists() else 0) == (1, 0)
    assert "buffer.hindsight" in asked.err and cause in asked.err
    assert unasked.status == 0 and "Hindsight is off" in unasked.err and cause in unasked.err


@pytest.mark.parametrize(
    ("overrides", "cause"), [("", "achieved_goal"), ("agent=ppo +buffer.hindsight=0.5", "needs replay")]
)
def test_it_needs_goals_and_replay(train, overrides, cause):
    assert cause in train(overrides or "buffer.hindsight=0.5").err


def test_a_function_that_gets_a_batch_wrong_is_called_row_by_row():
    class Env:
        def compute_reward(self, achieved, desired, info):
            return np.abs(achieved - desired).sum(axis=0)

    achieved, desired = np.random.default_rng(0).normal(size=(2, 8, 8))
    rewards, _ = GoalFunctions(lambda: [Env()])(achieved, desired)
    assert rewards == pytest.approx(np.abs(achieved - desired).sum(axis=1))


def test_one_slip_in_many_steps_changes_no_termination():
    spec = EnvSpec(Line.observation_space, Line.action_space)
    rule = GoalRule(GoalFunctions(lambda: [Line()]), is_stacked=False, is_optional=False)

    def observe(count, place, reward, terminated):
        block = TrajectoryBlock(spec, count, has_masks=False)
        block.length, block.rewards[:], block.terminated[:] = 1, reward, terminated
        block.next_states["achieved_goal"][:] = place
        rule.observe(block)

    observe(15_000, 1, -1, False), observe(1, 0, 0, True), observe(1, 0, -1, False)
    assert rule.is_trusted and rule.outcomes(np.float32([[0], [1]]), np.zeros((2, 1)))[1].tolist() == [True, False]

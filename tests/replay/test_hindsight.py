from collections import Counter, defaultdict

import numpy as np
import pytest
from goals import Line, Tolled, ends_at, toll_at

from rltrain import DirectSamplerCore, PerConfig, ReplayBuffer
from rltrain.envs.builders import GymEnvs
from rltrain.envs.goals import GoalFunctions
from rltrain.replay import views
from rltrain.replay.hindsight import GoalRule, goal_problem
from rltrain.specs.info import infos_from, numeric_info
from rltrain.specs.spaces import EnvSpec
from rltrain.specs.trajectory import TrajectoryBlock
from rltrain.utils.errors import SettingError


def rule_for(core, stack=1):
    if problem := goal_problem(core, stack):
        raise SettingError("buffer.hindsight", problem)
    return GoalRule(core.goal_outcomes, 0.8, stack > 1, is_optional=False, reads_info=core.records_info)


def random_rounds(core, rounds):
    random, core.recorded["memories"] = np.random.default_rng(0), np.zeros((core.num_envs, 1), np.float32)
    for _ in range(rounds):
        core.block.clear()
        for _ in range(8):
            core.recorded["memories"][:, 0] = core.episodes.steps - np.array(core.episodes.started_at)
            core.step(random.integers(3, size=core.num_envs))
        yield core.block


def read(observations, row):
    """The episode, the step, the place and the goal, from the newest frame."""
    keys = ("observation", "achieved_goal", "desired_goal")
    seed, t, place, goal = np.concatenate([np.atleast_2d(observations[key][row])[-1] for key in keys])
    return seed, int(t), place, goal


class Oracle:
    """Keeps every step whole, and works out each drawn row the slow way."""

    def __init__(self, stops, has_tolls):
        self.steps, self.stops, self.has_tolls, self.seen = defaultdict(dict), stops, has_tolls, Counter()

    def add(self, block):
        for row in zip(*np.nonzero(~block.dropped[: block.length]), strict=True):
            seed, t, place, goal = read(block.next_states, row)
            self.steps[seed][t - 1] = place, goal
            self.seen["real successes"] += place == goal

    def check(self, buffer, batch):
        for row in range(len(batch.rewards)):
            seed, t, _, goal = read(batch.states, row)
            later = [self.steps[seed][step] for step in range(t, len(self.steps[seed]))]
            if batch.sequences:
                self.check_sequence(batch, row, [place for place, _ in self.steps[seed].values()], later[0][1])
            else:
                is_relabelled = row < round(0.8 * len(batch.rewards))
                assert goal in [place for place, _ in later] if is_relabelled else goal == later[0][1]
            assert (batch.states["desired_goal"][row] == goal).all()
            total, is_done = 0, False
            for length, (place, _) in enumerate(later[: buffer.n_step], 1):
                cost = self.has_tolls * (toll_at(t + length) + 5 * (place == -3))
                total += buffer.gamma ** (length - 1) * ((place == goal) - 1 - cost)
                if is_done := place == -3 or (place == goal and ends_at(self.stops, goal)):
                    break
            assert read(batch.next_states, row) == (seed, t + length, place, goal)
            assert (batch.rewards[row].item(), batch.dones[row].item()) == (pytest.approx(total, abs=1e-5), is_done)
            assert batch.discounts[row].item() == pytest.approx(0 if is_done else buffer.gamma**length)
            self.seen["past the old goal"] += (
                not is_done and place == later[0][1] and ends_at(self.stops, place) == bool(self.stops)
            )
            self.seen["falls"] += place == -3 and goal != later[0][1]
            self.seen["far goals"] += goal != later[0][1] and goal not in [place for place, _ in later[:4]]

    def check_sequence(self, batch, row, places, real_goal):
        states, step = batch.sequences["states"], batch.sequences["steps"][row]
        goals = states["desired_goal"][:, step % states["desired_goal"].shape[1]]
        assert (goals == batch.states["desired_goal"][row]).all()
        assert goals.flatten()[0] in [*places, real_goal]
        assert (states["observation"].flatten(0, 1)[step] == batch.states["observation"][row]).all()


@pytest.mark.parametrize(
    ("env", "arguments", "n_step", "others"),
    [
        ("Line", {"stops": True}, 3, {}),
        ("Line", {"stops": False}, 3, {}),
        ("Line", {"stops": "even", "says_so": True}, 3, {}),
        ("Line", {"stops": True, "says_so": True}, 1, {"mode": "threads"}),
        ("Line", {"stops": False, "says_so": True}, 4, {"frame_stack": 2}),
        ("Tolled", {"stops": True, "says_so": True}, 3, {"mode": "processes"}),
        ("Tolled", {"stops": False}, 2, {"memory_size": 1, "frame_stack": 2}),
    ],
)
def test_relabelled_transitions_agree_with_an_oracle_as_the_ring_wraps(monkeypatch, env, arguments, n_step, others):
    monkeypatch.setattr(views, "LENGTH", 4)
    oracle, stack = Oracle(arguments["stops"], env == "Tolled"), others.get("frame_stack", 1)
    envs = GymEnvs(id=f"goals:{env}", kwargs=arguments, frame_stack=stack)
    with DirectSamplerCore.build(envs, others.get("mode", "inline"), 3, num_workers=1) as core:
        core.reset_all_envs()
        spaces = core.spec.observation_space, core.spec.agent_action_space
        buffer = ReplayBuffer(*spaces, 100, PerConfig(), num_envs=3, n_step=n_step, frame_stack=stack)
        buffer.compose(others.get("memory_size", 0), rule_for(core, stack))
        assert core.records_info == (env == "Tolled")
        for number, block in enumerate(random_rounds(core, 30)):
            oracle.add(block), buffer.add_block(block)
            if number > 8:
                oracle.check(buffer, buffer.sample(64))
    assert min(oracle.seen[kind] for kind in ("real successes", "falls", "far goals")) > 0, oracle.seen
    assert oracle.seen["past the old goal"] or arguments["stops"] is True


def faulty(reward=lambda env, paid, info: paid, compute_reward=Line.compute_reward):
    def step(env, action):
        observation, paid, terminated, truncated, info = Line.step(env, action)
        info |= {"arrived": info["is_success"], "distance": abs(env.place - env.goal)}
        return observation, reward(env, paid, info), terminated, truncated, info

    return type("Faulty", (Line,), {"step": step, "compute_reward": compute_reward})


def with_bonus(key):
    return faulty(
        lambda env, paid, info: paid + info[key],
        lambda env, achieved, desired, info: Line.compute_reward(env, achieved, desired, info) + info.get(key, 0),
    )


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        (faulty(compute_reward=None), "has no compute_reward"),
        (faulty(compute_reward=lambda env, achieved, desired, info: info["cost"]), "failed with KeyError"),
        (faulty(lambda env, paid, info: 2 * paid), "gives -1 for a step that paid -2"),
        # What a success pays beyond compute_reward would be missing from every new goal.
        (faulty(lambda env, paid, info: paid + 10 * info["arrived"]), "gives -0 for a step that paid 10"),
        (faulty(lambda env, paid, info: paid - 0.5 * info["arrived"]), "gives -0 for a step that paid -0.5"),
        # These agree with every real step, and would be wrong for a new goal.
        (faulty(compute_reward=lambda env, achieved, desired, info: info["is_success"] - 1.0), "flag of success"),
        (faulty(compute_reward=lambda env, achieved, desired, info: -min(info["distance"], 1)), "same for any goal"),
        (with_bonus("is_success"), "gives 0 for a step that paid 1"),
        (with_bonus("arrived"), "gives 0 for a step that paid 1"),
    ],
)
def test_a_reward_that_new_goals_would_get_wrong_is_refused(env, cause):
    with DirectSamplerCore.build(env, num_envs=3) as core, pytest.raises(SettingError, match=cause):
        core.reset_all_envs()
        rule = rule_for(core)
        for block in random_rounds(core, 30):
            rule.observe(block)


def test_info_comes_back_as_the_env_gave_it():
    given = [{"hit": True, "a/b": {"zone": 3}, "note": "text"}, {}, {"hit": 0.5, "force": np.float32([1, 2])}]
    block = TrajectoryBlock(EnvSpec(Line.observation_space, Line.action_space), 3, has_masks=False)
    block.length = 1
    for infos in ([{"stale": 1}] * 3, given):
        block.put_infos([numeric_info(info) for info in infos])
    infos = infos_from({name: column[0] for name, column in block.extras.items()}, 3)
    assert repr(infos) == repr([{"hit": True, "a/b": {"zone": 3}}, {}, {"hit": 0.5, "force": np.float64([1, 2])}])


def test_a_function_that_gets_a_batch_wrong_is_called_row_by_row():
    class Env:
        def compute_reward(self, achieved, desired, info):
            return np.abs(achieved - desired).sum(axis=0)

    achieved, desired = np.random.default_rng(0).normal(size=(2, 8, 8))
    rewards, _ = GoalFunctions(lambda: [Env()])(achieved, desired)
    assert rewards == pytest.approx(np.abs(achieved - desired).sum(axis=1))


def test_one_mismatch_in_many_steps_changes_no_termination():
    spec = EnvSpec(Line.observation_space, Line.action_space)
    rule = GoalRule(GoalFunctions(lambda: [Line()]), 0.8, is_stacked=False, is_optional=False)

    def observe(count, place, reward, terminated):
        block = TrajectoryBlock(spec, count, has_masks=False)
        block.length, block.rewards[:], block.terminated[:] = 1, reward, terminated
        block.next_states["achieved_goal"][:] = place
        rule.observe(block)

    observe(15_000, 1, -1, False), observe(1, 0, 0, True), observe(1, 0, -1, False)
    assert rule.is_trusted
    assert rule.outcomes(np.float32([[0], [1]]), np.zeros((2, 1)), {})[1].tolist() == [True, False]


def test_logs_keep_their_goals_if_the_reward_needs_their_info(caplog):
    with DirectSamplerCore.build(Tolled) as core:
        core.reset_all_envs()
        rule = rule_for(core)
        buffer = ReplayBuffer(core.spec.observation_space, core.spec.agent_action_space, 100)
        buffer.compose(goal_rule=rule, is_logged=True)
        core.records_info, goals = False, {}
        for block in random_rounds(core, 10):
            buffer.add_logged(TrajectoryBlock.of(core.spec, block.state_dict()))
            goals |= {seed: goal for seed, _, _, goal in (read(block.states, (step, 0)) for step in range(8))}
    states = buffer.sample(50).states
    assert all(goals[seed] == goal for seed, _, _, goal in (read(states, row) for row in range(50)))
    assert rule.is_trusted


def test_a_fault_refuses_hindsight_that_was_asked_for_and_turns_off_the_default(train):
    overrides = "agent=auto trainer.total_steps=60 env.id=goals:Line +env.kwargs.bonus=5"
    asked, unasked = (train(overrides, extra) for extra in ("buffer.hindsight=0.5", ""))
    assert (asked.status, asked.summary["updates"]) == (1, 0)
    assert "buffer.hindsight: the env's compute_reward gives" in asked.err
    assert unasked.status == 0 and "Hindsight is off, since the env's compute_reward gives" in unasked.err


@pytest.mark.parametrize(
    ("overrides", "cause"), [("", "achieved_goal"), ("agent=ppo +buffer.hindsight=0.5", "needs replay")]
)
def test_it_needs_goals_and_replay(train, overrides, cause):
    assert cause in train(overrides or "buffer.hindsight=0.5").err

"""What is made of logs that were recorded in another layout, or wrongly. Sound logs that resemble them must pass."""

import numpy as np
import pytest
from gymnasium import spaces

from rltrain import ReplayBuffer, load_policy
from rltrain.datasets.table import ReadRules
from rltrain.run import replay as loading
from rltrain.utils.errors import SettingError

LEVEL = spaces.Box(0, 100, (1,))
CLONING = ReadRules(needs_outcomes=False)


def tank(episodes=40, ending="terminals", seed=0):
    """A level that rises from near 0, for 8 to 12 steps. Each step costs a little."""
    random, rows = np.random.default_rng(seed), []
    for _ in range(episodes):
        levels = np.cumsum(random.uniform(2, 7, random.integers(9, 14))).astype(np.float32)
        for step in range(len(levels) - 1):
            action = np.float32(random.uniform(-1, 1))
            rows.append(([levels[step]], [action], -1 - abs(action), step == len(levels) - 2, [levels[step + 1]]))
    names = ("observations", "actions", "rewards", ending, "next_observations")
    return {"terminals": np.zeros(len(rows), bool)} | dict(
        zip(names, map(np.array, zip(*rows, strict=True)), strict=True)
    )


def without(arrays, *names):
    return {name: array for name, array in arrays.items() if name not in names}


def assert_same_steps(found, expected, names=("states", "actions", "rewards", "terminated", "truncated")):
    for name in names:
        np.testing.assert_array_equal(found[name], expected[name], err_msg=name)


def paid_last(step_cost=0.0):
    """100 episodes of four steps, which time out. The last step pays for the episode's right choices."""
    random = np.random.default_rng(0)
    actions, is_last = random.integers(2, size=(100, 4)), np.arange(400) % 4 == 3
    before = np.cumsum(actions, axis=1) - actions
    return {
        "observations": np.float32(np.column_stack([np.arange(400) % 4, before.ravel()])),
        "actions": actions.ravel(),
        "rewards": is_last * actions.sum(axis=1).repeat(4) - step_cost * random.random(400),
        "terminals": np.zeros(400),
        "timeouts": is_last,
    }


@pytest.mark.parametrize("step_cost", [0, 0.3])
def test_a_payout_at_the_time_limit_is_kept_or_refused(read, step_cost):
    arrays = paid_last(step_cost)
    with pytest.raises(SettingError, match="pay their rewards in their last step"):
        read(arrays)
    for flags in ({"terminals": arrays["timeouts"]}, {"terminals": arrays["timeouts"], "timeouts": np.zeros(400)}):
        found = read(arrays | flags)
        assert found["rewards"] == pytest.approx(arrays["rewards"])
        assert (found["terminated"].tolist(), found["said"]) == (arrays["timeouts"].tolist(), "")


@pytest.mark.parametrize("seed", range(10))
def test_rewards_that_fall_on_a_last_step_by_chance_are_no_payout(read, seed):
    arrays, random = without(tank(ending="timeouts", seed=seed), "next_observations"), np.random.default_rng(seed)
    rows = len(arrays["rewards"])
    for rewards in (random.random(rows) < 0.02, random.standard_t(2, rows), arrays["observations"][:, 0]):
        found = read(arrays | {"rewards": rewards})
        assert (len(found["rewards"]), found["said"]) == (rows - 40, "")


def test_cloning_keeps_every_step_and_needs_no_rewards(read):
    arrays = without(tank(), "next_observations", "rewards")
    bandit = arrays | {"terminals": 0 * arrays["terminals"], "timeouts": np.ones(len(arrays["terminals"]))}
    assert read(bandit, LEVEL, rules=CLONING)["actions"].tolist() == arrays["actions"].tolist()


@pytest.mark.parametrize(
    ("offset", "spread", "dtype"),
    [(5e6, 0.3, "f8"), (2**40, 2000, "f8"), (1e50, 1e50, "f8"), (300, 5.0, "f4"), (0.3, 1e-16, "f4")],
)
def test_with_no_env_spaces_are_float64_only_where_float32_would_blur_them(read, offset, spread, dtype):
    arrays = without(tank(), "next_observations")
    values = offset + spread * arrays["actions"].astype(np.float64)
    values = values.astype(np.int64) if isinstance(offset * spread, int) else values
    found = read(arrays | {"observations": values, "actions": values if offset < 1e15 else arrays["actions"]})
    assert found["spec"].observation_space.dtype == dtype
    if dtype == "f8":
        assert found["states"].tolist() == values.tolist()
    if dtype == "f8" and offset < 1e15:
        assert found["spec"].actions.to_env(found["actions"]) == pytest.approx(values, abs=1e-6 * spread, rel=0)


def test_precision_that_cannot_be_kept_is_named(read):
    arrays = without(tank(), "next_observations")
    far = arrays | {"observations": 5e6 + arrays["observations"].astype(np.float64) / 100}
    assert "column 0 of observation varies too little" in read(far, spaces.Box(-np.inf, np.inf, (1,)))["said"]
    with pytest.raises(SettingError, match="Subtract the offset"):
        read(arrays | {"rewards": 1e9 + arrays["rewards"].astype(np.float64)})


def test_a_policy_from_logs_alone_acts_on_and_in_small_differences_around_large_offsets(offline):
    signs = np.random.default_rng(0).choice([-1, 1], (200, 1))
    arrays = {"observations": 7e6 + 0.1 * signs, "actions": 3e7 - 0.25 * signs, "terminals": np.ones(200)}
    run = offline(arrays, "agent=bc data.updates=200 agent.lr=1e-2 trainer.compile=false trainer.log_every=200")
    actions = load_policy(run.folder).act(np.array([[7e6 - 0.1], [7e6 + 0.1]]))
    assert (actions - 3e7).ravel() == pytest.approx([0.25, -0.25], abs=0.03)


@pytest.mark.parametrize("name", ["dones", "episode_starts", "is_first", "episode_ids"])
def test_other_arrays_give_the_ends_that_the_flags_lack(read, name):
    arrays = without(tank(ending="timeouts"), "next_observations")
    starts = np.r_[True, arrays["timeouts"][:-1]]
    marks = {name: {"dones": arrays["timeouts"], "episode_ids": np.cumsum(starts)}.get(name, starts)}
    found = read(without(arrays, "timeouts") | marks)
    assert_same_steps(found, read(arrays))
    assert f"{name} marks 39 episode ends" in found["said"]
    assert read(arrays | marks)["said"] == ""


def test_arrays_that_are_not_used_are_named(read):
    arrays = tank()
    # These `dones` are a row late, and would cut each episode after its first step.
    found = read(arrays | {"dones": np.roll(arrays["terminals"], 1), "weights": arrays["rewards"]})
    assert "not used: dones, weights." in found["said"]
    assert_same_steps(found, read(arrays))


@pytest.mark.parametrize("ending", ["terminals", "timeouts"])
@pytest.mark.parametrize("has_next", [True, False])
@pytest.mark.parametrize("is_sparse", [True, False])
def test_the_rows_of_a_next_step_autoreset_are_left_out(read, ending, has_next, is_sparse):
    arrays = tank(ending=ending)
    arrays["rewards"] = arrays["rewards"] * (arrays["observations"][:, 0] > 20 if is_sparse else 1)
    last = np.flatnonzero(arrays[ending][:-1])
    resets = {
        "observations": arrays["next_observations"][last],
        "next_observations": arrays["observations"][last + 1],
        "actions": 0.5,
    }
    logged = {name: np.insert(array, last + 1, resets.get(name, 0), axis=0) for name, array in arrays.items()}
    if not has_next:
        # The file's last row is followed by no reset.
        logged["terminals"][-1] = arrays["terminals"][-1] = True
        del logged["next_observations"]
    found, expected = read(logged, LEVEL), read(arrays, LEVEL)
    assert "39 such rows are left out" in found["said"] and expected["said"] == ""
    assert_same_steps(found, expected)
    goes_on = ~expected["terminated"]
    assert found["next_states"][goes_on].tolist() == expected["next_states"][goes_on].tolist()
    assert read(without(arrays, "next_observations"), LEVEL)["said"] == ""


def test_a_reset_in_place_of_a_time_outs_final_observation_is_not_learned(read):
    arrays = tank(ending="timeouts")
    found = read(arrays | {"next_observations": np.r_[arrays["observations"][1:], arrays["next_observations"][-1:]]})
    assert "holds the next episode's first observation" in found["said"]
    assert (found["next_states"] > found["states"]).all()
    walk = np.cumsum(np.random.default_rng(0).normal(size=len(arrays["rewards"]) + 1))
    assert read(arrays | {"observations": walk[:-1], "next_observations": walk[1:]})["said"] == ""


@pytest.mark.parametrize("envs", [2, 8])
def test_the_interleaved_steps_of_several_envs_are_refused(read, envs):
    random = np.random.default_rng(0)
    walks = 30 * random.normal(size=(envs, 2)) + np.cumsum(random.normal(size=(300, envs, 2)), axis=0)
    logged = np.dstack([walks, random.normal(size=(300, envs)), np.indices((300, envs))[0]])
    others = {
        "actions": random.uniform(-1, 1, 300 * envs),
        "rewards": np.ones(300 * envs),
        "terminals": np.zeros(300 * envs),
    }
    with pytest.raises(SettingError, match=f"the steps of {envs} envs are interleaved"):
        read(others | {"observations": logged.reshape(-1, 4)})
    # An input that cycles, such as the hour of the day, is no sign of it.
    in_order = np.column_stack([logged.swapaxes(0, 1).reshape(-1, 4), np.arange(300 * envs) % 24])
    assert read(others | {"observations": in_order})["said"] == ""
    load = 30 * np.sin(np.arange(300 * envs) * np.pi / 12) + random.normal(size=300 * envs)
    assert read(others | {"observations": load})["said"] == ""


@pytest.mark.parametrize("chunk", [3, 1000])
def test_an_npz_file_carries_action_masks(read, monkeypatch, chunk):
    monkeypatch.setattr("rltrain.datasets.dataset._MOST_ROWS", chunk)
    arrays = tank(episodes=4)
    arrays["actions"] = np.arange(len(arrays["rewards"])) % 3
    masks = np.eye(3, dtype=bool)[arrays["actions"]]
    found = read(arrays | {"action_masks": masks}, LEVEL, spaces.Discrete(3))
    assert (found["masks"].tolist(), found["said"]) == (masks.tolist(), "")
    assert (found["next_masks"] == np.roll(masks, -1, axis=0) | arrays["terminals"][:, None]).all()
    with pytest.raises(SettingError, match="the mask forbids"):
        read(arrays | {"action_masks": ~masks}, LEVEL, spaces.Discrete(3))


def test_next_observations_that_repeat_the_observations_are_refused(read):
    arrays = tank()
    with pytest.raises(SettingError, match="next_observations equals observations"):
        read(arrays | {"observations": arrays["next_observations"]})
    finals = np.repeat(np.arange(40.0), np.diff(np.flatnonzero(np.r_[True, arrays["terminals"]])))
    assert "never changes within" in read(arrays | {"observations": finals, "next_observations": finals})["said"]


@pytest.mark.parametrize("codes", [[-32768], [9999], [-999, -998, 65535]])
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_a_code_for_no_reading_is_refused_with_its_row_and_column(read, codes, dtype):
    arrays = without(tank(), "next_observations")
    readings = arrays["observations"].repeat(2, axis=1).astype(dtype)
    readings[3, 0], readings[57 : 57 + len(codes), 1] = 104, codes
    with pytest.raises(SettingError, match=f"is {codes[0]} in row 57, column 1"):
        read(arrays | {"observations": readings}, spaces.Box(0, 100, (2,), dtype))


def test_readings_may_overstep_careless_bounds(read):
    assert read(tank(), spaces.Box(0, 4, (1,)))["said"] == ""
    assert "column 0 of observation is always outside" in read(tank(), spaces.Box(0, 1, (1,)))["said"]


def test_actions_beyond_the_bounds_are_clipped_on_request(read, offline, logs):
    arrays = tank()
    arrays["actions"] *= 1.2
    with pytest.raises(SettingError, match=r"data\.clip_actions=true"):
        read(arrays, LEVEL)
    assert read(arrays, LEVEL, clips=True)["actions"].tolist() == arrays["actions"].clip(-1, 1).tolist()
    assert (
        "Clipped"
        in offline(logs(continuous=True), "env.action_bounds=[-0.5,0.5] data.clip_actions=true data.updates=1").out
    )


def test_actions_that_were_scaled_get_a_hint(read):
    arrays = tank()
    assert "lies within -1 to 1" in read(arrays, LEVEL, spaces.Box(-40, 40, (1,)))["said"]
    with pytest.raises(SettingError, match="lies within -1 to 1"):
        read(arrays, LEVEL, spaces.Box(0, 100, (1,)))
    assert "lies within -1 to 1" in read(arrays, LEVEL, spaces.Box(0, 1, (1,)), clips=True)["said"]
    for factor, bound in ((30, 40), (0.5, 2), (1, 1)):
        assert (
            read(arrays | {"actions": factor * arrays["actions"]}, LEVEL, spaces.Box(-bound, bound, (1,)))["said"] == ""
        )


def test_actions_in_the_next_observations_row_are_recognised(read):
    arrays = without(tank(), "next_observations")
    is_first = np.r_[True, arrays["terminals"][:-1]]
    late = arrays | {name: (np.roll(arrays[name], 1, axis=0).T * ~is_first).T for name in ("actions", "rewards")}
    with pytest.raises(SettingError, match="the action that led to its observation"):
        read(late | {"is_first": is_first})
    assert "the action that led to its observation" in read(late)["said"]
    assert "that led to" in read(late | {"is_first": is_first, "actions": (late["actions"] > 0) * 1})["said"]
    assert read(arrays | {"is_first": is_first, "rewards": late["rewards"]})["said"] == ""


def test_one_hot_actions_are_one_choice(read):
    arrays = tank()
    choices = np.arange(len(arrays["rewards"])) % 4
    arrays["actions"] = np.eye(4, dtype=np.float32)[choices]
    for found in (read(arrays), read(arrays, LEVEL, spaces.Discrete(4, start=3))):
        assert (found["spec"].action_space.n, found["actions"].tolist()) == (4, choices.tolist())
    arrays["actions"][5] = 1
    assert read(arrays)["spec"].action_space == spaces.MultiDiscrete([2] * 4)
    with pytest.raises(SettingError, match=r"step 5: .* is not one-hot"):
        read(arrays, LEVEL, spaces.Discrete(4))


def test_the_imitation_librarys_file_gives_the_same_steps(read):
    arrays = tank()
    after = np.flatnonzero(arrays["terminals"]) + 1
    is_terminal = np.arange(40) % 2 == 0
    saved = {
        "obs": np.insert(arrays["observations"], after, arrays["next_observations"][after - 1], axis=0),
        "acts": arrays["actions"],
        "rews": arrays["rewards"],
        "indices": after[:-1],
        "terminal": is_terminal,
        "infos": np.array([{}] * after[-1]),
    }
    arrays["timeouts"] = np.isin(np.arange(after[-1]), after[~is_terminal] - 1)
    arrays["terminals"] &= ~arrays["timeouts"]
    assert_same_steps(read(saved), read(arrays), ("states", "next_states", "actions", "rewards", "terminated"))
    assert len(read(without(saved, "rews"), rules=CLONING)["actions"]) == after[-1]
    with pytest.raises(SettingError, match="do not agree"):
        read(saved | {"obs": saved["obs"][1:]})


@pytest.mark.parametrize("offset", [0, 1e9])
def test_shuffled_transitions_are_stored_in_one_block_and_each_keeps_its_next_observation(read, offset):
    arrays = tank()
    order = np.random.default_rng(0).permutation(len(arrays["rewards"]))
    arrays |= {name: offset + arrays[name].astype(np.float64) for name in ("observations", "next_observations")}
    found = read(arrays := {name: array[order] for name, array in arrays.items()})
    spec, said, (block,) = found["spec"], found["said"], found["blocks"]
    buffer = ReplayBuffer(spec.observation_space, spec.agent_action_space, capacity=len(order))
    buffer.add_logged(block)
    batch = buffer.sample(5000)
    rows = batch.indices.numpy()
    assert (len(set(rows)), said) == (len(order), "")
    assert batch.states.tolist() == arrays["observations"][rows].tolist()
    assert batch.next_states.tolist() == arrays["next_observations"][rows].tolist()
    assert (batch.discounts.ravel() == 0).tolist() == arrays["terminals"][rows].tolist()


def test_shuffled_transitions_cannot_be_stacked(offline):
    arrays = {name: array[::-1] for name, array in tank().items()}
    assert "are shuffled" in offline(arrays, "env.frame_stack=2").err


def test_a_resumed_run_reads_its_data_by_the_rules_that_it_began_with(offline, logs, stopping_after, monkeypatch):
    """The first rules left out a timed-out episode's last step, even for cloning."""
    arrays, settings = without(logs(), "next_observations"), "agent=bc buffer=per"
    with monkeypatch.context() as patch:
        patch.setattr(loading, "ReadRules", lambda *_: ReadRules(needs_outcomes=True, inspects=False))
        with stopping_after(7):
            assert offline(arrays, settings, folder="stopped").status == 143
    with stopping_after(7):
        assert "Data: 180 transitions" in offline(None, settings, folder="stopped").out
    assert "Data: 180 transitions" in offline(None, settings, folder="stopped").out


def test_one_episode_is_counted_in_the_singular(offline, logs):
    assert "Data: 5 transitions in 1 episode.\n" in offline(logs(episodes=1), "agent=bc").out

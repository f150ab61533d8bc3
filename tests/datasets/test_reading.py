import io
import itertools
import re
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from rltrain import ReplayBuffer
from rltrain.datasets import dataset
from rltrain.datasets.npz import open_npz
from rltrain.datasets.sources import locate_source
from rltrain.datasets.table import ReadRules
from rltrain.utils.errors import SettingError

STATE = spaces.Box(-np.inf, np.inf, (2,))
MATCH, CONTINUOUS = (STATE, spaces.Discrete(2)), (STATE, spaces.Box(-1, 1, (1,)))


def rows_of(buffer):
    """Every transition that can be drawn, in order."""
    batch = buffer.sample(20 * len(buffer))
    first = np.unique(batch.indices, return_index=True)[1]
    columns = (batch.states, batch.actions, batch.rewards, batch.next_states, batch.discounts)
    return [tuple(column[row].numpy().round(4).ravel().tolist() for column in columns) for row in first]


def counting(terminals, timeouts):
    """The state and the reward of row i are i, and its next state is i + 1, or at an episode's end -i."""
    row = np.arange(len(terminals), dtype=float)
    ends = np.logical_or(terminals, timeouts)
    arrays = {"observations": row, "next_observations": np.where(ends, -row, row + 1), "rewards": row}
    return arrays | {"actions": row % 2, "terminals": np.array(terminals), "timeouts": np.array(timeouts)}


@pytest.mark.parametrize("chunk", [1, 2, 3, 100])
@pytest.mark.parametrize("has_next", [True, False])
def test_n_step_returns_end_where_episodes_do_whatever_the_chunk_size(read, monkeypatch, chunk, has_next):
    monkeypatch.setattr(dataset, "_MOST_ROWS", chunk)
    arrays = counting([0, 0, 1, 0, 0, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 1, 1, 0, 0, 0])
    if not has_next:
        del arrays["next_observations"]
    steps = read(arrays)
    buffer = ReplayBuffer(steps["spec"].observation_space, steps["spec"].action_space, 10, n_step=2, gamma=0.5)
    for block in steps["blocks"]:
        buffer.add_logged(block)
    assert steps["said"] == ""
    found = [(state, reward, after, discount) for [state], _, [reward], [after], [discount] in rows_of(buffer)]
    first = [(0, 0.5, 2, 0.25), (1, 2, -2 if has_next else 2, 0), (2, 2, -2 if has_next else 2, 0)]
    with_next = [
        (3, 5, 5, 0.25),
        (4, 6.5, -5, 0.25),
        (5, 5, -5, 0.5),
        (6, 6, -6, 0.5),
        (7, 11, 9, 0.25),
        (8, 12.5, 10, 0.25),
        (9, 9, 10, 0.5),
    ]
    # A step whose next state is not known is left out.
    without = [(3, 5, 5, 0.25), (4, 4, 5, 0.5), (7, 11, 9, 0.25), (8, 8, 9, 0.5)]
    assert found == first + (with_next if has_next else without)


@pytest.mark.parametrize("chunk", [1, 2, 100])
def test_frames_are_stacked_as_the_env_would_and_a_single_episode_holds_out_its_end(read, monkeypatch, chunk):
    monkeypatch.setattr(dataset, "_MOST_ROWS", chunk)
    steps = read(counting([0] * 20, [0] * 20), stack=3, holds_out=True)
    stacks = [[max(0, t - 2), max(0, t - 1), t] for t in range(21)]
    pairs = zip(steps["states"][:18, :, 0].tolist(), steps["next_states"][:18, :, 0].tolist(), strict=True)
    assert list(pairs) == list(itertools.pairwise(stacks[:19]))
    assert (steps["rewards"][steps["held_out"]].tolist(), steps["truncated"][17]) == ([18, 19], True)


@pytest.mark.parametrize("continuous", [False, True])
def test_a_file_as_people_save_it_gives_the_same_steps(read, logs, monkeypatch, continuous):
    env, clean = CONTINUOUS if continuous else MATCH, logs(continuous)
    expected = read(clean, *env)
    untidy = {
        name: np.asfortranarray(array.astype(np.float64).reshape(len(array), -1)) for name, array in clean.items()
    }
    untidy["actions"], untidy["rewards"] = untidy["actions"].ravel(), untidy["rewards"].astype(">f8")
    untidy["timeouts"][-1], untidy["notes"] = 0, np.array([{"by": "hand"}])
    monkeypatch.setattr(np, "savez", np.savez_compressed)
    found = read(untidy, *env)
    for name in ("states", "next_states", "actions", "rewards", "terminated", "truncated"):
        np.testing.assert_array_equal(found[name], expected[name], name, strict=True)


@pytest.mark.parametrize(("ends", "held_out"), [([4], 10), (range(4, 100, 5), 10), (range(19, 100, 20), 20)])
def test_little_is_held_out_whatever_the_episodes_lengths(read, ends, held_out):
    assert read(counting([0] * 100, np.isin(range(100), ends)), holds_out=True)["held_out"].sum() == held_out


def test_time_outs_that_are_flagged_as_terminal_too_still_bootstrap(read, logs):
    arrays = logs()
    steps = read(arrays | {"terminals": arrays["terminals"] | arrays["timeouts"]})
    assert "taken for time-outs" in steps["said"] and steps["terminated"].tolist() == arrays["terminals"].tolist()


def changed(name, row, value):
    def change(arrays):
        arrays[name] = arrays[name].astype(float)
        arrays[name][row] = value

    return change


@pytest.mark.parametrize(
    ("change", "env", "message"),
    [
        (changed("observations", 17, np.nan), MATCH, "episode 3, step 2: observation holds NaN"),
        (changed("next_observations", 19, np.inf), (), "episode 3, step 5: observation holds NaN or infinity"),
        (changed("next_observations", 17, np.nan), (), "episode 3, step 3: observation holds NaN"),
        (changed("rewards", 6, np.nan), (), "episode 1, step 1: the reward is nan"),
        (changed("actions", 12, 2), MATCH, "episode 2, step 2: action is 2.0, which is outside Discrete(2)"),
        (changed("actions", 12, 0.5), MATCH, "episode 2, step 2: action is 0.5"),
        (changed("actions", 12, np.nan), (), "episode 2, step 2: action is nan"),
        (
            changed("actions", 5, 1.01),
            CONTINUOUS,
            "episode 1, step 0: action is [1.01], which is outside Box(-1.0, 1.0",
        ),
        (changed("terminals", 11, 0.5), (), "episode 2, step 1: terminals is 0.5"),
        (
            lambda arrays: None,
            (spaces.Box(-9, 9, (4,)), spaces.Discrete(2)),
            "episode 0, step 0: observation is float32 of shape (2,), and its space has shape (4,)",
        ),
        (lambda arrays: None, (spaces.Dict(goal=STATE), spaces.Discrete(2)), "Nested spaces need Minari"),
        (lambda arrays: arrays.update(rewards=arrays["rewards"][1:]), (), "rewards has shape (199,)"),
        (lambda arrays: arrays.update(dones=arrays.pop("terminals")), (), "no array named terminals. If dones is that"),
        (lambda arrays: arrays.update(truncated=arrays.pop("timeouts")), (), "no array named timeouts"),
        (lambda arrays: arrays.update(actions=arrays["actions"].astype(object)), (), "actions must be numbers"),
    ],
)
def test_a_fault_is_named_with_its_place(read, logs, change, env, message):
    change(arrays := logs())
    with pytest.raises(SettingError, match=re.escape(message)):
        read(arrays, *env)


def test_a_run_refuses_faulty_data_before_it_writes_anything(offline, logs):
    changed("rewards", 6, np.nan)(arrays := logs())
    run = offline(arrays, "env.id=toys:Match env.max_episode_steps=3")
    assert (run.status, run.folder.exists()) == (1, False)
    assert "the env's time limit is 3" in run.err and "episode 1, step 1: the reward is nan" in run.err


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("logs.npz", "is damaged"),
        ("logs.xlsx", "is neither a .csv, .parquet or .npz file"),
        ("log.npz", "Did you mean logs.npz"),
    ],
)
def test_a_file_that_is_cut_short_or_is_none_is_named(logs, name, message):
    np.savez(file := io.BytesIO(), **logs())
    Path("logs.npz").write_bytes(file.getvalue()[:-200])
    Path("logs.xlsx").write_text("a,b\n")
    with pytest.raises(SettingError, match=message):
        open_npz(locate_source(name), ReadRules())


def test_time_limits_that_are_flagged_as_terminal_or_not_at_all_get_a_warning(read, logs):
    arrays = logs()
    assert read(arrays)["said"] == ""
    as_terminal = arrays | {"terminals": np.arange(200) % 5 == 4, "timeouts": np.zeros(200)}
    assert "every episode ends after 5 steps, flagged as terminal" in read(as_terminal)["said"]
    unflagged = counting([0] * 6, [0, 0, 1, 0, 0, 0]) | {"timeouts": np.zeros(6)}
    assert "after episode 0, step 2, the next row does not begin" in read(unflagged)["said"]


@pytest.mark.parametrize(
    ("actions", "bounds", "space"),
    [
        ([0.0, 2.0, 1.0, 2.0], None, "Discrete(3)"),
        ([18, 20, 19, 22], None, "Discrete(5, start=18)"),
        ([[0, 1], [2, 0], [0, 0], [0, 0]], None, "MultiDiscrete([3 2])"),
        ([0, 5000.0, 250, 10], None, "Box(0.0, 5000.0, (1,)"),
        ([-0.99, 0.98, 0, 0], None, "Box(-1.0, 1.0, (1,)"),
        ([0, 1, 0, 1], [0, 2], "Box(0.0, 2.0, (1,)"),
    ],
)
def test_with_no_env_the_action_space_comes_from_the_data(read, actions, bounds, space):
    steps = read(counting([0] * 4, [0, 1, 0, 0]) | {"actions": np.array(actions)}, bounds=bounds)
    assert str(steps["spec"].action_space).startswith(space)

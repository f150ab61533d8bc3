import io
import itertools
from pathlib import Path

import numpy as np
import pytest

from rltrain.datasets import columns
from rltrain.run import assembly, data

MATCH = "env.id=toys:Match"
CONTINUOUS = f"{MATCH} +env.kwargs.continuous=true"


@pytest.fixture
def loaded(monkeypatch):
    """The replay and the held-out buffer of each run."""
    results, load = [], assembly.load_data
    monkeypatch.setattr(
        assembly, "load_data", lambda *given, **named: results.append(load(*given, **named)) or results[-1]
    )
    return results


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
def test_windows_end_where_episodes_do_however_the_file_is_cut_up(offline, loaded, monkeypatch, chunk, has_next):
    monkeypatch.setattr(columns, "_MOST_ROWS", chunk)
    monkeypatch.setattr(data, "holds_out", lambda _: False)
    arrays = counting([0, 0, 1, 0, 0, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 1, 1, 0, 0, 0])
    if not has_next:
        del arrays["next_observations"]
    run = offline(arrays, "buffer.n_step=2 agent.gamma=0.5 data.updates=1")
    assert (run.status, run.err) == (0, "")
    found = [
        (state, reward, after, discount)
        for buffer in [loaded[0][0].data]
        for [state], _, [reward], [after], [discount] in rows_of(buffer)
    ]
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
def test_frames_are_stacked_as_the_env_would_and_a_single_episode_holds_out_its_end(
    offline, loaded, monkeypatch, chunk
):
    monkeypatch.setattr(columns, "_MOST_ROWS", chunk)
    assert offline(counting([0] * 20, [0] * 20), "env.frame_stack=3 data.updates=1").status == 0
    training, held_out = rows_of(loaded[0][0].data), rows_of(loaded[0][1])
    stacks = [[max(0, t - 2), max(0, t - 1), t] for t in range(21)]
    assert [(row[0], row[3]) for row in training] == list(itertools.pairwise(stacks[:19]))
    assert [row[2] for row in held_out] == [[18], [19]]


@pytest.mark.parametrize("continuous", [False, True])
def test_a_file_as_people_save_it_gives_the_same_weights(offline, logs, continuous):
    env, clean = CONTINUOUS if continuous else MATCH, logs(continuous)
    expected = offline(clean, env).weights
    untidy = {
        name: np.asfortranarray(array.astype(np.float64).reshape(len(array), -1)) for name, array in clean.items()
    }
    untidy["actions"], untidy["rewards"] = untidy["actions"].ravel(), untidy["rewards"].astype(">f8")
    untidy["timeouts"][-1], untidy["notes"] = 0, np.array([{"by": "hand"}])
    np.savez_compressed("logs.npz", **untidy)
    assert offline(None, env).weights == expected


@pytest.mark.parametrize(("ends", "held_out"), [([4], 10), (range(4, 100, 5), 10), (range(19, 100, 20), 20)])
def test_little_is_held_out_whatever_the_episodes_lengths(offline, loaded, ends, held_out):
    offline(counting([0] * 100, np.isin(range(100), ends)), "data.updates=1")
    assert (len(loaded[0][0].data), len(loaded[0][1])) == (100 - held_out, held_out)


def test_time_outs_that_are_flagged_as_terminal_too_still_bootstrap(offline, logs):
    arrays = logs()
    run = offline(arrays | {"terminals": arrays["terminals"] | arrays["timeouts"]})
    assert "taken for time-outs" in run.err and run.weights == offline(arrays).weights
    assert "the env's time limit is 3" in offline(arrays, MATCH, "env.max_episode_steps=3").err


def changed(name, row, value):
    def change(arrays):
        arrays[name] = arrays[name].astype(float)
        arrays[name][row] = value

    return change


@pytest.mark.parametrize(
    ("change", "env", "message"),
    [
        (changed("observations", 17, np.nan), MATCH, "episode 3, step 2: observation holds NaN"),
        (changed("next_observations", 19, np.inf), "", "episode 3, step 5: observation holds NaN or infinity"),
        (changed("next_observations", 17, np.nan), "", "episode 3, step 3: observation holds NaN"),
        (changed("rewards", 6, np.nan), "", "episode 1, step 1: the reward is nan"),
        (changed("actions", 12, 2), MATCH, "episode 2, step 2: action is 2.0, which is outside Discrete(2)"),
        (changed("actions", 12, 0.5), MATCH, "episode 2, step 2: action is 0.5"),
        (changed("actions", 12, np.nan), "", "episode 2, step 2: action is nan"),
        (
            changed("actions", 5, 1.01),
            CONTINUOUS,
            "episode 1, step 0: action is [1.01], which is outside Box(-1.0, 1.0",
        ),
        (changed("terminals", 11, 0.5), "", "episode 2, step 1: terminals is 0.5"),
        (
            lambda arrays: None,
            "env=cartpole",
            "episode 0, step 0: observation is float32 of shape (2,), and its space has shape (4,)",
        ),
        (lambda arrays: None, "env.id=goals:Line", "Nested spaces need Minari"),
        (lambda arrays: arrays.update(rewards=arrays["rewards"][1:]), "", "rewards has shape (199,)"),
        (lambda arrays: arrays.update(dones=arrays.pop("terminals")), "", "no array named terminals. If dones is that"),
        (lambda arrays: arrays.update(truncated=arrays.pop("timeouts")), "", "no array named timeouts"),
        (lambda arrays: arrays.update(actions=arrays["actions"].astype(object)), "", "actions must be numbers"),
    ],
)
def test_a_fault_is_named_with_its_place_before_anything_is_written(offline, logs, change, env, message):
    change(arrays := logs())
    run = offline(arrays, env)
    assert (run.status, run.folder.exists()) == (1, False)
    assert message in run.err


def test_a_file_that_is_cut_short_or_is_none_is_named(offline, logs):
    np.savez(file := io.BytesIO(), **logs())
    Path("logs.npz").write_bytes(file.getvalue()[:-200])
    Path("logs.csv").write_text("a,b\n")
    assert "is damaged" in offline(None).err
    assert "neither an .npz file nor" in offline(None, "data.source=logs.csv").err
    assert "Did you mean logs.npz" in offline(None, "data.source=log.npz").err


def test_time_limits_that_are_flagged_as_terminal_or_not_at_all_get_a_warning(offline, logs):
    arrays = logs()
    assert offline(arrays).err == ""
    as_terminal = arrays | {"terminals": np.arange(200) % 5 == 4, "timeouts": np.zeros(200)}
    assert "every episode ends after 5 steps, flagged as terminal" in offline(as_terminal).err
    unflagged = counting([0] * 6, [0, 0, 1, 0, 0, 0]) | {"timeouts": np.zeros(6)}
    assert "after episode 0, step 2, the next row does not begin" in offline(unflagged).err


@pytest.mark.parametrize(
    ("actions", "overrides", "space"),
    [
        ([0.0, 2.0, 1.0, 2.0], "", "Discrete(3)"),
        ([18, 20, 19, 22], "", "Discrete(5, start=18)"),
        ([[0, 1], [2, 0], [0, 0], [0, 0]], "", "MultiDiscrete([3 2])"),
        ([0, 5000.0, 250, 10], "", "Box(0.0, 5000.0, (1,)"),
        ([-0.99, 0.98, 0, 0], "", "Box(-1.0, 1.0, (1,)"),
        ([0, 1, 0, 1], "env.action_bounds=[0,2]", "Box(0.0, 2.0, (1,)"),
    ],
)
def test_with_no_env_the_actions_come_from_the_data_and_are_announced(offline, actions, overrides, space):
    run = offline(counting([0] * 4, [0, 1, 0, 0]) | {"actions": np.array(actions)}, "data.updates=1", overrides)
    assert run.status == 0 and f"acts in {space}" in run.out

"""What `rltrain eval` gives beyond a mean: each return, the grid and the trace."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import signals
from gymnasium import spaces

from rltrain import load_policy
from rltrain.run.tracing import Tracer
from rltrain.specs.spaces import EnvSpec

BRIEF = "trainer.compile=eager trainer.total_steps=8 trainer.eval_episodes=7 trainer.eval_envs=3"
ROOM = f"env.id=signals:Room agent=sac {BRIEF}"


@pytest.fixture
def scores_of(rltrain):
    def run(*arguments):
        result = rltrain("eval", *arguments, "--json")
        assert result.status == 0, result.err
        return json.loads(result.out)

    return run


def episodes_in(path, player="policy"):
    with Path(path).open(newline="", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["player"] == player]
    starts = [place for place, row in enumerate(rows) if row["step"] == "0"]
    return [rows[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]


def summed(episodes):
    return pytest.approx([sum(float(row["reward"]) for row in rows) for rows in episodes], rel=1e-6)


def played_alone(controller, seed):
    """The rows of one episode, from a plain loop."""
    env, rows, truncated = signals.Room(), [], False
    observation, _ = env.reset(seed=seed)
    while not truncated:
        action = np.array(controller(observation))
        row = [len(rows), observation["door"], *observation["heat"], action[0]]
        observation, reward, _, truncated, info = env.step(action)
        rows.append([*row, reward, 0, truncated, info["t"], *info["zones"], 0.5, info.get("alarm", np.nan)])
    return np.array(rows, np.float64)


@pytest.mark.parametrize(
    ("training", "options"),
    [
        ("", ["--baseline", "signals:thermostat"]),
        ("env.frame_stack=2 sampler=threads env.wrappers=[plants.Doubled]", []),
    ],
)
def test_the_trace_is_what_a_plain_loop_sees(trained, scores_of, _in_this_process, training, options):
    run = trained(ROOM, training).folder
    scores, policy = scores_of(run, *options, "--trace", "new/steps.csv"), load_policy(run)
    assert scores == scores_of(run, *options)
    players = {"policy": (scores, policy.start)}
    players |= {"baseline": (scores["baseline"], lambda: signals.thermostat)} if options else {}
    for player, (own, start) in players.items():
        episodes, returns = episodes_in("new/steps.csv", player), own["returns"]
        assert returns == summed(episodes)
        assert (len(returns), np.mean(returns)) == (7, pytest.approx(own["return_mean"]))
        assert (own["return_min"], own["worst_seed"]) == (min(returns), own["seeds"][np.argmin(returns)])
        assert own["return_p05"] == pytest.approx(0.7 * sorted(returns)[0] + 0.3 * sorted(returns)[1])
        for number, (rows, seed) in enumerate(zip(episodes, own["seeds"], strict=True)):
            assert {(row["episode"], row["seed"]) for row in rows} == {(str(number), str(seed))}
            found = np.array([[cell or "nan" for cell in list(row.values())[3:]] for row in rows], np.float64)
            assert found == pytest.approx(played_alone(start(), seed), rel=1e-4, nan_ok=True)
    assert ",".join(rows[0]) == (
        "player,episode,seed,step,observation_door,observation_heat_0,observation_heat_1,action_0,reward,terminated,"
        "truncated,info/t,info/zones[0],info/zones[1],info/cost/per kWh,info/alarm"
    )


@pytest.mark.parametrize(
    ("training", "options"),
    [
        ("env.id=CartPole-v1 env.vectorized=true", []),
        ("env.id=CartPole-v1 env.vectorized=true", ["--baseline", "random"]),
        ("env.id=plants:Long trainer.eval_max_steps=4", []),
        ("env=pettingzoo env.id=pettingzoo.classic.tictactoe_v3:env", []),
    ],
)
def test_any_kind_of_env_has_a_trace_that_adds_up(trained, scores_of, _in_this_process, training, options):
    if "pettingzoo" in training:
        pytest.importorskip("pettingzoo")
    scores = scores_of(trained(training, BRIEF).folder, *options, "--trace", "steps.csv", "--html", "page.html")
    episodes = episodes_in("steps.csv")
    assert scores["returns"] == summed(episodes)
    assert np.mean(list(map(len, episodes))) == pytest.approx(scores["length_mean"])
    for rows in episodes:
        assert ["1" in (row["terminated"], row["truncated"]) for row in rows] == [False] * (len(rows) - 1) + [True]
    # This vector env resets itself, so its episodes have no seeds of their own.
    assert (scores["worst_seed"] is None) == ("vectorized" in training)


def test_an_episode_that_fails_leaves_no_steps_and_no_seed(trained, rltrain):
    run = trained(ROOM, "sampler.max_restarts=50").folder
    result = rltrain("eval", run, "env.id=signals:Flaky", "--trace", "steps.csv", "--json")
    assert "the solver has failed" in result.err
    assert "holds NaN" in result.err
    scores, episodes = json.loads(result.out), episodes_in("steps.csv")
    assert scores["returns"] == summed(episodes)
    targets = [np.random.default_rng(seed).uniform(15, 25) for seed in scores["seeds"]]
    assert [float(rows[0]["observation_heat_1"]) for rows in episodes] == pytest.approx(targets)


def test_a_teams_trace_has_cells_only_for_the_agents_that_are_present(trained, scores_of, _in_this_process):
    pytest.importorskip("pettingzoo")
    run = trained("env.id=crews:Crew agent=auto", BRIEF).folder
    scores = scores_of(run, "--baseline", "crews:crew_rule", "--trace", "steps.csv", "--html", "page.html")
    assert scores["returns"] == summed(episodes_in("steps.csv"))
    rows = episodes_in("steps.csv", "baseline")[0]
    for name in ("action_7_0", "info/rewards/7"):
        assert [row[name] for row in rows] == ["20.0"] * 3 + [""] * 3
    for name in ("observation_gate", "action_gate"):
        assert [bool(row[name]) for row in rows] == [False] * 2 + [True] * 4
    assert ">action_crane_speed_1</text>" in Path("page.html").read_text("utf-8")


def test_the_printed_option_replays_the_worst_episode_of_an_env_with_global_dice(trained, rltrain, scores_of):
    command = (trained(ROOM).folder, "env.kwargs.dice=global", "--stochastic")
    option = rltrain("eval", *command).out.partition(": add ")[2].split()[:2]
    alone = scores_of(*command, *option, "--trace", "steps.csv")
    assert alone["returns"] == [scores_of(*command)["return_min"]] == summed(episodes_in("steps.csv"))
    assert "--replay: no episode had the seed 2." in rltrain("eval", *command, "--replay", 2).err


def test_each_cell_of_a_grid_is_an_ordinary_evaluation(trained, rltrain, scores_of, _in_this_process):
    command = (trained(ROOM).folder, "--baseline", "signals:thermostat", "--episodes", 3)
    grid = ("env.kwargs.leak=0.1,0.5", "env.max_episode_steps=9", "+env.kwargs.offset=range(-1,1)")
    cells = scores_of(*command, *grid, "--trace", "steps.csv")
    assert [cell.pop("overrides") for cell in cells] == [
        [f"env.kwargs.leak={leak}", grid[1], f"+env.kwargs.offset={offset}"]
        for leak in (0.1, 0.5)
        for offset in (-1, 0)
    ]
    assert cells[2] == scores_of(*command, "env.kwargs.leak=0.5", grid[1], "env.kwargs.offset=-1")
    episodes = episodes_in("steps.csv", "baseline")
    assert [score for cell in cells for score in cell["baseline"]["returns"]] == summed(episodes)
    assert (episodes[6][0]["env.kwargs.leak"], episodes[6][0]["env.kwargs.offset"]) == ("0.5", "-1")
    row = rltrain("eval", *command, "env.kwargs.leak=0.1,0.5", grid[1]).out.splitlines()[3].split()
    expected = [0.5, cells[3]["return_mean"], cells[3]["return_min"], cells[3]["baseline"]["return_mean"]]
    assert [float(row[place]) for place in range(4)] == pytest.approx(expected, rel=0.01)


def test_no_cell_inherits_anothers_state(trained, scores_of, monkeypatch):
    run = trained("env.id=signals:Cached", BRIEF).folder
    monkeypatch.setattr(signals.Cached, "price", None)
    assert [cell["return_mean"] for cell in scores_of(run, "env.kwargs.price=2,3")] == [2, 3]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("env.kwargs.leak=interval(0,1)", "a grid needs a list of values"),
        ("env.max_episode_steps=10,000", "Write: env.max_episode_steps=10_000"),
        ("env.kwargs.leak=1,2 env.kwargs.leak=3", "is given twice"),
        ("env.max_episode_steps=5,-1", "env.max_episode_steps: "),
        ("agent.lr=1,2", "agent.lr: "),
        ("env.kwargs.lek=1,2", "With env.kwargs.lek=1: env.id: building"),
        ("env.kwargs.leak=1,2 --video v.gif", "cannot go with a grid"),
        ("--trace steps.xlsx", "must be a file that ends in .csv"),
    ],
)
def test_a_bad_grid_is_refused_before_any_cell_plays(trained, rltrain, _in_this_process, arguments, words):
    result = rltrain("eval", trained(ROOM).folder, *arguments.split())
    assert (result.status, result.out, result.err.count("\n")) == (1, "", 1)
    assert words in result.err


def test_names_stay_text_in_the_trace(trained, scores_of, _in_this_process):
    scores_of(
        trained(f"env.id=signals:Hostile agent=sac {BRIEF}").folder,
        "env.kwargs.dice='=a',own",
        "--trace",
        "steps.csv",
        "--episodes",
        1,
    )
    row = episodes_in("steps.csv")[0][0]
    assert row["env.kwargs.dice"] == "'=a'"
    assert (row[f"observation_{signals.HOSTILE}"], row[f"info/{signals.HOSTILE}"]) == ("0.5", "1.0")


def test_a_tables_names_label_the_columns_and_never_collide():
    observations = spaces.Dict({"a": spaces.Box(0, 1, (5,)), "picture": spaces.Box(0, 255, (40, 40), np.uint8)})
    names = ("level", "reward", "valve", "observation_reward", "info/x", *map(str, range(1600)))
    spec = EnvSpec(observations, spaces.Box(0, 1, (2,)), observation_names=names, action_names=("valve", "pump"))
    assert [leaf.columns for leaf in Tracer(None, spec, 1, None, None).leaves] == [
        ["level", "observation_observation_reward", "observation_valve", "observation_reward", "observation_info/x"],
        ["action_valve", "pump"],
    ]

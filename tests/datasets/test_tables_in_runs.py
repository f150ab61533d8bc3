"""Training on tables, recording one, and what a run with no env says of its policy."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from rltrain import load_policy

COLUMNS = "data.source=plant.csv data.observations=[level,flow] data.actions=[valve] data.reward=profit data.time=time"
NESTED = """
import toys
from gymnasium import spaces

class Nested(toys.Spaces):
    def __init__(self):
        super().__init__("matrix", "grid")
        self.observation_space = spaces.Dict(grid=toys.SPACES["matrix"], body=toys.SPACES["nested"]["body"])
"""


def write_plant(noise, rows=600):
    """A saturating proportional controller, whose valve is logged in whole percent."""
    random = np.random.default_rng(0)
    level, flow = random.normal(50, 10, rows), random.normal(3, 1, rows)
    valve = (50 + 3 * (50 - level) + 5 * (flow - 3) + random.normal(0, noise, rows)).clip(0, 100).round()
    columns = np.c_[np.arange(rows) * 60, level, flow, valve, -abs(level - 50)]
    np.savetxt("plant.csv", columns, "%.4f", ",", header="time,level,flow,valve,profit")


def test_a_policy_keeps_its_columns_names_through_a_resume_and_an_export(offline, rltrain):
    write_plant(noise=10)
    run = offline(None, COLUMNS)
    assert "Read 600 rows from plant.csv" in run.out and "no score" in run.out, run.err
    assert rltrain("resume", run.folder, "data.updates=31").status == 0
    action = load_policy(run.folder).act([50, 3])
    assert (action.dtype, action.shape) == (np.float32, (1,))
    assert "The observation's columns: level, flow." in rltrain("export", run.folder, "--output", "p.pt2").out
    torch.export.load("p.pt2", extra_files=(metadata := {"action_names": ""}))
    assert json.loads(metadata["action_names"]) == ["valve"]
    evidence = ("env.id=signals:Flat", "--episodes", 1, "--trace", "steps.csv", "--html", "page.html")
    assert rltrain("eval", run.folder, *evidence).status == 0
    assert Path("steps.csv").read_text().startswith("player,episode,seed,step,level,flow,valve,reward,")
    assert all(f">{name}</text>" in Path("page.html").read_text("utf-8") for name in ("level", "flow", "valve"))
    swapped = offline(None, COLUMNS.replace("level,flow", "flow,level"), f"trainer.init_from={run.folder}")
    assert "must be in the saved policy's order: level, flow" in swapped.err


def test_a_messy_export_gives_the_weights_of_arrays_cut_by_hand(offline):
    values = np.random.default_rng(0).uniform(1, 90, (60, 4)).round(3).astype(np.float32)
    times = np.datetime64("2025-03-12T23:30") + np.r_[:25, 30:65].astype("m8[m]")
    rows = [
        f"{time.item():%d.%m.%Y %H:%M};" + ";".join(map(str, row)).replace(".", ",")
        for time, row in zip(times, values, strict=True)
    ]
    rows[40] = rows[40].rpartition(";")[0] + ";Bad"
    Path("plant.csv").write_text("\n".join(["Plant 3, north", "Time;Level;Flow;Valve;Profit", *rows[::-1], "End"]))
    kept = np.delete(values, 40, axis=0)
    arrays = {"observations": kept[:, :2], "actions": kept[:, 2:3], "rewards": kept[:, 3], "terminals": np.zeros(59)}
    arrays["timeouts"] = np.isin(np.arange(59), (24, 39))
    assert offline(None, COLUMNS, "data.updates=3").weights == offline(arrays, "data.updates=3").weights


def test_a_resume_notices_an_edited_reward_function(offline, rltrain):
    write_plant(noise=10, rows=50)
    Path("paying.py").write_text("def of(table): return table['level']")
    run = offline(None, COLUMNS.replace("=profit", "=paying:of"), "buffer=per data.updates=1")
    for updates, body, said in (
        (2, "-table['level']", "paying.py has changed"),
        (3, "(table['level'] - 50) ** 0.5", "other rows"),
    ):
        Path("paying.py").write_text(f"def of(table): return {body}")
        del sys.modules["paying"]
        assert said in rltrain("resume", run.folder, f"data.updates={updates}").err


@pytest.mark.parametrize("memory", ["null", "gru"])
def test_logs_support_a_copy_and_not_an_untrained_policy(offline, memory):
    write_plant(noise=0)
    untrained = offline(None, COLUMNS, f"agent=bc data.updates=1 network.memory={memory}")
    assert "do not support the policy" in untrained.err and "almost a function of the observation" in untrained.err
    if memory == "null":
        write_plant(noise=10)
        copy = offline(None, COLUMNS, "agent=bc data.updates=200 agent.lr=0.01")
        assert "The logs support the policy" in copy.out and not copy.err
        assert copy.summary["held_out"]["support_distance"] < untrained.summary["held_out"]["support_distance"] / 3


def test_logs_with_many_inputs_do_not_support_a_constant_action(offline):
    random = np.random.default_rng(0)
    inputs = random.normal(size=(2000, 50))
    actions = np.tanh(inputs.mean(axis=1) * 5) + random.normal(0, 0.1, 2000)
    run = offline({"observations": inputs, "actions": actions, "terminals": actions > 9}, "agent=bc data.updates=1")
    assert "do not support the policy" in run.err and run.summary["held_out"]["support_outside"] > 0.5


@pytest.mark.parametrize("bounds", ["null", "[-5,5]"])
def test_an_action_that_never_varied_does_not_inflate_the_distance(offline, bounds):
    random = np.random.default_rng(0)
    actions = np.c_[random.uniform(-5, 5, 600), np.full(600, 2.5)]
    logs = {"observations": random.normal(size=(600, 2)), "actions": actions, "terminals": np.zeros(600, bool)}
    run = offline(logs, f"agent=bc data.updates=1 env.action_bounds={bounds}")
    # Without bounds, the policy can give only the logged constant. With them, it can be 75% of their range away.
    assert run.summary["held_out"]["support_distance"] < (0.1 if bounds == "null" else 0.75)
    assert ("do not support the policy" in run.err) == (bounds != "null")


def test_the_policy_shows_that_a_nonlinear_rule_is_a_function_of_the_observation(offline):
    inputs = np.random.default_rng(0).uniform(-1, 1, (3000, 8))
    actions = np.abs(inputs[:, :3]).sum(axis=1) * inputs[:, 3]
    logs = {"observations": inputs, "actions": actions, "terminals": actions > 9}
    assert "almost a function" not in offline(logs, "agent=bc data.updates=1").err
    assert "almost a function" in offline(logs, "agent=bc data.updates=600 agent.lr=0.01 network.hidden=[64,64]").err


@pytest.mark.parametrize(
    "env",
    [
        "env.id=toys:Masked",
        "env.id=plants:Heater env.frame_stack=2",
        "env.id=nested:Nested",
    ],
)
def test_a_recorded_table_teaches_what_a_recorded_minari_data_set_does(train, offline, rltrain, env):
    Path("nested.py").write_text(NESTED)
    run = train("agent=auto trainer.total_steps=2 trainer.compile=eager", env)
    for output in ("steps.csv", "steps"):
        assert rltrain("record", run.folder, "--episodes", 2, "--stochastic", "--output", output).status == 0
    table, minari = (offline(None, env, f"data.updates=3 data.source={source}") for source in ("steps.csv", "steps"))
    assert table.weights == minari.weights


def test_auto_goes_on_online_and_its_columns_must_fit_the_env(train, rltrain):
    write_plant(noise=10, rows=50)
    settings = "agent=auto env.id=toys:Toy +env.kwargs.continuous=true trainer.total_steps=50 trainer.compile=eager"
    assert "data row 1 of plant.csv: action is" in train(settings, COLUMNS).err
    assert "names 1 column, and the env's" in train(settings, COLUMNS.replace("level,flow", "level")).err
    run = train(settings, COLUMNS, "data.clip_actions=true")
    assert run.summary["updates"] and rltrain("record", run.folder, "--episodes", 1, "--output", "a.csv").status == 0
    header = "episode,step,level,flow,valve,reward,terminated,truncated,next_level,next_flow"
    assert Path("a.csv").read_text().splitlines()[0] == header

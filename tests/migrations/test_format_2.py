"""Runs, sweeps and searches of format 2, each stopped about halfway. ee1dbee wrote `format_2/`.

`expected.json` holds what that release made of each run: its evaluation, and its actions for twelve observations.
`unbroken_weights.npz` holds the final weights of the same runs where they were not stopped.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import released_2
import torch
from support import field, flat

from rltrain import load_policy
from rltrain.policy.loading import Policy
from rltrain.storage.archive import read_archive
from rltrain.storage.checkpoints import Checkpoints
from rltrain.storage.folder import read_config
from rltrain.storage.manifest import Manifest
from rltrain.storage.migrations import configs
from rltrain.storage.migrations.checkpoints import migrate_pickled_policy
from rltrain.storage.migrations.sweeps import migrate_manifest
from rltrain.utils.trees import leaves

FORMAT_2 = Path(__file__).parent / "format_2"
EXPECTED = json.loads((FORMAT_2 / "expected.json").read_text())
OF_AUTO = ["discrete", "continuous", "mixed", "gru", "hindsight"]


def copy_of(name):
    return shutil.copytree(FORMAT_2 / name, Path(name).absolute())


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text())


def observations_for(name):
    env = released_2.Walk() if name == "hindsight" else released_2.Heater()
    return [env.reset(seed=seed)[0] for seed in range(12)]


def numbers(actions):
    parts = [list(action.values()) if isinstance(action, dict) else [action] for action in actions]
    return np.array([np.hstack(row) for row in parts], float)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_policy_acts_and_scores_as_it_did(rltrain, name):
    folder = copy_of(name)
    actor = load_policy(folder).start()
    actions = [actor(observation) for observation in observations_for(name)]
    assert numbers(actions) == pytest.approx(numbers(EXPECTED[name]["actions"]), abs=1e-3)
    latest, best = (json.loads(rltrain("eval", folder, "--json", *flag).out) for flag in ([], ["--best"]))
    assert latest["return_mean"] == pytest.approx(EXPECTED[name]["eval_return"], abs=1e-4)
    assert best["return_mean"] == pytest.approx(summary_of(folder)["best_eval_return"], abs=1e-4)


@pytest.mark.parametrize("name", ["continuous", "sac"])
def test_a_pickled_policy_acts_as_it_did(name, monkeypatch):
    """That release pickled what it had read from the file, and its generator."""
    with monkeypatch.context() as patch:
        patch.setattr("rltrain.storage.archive.migrate_checkpoint", lambda parts, *_: parts)
        saved = read_archive(FORMAT_2 / name / "checkpoints/best.npz")["policy"] | {"has_names": True}
    (policy := Policy.__new__(Policy)).__setstate__((saved, np.random.default_rng(0)))
    observations = np.array(observations_for(name))
    assert policy.act(observations).tolist() == load_policy(FORMAT_2 / name, best=True).act(observations).tolist()


@pytest.mark.parametrize("name", EXPECTED)
def test_an_exported_policy_acts_as_it_did(rltrain, name):
    """An ONNX file is converted from the same program, so the quicker format stands for both."""
    assert rltrain("export", copy_of(name), "--output", "policy.pt2").status == 0
    program = torch.export.load("policy.pt2")
    act, inputs, actions = program.module(), program.graph_signature.user_inputs, []
    memory = {"memory": torch.zeros_like(program.example_inputs[0][-1][:1])} if "memory" in inputs else {}
    for observation in observations_for(name):
        parts = observation if isinstance(observation, dict) else {"observation": observation}
        given = {key: torch.from_numpy(part[None]) for key, part in parts.items()} | memory
        outputs = leaves(act(*(given[key] for key in inputs)))
        memory = memory and {"memory": outputs.pop()}
        actions.append(np.hstack([output[0].detach() for output in outputs]))
    assert numbers(actions) == pytest.approx(numbers(EXPECTED[name]["actions"]), abs=1e-3)


@pytest.mark.parametrize("name", [name for name in EXPECTED if name not in OF_AUTO])
@pytest.mark.usefixtures("eager_updates")
def test_a_run_resumes_to_the_weights_of_an_unbroken_one(rltrain, name):
    """Only to rounding, since the fixtures may come from another processor."""
    folder = copy_of(name)
    halfway = flat(Checkpoints(folder).load_latest()["policy"]["weights"])
    moved_data = [f"data.source={shutil.copy(FORMAT_2 / 'logs.npz', '.')}"] if name == "iql" else []
    resumed = rltrain("resume", folder, *moved_data)
    assert (resumed.status, summary_of(folder)["status"]) == (0, "finished"), resumed.err
    final = flat(Checkpoints(folder).load_latest()["policy"]["weights"])
    with np.load(FORMAT_2 / "unbroken_weights.npz") as unbroken:
        assert np.linalg.norm(final - unbroken[name]) < 0.05 * np.linalg.norm(halfway - unbroken[name])


@pytest.mark.parametrize("name", OF_AUTO)
@pytest.mark.usefixtures("eager_updates")
def test_a_run_of_auto_goes_on_from_its_weights_and_replay_under_the_present_update(rltrain, name):
    folder = copy_of(name)
    halfway = Checkpoints(folder).load_latest()
    resumed = rltrain("resume", folder)
    assert (resumed.status, summary_of(folder)["resume_exact"]) == (0, False), resumed.err
    assert "Auto's update has changed" in resumed.err
    final = Checkpoints(folder).load_latest()
    before, after = (flat(state["policy"]["weights"]["critics"]["params"]) for state in (halfway, final))
    assert 0.7 < np.corrcoef(before, after)[0, 1] < 0.9999
    old, new = (state["training"]["buffer"]["steps"] for state in (halfway, final))
    is_kept = (old["index"] == new["index"][: len(old)]) & (old["index"] > 0)
    assert is_kept.any()
    assert old["reward"][is_kept].tolist() == new["reward"][: len(old)][is_kept].tolist()


@pytest.mark.parametrize("name", ["discrete", "mixed"])
@pytest.mark.usefixtures("eager_updates")
def test_an_extension_stretches_the_schedules_and_grows_replay(rltrain, monkeypatch, name):
    # These runs were given a small capacity, where a run of auto would have derived its own.
    follow = configs._let_follow_the_budget
    monkeypatch.setattr(
        configs, "_let_follow_the_budget", lambda c: follow(c) or c["derived"].append("buffer.capacity")
    )
    folder = copy_of(name)
    steps = read_config(folder / "config.yaml")["trainer"]["total_steps"]
    resumed = rltrain("resume", folder, f"trainer.total_steps={steps + 80}")
    assert resumed.status == 0, resumed.err
    final = Checkpoints(folder).load_latest()
    assert (final["policy"]["progress"], final["config"]["buffer"]["capacity"]) == (1, 10_000)


@pytest.mark.parametrize("target", ["rltrain.agents.Auto", "mine.Tweaked"])
def test_the_centre_of_autos_values_moves_into_its_value_scale(target, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("rltrain.storage.archive.migrate_checkpoint", lambda parts, *_: parts)
        saved = read_archive(FORMAT_2 / "continuous/checkpoints/best.npz")["policy"]
    saved["config"]["agent"]["_target_"], centre = target, saved["weights"]["critics"]["buffers"]["centre"].item()
    weights = migrate_pickled_policy(saved)["weights"]
    assert weights["value_scale"]["centre"] == centre != weights["critics"]["buffers"]["centre"] == 0


@pytest.mark.parametrize(("name", "agent"), [("sweep", "Auto"), ("search", "Auto"), ("search_dqn", "DQN")])
def test_a_sweep_goes_on_with_its_agent(rltrain, name, agent):
    """The command of `search_dqn` names no agent, and got DQN because it searches one of DQN's keys."""
    first = min(copy_of(name).glob("*/summary.json")).parent
    finished = summary_of(first)
    result = rltrain("resume", name)
    assert (result.status, result.out.count("] Resuming")) == (0, 1), result.err
    assert result.out.count(f"] Training {agent} on") == 2
    assert list(field("status", name).values()) == ["finished"] * 3
    assert summary_of(first) == finished
    assert sum(group["n"] for group in json.loads(rltrain("report", name, "--json").out)["groups"]) == 3
    assert [read_config(path)["trainer"]["overlap"] for path in Path(name).glob("*/config.yaml")] == [False] * 3
    assert result.out.count("trainer.overlap=false") == ("search" in name)


@pytest.mark.usefixtures("eager_updates")
def test_a_seed_that_is_added_to_a_resumed_sweep_has_no_lag_either(rltrain):
    job = json.loads((copy_of("sweep") / "sweep.json").read_text())["jobs"][0]
    Manifest(Path("sweep")).save()
    words = [word for word in job["overrides"] if not word.startswith("seed=")]
    for typed, name, overlaps in (([], "seed-7", False), (["trainer.overlap=true"], "overlap-True_seed-7", True)):
        assert rltrain("-m", *words, *typed, "seed=7", "hydra.sweep.dir=sweep").status == 0
        assert read_config(Path("sweep", name, "config.yaml"))["trainer"]["overlap"] is overlaps


@pytest.mark.parametrize(
    ("header", "limit", "expected"),
    [("", "null", None), ("", 35_040, 10_000), ("# rltrain format 3\n", "null", 10_000)],
)
def test_the_old_default_cap_on_evaluation_stays_only_where_it_cut_episodes(header, limit, expected):
    text = (FORMAT_2 / "td3/config.yaml").read_text().replace("max_episode_steps: null", f"max_episode_steps: {limit}")
    Path("config.yaml").write_text(header + text)
    assert read_config(Path("config.yaml"))["trainer"]["eval_max_steps"] == expected


@pytest.mark.parametrize(
    ("typed", "agent", "files", "expected"),
    [
        ([], {"_target_": "rltrain.agents.DQN"}, {}, ["agent=dqn"]),
        ([], {"_target_": "mine.Shy", "huber": True}, {"a.yaml": ""}, ["agent=dqn"]),
        ([], {"_target_": "mine.Tweaked", "hold_steps": 1}, {}, []),
        (["normalizer.unit_free=true"], {"_target_": "rltrain.agents.Auto"}, {}, []),
        ([], {"_target_": "rltrain.agents.Auto"}, {"env/mine.yaml": ""}, ["agent=auto"]),
        (["agent=dqn,ppo"], {"_target_": "rltrain.agents.DQN"}, {}, ["agent=dqn,ppo"]),
    ],
)
def test_a_stored_search_names_the_agent_that_it_might_not_get_again(typed, agent, files, expected):
    job = {"overrides": [], "config": {"agent": agent, "network": {}, "buffer": {}}, "config_files": files}
    assert migrate_manifest({"format": 1, "search": [*typed, "-m"], "jobs": [job]})["search"] == [*expected, "-m"]


def test_an_old_best_policy_is_scored_again_under_another_evaluation(rltrain):
    folder = copy_of("discrete")
    rltrain("resume", folder, "trainer.eval_max_steps=1")
    earlier = read_archive(folder / "checkpoints/best-earlier-1.npz")["policy"]
    assert earlier["eval_return"] == summary_of(FORMAT_2 / "discrete")["best_eval_return"]
    assert "trainer.eval_max_steps" not in earlier["task"]["settings"]
    assert Checkpoints(folder).best_policy()["task"]["settings"]["trainer.eval_max_steps"] == 1

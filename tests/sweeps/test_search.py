import shlex
from pathlib import Path

import numpy as np
import optuna
import pytest
from hydra import compose, initialize_config_module
from optuna.storages import JournalStorage, journal
from support import AGENTS, composed, field

from rltrain.sweeps.comparable import changes_task
from rltrain.sweeps.search_space import SearchSpace, read_space


def trials():
    storage = JournalStorage(journal.JournalFileBackend("sweep/optuna.log"))
    return optuna.load_study(study_name="rltrain", storage=storage).trials


def test_a_search_averages_seeds_survives_failures_resumes_and_names_the_best(sweep, rltrain, stopping_after):
    space = "+env.kwargs.way=sound,raise agent.lr=tag(log,interval(1e-4,1e-1)) seed=0,1 hydra.sweeper.n_trials=4"
    command = f"hydra/sweeper=optuna env.id=toys:Fragile trainer.total_steps=70 trainer.compile=eager {space}"
    with stopping_after(130):
        assert sweep(command).status == 143
    result = rltrain("resume", "sweep")
    assert (result.status, "Resuming from step" in result.out) == (0, True)
    states = {(trial.params["+env.kwargs.way"], trial.state.name) for trial in trials()}
    assert (len(trials()), states) == (4, {("sound", "COMPLETE"), ("raise", "FAIL")})
    best, scores = (
        max((trial for trial in trials() if trial.values), key=lambda trial: trial.value),
        field("eval_return"),
    )
    assert best.value == sum(scores[f"trial-{best.number:03d}_seed-{seed}"] for seed in (0, 1)) / 2
    assert rltrain(*shlex.split(result.out.splitlines()[-1])[1:], "hydra.run.dir=alone/best").status == 0
    assert field("weights_sha256", "alone")["best"] == field("weights_sha256")[f"trial-{best.number:03d}_seed-0"]
    assert "would not compare" in sweep(command, "agent.gamma=0.5").err


def test_a_search_that_could_only_fail_is_refused(sweep):
    assert "Did you mean agent.lr?" in sweep("hydra/sweeper=optuna agent.lrr=interval(0.1,1)").err
    assert not Path("sweep").exists()


@pytest.mark.parametrize("agent", AGENTS)
def test_each_agent_has_a_space_that_leaves_set_keys_alone(agent):
    fixed = [f"agent={agent}", "tuned=none", "agent.gamma=0.5"]
    if agent == "dqn":
        fixed.append("buffer=uniform")
    with initialize_config_module("rltrain.conf", version_base="1.3"):
        space = read_space(fixed, compose("config", fixed, return_hydra_config=True), None)
    assert len(space.distributions) >= 5
    for end in space.ends():
        assert composed(*fixed, *space.overrides(end)).agent.get("gamma") == 0.5


def test_no_trial_takes_over_anothers_folder(sweep, rltrain, monkeypatch):
    settings = "hydra.sweeper.storage=sqlite:///study.db trainer.compile=eager"
    result = sweep(f"hydra/sweeper=optuna trainer.total_steps=range(4,40) hydra.sweeper.n_trials=2 {settings}")
    assert ("Resuming" in result.out, "do not compare" in result.err) == (False, True)
    monkeypatch.chdir("sweep")
    assert rltrain("resume", ".", "hydra.sweeper.n_trials=3", "sampler=threads").status == 0
    assert list(field("status", ".")) == ["trial-000", "trial-001", "trial-002"]
    monkeypatch.chdir("..")
    assert "holds an Optuna search" in sweep("seed=0,1").err


def test_a_search_stores_no_secret_and_names_a_missing_one(sweep, rltrain, monkeypatch):
    monkeypatch.setenv("PASSWORD", "hunter2")
    words = "env.id=recorded:Guarded +env.kwargs.token=${oc.env:PASSWORD} trainer.total_steps=2 trainer.compile=eager"
    result = sweep("hydra/sweeper=optuna hydra.sweeper.n_trials=1 agent.lr=0.1,0.2", words)
    assert (result.status, "hunter2" in result.out + result.err) == (0, False)
    assert [file for file in Path().rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()] == []
    monkeypatch.delenv("PASSWORD")
    assert "needs the environment variable PASSWORD" in rltrain("resume", "sweep").err


TIPPED = "env.wrappers=[{_target_:markets.Tipping,tip:1}]"


@pytest.mark.parametrize(
    ("key", "fixed", "changes"),
    [
        ("env.kwargs.price", "+env.kwargs.price=1", True),
        ("env.kwargs.price", "+env.kwargs.price=1 +env.eval_kwargs.price=1", False),
        ("env.kwargs.price", "+env.kwargs.price=1 +env.eval_kwargs.price=1 trainer.eval_episodes=0", True),
        ("env.kwargs.terms.scale", "+env.kwargs.terms.scale=1 +env.eval_kwargs.terms.mix=1", True),
        ("env.eval_kwargs.price", "+env.eval_kwargs.price=1", True),
        ("env.wrappers.0.tip", TIPPED, False),
        ("env.wrappers.0.tip", f"{TIPPED} env.score=outer", True),
        ("env.max_episode_steps", "", True),
        ("trainer.eval_stochastic", "", True),
        ("env.frame_stack", "", False),
        ("trainer.batch_size", "", False),
    ],
)
def test_which_searched_keys_change_the_task(key, fixed, changes):
    assert changes_task(composed("env=gym", "env.id=markets:Stall", *fixed.split()), key) == changes


def test_searching_a_reward_is_told_how_to_score_trials_alike(sweep):
    words = "env.id=markets:Stall +env.kwargs.price=interval(0,3) trainer.total_steps=8 trainer.compile=eager"
    assert "add +env.eval_kwargs.price=VALUE" in sweep("hydra/sweeper=optuna hydra.sweeper.n_trials=1", words).err


@pytest.mark.parametrize(("low", "high"), [(0.9999, 0.99999), (1000.0, 1000.5), (0.12344, 0.98766), (-1.0001, -1.0)])
def test_rounding_keeps_values_distinct_and_in_range(low, high):
    space = SearchSpace(distributions={"x": optuna.distributions.FloatDistribution(low, high)})
    values = [float(space.overrides({"x": x})[0][2:]) for x in np.linspace(low, high, 50).tolist()]
    assert (len(set(values)), min(values) >= low, max(values) <= high) == (50, True, True)


@pytest.mark.parametrize(("bound", "warns"), [(3, False), (-1, True)])
def test_a_trial_that_keeps_its_limits_beats_a_higher_score(sweep, bound, warns):
    run = (
        "agent=auto env.id=ovens:Oven trainer.total_steps=8 trainer.compile=eager trainer.verdict_steps=60 logger=none"
    )
    space = "+env.kwargs.actions=continuous +env.kwargs.length=1,20 hydra.sweeper.n_trials=4"
    result = sweep("hydra/sweeper=optuna", run, f"+limits.fuel.per_episode={bound}", space)
    short, *_, long = sorted(trials(), key=lambda trial: trial.params["+env.kwargs.length"])
    assert (long.params["+env.kwargs.length"], long.value > short.value) == ("20", True)
    assert result.out.splitlines()[-1].endswith("+env.kwargs.length=1")
    assert ("No trial met its limits" in result.err) == warns

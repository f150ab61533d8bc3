import json
from pathlib import Path

import pytest
import toys
from gymnasium import spaces

EAGER = "trainer.compile=eager"
SHORT = f"trainer.total_steps=40 {EAGER}"
TOY = f"env.id=toys:Toy +env.kwargs.terminates=nan {SHORT}"
BUSY = f"buffer.n_step=3 sampler.steps_per_collect=7 trainer.updates_per_step=0.5 {EAGER}"


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("overrides", "stops"),
    [
        (BUSY, {0: "inline", 13: "threads", 41: "processes", 58: "inline", 44: "threads"}),
        ("buffer.n_step=3 sampler.hook._target_=parts.WholeEpisodes", {13: "inline", 99: "inline"}),
    ],
)
def test_stops_change_nothing_whichever_sampler_goes_on(train, rltrain, stopping_after, overrides, stops):
    for looks, sampler in stops.items():
        with stopping_after(looks):
            stopped = train(overrides, f"sampler={sampler}", folder="stopped")
        assert (stopped.status, stopped.summary["status"]) == (143, "interrupted")
    assert rltrain("resume", stopped.folder, "sampler=inline").status == 0
    stopped.status, unbroken = 0, train(overrides)
    assert stopped.weights == unbroken.weights
    assert stopped.curves == unbroken.curves
    assert stopped.summary["resume_exact"]


def test_a_stop_during_evaluation_repeats_it(train, stopping_after):
    overrides = f"env.id=toys:Toy +env.kwargs.length=100 trainer.total_steps=20 {EAGER}"
    with stopping_after(90):
        stopped = train(overrides, folder="run")
    assert (stopped.summary["env_steps"], stopped.summary["eval_return"]) == (20, None)
    assert train(overrides, folder="run").summary["eval_return"] == 100


def test_a_finished_run_is_left_alone(train, trained, rltrain):
    before = files((run := trained(folder="run")).folder)
    assert "already finished" in train(folder="run").out
    assert rltrain("resume", run.folder).status == 0
    assert files(run.folder) == before


def test_init_from_starts_a_new_run_from_the_weights(train, trained):
    source = trained()
    copy = train(f"trainer.init_from={source.folder} trainer.total_steps=20 seed=5 {EAGER}")
    assert (copy.weights, copy.summary["updates"]) == (source.weights, 0)
    assert "learns nothing" in copy.err
    refused = train(f"trainer.init_from={source.folder} network.hidden=[8]")
    assert refused.err.startswith("Error: trainer.init_from: The saved weights do not fit")


def test_a_changed_setting_is_refused_with_a_diff(train, trained, rltrain):
    before = files((run := trained(folder="run")).folder)
    for refused in (
        train("agent.lr=0.01 seed=2", folder="run"),
        rltrain("resume", run.folder, "agent.lr=0.01", "seed=2"),
    ):
        assert refused.status == 1
        assert refused.err.splitlines()[1:] == ["  seed: 0 -> 2", "  agent.lr: 0.0005 -> 0.01"]
    assert files(run.folder) == before


def test_a_changed_layout_is_refused(trained, rltrain, monkeypatch):
    before = files((run := trained(TOY)).folder)
    monkeypatch.setattr(toys.Toy, "action_space", spaces.Discrete(2, start=1))
    assert "spec_hash has changed" in rltrain("resume", run.folder, "trainer.total_steps=300").err
    assert "spec_hash has changed" in rltrain("eval", run.folder).err
    assert files(run.folder) == before


@pytest.mark.parametrize("env", ["env.id=toys:Unrepeatable", "env.vectorized=true"])
def test_an_episode_that_cannot_be_restored_is_cut(train, stopping_after, env):
    with stopping_after(25):
        train(env, SHORT, folder="run")
    resumed = train(env, SHORT, folder="run")
    assert (resumed.summary["status"], resumed.summary["resume_exact"]) == ("finished", False)
    assert "cut as a truncation" in resumed.err


def test_divergence_stops_the_run_before_it_saves(train, rltrain):
    run = train("agent.lr=1e30 trainer.checkpoint_every=20")
    assert (run.status, run.summary["status"]) == (1, "failed")
    assert "diverged" in run.err
    assert json.loads(rltrain("eval", run.folder, "--json").out)["env_steps"] == run.summary["checkpoint_step"]


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ("env.id=toys:GloballyRandom sampler=processes sampler.num_workers=1", "global random generator"),
        ("sampler.hook._target_=parts.Forgetful", "no state_dict"),
    ],
)
def test_state_that_was_not_saved_makes_the_resume_inexact(train, stopping_after, overrides, reason):
    with stopping_after(25):
        train(overrides, SHORT, "trainer.eval_episodes=0", folder="run")
    resumed = train(overrides, SHORT, "trainer.eval_episodes=0", folder="run")
    assert (reason in resumed.err, resumed.summary["resume_exact"]) == (True, False)


def test_a_signal_while_episodes_are_replayed_changes_nothing(train, stopping_after):
    overrides = f"env.id=toys:Signalling +env.kwargs.length=500 trainer.eval_max_steps=5 {SHORT}"
    with stopping_after(25):
        train(overrides, folder="run")
    Path("armed").touch()
    assert train(overrides, folder="run").status == 143
    resumed = train(overrides, folder="run")
    assert (resumed.weights, resumed.summary["resume_exact"]) == (train(overrides).weights, True)


def test_an_env_that_dies_of_the_signal_does_not_prevent_the_save(train):
    Path("armed").touch()
    Path("dies").touch()
    stopped = train("env.id=toys:Signalling", SHORT, folder="run")
    assert (stopped.status, stopped.summary["checkpoint_step"]) == (143, 2)
    resumed = train("env.id=toys:Signalling", SHORT, folder="run")
    assert (resumed.summary["status"], resumed.summary["resume_exact"]) == ("finished", False)


def test_an_edited_config_file_is_a_changed_setting(trained, rltrain):
    file = trained(TOY).folder / "config.yaml"
    file.write_text(file.read_text().replace("lr: 0.0005", "lr: 0.05"))
    assert rltrain("resume", file.parent).err.splitlines()[1:] == ["  agent.lr: 0.0005 -> 0.05"]


def test_a_failing_logger_costs_no_training(train, trained, rltrain):
    failed = train("logger._target_=parts.Unreachable trainer.log_every=100")
    assert (failed.status, failed.summary["checkpoint_step"]) == (1, 100)
    assert "parts.py, line" in failed.err
    failed.status = rltrain("resume", failed.folder, "logger=none").status
    assert failed.weights == trained().weights

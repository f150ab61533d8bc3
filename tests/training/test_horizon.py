"""The length of returns on a slow plant: how it is measured, what replay then gives, and a whole run."""

import json
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from rltrain import ReplayBuffer
from rltrain.storage.checkpoints import Checkpoints
from rltrain.training.horizon import slow_n_step

SLOW = (
    "agent=auto env=gym env.id=dead_time:Reservoir network.history=null "
    "trainer.learning_starts=200 trainer.total_steps=1200 trainer.updates_per_step=0.125 trainer.eval_episodes=0"
)
SHORT = (
    "agent=auto env=gym env.id=dead_time:Reservoir network.history=null trainer.compile=eager "
    "trainer.updates_per_step=0.01 trainer.total_steps=400"
)


def saved_n_step(run):
    return Checkpoints(run.folder).load_latest()["training"]["buffer"]["layout"]["n_step"]


def n_step_for(*inputs, episode=100):
    rows = np.stack(inputs, axis=1).astype(np.float32)
    buffer = ReplayBuffer(spaces.Box(-np.inf, np.inf, rows.shape[1:]), spaces.Discrete(2), len(rows))
    for step in range(len(rows) - 1):
        # Each episode begins far from where the last one ended.
        offset = np.float32(step // episode % 2)
        state, following = rows[step : step + 1] + offset, rows[step + 1 : step + 2] + offset
        buffer.add(state, [0], [0], following, [False], [(step + 1) % episode == 0])
    return slow_n_step(buffer.ring)


def test_returns_are_longer_the_more_slowly_the_observation_changes():
    steps, noise = np.arange(1000), np.random.default_rng(0).normal(size=1000)
    assert [n_step_for(1e4 * np.sin(rate * steps)) for rate in (0.01, 0.22, 0.5)] == [3, 2, 1]
    assert n_step_for(1e4 * np.sin(0.01 * steps), noise) == 1
    assert n_step_for(1e-3 * np.sin(0.01 * steps), episode=2) == 3, "a reset is no change"
    assert n_step_for(0 * steps, episode=2000) == 1


def test_shortening_returns_lets_the_newest_steps_be_drawn():
    buffer = ReplayBuffer(spaces.Box(0, 99, (1,)), spaces.Discrete(2), 20, n_step=3, gamma=1)
    for step in range(5):
        buffer.add(np.float32([[step]]), [0], [10**step], np.float32([[step + 1]]), [False], [False])
    assert set(buffer.sample(200).rewards[:, 0].tolist()) == {111, 1110, 11_100}
    buffer.set_n_step(2)
    assert set(buffer.sample(200).rewards[:, 0].tolist()) == {11, 110, 1100, 11_000}


@pytest.mark.parametrize("stop", [150, 300])
def test_a_slow_plant_gets_longer_returns_at_first_and_resumes_exactly(train, rltrain, stopping_after, stop):
    whole = train(SLOW)
    assert "changes slowly" in whole.out
    assert saved_n_step(whole) == 1
    with stopping_after(stop):
        run = train(SLOW)
    assert (saved_n_step(run) > 1) == (run.summary["env_steps"] < 360) == (stop == 150)
    rltrain("resume", run.folder)
    assert (run.summary["weights_sha256"], run.summary["resume_exact"]) == (whole.weights, True)


def test_a_typed_length_is_kept_and_is_another_setting_than_auto(sweep, rltrain):
    assert sweep(SHORT, "buffer.n_step=auto,1 trainer.eval_episodes=1").status == 0
    assert [("changes slowly" in log.read_text()) for log in sorted(Path("sweep").glob("*/*.log"))] == [False, True]
    groups = json.loads(rltrain("report", "sweep", "--json").out)["groups"]
    assert {group["params"]["buffer.n_step"] for group in groups} == {1, "auto"}


def test_a_resume_cannot_change_a_horizon_that_the_run_chooses(train, rltrain, stopping_after):
    with stopping_after(60):
        run = train(SHORT)
    assert "buffer.n_step: auto -> 1" in rltrain("resume", run.folder, "buffer.n_step=1").err
    assert "agent.gamma: auto -> 0.5" in rltrain("resume", run.folder, "agent.gamma=0.5").err
    assert rltrain("resume", run.folder, "buffer.n_step=auto", "agent.gamma=auto").status == 0


def test_a_length_that_a_users_buffer_chose_is_kept(train):
    assert saved_n_step(train(SHORT, "buffer._target_=parts.FiveSteps")) == 5


def test_an_extension_that_makes_up_the_warm_up_measures_the_plant_again(train, rltrain, monkeypatch):
    filled = []
    monkeypatch.setattr("rltrain.training.horizon.slow_n_step", lambda ring: filled.append(ring.filled) or 3)
    run = train(SHORT, "trainer.learning_starts=auto trainer.total_steps=120")
    assert rltrain("resume", run.folder, "trainer.total_steps=1600").status == 0
    assert len(filled) == 2

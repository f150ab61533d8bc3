"""Exploration that keeps its noise for several steps."""

import numpy as np
import ovens
import pytest

OVEN = "agent=auto env.id=ovens:Oven trainer.compile=eager trainer.eval_episodes=0 trainer.eval_every=null logger=none"


@pytest.mark.parametrize(
    ("actions", "way", "share"),
    [("discrete", "plain", 0.84), ("discrete", "constant", 0.5), ("continuous", "constant", 0.68)],
)
def test_a_discrete_action_that_changes_nothing_is_not_held(train, monkeypatch, actions, way, share):
    """A hold lasts 3.1 steps on average, and a new draw repeats one of two actions half of the time."""
    step, taken = ovens.Oven.step, []
    monkeypatch.setattr(ovens.Oven, "step", lambda env, action: taken.append(np.sum(action)) or step(env, action))
    warm_up = "sampler.num_envs=1 trainer.total_steps=2000 trainer.learning_starts=1992"
    train(OVEN, warm_up, f"+env.kwargs.actions={actions} +env.kwargs.way={way}")
    assert np.mean(np.diff(taken) == 0) == pytest.approx(share, abs=0.06)


def test_a_run_that_stops_in_a_hold_resumes_exactly(train, stopping_after):
    settings = OVEN, "+env.kwargs.way=constant trainer.total_steps=120 trainer.learning_starts=80"
    for looks in (4, 5, 6, 7, 8, 9):
        with stopping_after(looks):
            assert train(*settings, folder="stopped").status == 143
    assert train(*settings, folder="stopped").weights == train(*settings).weights

"""Acting lags the learner by one round, so that the envs can step during updates."""

import pytest

from rltrain.learning.actor import Actor
from rltrain.storage.folder import read_config
from rltrain.training.learner import Learner


@pytest.mark.parametrize("overlap", [True, False])
def test_a_round_acts_with_the_weights_from_before_the_last_rounds_updates(train, monkeypatch, overlap):
    acted, stored, act, store = {}, [], Actor.__call__, Learner.store

    def noting_act(actor, *arguments, **options):
        acted[len(stored)] = actor.hyper.inputs["state"]["online"]["params"].sum().item()
        return act(actor, *arguments, **options)

    def noting_store(learner, block):
        stored.append(learner._model.state["online"]["params"].sum().item())
        store(learner, block)

    monkeypatch.setattr(Actor, "__call__", noting_act)
    monkeypatch.setattr(Learner, "store", noting_store)
    assert train(f"trainer.overlap={overlap} sampler.steps_per_collect=4 trainer.eval_episodes=0").status == 0
    assert len(set(acted.values())) > 20
    assert acted == {number: stored[number - overlap] for number in acted}


@pytest.mark.parametrize(
    ("settings", "expected"), [("", True), ("sampler.steps_per_collect=33", False), ("agent=ppo", False)]
)
def test_by_default_it_is_for_short_rounds_of_an_off_policy_agent(train, settings, expected):
    run = train(settings, "trainer.total_steps=2 trainer.compile=eager trainer.eval_episodes=0")
    assert read_config(run.folder / "config.yaml")["trainer"]["overlap"] is expected


def test_a_resume_in_mid_round_acts_with_the_lagging_weights(train, stopping_after):
    """Continuous actions show any difference in the weights."""
    settings = "env=pendulum agent=td3 sampler.steps_per_collect=10 trainer.total_steps=120 trainer.eval_episodes=0"
    with stopping_after(47):
        stopped = train(settings, folder="stopped")
    assert stopped.summary["updates"] > 0 < stopped.summary["env_steps"] % 20
    assert train(settings, folder="stopped").weights == train(settings).weights
    changed = train(settings, "trainer.overlap=false trainer.total_steps=140", folder="stopped")
    assert "(trainer.overlap)" in changed.err


def test_a_finished_run_does_not_stand_for_one_with_another_lag(train):
    settings = "trainer.total_steps=2 trainer.compile=eager trainer.eval_episodes=0"
    assert train(settings, folder="run").status == 0
    assert "has already finished" in train(settings, "trainer.overlap=true", folder="run").out
    assert "has finished with true" in train(settings, "trainer.overlap=false", folder="run").err

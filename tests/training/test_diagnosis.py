import pytest

from rltrain.storage.checkpoints import Checkpoints
from rltrain.utils.numbers import significant

LONGER = "trainer.total_steps=400 trainer.eval_every=null trainer.eval_episodes=10"
LEARNS = f"{LONGER} agent.lr=1e-2 agent.gamma=0.5"


@pytest.mark.parametrize(
    ("overrides", "warnings"),
    [
        (
            "env.id=rigs:Sensors +env.kwargs={size:1e4,bound:1} agent.gamma=0.5",
            ["inputs of size 1e+04, far from 1", "far outside its space", "these rewards allow only 0.0 to 2.0"],
        ),
        (
            "env.id=rigs:Sensors +env.kwargs={size:1e-5,pay:1e4}",
            ["inputs of size 1e-05", "Rewards reach a size of 1e+04, far from 1. Add normalizer.rewards=true"],
        ),
        (f"env.id=rigs:Free {LONGER}", ["Rewards never vary: each so far was 0", "No reward was seen"]),
        (f"env.id=rigs:Sensors +env.kwargs.size=0 {LONGER}", ["better than the", "The observation never changed"]),
        (
            f"agent=ppo sampler.steps_per_collect=100 buffer.epochs=3 env.id=rigs:Free {LONGER}",
            ["Rewards never vary", "No reward was seen: all of the last 200 steps paid 0"],
        ),
        ("env.id=rigs:Free env.wrappers=[rigs.Pays] trainer.total_steps=40", ["add env.score=outer"]),
    ],
)
def test_each_cause_is_named_once(train, overrides, warnings):
    run = train(overrides)
    assert (run.status, {run.err.count(warning) for warning in warnings}) == (0, {1}), run.err


@pytest.mark.parametrize(
    "overrides", ["env.id=toys:Match", "agent=auto env.id=rigs:Sensors +env.kwargs={size:1e6,pay:1e-4}"]
)
def test_a_run_that_learns_gets_no_warning(train, overrides):
    assert train(overrides, LEARNS).err == ""


def test_a_resumed_run_gives_the_same_advice(train, stopping_after):
    overrides = "env.id=rigs:Sensors +env.kwargs.size=0 trainer.total_steps=400"
    whole = train(overrides)
    with stopping_after(280):
        first = train(overrides, folder="halves")
    assert 200 < first.summary["env_steps"] < 400
    second = train(overrides, folder="halves")
    assert second.err == whole.err != ""
    kept = [Checkpoints(run.folder).load_latest()["training"]["diagnosis"] for run in (whole, second)]
    assert kept[0] == kept[1] and len(kept[0]["evaluations"]) == 4


def test_the_curves_have_the_learning_rate_and_the_unweighted_error(train):
    frozen = (
        "env.id=rigs:Sensors +env.kwargs.pay=100 +env.kwargs.size=0 agent.lr=1e-20 agent.gamma=0 buffer.per.beta_0=1"
    )
    last = train(frozen).metrics[-1]
    assert last["agent/lr"] == pytest.approx(1e-21)
    assert 50 < last["agent/td_error"] < 101
    assert last["loss/q"] < last["agent/td_error"] / 10


def test_small_scores_keep_their_digits():
    assert [significant(value) for value in (-0.005123, 5, 7.864, 499.84, -48612.3)] == [
        "-0.00512",
        "5.0",
        "7.86",
        "499.8",
        "-48,612",
    ]

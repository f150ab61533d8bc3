import pytest

from rltrain.utils.numbers import significant

LONGER = "trainer.total_steps=400 trainer.eval_every=null trainer.eval_episodes=10"
LEARNS = f"{LONGER} agent.lr=1e-2 agent.gamma=0.5"


@pytest.mark.parametrize(
    ("overrides", "warning"),
    [
        (
            "env.id=rigs:Sensors +env.kwargs.size=300",
            "inputs of size 300, far from 1, and is not normalised. Add normalizer.obs",
        ),
        ("env.id=rigs:Sensors +env.kwargs.size=1e-5 agent=ppo normalizer.observations=false", "inputs of size 1e-05"),
        (
            "env.id=rigs:Sensors +env.kwargs.pay=1e4",
            "Rewards reach a size of 1e+04, far from 1. Add normalizer.rewards=true",
        ),
        ("env.id=rigs:Sensors +env.kwargs.bound=0.01", "far outside its space"),
        ("env.id=rigs:Sensors +env.kwargs.size=1e4 agent.gamma=0.5", "though these rewards allow only 0.0 to 2.0"),
        (f"env.id=rigs:Free {LONGER}", "Rewards never vary: each so far was 0"),
        (f"env.id=rigs:Sensors +env.kwargs.size=0 {LONGER}", "is no better than the"),
        ("env.id=rigs:Free env.wrappers=[rigs.Pays]", "add env.score=outer"),
    ],
)
def test_each_cause_is_named_once(train, overrides, warning):
    run = train(overrides)
    assert (run.status, run.err.count(warning)) == (0, 1), run.err


@pytest.mark.parametrize(
    "overrides", ["env.id=toys:Match", "agent=auto env.id=rigs:Sensors +env.kwargs={size:1e6,pay:1e-4}"]
)
def test_a_run_that_learns_gets_no_warning(train, overrides):
    assert train(overrides, LEARNS).err == ""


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

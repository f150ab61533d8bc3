import re

from support import field

SEARCH = "hydra/sweeper=optuna trainer.compile=eager trainer.eval_every=null"


def test_a_search_averages_over_envs_on_one_scale(sweep):
    ranges = "+hydra.sweeper.ranges={CartPole-v1:[0,4],Acrobot-v1:[-4,0]}"
    result = sweep(
        SEARCH,
        ranges,
        "env=cartpole,acrobot env.max_episode_steps=3 agent.lr=1e-3,2e-3 trainer.total_steps=4 hydra.sweeper.n_trials=1",
    )
    # Three steps score 3 and -3, which are 0.75 and 0.25.
    assert (len(field("status")), "Trial 0 scores 0.5:" in result.out) == (2, True), result.err


def test_weak_trials_are_pruned_and_the_others_end_as_if_unbroken(sweep, train, rltrain):
    common = "env.id=rigs:Sensors trainer.total_steps=80"
    result = sweep(SEARCH, common, "+env.kwargs.pay=interval(0.1,9) hydra.sweeper.prune=true hydra.sweeper.n_trials=4")
    pruned = re.findall(r"Trial (\d) is pruned", result.out)
    steps = field("env_steps")
    assert pruned
    assert {name for name, count in steps.items() if count < 80} == {f"trial-00{number}" for number in pruned}
    assert rltrain("report", "sweep").out.count("pruned or paused") == len(pruned)
    pay = re.search(r"Trial 0 scores .*: (\S+)", result.out)[1]
    assert field("weights_sha256")["trial-000"] == train(common, pay, "trainer.compile=eager").weights

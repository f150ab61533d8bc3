import json
from pathlib import Path

import numpy as np
import pytest

from rltrain.report.statistics import mean_interval

BRIEF = "trainer.total_steps=8 trainer.compile=eager"
SHORT = "trainer.total_steps=40 trainer.eval_every=20 trainer.compile=eager"
ONE = "sampler.num_envs=1 trainer.eval_envs=0"


@pytest.fixture
def scores(rltrain):
    def evaluate(run, *words):
        result = rltrain("eval", run.folder, "--json", *words)
        assert result.status == 0, result.err
        return json.loads(result.out)

    return evaluate


def curve(run, tag="eval/return"):
    return [line[tag] for line in run.metrics if tag in line]


def test_one_instance_trains_as_if_evaluation_had_its_own(train, scores, stopping_after):
    # Its rounds are long, so that an evaluation has to interrupt one.
    more = "agent=ppo sampler.steps_per_collect=8 trainer.compile=eager"
    common = f"env.id=rigs:Rig +env.kwargs.length=7 {ONE} {more}"
    with stopping_after(350):
        assert train(common, folder="run").summary["status"] == "interrupted"
    run = train(common, folder="run")
    assert [line["step"] for line in run.metrics if "eval/return" in line] == [126, 240]
    assert run.weights == train(f"env.id=toys:Match +env.kwargs.length=7 sampler.num_envs=1 {more}").weights
    assert (run.summary["resume_exact"], scores(run)["return_mean"]) == (True, run.summary["eval_return"])


def test_an_endless_episode_lends_its_env_in_the_end(train):
    run = train(f"env.id=rigs:Rig +env.kwargs.length=0 trainer.eval_max_steps=10 {ONE} {SHORT}")
    assert [line["step"] for line in run.metrics if "eval/return" in line] == [30, 40]


def test_a_second_instance_is_explained(train):
    refusal = train("env.id=rigs:Rig sampler.num_envs=1").err
    assert "as evaluation env 0 failed with FileExistsError" in refusal
    assert "trainer.eval_envs=0" in refusal
    assert "gave the same object twice" in train("env.id=rigs:singleton").err
    assert train(f"env.id=rigs:singleton {ONE} {BRIEF}").status == 0


def test_with_no_evaluation_the_score_is_labelled_and_eval_still_works(train, scores, rltrain):
    run = train("env.id=rigs:Rig sampler.num_envs=1 trainer.eval_episodes=0", SHORT)
    assert "(the recent training return, with no evaluation)" in run.out
    assert "eval/" not in (run.folder / "metrics.jsonl").read_text()
    assert "scored by the recent training return" in rltrain("report", run.folder).out
    assert scores(run)["episodes"] == 10


def test_each_live_env_has_its_own_number(train):
    assert train("env.id=rigs:Rig env.index_kwarg=port sampler=threads", SHORT).status == 0
    assert sorted(Path("ports").read_text().split()) == ["0", "1", "2", "2", "3", "3"]


@pytest.mark.parametrize("more", ["env.id=rigs:Days trainer.eval_envs=1", f"env.id=rigs:SavedDays {ONE}"])
def test_a_score_does_not_depend_on_history(train, scores, more):
    run = train(more, SHORT)
    # Days 1 and 2, for three steps each.
    assert [*curve(run), scores(run)["return_mean"]] == pytest.approx([4.5] * 3, abs=0.031)


def test_evaluation_can_use_other_kwargs(train, scores):
    run = train("env.id=toys:Toy +env.eval_kwargs.length=9", SHORT)
    assert (curve(run, "train/return")[-1], run.summary["eval_return"], scores(run)["return_mean"]) == (5, 9, 9)
    assert scores(run, "env.kwargs.length=2")["return_mean"] == 2


@pytest.mark.parametrize(("score", "expected"), [("inner", 5), ("outer", 15)])
def test_either_return_can_be_the_score(train, score, expected):
    last = train(f"env.id=toys:Toy env.wrappers=[rigs.Pays] env.score={score}", SHORT).metrics[-1]
    for kind in ("train", "eval"):
        assert [last[f"{kind}/return{name}"] for name in ("", "_inner", "_outer")] == [expected, 5, 15]


def test_each_reward_counts_once(train):
    assert set(curve(train("env.id=toys:Toy env.wrappers=[rigs.Lives]", SHORT), "train/return")) == {1}


@pytest.mark.parametrize(
    "env", ["env.id=rigs:Succeeds sampler=threads", "env.id=rigs:wrapped_vector env.vectorized=true"]
)
def test_info_reaches_the_curves_the_json_and_the_report(train, scores, rltrain, env):
    run = train(env, "trainer.eval_episodes=12", BRIEF)
    figures = scores(run)
    # Exactly the episodes that succeed take one step, and the others six.
    rate = (6 - figures["length_mean"]) / 5
    assert 0 < rate < 1
    expected = {"array": 2, "decimal": 3, "bool": 1, "t": figures["length_mean"], "is_success": rate}
    assert figures["info"] == pytest.approx(expected)
    (group,) = json.loads(rltrain("report", run.folder, "--json").out)["groups"]
    assert [curve(run, "eval/success_rate")[-1], group["success_rate"]] == pytest.approx([rate, rate])


def test_sampled_scores_repeat_and_greedy_ones_beat_random_play(train, scores, _in_this_process):
    run = train(
        "env.id=toys:Match agent.epsilon_final=1 agent.lr=3e-2 trainer.eval_stochastic=true trainer.eval_episodes=8"
    )
    assert scores(run)["return_mean"] == run.summary["eval_return"] < 4
    assert scores(run, "--no-stochastic")["return_mean"] == 5
    figures = scores(run, "--no-stochastic", "--baseline", "random", "--episodes", "40")
    assert figures["difference"]["mean"] == pytest.approx(5 - figures["baseline"]["return_mean"])
    assert 1.5 < figures["difference"]["ci_low"] < 2.5 < figures["difference"]["ci_high"] < 3.5


def test_the_interval_is_students():
    # The standard error is 1, and tables give 12.706 and 2.262 for 1 and 9 degrees of freedom.
    assert mean_interval(np.array([-1.0, 1.0]))[1] == pytest.approx(12.706, abs=2e-3)
    assert mean_interval(np.array([-3.0, 3.0] * 5))[1] == pytest.approx(2.262, abs=1e-3)


@pytest.mark.parametrize("more", ["trainer.eval_envs=0", ""])
def test_eval_builds_the_map_that_the_run_was_scored_on(train, scores, more):
    run = train(f"env.id=rigs:Map sampler.num_envs=1 {BRIEF} {more}")
    assert scores(run)["return_mean"] == run.summary["eval_return"]


@pytest.mark.parametrize(
    ("env", "name"), [(f"Days {ONE}", "Days.day"), ("SharedDays", "SharedDays.day (of the class)")]
)
def test_one_evaluation_is_enough_to_find_what_lasts(train, env, name):
    assert f"{name} lasts from one" in train(f"env.id=rigs:{env} {BRIEF}").err


def test_a_cut_episode_succeeds_by_its_last_step(train):
    run = train("env.id=rigs:SucceedsLate +env.kwargs.length=0 trainer.eval_max_steps=5", BRIEF)
    assert run.summary["success_rate"] == 1


def test_eval_takes_the_keys_of_evaluation(trained, scores, rltrain):
    run = trained(f"env.id=plants:Long +env.kwargs.length=10 {BRIEF}")
    figures = scores(run, "trainer.eval_max_steps=4", "trainer.eval_episodes=3")
    assert (figures["return_mean"], figures["episodes_cut"]) == (4, 3)
    assert "with 2 cut short" in rltrain("eval", run.folder, "trainer.eval_max_steps=4").out
    for refused in ("trainer.eval_max_steps=0", "trainer.eval_max_step=4", "trainer.batch_size=4"):
        assert rltrain("eval", run.folder, refused).err.startswith(f"Error: {refused[:-2]}: ")


def test_info_is_given_over_all_steps_too(trained, scores, rltrain):
    run = trained(f"env.id=plants:Long +env.kwargs.length=10 {BRIEF}")
    figures = scores(run)
    assert figures["info"] == {"t": 10, "alarm": 1}
    assert figures["info_per_step"] == {
        "t": {"mean": 5.5, "min": 1, "max": 10},
        "inf": {"mean": None, "min": None, "max": None},
        "alarm": {"mean": 1, "min": 1, "max": 1, "steps": 2},
    }
    words = rltrain("eval", run.folder).out
    assert "info['t']: mean 5.5 over all steps (min 1.0, max 10.0); 10.0 at an episode's last step." in words
    assert "info['alarm']: mean 1.0 over the 2 of 20 steps that give it" in words


def test_a_class_default_that_instances_shadow_does_not_last(trained):
    assert "lasts from one" not in trained(f"env.id=plants:Long +env.kwargs.length=10 {BRIEF}").err


def test_a_typed_kwarg_wins_only_at_its_own_depth(train, scores):
    run = train(
        f"env.id=plants:Configured +env.kwargs.config={{a:1,b:1,c:1}} +env.eval_kwargs.config={{a:2,b:2}} {BRIEF}"
    )
    assert scores(run, "env.kwargs.config.a=3")["info"] == {"a": 3, "b": 2, "c": 1}
    assert scores(run, "env.kwargs.config={c:3}", "env.eval_kwargs.config.b=4")["info"] == {"a": 2, "b": 4, "c": 3}

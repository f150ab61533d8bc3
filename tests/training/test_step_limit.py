import functools

import numpy as np
import plants
import pytest

from rltrain import DirectSamplerCore
from rltrain.training import step_limit
from rltrain.training.evaluation import Evaluator, FreshEnvs
from rltrain.training.step_limit import StepLimit


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    monkeypatch.setattr(step_limit, "_PATIENCE", 120)
    monkeypatch.setattr(step_limit, "ENDLESS_STEPS", 10)


def evaluations(env, limit, count=1):
    """For each evaluation of four episodes on four envs: its mean return, its cut episodes, and its env steps."""
    steps, results = [], []

    def build(num_envs):
        core = DirectSamplerCore.build(env, num_envs=num_envs, evaluation=True)
        core.reset_all_envs()
        return core

    def controller(core):
        steps.append(core.num_envs)
        core.step(np.zeros(core.num_envs, np.int64))

    evaluator = Evaluator(FreshEnvs(build, 4, 0), lambda _: controller, 4, limit)
    for _ in range(count):
        figures = evaluator.score(0)
        results.append((figures["return_mean"], figures["episodes_cut"], sum(steps)))
        steps.clear()
    return results


def test_an_evaluation_does_not_favour_short_episodes():
    envs = [functools.partial(plants.Long, length) for length in (1, 1, 1, 9)]
    assert evaluations(envs, StepLimit(100)) == [(3, 0, 36)]


def test_one_env_alone_finds_out_that_episodes_never_end():
    assert evaluations(plants.Long, StepLimit(None), 2) == [(10, 4, 40 + 120 + 40), (10, 4, 40)]


def test_an_env_that_truncates_by_itself_is_not_cut():
    assert evaluations(functools.partial(plants.Long, 120), StepLimit(None), 2) == [
        (120, 0, 40 + 120 + 480),
        (120, 0, 480),
    ]


def test_a_declared_limit_is_played_out_unless_the_evaluation_has_its_own():
    limited = functools.partial(plants.limited, 150)
    assert evaluations(limited, StepLimit(None)) == [(150, 0, 600)]
    assert evaluations(limited, StepLimit(4)) == [(4, 4, 16)]


def test_a_slow_episode_is_announced_once_unless_the_env_declares_a_limit(monkeypatch):
    warnings = []
    monkeypatch.setattr(step_limit, "_SECONDS_TO_WARN", 0)
    monkeypatch.setattr(step_limit.log, "warning", lambda text, *parts: warnings.append(text % parts))
    evaluations(functools.partial(plants.limited, 5), StepLimit(None))
    assert not warnings
    evaluations(plants.Long, StepLimit(None))
    (warning,) = warnings
    assert "has run for 2 steps" in warning
    assert "set trainer.eval_max_steps" in warning


def test_a_run_says_that_it_cuts_and_a_resume_does_not_search_again(train, monkeypatch):
    endless = "env.id=plants:Long trainer.compile=eager"
    run = train(endless, "trainer.total_steps=8", folder="run")
    assert (run.summary["eval_return"], "cut after 10 steps" in run.err) == (10, True)
    lengths, step = [], plants.Long.step
    monkeypatch.setattr(plants.Long, "step", lambda env, action: lengths.append(env.t) or step(env, action))
    assert train(endless, "trainer.total_steps=12", folder="run").summary["eval_episodes_cut"] == 2
    assert max(lengths) == 9


def test_a_batched_engine_gets_its_limit_from_the_config(train):
    run = train("env.id=plants:LongBatch env.max_episode_steps=150 trainer.total_steps=8 trainer.compile=eager")
    assert (run.summary["eval_return"], run.summary["eval_episodes_cut"]) == (150, 0)

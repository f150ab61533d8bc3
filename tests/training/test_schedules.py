import functools
import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import toys

from rltrain import DirectSampler, DirectSamplerCore
from rltrain.training.schedule import Period, Schedule, WallClockPeriod
from rltrain.training.time_limit import TimeLimitDiscount
from rltrain.training.updater import Updater
from rltrain.utils.budget import Budget
from rltrain.utils.schedules import Piecewise


def test_a_piecewise_schedule_interpolates_jumps_and_then_stays():
    schedule = Piecewise((0, 1.0), (10, 0.5), (10, 0.25), (20, 0.75))
    assert [schedule(time) for time in (0, 5, 10, 15, 20, 99)] == [1, 0.75, 0.25, 0.5, 0.75, 0.75]
    assert Piecewise((0, 1.0), (0, 0.5))(0) == 0.5
    with pytest.raises(ValueError, match="in order of time"):
        Piecewise((1, 0.0), (0, 1.0))


def test_a_budget_counts_updates_when_it_has_no_steps():
    online, offline = Budget.of(1000, 50, None, 7.0), Budget.of(0, 50, 80, None)
    assert (str(online), online.key, online.is_partial) == ("1,000 steps", "trainer.total_steps", False)
    assert (str(offline), offline.key, offline.is_partial) == ("50 updates", "data.updates", True)
    assert [online.is_met(*at) for at in ((999, 6.9), (999, None), (1, 7.0), (1000, None))] == [0, 0, 1, 1]
    assert [Budget.of(1000, None, 400, None).shortest(step) for step in (100, 600, 1200)] == [400, 600, 1000]


def test_periods():
    assert [Period(int, 40).due_after(step) for step in (0, 39, 40, 126)] == [40, 40, 80, 160]
    assert Period(int, None).due_after(5) == math.inf
    assert [WallClockPeriod(int, 30).due_after(100, seconds) for seconds in (0.1, 2)] == [130, 220]


@pytest.mark.parametrize(
    ("budget", "expected"),
    [
        (Budget.of(100, None, None, None), [0.5, 1, 1]),
        (Budget.of(50, None, 200, None), [0.25, 0.5, 0.6]),
        (Budget.of(300, None, 100, None), [0.5, 1, 0.9]),
        (Budget.of(0, 50, None, None), [0.1, 0.2, 0.24]),
    ],
)
def test_progress_runs_over_the_schedules_length(budget, expected):
    settings = SimpleNamespace(log_every=1, eval_every=1, checkpoint_every=1, init_from=None, learning_starts=0)
    config = SimpleNamespace(budget=budget, trainer=settings, data=SimpleNamespace(updates=None))
    counts = SimpleNamespace()
    schedule, seen = Schedule.of(config, counts, counts, progress_when_extended=0.9), []
    for counts.env_steps, counts.updates in ((50, 5), (100, 10), (120, 12)):
        seen.append(schedule.progress())
    assert seen == expected


def test_the_loop_follows_a_stopping_rule_that_decides_late(train, monkeypatch):
    class TenMoreSteps:
        length = 10_000

        def is_met(self, step, _score):
            self.length = min(self.length, step + 10)
            return step >= self.length

    of = Schedule.of
    monkeypatch.setattr(Schedule, "of", lambda *given: replace(of(*given), stop=TenMoreSteps()))
    run = train("trainer.eval_every=20 trainer.compile=eager")
    assert (run.status, [line["step"] for line in run.metrics if "eval/return" in line]) == (0, [20, 30])


@pytest.mark.parametrize(
    ("env", "gammas"),
    [
        (functools.partial(toys.Toy, length=50, terminates=False), [0.96]),
        (functools.partial(toys.Toy, length=5, terminates=False), [0.95]),
        (functools.partial(toys.Toy, length=200, terminates=False), []),
        (functools.partial(toys.Toy, length=5), []),
        ([functools.partial(toys.Toy, length=length, terminates=False) for length in (5, 6)], []),
    ],
)
def test_gamma_follows_a_short_time_limit_across_a_resume(env, gammas):
    calls, resumed = [], []
    with DirectSamplerCore.build(env, num_envs=2) as core:
        sampler, discount = DirectSampler(core), TimeLimitDiscount(0.99, calls.append)
        while not discount.is_settled:
            sampler.collect(lambda *_: np.zeros(2, np.int64))
            state, discount = discount.state_dict(), TimeLimitDiscount(0.99, calls.append)
            discount.load_state_dict(state)
            discount.observe(core.block)
            if core.env_steps > 500:
                break
    TimeLimitDiscount(0.99, resumed.append).load_state_dict(discount.state_dict())
    assert calls == resumed == gammas


@pytest.mark.parametrize("on_device", [False, True])
def test_a_lowered_gamma_is_announced_logged_and_used(train, monkeypatch, on_device):
    # The GPU's executor and replay run on a CPU too.
    monkeypatch.setattr("rltrain.config.schema.Config.uses_gpu", on_device)
    monkeypatch.setattr("rltrain.run.replay._goes_on_device", lambda *_: on_device)
    discounts, update = [], Updater.update

    def watched(updater, *given):
        errors = update(updater, *given)
        discounts.append(updater.batch.discounts.max().item())
        return errors

    monkeypatch.setattr(Updater, "update", watched)
    toy = "env.id=toys:Toy +env.kwargs.terminates=false +env.kwargs.length=25 trainer.total_steps=120"
    run = train(f"agent=auto {toy} buffer.n_step=1")
    assert "truncated after 25 steps, so gamma is 0.95 from here on" in run.out, run.err
    assert [line["agent/gamma"] for line in run.metrics if "agent/gamma" in line][-2:] == [0.99, 0.95]
    assert [discounts[0], discounts[-1]] == pytest.approx([0.99, 0.95])

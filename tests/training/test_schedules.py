import functools
import math

import numpy as np
import pytest
import toys

from rltrain import DirectSampler, DirectSamplerCore
from rltrain.training.schedule import Period, WallClockPeriod
from rltrain.training.time_limit import TimeLimitDiscount
from rltrain.training.updater import Updater
from rltrain.utils.schedules import Piecewise


def test_a_piecewise_schedule_interpolates_jumps_and_then_stays():
    schedule = Piecewise((0, 1.0), (10, 0.5), (10, 0.25), (20, 0.75))
    assert [schedule(time) for time in (0, 5, 10, 15, 20, 99)] == [1, 0.75, 0.25, 0.5, 0.75, 0.75]
    assert Piecewise((0, 1.0), (0, 0.5))(0) == 0.5
    with pytest.raises(ValueError, match="in order of time"):
        Piecewise((1, 0.0), (0, 1.0))


def test_periods():
    assert [Period(int, 40).due_after(step) for step in (0, 39, 40, 126)] == [40, 40, 80, 160]
    assert Period(int, None).due_after(5) == math.inf
    assert [WallClockPeriod(int, 30).due_after(100, seconds) for seconds in (0.1, 2)] == [130, 220]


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

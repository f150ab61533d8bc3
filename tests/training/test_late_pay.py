"""The horizon of episodes that follow a calendar: the evidence for it, what replay then gives, and a whole run."""

import numpy as np
import pytest
from gymnasium import spaces

from rltrain import ReplayBuffer
from rltrain.config.schema import Config
from rltrain.replay.kernels import EPISODE_END, TERMINATED
from rltrain.storage.checkpoints import Checkpoints
from rltrain.training.late_pay import late_pay_in

EPISODES, STEPS = 8, 400
DAYS = np.tile(np.arange(STEPS, dtype=float), (EPISODES, 1))
ORDERS = np.random.default_rng(0).normal(size=(EPISODES, STEPS))
HARVEST = (
    "agent=auto env=gym env.id=dead_time:Harvest trainer.learning_starts=400 buffer.capacity=500 "
    "trainer.total_steps=576 trainer.updates_per_step=0.125 trainer.eval_episodes=0 trainer.compile=eager"
)


def level_after(changes, retention=1.0):
    levels = np.zeros_like(changes)
    for step in range(1, STEPS):
        levels[:, step] = retention * levels[:, step - 1] + changes[:, step - 1]
    return levels


def evidence(rewards, *inputs):
    return late_pay_in(np.stack(inputs, axis=2), rewards, horizon=100)


def test_a_costly_stock_and_a_payment_at_the_end_are_late_pay():
    assert "lasting stock" in evidence(-ORDERS, DAYS, level_after(ORDERS))
    assert "at their end" in evidence(-ORDERS + 500 * (DAYS == STEPS - 1), DAYS)


def test_a_cost_that_grows_until_the_end_is_no_late_pay():
    assert evidence(-(DAYS**12) * (1 + ORDERS / 10), DAYS) is None


@pytest.mark.parametrize(
    ("rewards", "inputs"),
    [
        (1 + ORDERS / 2, [DAYS, level_after(1 + ORDERS / 2)]),
        (-ORDERS, [DAYS, level_after(ORDERS, retention=0.8)]),
        (-np.abs(level_after(ORDERS)), [DAYS, level_after(ORDERS)]),
        (-ORDERS + 500 * (DAYS == STEPS - 1), [level_after(ORDERS)]),
        (-ORDERS, [DAYS % 24, level_after(ORDERS)]),
    ],
    ids=["steady progress", "a stock that leaks", "regulation with a clock", "no calendar", "a clock that repeats"],
)
def test_look_alikes_are_not(rewards, inputs):
    assert evidence(rewards, *inputs) is None


def test_stored_steps_get_a_terminal_end_and_longer_returns_that_wait_for_their_steps():
    buffer = ReplayBuffer(spaces.Box(0, 99, (1,)), spaces.Discrete(2), 20, gamma=1)

    def add(steps):
        for step in steps:
            buffer.add(np.float32([[step]]), [0], [10**step], np.float32([[step + 1]]), [False], [step == 1])

    def returns():
        batch = buffer.sample(200)
        return set(zip(batch.rewards[:, 0].tolist(), batch.discounts[:, 0].tolist(), strict=True))

    # The gap after step 2 is a cut.
    add([0, 1, 2, 4, 5])
    buffer.make_terminal(np.array([1]))
    buffer.set_n_step(3)
    assert returns() == {(11, 0), (10, 0), (100, 1)}
    add([6])
    assert returns() == {(11, 0), (10, 0), (100, 1), (1_110_000, 1)}


def test_episodes_that_were_under_way_when_a_slow_plant_got_longer_returns_count_whole(train):
    run = train(
        "agent=auto env=gym env.id=dead_time:Orchard sampler.num_envs=4 network.history=null buffer.capacity=600",
        "trainer.learning_starts=128 trainer.total_steps=512 trainer.updates_per_step=0.02 trainer.eval_episodes=0",
        "trainer.compile=eager",
    )
    assert run.out.index("changes slowly") < run.out.index("calendar of 120 steps")
    steps = Checkpoints(run.folder).load_latest()["training"]["buffer"]["steps"]
    assert (steps["index"][steps["flags"] & TERMINATED > 0] // 4).tolist() == [119] * 4


@pytest.mark.parametrize("is_on_device", [False, True], ids=["with history", "with replay on a device"])
def test_a_run_takes_the_finite_horizon_and_resumes_exactly(train, rltrain, stopping_after, monkeypatch, is_on_device):
    """The env's level has wild readings, so the fences must be saved too."""
    settings = HARVEST
    if is_on_device:
        monkeypatch.setattr(Config, "uses_gpu", True)
        monkeypatch.setattr("rltrain.run.replay.free_bytes", lambda _: 10**8)
        settings += " trainer.replay_on=device trainer.overlap=false"
    whole = train(settings)
    assert "calendar of 93 steps" in whole.out
    assert ("So the inputs gain" in whole.out) != is_on_device
    assert whole.metrics[-1]["agent/gamma"] == pytest.approx(1 - 0.1 / 93)
    replay = Checkpoints(whole.folder).load_latest()["training"]["buffer"]
    assert replay["layout"]["n_step"] == 4
    # Each of two envs has ended three episodes, two of them before the decision.
    flags = replay["steps"]["flags"]
    assert (np.count_nonzero(flags & TERMINATED), np.count_nonzero(flags & EPISODE_END)) == (6, 6)

    with stopping_after(260):
        run = train(settings)
    assert 400 < run.summary["env_steps"] < 550
    resumed = rltrain("resume", run.folder)
    # No resume on a GPU is called exact, though with no overlap this one is.
    assert (run.summary["weights_sha256"], run.summary["resume_exact"]) == (whole.weights, not is_on_device), (
        resumed.err
    )

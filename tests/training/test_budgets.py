import json
import re
import time

import numpy as np
import pytest
import yaml
from support import composed, field

from rltrain import DirectSamplerCore
from rltrain.agents import DQN, Auto
from rltrain.training.diagnosis import Diagnosis
from rltrain.training.learner import Learner
from rltrain.training.loop import Trainer
from rltrain.training.plan import Plan
from rltrain.training.plateau import Plateau
from rltrain.utils.durations import as_duration, seconds_in

EAGER = "trainer.compile=eager"
TOY = f"env.id=toys:Toy +env.kwargs.length=10 {EAGER}"
TIMED = f"{TOY} trainer.total_steps=null trainer.max_time=100s"
AUTO = "agent=auto trainer.learning_starts=auto trainer.updates_per_step=auto buffer.capacity=auto"


class Clock:
    """Only env steps and updates take time, so that a loaded machine changes nothing."""

    def __init__(self, monkeypatch):
        self.now, self.slowdown, self.step_seconds = 0.0, lambda now: 1, 0.3
        step, update = DirectSamplerCore.step, Learner.update
        monkeypatch.setattr(time, "perf_counter", lambda: self.spend(1e-7))
        monkeypatch.setattr(DirectSamplerCore, "step", lambda *given: self.spend(self.step_seconds) and step(*given))
        monkeypatch.setattr(Learner, "update", lambda *given: self.spend(0.2) and update(*given))

    def spend(self, seconds):
        self.now += seconds * self.slowdown(self.now)
        return self.now


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


@pytest.fixture
def progresses(monkeypatch):
    seen, hyperparameters = [], DQN.hyperparameters
    monkeypatch.setattr(DQN, "hyperparameters", lambda *given: seen.append(given[1]) or hyperparameters(*given))
    return seen


def config_of(run):
    return yaml.safe_load((run.folder / "config.yaml").read_text())


def last_of(run, tag):
    return [line[tag] for line in run.metrics if tag in line][-1]


def test_durations():
    assert [seconds_in("key", text) for text in ("90s", "30m", "1.5H", "1d1h1m1s")] == [90, 1800, 5400, 90_061]
    assert [as_duration(seconds) for seconds in (0.5, 90, 7200)] == ["0.5s", "1m30s", "2h"]


@pytest.mark.parametrize(
    "override",
    [
        *(f"trainer.max_time={text}" for text in ("30", "0s", "-5m", "soon", "1:30:00", "400d", "nans", "true", "[1]")),
        *("trainer.total_steps=null", "trainer.schedule_ends=5:9", "trainer.schedule_ends=0:9/9:9"),
    ],
)
def test_a_budget_that_makes_no_sense_is_refused_in_one_line(train, override):
    run = train(override)
    assert (run.status, run.err.count("\n"), run.folder.exists()) == (1, 1, False)
    assert run.err.startswith(f"Error: {override.partition('=')[0]}: must be")


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("trainer.total_steps=100", [0.5, 1, 1]),
        ("trainer.total_steps=50 trainer.schedule_steps=200", [0.25, 0.5, 0.6]),
        ("trainer.total_steps=300 trainer.schedule_steps=100", [0.5, 1, 0.9]),
        ("trainer.total_steps=120 trainer.schedule_ends=0:1000/50:240/100:120", [0.05, 0.3, 1]),
    ],
)
def test_progress(overrides, expected):
    plan = Plan(composed(*overrides.split()), progress_past_the_end=0.9)
    assert [plan.progress(step) for step in (50, 100, 120)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("overrides", "late_slowdown"),
    [(f"{AUTO} trainer.batch_size=8", 1), ("agent=ppo sampler.steps_per_collect=8", 2), ("trainer.eval_envs=0", 2)],
    ids=["auto", "ppo", "borrowed envs"],
)
def test_a_timed_run_uses_its_time_and_is_repeated_by_its_overrides(train, clock, overrides, late_slowdown):
    clock.slowdown, clock.step_seconds = lambda now: late_slowdown if now > 70 else 1, 0.15
    run = train(TIMED, overrides)
    assert (run.status, run.summary["stop_reason"]) == (0, "time"), run.err
    assert 90 <= clock.now <= 100
    assert run.summary["updates"] > 50
    printed = run.out.partition("To repeat it bit for bit, add: ")[2].splitlines()[0]
    assert printed.split() == run.summary["repeat_overrides"]
    assert train(TIMED, overrides, printed).weights == run.weights


def test_a_slow_plant_whose_warm_up_the_clock_cut_is_repeated_by_its_overrides(train, clock):
    clock.step_seconds = 0.2
    timed = f"{AUTO} env.id=dead_time:Reservoir {EAGER} trainer.batch_size=8 trainer.eval_episodes=0"
    run = train(timed, "trainer.total_steps=null trainer.max_time=100s")
    assert "changes slowly" in run.out
    assert "trainer.learning_starts=1000" not in run.summary["repeat_overrides"]
    assert train(timed, *run.summary["repeat_overrides"]).weights == run.weights


@pytest.mark.parametrize("bound", [0.3, 9], ids=["binding", "room to spare"])
def test_a_timed_run_fits_the_verdict_on_its_limits_into_its_time(train, clock, bound):
    clock.step_seconds = 0.1
    limited = f"agent=auto env.id=ovens:Oven {EAGER} trainer.batch_size=8 trainer.eval_envs=1 trainer.eval_episodes=4"
    limited += f" sampler.num_envs=1 trainer.updates_per_step=0.05 +limits.heat.per_step={bound} trainer.max_time=200s"
    run = train(limited, "trainer.total_steps=null")
    assert (run.status, run.summary["stop_reason"]) == (0, "time"), run.err
    assert 180 <= clock.now <= 200
    assert run.summary["env_steps"] > 800
    assert train(limited, *run.summary["repeat_overrides"]).weights == run.weights


def test_a_timed_run_that_stopped_at_its_target_is_repeated_without_the_search_for_its_limits(train, clock):
    limited = f"agent=auto env.id=ovens:Oven {EAGER} trainer.batch_size=8 trainer.updates_per_step=0.05"
    limited += " +limits.heat.per_step=2 trainer.stop_at_return=-1 trainer.total_steps=null trainer.max_time=1h"
    run = train(limited)
    again = train(limited, *run.summary["repeat_overrides"])
    assert (run.summary["stop_reason"], again.weights) == ("return", run.weights)


def test_a_timed_run_on_data_alone_counts_updates(train, clock):
    flags = np.arange(40) % 10 == 9
    steps = np.random.default_rng(0).random((40, 2), np.float32)
    np.savez("logs.npz", observations=steps, actions=flags.astype(int), rewards=steps[:, 0], terminals=flags)
    overrides = f"agent=bc env=none data.source=logs.npz trainer.total_steps=0 trainer.max_time=40s {EAGER}"
    run = train(overrides)
    assert (36 <= clock.now <= 40, run.summary["updates"] > 170) == (True, True), run.err
    assert train(overrides, *run.summary["repeat_overrides"]).weights == run.weights


def test_progress_follows_the_clock_and_the_line_shows_the_time_left(train, clock, progresses):
    assert re.search(r"\n120/\d+ .* 0:0[01]:\d\d left\n", train(TIMED).out)
    during = progresses[progresses.index(next(filter(None, progresses))) :]
    assert (during == sorted(during), during[-1]) == (True, 1)
    assert 0.3 < np.median(during) < 0.6


def test_a_time_alone_replaces_a_presets_steps_and_otherwise_the_first_limit_ends_the_run(rltrain, train, clock):
    rltrain("env=cartpole", "trainer.max_time=1s", EAGER, "hydra.run.dir=alone")
    assert yaml.safe_load(open("alone/config.yaml"))["trainer"]["total_steps"] is None  # noqa: SIM115
    ample = train(TOY, "trainer.total_steps=80 trainer.max_time=1h")
    assert (ample.summary["stop_reason"], ample.weights) == ("steps", train(TOY, "trainer.total_steps=80").weights)
    for steps in ("1e6", "auto"):
        started, run = clock.now, train(TIMED, f"trainer.total_steps={steps}")
        assert (run.summary["stop_reason"], 90 <= clock.now - started <= 100) == ("time", True)


def test_the_time_counts_every_start(train, rltrain, clock, stopping_after):
    with stopping_after(400):
        stopped = train(TIMED)
    assert (stopped.status, 20 < clock.now < 80) == (143, True)
    assert "counts the whole run" in rltrain("resume", stopped.folder, "trainer.max_time=10s").err
    stopped.status = rltrain("resume", stopped.folder).status
    assert 90 <= clock.now <= 100
    assert "already finished" in rltrain("resume", stopped.folder).out
    spent = clock.now
    assert train(TIMED, *stopped.summary["repeat_overrides"]).weights == stopped.weights
    clock.now = spent
    assert rltrain("resume", stopped.folder, "trainer.max_time=150s").status == 0
    assert (135 <= clock.now <= 150, stopped.summary["repeat_overrides"]) == (True, None)


@pytest.mark.parametrize("more", ["trainer.max_time=1m", "trainer.total_steps=80"])
def test_a_time_with_no_room_for_an_update_leaves_a_run_to_resume(train, rltrain, clock, more):
    run = train(TIMED, "trainer.max_time=3s")
    assert (run.status, run.summary["status"], clock.now < 3) == (1, "interrupted", True)
    assert "too short for even one update" in run.err
    assert rltrain("resume", run.folder, more).status == 0
    assert (run.summary["status"], run.summary["updates"] > 0) == ("finished", True)


def test_a_time_that_is_too_short_keeps_the_steps_in_its_advice(train, clock):
    assert train(TOY, "trainer.max_time=3s").err.endswith("trainer.max_time=1m trainer.total_steps=240\n")


def rate_at(run, share):
    """The learning rate at that share of the steps, as a share of the first."""
    rates = [line["agent/lr"] for line in run.metrics if "agent/lr" in line]
    return rates[int(share * len(rates))] / config_of(run)["agent"]["lr"]


@pytest.mark.parametrize(("agent", "update"), [("", 0), ("", 60), ("agent=ppo sampler.steps_per_collect=8", 0)])
def test_one_stall_does_not_run_the_schedules_down(train, clock, monkeypatch, agent, update):
    learn = Learner.update
    monkeypatch.setattr(Learner, "update", lambda it, at: clock.spend(20 * (it.updates == update)) and learn(it, at))
    clock.step_seconds = 0.1
    run = train(TIMED, agent, "agent.final_lr_fraction=0")
    assert (run.status, 90 <= clock.now <= 100) == (0, True), run.err
    assert 0.35 < rate_at(run, 0.5) < 0.7


@pytest.mark.parametrize("episodes", [22, 38])
def test_a_slow_evaluation_leaves_the_rest_of_the_time_to_training(train, clock, episodes):
    clock.step_seconds = 0.2
    one_env = "trainer.eval_envs=1 sampler.num_envs=1 trainer.eval_every=10000 trainer.learning_starts=20"
    run = train(TIMED, one_env, f"trainer.eval_episodes={episodes}")
    assert (run.status, 90 <= clock.now <= 100) == (0, True), run.err


def test_a_short_run_that_is_extended_by_a_time_gets_a_whole_schedule(train, rltrain, clock):
    run = train(TOY, "trainer.total_steps=2 trainer.learning_starts=0 agent.final_lr_fraction=0")
    clock.step_seconds, spend = 0.1, clock.spend
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rltrain.run.job.load_libraries", lambda *_: spend(25))
        assert rltrain("resume", run.folder, "trainer.max_time=100s").status == 0
    assert (0.25 < rate_at(run, 0.5) < 0.5, last_of(run, "agent/lr")) == (True, 0)


@pytest.mark.parametrize(("time_used", "learning_starts"), [(0.9, 100), (0.1, 1400)])
def test_only_a_much_longer_time_makes_up_a_warm_up_that_the_clock_cut(time_used, learning_starts):
    earlier, plan = (Plan(composed(*TIMED.split(), "trainer.learning_starts=1000")) for _ in range(2))
    earlier.end_preparation(100, 0)
    plan.continue_from(earlier, 500, time_used)
    assert plan.learning_starts == learning_starts


@pytest.mark.parametrize(("steps", "learning_starts"), [(62_000, 1000), (200_000, 64_000)])
def test_only_a_much_longer_run_makes_up_the_short_warm_up_of_an_open_budget(steps, learning_starts):
    earlier = Plan(composed("trainer.total_steps=auto", "trainer.learning_starts=1000"))
    plan = Plan(composed(f"trainer.total_steps={steps}", f"trainer.learning_starts={min(steps // 20, 5000)}"))
    plan.continue_from(earlier, 60_000, 0)
    assert plan.learning_starts == learning_starts


def test_a_timed_sweep_gives_each_job_the_time_and_is_ranked_as_one(sweep, rltrain, clock):
    assert sweep(TIMED.replace("100s", "40s"), "trainer.updates_per_step=0.25,1").status == 0
    assert (72 <= clock.now <= 80, len(set(field("env_steps").values()))) == (True, 2)
    groups = json.loads(rltrain("report", "sweep", "--json").out)["groups"]
    assert [(group["rank"], group["task"].endswith(", 40s")) for group in groups] == [(1, True), (2, True)]
    assert "takes one run" in rltrain("resume", "sweep", "--finish").err


@pytest.mark.parametrize(
    "budget", ["trainer.total_steps=1e6", "trainer.total_steps=auto", "trainer.total_steps=null trainer.max_time=1h"]
)
def test_finish_winds_a_stopped_run_down_in_a_tenth_of_its_steps(train, rltrain, clock, stopping_after, budget):
    with stopping_after(300):
        run = train(TOY, budget, "agent.final_lr_fraction=0")
    steps = run.summary["env_steps"]
    assert rltrain("resume", run.folder, "--finish").status == 0
    assert (run.summary["status"], run.summary["resume_exact"], last_of(run, "agent/lr")) == ("finished", True, 0)
    assert 1.09 * steps < run.summary["env_steps"] < 1.1 * steps + 3
    assert "already finished" in rltrain("resume", run.folder).out
    assert rltrain("resume", run.folder, "trainer.total_steps=400").status == 0
    assert [line["agent/lr"] for line in run.metrics if line["step"] == 360] == pytest.approx([5e-5])


def test_finish_ends_a_warm_up(train, rltrain, stopping_after):
    with stopping_after(150):
        run = train(TOY, "trainer.total_steps=1e4 trainer.learning_starts=1000")
    steps, finished = run.summary["env_steps"], rltrain("resume", run.folder, "--finish")
    assert run.summary["updates"] == (run.summary["env_steps"] - steps) // 4 > 0
    assert "learns nothing" not in finished.err


@pytest.mark.parametrize("killed", ["--finish", "trainer.total_steps=1e6"])
def test_finish_goes_on_from_the_checkpoint_after_a_kill(train, rltrain, stopping_after, monkeypatch, killed):
    with stopping_after(100):
        run = train(TOY, "trainer.total_steps=1e4")
    steps = run.summary["env_steps"]
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train", None)
        assert rltrain("resume", run.folder, killed).status == 1
    assert "sets the budget itself" in rltrain("resume", run.folder, "--finish", "trainer.max_time=1h").err
    assert rltrain("resume", run.folder, "--finish").status == 0
    assert steps < run.summary["env_steps"] < 1.1 * steps + 3


def test_finish_leaves_the_budget_of_a_run_that_is_near_its_end(train, trained, rltrain, stopping_after):
    with stopping_after(305):
        run = train()
    assert 220 < run.summary["env_steps"] < 240
    run.status = rltrain("resume", run.folder, "--finish").status
    assert (run.weights, config_of(run)) == ((whole := trained()).weights, config_of(whole))


def test_an_extension_takes_the_schedules_and_settings_of_a_new_run(train, rltrain, monkeypatch):
    monkeypatch.setattr("rltrain.agents.auto_defaults.replay_capacity", lambda steps, _: steps // 2)
    monkeypatch.setattr("rltrain.agents.auto_defaults.updates_per_step", lambda steps, _: 20 / steps)
    run, fresh = train(TOY, AUTO, "trainer.total_steps=80"), train(TOY, AUTO, "trainer.total_steps=400")
    assert rltrain("resume", run.folder, "trainer.total_steps=400").status == 0
    assert config_of(run) == config_of(fresh)
    assert (run.summary["resume_exact"], last_of(run, "replay/size")) == (True, 200)
    rates = [[line.get("agent/lr") for line in each.metrics if line["step"] > 120] for each in (run, fresh)]
    assert rates[0] == rates[1]
    # It makes up the 16 steps of warm-up that the short run lacked.
    assert run.summary["updates"] == 19 + (400 - 80 - 16) // 20


def test_an_extension_of_a_short_run_still_finds_hidden_state(train, monkeypatch):
    settings_for, warm_ups = Auto.auto_settings, {64: 8, 520: 416}
    monkeypatch.setattr(
        Auto, "auto_settings", lambda spec, n, _: settings_for(spec, n) | {"trainer.learning_starts": warm_ups[n]}
    )
    pipe = f"{AUTO} env=gym env.id=dead_time:Pipe trainer.updates_per_step=0.25 {EAGER}"
    assert config_of(train(pipe, "trainer.total_steps=64", folder="run"))["network"]["history"] is None
    run = train(pipe, "trainer.total_steps=520", folder="run")
    assert (run.status, config_of(run)["network"]["history"], run.summary["updates"]) == (0, [3, 0], 14 + 12)
    assert (run.folder / "checkpoints/best-earlier-1.npz").exists()


def test_schedule_steps_keeps_an_extension_on_its_schedules(train, trained, rltrain):
    run = trained()
    assert rltrain("resume", run.folder, "trainer.total_steps=3e2", "trainer.schedule_steps=240").status == 0
    train("trainer.total_steps=400", folder=run.folder)
    assert run.weights == train("trainer.total_steps=400 trainer.schedule_steps=240").weights
    assert config_of(run)["buffer"]["per"]["n_opts_final"] == 50


def run_on(curve, noise=0.0, length=200, seed=0):
    """The plan of a run whose episodes score `curve(step)`."""
    plan, random = Plan(composed("trainer.total_steps=auto")), np.random.default_rng(seed)
    diagnosis = Diagnosis(None, has_initial_weights=False)
    plateau, step, progress = Plateau(plan, diagnosis, is_game=False), 0, []
    diagnosis._rewards = [-1, -1]
    while step < plan.length:
        step += length
        score = curve(step) + noise * random.standard_normal()
        diagnosis.observe_episodes([type("Episode", (), {"score": score, "length": length, "other_score": 0})])
        if plateau.next_check <= step < plan.length:
            plateau.check(step)
        progress.append(plan.progress(step))
    assert (progress == sorted(progress), progress[-1]) == (True, 1)
    return plan


@pytest.mark.parametrize(
    ("curve", "noise", "reason", "steps"),
    [
        (lambda step: min(step / 10 - 700, -150), 50, "plateau", (30_000, 45_000)),
        (lambda step: min(step / 200, 500), 30, "plateau", (200_000, 450_000)),
        (lambda step: 1e6 + min(step / 200, 500), 30, "plateau", (200_000, 450_000)),
        (lambda step: -200 if step < 150_000 else -100, 0, "plateau", (300_000, 700_000)),
        (lambda step: -150 if step == 9000 else -200, 0, "ceiling", (10**6, 10**6)),
        (lambda step: -200, 0, "ceiling", (10**6, 10**6)),
    ],
    ids=["quick", "slow", "offset", "late", "lucky once", "never"],
)
def test_a_plateau_needs_a_rise_and_then_none(curve, noise, reason, steps):
    plan = run_on(curve, noise)
    assert (plan.stop_reason, steps[0] <= plan.length <= steps[1]) == (reason, True), plan.length


@pytest.mark.parametrize("seed", [5, 6, 8])
def test_luck_is_no_gain(seed):
    assert run_on(lambda step: 0, noise=1, seed=seed).stop_reason == "ceiling"


def test_a_gain_that_is_smaller_than_the_noise_still_has_its_plateau():
    assert run_on(lambda step: 0.8 * (step > 10_000), noise=1).stop_reason == "plateau"


def test_a_plateau_waits_for_enough_episodes():
    lengths = [run_on(lambda step: min(step / 50, 100), length=length).length for length in (200, 1000)]
    assert (lengths[0], 80_000 < lengths[1] < 100_000) == (36_000, True), lengths


def test_a_run_stops_at_its_plateau_however_it_is_logged_and_stopped(train, stopping_after, monkeypatch):
    monkeypatch.setattr("rltrain.utils.budget.OPEN_STEPS", 300)
    monkeypatch.setattr("rltrain.training.plateau._CHECK_STEPS", 20)
    overrides = "env.id=budgets:Bandit trainer.total_steps=auto agent.lr=0.03"
    run = train(overrides)
    assert ("up to 1,000,000 steps" in run.out, "flat for" in run.out) == (True, True)
    assert "Finished, since the score had stopped improving" in run.out
    assert "the training return has not risen clearly above" in run.out
    assert (run.summary["eval_return"], run.summary["env_steps"] < 1500) == (4, True)
    for looks in (100, 100):
        with stopping_after(looks):
            assert train(overrides, folder="stopped").status == 143
    assert train(overrides, "trainer.log_every=33 trainer.eval_episodes=0", folder="stopped").weights == run.weights

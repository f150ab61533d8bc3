"""Bursts of updates in native code give the weights of single updates, on whichever thread they run."""

import threading
import time

import numpy as np
import pytest
import torch
import toys

from rltrain.agents import DQN
from rltrain.backends.native.draws import Draw
from rltrain.backends.native.queue import Queue
from rltrain.replay.spans import SpanWriter
from rltrain.training import bursts
from rltrain.training.learner import Learner

SHORT = (
    "trainer.compile=true sampler.steps_per_collect=5 trainer.updates_per_step=0.5 trainer.eval_episodes=0 logger=none"
)
MASKED = f"{SHORT} env.id=toys:Masked env.frame_stack=2 buffer=lap buffer.min_priority=0.5 buffer.n_step=3"
AUTO = "agent=auto env.id=ovens:Kiln +limits.heat.per_step=0.3 network.history=[2,1] trainer.compile=true "
AUTO += "trainer.total_steps=800 trainer.eval_every=null trainer.verdict_steps=20 logger=none"


class Halving(DQN):
    """From the middle of a round on, it scales its loss by a number that no trace can follow."""

    factor = 1.0

    def hyperparameters(self, progress, updates):
        if updates == 62:
            self.factor = 0.5
        return super().hyperparameters(progress, updates)

    def losses(self, *arguments):
        losses, *others = super().losses(*arguments)
        return losses if self.factor == 1 else losses * self.factor, *others


class HalvingInPlace(DQN):
    """A trace reads this tensor's own memory, so the updates before the change must be over by then."""

    def build(self):
        self.factor = torch.ones(())
        return super().build()

    def hyperparameters(self, progress, updates):
        if updates == 62:
            self.factor.fill_(0.5)
        return super().hyperparameters(progress, updates)

    def losses(self, *arguments):
        losses, *others = super().losses(*arguments)
        return losses * self.factor, *others


@pytest.fixture
def posts(monkeypatch):
    """Makes every round overlap, and notes each time that one does."""
    posted, post = [], Queue.post
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(bursts, "usable_cores", lambda: 2)
    monkeypatch.setattr(bursts.Bursts, "_should_overlap", lambda self, *_: self._is_timed)
    monkeypatch.setattr(Queue, "post", lambda it, last, may_spin: posted.append(post(it, last, len(posted) % 2)))
    return posted


def one_at_a_time(train, monkeypatch, *settings):
    with monkeypatch.context() as patch:
        patch.setattr(bursts.Bursts, "if_possible", lambda *_: None)
        patch.setattr(SpanWriter, "store", lambda *_: False)
        return train(*settings)


@pytest.mark.parametrize("settings", [MASKED, AUTO])
def test_a_stopped_run_of_overlapping_bursts_has_the_weights_of_single_updates(
    train, monkeypatch, posts, stopping_after, settings
):
    expected = one_at_a_time(train, monkeypatch, settings)
    for looks in (95, 31):
        with stopping_after(looks):
            assert train(settings, folder="stopped").status == 143
    run = train(settings, folder="stopped")
    assert (run.weights, run.summary["resume_exact"]) == (expected.weights, True)
    assert len(posts) > 10
    assert "rltrain learner" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize(("agent", "overlaps"), [("Halving", True), ("HalvingInPlace", False)])
def test_python_state_that_a_hyperparameter_changes_holds_from_that_update(train, monkeypatch, posts, agent, overlaps):
    settings = MASKED, f"agent._target_={__name__}.{agent}"
    expected, run = one_at_a_time(train, monkeypatch, *settings), train(*settings)
    assert ("Running eagerly" in run.err, run.weights) == (True, expected.weights)
    assert (len(posts) > 3) is overlaps


def test_the_env_steps_on_the_main_thread_while_updates_run(train, monkeypatch, posts):
    learners, changes, store, pay = [], [], Learner.store, toys.Masked.pay

    def watching_pay(env, action):
        assert threading.current_thread() is threading.main_thread()
        if learners and learners[-1]._bursts.queue.is_posted:
            weights = learners[-1]._model.state["online"]["params"]
            # The main thread stays in the env, so only another one can change them.
            while weights.equal(stored[-1]) and time.monotonic() < deadline:
                time.sleep(0.001)
            changes.append(not weights.equal(stored[-1]))
        return pay(env, action)

    def noting_store(learner, block):
        learners.append(learner)
        stored.append(learner._model.state["online"]["params"].clone())
        store(learner, block)

    stored, deadline = [], time.monotonic() + 300
    monkeypatch.setattr(toys.Masked, "pay", watching_pay)
    monkeypatch.setattr(Learner, "store", noting_store)
    assert train(MASKED).status == 0
    assert len(changes) > 50
    assert all(changes)


def test_an_env_that_raises_during_overlap_leaves_a_checkpoint_that_resumes_exactly(train, monkeypatch, posts):
    expected, pay = train(MASKED), toys.Masked.pay
    with monkeypatch.context() as patch:
        posts.clear()
        patch.setattr(toys.Masked, "pay", lambda env, action: pay(env, action) if len(posts) < 9 else 1 / 0)
        failed = train(MASKED, "trainer.checkpoint_every=50", folder="failed")
    assert "ZeroDivisionError" in failed.err
    resumed = train(MASKED, folder="failed")
    assert ("Resuming" in resumed.out, resumed.weights) == (True, expected.weights)


def test_divergence_on_the_second_thread_is_reported(train, monkeypatch, posts):
    store = Learner.store

    def spoiling_store(learner, block):
        if len(posts) == 4:
            learner._model.state["target"]["params"].fill_(np.nan)
        store(learner, block)

    monkeypatch.setattr(Learner, "store", spoiling_store)
    assert "Training diverged at step" in train(MASKED).err
    assert len(posts) == 5


@pytest.mark.parametrize(
    ("threads", "collect_seconds", "overlaps"), [("2", 0.01, True), ("2", 1e-5, False), ("1", 0.01, False)]
)
def test_the_second_thread_is_for_an_env_that_takes_time(train, monkeypatch, threads, collect_seconds, overlaps):
    posted, run, post = [], bursts.Bursts.run, Queue.post

    def timed_run(it, done, due, progress, _, seconds):
        it._update_seconds = 1e-3
        return run(it, done, due, progress, collect_seconds, seconds)

    monkeypatch.setenv("OMP_NUM_THREADS", threads)
    monkeypatch.setattr(bursts, "usable_cores", lambda: 2)
    monkeypatch.setattr(bursts.Bursts, "run", timed_run)
    monkeypatch.setattr(Queue, "post", lambda *given, **named: posted.append(post(*given, **named)))
    assert train(MASKED).status == 0
    assert bool(posted) is overlaps


def test_slow_updates_go_one_at_a_time_so_that_a_signal_is_answered(train, monkeypatch):
    counts, run = [], bursts.Bursts.run

    def timed_run(it, *arguments):
        it._update_seconds = 0.15
        counts.append(run(it, *arguments))
        return counts[-1]

    monkeypatch.setattr(bursts.Bursts, "run", timed_run)
    assert train(MASKED).status == 0
    assert counts == [1] * 100


@pytest.mark.parametrize(("kind", "method"), [("uniform", "random"), ("normal", "standard_normal")])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_draw_gives_the_generators_own_numbers(kind, method, dtype):
    (own, other), array = (np.random.default_rng(3) for _ in range(2)), np.zeros(1001, dtype)
    Draw(own, kind, array).fill()
    assert array.tolist() == getattr(other, method)(1001, dtype).tolist()
    assert own.bit_generator.state == other.bit_generator.state

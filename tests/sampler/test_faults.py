import functools
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import toys
from sampling import play, sampled

from rltrain import DirectSampler, DirectSamplerCore, ReplayBuffer
from rltrain.envs.builders import GymEnvs
from rltrain.envs.workers.pool import ProcessWorker
from rltrain.sampler.direct import StepsHook
from rltrain.utils.errors import EnvError

SIGNS = {
    "raise": ["the gears jammed", 'toys.py", line'],
    "exit": ["SystemExit", 'toys.py", line'],
    "hang": ["env_timeout_seconds", "time.sleep(600)"],
    "spin": ["env_timeout_seconds", "in fail"],
    "crash": ["SIGSEGV", "in fail"],
    "nan": ["observation holds NaN"],
    "shape": ["has shape (1,), but its space has (2,)"],
}
# Only a process can contain a crash, or a hang that never lets Python run.
CASES = [(fault, "inline") for fault in ("raise", "exit", "hang", "nan", "shape")]
CASES += [
    ("exit", "threads"),
    ("hang", "threads"),
    ("raise", "processes"),
    ("crash", "processes"),
    ("spin", "processes"),
]


def sampler_with(fault, mode, **settings):
    Path("armed").touch()
    builders = [toys.Toy, toys.Toy, toys.Toy, functools.partial(toys.Faulty, fault)]
    timeout = 0.5 if fault in ("hang", "spin") else 60
    return DirectSampler(
        DirectSamplerCore.build(builders, mode, num_workers=2, env_timeout_seconds=timeout, **settings), StepsHook(12)
    )


@pytest.mark.parametrize(("fault", "mode"), CASES)
def test_a_fault_names_the_env_the_step_and_the_cause(fault, mode, monkeypatch):
    if fault in ("crash", "spin") and sys.platform == "win32":
        pytest.skip("Windows ends a process with no signal that would leave a traceback")
    if fault == "spin":
        # The time that a worker gets to report a hang itself, which this one never does.
        monkeypatch.setattr(ProcessWorker, "watchdog_seconds", 0.1)
    sampler = sampler_with(fault, mode)
    with sampler.core, pytest.raises(EnvError) as caught:
        sampler.collect(lambda *_: np.zeros(4, np.int64))
    for sign in ("Env 3 failed at step 12 (step 3 of its episode)", *SIGNS[fault]):
        assert sign in str(caught.value)


@pytest.mark.parametrize(
    ("fault", "mode"), [("raise", "inline"), ("nan", "inline"), ("hang", "threads"), ("crash", "processes")]
)
def test_a_restart_keeps_the_broken_step_out_of_replay(fault, mode):
    sampler = sampler_with(fault, mode, max_restarts=1)
    with sampler.core as core:
        sampler.collect(lambda *_: np.zeros(4, np.int64))
    buffer = ReplayBuffer(core.spec.observation_space, core.spec.action_space, 100, num_envs=4, n_step=3, gamma=0.5)
    buffer.add_block(core.block)
    batch = buffer.sample(2000)
    spans = batch.next_states[:, 0] - batch.states[:, 0]
    # A lost worker takes its other env's step with it.
    assert (core.faults.restarts, len(buffer)) == (1, 47 if mode == "inline" else 46)
    assert (batch.rewards[:, 0] == 2 - 0.5 ** (spans - 1)).all()
    assert (batch.discounts[:, 0] == 0.5**spans * (batch.next_states[:, 0] < 5)).all()
    assert (batch.next_states[batch.indices == 3, 0] == 2).all()


def test_a_failed_run_keeps_its_checkpoint_and_can_go_on(train):
    overrides = "env.id=toys:Faulty +env.kwargs.fault=raise sampler.num_envs=1 trainer.checkpoint_every=100"
    overrides += " trainer.total_steps=160 trainer.compile=eager trainer.updates_per_step=0.05 trainer.eval_episodes=0"
    failed = train(overrides, "+env.kwargs.arm_after=150", folder="run")
    assert (failed.status, failed.summary["status"], failed.summary["checkpoint_step"]) == (1, "failed", 100)
    assert "the gears jammed" in failed.err
    assert "the gears jammed" in (failed.folder / "train.log").read_text()
    assert train(overrides, "+env.kwargs.arm_after=150", folder="run").weights == train(overrides).weights


def test_the_restart_budget(train):
    overrides = "agent=ppo env.id=toys:Faulty +env.kwargs.fault=nan +env.kwargs.arm_after=70 sampler.num_envs=1"
    survived = train(overrides, "sampler.max_restarts=3 trainer.compile=eager buffer.epochs=1")
    assert survived.summary["env_restarts"] == survived.metrics[-1]["train/env_restarts"] == 3
    with pytest.raises(EnvError, match=r"All 2 of sampler\.max_restarts are used"):
        sampled(functools.partial(toys.Faulty, "nan", arm_after=3), 20, num_envs=1, max_restarts=2)


def test_a_hung_thread_that_wakes_up_changes_nothing_in_its_replacement():
    may_return, hangs = threading.Event(), [True]

    class HangsOnce(toys.Toy):
        def pay(self, action):
            if hangs and hangs.pop():
                may_return.wait()
            return 1.0

    builder = GymEnvs("toys:Toy", wrappers=[lambda _: HangsOnce()], frame_stack=2)
    with DirectSamplerCore.build(builder, "threads", env_timeout_seconds=0.25, max_restarts=1) as core:
        (hung,) = [worker._thread for worker in core.engine._workers.values()]
        before = play(core, 3).out.obs.copy()
        may_return.set()
        hung.join()
        assert (core.faults.restarts, core.out.obs.tolist()) == (1, before.tolist())

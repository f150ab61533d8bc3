"""Signals, kills and locks, on real processes."""

import json
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import pytest
from support import are_gone, tiny, wait_for

from rltrain.storage.checkpoints import Checkpoints

RUN = Path("run")
ONE_WORKER = "sampler=processes sampler.num_workers=1"
# It goes on until it is stopped, and may then be given any length from 80 steps on.
ENDLESS = "trainer.total_steps=1e6 trainer.schedule_steps=80 trainer.compile=eager"


def arguments(overrides):
    """Importing TensorBoard would be much of the time that such a process takes."""
    words = f"{ENDLESS} {overrides}" if "logger=" in overrides else f"{ENDLESS} logger=none {overrides}"
    return [*tiny(words.split()), f"hydra.run.dir={RUN}"]


def a_little_further():
    steps = 40 * (logged_lines() + 2)
    return ENDLESS.replace("1e6", str(steps)), steps


def summary():
    return json.loads((RUN / "summary.json").read_text())


def logged_lines():
    return len((RUN / "metrics.jsonl").read_bytes().splitlines()) if (RUN / "metrics.jsonl").exists() else 0


def workers_of(process):
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    assert children
    return children


def shared_memory_of(pid):
    """The inode and the path of each file in /dev/shm that the process has mapped."""
    try:
        lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    except OSError:
        return set()
    return {tuple(line.split(maxsplit=5)[4:]) for line in lines if " /dev/shm/" in line}


def test_signals_save_and_exit_and_a_second_writer_is_refused(fork, train):
    overrides = "env.id=toys:Slow trainer.eval_episodes=0"
    for number, status in ((signal.SIGINT, 130), (signal.SIGTERM, 143)):
        lines, process = logged_lines(), fork(*arguments(f"{overrides} {ONE_WORKER}"))
        # By its second line, a run has begun to learn.
        wait_for(lambda lines=lines: logged_lines() > lines + 1)
        workers = workers_of(process)
        process.send_signal(signal.SIGSTOP)
        assert "Another process is writing" in train(ENDLESS, overrides, folder=RUN).err
        # To the whole group, as a terminal sends it.
        os.killpg(process.pid, number)
        process.send_signal(signal.SIGCONT)
        output, _ = process.communicate(timeout=20)
        assert (process.returncode, summary()["status"]) == (status, "interrupted")
        assert ("rltrain resume run" in output, "Traceback" in output, are_gone(workers)) == (True, False, True)
    rest, _ = a_little_further()
    assert train(rest, overrides, folder=RUN).weights == train(rest, "env.id=toys:Toy trainer.eval_every=null").weights


def test_a_second_ctrl_c_exits_at_once_and_takes_a_hung_worker_along(fork):
    spinning = "env.id=toys:Faulty +env.kwargs.fault=spin trainer.eval_episodes=0"
    process = fork(*arguments(f"{spinning} {ONE_WORKER}"))
    wait_for(logged_lines)
    workers, memory = workers_of(process), shared_memory_of(process.pid)
    assert memory
    assert any(memory & shared_memory_of(worker) for worker in workers)
    Path("armed").touch()
    wait_for(lambda: not Path("armed").exists())
    process.send_signal(signal.SIGINT)
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.3)
    process.send_signal(signal.SIGINT)
    assert process.wait(10) == 130
    wait_for(lambda: are_gone(workers), 10)
    # The memory is freed once it has neither a name nor a process that maps it.
    assert [path for _, path in memory if not path.endswith("(deleted)")] == []
    assert [folder.name for folder in Path("/proc").glob("[0-9]*") if memory & shared_memory_of(folder.name)] == []


def test_kills_at_random_moments_lose_nothing(fork, train):
    # Saving at every round puts most kills in the middle of a save.
    overrides = "buffer.n_step=3 trainer.learning_starts=16 trainer.eval_every=null"
    moments = random.Random(0)
    for sampler in ("sampler=inline logger=tensorboard", ONE_WORKER, "sampler=threads"):
        saved = Checkpoints(RUN).states()
        process = fork(*arguments(f"{overrides} trainer.checkpoint_every=2 {sampler}"))
        wait_for(logged_lines)
        wait_for(lambda saved=saved: Checkpoints(RUN).states()[-1:] > saved[-1:])
        workers = workers_of(process) if sampler == ONE_WORKER else []
        time.sleep(moments.uniform(0.05, 0.3))
        process.kill()
        assert process.wait() == -signal.SIGKILL
        wait_for(lambda workers=workers: are_gone(workers), 10)
    rest, steps = a_little_further()
    resumed = train(rest, overrides, folder=RUN)
    assert "Resuming" in resumed.out
    assert resumed.weights == train(rest, overrides).weights
    assert [line["step"] for line in resumed.metrics] == list(range(40, steps + 1, 40))


def test_launches_at_once_get_a_folder_each(launch):
    processes = [launch("--cfg", "hydra", "--package", "hydra.run", "--resolve") for _ in range(2)]
    names = [process.communicate()[0].strip() for process in processes]
    assert all("outputs/" in name for name in names)
    # Without the time, which might tell them apart on a slow machine.
    assert len({name.partition("cartpole")[2] for name in names}) == 2


def test_a_kill_takes_the_envs_own_simulators_along(fork):
    process = fork(*arguments(f"env.id=toys:WithSimulator {ONE_WORKER} trainer.eval_episodes=0"))
    wait_for(logged_lines)
    simulators = Path("simulators").read_text().split()
    assert not are_gone(simulators)
    process.kill()
    wait_for(lambda: are_gone(simulators), 10)

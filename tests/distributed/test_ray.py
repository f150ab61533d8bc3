"""Real Ray, in a network namespace with no way out."""

import contextlib
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from islands import HEAD, Island
from support import USER, field, tiny, wait_for

from rltrain import PerConfig, ReplayBuffer
from rltrain.storage.checkpoints import Checkpoints

TRACER = '''
import os, time
from pathlib import Path
import numpy as np
from toys import Toy

class Tracer(Toy):
    """Shows its episode and its step. Each process that steps it leaves its id, and its node's, in `marks`."""

    def __init__(self, marks):
        super().__init__(length=50)
        self.marks = Path(marks)

    def observe(self):
        return np.float32([self.seed % 2**24, self.t])

    def pay(self, action):
        (self.marks / f"{os.getpid()}-{os.getsid(os.getppid())}").touch()
        time.sleep(0.002)
        return 1.0

    def info(self):
        files = [path.name for path in Path(__file__).with_name("package").glob("*")]
        return {"was_shipped": "runtime_resources" in __file__, "has_secrets": ".env" in files or not files}
'''


@pytest.fixture
def island():
    shutil.copy(USER / "toys.py", ".")
    try:
        made = Island()
    except OSError as error:
        pytest.skip(str(error))
    with contextlib.closing(made):
        yield made


def finished(process, status=0):
    output = process.communicate(timeout=180)[0]
    assert process.returncode == status, output
    return output


def lines(folder="run"):
    file = Path(folder, "metrics.jsonl")
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def summary():
    return json.loads(Path("run/summary.json").read_text())


def test_a_local_ray_trains_a_memory_holds_the_pace_and_leaves_nothing_behind(island):
    """With no memory it scores 0.35, which is chance over these 20 episodes."""
    shutil.copy(USER / "controls.py", ".")
    Path("short.py").write_text(
        "from controls import Cue\nfrom rltrain.replay import views\n"
        "views.LENGTH = views._TRANSITIONS_PER_SEQUENCE = 4\n"
    )
    overrides = (
        "agent=auto network.memory=gru env.id=short:Cue sampler=ray sampler.num_envs=3 sampler.num_workers=1 "
        "agent.lr=3e-3 agent.polyak=0.3 buffer.n_step=1 buffer.capacity=1200 trainer.total_steps=1200 "
        "trainer.batch_size=64 sampler.weights_every_updates=5 trainer.log_every=200 trainer.eval_every=null "
        "trainer.eval_episodes=20"
    )
    assert "Warning" not in finished(island.rltrain(*tiny(overrides.split()), "hydra.run.dir=run"))
    result, last = summary(), lines()[-1]
    assert (result["eval_return"], result["env_steps"], result["updates"]) == (1, 1200, (1200 - 40) // 4)
    # The actor too has the new weights, and carries its memory from step to step.
    assert last["train/return"] > 0.75
    assert last["ray/policy_lag"] > 0
    assert 0 <= last["ray/queue_depth"] <= 2
    assert last["ray/actor_0/steps_per_second"] > 0
    wait_for(lambda: not island.processes(), 20)


@pytest.mark.slow
def test_actors_record_costs_and_take_greedy_turns(island):
    shutil.copy(USER / "ovens.py", ".")
    overrides = (
        "agent=auto env.id=ovens:Oven +limits.heat.per_step=0.3 sampler=ray sampler.num_workers=1 agent.lr=0.01 "
        "agent.gamma=0.5 trainer.total_steps=1600 trainer.batch_size=64 buffer.capacity=2000 trainer.eval_every=null "
        "sampler.weights_every_updates=5 trainer.verdict_steps=1000"
    )
    finished(island.rltrain(*tiny(overrides.split()), "hydra.run.dir=run"))
    assert 0.1 < summary()["limits"]["heat"]["value"] < 0.3
    assert "limits/heat/greedy_value" in lines()[-1]


@pytest.mark.slow
def test_actors_are_replaced_by_ones_with_history_once_the_warm_up_shows_dead_time(island):
    shutil.copy(USER / "dead_time.py", ".")
    overrides = (
        "agent=auto env=gym env.id=dead_time:Pipe sampler=ray sampler.num_workers=1 trainer.learning_starts=600 "
        "buffer.capacity=800 trainer.total_steps=800 trainer.eval_every=null"
    )
    assert "the inputs gain the last 3 actions" in finished(
        island.rltrain(*tiny(overrides.split()), "hydra.run.dir=run")
    )
    assert (summary()["env_steps"], summary()["updates"]) == (800, 50)


def test_each_actor_explores_at_its_own_rate():
    from rltrain.distributed.source import spread_exploration

    rates = [spread_exploration({"epsilon": 0.5, "lr": 0.1}, 2, actor, 3) for actor in range(3)]
    assert rates == [{"epsilon": epsilon, "lr": 0.1} for epsilon in (0.5, 0.25, 0.125)]


@pytest.mark.slow
def test_a_cluster_loses_a_node_with_its_actor_and_resumes(island, rltrain):
    Path("tracer.py").write_text(TRACER)
    (marks := Path("marks").absolute()).mkdir()

    def actors():
        """The node of each. An actor that outlives its node for a step leaves a second mark."""
        return dict(map(int, mark.name.split("-")) for mark in marks.iterdir())

    Path("random.py").touch()
    Path("package").mkdir()
    for name in ("__init__.py", ".env"):
        Path("package", name).touch()
    island.head("--num-cpus=1")
    second = island.node(f"--address={HEAD}", "--num-cpus=1")
    overrides = (
        f"env.id=tracer:Tracer +env.kwargs.marks={marks} env.frame_stack=2 buffer.n_step=3 agent.gamma=1 "
        f"buffer.capacity=40000 sampler=ray sampler.address={HEAD} sampler.num_workers=2 sampler.steps_per_collect=7 "
        "trainer.total_steps=1e6 trainer.eval_every=1e6 trainer.updates_per_step=0.02 agent.lr=1e-9"
    )
    run = island.rltrain(*tiny(overrides.split()), "hydra.run.dir=run")

    def wait_for_steps_of(count):
        wait_for(lambda: len(actors()) == count or run.poll() is not None)
        seen = len(lines())
        wait_for(lambda: len(lines()) > seen + 3 or run.poll() is not None)
        assert run.poll() is None, run.communicate()[0]

    wait_for_steps_of(2)
    # As on another machine, new actors can now import only what was shipped.
    Path("tracer.py").unlink()
    os.killpg(second.pid, signal.SIGKILL)
    island.node(f"--address={HEAD}", "--num-cpus=1")
    wait_for_steps_of(3)
    run.send_signal(signal.SIGTERM)
    assert finished(run, 143).count("Replacing it") == 1
    assert [lines()[-1][tag] for tag in ("ray/actors_replaced", "info/was_shipped", "info/has_secrets")] == [1, 1, 0]

    Path("tracer.py").write_text(TRACER)
    goal = summary()["env_steps"] + 300
    assert "to or from ray" in rltrain("resume", "run", "sampler=inline").err
    run = island.rltrain("resume", "run", "sampler.num_workers=1")
    wait_for(lambda: lines()[-1]["step"] > goal or run.poll() is not None)
    run.send_signal(signal.SIGINT)
    assert "not exact" in finished(run, 130)
    assert summary()["resume_exact"] is False

    state = Checkpoints(Path("run")).load_latest()["training"]["buffer"]
    buffer = ReplayBuffer(spaces.Box(0, 1, (2, 2)), spaces.Discrete(2), 40_000, PerConfig(), 0, 2, 3, 1, 2)
    buffer.load_state_dict(state)
    assert len(buffer) == summary()["env_steps"]
    buffer.update_priorities(np.arange(40_000), np.ones(40_000))
    batch = buffer.sample(100_000)
    frames, steps = np.concatenate([batch.states, batch.next_states], axis=1), batch.rewards.numpy()[:, 0]
    assert (frames[..., 0] == frames[:, :1, 0]).all()
    assert (frames[:, 1, 1] - frames[:, 0, 1] == (frames[:, 1, 1] > 0)).all()
    assert (frames[:, 3, 1] - frames[:, 1, 1] == steps).all()
    is_cut = (steps < 3) & (frames[:, 3, 1] < 50)
    assert is_cut.any()
    assert not batch.dones.numpy()[is_cut].any()


@pytest.mark.slow
def test_a_sweep_outlives_a_failure_a_dead_worker_and_ctrl_c(island, rltrain):
    Path("hold").touch()
    grid = tiny(["env.id=toys:Fragile", "+env.kwargs.way=raise,sound", "seed=0", "trainer.checkpoint_every=20"])
    sweep = island.rltrain("-m", "hydra/launcher=ray", "hydra.launcher.num_cpus=0.5", *grid, "hydra.sweep.dir=sweep")
    (held,) = wait_for(lambda: list(Path().glob("held-*")))
    os.kill(int(held.name.removeprefix("held-")), signal.SIGKILL)
    wait_for(lambda: len(list(Path().glob("held-*"))) == 2 and field("status")["way-raise"] == "failed")
    assert any("[way-sound] running at step" in line for line in sweep.stdout)
    os.killpg(sweep.pid, signal.SIGINT)
    finished(sweep, 130)
    assert field("status") == {"way-raise": "failed", "way-sound": "interrupted"}
    Path("hold").unlink()
    assert "Starting Ray" in finished(island.rltrain("resume", "sweep"), 1)
    assert field("status")["way-sound"] == "finished"
    assert Path("sweep/way-sound/train.log").read_text().count("Resuming from") == 2
    assert json.loads(rltrain("report", "sweep", "--json").out)["groups"][0]["n"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("env.id=toys:Fragile +env.kwargs.way=raise", "Actor 0 (envs 0 to 1): Env 0 failed at step 60"),
        ("env.id=toys:Fragile +env.kwargs.way=crash", "3 times with no step in between"),
        ("env.id=shifty:Shifty", "spec_hash has changed"),
    ],
)
def test_an_actors_failure_names_its_cause(island, overrides, message):
    Path("shifty.py").write_text(
        "import sys, toys\nclass Shifty(toys.Toy):\n"
        "    action_space = toys.spaces.Discrete(2 + ('worker' in sys.argv[0]))\n"
    )
    run = island.rltrain(*tiny([*overrides.split(), "sampler=ray", "sampler.num_workers=1"]), "hydra.run.dir=run")
    assert message in finished(run, 1)
    assert summary()["status"] == "failed"


@pytest.mark.slow
def test_an_actors_restarts_are_shown_and_the_learner_saves_before_it_fails(island):
    overrides = (
        "env.id=toys:Fragile +env.kwargs.way=raise sampler=ray sampler.max_restarts=2 sampler.steps_per_collect=4"
    )
    output = finished(island.rltrain(*tiny(overrides.split()), "sampler.num_workers=1", "hydra.run.dir=run"), 1)
    assert "restart 2 of 2" in output
    assert summary()["checkpoint_step"] == summary()["env_steps"] > 60


@pytest.mark.slow
def test_a_cluster_gets_ignored_files_a_renamed_package_and_relative_paths(island):
    Path("first").mkdir()
    Path("first/.gitignore").write_text("*.txt")
    for level in ("first/inner.txt", "outer.txt"):
        Path(level).write_text("2")
    Path("first/__init__.py").write_text(
        "import pathlib, sys, toys\ndef make():\n"
        "    assert ('runtime_resources' in __file__) == ('worker' in sys.argv[0])\n"
        "    files = pathlib.Path(__file__).with_name('inner.txt'), pathlib.Path('outer.txt')\n"
        "    return toys.Toy(length=sum(int(file.read_text()) for file in files))\n"
    )
    island.head("--num-cpus=1")
    for package, renamed in (("first", "second"), ("second", "third")):
        overrides = tiny([f"env.id={package}:make", "sampler=ray", f"sampler.address={HEAD}"])
        finished(island.rltrain(*overrides, f"hydra.run.dir=runs/{package}"))
        assert lines(f"runs/{package}")[0]["train/length"] == 4
        Path(package).rename(renamed)


@pytest.mark.slow
def test_a_package_too_large_to_ship_is_named_and_can_be_left_out(island, monkeypatch):
    Path("heavy").mkdir()
    Path("heavy/__init__.py").touch()
    Path("heavy/data").write_bytes(os.urandom(5_000_000))
    island.head("--num-cpus=1")
    monkeypatch.setenv("RAY_max_grpc_message_size", "4000000")
    overrides = [*tiny(["sampler=ray", f"sampler.address={HEAD}"]), "hydra.run.dir=run"]
    output = finished(island.rltrain(*overrides), 1)
    assert "could not ship heavy, toys.py. List what the nodes do not need in ./.rayignore." in output
    assert "exceeds the maximum size" in output
    Path(".rayignore").write_text("heavy/data")
    finished(island.rltrain(*overrides))


def test_a_dead_heads_address_is_refused(island):
    (island.home / "ray").mkdir()
    (island.home / "ray/ray_current_cluster").write_text("127.0.0.1:6390")
    output = finished(island.rltrain("sampler=ray", "sampler.address=auto", "hydra.run.dir=run"), 1)
    assert "sampler.address: Ray could not be reached: ConnectionRefusedError" in output
    assert not Path("run").exists()


@pytest.mark.slow
def test_actors_keep_a_limit_on_the_actions_change(island):
    """The plant fails the run if an action moves too fast, and pays the share of the limit that it used."""
    for name in ("valves.py", "dead_time.py"):
        shutil.copy(USER / name, ".")
    overrides = (
        "agent=auto env=gym env.id=valves:Valves env.max_action_change=[0.1,7] sampler=ray sampler.num_workers=1"
    )
    finished(island.rltrain(*tiny([*overrides.split(), "trainer.compile=eager"]), "hydra.run.dir=run"))
    assert summary()["env_steps"] == 240 and lines()[-1]["train/return"] > 0

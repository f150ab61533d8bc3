"""What a command leaves unimported, and what it still does at exit."""

import subprocess
import sys
from pathlib import Path

import pytest
from omegaconf import OmegaConf
from support import tiny

from rltrain.storage.config_text import as_yaml, read_yaml

NEVER = {"torch._dynamo", "sympy", "scipy.linalg", "numba.np.arraymath", "tensorboard.summary", "jinja2", "rich", "PIL"}

PLANT = """
import atexit
from gymnasium.envs.classic_control import CartPoleEnv

class Plant(CartPoleEnv):
    notes = open("notes.txt", "w")

    def close(self):
        self.notes.write("close ")

atexit.register(lambda: Plant.notes.write("exit"))
"""


def imported_by(*arguments):
    # `-X importtime` would miss what `importlib.import_module` loads.
    program = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import rltrain.__main__"
    result = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return set(result.stdout.splitlines()[-1].split())


def test_a_warm_run_and_its_evaluation_import_only_what_they_use_and_end_in_order(train):
    Path("own_plant.py").write_text(PLANT)
    settings = ["env.id=own_plant:Plant", "agent=dqn", "logger=tensorboard", "trainer.total_steps=60"]
    # This fills Numba's cache.
    train("env.id=CartPole-v1", *settings[1:], "trainer.compile=eager")
    training = imported_by(*tiny(settings), "hydra.run.dir=run")
    assert training & {"numba", "hydra", *NEVER} == {"numba", "hydra"}
    assert Path("notes.txt").read_text().endswith("close exit")
    assert imported_by("eval", "run") & {"torch", "numba", "hydra", "omegaconf", *NEVER} == {"torch"}
    assert Path("notes.txt").read_text().endswith("close exit")


@pytest.mark.parametrize("command", ["env=pendulum", "resume", "eval", "report", "record", "export"])
def test_help_imports_no_torch(command):
    assert not imported_by(command, "--help") & {"torch", "numba"}


def test_a_stored_config_reads_as_in_omegaconf():
    values = ["1e-3", 1e-7, 1e30, "2025-01-01", "yes", "null", "", "${oc.env:KEY}", Path("a/b"), (1, 2), {3: None}, "é"]
    typed = "typed: [1e-3, 1E5, -2.5e3, 1_0e1, .5, 1e, e5, 2025-01-01, 1_000, 0x1F, .inf, on, 1e-3x]\n"
    (file := Path("config.yaml")).write_text(as_yaml({"stored": values}) + typed, "utf-8-sig")
    assert repr(read_yaml(file)) == repr(OmegaConf.to_container(OmegaConf.load(file)))
    file.write_text("seed: 0\nseed: 1")
    with pytest.raises(Exception, match="duplicate key seed"):
        read_yaml(file)

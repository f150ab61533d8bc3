import functools
import logging
import os
import signal
import sys
from pathlib import Path

import hydra
import pytest
import toys
from jupyter_client.manager import run_kernel
from support import USER, tiny

import rltrain as package
from rltrain.inspection.script import code_digest

BRIEF = tiny(["trainer.total_steps=48", "trainer.compile=eager"])


def surroundings():
    loggers = [(log.level, log.propagate, list(log.handlers)) for log in map(logging.getLogger, ("", "rltrain"))]
    return loggers, list(sys.path), list(sys.argv), [signal.getsignal(number) for number in signal.valid_signals()]


def test_it_gives_the_commands_weights_and_leaves_all_as_it_was(trained):
    before = surroundings()
    runs = [package.train(*BRIEF, env=env) for env in (lambda: toys.Match(), toys.Match)]
    assert surroundings() == before
    assert [run.summary["weights_sha256"] for run in runs] == [trained("env.id=toys:Match", *BRIEF).weights] * 2
    assert (runs[0].dir != runs[1].dir, runs[0].policy.act([1, 0]) in (0, 1)) == (True, True)


def test_it_raises_ordinary_exceptions_and_saves_on_ctrl_c():
    with pytest.raises(ValueError, match=r"agent\.lr: must be"):
        package.train("agent.lr=-1")
    with pytest.raises(package.RltrainError, match="the gears jammed"):
        package.train(*BRIEF, env=lambda: toys.Faulty("raise", arm_after=9))

    class Interrupted(toys.Toy):
        def pay(self, action):
            if self.t == 2 and not Path("sent").exists():
                Path("sent").touch()
                signal.raise_signal(signal.SIGINT)
            return 1.0

    with pytest.raises(KeyboardInterrupt):
        package.train(*BRIEF, env=Interrupted, run_dir="mes résultats")
    assert package.train(*BRIEF, env=Interrupted, run_dir="mes résultats").summary["provenance"]["resumes"]


CELL = """
import rltrain, toys, torch

class Mine(toys.Match):
    pass

class Net(torch.nn.Linear):
    def __init__(self, space):
        super().__init__(2, 4)

run = rltrain.train(*{words}, env=Mine)
print("RESULT", run.summary["status"], run.policy.act([1, 0]) in (0, 1))
"""


def test_it_runs_in_a_jupyter_kernel_with_classes_from_a_cell(tmp_path):
    words = tiny(
        [
            "network._target_=__main__.Net",
            "network.hidden=null",
            "sampler=processes",
            "sampler.num_workers=1",
            "trainer.eval_episodes=0",
            "trainer.total_steps=48",
            "trainer.compile=eager",
        ]
    )
    said = []
    with run_kernel(
        env=os.environ | {"PYTHONPATH": str(USER), "IPYTHONDIR": str(tmp_path)}, startup_timeout=120
    ) as kernel:
        reply = kernel.execute_interactive(
            CELL.format(words=words), output_hook=lambda m: said.append(m["content"].get("text", ""))
        )
    assert reply["content"]["status"] == "ok", reply["content"]
    assert "RESULT finished True" in "".join(said)
    assert "Warning" not in "".join(said)


def test_a_program_that_uses_hydra_keeps_its_own():
    Path("own").mkdir()
    Path("own/mine.yaml").write_text("size: 3")
    with hydra.initialize_config_dir(str(Path("own").absolute()), version_base=None):
        assert package.train(*BRIEF).summary["status"] == "finished"
        assert hydra.compose("mine") == {"size": 3}


def test_a_finished_run_is_not_returned_for_a_network_that_has_been_redefined(monkeypatch):
    def train(width):
        cell = f"import torch\nclass Net(torch.nn.Linear):\n  def __init__(self, space): super().__init__(4, {width})"
        exec(cell, names := {"__name__": "__main__"})
        monkeypatch.setattr(sys.modules["__main__"], "Net", names["Net"], raising=False)
        words = [
            "network._target_=__main__.Net",
            "network.hidden=null",
            "trainer.total_steps=2",
            "trainer.compile=eager",
        ]
        return package.train(*tiny(words), run_dir="run").summary

    assert train(3) == train(3)
    with pytest.raises(package.RltrainError, match="Net has changed since the run"):
        train(5)


def test_factories_of_one_name_are_told_apart():
    Path("configs/experiment").mkdir(parents=True)
    Path("configs/experiment/seeded.yaml").write_text("# @package _global_\nseed: 3")
    words = [*tiny(["trainer.total_steps=2", "trainer.compile=eager"]), "+experiment=seeded", "--config-dir", "configs"]
    assert package.train(*words, env=functools.partial(toys.Toy, 3), run_dir="run").summary["eval_return"] == 3
    with pytest.raises(package.RltrainError, match=r"env\.id: "):
        package.train(*words, env=functools.partial(toys.Toy, 7), run_dir="run")


def test_the_code_of_a_class_in_a_script_takes_in_its_helpers():
    script = "SIGN = {}\ndef shaped(x): return {} * SIGN\nclass Mine:\n    def pay(self): return shaped(1)\nseed = {}"
    texts = []
    for number, values in enumerate([(1, "x", 0), (1, "x", 1), (-1, "x", 0), (1, "-x", 0)]):
        (file := Path(f"script{number}.py").absolute()).write_text(script.format(*values))
        exec(compile(file.read_text(), file, "exec"), names := {"__name__": "script"})
        texts.append(code_digest(names["Mine"]))
    assert [text == texts[0] for text in texts] == [True, True, False, False]

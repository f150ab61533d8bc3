import importlib.metadata
import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from support import composed, tiny

from rltrain.config import CONF

EAGER = "trainer.compile=eager"
BRIEF = f"{EAGER} trainer.total_steps=44"


def options(group):
    return sorted(str(path.relative_to(CONF / group).with_suffix("")) for path in (CONF / group).rglob("*.yaml"))


def test_the_bare_command_solves_cartpole(rltrain):
    result = rltrain()
    (folder,) = Path("outputs").iterdir()
    summary = json.loads((folder / "summary.json").read_text())
    assert (result.status, result.err, summary["status"]) == (0, "", "finished")
    assert summary["eval_return"] >= 475
    assert "Tuned settings: dqn/cartpole" in result.out
    assert f"tensorboard --logdir {folder}" in result.out


def test_the_version_is_rltrains_own(rltrain):
    expected = f"rltrain {importlib.metadata.version('rltrain')}\n"
    assert rltrain("--version").out == rltrain("-m", "--version").out == expected


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        ("agent=crossq env=pendulum network.layer_norm=true", "network.layer_norm"),
        ("agent=rainbow agent.noisy=false agent.noisy_sigma=0.1", "agent.noisy_sigma"),
        ("trainer.tf32=true", "trainer.tf32"),
    ],
)
def test_an_idle_key_is_named(train, overrides, key):
    run = train(overrides, "trainer.total_steps=2 trainer.compile=eager")
    assert run.status == 0
    assert f"{key} has no effect" in run.err


def test_help_fits_a_screen_names_every_option_and_imports_no_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "rltrain", "--help"], capture_output=True, text=True
    )
    lines = result.stdout.splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 80
    for group in ("env", "agent", "sampler", "network", "logger"):
        assert set(options(group)) <= set(result.stdout.split() + result.stdout.replace(";", " ").split())
    assert "torch" not in result.stderr


@pytest.mark.parametrize("name", [name for name in options("tuned") if name != "none"])
def test_tuned_settings_are_valid(name):
    agent, env = name.split("/")
    tuned = yaml.safe_load((CONF / f"tuned/{name}.yaml").read_text())
    assert tuned["trainer"].items() <= composed(f"agent={agent}", f"env={env}").to_dict()["trainer"].items()
    # It would reach LAP too.
    assert tuned.get("buffer", {}).get("per", {}).keys() <= {"normalize"}


@pytest.mark.parametrize(
    ("choice", "alpha"),
    [
        ("buffer=per", 0.2),
        ("buffer=lap", 0.4),
        ("tuned=none", 0.5),
        ("tuned=rainbow/lunarlander", 0.2),
        ("~tuned", 0.5),
    ],
)
def test_a_tuned_priority_exponent_applies_to_per_alone(choice, alpha):
    assert composed("agent=rainbow", "env=lunarlander", choice).buffer.get("per")["alpha"] == alpha


def test_tuned_priorities_do_not_leak_into_uniform_replay(train):
    run = train("env=mountaincar tuned=dqn/mountaincar buffer=uniform", BRIEF)
    assert (run.status, run.metrics[-1]["replay/beta"]) == (0, 0)


def test_an_env_id_implies_general_settings(rltrain):
    config = yaml.safe_load(rltrain("env.id=Acrobot-v1", "agent=dqn", "--cfg", "job", "seed=4").out)
    assert (config["trainer"]["stop_at_return"], config["network"]["hidden"], config["seed"]) == (None, None, 4)


def test_an_override_may_refer_to_its_neighbour_and_null_turns_the_logger_off(train):
    run = train("agent.epsilon_final=${.epsilon_start} logger=null", BRIEF)
    assert run.metrics[-1]["agent/epsilon"] == 1
    assert not list(run.folder.glob("events.*"))


def test_own_classes_are_one_override_away(train):
    Path("local_env.py").write_text("from toys import Toy\nclass Short(Toy):\n    pay = lambda self, action: 2.0\n")
    run = train(
        "env.id=local_env:Short sampler=processes sampler.num_workers=1",
        "network._target_=parts.Scaled network.hidden=null",
        "agent._target_=parts.Shy +agent.shyness=0.25 logger._target_=parts.Steps",
        "sampler._target_=parts.MarkedSampler.from_settings +sampler.mark=built",
        f"{BRIEF} trainer.eval_envs=0",
    )
    assert (run.summary["eval_return"], run.metrics[-1]["agent/epsilon"], Path("built").exists()) == (10, 0.25, True)
    assert json.loads((run.folder / "steps.json").read_text()) == [40, 44]
    assert train("env.id=toys:Toy-v0 logger=none", BRIEF).summary["eval_return"] == 5


@pytest.mark.parametrize("envs", [3, 8])
def test_updates_per_step_holds_for_any_number_of_envs(train, envs):
    summary = train(f"sampler.num_envs={envs} sampler.steps_per_collect=7 trainer.updates_per_step=0.1", EAGER).summary
    assert (summary["env_steps"], summary["updates"]) == (240, 20)


def test_eval_json_holds_nothing_else(train, rltrain):
    scores = json.loads(
        rltrain("eval", train("env.id=toys:Chatty", BRIEF).folder, "--episodes", 7, "--seed", 3, "--json").out
    )
    assert (scores["episodes"], scores["return_mean"], scores["return_std"]) == (7, 5, 0)


def test_a_config_as_people_save_it_gives_the_same_run(train, rltrain):
    Path("mes réglages/experiment").mkdir(parents=True)
    text = "\ufeff# 学习率, très bas\n# @package _global_\nagent:\n  lr: 3e-4\nbuffer:\n  per: {normalize: Batch, n_opts_final: 1e2}\n"
    Path("mes réglages/experiment/low.yaml").write_bytes(text.replace("\n", "\r\n").encode())
    overrides = tiny(["+experiment=low", "trainer.total_steps=0.8e2", EAGER, 'hydra.run.dir="été 1"'])
    assert rltrain("--config-path", "mes réglages", *overrides).status == 0
    clean = train(
        "agent.lr=0.0003 buffer.per.normalize=batch buffer.per.n_opts_final=1_00 trainer.total_steps=80", EAGER
    )
    assert json.loads(Path("été 1/summary.json").read_text())["weights_sha256"] == clean.weights
    assert Path("été 1/config.yaml").read_text() == (clean.folder / "config.yaml").read_text()


def test_a_sweeper_gets_each_score(rltrain):
    Path("scores.py").write_text(
        "from hydra.experimental.callback import Callback\n"
        "class Print(Callback):\n"
        "    def on_job_end(self, config, job_return, **_): print('score', job_return.return_value)\n"
    )
    result = rltrain(
        "-m",
        *tiny(["env.id=toys:Toy", "+env.kwargs.length=3,4", *BRIEF.split()]),
        "+hydra.callbacks.print._target_=scores.Print",
    )
    assert [line for line in result.out.splitlines() if line.startswith("score")] == ["score 3.0", "score 4.0"]

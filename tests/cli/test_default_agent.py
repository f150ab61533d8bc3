"""The agent is `auto` unless a config file or the command line names another."""

from pathlib import Path

import pytest
import yaml

from rltrain.config import CONF
from rltrain.storage.manifest import Manifest
from rltrain.sweeps.supervisor import Supervisor

FILES = {
    "env/plain": "env: {id: CartPole-v1}",
    "env/named": "defaults: [{override /agent: ppo}]\nenv: {id: CartPole-v1}",
    "env/extended": "defaults: [acrobot, {override /agent: ppo}]",
    "experiment/named": "defaults: [{override /agent: auto}]",
    "experiment/logs": "data: {source: logs.npz}",
}


@pytest.fixture(autouse=True)
def _users_files():
    for name, text in FILES.items():
        (file := Path(f"configs/{name}.yaml")).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"# @package _global_\n{text}")


def agent_of(config):
    return config["agent"]["_target_"].rpartition(".")[2]


@pytest.mark.parametrize(
    ("words", "agent", "env"),
    [
        ("", "DQN", "CartPole-v1"),
        ("env=acrobot agent=auto", "Auto", "Acrobot-v1"),
        ("env.id=CartPole-v1", "Auto", "CartPole-v1"),
        ("data.source=logs.npz", "Auto", None),
        ("-cd configs env=plain", "Auto", "CartPole-v1"),
        ("-cd configs env=named agent=iqn", "IQN", "CartPole-v1"),
        ("-cd configs env=extended", "PPO", "Acrobot-v1"),
        ("-cd configs +experiment=named", "Auto", "CartPole-v1"),
        ("-cd configs +experiment=logs", "Auto", None),
    ],
)
def test_which_agent_a_command_gets(rltrain, words, agent, env):
    config = yaml.safe_load(rltrain(*words.split(), "--cfg", "job").out)
    assert (agent_of(config), config["env"]["id"]) == (agent, env)


def test_a_subclass_is_told_which_agent_has_its_settings(rltrain):
    Path("careful.py").write_text("from rltrain.agents import DQN\nclass Careful(DQN): pass")
    result = rltrain("env.id=CartPole-v1", "agent._target_=careful.Careful")
    assert result.err == "Error: agent: Careful needs the settings of DQN. Add agent=dqn.\n"


def test_exactly_the_envs_with_a_dqn_preset_name_dqn():
    naming = {file.name for file in CONF.glob("env/*.yaml") if "override /agent: dqn" in file.read_text()}
    assert naming == {file.name for file in CONF.glob("tuned/dqn/*.yaml")}


@pytest.mark.parametrize(
    ("words", "agents"),
    [
        ("env=acrobot,pendulum", ["DQN", "Auto"]),
        ("env=acrobot,pendulum agent=ppo", ["PPO", "PPO"]),
        ("env=pendulum,gym env.id=Pendulum-v1 seed=0 agent.hold_steps=1", ["Auto"]),
    ],
)
def test_each_job_of_a_sweep_gets_the_agent_that_it_would_get_alone(rltrain, monkeypatch, words, agents):
    monkeypatch.setattr(Supervisor, "run", lambda _, jobs, announce: {})
    result = rltrain("-m", *words.split(), "hydra.sweep.dir=sweep")
    assert [agent_of(job.config) for job in Manifest(Path("sweep")).jobs.values()] == agents, result.err

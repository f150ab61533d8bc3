import importlib.util
from pathlib import Path

import pytest
from support import composed

from rltrain.config.composed import overridden
from rltrain.config.parsing import parse
from rltrain.system.shell import quote
from rltrain.training.loop import Trainer
from rltrain.utils.errors import SettingError

BAD_SETTINGS = {
    "agent.lr=nan": "agent.lr: must be a finite number",
    "agent.lr=fast": "agent.lr: must be a finite number",
    "agent.double=maybe": "agent.double: must be true or false",
    "seed=-1": "seed: must be a whole number",
    "trainer.total_steps=1.5": "trainer.total_steps: must be a whole number",
    "trainer.learning_starts=auto": "trainer.learning_starts: must be a number for DQN",
    "trainer.compile=sometimes": "trainer.compile: must be",
    "network.hidden=64": "network.hidden: must be a list",
    "network.hidden=[64,0]": "network.hidden: must be a list with each item",
    "buffer.per.alpha=-1": "buffer.per.alpha: must be",
    "buffer.per.normalize=most": "buffer.per.normalize: must be one of all, batch",
    "+agent.gama=0.9": "agent.gama: rltrain.agents.DQN has no such setting. Did you mean gamma?",
    "+buffer.per.beta=1": "buffer.per.beta: rltrain.PerConfig has no such setting",
    "+buffer.gamma=0.5": "buffer.gamma: is not a setting",
    "sampler.num_workers=2": "sampler.num_workers: is unused",
    "device=gpu": "device: must be auto, cpu, cuda or cuda:N",
    "logger._target_=toys.Toy": "logger._target_: toys.Toy is not a class with a log method",
}
REFUSALS = {
    "agent.gamma=1.5": "agent.gamma: must be a finite number of at least 0 and at most 1, not 1.5",
    "network.hidden=64,64": f"For a list, write {quote('network.hidden=[64,64]')}",
    "network=nature": "network.kind: nature needs images",
    "buffer.capacity=1e12": "buffer.capacity: this replay needs 51,000.0 GB of memory",
    "buffer.capacity=3": "buffer.capacity: must be at least num_envs * n_step",
    "agent.gama=0.9": "agent.gama: there is no such key. Did you mean agent.gamma?",
    "lr=0.1": "Did you mean agent.lr?",
    "+sead=1": "sead: nothing uses this key. Did you mean seed?",
    "buffer=uniform buffer.per.alpha=0.5": "It belongs to buffer=lap, buffer=per",
    "buffer=uniform +buffer.per.alpha=0.5": "buffer.per: is unused",
    "sampler=ray agent=ppo": "PPO must act with its newest weights",
    "sampler=ray sampler.num_workers=9": "Add sampler.num_envs=9",
    "sampler=ray env=pendulum agent=sac sampler.exploration_spread=7": "sampler.exploration_spread: is unused",
    "agent=ppo buffer=per": "buffer: this agent uses no replay",
    "agent=ppo buffer.n_step=3": "buffer.n_step: is unused by the options chosen",
    "agent=ppo trainer.updates_per_step=1": "trainer.updates_per_step: is a replay setting",
    "buffer=rollout env=gym env.id=CartPole-v1": "buffer: this agent learns from replay",
    "agent=dqm": "agent: there is no option dqm. Did you mean dqn?",
    "network=null": "network: there is no option null. Options: auto,",
    "env=": "env: needs an option",
    "agent.lr=${oops}": "agent.lr: Interpolation key 'oops' not found",
    "env=CartPole-v1": "write env.id=CartPole-v1",
    "tuned=dqn/cartpol": "Did you mean dqn/cartpole?",
    "~env.id env._target_=toys.Toy": "env.id: toys.Toy would train with CartPole's settings and early stop",
    "env=gym": "env.id: is not set",
    "env.id=Cartpole-v1": "Did you mean CartPole-v1?",
    "env.id=toys:Toi": "toys has no Toi. Did you mean Toy?",
    "env.id=nowhere:Env": "there is no module nowhere",
    "env.id=toys:Toy +env.kwargs.lenght=3": "unexpected keyword argument 'lenght'",
    "env.kwargs.length=3": "Write: +env.kwargs.length=3",
    "hydra.run.dir=résultats": "Write: " + quote('hydra.run.dir="résultats"'),
    "agent=sac": "SAC cannot act in Discrete(2). These can: auto, dqn, iqn, ppo, rainbow.",
    "env=pendulum agent=dqn": "These can: auto, crossq, ppo, sac, td3.",
    "agent=td3 env.id=toys:Spaces +env.kwargs.actions=unbounded": "Add env.action_bounds=[-1,1]",
    "env.id=toys:Spaces +env.kwargs.actions=text": "The action space Text(1, 4",
    "env.id=toys:Spaces +env.kwargs.observations=text": "The observation space Text is not supported",
    "device=cuda:99": "device: cuda:99 is not there",
    "network._target_=parts.Scaled network.hidden=[8]": "network.hidden: parts.Scaled has no such setting",
    "network._target_=parts.Steps": "network._target_: must be a subclass of torch",
    "trainer.init_from=nowhere": "trainer.init_from: There is no checkpoint",
    "trainer.total_steps=1,000": "Write: trainer.total_steps=1_000",
    "-m seed=range(0,5,0)": "seed: a range's step cannot be 0",
    "resum": "Did you mean resume?",
    "resume nowhere": "nowhere is not a run's folder",
    "eval . --episodes 0": "--episodes: must be a whole number of at least 1",
}


def test_parsing_names_a_bad_setting():
    stored = composed().to_dict()
    for override, message in BAD_SETTINGS.items():
        with pytest.raises(SettingError) as refusal:
            parse(overridden(stored, [override]))
        assert message in str(refusal.value)


@pytest.mark.parametrize(("arguments", "message"), REFUSALS.items(), ids=list(REFUSALS))
def test_a_refusal_is_one_line_and_leaves_nothing(rltrain, monkeypatch, arguments, message):
    # So that a case that is no longer refused fails at once.
    monkeypatch.setattr(Trainer, "train", lambda *_: pytest.fail("it trains"))
    result = rltrain(*arguments.split())
    assert message in result.err
    assert (result.status, len(result.err.splitlines())) == (1, 1)
    assert not list(Path().glob("outputs/*"))


@pytest.mark.parametrize(
    ("env", "extra"), [("lunarlander", "box2d"), ("mujoco", "mujoco"), ("atari", "atari"), ("minatar", "minatar")]
)
def test_a_missing_extra_gives_the_install_command(rltrain, monkeypatch, env, extra):
    find_spec, hidden = importlib.util.find_spec, {"Box2D", "mujoco", "ale_py", "minatar"}
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name in hidden else find_spec(name, *rest)
    )
    assert f'-m pip install "rltrain[{extra}]"' in rltrain(f"env={env}").err


@pytest.mark.parametrize("override", ["env.id=broken:Env", "network._target_=broken.Net"])
def test_a_module_whose_own_import_fails_is_shown_by_file_and_line(rltrain, override):
    Path("broken.py").write_text("import os\nimport not_installed\n")
    error = rltrain(override).err
    assert "No module named 'not_installed'" in error
    assert "broken.py, line 2" in error


def test_a_folder_with_someone_elses_config_is_not_overwritten(rltrain):
    Path("config.yaml").write_text("mine: true\n")
    assert "is no run's" in rltrain("hydra.run.dir=.").err
    assert "Hydra would ignore it" in rltrain("--config-dir", ".").err
    assert Path("config.yaml").read_text() == "mine: true\n"

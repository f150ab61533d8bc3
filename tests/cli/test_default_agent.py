from pathlib import Path

import pytest
import yaml

SHORT = ["trainer.total_steps=30", "trainer.eval_episodes=1", "trainer.compile=eager", "network.hidden=[4]"]


def agent_of(result):
    return yaml.safe_load(result.out)["agent"]["_target_"].rpartition(".")[2]


@pytest.mark.parametrize(
    ("words", "agent"),
    [
        ("", "DQN"),
        ("env=acrobot", "DQN"),
        ("env=acrobot agent=auto", "Auto"),
        ("env=pendulum", "Auto"),
        ("env.id=CartPole-v1 agent.lr=1e-3 buffer.per.normalize=all", "Auto"),
        ("env.id=CartPole-v1 agent.epsilon_final=0.1", "DQN"),
        ("env.id=CartPole-v1 tuned=dqn/cartpole", "DQN"),
        ("env.id=CartPole-v1 agent._target_=parts.Shy", "Shy"),
        ("-cd configs +experiment=dueling", "DQN"),
        ("-cd configs +experiment=named", "Auto"),
    ],
)
def test_who_gets_dqn(rltrain, words, agent):
    Path("configs/experiment").mkdir(parents=True)
    header = "# @package _global_\n"
    Path("configs/experiment/dueling.yaml").write_text(
        header + "defaults: [{override /env: gym}]\nagent: {dueling: true}"
    )
    Path("configs/experiment/named.yaml").write_text(header + "defaults: [{override /agent: auto}]")
    assert agent_of(rltrain(*words.split(), "--cfg", "job")) == agent


def test_a_folder_keeps_its_agent(rltrain):
    words = ["env.id=toys:Match", *SHORT]
    assert rltrain(*words, "hydra.run.dir=new").out.startswith("Training Auto on toys:Match")
    assert "already finished" in rltrain(*words, "hydra.run.dir=new").out
    rltrain(*words, "agent=dqn", "hydra.run.dir=old")
    assert "already finished" in rltrain(*words, "hydra.run.dir=old").out
    rltrain("-m", *words, "agent=dqn", "hydra.sweep.dir=sweep")
    assert "Jobs: 1, of which 1 have finished" in rltrain("-m", *words, "hydra.sweep.dir=sweep").out


def test_dqn_is_kept_by_a_warm_start_an_interpolated_folder_and_a_sweeps_other_job(rltrain):
    words = ["env.id=toys:Match", *SHORT]
    rltrain(*words, "agent=dqn", "hydra.run.dir=runs/0")
    for word in ("trainer.init_from=runs/0", "hydra.run.dir=runs/${seed}"):
        assert agent_of(rltrain(*words, word, "--cfg", "job")) == "DQN"
    Path("configs/experiment").mkdir(parents=True)
    for name, text in {"old": "agent: {dueling: true}", "plain": "agent: {lr: 0.1}"}.items():
        Path(f"configs/experiment/{name}.yaml").write_text(f"# @package _global_\n{text}")
    rltrain("-cd", "configs", "-m", *words, "+experiment=plain,old", "hydra.sweep.dir=sweep")
    configs = [yaml.safe_load(file.read_text()) for file in Path("sweep").glob("*/config.yaml")]
    assert [config["agent"]["_target_"] for config in configs] == ["rltrain.agents.DQN"] * 2

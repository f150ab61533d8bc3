import warnings
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

minari = pytest.importorskip("minari")


@pytest.fixture(autouse=True)
def _own_root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "root"))


def created(name, observations, action_space=None, **columns):
    """As Minari's own users make one."""
    columns = {
        "actions": [0, 1],
        "rewards": [1.0, 2.0],
        "terminations": [False] * 2,
        "truncations": [False] * 2,
    } | columns
    episodes = [minari.data_collector.EpisodeBuffer(observations=np.float32(observations), **columns)]
    with warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers(
            name, episodes, observation_space=spaces.Box(-9, 9, (2,)), action_space=action_space or spaces.Discrete(2)
        )
    return f"data.source={name}"


def test_minari_opens_a_recording_whose_env_gives_the_same_steps(trained, rltrain):
    run = trained("agent=sac env=pendulum env.max_episode_steps=7 env.frame_stack=2")
    Path("rule.py").write_text("def act(observation):\n    return [2 * observation[1]]\n")
    result = rltrain("record", run.folder, "--episodes", 3, "--output", "root/mine/swing-v1", "--baseline", "rule:act")
    assert "3 episodes, with 21 steps" in result.out
    data = minari.load_dataset("mine/swing-v1")
    env = data.recover_environment()
    assert (data.total_steps, data.id, data.observation_space) == (21, "mine/swing-v1", env.observation_space)
    for episode in data:
        assert episode.actions[:, 0] == pytest.approx(2 * episode.observations[:-1, 1])
        env.reset()
        cosine, sine, speed = episode.observations[0]
        env.unwrapped.state = np.array([np.arctan2(sine, cosine), speed])
        steps = [env.step(action) for action in episode.actions]
        for column, recorded in enumerate(
            (episode.observations[1:], episode.rewards, episode.terminations, episode.truncations)
        ):
            assert np.array([step[column] for step in steps]) == pytest.approx(recorded, abs=1e-4)
    assert len({episode.observations.tobytes() for episode in data}) == 3
    assert "swing-v0" in rltrain("record", run.folder, "--episodes", 1, "--output", "root/swing").err
    assert "is there already" in rltrain("record", run.folder, "--episodes", 1, "--output", "root/mine/swing-v1").err


@pytest.mark.parametrize(
    "env",
    [
        "env.id=toys:Masked",
        "env.id=toys:Masked +env.kwargs.way=observation",
        "env.id=toys:Spaces +env.kwargs.observations=nested env.frame_stack=2",
        "env.id=goals:Line",
    ],
)
def test_nested_spaces_and_masks_come_through_a_recording(trained, rltrain, offline, env):
    run = trained(env)
    assert rltrain("record", run.folder, "--episodes", 4, "--output", "my logs", "--stochastic").status == 0
    Path("my logs").rename("logs")
    online = offline(None, env, "data.source=logs agent=auto trainer.total_steps=60")
    assert online.status == 0 and "mask" not in online.err
    alone = offline(None, "data.source=logs/data agent=bc")
    if "Masked" in env:
        # Two of five actions are legal.
        assert alone.summary["held_out"]["loss_actor"] < np.log(3)
    assert rltrain("eval", alone.folder, *(f"{word}" for word in env.split() if "frame_stack" not in word)).status == 0


def test_an_id_is_found_and_faults_are_named(offline):
    whole, env = [[0, 0], [1, 1], [2, 2]], "env.id=toys:Toy"
    assert offline(None, created("team/whole-v0", whole), env).status == 0
    assert "minari download absent-v0" in offline(None, "data.source=absent-v0").err
    assert "episode 0, step 2: 2 steps need 3 observations" in offline(None, created("short-v0", whole[:2])).err
    assert (
        "episode 0, step 0: it is flagged" in offline(None, created("early-v0", whole, terminations=[True, False])).err
    )
    assert (
        "Discrete(3) in the data, and Discrete(2) in the env"
        in offline(None, created("more-v0", whole, spaces.Discrete(3)), env).err
    )
    assert (
        "observation is Box(-9.0, 9.0, (2,), float32) in the data"
        in offline(None, "data.source=more-v0 env=cartpole").err
    )
    masks = {"action_mask": np.array([[1, 0], [1, 0], [1, 1]])}
    assert "step 1: the mask forbids the action 1" in offline(None, created("illegal-v0", whole, infos=masks)).err

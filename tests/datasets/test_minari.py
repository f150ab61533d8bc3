import importlib.util
import json
import warnings
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from rltrain.datasets.minari_format import check_can_store, id_for
from rltrain.specs.spaces import EnvSpec
from rltrain.utils.errors import SettingError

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
    run = trained(
        "agent=td3 trainer.total_steps=44 trainer.compile=eager env=pendulum env.max_episode_steps=7 env.frame_stack=2"
    )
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
    ("env", "agent"),
    [
        ("env.id=toys:Masked", "dqn"),
        ("env.id=toys:Masked +env.kwargs.way=observation", "dqn"),
        ("env.id=toys:Spaces +env.kwargs.observations=nested env.frame_stack=2", "dqn"),
        ("env.id=goals:Line", "auto"),
    ],
)
def test_nested_spaces_and_masks_come_through_a_recording(trained, rltrain, offline, env, agent):
    run = trained(env, "trainer.total_steps=2 trainer.eval_episodes=0 trainer.compile=eager")
    assert rltrain("record", run.folder, "--episodes", 4, "--output", "my logs", "--stochastic").status == 0
    Path("my logs").rename("logs")
    online = offline(None, env, f"data.source=logs agent={agent} trainer.total_steps=44 data.updates=2")
    assert online.status == 0 and "mask" not in online.err
    alone = offline(None, "data.source=logs/data agent=bc data.updates=2")
    if "Masked" in env:
        # Two of five actions are legal.
        assert alone.summary["held_out"]["loss_actor"] < np.log(3)
    assert rltrain("eval", alone.folder, *(f"{word}" for word in env.split() if "frame_stack" not in word)).status == 0


def test_an_id_is_found_and_faults_are_named(offline):
    whole, env = [[0, 0], [1, 1], [2, 2]], "env.id=toys:Toy"
    assert offline(None, created("team/whole-v0", whole), env).status == 0
    hint = offline(None, "data.source=absent-v0").err
    assert "minari download absent-v0" in hint
    assert ('pip install "minari[hf]"' in hint) == (importlib.util.find_spec("huggingface_hub") is None)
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


@pytest.mark.parametrize("is_lossy", [True, False])
def test_pictures_that_minari_stored_as_jpeg_are_called_lossy(offline, is_lossy):
    ends = {"terminations": [False] * 2, "truncations": [False, True]}
    pictures, space = np.zeros((3, 36, 36, 3), np.uint8), spaces.Box(0, 255, (36, 36, 3), np.uint8)
    episode = minari.data_collector.EpisodeBuffer(observations=pictures, actions=[0, 1], rewards=[0, 1], **ends)
    with warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers(
            "camera-v0", [episode], observation_space=space, action_space=spaces.Discrete(2), jpeg_encoding=is_lossy
        )
    run = offline(None, "agent=bc data.source=camera-v0 data.updates=1 trainer.batch_size=2 trainer.compile=eager")
    assert (run.status, "lossy JPEG" in run.err) == (0, is_lossy)


@pytest.mark.parametrize("key", ["m3/h", "/", ".", "", 7])
def test_spaces_that_minari_cannot_read_back_are_refused(key):
    box, choice = spaces.Box(0, 1, (1,)), spaces.Discrete(2, start=4)
    for spec in (EnvSpec(spaces.Dict({key: box}), choice), EnvSpec(box, spaces.Dict({key: choice}))):
        with pytest.raises(SettingError, match="Minari cannot store"):
            check_can_store(spec)
    parts = spaces.Tuple([box, choice, spaces.MultiBinary(3), spaces.MultiDiscrete([2, 3])])
    check_can_store(EnvSpec(spaces.Dict([("z °C", parts), ("a.b", box)]), parts))


@pytest.mark.parametrize("name", ["a/plant-v0", "data/plant-v0", "team/data/plant-v0", "-v0"])
def test_an_id_that_would_break_minaris_list_is_refused(tmp_path, name):
    with pytest.raises(SettingError, match="--output"):
        id_for(tmp_path / "root" / name)
    assert id_for(tmp_path / "root/ab/c/plant-v0") == "ab/c/plant-v0"


@pytest.mark.parametrize(
    "env", ["env.id=recorded:Made-v0", "env.id=recorded:Named-v0 +env.kwargs.token=${oc.env:PLANT_TOKEN}"]
)
def test_an_env_that_minari_must_not_rebuild_is_recorded_without_its_spec(train, rltrain, offline, monkeypatch, env):
    monkeypatch.setenv("PLANT_TOKEN", "opensesame")
    assert (
        rltrain(
            "record",
            train(env, "trainer.total_steps=2 trainer.compile=eager").folder,
            "--episodes",
            2,
            "--output",
            "root/team/plant-v0",
        ).status
        == 0
    )
    assert "env_spec" not in json.loads(Path("root/team/plant-v0/data/metadata.json").read_text())
    assert list(minari.list_local_datasets()) == ["team/plant-v0"]
    assert offline(None, "data.source=team/plant-v0 data.updates=1").status == 0

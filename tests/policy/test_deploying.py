import pickle
import shutil

import gymnasium as gym
import numpy as np
import pytest

from rltrain import load_policy
from rltrain.policy.loading import read_policy

STACKED = "env=pendulum agent=td3 env.frame_stack=3 env.max_episode_steps=9 env.wrappers=[rigs.Pays] trainer.compile=eager trainer.total_steps=60 trainer.eval_every=60"


def test_an_actor_keeps_its_own_episodes_frames(trained):
    policy = pickle.loads(pickle.dumps(load_policy(trained(STACKED).folder)))
    env = gym.wrappers.FrameStackObservation(gym.make("Pendulum-v1"), 3)
    stack, actor, other = env.reset(seed=0)[0], policy.start(), policy.start()
    for _ in range(5):
        other(np.zeros(3, np.float32))
        action = actor(stack[-1])
        assert action == policy.act(stack)
        stack = env.step(action)[0]


def test_a_policy_is_one_file_and_can_start_a_run(trained, train):
    run = trained(STACKED)
    shutil.copy(run.folder / "checkpoints/best.npz", "alone.npz")
    best = load_policy(run.folder, best=True)._model.sha256()
    shutil.rmtree(run.folder)
    assert load_policy("alone.npz").start()(np.zeros(3, np.float32)).shape == (1,)
    assert train(STACKED, "trainer.init_from=alone.npz trainer.total_steps=2").weights == best


def test_a_missing_key_is_named(trained):
    policy = load_policy(
        trained("env.id=rigs:Mission env.drop_keys=[mission] trainer.total_steps=2 trainer.compile=eager").folder
    )
    with pytest.raises(ValueError, match=r"observation\['state'\] is missing: the observation has the keys \['stat'\]"):
        policy.act({"stat": np.zeros(2)})


def test_loading_names_the_wrappers_that_the_policy_leaves_out(trained, caplog):
    folder = trained(STACKED).folder
    caplog.clear()
    load_policy(folder)
    assert "as in training: rigs.Pays." in caplog.text


def test_a_wrapper_inside_a_factory_counts_as_left_out(train):
    run = train("env.id=rigs:scaled env.wrappers=[rigs.Same] trainer.total_steps=2 trainer.compile=eager")
    assert read_policy(run.folder, best=False)["env"]["wrappers"] == ["TransformObservation", "rigs.Same"]

import json
import pickle
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnx
import pytest
import torch

from rltrain import load_policy
from rltrain.policy.greedy_module import _FixedMaxPool
from rltrain.policy.loading import read_policy

STACKED = "env=pendulum agent=td3 env.frame_stack=3 env.max_episode_steps=9 env.wrappers=[rigs.Pays]"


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
    policy = load_policy(trained("env.id=rigs:Mission env.drop_keys=[mission]").folder)
    with pytest.raises(ValueError, match=r"observation\['state'\] is missing: the observation has the keys \['stat'\]"):
        policy.act({"stat": np.zeros(2)})


@pytest.mark.parametrize("name", ["policy.onnx", "policy.pt2"])
def test_an_export_says_what_it_is_and_holds_no_path(trained, rltrain, name):
    opset = ["--opset", "17"] if name.endswith("onnx") else []
    result = rltrain("export", trained(STACKED).folder, "--output", name, *opset)
    assert "as in training: rigs.Pays, stacking 3 frames." in result.out
    assert "a NaN input gives" in result.out
    for path in (sys.prefix, Path(__file__).parents[2]):
        assert str(path).encode() not in Path(name).read_bytes()
    facts = dict.fromkeys(("env", "env_steps", "left_out", "action_space"), "")
    if opset:
        model = onnx.load(name)
        facts = {entry.key: entry.value for entry in model.metadata_props}
        assert model.opset_import[0].version == 17
    else:
        torch.export.load(name, extra_files=facts)
    assert (facts["env"], facts["env_steps"], json.loads(facts["action_space"])["Box"]["high"]) == (
        "Pendulum-v1",
        "240",
        2,
    )


def test_impala_exports(train, rltrain):
    run = train(
        "env.id=toys:Spaces +env.kwargs.observations=channels_first network=impala trainer.total_steps=2 trainer.compile=eager"
    )
    assert rltrain("export", run.folder, "--output", "policy.onnx").status == 0


@pytest.mark.parametrize("sides", [(2, 2), (11, 7), (12, 5)])
def test_exportable_pooling_is_torchs(sides):
    images = torch.randn(2, 3, *sides, generator=torch.Generator().manual_seed(0))
    assert _FixedMaxPool(6)(images).equal(torch.nn.AdaptiveMaxPool2d(6)(images))


def test_a_wrapper_inside_a_factory_counts_as_left_out(train):
    run = train("env.id=rigs:scaled env.wrappers=[rigs.Same] trainer.total_steps=2")
    assert read_policy(run.folder, best=False)["env"]["wrappers"] == ["TransformObservation", "rigs.Same"]

import functools
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from PIL import Image
from support import composed
from toys import ACTIONS, SPACES

from rltrain.base.errors import RltrainError
from rltrain.base.trees import leaves, tree_map
from rltrain.data.spaces import EnvSpec
from rltrain.policy import export
from rltrain.policy.loading import Policy
from rltrain.policy.models import build_model, describe_model


@pytest.fixture(scope="module", autouse=True)
def _one_table_of_onnx_operators():
    """torch spends most of a second on the same table in each export."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(functools.cache(ONNXRegistry.from_torchlib)))
        yield


def saved_policy(overrides, observations, actions, masks=False):
    spec, config = (
        EnvSpec(observations, actions),
        composed("tuned=none", "normalizer.observations=true", *overrides.split()),
    )
    torch.manual_seed(0)
    description = describe_model(config, spec, masks)
    model = build_model(description, spec, torch.device("cpu"))
    for name, moments in model.state["normalizer"].items():
        moments["scale"].fill_(3 if name != "returns" else 1)
    saved = description | {"weights": model.arrays(optimizers=False), "env_steps": 0, "progress": 1.0}
    return saved, Policy(saved, 0)


@pytest.mark.parametrize(
    ("overrides", "observations", "actions"),
    [
        ("agent=dqn agent.dueling=true normalizer.signed_log=true", "matrix", "discrete"),
        ("agent=rainbow", "nested", "discrete"),
        ("agent=iqn", "multi_discrete", "discrete"),
        ("agent=sac", "scalar", "box"),
        ("agent=td3", "discrete", "grid"),
        ("agent=crossq", "channels_last", "box"),
        ("agent=ppo", "multi_binary", "unbounded"),
    ],
)
def test_every_agent_exports_to_onnx(overrides, observations, actions):
    space, is_masked = SPACES[observations], actions == "discrete"
    saved, policy = saved_policy(f"{overrides} network.hidden=[8]", space, ACTIONS[actions], is_masked)
    export.export_policy(saved, Path("policy.onnx"))
    session = onnxruntime.InferenceSession("policy.onnx")
    names = ["body_0", "body_1_joints", "camera"] if observations == "nested" else ["observation"]
    if is_masked:
        names.append("mask")
    assert sorted(entry.name for entry in session.get_inputs()) == sorted(names)
    space.seed(0)
    batch = tree_map(lambda *rows: np.array(rows), *(space.sample() for _ in range(5)))
    masks = np.array([[False, True, True]] * 4 + [[True, False, False]]) if is_masked else None
    (acted,) = session.run(
        ["action"], dict(zip((entry.name for entry in session.get_inputs()), leaves((batch, masks)), strict=True))
    )
    assert acted == pytest.approx(policy.act(batch, masks), abs=1e-4)
    assert all(ACTIONS[actions].contains(action) for action in acted)
    assert [file.name for file in Path().iterdir()] == ["policy.onnx"]


def test_a_torch_file_names_its_inputs_after_the_keys():
    space = spaces.Dict({"mask": spaces.Box(-1, 1, (2,)), "my key": spaces.Discrete(3)})
    saved, policy = saved_policy("agent=ppo", space, ACTIONS["discrete"], masks=True)
    export.export_policy(saved, Path("policy.pt2"))
    program = torch.export.load("policy.pt2")
    assert program.graph_signature.user_inputs == ("observation_mask", "my_key", "mask")
    action = program.module()(torch.ones(1, 2), torch.tensor([2]), torch.tensor([[True, False, True]]))
    assert action.item() == policy.act({"mask": [1, 1], "my key": 2}, [1, 0, 1])


def test_a_file_that_would_act_differently_is_not_written(monkeypatch):
    saved, _ = saved_policy("agent=sac", SPACES["scalar"], ACTIONS["box"])
    act = export.GreedyModule._act
    monkeypatch.setattr(export.GreedyModule, "_act", lambda *arguments: act(*arguments) + 0.01)
    with pytest.raises(RltrainError, match="acts differently"):
        export.export_policy(saved, Path("policy.pt2"))
    saved, _ = saved_policy("network._target_=parts.Branching", spaces.Box(-1, 1, (2,)), ACTIONS["discrete"])
    with pytest.raises(RltrainError, match="cannot be exported"):
        export.export_policy(saved, Path("policy.pt2"))
    assert not list(Path().iterdir())


def test_a_video_shows_the_whole_episode_and_changes_no_result(train, rltrain):
    run = train("env.id=toys:Fragile trainer.eval_video=true")
    assert run.weights == train("env.id=toys:Fragile").weights
    assert next(run.folder.glob("events*")).read_bytes().count(b"GIF89a") == 2
    assert rltrain("eval", run.folder, "--video", "films/one.gif").status == 0
    with Image.open("films/one.gif") as film:
        shades = [film.seek(frame) or film.convert("L").getpixel((0, 0)) for frame in range(film.n_frames)]
    assert (shades, film.size) == ([0, 50, 100, 150, 200, 250], (400, 200))
    assert (
        "trainer.eval_video: needs an env that takes render_mode"
        in train("env.id=toys:Toy trainer.eval_video=true").err
    )

import functools
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from PIL import Image
from saved_policies import saved_policy
from torch import nn
from toys import ACTIONS, SPACES

from rltrain.policy import export
from rltrain.policy.loading import Policy
from rltrain.utils.errors import RltrainError
from rltrain.utils.trees import leaves, tree_map


@pytest.fixture(scope="module", autouse=True)
def _one_table_of_onnx_operators():
    """torch spends most of a second on the same table in each export."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(functools.cache(ONNXRegistry.from_torchlib)))
        yield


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
    with pytest.raises(RltrainError, match=r"cannot be exported.*\n.*must not branch") as refusal:
        export.export_policy(saved, Path("policy.pt2"))
    assert "len(x)" not in str(refusal.value)
    assert not list(Path().iterdir())


def test_the_check_is_relative_to_the_range_of_actions_and_not_to_their_offset(monkeypatch):
    saved, _ = saved_policy("agent=sac network.hidden=[8]", SPACES["scalar"], spaces.Box(1000, 1001, (1,)))
    export.export_policy(saved, Path("policy.pt2"))
    act = export.GreedyModule._act
    monkeypatch.setattr(export.GreedyModule, "_act", lambda *arguments: act(*arguments) + 0.1)
    with pytest.raises(RltrainError, match="acts differently"):
        export.export_policy(saved, Path("policy.pt2"))


class Odd(nn.Linear):
    def __init__(self, space, habit):
        super().__init__(2, 5)
        self.habit = habit

    def forward(self, x):
        if self.habit == "len":
            return super().forward(x.reshape(len(x), 2))
        if self.habit == "rows":
            return super().forward(torch.tensor([[row[0], row[1]] for row in x]))
        return super().forward((x.long() & 3).float())


@pytest.mark.parametrize(
    ("habit", "opset", "hint"),
    [("len", None, r"len\(x\)"), ("rows", None, "torch.stack"), ("bits", 17, "Try --opset 18")],
)
def test_a_network_that_cannot_be_exported_gets_the_hint_that_applies(habit, opset, hint):
    overrides = f"network._target_={__name__}.Odd +network.habit={habit}"
    saved, _ = saved_policy(overrides, spaces.Box(-1, 1, (2,)), ACTIONS["discrete"])
    with pytest.raises(RltrainError, match=hint):
        export.export_policy(saved, Path("policy.onnx"), opset)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("actions", ["box", "discrete"])
def test_auto_exports_to_opset_17(actions):
    saved, policy = saved_policy("agent=auto network.hidden=[8]", spaces.Box(0, 10, (1,)), ACTIONS[actions])
    export.export_policy(saved, Path("policy.onnx"), 17)
    onnx.checker.check_model("policy.onnx", full_check=True)
    (acted,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": np.float32([[0.5]])})
    assert acted == pytest.approx(policy.act([[0.5]]), abs=1e-5)


@pytest.mark.parametrize("agent", ["auto", "ppo"])
def test_float64_observations_far_from_zero_keep_their_precision(agent):
    space, mean, spread = spaces.Box(-np.inf, np.inf, (1,), np.float64), 5_000_000.2, 0.01
    saved, _ = saved_policy(f"agent={agent} network.hidden=[8]", space, ACTIONS["box"])
    moments = saved["weights"]["normalizer"]["observation0"]
    for name, value in {"count": 9, "mean": mean, "variance": spread**2, "scale": 1 / spread}.items():
        moments[name][...] = value
    policy, observations = Policy(saved), mean + spread * np.array([[-1.0], [1.0]])
    assert np.abs(export._sample(policy._model, 50)[0] - mean).max() < 5 * spread
    export.export_policy(saved, Path("policy.onnx"))
    (acted,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": observations})
    assert acted == pytest.approx(policy.act(observations), abs=1e-5)
    assert (acted[0] != acted[1]).any()


def test_an_exported_image_policy_reads_the_last_rows():
    saved, policy = saved_policy(
        "agent=td3 network.hidden=[8]", spaces.Box(0, 255, (40, 43, 1), np.uint8), ACTIONS["box"]
    )
    export.export_policy(saved, Path("policy.onnx"))
    images = np.zeros((3, 40, 43, 1), np.uint8)
    images[1, -4:], images[2, :, -4:] = 255, 255
    (acted,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": images})
    assert acted == pytest.approx(policy.act(images), abs=1e-5)
    assert len(np.unique(acted, axis=0)) == 3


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

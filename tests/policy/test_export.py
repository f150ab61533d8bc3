import json
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from PIL import Image
from saved_policies import saved_policy
from support import flat
from torch import nn
from toys import ACTIONS, SPACES

from rltrain.policy import export
from rltrain.policy.greedy_module import _FixedMaxPool
from rltrain.policy.loading import Policy
from rltrain.utils.errors import RltrainError
from rltrain.utils.trees import leaves, tree_map

pytestmark = pytest.mark.usefixtures("_one_table_of_onnx_operators")


@pytest.mark.parametrize(
    ("overrides", "observations", "actions"),
    [
        ("agent=dqn agent.dueling=true normalizer.signed_log=true", "matrix", "discrete"),
        ("agent=rainbow", "nested", "discrete"),
        ("agent=iqn", "multi_discrete", "discrete"),
        ("agent=sac", "scalar", "box"),
        ("agent=crossq", "discrete", "grid"),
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


def test_shared_rows_and_conditioned_dimensions_export():
    actions = spaces.Dict(pick=spaces.MultiDiscrete([7, 3]), speed=spaces.Box(-1, 1, (1,)))
    observations = spaces.Dict(table=spaces.Box(-1, 1, (2, 6)), rest=spaces.Box(-1, 1, (5,)))
    saved, _ = saved_policy("agent=auto network.hidden=[8]", observations, actions, True)
    random = np.random.default_rng(0)
    for weights in saved["weights"]["critics"]["params"].values():
        weights[...] = random.normal(size=weights.shape)
    # The export compares the file's actions with the policy's.
    export.export_policy(saved, Path("policy.onnx"))


@pytest.mark.parametrize("name", ["policy.onnx", "policy.pt2"])
def test_an_export_says_what_it_is_and_holds_no_path(trained, rltrain, name):
    run = trained(
        "env=pendulum agent=td3 env.frame_stack=3 env.max_episode_steps=9 env.wrappers=[rigs.Pays]",
        "trainer.compile=eager trainer.total_steps=60 trainer.eval_every=60",
    )
    opset = ["--opset", "17"] if name.endswith("onnx") else []
    result = rltrain("export", run.folder, "--output", name, *opset)
    assert "as in training: rigs.Pays, stacking 3 frames." in result.out
    assert "a NaN input gives" in result.out
    for path in (sys.prefix, Path(__file__).parents[2]):
        assert str(path).encode() not in Path(name).read_bytes()
    facts = dict.fromkeys(("env", "env_steps", "left_out", "action_space"), "")
    if opset:
        model = onnx.load(name)
        facts = {entry.key: entry.value for entry in model.metadata_props}
        assert [entry.version for entry in model.opset_import] == [17]
    else:
        torch.export.load(name, extra_files=facts)
    assert (facts["env"], facts["env_steps"]) == ("Pendulum-v1", "60")
    assert json.loads(facts["action_space"])["Box"]["high"] == 2


def test_a_memory_is_carried_by_an_episodes_actor_and_through_an_export():
    saved, policy = saved_policy("agent=ppo network.memory=gru", spaces.Box(-1, 1, (3,)), spaces.Box(-2, 2, (1,)))
    with pytest.raises(ValueError, match=r"policy\.start\(\)"):
        policy.act(np.zeros(3))
    assert "memory: float32[batch, 66]" in export.export_policy(saved, Path("policy.onnx"))[0]
    session, memory = onnxruntime.InferenceSession("policy.onnx"), np.zeros((1, 66), np.float32)
    actor, other, actions = policy.start(), policy.start(), []
    for _ in range(4):
        other(np.zeros(3))
        inputs = {"observation": np.ones((1, 3), np.float32), "memory": memory}
        action, memory = session.run(["action", "next_memory"], inputs)
        actions.append(actor(np.ones(3))[0])
        assert actions[-1] == pytest.approx(action[0, 0], abs=1e-6)
    assert len(set(actions)) == 4


@pytest.mark.parametrize("sides", [(2, 2), (11, 7), (12, 5)])
def test_exportable_pooling_is_torchs(sides):
    images = torch.randn(2, 3, *sides, generator=torch.Generator().manual_seed(0))
    assert _FixedMaxPool(6)(images).equal(torch.nn.AdaptiveMaxPool2d(6)(images))


def test_a_torch_file_names_its_inputs_after_the_keys():
    space = spaces.Dict({"mask": spaces.Box(-1, 1, (2,)), "my key": spaces.Discrete(3)})
    saved, policy = saved_policy("agent=ppo", space, ACTIONS["discrete"], masks=True)
    export.export_policy(saved, Path("policy.pt2"))
    program = torch.export.load("policy.pt2")
    assert program.graph_signature.user_inputs == ("observation_mask", "my_key", "mask")
    action = program.module()(torch.ones(1, 2), torch.tensor([2]), torch.tensor([[True, False, True]]))
    assert action.item() == policy.act({"mask": [1, 1], "my key": 2}, [1, 0, 1])


def test_a_network_that_branches_is_refused():
    saved, _ = saved_policy("network._target_=parts.Branching", spaces.Box(-1, 1, (2,)), ACTIONS["discrete"])
    with pytest.raises(RltrainError, match=r"cannot be exported.*\n.*must not branch") as refusal:
        export.export_policy(saved, Path("policy.pt2"))
    assert "len(x)" not in str(refusal.value)
    assert not list(Path().iterdir())


def test_a_file_that_acts_differently_relative_to_the_range_of_actions_is_not_written(monkeypatch):
    saved, _ = saved_policy("agent=sac network.hidden=[8]", SPACES["scalar"], spaces.Box(1000, 1001, (1,)))
    export.export_policy(saved, Path("right.pt2"))
    act = export.GreedyModule._act
    monkeypatch.setattr(export.GreedyModule, "_act", lambda *arguments: act(*arguments) + 0.01)
    with pytest.raises(RltrainError, match="acts differently"):
        export.export_policy(saved, Path("policy.pt2"))
    assert [file.name for file in Path().iterdir()] == ["right.pt2"]


class Odd(nn.Linear):
    def __init__(self, space, fault):
        super().__init__(2, 5)
        self.fault = fault

    def forward(self, x):
        if self.fault == "len":
            return super().forward(x.reshape(len(x), 2))
        if self.fault == "rows":
            return super().forward(torch.tensor([[row[0], row[1]] for row in x]))
        return super().forward((x.long() & 3).float())


@pytest.mark.parametrize(
    ("fault", "opset", "hint"),
    [("len", None, r"len\(x\)"), ("rows", None, "torch.stack"), ("bits", 17, "Try --opset 18")],
)
def test_a_network_that_cannot_be_exported_gets_the_hint_that_applies(fault, opset, hint):
    overrides = f"network._target_={__name__}.Odd +network.fault={fault}"
    saved, _ = saved_policy(overrides, spaces.Box(-1, 1, (2,)), ACTIONS["discrete"])
    with pytest.raises(RltrainError, match=hint):
        export.export_policy(saved, Path("policy.onnx"), opset)
    assert not list(Path().iterdir())


def test_auto_exports_to_opset_17():
    actions = spaces.Tuple([ACTIONS["box"], ACTIONS["discrete"]])
    saved, policy = saved_policy("agent=auto network.hidden=[8]", spaces.Box(0, 10, (1,)), actions)
    export.export_policy(saved, Path("policy.onnx"), 17)
    onnx.checker.check_model("policy.onnx", full_check=True)
    acted = onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": np.float32([[0.5]])})
    assert flat(tuple(acted)) == pytest.approx(flat(policy.act([[0.5]])), abs=1e-5)


def test_float64_observations_far_from_zero_keep_their_precision():
    space, mean, spread = spaces.Box(-np.inf, np.inf, (1,), np.float64), 5_000_000.2, 0.01
    saved, _ = saved_policy("agent=ppo network.hidden=[8]", space, ACTIONS["box"])
    moments = saved["weights"]["normalizer"]["observation0"]
    for name, value in {"count": 9, "mean": mean, "variance": spread**2, "scale": 1 / spread}.items():
        moments[name][...] = value
    policy, observations = Policy(saved), mean + spread * np.array([[-1.0], [1.0]])
    assert np.abs(export.sample_inputs(policy._model, 50)[0] - mean).max() < 5 * spread
    export.export_policy(saved, Path("policy.onnx"))
    (acted,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": observations})
    assert acted == pytest.approx(policy.act(observations), abs=1e-5)
    assert (acted[0] != acted[1]).any()


@pytest.mark.parametrize(("kind", "shape"), [("nature", (40, 43, 1)), ("impala", (8, 9, 1))])
def test_an_exported_image_policy_acts_as_the_policy_does_and_reads_the_last_rows(kind, shape):
    space = spaces.Box(0, 255, shape, np.uint8)
    saved, policy = saved_policy(f"agent=td3 network={kind} network.hidden=[8]", space, ACTIONS["box"])
    export.export_policy(saved, Path("policy.onnx"))
    images = np.zeros((3, *shape), np.uint8)
    images[1, -4:], images[2, :, -4:] = 255, 255
    (acted,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": images})
    assert acted == pytest.approx(policy.act(images), abs=1e-5)
    assert len(np.unique(acted, axis=0)) == 3


def test_a_video_shows_the_whole_episode_and_changes_no_result(train, rltrain):
    run = train("env.id=toys:Fragile trainer.compile=eager trainer.eval_video=true")
    assert run.weights == train("env.id=toys:Fragile trainer.compile=eager").weights
    assert next(run.folder.glob("events*")).read_bytes().count(b"GIF89a") == 2
    assert rltrain("eval", run.folder, "--video", "videos/one.gif").status == 0
    with Image.open("videos/one.gif") as video:
        shades = [video.seek(frame) or video.convert("L").getpixel((0, 0)) for frame in range(video.n_frames)]
    assert (shades, video.size) == ([0, 50, 100, 150, 200, 250], (400, 200))
    assert (
        "trainer.eval_video: needs an env that takes render_mode"
        in train("env.id=toys:Toy trainer.eval_video=true").err
    )

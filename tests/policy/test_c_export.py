"""Each test builds the exported file by itself, as its user would, and calls it beside the loaded policy."""

import ctypes
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from manual import blocks
from saved_policies import saved_policy
from support import flat, linux_only
from torch import nn
from torch.nn import functional
from toys import ACTIONS, SPACES

from rltrain.policy.c_export import export_c
from rltrain.policy.loading import Policy, read_policy
from rltrain.specs.spaces import EnvSpec
from rltrain.utils.errors import RltrainError
from rltrain.utils.trees import walk

pytestmark = [linux_only, pytest.mark.usefixtures("_short_c_checks")]

STRICT = ["gcc", "-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]
VECTOR = spaces.Box(-1, 1, (3,))
# In the order in which `flat` gives a sample's numbers.
TABLE = spaces.Dict(a=spaces.Discrete(3, start=2), b=spaces.Box(-1, 1, (2, 6)), c=spaces.Box(-1, 1, (2,), np.float64))
HYBRID = spaces.Tuple([ACTIONS["box"], spaces.MultiDiscrete([7, 3]), spaces.Box(0, 100, (1,), np.int32)])
MIGRATIONS = Path(__file__).parents[1] / "migrations"


class Built:
    def __init__(self, name="policy", options="-O1"):
        subprocess.run(
            [*STRICT, *options.split(), "-shared", "-fPIC", f"{name}.c", "-o", f"{name}.so", "-lm"], check=True
        )
        self.function = ctypes.CDLL(str(Path(f"{name}.so").absolute()))[f"{name}_act"]
        self.header = Path(f"{name}.h").read_text("utf-8")
        self.numbers = {key: int(n) for key, n in re.findall(rf"#define {name.upper()}_(\w+) (\d+)", self.header)}
        self.memory, self.action = (
            np.zeros(self.numbers["MEMORY_SIZE"], np.float32),
            np.zeros(self.numbers["ACTION_SIZE"]),
        )

    def status(self, observation, mask=None):
        observation, mask = flat(observation).astype(np.float64), None if mask is None else np.uint8(mask).ctypes
        return self.function(
            observation.ctypes, mask, self.memory.ctypes if self.memory.size else None, self.action.ctypes
        )

    def __call__(self, observation, mask=None):
        assert self.status(observation, mask) == 0
        return self.action.copy()


def policy_for(overrides, observations, actions, masks=False, frames=1):
    """Layers that start at zero get weights, or the parts behind them would go untested."""
    hidden = "" if "_target_" in overrides else "network.hidden=[8]"
    stacked = EnvSpec(observations, actions).stacked(frames).observation_space
    saved, _ = saved_policy(f"{overrides} {hidden} env.frame_stack={frames}", stacked, actions, masks)
    random = np.random.default_rng(0)
    for path, weights in walk(saved["weights"]):
        if "params" in path and not weights.any():
            weights[...] = random.normal(size=weights.shape)
    return saved


def assert_same_episodes(built, saved, space, masks=None):
    policy, actions = Policy(saved, mode="eager"), []
    space.seed(1)
    for _ in range(2):
        actor, built.memory[:] = policy.start(), 0
        for step in range(6):
            observation, mask = space.sample(), masks and masks[step % len(masks)]
            actions.append(built(observation, mask))
            assert actions[-1] == pytest.approx(flat(actor(observation, mask)), abs=1e-3)
    return np.array(actions)


@pytest.mark.parametrize(
    ("overrides", "observations", "actions"),
    [
        ("agent=dqn agent.dueling=true normalizer.signed_log=true network.activation=elu", "matrix", "discrete"),
        ("agent=rainbow network.activation=silu", "discrete", "discrete"),
        ("agent=iqn", "multi_discrete", "discrete"),
        ("agent=sac network.layer_norm=true", "scalar", "box"),
        ("agent=crossq", "discrete", "grid"),
        ("agent=ppo", "multi_binary", "unbounded"),
    ],
)
def test_every_agent_acts_in_c_as_it_does_in_python(overrides, observations, actions):
    masks = [[0, 1, 1], [1, 0, 0], [1, 1, 0]] if actions == "discrete" else None
    saved = policy_for(overrides, SPACES[observations], ACTIONS[actions], bool(masks))
    export_c(saved, Path("policy.c"))
    assert sorted(file.name for file in Path().iterdir()) == ["policy.c", "policy.h"]
    assert len(np.unique(assert_same_episodes(Built(), saved, SPACES[observations], masks), axis=0)) > 1


@pytest.mark.parametrize(("overrides", "frames"), [("network.history=[2,2]", 1), ("network.memory=gru", 3)])
def test_all_that_auto_adds_is_inside_and_the_headers_figures_hold(overrides, frames):
    saved = policy_for(f"agent=auto {overrides}", TABLE, HYBRID, masks=True, frames=frames)
    export_c(saved, Path("policy.c"))
    built = Built()
    assert_same_episodes(built, saved, TABLE, [[1] * 10, [0, 0, 1, 1, 0, 0, 0, 1, 0, 1]])
    assert re.search(r"\[7\] to \[9\] +the values 0 to 2 of action\[3\]", built.header)
    assert re.search(
        r"\[1\] to \[12\] +observation\['b'\]\[0, 0\] to \[1, 5\]: float32, from -1.0 to 1.0", built.header
    )
    level = "-O2" if frames == 1 else "-O0"
    subprocess.run([*STRICT, level, "-fstack-usage", "-c", "policy.c"], check=True)
    usage = {name: int(n) for name, n in re.findall(r":([^:\s]+)\t(\d+)\t", Path("policy.su").read_text())}
    inner = [n for name, n in usage.items() if name.startswith("loops")]
    stack = sum(usage.values()) - sum(inner) + max(inner)
    assert stack <= built.numbers["STACK_BYTES"] < stack + 3000
    text, data, bss = map(int, subprocess.check_output(["size", "policy.o"]).split()[6:9])
    assert (data, bss) == (0, 0)
    assert level == "-O0" or text <= built.numbers["FLASH_BYTES"] < 2 * text
    libm = subprocess.check_output(["gcc", "-print-file-name=libm.so.6"], text=True).strip()
    in_libm = re.findall(r" (\w+)@", subprocess.check_output(["nm", "-D", "--defined-only", libm], text=True))
    needed = re.findall(r"U ([a-z]\w*)", subprocess.check_output(["nm", "-u", "policy.o"], text=True))
    assert "tanhf" in needed
    assert set(needed) <= {*in_libm, "memcpy", "memset"}


@pytest.mark.parametrize("name", ["format_1/td3", "format_1/own_ppo", "format_2/iql", "format_2/mixed"])
def test_the_command_exports_a_stored_policy(rltrain, name):
    result = rltrain("export", MIGRATIONS / name, "--output", "policy.c")
    assert "Wrote policy.c and policy.h, and checked them" in result.out
    saved = read_policy(MIGRATIONS / name, best=False)
    spec = EnvSpec.from_json(saved["spec"]).unstacked(saved["env"]["frame_stack"])
    assert_same_episodes(Built(), saved, spec.observation_space, [[1] * spec.mask_size] * saved["has_masks"] or None)


def test_the_manuals_program_prints_the_policys_action():
    export_c(saved := policy_for("agent=auto network.history=[1,1]", VECTOR, spaces.Box(-2, 2, (1,))), Path("policy.c"))
    Path("main.c").write_text(blocks("policies.md", "c", "Export to C")[0])
    subprocess.run([*STRICT, "main.c", "policy.c", "-lm"], check=True)
    wanted = Policy(saved, mode="eager").start()(np.float32([0.8, 0.6, -1.5]))
    assert [float(subprocess.check_output("./a.out"))] == pytest.approx(wanted, abs=1e-5)


def test_stacked_float64_frames_far_from_zero_keep_their_precision_and_wild_readings_are_marked():
    mean, spread = 5e12 + 0.2, 0.01
    saved = policy_for("agent=auto", spaces.Box(-np.inf, np.inf, (1,), np.float64), ACTIONS["box"], frames=4)
    moments = saved["weights"]["normalizer"]["observation0"]
    values = {"count": 9, "mean": mean, "variance": spread**2, "scale": 1 / spread, "low": mean - 1, "high": mean + 1}
    for name, value in values.items():
        moments[name][...] = value
    export_c(saved, Path("policy.c"))
    built, actor, actions = Built(options="-O3"), Policy(saved, mode="eager").start(), []
    for reading in (mean, mean + spread, mean, mean, -32768.0, mean, mean - spread):
        actions.append(built(np.array([reading])))
        assert actions[-1] == pytest.approx(actor(np.array([reading])), abs=1e-5)
    assert len(np.unique(actions, axis=0)) == len(actions)


def test_the_limit_on_action_change_holds_exactly_also_where_products_and_sums_are_fused():
    actions, limits = spaces.Box(np.float32([1000, -3]), np.float32([1010, 7])), np.array([0.1, 0.3])
    saved = policy_for("agent=td3 env.max_action_change=[0.1,0.3]", VECTOR, actions)
    for weights in saved["weights"]["actor"]["params"].values():
        weights *= 30
    export_c(saved, Path("policy.c"))
    built = Built(options="-O3 -march=native -ffp-contract=fast")
    changes = np.abs(np.diff([built(row) for row in np.random.default_rng(0).normal(size=(3000, 3))], axis=0)).max(0)
    assert (changes <= limits).all()
    assert changes == pytest.approx(limits, rel=0.01)
    assert "at most [0.1, 0.3]" in built.header


def test_bad_inputs_are_refused_and_change_nothing():
    space = spaces.Tuple([spaces.Discrete(3, start=2), VECTOR])
    export_c(
        policy_for("agent=auto network.history=[1,1]", space, spaces.MultiDiscrete([2, 2]), True), Path("policy.c")
    )
    built, good, legal = Built(), np.array([2, 0, 0, 5.0]), [0, 1, 7, 0]
    assert built(good, legal).tolist() == [1, 0]
    memory, codes = built.memory.copy(), built.numbers
    for position, value in [(0, 5), (0, 2.5), (0, np.nan), (1, np.nan), (2, -np.inf), (3, 1e39)]:
        assert (
            built.status(np.where(np.arange(4) == position, value, good), [1, 0, 0, 1]) == codes["BAD_OBSERVATION"] > 0
        )
    assert built.status(good, [1, 1, 0, 0]) == built.status(good, None) == codes["BAD_MASK"] > 0
    assert (built.memory.tolist(), built.action.tolist()) == (memory.tolist(), [1, 0])
    built.memory[0] = np.nan
    assert built.status(good, legal) == codes["BAD_MEMORY"] > 0
    built.memory = np.zeros(0)
    assert built.status(good, legal) == codes["BAD_MEMORY"]


@pytest.mark.parametrize(("agent", "actions"), [("dqn", spaces.Discrete(3, start=4)), ("auto", HYBRID)])
def test_a_policy_that_was_trained_without_masks_obeys_one_and_needs_none(agent, actions):
    export_c(saved := policy_for(f"agent={agent}", VECTOR, actions), Path("policy.c"))
    built = Built()
    masks = [[1, 0, 0], [0, 1, 0], [0, 0, 1]] if agent == "dqn" else [[0] * 6 + [1, 1, 0, 0], [1] + [0] * 8 + [1]]
    assert_same_episodes(built, saved, VECTOR, [None, *masks])
    assert built.status(np.zeros(3), [0] * len(masks[0])) == built.numbers["BAD_MASK"]


class Own(nn.Module):
    def __init__(self, space, kind):
        super().__init__()
        self.kind, self.layer, self.calls = kind, nn.Linear(3, 8), torch.zeros(())
        self.norm, self.table = nn.BatchNorm1d(8), nn.Embedding(50, 8)
        self.attention = nn.TransformerEncoderLayer(4, 2, 8, activation="gelu", batch_first=True)

    def forward(self, observations):
        x = self.layer(observations)
        if self.kind == "many":
            hashed = ((observations[:, :1] * 9).long() * 0x5851F42D4C957F2D * 77).float() * 1e-19
            padded = torch.zeros(x.shape[0], 10)
            padded[:, 1:9] = (
                functional.leaky_relu(self.norm(x)) + hashed + x.max(1, True).values + x.std(1, keepdim=True)
            )
            return torch.cat([padded, self.attention(x.view(-1, 2, 4)).flatten(1), x.sin() * x.isfinite()], dim=1)
        if self.kind == "fragile":
            return self.table((observations[:, 0] + 20).long()) + (observations[:, 1:2] + 9).log()
        return {
            "sort": lambda: x.sort(1).values,
            "convolution": lambda: functional.conv1d(x[:, None], torch.ones(1, 1, 2))[:, 0],
            "randn_like": lambda: x + torch.randn_like(x),
            "keeps between calls": lambda: x + self.calls.add_(1) * 0,
            "into Python": lambda: x if x.sum() > 0 else -x,
        }[self.kind.replace("-", " ")]()


def own_policy(kind, actions=ACTIONS["box"]):
    overrides = f"agent=td3 normalizer.observations=false network._target_={__name__}.Own +network.kind={kind}"
    return policy_for(overrides, VECTOR, actions)


def test_a_users_network_of_ordinary_operations_exports():
    export_c(saved := own_policy("many"), Path("policy.c"))
    assert_same_episodes(Built(options="-O2"), saved, VECTOR)


def test_an_index_out_of_range_and_a_nan_behind_a_whole_action_give_no_action():
    export_c(own_policy("fragile", spaces.Box(0, 100, (1,), np.int64)), Path("policy.c"))
    built = Built()
    statuses = [built.status(np.array(row)) for row in ([0, 0, 0], [1e9, 0, 0], [-30, 0, 0], [0, -10, 0])]
    assert statuses == [0, *[built.numbers["NO_ACTION"]] * 3]


@pytest.mark.parametrize("cause", ["sort", "convolution", "randn_like", "keeps between calls", "into Python"])
def test_any_other_network_is_refused_with_the_cause(cause):
    with pytest.raises(RltrainError, match=f"cannot be exported to C: it .*{cause}"):
        export_c(own_policy(cause.replace(" ", "-")), Path("policy.c"))
    assert not list(Path().iterdir())


def test_users_names_stay_harmless_text():
    names = ["*/ int oops; /*", "a??/", "back\\", "two\n#error lines\r", "T in °C \u202e", "/*/", "nul\0"]
    space = spaces.Dict({name: spaces.Box(-1, 1, (1,)) for name in names})
    saved = policy_for("agent=sac", space, spaces.Dict({names[0]: VECTOR}))
    saved["spec"] |= {"observation_names": names[::-1], "action_names": names[:3]}
    saved["env"] |= {"id": names[3] + names[0], "wrappers": names}
    export_c(saved, Path("policy.c"))
    assert "'T in °C \\u202e', float32" in Built().header
    assert "oops" not in subprocess.check_output(["gcc", "-std=c99", "-E", "policy.h"], text=True)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ("s/tanhf(/sinf(/", "acts differently"),
        ("s/memory\\[i\\] = next_memory\\[i\\]/memory[i] = 0/", "memory differs"),
        ("s/return POLICY_OK/return 9/", "returns 9"),
        ("s/bool failed/oops/", "could not be built"),
    ],
)
def test_a_build_that_differs_from_the_policy_writes_nothing(monkeypatch, edit, message):
    Path("cc").write_text(f"#!/bin/sh\nsed -i '{edit}' policy.c && exec gcc \"$@\" -O0")
    Path("cc").chmod(0o755)
    monkeypatch.setenv("CC", "./cc")
    Path("out").mkdir()
    with pytest.raises(RltrainError, match=message):
        export_c(policy_for("agent=td3 network.history=[1,0]", VECTOR, ACTIONS["box"]), Path("out/policy.c"))
    assert not list(Path("out").iterdir())


def test_with_no_compiler_the_files_are_written_and_said_to_be_unchecked(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    lines = export_c(saved := policy_for("agent=sac", VECTOR, ACTIONS["box"], frames=2), Path("policy.c"))
    assert "NOT checked" in lines[0]
    built = Built()
    assert "NOT been built" in built.header
    assert_same_episodes(built, saved, VECTOR)


def test_a_name_that_c_cannot_take_and_a_users_own_header_are_refused():
    saved = policy_for("agent=sac", VECTOR, ACTIONS["box"])
    Path("plant.h").write_text("int mine;")
    for name, cause in {"my-policy": "letters, digits", "2nd": "letters", "math": "hide", "plant": "overwrite"}.items():
        with pytest.raises(RltrainError, match=cause):
            export_c(saved, Path(f"{name}.c"))
    assert [(file.name, file.read_text()) for file in Path().iterdir()] == [("plant.h", "int mine;")]
    assert export_c(saved, Path("again.c")) == export_c(saved, Path("again.c"))

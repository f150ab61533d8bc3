"""What users made with an earlier release. `format_1/` was written by 75966fa, and each run in it is half done."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import AGENTS, field, flat, tiny

from rltrain import load_policy
from rltrain.storage.checkpoints import Checkpoints
from rltrain.storage.folder import config_file_text, read_config
from rltrain.storage.migrations import configs as saved

FORMAT_1 = Path(__file__).parent / "format_1"
MENDED = {"iqn": "IQN's update has changed", "crossq": "CrossQ's update has changed"}
RESTATED = ("ppo", "sac", "own_ppo")
"""These had `normalizer.unit_free=false`. Their statistics are migrated, and their inputs may round differently."""


def copy_of(name):
    return shutil.copytree(FORMAT_1 / name, Path(name).absolute())


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text())


def weights_of(folder):
    weights = Checkpoints(folder).load_latest()["policy"]["weights"]
    # An input that never varies has a scale of 0 in a new run, and keeps its large one in a migrated run.
    for moments in weights["normalizer"].values():
        moments["scale"] = moments["scale"] * (moments["variance"] > 1e-8)
    return flat(weights)


def unbroken(rltrain, name):
    """The final weights of a new run with the stored config."""
    Path("configs").mkdir()
    text = config_file_text(read_config(FORMAT_1 / name / "config.yaml"))
    Path("configs/old.yaml").write_text(text + "hydra: {output_subdir: null}")
    assert rltrain("--config-dir", "configs", "--config-name", "old", "hydra.run.dir=unbroken").status == 0
    return weights_of(Path("unbroken"))


@pytest.mark.parametrize("name", [*AGENTS, "game", "nature", "impala", "own", "own_ppo"])
@pytest.mark.usefixtures("eager_updates")
def test_a_run_opens_and_goes_on_to_the_weights_of_an_unbroken_one(rltrain, name):
    folder = copy_of(name)
    before, halfway = summary_of(folder), weights_of(folder)
    assert (load_policy(folder)._model.sha256() == before["weights_sha256"]) == (name not in RESTATED)
    if Checkpoints(folder).best.exists():
        score = json.loads(rltrain("eval", folder, "--best", "--json").out)["return_mean"]
        assert score == pytest.approx(before["best_eval_return"], rel=1e-6 * (name in RESTATED), abs=0)
    resumed, after = rltrain("resume", folder), summary_of(folder)
    assert (before["status"], after["status"], after["env_steps"]) == ("interrupted", "finished", 240)
    assert after["updates"] > before["updates"] > 0
    assert ("has changed" in resumed.err, after["resume_exact"]) == (name in MENDED, "not exact" not in resumed.err)
    assert MENDED.get(name, "") in resumed.err
    assert ("normalised observations in float32" in resumed.err) == (name in RESTATED)
    if name in ("dqn", "sac", "own", "own_ppo"):
        # Only to rounding, since the saved half came from another processor.
        agrees, stayed = (np.abs(weights_of(folder) - other) <= 2e-4 for other in (unbroken(rltrain, name), halfway))
        # Adam turns the rounding noise of a gradient that should be 0, as before this one's batch norm, into whole steps.
        assert agrees.mean() >= (0.85 if name == "own" else 1)
        assert stayed.mean() < 0.85


def test_an_old_command_line_goes_on_in_its_folder(rltrain):
    copy_of("nature")
    words = "env.id=toys:Spaces +env.kwargs.observations=channels_first network=nature network.hidden=[2] "
    words += "buffer.capacity=8 trainer.batch_size=4 logger=none"
    result = rltrain(*tiny(words.split()), "hydra.run.dir=nature")
    assert (result.status, "Resuming from step 208" in result.out) == (0, True)
    assert "rltrain.networks" not in Path("nature/config.yaml").read_text()


@pytest.mark.parametrize(("name", "jobs"), [("sweep", 2), ("search", 2), ("fused", 4)])
def test_a_sweep_goes_on(rltrain, name, jobs):
    copy_of(name)
    result = rltrain("resume", name)
    assert (result.status, "] Resuming" in result.out) == (0, True)
    assert list(field("status", name).values()) == ["finished"] * jobs
    assert sum(group["n"] for group in json.loads(rltrain("report", name, "--json").out)["groups"]) == jobs


def test_flat_weights_of_another_shape_are_refused_by_name(train):
    same = "env.id=toys:Masked env.frame_stack=2 trainer.total_steps=2 trainer.compile=eager"
    assert train(same, f"trainer.init_from={copy_of('dqn')}").status == 0
    refused = train(same, "trainer.init_from=dqn network.hidden=[15]")
    assert "encoder.dense.0.weight was saved as (16, 4), and is (15, 4) here" in refused.err


def test_a_later_key_needs_only_its_default(monkeypatch):
    monkeypatch.setitem(saved.LATER_KEYS, "trainer.patience", 3)
    folder = copy_of("dqn")
    assert read_config(folder / "config.yaml")["trainer"]["patience"] == 3
    assert Checkpoints(folder).load_latest()["config"]["trainer"]["patience"] == 3


@pytest.mark.parametrize(
    ("stored", "public"),
    [
        ("rltrain.envs.atari.AtariEnvs", "rltrain.AtariEnvs"),
        ("rltrain.envs.weiss:Weiss", "rltrain:Weiss"),
        ("rltrain.replay.per.PerConfig", "rltrain.PerConfig"),
        ("rltrain.agents.DQN", "rltrain.agents.DQN"),
        ("mine.networks.encoders.Encoder", "mine.networks.encoders.Encoder"),
    ],
)
def test_a_stored_module_path_becomes_the_public_name(stored, public):
    assert saved.migrate_config({"agent": {"_target_": stored}}, 1)["agent"]["_target_"] == public

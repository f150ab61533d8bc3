import tracemalloc
import zipfile

import numpy as np
import pytest
from support import linux_only

from rltrain import RltrainError, load_policy
from rltrain.storage import archive
from rltrain.storage.archive import read_archive, write_archive
from rltrain.storage.checkpoints import Checkpoints

EAGER = "trainer.compile=eager"


def damage(path, how):
    content = bytearray(path.read_bytes())
    with zipfile.ZipFile(path) as opened:
        content[opened.getinfo("0.npy").header_offset + 250] ^= 1
    path.write_bytes({"flip": content, "cut": content[:-30], "empty": b""}[how])


def test_a_tree_comes_back_whole(tmp_path):
    tree = {
        "a": (1, [None, "é"], {3: 2**100, "@array": 0.1}),
        "b": [np.zeros((0, 2)), np.float32([[1, 2]]).T, np.array(5)],
    }
    write_archive(tmp_path / "file", tree)
    assert repr(read_archive(tmp_path / "file")) == repr(tree)
    assert np.load(tmp_path / "file")["1"].tolist() == [[1], [2]]


def test_a_numpy_number_keeps_its_type(tmp_path):
    numbers = [np.float32(0.1), np.float64(0.1), np.uint64(2**63 + 1), np.True_, 0.1]
    write_archive(tmp_path / "a.npz", {"numbers": numbers})
    loaded = read_archive(tmp_path / "a.npz")["numbers"]
    assert (loaded, list(map(type, loaded))) == (numbers, list(map(type, numbers)))


def test_a_large_array_is_never_held_twice(tmp_path):
    large = np.arange(10_000_000)
    tracemalloc.start()
    write_archive(tmp_path / "file", {"large": large})
    loaded = read_archive(tmp_path / "file")["large"]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < large.nbytes / 10
    assert (loaded == large).all()


@pytest.mark.parametrize("how", ["flip", "cut", "empty"])
def test_a_damaged_checkpoint_falls_back_on_the_one_before(train, trained, how):
    run = trained("trainer.checkpoint_every=100 trainer.compile=eager")
    weights, (_, latest) = run.weights, Checkpoints(run.folder).states()
    damage(latest, how)
    resumed = train("trainer.checkpoint_every=100 trainer.compile=eager", folder=run.folder)
    assert f"{latest.name} is damaged" in resumed.err
    assert "Resuming from step 200" in resumed.out
    assert resumed.weights == weights
    assert [line["step"] for line in resumed.metrics] == [40, 80, 120, 160, 200, 240]


def test_with_no_whole_checkpoint_nothing_starts_over(train, trained):
    run = trained(EAGER)
    damage(Checkpoints(run.folder).states()[0], "flip")
    assert "No whole checkpoint" in train(EAGER, "trainer.total_steps=300", folder=run.folder).err
    assert len(run.metrics) == 6


@linux_only
def test_a_full_disk_leaves_the_last_checkpoint(train, trained):
    run = trained(EAGER, folder="run")
    (run.folder / "checkpoints/state-00000002.npz.partial").symlink_to("/dev/full")
    failed = train(EAGER, "trainer.total_steps=300", folder="run")
    assert (failed.status, failed.summary["status"]) == (1, "failed")
    assert "No space left on device. state-00000001.npz is still whole" in failed.err
    assert "Resuming from step 240" in train(EAGER, "trainer.total_steps=300", folder="run").out


def test_a_newer_format_asks_for_an_upgrade(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(archive, "FORMAT", 99)
        Checkpoints(tmp_path).save_state({"policy": {}})
    with pytest.raises(RltrainError, match="has format 99"):
        load_policy(tmp_path)


@pytest.mark.parametrize("section", ["agent", "network", "nested"])
def test_a_policy_cannot_name_just_any_function(trained, tmp_path, section):
    checkpoints = Checkpoints(trained(EAGER).folder)
    policy, call = checkpoints.load_latest()["policy"], {"_target_": "os.mkdir", "_args_": ["made"]}
    policy["config"] |= (
        {"network": policy["config"]["network"] | {"hidden": [call]}} if section == "nested" else {section: call}
    )
    checkpoints.save_best(policy)
    with pytest.raises(RltrainError, match="must be a subclass"):
        load_policy(checkpoints.folder.parent, best=True)
    assert not (tmp_path / "made").exists()

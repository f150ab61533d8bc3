import numpy as np
import pytest
import released
from support import small_model

from rltrain import load_policy

TWO_PATHS = "env.id=toys:Match network._target_=released.TwoPaths network.hidden=null trainer.compile=eager"


def test_a_network_of_the_same_size_and_another_shape_is_refused():
    saved, other = small_model("network.hidden=[6,4]"), small_model("network.hidden=[4,6]")
    assert saved.state["online"]["params"].shape == other.state["online"]["params"].shape
    with pytest.raises(ValueError, match=r"dense.0.weight was saved as \(6, 3\), and is \(4, 3\) here"):
        other.load(saved.arrays())


def test_reordered_layers_keep_their_weights(train, monkeypatch):
    run = train(TWO_PATHS, folder="run")
    before = load_policy(run.folder)._model
    monkeypatch.setattr(released.TwoPaths.__init__, "__defaults__", (True,))
    after = load_policy(run.folder)._model
    assert not before.state["online"]["params"].equal(after.state["online"]["params"])
    for side in ("left", "right"):
        weights = (model.arrays()["online"]["params"][f"encoder.{side}.weight"] for model in (before, after))
        assert np.array_equal(*weights)
    assert "layers are in another order" in train(TWO_PATHS, "trainer.total_steps=260", folder="run").err

import gc
import importlib
import re
import time

import edits
import numpy as np
import pytest
from support import flat, random_batch, small_model, updater_for

from rltrain.inspection.digests import state_digests
from rltrain.inspection.guards import Guards
from rltrain.inspection.source import is_installed
from rltrain.utils.errors import RltrainError


def weights_after(overrides, mode):
    edits.forget()
    model = small_model(f"agent.lr=1e-2 {overrides}")
    updater = updater_for(model, random_batch(model), mode)
    for step in range(24):
        updater.update(0, step)
    return flat(model.arrays()), updater._executor.mode


@pytest.mark.parametrize("place", edits.CLOCKS)
def test_state_in_any_place_learns_what_eager_learns(place):
    overrides = f"agent._target_=edits.Stateful +agent.place={place}"
    (weights, mode), (eager, _) = weights_after(overrides, "traced"), weights_after(overrides, "eager")
    assert np.array_equal(weights, eager)
    assert mode == ("traced" if place == "nowhere" else "eager")


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ("agent._target_=edits.Stateful +agent.place=schedule", "Stateful.schedule.now changes. For full speed"),
        ("network._target_=edits.CountsInADict network.hidden=null", "CountsInADict.counts changes. For full speed"),
    ],
)
def test_one_line_says_why_a_run_is_eager(overrides, reason, caplog):
    (weights, _), (eager, _) = weights_after(overrides, "traced"), weights_after(overrides, "eager")
    assert ([reason in message for message in caplog.messages], np.array_equal(weights, eager)) == ([True], True)


def test_a_counting_buffer_is_traced_and_unmoved_by_evaluation(train):
    network = "network._target_=edits.CountsInABuffer network.hidden=null normalizer.rewards=true"
    network += " trainer.total_steps=80"
    run = train(network)
    assert (run.err, run.weights) == ("", train(network, "trainer.eval_every=20 trainer.compile=eager").weights)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("mean", "losses have shape [], and must have a row for each transition: [8, 1]"),
        ("flat", "losses have shape [8]"),
        ("square", "losses have shape [8, 8]"),
        ("errors", "TD errors of shape [8], not [8, 1]"),
        ("key", "returned the state extra, which its build did not"),
    ],
)
def test_shapes_and_keys_are_checked(mistake, message):
    with pytest.raises(RltrainError, match=re.escape(message)):
        weights_after(f"agent._target_=edits.Careless +agent.mistake={mistake}", "eager")


@pytest.mark.parametrize(("network", "expected"), [("Hooked", "eager"), ("Stock", "traced")])
def test_hooks_are_watched_and_torchs_own_books_are_not(network, expected):
    overrides = f"network._target_=edits.{network}"
    (weights, mode), (eager, _) = weights_after(overrides, "traced"), weights_after(overrides, "eager")
    assert (mode, np.array_equal(weights, eager)) == (expected, True)


def test_what_the_collector_runs_is_no_part_of_the_function():
    class Simulator:
        def __del__(self):
            closed.append(time.time())

    guards, closed = Guards(), []
    gc.collect()
    old = Simulator()
    old.cycle = old
    del old
    gc.callbacks.append(callback := lambda *_: time.time())
    with guards.observing([]):
        list(map(list, [()] * 200_000))
    gc.callbacks.remove(callback)
    gc.collect()
    assert (guards.hold(), guards.has_users_code, len(closed), gc.isenabled()) == (True, False, 1, True)


def test_a_module_that_is_imported_meanwhile_is_no_part_of_the_function(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("import time\nSTARTED = time.time()")
    monkeypatch.syspath_prepend(tmp_path)
    with (guards := Guards()).observing([]):
        __import__("imported_late")
    assert (guards.hold(), guards.has_users_code) == (True, False)


@pytest.mark.parametrize(("folder", "is_followed"), [("my-packages", True), ("site-packages", False)])
def test_a_modules_globals_are_followed_unless_it_is_installed(folder, is_followed, tmp_path, monkeypatch):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / f"tally_{is_followed}.py").write_text("COUNT = 0\ndef count(): return COUNT")
    monkeypatch.syspath_prepend(tmp_path / folder)
    count = importlib.import_module(f"tally_{is_followed}").count
    assert (f"tally_{is_followed}.COUNT" in state_digests([lambda: count()])) is is_followed


def test_a_folder_of_pips_target_holds_installed_packages_and_may_hold_the_users_too(tmp_path):
    (tmp_path / "plant-1.0.dist-info").mkdir()
    (tmp_path / "plant-1.0.dist-info/RECORD").write_text(
        "plant/__init__.py,sha256=x,1\nsingle.py,,\n../../bin/plant,,\n"
    )
    files = ["plant/models/boiler.py", "single.py", "mine.py", "mine/single.py", "bin/train.py"]
    assert [is_installed(tmp_path / file) for file in files] == [True, True, False, False, False]


def test_a_function_that_the_collector_cannot_find_is_not_taken_for_pure():
    edits.forget()
    gc.freeze()
    try:
        with (guards := Guards()).observing([]):
            edits._advance()
    finally:
        gc.unfreeze()
    assert not guards.hold()

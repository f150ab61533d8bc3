"""The parts that act otherwise on Windows, each by itself."""

import signal
import threading
from pathlib import Path

import numpy as np
import pytest

from rltrain.policy.loading import read_policy
from rltrain.storage.checkpoints import Checkpoints
from rltrain.sweeps.planning import name_for
from rltrain.system import files, shell, signals
from rltrain.utils.errors import describe


@pytest.mark.parametrize(
    ("word", "typed"),
    [
        (r"C:\runs\a-1", r"C:\runs\a-1"),
        ("network.hidden=[1,2]", '"network.hidden=[1,2]"'),
        ('a="b c"', r'"a=\"b c\""'),
        ("my runs\\", r'"my runs\\"'),
        ("", '""'),
    ],
)
def test_advice_is_quoted_for_cmd(word, typed):
    assert shell._quote_for_windows(word) == typed


def test_a_jobs_name_is_one_that_windows_takes():
    assert name_for({"path": r"C:\levels\a<b>?*|c"}, ["path"], ()) == "path-axbxc"
    assert name_for({"k" * 61: "0.5"}, ["k" * 61], ()) == "k" * 61 + "-0"


def test_an_error_is_placed_in_the_users_code_whatever_the_separator():
    scope = {}
    exec(compile("def fail(): raise KeyError(1)", r"C:\venv\Lib\site-packages\torch\nn.py", "exec"), scope)
    exec(compile("def step(): fail()", r"C:\work\maze.py", "exec"), scope)
    with pytest.raises(KeyError) as caught:
        scope["step"]()
    assert describe(caught.value) == r"KeyError: 1 (C:\work\maze.py, line 1)"


def test_replacing_waits_for_a_reader(monkeypatch):
    replace, refusals = Path.replace, [PermissionError()] * 3

    def replace_once_closed(path, target):
        if refusals:
            raise refusals.pop()
        return replace(path, target)

    monkeypatch.setattr(files, "_RETRY_SECONDS", 5)
    monkeypatch.setattr(Path, "replace", replace_once_closed)
    files.write_text(Path("file"), "new")
    assert Path("file").read_text() == "new"


def test_an_old_state_that_is_open_goes_at_a_later_save(monkeypatch, tmp_path):
    checkpoints, unlink = Checkpoints(tmp_path), Path.unlink

    def unlink_unless_open(path, missing_ok=False):
        if path.suffix == ".npz":
            raise PermissionError
        unlink(path, missing_ok)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", unlink_unless_open)
        for _ in range(3):
            checkpoints.save_state({})
    checkpoints.save_state({})
    assert [path.stem[-1] for path in checkpoints.states()] == ["3", "4"]


def test_a_loaded_policy_keeps_no_map_of_its_file(trained):
    run = trained()
    checkpoints = Checkpoints(run.folder)
    checkpoints.save_best(read_policy(run.folder, best=True) | {"weights": np.ones(2**18)})
    weights = read_policy(run.folder, best=True)["weights"]
    assert (weights.sum(), weights.base) == (2**18, None)


def test_a_folder_is_copied_where_it_cannot_be_linked(monkeypatch):
    def refuse(*_):
        raise OSError("A required privilege is not held by the client")

    monkeypatch.setattr(Path, "symlink_to", refuse)
    Path("package").mkdir()
    Path("package/module.py").write_text("x = 1")
    files.link_or_copy(Path("package"), Path("shipped"))
    assert Path("shipped/module.py").read_text() == "x = 1"


def test_a_watchdog_that_shares_ctrl_c_passes_it_on(monkeypatch):
    monkeypatch.setattr(signals, "SIGNAL", signal.SIGINT)
    pressed = threading.Event()
    before = signal.signal(signal.SIGINT, lambda *_: pressed.set())
    try:
        signals.Watchdog(60).stop()
        signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, before)
    assert pressed.is_set()

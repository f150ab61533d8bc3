"""A score belongs to the task that it was measured on."""

import csv
import importlib
import json
import sys
from pathlib import Path

import gymnasium as gym
import pytest
from support import tiny

import rltrain as package
from rltrain.inspection.script import ScriptValues
from rltrain.inspection.source import reachable_code
from rltrain.run.task import _Inputs
from rltrain.storage.archive import read_archive

SHORT = "trainer.total_steps=16 trainer.eval_every=8 trainer.compile=eager logger=none"
STALL = f"env.id=markets:Stall {SHORT}"
SHOP = '''
import markets
from rates import RATE, UNUSED

class Shop(markets.Stall):
    """Sells."""

    def pay(self, action):
        return discounted(RATE)

def discounted(price):
    return price * 1

class Net:
    width = UNUSED

if __name__ == "__main__":
    print(Net)
'''


@pytest.fixture(autouse=True)
def _users_files(monkeypatch):
    # An edit within the same second would otherwise find the old bytecode.
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    sys.path.append(str(Path.cwd()))
    Path("shop.py").write_text(SHOP)
    Path("rates.py").write_text("RATE = 2\nUNUSED = 5\n")
    yield
    forget_them()


def forget_them():
    for name in ("shop", "rates"):
        sys.modules.pop(name, None)
    importlib.invalidate_caches()


def edit(name, old, new):
    assert old in Path(name).read_text()
    Path(name).write_text(Path(name).read_text().replace(old, new))
    forget_them()


def scores(run):
    return run.summary["eval_return"], run.summary["best_eval_return"]


def groups(rltrain, *folders):
    return json.loads(rltrain("report", *folders, "--json").out)["groups"]


def as_older_release(folder):
    summary = json.loads((folder / "summary.json").read_text())
    del summary["task"], summary["format"], summary["provenance"]["syntax"]
    (folder / "summary.json").write_text(json.dumps(summary))


@pytest.mark.parametrize(
    ("name", "old", "new", "changed"),
    [
        ("shop.py", "price * 1", "price * 0", ["discounted in shop.py"]),
        ("rates.py", "RATE = 2", "RATE = 3", ["RATE in rates.py"]),
        ("rates.py", "UNUSED = 5", "RATE += 1", ["rates.py"]),
        ("shop.py", "import RATE, UNUSED", "import UNUSED, UNUSED as RATE", ["RATE in shop.py"]),
        ("shop.py", '"""Sells."""', "# Buys.", []),
        ("shop.py", "width = UNUSED", "width = 7", []),
        ("shop.py", "print(Net)", "pass", []),
        ("shop.py", "import markets", "import json, markets", []),
        ("rates.py", "UNUSED = 5", "UNUSED = 6", []),
    ],
)
def test_an_envs_code_is_what_it_can_reach(name, old, new, changed):
    before = reachable_code(["shop:Shop"]).digests
    edit(name, old, new)
    after = reachable_code(["shop:Shop"]).digests
    assert [key for key in before if after.get(key, before[key]) != before[key]] == changed


def test_a_registered_env_is_followed_into_its_package():
    Path("mall").mkdir()
    Path("mall/__init__.py").write_text("import gymnasium\ngymnasium.register('Mall-v0', 'mall.floor:Floor')")
    Path("mall/floor.py").write_text("from . import rent\nclass Floor:\n    cost = rent.MONTHLY")
    Path("mall/rent.py").write_text("MONTHLY = 3")
    assert "MONTHLY in mall/rent.py" in reachable_code(["mall:Mall-v0"]).digests


@pytest.mark.parametrize(
    ("old", "new", "is_changed"),
    [
        ("[1, 2]", "[1, 3]", True),
        ("zeros(300_000)", "eye(1, 300_000, 7)[0]", True),
        ("scale=1", "scale=2", True),
        ("x + 1", "x - 1", True),
        ("offset = 4", "offset = 5", True),
        ("make(9)", "make(8)", True),
        ("unread = 0", "unread = 1", False),
        ("# A comment.", "'A docstring.'", False),
    ],
)
def test_a_live_class_is_its_code_and_what_that_reads(old, new, is_changed):
    cell = """
import numpy, types
prices, table, options, unread = [1, 2], numpy.zeros(300_000), types.SimpleNamespace(scale=1), None
unread = 0
def helper(x): return x + 1
def make(tax):
    class Mine:
        offset = 4
        @property
        def pay(self):
            # A comment.
            return [helper(price) * options.scale + tax + self.unread for price in prices], table
    return Mine
Mine = make(9)
"""
    digests = []
    for text in (cell, cell.replace(old, new)):
        exec(text, names := {"__name__": "__main__"})
        digests.append(ScriptValues({"env": names["Mine"]}, seed=0).digests)
    assert (digests[0] != digests[1]) == is_changed


def test_a_finished_run_is_scored_again_under_another_evaluation(train, rltrain):
    run = train(STALL, "+env.eval_kwargs.price=5")
    weights = run.weights
    assert "env.kwargs.price has changed" in rltrain("resume", run.folder, "env.eval_kwargs.price=1").out
    assert (scores(run), run.weights, run.summary["resume_exact"]) == ((4, 4), weights, True)
    assert read_archive(run.folder / "checkpoints/best-earlier-1.npz")["policy"]["eval_return"] == 20
    assert "already finished, with score 4" in rltrain("resume", run.folder).out
    rltrain("resume", run.folder, "trainer.eval_max_steps=2")
    assert scores(run) == (2, 2)


def test_the_best_policy_is_scored_again_and_training_is_left_as_it_was(train, rltrain, stopping_after):
    settings = "env.id=toys:Match trainer.compile=eager trainer.eval_every=40"
    with stopping_after(250):
        run = train(settings)
    assert (run.status, run.summary["best_eval_return"] is not None) == (143, True)
    rltrain("resume", run.folder, "trainer.eval_max_steps=1")
    best = json.loads(rltrain("eval", run.folder, "--best", "--json").out)["return_mean"]
    assert run.summary["best_eval_return"] == best <= 1
    assert run.summary["weights_sha256"] == train(settings).weights


def test_an_early_stop_and_the_curves_are_of_the_present_evaluation(train, rltrain):
    run = train(STALL, "trainer.total_steps=24 +env.eval_kwargs.price=5 trainer.stop_at_return=10")
    assert run.summary["env_steps"] == 8
    rltrain("resume", run.folder, "env.eval_kwargs.price=1")
    assert (run.summary["env_steps"], scores(run)) == (24, (4, 4))
    assert groups(rltrain, run.folder)[0]["reached"] == 0
    curve = csv.DictReader((run.folder / "report-curves.csv").read_text().splitlines())
    assert [(row["step"], row["return"]) for row in curve] == [("8", "4.0"), ("16", "4.0"), ("24", "4.0")]


@pytest.mark.parametrize("is_old", [False, True])
def test_a_finished_run_does_not_answer_for_an_edited_env(train, is_old):
    run = train("env.id=shop:Shop", SHORT, folder="run")
    if is_old:
        as_older_release(run.folder)
    else:
        edit("shop.py", "Sells.", "Buys.")
    again = train("env.id=shop:Shop", SHORT, folder="run")
    assert ("already finished" in again.out, again.err) == (True, "")
    edit("rates.py", "RATE = 2", "RATE = 1")
    refused = train("env.id=shop:Shop", SHORT, folder="run")
    assert (refused.status, "rates.py has changed since the run" in refused.err, scores(run)) == (1, True, (8, 8))
    assert scores(train("env.id=shop:Shop", SHORT, "trainer.total_steps=24", folder="run")) == (4, 4)


def test_data_files_are_part_of_the_task_and_an_envs_own_output_is_not(train):
    for name, text in (("train.txt", "1"), ("test.txt", "3"), ("diary.txt", "")):
        Path(name).write_text(text)
    words = STALL, "+env.kwargs.prices=train.txt +env.eval_kwargs.prices=test.txt +env.kwargs.diary=diary.txt"
    assert scores(train(*words, folder="run")) == (12, 12)
    assert "already finished" in train(*words, folder="run").out
    Path("test.txt").write_text("2")
    assert scores(train(*words, folder="run")) == (8, 8)
    Path("train.txt").write_text("7")
    assert "train.txt has changed since the run" in train(*words, folder="run").err


@pytest.mark.parametrize(
    ("path", "found"),
    [
        ("os.path.join('data', 'train.csv')", "data/train.csv"),
        ("Path(__file__).parent / 'data' / 'days' / '1.csv'", "data/days/1.csv"),
        ("f'{DATA}/train.csv'", "data/train.csv"),
        ("f'data/{split}.csv'", "data/test.csv"),
        ("split + '.txt'", "test.txt"),
        ("f'{HERE}/data/days/{day}.csv'", "data/days/*.csv"),
        ("glob('data/*.csv')", "data/*.csv"),
        ("f'{day}.txt', '.'", None),
    ],
)
def test_a_data_file_is_found_however_its_path_is_put_together(path, found):
    Path("data/days").mkdir(parents=True)
    files = [Path(name) for name in ("data/train.csv", "data/test.csv", "data/days/1.csv", "test.txt")]
    Path("shop.py").write_text(f"DATA = 'data'\ndef Shop(split): return {path}")
    seen = []
    for text in ("1", "22"):
        for file in files:
            file.write_text(text)
        seen.append(_Inputs({"id": "shop:Shop", "kwargs": {"split": "test" * ("split" in path)}}, 0, False).contents())
    assert [name for name in seen[0] if seen[0][name] != seen[1][name]] == ([found] if found else [])


def test_data_that_changes_while_a_run_trains_begins_a_new_task(train, monkeypatch):
    def log(self, step, scalars):
        if "eval/return" in scalars and step == 8:
            Path("prices.txt").write_text("0.5")

    monkeypatch.setattr(package.NoLogger, "log", log)
    Path("prices.txt").write_text("3")
    run = train(STALL, "+env.kwargs.prices=prices.txt")
    assert (scores(run), "prices.txt has changed while" in run.err) == ((2, 2), True)


def test_a_cell_that_runs_again_is_refused_only_if_what_its_env_reads_has_changed():
    cell = """
import markets
state = {"price": 2.0, "sales": 0}
class Mine(markets.Stall):
    def pay(self, action):
        global calls
        calls += 1
        state["sales"] += 1
        return state["price"]
"""
    names = {"__name__": "__main__", "calls": 0}
    for _ in range(2):
        exec(cell, names)
        assert package.train(*tiny(SHORT.split()), env=names["Mine"], run_dir="run").summary["eval_return"] == 8
    names["state"]["price"] = 5.0
    with pytest.raises(package.RltrainError, match=r"state\['price'\] has changed since the run"):
        package.train(*tiny(SHORT.split()), env=names["Mine"], run_dir="run")


@pytest.mark.parametrize("change", ["assigned", "reloaded", "registered"])
def test_a_script_cannot_change_an_imported_env_unnoticed(monkeypatch, change):
    def register(price):
        monkeypatch.setitem(
            gym.registry, "Shop-v0", gym.envs.registration.EnvSpec("Shop-v0", "shop:Shop", kwargs=price)
        )

    shop = importlib.import_module("shop")
    register({"price": 1})
    package.train(*tiny(SHORT.split()), env="Shop-v0", run_dir="run")
    if change == "assigned":
        sys.modules["rates"].RATE = 9
    elif change == "reloaded":
        Path("shop.py").write_text(SHOP.replace("price * 1", "price * 9"))
        importlib.reload(shop)
    else:
        register({"price": 2})
    with pytest.raises(package.RltrainError, match="has changed since the run"):
        package.train(*tiny(SHORT.split()), env="Shop-v0", run_dir="run")


def test_runs_that_sat_the_same_test_are_ranked_together(sweep, rltrain):
    sweep(STALL, "+env.kwargs.terms.scale=2 +env.kwargs.terms.mix=1,2 +env.eval_kwargs.terms.mix=0")
    ranked = groups(rltrain, "sweep")
    assert [(group["rank"], group["params"]) for group in ranked] == [(n, {"env.kwargs.terms.mix": n}) for n in (1, 2)]
    config = Path("sweep/mix-1/config.yaml")
    config.write_text(config.read_text().replace("mix: 0", "mix: 7"))
    assert groups(rltrain, "sweep") == ranked


def test_a_sweep_that_grows_after_an_edit_keeps_the_two_envs_apart(sweep, rltrain):
    sweep("env.id=shop:Shop", SHORT, "seed=0")
    as_older_release(Path("sweep/job"))
    sweep("env.id=shop:Shop", SHORT, "seed=1")
    edit("shop.py", "Sells.", "Buys.")
    sweep("env.id=shop:Shop", SHORT, "seed=2")
    assert [group["n"] for group in groups(rltrain, "sweep")] == [3]
    edit("rates.py", "RATE = 2", "RATE = 1")
    assert (
        "score 8.0, after 16 steps, in an earlier version of the env"
        in sweep("env.id=shop:Shop", SHORT, "seed=2,3").out
    )
    assert sorted((g["rank"], g["n"], g["mean"]) for g in groups(rltrain, "sweep")) == [(1, 1, 4), (1, 3, 8)]


def test_a_sweeps_finished_jobs_are_scored_again_under_another_evaluation(sweep, rltrain):
    sweep(STALL, "+env.eval_kwargs.price=5")
    assert "finished     score 8.0," in sweep(STALL, "+env.eval_kwargs.price=2").out
    assert "finished     score 4.0," in rltrain("resume", "sweep", "env.eval_kwargs.price=1").out


def test_an_opponent_is_known_by_its_weights(train, rltrain):
    game = f"env=pettingzoo env.id=pettingzoo.classic.tictactoe_v3:env {SHORT} trainer.learning_starts=4"
    opponent = train(game).folder
    run = train(game, f"trainer.eval_opponent={opponent}")
    assert "already finished" in rltrain("resume", run.folder).out
    rltrain("resume", opponent, "trainer.total_steps=32")
    assert "trainer.eval_opponent has changed" in rltrain("resume", run.folder).out


SEARCH = "hydra/sweeper=optuna agent.lr=interval(1e-4,1e-2) hydra.sweeper.n_trials="


def test_a_search_does_not_go_on_in_an_edited_env(sweep):
    sweep("env.id=shop:Shop", SHORT, f"{SEARCH}1")
    edit("shop.py", "Sells.", "Buys.")
    assert sweep("env.id=shop:Shop", SHORT, f"{SEARCH}2").status == 0
    edit("rates.py", "RATE = 2", "RATE = 1")
    refused = sweep("env.id=shop:Shop", SHORT, f"{SEARCH}3")
    assert (refused.status, "RATE in rates.py has changed since this study began" in refused.err) == (1, True)


def test_a_search_does_not_go_on_with_an_edited_config_file(sweep):
    Path("configs/mine").mkdir(parents=True)
    Path("configs/mine/dear.yaml").write_text("# @package _global_\nenv:\n  kwargs:\n    price: 5\n# Dear.")
    words = STALL, "--config-dir configs +mine=dear hydra.sweeper.prune=true"
    sweep(*words, f"{SEARCH}1")
    edit("configs/mine/dear.yaml", "Dear.", "Very dear.")
    assert sweep(*words, f"{SEARCH}1").status == 0
    edit("configs/mine/dear.yaml", "5", "1")
    assert "env.kwargs.price has changed in your config files" in sweep(*words, f"{SEARCH}2").err

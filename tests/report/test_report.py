import csv
import functools
import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import yaml
from support import composed

from rltrain.config.resolving import resolve
from rltrain.report.statistics import bootstrap, differs_clearly, pooled_iqm


@pytest.fixture(scope="module")
def config_of():
    @functools.cache
    def build(overrides):
        config = composed("env=acrobot", "tuned=none", *overrides)
        return resolve(config).to_dict()

    return build


@pytest.fixture
def save(config_of):
    """Run folders with these final scores. Each run climbs from 0, to a best that is 100 above its end."""

    def write(scores, *overrides, status="finished", **fields):
        limits = {key: {"per_step": verdict["bound"]} for key, verdict in fields.get("limits", {}).items()}
        config = config_of(overrides) | {"limits": limits}
        config = yaml.safe_dump({key: value for key, value in config.items() if key != "seed"})
        for seed, score in enumerate(scores):
            folder = Path("runs", str(len(list(Path().glob("runs/*")))))
            folder.mkdir(parents=True)
            (folder / "config.yaml").write_text(f"{config}seed: {seed}\n")
            summary = {"status": status, "env_steps": 30, "train_seconds": 3.0, "weights_sha256": str(seed)}
            summary |= {"eval_return": score, "best_eval_return": score + 100, "error": "<b>no</b>"} | fields
            (folder / "summary.json").write_text(json.dumps(summary))
            points = zip((10, 20, 30), (0, score + 100, score), strict=True)
            lines = ({"step": step, "time/train_seconds": step / 10, "eval/return": y} for step, y in points)
            (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))

    return write


@pytest.mark.parametrize(("first", "last"), [(-141.61, -141.61), (99.96, 99.96), (1000.0, 1004.0), (1006.0, 1009.0)])
def test_the_default_threshold_is_not_rounded_past_either_end_of_the_curve(rltrain, save, first, last):
    save([last])
    lines = [{"step": step, "eval/return": score} for step, score in ((10, first), (30, last))]
    Path("runs/0/metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (group,) = json.loads(rltrain("report", "runs", "--json").out)["groups"]
    assert (group["reached"], group["steps_to_threshold"]) == (1, 10 if first == last else 30)


def test_figures_worked_out_by_hand(rltrain, save):
    save([1, 2, 3, 4, 1000], "buffer.per.alpha=0")
    save([3, 5, 6, 7, 8], "buffer.per.alpha=0.7")
    save([9], "buffer.per.alpha=0.7", status="failed")
    save([9], "buffer.per.alpha=0.7", status="interrupted")
    report = json.loads(rltrain("report", "runs", "runs/1", "--json", "--threshold", 104).out)
    names = (
        "params",
        "n",
        "mean",
        "iqm",
        "best_mean",
        "reached",
        "steps_to_threshold",
        "seconds_to_threshold",
        "leader_beats",
    )
    assert [[group[name] for name in names] for group in report["groups"]] == [
        [{"buffer.per.alpha": 0.7}, 5, 5.8, 6, 105.8, 4, 20, 2, None],
        [{"buffer.per.alpha": 0.0}, 5, 202, 3, 302, 2, None, None, pytest.approx(18.5 / 25)],
    ]
    assert 3 <= report["groups"][0]["ci_low"] < 6 < report["groups"][0]["ci_high"] <= 8
    assert (report["failed"], report["unfinished"]) == (["runs/10"], ["runs/11"])
    assert [group["left_out"] for group in report["groups"]] == [2, 0]
    assert all(words in rltrain("report", "runs").out for words in ("No clear difference", "2 of the 7 runs"))


@pytest.mark.parametrize(("seeds", "words"), [(3, ["No clear difference", "Too few seeds"]), (5, ["is clearly ahead"])])
def test_a_difference_is_clear_only_with_enough_seeds(rltrain, save, seeds, words):
    save(range(seeds), "buffer=uniform")
    save(range(10, 10 + seeds))
    text = rltrain("report", "runs").out
    assert [w for w in ("No clear difference", "Too few seeds", "is clearly ahead") if w in text] == words
    assert "the leader, buffer=per" in text.replace("The", "the")


def test_envs_and_budgets_are_ranked_apart_and_only_real_differences_count(rltrain, save):
    save([1])
    save([1, 2], "sampler=threads", "trainer.log_every=7")
    save([5], "agent=ppo")
    save([9], "trainer.total_steps=200")
    save([7], "env=mountaincar")
    groups = json.loads(rltrain("report", "runs", "--json").out)["groups"]
    assert [(group["task"], group["rank"], group["params"]["agent"], group["n"]) for group in groups] == [
        ("Acrobot-v1, 100,000 steps", 1, "ppo", 1),
        ("Acrobot-v1, 100,000 steps", 2, "dqn", 2),
        ("Acrobot-v1, 200 steps", 1, "dqn", 1),
        ("MountainCar-v0, 100,000 steps", 1, "dqn", 1),
    ]
    assert set(groups[0]["params"]) == {"agent", "buffer", "env.id", "trainer.total_steps"}


def test_users_strings_stay_text(rltrain, save):
    words = ['<script src="//x">', "=1+1", '[bold]é,"']
    for word in words:
        save([-1], f"+env.kwargs.word='{word}'")
    save([0], status="failed")
    Path("runs/3").rename("runs/<img src=x>")
    printed, tags, texts = rltrain("report", "runs").out, set(), []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(Path("runs/report.html").read_text())
    assert "svg" in tags
    assert not {"script", "img", "b", "link"} & tags
    assert all(word in "".join(texts) and word in printed for word in words)
    with Path("runs/report.csv").open(newline="") as table:
        rows = list(csv.DictReader(table))
    assert [(row["env.kwargs.word"], row["mean"]) for row in rows] == [
        (w, "-1.0") for w in (words[0], "'=1+1", words[2])
    ]


def test_a_damaged_run_is_listed_and_an_empty_folder_refused(rltrain, save):
    save([1, 2])
    Path("runs/0/summary.json").write_text("{")
    report = json.loads(rltrain("report", "runs", "--json").out)
    assert (report["failed"], report["groups"][0]["n"]) == (["runs/0"], 1)
    Path("empty").mkdir()
    assert rltrain("report", "empty").err == "Error: There is no run in empty.\n"


def test_the_interval_and_the_test_hold_their_levels():
    random = np.random.default_rng(0)
    intervals = [bootstrap("iqm", pooled_iqm, [random.normal(size=12)]) for _ in range(200)]
    assert 0.88 <= np.mean([interval["ci_low"] < 0 < interval["ci_high"] for interval in intervals]) < 0.99
    assert np.mean([differs_clearly(*random.normal(size=(2, 5))) for _ in range(200)]) <= 0.07


def test_a_leader_whose_runs_mostly_lose_is_not_clearly_ahead(rltrain, save):
    save([500] * 6 + [9 + n / 100 for n in range(14)], "agent.lr=0.01")
    save(range(30, 50))
    text = rltrain("report", "runs").out
    assert ("clearly ahead" in text, "usually loses" in text) == (False, True)


@pytest.mark.parametrize("agent", ["dqn", "auto"])
def test_a_job_that_has_not_started_counts_among_its_settings_runs(sweep, rltrain, agent):
    sweep(f"agent={agent} seed=0,1 trainer.total_steps=8 trainer.compile=eager")
    shutil.rmtree("sweep/seed-1")
    (group,) = json.loads(rltrain("report", "sweep", "--json").out)["groups"]
    assert (group["n"], group["left_out"]) == (1, 1)


def test_a_users_own_report_file_is_kept(rltrain, save):
    save([1])
    Path("runs/report.csv").write_text("mine")
    assert "report.csv is not rltrain's" in rltrain("report", "runs").out
    assert Path("runs/report.csv").read_text() == "mine"


def test_a_swept_limit_is_plotted_and_a_setting_that_breaks_it_ranks_last(rltrain, save):
    for bound, value, scores in ((0.1, 0.3, [90, 91]), (0.2, 0.15, [20, 22]), (0.4, 0.35, [40, 44])):
        verdict = {"bound": bound, "per": "step", "value": value, "ci_high": value + 0.01, "met": value < bound}
        save(scores, limits={"heat": verdict})
    report = json.loads(rltrain("report", "runs", "--json").out)
    ranked = [(row["limits"]["heat"]["bound"], row["limits"]["heat"]["runs_met"]) for row in report["groups"]]
    assert ranked == [(0.4, 2), (0.2, 2), (0.1, 0)]
    assert any(
        note.startswith("Not every run met its limits with limits.heat.per_step=0.1") for note in report["notes"]
    )
    assert "0.15 (0.16) of 0.2, met 2/2" in Path("runs/report.html").read_text()
    chart = Path("runs/report-limit-1-1.svg").read_text()
    assert "a run that did not meet its limits" in chart
    x, y = np.float64([point.split(",") for point in re.findall('polyline.*? points="(.*?)"', chart)[0].split()[1:]]).T
    np.testing.assert_allclose(
        [np.diff(x)[1] / np.diff(x)[0], np.diff(y)[1] / np.diff(y)[0]], [2, -21 / 69.5], rtol=0.01
    )


def test_among_settings_that_break_their_limits_the_nearest_leads_in_each_env_and_over_them(rltrain, save):
    for env in ("Acrobot-v1", "CartPole-v1"):
        for lr, value, scores in ((0.1, 0.9, [90, 91]), (0.2, 0.3, [20, 22])):
            verdict = {"bound": 0.2, "per": "step", "value": value, "ci_high": value + 0.01, "met": False}
            save(scores, f"env.id={env}", f"agent.lr={lr}", limits={"heat": verdict})
    report = json.loads(rltrain("report", "runs", "--json").out)
    assert [row["params"]["agent.lr"] for row in report["groups"] + report["aggregate"]] == [0.2, 0.1] * 3

import csv
import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

# By env, then agent. Between each env's lowest and highest, dqn has 0, 0.25, 0.5, 0.1 and 0, 0.2, 0.4, 1.
SCORES = {
    "A-v0": {"DQN": [0, 25, 50, 10], "IQN": [50, 100, 75, 60]},
    "B<i>-v0": {"DQN": [-10, -8, -6, 0], "IQN": [-7, -5, -6, -1]},
}


@pytest.fixture
def report(trained, rltrain):
    run = trained()
    config, summary = yaml.safe_load((run.folder / "config.yaml").read_text()), run.summary
    for number, (env, agents) in enumerate(SCORES.items()):
        for agent, scores in agents.items():
            for seed, score in enumerate(scores):
                (folder := Path("runs", f"{number}-{agent}-{seed}")).mkdir(parents=True)
                config["env"]["id"], config["agent"]["_target_"], config["seed"] = env, f"rltrain.agents.{agent}", seed
                config["agent"]["lr"] = 0.1 if agent == "DQN" else 0.2
                summary["task"]["settings"]["env.id"] = env
                summary["provenance"]["tuned"] = "dqn/a" if agent == "DQN" else None
                (folder / "config.yaml").write_text(yaml.dump(config, Dumper=yaml.CSafeDumper))
                (folder / "summary.json").write_text(json.dumps(summary | {"eval_return": score}))
                (folder / "metrics.jsonl").write_text(json.dumps({"step": 240, "eval/return": score}))
    return lambda *words: json.loads(rltrain("report", "runs", "--json", *words).out)


def test_the_figures_are_those_worked_out_by_hand(report):
    iqn, dqn = report()["aggregate"]
    # The middle four of eight: 0.5, 0.5, 0.6, 0.75, and 0.1, 0.2, 0.25, 0.4.
    assert [(row["label"], row["iqm"]) for row in (iqn, dqn)] == [
        ("agent=iqn", pytest.approx(0.5875)),
        ("agent=dqn", pytest.approx(0.2375)),
    ]
    # Of 16 pairs, iqn wins 15 and ties 1 on the first env, and wins 10 and ties 1 on the second.
    chance = iqn["improvement"]["agent=dqn"]
    assert chance["ci_low"] < chance["probability"] == pytest.approx((15.5 + 10.5) / 32)
    assert dqn["ci_low"] < 0.2375 < dqn["ci_high"] < 0.7
    shares = dict(zip(dqn["profile"]["thresholds"], dqn["profile"]["share"], strict=True))
    assert [shares[0], shares[0.3], shares[1]] == [6 / 8, 3 / 8, 0]


def test_the_bootstrap_keeps_to_each_env(report):
    """With one score in each env, a stratified bootstrap has nothing to vary, though a pooled one would."""
    for file in Path("runs").glob("*/summary.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"eval_return": int(file.parent.name[0])}))
    Path("ranges.csv").write_bytes("\ufeffenv,low,high\r\nA-v0, 0, 2\r\n\r\nB<i>-v0,0,2\r\n".encode())
    row = report("--ranges", "ranges.csv")["aggregate"][0]
    assert (row["ci_low"], row["iqm"], row["ci_high"]) == (0.25, 0.25, 0.25)


def test_an_env_where_all_runs_tie_is_not_counted(report):
    for file in Path("runs").glob("0-*/summary.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"eval_return": 7}))
    assert report()["aggregate"][0]["envs"] == ["B<i>-v0"]
    assert "Over 1 env<" in Path("runs/report.html").read_text()


def test_figures_and_tables_stand_alone_and_other_differences_are_shown(report):
    assert "their presets (dqn/a, none); agent.lr (0.1, 0.2)" in "".join(report()["notes"])
    figures = {path.stem: ElementTree.parse(path).getroot() for path in Path("runs").glob("*.svg")}
    assert {"report-iqm", "report-profiles", "report-improvement", "report-curves-2-steps"} <= figures.keys()
    assert "B<i>-v0" in "".join(figures["report-curves-2-steps"].itertext())
    for name, column in (("runs", "eval_return"), ("curves", "return")):
        rows = csv.DictReader(Path(f"runs/report-{name}.csv").read_text().splitlines())
        assert sum(float(row[column]) for row in rows) == 327

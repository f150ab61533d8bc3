"""The page of an evaluation: what it says, what it draws, and how a real browser lays it out."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import signals

from rltrain.report.charts import TOP
from rltrain.report.evidence import evidence_page
from rltrain.report.evidence_charts import PLAYER_COLOURS, extremes
from rltrain.report.sentences import caveats, headline
from rltrain.storage.traces import Evaluated, Steps, Trace

BRIEF = "trainer.compile=eager trainer.total_steps=8 trainer.eval_episodes=7 trainer.eval_envs=3"
BROWSER = next(filter(None, map(shutil.which, ("chromium-headless-shell", "chromium", "google-chrome"))), None)
# The page allows no script of its own, so this one looks at it from outside.
INSPECTOR = """<script>onload = () => document.body.textContent = JSON.stringify([...document.querySelectorAll("iframe")].map(frame => {
  const page = frame.contentDocument, all = selector => [...page.querySelectorAll(selector)];
  const isClipped = text => {
    const own = text.getBoundingClientRect(), chart = text.closest("svg").getBoundingClientRect();
    return own.left < chart.left - 1 || own.right > chart.right + 1 || own.bottom > chart.bottom + 1;
  };
  return {
    title: page.title, active: all("script, img, iframe, link, [src], [href]").length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    clipped: all("svg text").filter(isClipped).map(text => text.textContent),
    titles: all("svg").map(chart => chart.querySelector("text").textContent),
    unparsed: all("path").filter(path => /nan|inf/.test(path.getAttribute("d"))).length,
  };
}))</script>"""


def in_browser(*pages_and_widths):
    frames = "".join(f'<iframe src="{page}" width="{width}"></iframe>' for page, width in pages_and_widths)
    Path("inspector.html").write_text(INSPECTOR + frames)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync user-data-dir=profile allow-file-access-from-files dump-dom"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [BROWSER, *(f"--{flag}" for flag in flags.split()), Path("inspector.html").resolve().as_uri()]
    output = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=300).stdout
    return json.loads(html.unescape(re.search("<body>(.*)</body>", output, re.DOTALL)[1]))


def figures(returns, **more):
    tail = {"return_mean": np.mean(returns), "return_min": min(returns), "return_p05": min(returns), "worst_seed": 1}
    rest = {"episodes_cut": 0, "engine_faults": 0, "env_steps": 9, "stochastic": False}
    return tail | rest | {"episodes": len(returns), "returns": returns, "seeds": [1] * len(returns)} | more


def compared(low, high, cell=None, **more):
    gap = {"mean": (low + high) / 2, "ci_low": low, "ci_high": high}
    return Evaluated(cell or {}, figures([1, 3, 2], baseline=figures([0, 1, 5], name="PI"), difference=gap, **more), {})


def limit(value, met):
    return {"heat": {"bound": 1, "value": value, "met": met}}


@pytest.mark.parametrize(
    ("results", "start", "end"),
    [
        ([compared(1, 2)], "The policy is better than PI", "95% interval 1.0 to 2.0)."),
        ([compared(-2, -1, limits=limit(0, True))], "The policy is worse than PI", "and it keeps its limit."),
        ([compared(-1, 2)], "The policy is not clearly better or worse than PI", ")."),
        ([compared(1, 2, episodes_cut=1)], "The policy scores 2.0 against 2.0", "cut short give no verdict."),
        ([compared(1, 2, limits=limit(2, False))], "The policy is better", "but it does not keep its limit on heat."),
        ([compared(1, 2, limits=limit(0.9, False))], "The policy is better", "is not shown to keep its limit on heat."),
        (
            [compared(low, low + 1, {"a": "1"}, limits=limit(0, low > 1)) for low in (1, -3, 2)],
            "Over 3 settings, compared with PI, the policy is better in 2 and worse in 1,",
            "shown to keep its limit in 1.",
        ),
    ],
)
def test_the_headline_says_what_the_figures_show(results, start, end):
    sentence = headline(results)
    assert (sentence[: len(start)], sentence[-len(end) :]) == (start, end)


def test_a_key_that_changes_no_return_is_named():
    cells = [{"env.kwargs.mass": mass, "env.kwargs.dellay": delay} for mass in "12" for delay in "03"]
    results = [Evaluated(cell, figures([float(cell["env.kwargs.mass"])]), {}) for cell in cells]
    assert caveats(results) == ["env.kwargs.dellay changes no return, so check that the env uses it."]
    assert caveats(results[::2]) == []


def test_thinning_keeps_every_spike_and_every_lone_value():
    values, places = np.random.default_rng(0).normal(size=105_121), [1, 600, 601, 70_000, 105_119]
    values[places] = [9, 9, -9, -9, 9]
    assert set(places) < set(kept := extremes(values, 200))
    assert len(kept) <= 402
    assert 777 in extremes(np.where(np.arange(9000) == 777, 1.0, np.nan), 50)


@pytest.fixture
def year():
    """A page of 100 noisy inputs over a year of hours. Only the policy's worst episode has a spike, at its middle."""
    result, random = compared(1, 2), np.random.default_rng(0)
    for player in PLAYER_COLOURS:
        result.traces[player] = trace = Trace(Path(player))
        for episode in range(3):
            rows = random.uniform(-1, 1, size=(102, 8760)).astype(np.float32)
            rows[99, 5000] += 90 * ((player, episode) == ("policy", 0))
            inputs = {f"input {number}": row * 10 ** (number % 20 - 9) for number, row in enumerate(rows[:100])}
            trace.save(0, episode, Steps(inputs, {"valve": rows[100]}, {"reward": rows[101]}, {}))
    Path("year.html").write_text(evidence_page("Plant", {}, [result]), "utf-8")
    return Path("year.html")


def test_a_year_of_100_inputs_is_small_and_shows_its_spike(year):
    assert year.stat().st_size < 2.5e6
    highest = []
    for chart in re.findall(r'<svg[^>]*"input 99,.*?</svg>', year.read_text("utf-8"), re.DOTALL):
        path = re.search(f'stroke="{PLAYER_COLOURS["policy"]}".* d="(.*?)"', chart)[1]
        highest.append(min((float(y), float(x)) for x, y in re.findall(r"([\d.]+),([\d.]+)", path)))
    (typical, _), (worst, place) = highest
    assert worst < TOP + 10 < TOP + 40 < typical
    assert 285 < place < 305


def test_the_page_shows_each_limit_and_details_a_cell_that_breaks_one(trained, rltrain, _in_this_process):
    run = trained(f"env.id=signals:Room agent=sac {BRIEF}").folder
    limits = ("+limits.alarm.per_episode=9,0.5,null", "+limits.t.per_step=20")
    result = rltrain("eval", run, *limits, "--baseline", "signals:thermostat", "--html", "page.html")
    assert [line.count("(met)") for line in result.out.splitlines()[2:5]] == [2, 1, 1]
    page = html.unescape(Path("page.html").read_text("utf-8"))
    for words in (
        "it is shown to keep its limits in 2 and breaks one in 1.",
        "In detail: limits.alarm.per_episode=0.5<",
        "it does not keep its limit on alarm.",
        "Policy: The limit of 0.5 per episode on alarm is not met.",
        "Baseline: The limit of 20 per step on t is met",
        "t (the dashes are the limit on its mean)",
    ):
        assert words in page
    # The alarm is given on one step of each episode, so each player has seven dots at 1, the top of the scale.
    chart = re.search(r'<svg[^>]*"alarm in each episode.*?</svg>', page, re.DOTALL)[0]
    assert re.findall(r",([\d.]+)h0", chart)[-14:] == [str(TOP)] * 14


def test_a_cell_that_breaks_a_limit_is_detailed_before_one_that_leaves_it_unproven(trained, rltrain, _in_this_process):
    run = trained(f"env.id=signals:Room agent=sac {BRIEF}").folder
    result = rltrain("eval", run, "+limits.alarm.per_episode=1.01,0.5", "--html", "page.html")
    assert re.findall(r"\((\w+)\)", result.out) == ["unproven", "broken"]
    assert "In detail: limits.alarm.per_episode=0.5<" in Path("page.html").read_text("utf-8")


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_a_browser_shows_names_as_text_and_clips_nothing(trained, rltrain, _in_this_process, year):
    run = trained(f"env.id=signals:Hostile agent=sac {BRIEF}").folder.rename("a&lt;b")
    grid = ("env.kwargs.dice='<script>',own", "env.kwargs.leak=0.001,0.1,0.5", "--episodes", 2)
    result = rltrain("eval", run, *grid, "--baseline", "random", "--html", "grid.html")
    assert (result.status, result.out.splitlines()[-1]) == (0, "Page: grid.html")
    assert "Run: a&amp;lt;b" in Path("grid.html").read_text("utf-8")
    wide, narrow, long = pages = in_browser(("grid.html", 1200), ("grid.html", 360), (year, 1200))
    assert [[page[name] for name in ("active", "overflow", "unparsed", "clipped")] for page in pages] == [
        [0, 0, 0, []]
    ] * 3
    assert wide["title"] == narrow["title"] == "A policy's evaluation on signals:Hostile"
    assert wide["titles"][:2] == ["Return, with dice='<script>'", "Return, with dice=own"]
    assert sum(signals.HOSTILE[:17] in title for title in wide["titles"]) == 4
    assert sum(title.startswith("input") for title in long["titles"]) == 200

import json
import os
import signal
from pathlib import Path

import pytest
from support import linux_only, tiny

from rltrain import load_policy
from rltrain.run.job import job_of
from rltrain.sweeps.supervisor import Supervisor
from rltrain.system import files

EAGER = "trainer.compile=eager"
BRIEF = f"trainer.total_steps=2 {EAGER}"
TOO_LARGE = {
    "-m seed=range(10000000)": "seed: this sweep has 10,000,000 jobs, and the limit is 10,000",
    "-m hydra/sweeper=optuna seed=range(1000000000)": "the limit is 10,000",
    "sampler.num_envs=1e6": "sampler.num_envs: must be a whole number of at least 1 and at most 100,000",
    "agent=ppo sampler.steps_per_collect=1e9": "sampler.steps_per_collect: a round of 2,000,000,000 steps would need",
    "agent=rainbow agent.atoms=1e9": "agent.atoms",
    "agent=iqn agent.quantiles=1000 trainer.batch_size=1e5": "trainer.batch_size: an update on 100,000 transitions",
    "trainer.total_steps=1e18": "trainer.total_steps",
    "network.hidden=[1000000,1000000]": "network.hidden: layers of [1000000, 1000000]",
    "env.frame_stack=1e9": "env.frame_stack",
    "trainer.eval_episodes=1e12": "trainer.eval_episodes",
    "env.id=rigs:ManyActions buffer.capacity=1e7": "buffer.capacity: this replay needs",
    "-cd configs +experiment=deep": "nested too deeply",
    "-cd configs +experiment=endless": "",
}


@linux_only
@pytest.mark.parametrize("words", TOO_LARGE)
def test_a_size_past_its_limit_gets_one_line(rltrain, words):
    import resource

    Path("configs/experiment").mkdir(parents=True)
    Path("configs/experiment/deep.yaml").write_text("a: " + "[" * 600 + "]" * 600)
    Path("configs/experiment/endless.yaml").write_text("a: &a [*a]")
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    caps = {resource.RLIMIT_AS: used + 2**31, resource.RLIMIT_CPU: int(sum(os.times()[:2])) + 20}
    before = {kind: resource.getrlimit(kind) for kind in caps}
    try:
        for kind, cap in caps.items():
            resource.setrlimit(kind, (cap, before[kind][1]))
        result = rltrain(*tiny(words.split()))
    finally:
        for kind, limits in before.items():
            resource.setrlimit(kind, limits)
    assert (result.status, len(result.err.splitlines()), TOO_LARGE[words] in result.err) == (1, 1, True), result.err


@pytest.mark.parametrize(("more", "compositions"), [("", 2), ("+env.kwargs.length=${seed}", 4)])
def test_jobs_that_differ_in_seed_are_composed_once_unless_it_is_referred_to(sweep, monkeypatch, more, compositions):
    drafts, seen = [], []
    monkeypatch.setattr(Supervisor, "run", lambda _, jobs, announce: drafts.extend(jobs) or {})
    monkeypatch.setattr("rltrain.sweeps.planning.dry_run", lambda *_: None)
    monkeypatch.setattr("rltrain.sweeps.planning.job_of", lambda *given: seen.append(given) or job_of(*given))
    assert sweep("env.id=toys:Toy seed=1,2 agent.lr=0.1,0.2", more).out.startswith("Checking 4 jobs.")
    assert (len(seen), sorted(job.config["seed"] for job in drafts)) == (compositions, [1, 1, 2, 2])


@linux_only
def test_a_closed_pipe_loses_nothing_and_a_hang_up_saves(fork):
    words = tiny(["env.id=rigs:Signals", f"+env.kwargs.number={signal.SIGHUP:d}", "hydra.run.dir=run", EAGER])
    status = fork(*words, has_output=False).wait(90)
    summary = json.loads(Path("run/summary.json").read_text())
    assert (status, summary["status"], summary["checkpoint_step"]) == (129, "interrupted", 40)


@pytest.mark.parametrize("header", ["---\n# @package _global_\n", "%YAML 1.1\n--- # @package _global_\n", ""])
def test_a_files_header_is_found_or_named(rltrain, header):
    Path("configs/experiment").mkdir(parents=True)
    Path("configs/experiment/mine.yaml").write_text(f"{header}defaults:\n  - override /env: taxi\nseed: 77\n")
    result = rltrain("-cd", "configs", "+experiment=mine", "--cfg", "job")
    assert result.out.startswith("seed: 77") if header else "must begin with the line `# @package" in result.err


def test_a_blank_line_in_the_curves_loses_nothing(trained, rltrain):
    run = trained(EAGER)
    curves = run.folder / "metrics.jsonl"
    curves.write_text(curves.read_text().replace("\n", "\n\n", 1).rstrip())
    rltrain("resume", run.folder, "trainer.total_steps=280")
    assert [line["step"] for line in run.metrics] == list(range(40, 281, 40))


@pytest.mark.parametrize(
    ("name", "text"), [("config.yaml", "[1"), ("config.yaml", "{}"), ("summary.json", ""), ("summary.json", "{}")]
)
def test_the_checkpoint_stands_in_for_a_damaged_file(trained, rltrain, name, text):
    run = trained(EAGER)
    score = run.summary["eval_return"]
    (run.folder / name).write_text(text)
    assert json.loads(rltrain("report", run.folder, "--json").out)["groups"][0]["mean"] == score
    assert rltrain("resume", run.folder, "trainer.total_steps=244").status == 0
    assert run.summary["env_steps"] == 244


def test_a_report_that_cannot_be_written_is_still_printed(trained, rltrain, monkeypatch):
    run = trained(EAGER)

    def refuse(path):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(files, "replacing", refuse)
    result = rltrain("report", run.folder)
    assert (result.status, "IQM" in result.out, "No page was written" in result.out) == (0, True, True)


def test_a_failed_runs_best_policy_is_kept(train):
    failing = "env.id=toys:Fragile +env.kwargs.way=raise trainer.eval_every=20 trainer.compile=eager"
    assert train(failing, folder="run").status == 1
    best = load_policy("run", best=True)._model.sha256()
    assert train(failing, folder="run").status == 1
    assert load_policy("run", best=True)._model.sha256() == best
    assert f"kept as {Path('run/checkpoints/best-earlier-1.npz')}" in train(BRIEF, folder="run").out
    assert load_policy("run/checkpoints/best-earlier-1.npz")._model.sha256() == best

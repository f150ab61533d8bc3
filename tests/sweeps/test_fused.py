import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from support import AGENTS, field, tiny, wait_for

from rltrain.execution import compiler
from rltrain.replay import memory
from rltrain.runs.checkpoints import Checkpoints
from rltrain.trees import leaves

FUSED = "hydra/launcher=fused"


def weights_of(folder):
    return np.concatenate([np.ravel(a) for a in leaves(Checkpoints(Path(folder)).load_latest()["policy"]["weights"])])


def stacks():
    return json.loads(Path("sweep/sweep.json").read_text())["stacks"]


def start_again(name):
    Path("sweep").rename(name)


VARIANTS = {agent: f"agent={agent}" for agent in AGENTS} | {
    "global generators": "env.id=toys:GloballyRandom +env.kwargs.length=1 sampler.num_envs=1 +env.kwargs.terminates=false",
    "masks and a game": "env=pettingzoo env.id=boards:Nim agent.dueling=true normalizer.rewards=true",
    "images": "env.id=toys:Spaces +env.kwargs.observations=nested network.layer_norm=true normalizer.observations=true",
}


@pytest.mark.parametrize("name", VARIANTS)
def test_first_updates_match_the_same_job_alone(sweep, train, name):
    common = f"{VARIANTS[name]} trainer.total_steps=64 trainer.eval_max_steps=20 agent.lr=1e-3"
    common += " env=pendulum" * (name in ("sac", "td3", "crossq"))
    result = sweep(FUSED, common, "seed=0,1 agent.gamma=0.5,0.9")
    assert (result.status, "Training 4 jobs as one" in result.out, "stacking" in result.err) == (0, True, False)
    alone = train(common, "seed=1 agent.gamma=0.9")
    fused, other = (weights_of(f"sweep/gamma-{gamma}_seed-1") for gamma in (0.9, 0.5))
    # Adam turns the rounding noise of a gradient that should be 0, as before batch norm, into whole steps.
    assert np.mean(np.abs(fused - weights_of(alone.folder)) < 1e-6) > (0.8 if name == "crossq" else 0.995)
    assert np.abs(fused - other).max() > 1e-5
    logged = json.loads(Path("sweep/gamma-0.9_seed-1/metrics.jsonl").read_text().splitlines()[-1])
    losses = [tag for tag in logged if tag.startswith("loss/")]
    assert [logged[tag] for tag in losses] == pytest.approx([alone.metrics[-1][tag] for tag in losses], abs=2e-3)


@pytest.mark.skipif(not compiler.has_compiler(), reason="there is no C++ compiler")
@pytest.mark.slow
def test_a_compiled_stack_agrees_too(sweep, train, monkeypatch):
    monkeypatch.setitem(compiler._OPTIONS, "aot_inductor.compile_wrapper_opt_level", "O0")
    result = sweep(FUSED, "trainer.total_steps=64 trainer.compile=true buffer.per.alpha=0.2,0.9")
    assert ("Compiling the update for 2 jobs" in result.out, result.err) == (True, "")
    alone = train("trainer.total_steps=64 buffer.per.alpha=0.9")
    assert weights_of("sweep/alpha-0.9") == pytest.approx(weights_of(alone.folder), abs=1e-5)


def test_a_failure_or_an_early_stop_leaves_the_others_as_they_were(sweep):
    sweep(FUSED, "agent.lr=1e-3,2e-3,3e-3")
    unbothered = field("weights_sha256")["lr-0.001"]
    start_again("unbothered")
    result = sweep(FUSED, "agent.lr=1e-3,1e30,3e-3")
    assert (result.status, field("status")["lr-1e+30"], field("weights_sha256")["lr-0.001"]) == (
        1,
        "failed",
        unbothered,
    )
    logs = {name: Path("sweep", name, "train.log").read_text() for name in field("status")}
    assert [name for name, text in logs.items() if "diverged" in text] == ["lr-1e+30"]
    assert [text.count("Finished") for text in logs.values()] == [1, 1, 0]
    start_again("failed")
    sweep(FUSED, "agent.lr=1e-3 trainer.stop_at_return=null,1,2")
    assert (list(field("env_steps").values()), field("weights_sha256")["stop_at_return-null"]) == (
        [120, 120, 240],
        unbothered,
    )


@pytest.mark.parametrize("agent", ["agent=dqn", "agent=td3 env=pendulum trainer.eval_max_steps=5"])
def test_a_stopped_sweep_resumes_exactly_and_a_job_resumed_alone_says_that_it_is_not(
    sweep, rltrain, stopping_after, agent
):
    sweep(FUSED, agent, "seed=0,1,2")
    unbroken = field("weights_sha256")
    start_again("unbroken")
    with stopping_after(401):
        assert sweep(FUSED, agent, "seed=0,1,2").status == 143
    assert set(field("status").values()) == {"interrupted"}
    assert "fused as job 1 of 3" in rltrain("resume", "sweep/seed-0").err
    assert rltrain("resume", "sweep").status == 0
    assert list(field("resume_exact").values()) == [False, True, True]
    assert list(field("weights_sha256").values())[1:] == list(unbroken.values())[1:]
    score = json.loads(rltrain("eval", "sweep/seed-2", "--json").out)["return_mean"]
    assert score == field("eval_return")["seed-2"]
    assert json.loads(rltrain("report", "sweep", "--json").out)["groups"][0]["n"] == 3


def test_each_job_has_its_own_global_generators(sweep):
    sweep(FUSED, "env.id=toys:GloballyRandom seed=0,1")
    first = field("weights_sha256")["seed-0"]
    start_again("first")
    sweep(FUSED, "env.id=toys:GloballyRandom seed=0,2")
    assert field("weights_sha256")["seed-0"] == first


def test_jobs_that_differ_in_shape_form_their_own_stacks(sweep):
    result = sweep(FUSED, "trainer.total_steps=60 agent=rainbow agent.atoms=5,7 trainer.batch_size=8,16 seed=0,1")
    assert (result.status, result.out.count("Training 2 jobs as one")) == (0, 4)
    assert {tuple(name[:-1] for name in names) for names in stacks()} == {(names[0][:-1],) * 2 for names in stacks()}


def test_stacks_are_sized_to_memory(sweep, monkeypatch):
    monkeypatch.setattr(memory, "memory_limit", lambda: 12_000_000)
    assert sweep(FUSED, "trainer.total_steps=60 buffer.capacity=60000 seed=range(4)").status == 0
    assert stacks() == [["seed-0", "seed-1"], ["seed-2", "seed-3"]]


@pytest.mark.parametrize(("network", "reason"), [("Regularised", "dropout"), ("Branching", "cannot be traced")])
def test_what_cannot_be_stacked_runs_alone_with_one_line(sweep, train, network, reason):
    own = f"network._target_=parts.{network} network.hidden=null trainer.total_steps=60"
    result = sweep(FUSED, own, "seed=0,1")
    (line,) = [line for line in result.out.splitlines() if line.startswith("[seed-1] Runs alone")]
    assert reason in line
    assert field("weights_sha256")["seed-1"] == train(own, "seed=1").weights


def test_under_optuna(sweep):
    result = sweep(FUSED, "hydra/sweeper=optuna hydra.sweeper.n_trials=3 agent.lr=interval(1e-4,1e-2) seed=0,1")
    assert (result.status, "Training 6 jobs as one" in result.out, "The best is trial" in result.out) == (0, True, True)


def test_ctrl_c_saves_every_job(launch):
    process = launch("-m", *tiny([FUSED, "seed=0,1", "trainer.total_steps=1e7", "hydra.sweep.dir=sweep"]))
    wait_for(lambda: Path("sweep/seed-1/checkpoints/best.npz").exists())
    os.killpg(process.pid, signal.SIGINT)
    output = process.communicate(timeout=60)[0]
    assert (process.returncode, "Traceback" in output, output.count("Saving, then stopping")) == (130, False, 1)
    assert field("checkpoint_step") == field("env_steps")
    assert set(field("status").values()) == {"interrupted"}


def test_an_error_inside_the_stack_fails_its_own_job_alone(sweep):
    network = "network._target_=parts.Binned network.hidden=null trainer.total_steps=80"
    sweep(FUSED, network, "agent.lr=1e-3,1e3")
    assert field("status") == {"lr-0.001": "finished", "lr-1000.0": "failed"}
    beside_a_failure = field("weights_sha256")["lr-0.001"]
    start_again("first")
    sweep(FUSED, network, "agent.lr=1e-3,2e-3")
    assert field("weights_sha256")["lr-0.001"] == beside_a_failure

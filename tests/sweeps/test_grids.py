import json
from pathlib import Path

import pytest
from support import field

from rltrain.sweeps.planning import name_for
from rltrain.utils.overrides import varying_keys

# So few updates take less time than tracing would.
EAGER = "trainer.compile=eager"
SHORT = f"{EAGER} trainer.total_steps=60"


def test_a_job_in_a_sweep_equals_the_same_job_alone(train, sweep):
    network = "network._target_=parts.Regularised network.hidden=null trainer.total_steps=60"
    assert sweep(EAGER, network, "seed=2,3").status == 0
    assert field("weights_sha256")["seed-3"] == train(EAGER, "seed=3", network).weights


@pytest.mark.parametrize(
    ("grid", "words"),
    [
        ("agent.lr=0.1,-1", "agent.lr: must be"),
        ("agent=dqn,sac", "SAC cannot act"),
        ("env.id=CartPole-v1,Acrobat-v1", "Did you mean Acrobot-v1?"),
        ("env.id=toys:Toy +env.kwargs.lenght=1,2", "Check env.kwargs"),
        ("agent.lr=interval(0.1,1)", "hydra/sweeper=optuna"),
    ],
)
def test_one_bad_job_refuses_the_grid_and_leaves_nothing(sweep, grid, words):
    result = sweep(grid)
    assert (result.status, words in result.err, Path("sweep").exists()) == (1, True, False)


def test_failed_jobs_are_shown_at_once_and_do_not_stop_the_others(sweep, rltrain):
    result = sweep(EAGER, "env.id=toys:Fragile +env.kwargs.way=raise,sound,also/raise trainer.total_steps=80")
    assert field("status") == {
        "way-raise": "failed",
        "way-sound": "finished",
        "way-raise_2": "failed",
    }
    assert result.status == 1
    for job, cause in (("way-raise", "told to raise"), ("way-raise_2", "told to also/raise")):
        assert f"Error: [{job}] Env 0 failed" in result.err
        assert cause in Path("sweep", job, "train.log").read_text()
        assert any(line.split()[:2] == [job, "failed"] and cause in line for line in result.out.splitlines())
    assert json.loads(rltrain("report", "sweep", "--json").out)["failed"] == ["sweep/way-raise", "sweep/way-raise_2"]


def test_jobs_are_matched_by_config_so_the_grid_may_grow(sweep):
    sweep(SHORT, "seed=0,1")
    grown = sweep(SHORT, "seed=1,0 agent.lr=1e-3,0.0005")
    assert list(field("status")) == ["lr-0.001_seed-0", "lr-0.001_seed-1", "seed-0", "seed-1"]
    assert (grown.status, grown.out.count("Training")) == (0, 2)
    assert sweep(EAGER, "trainer.total_steps=80 seed=0,1").out.count("Resuming from step 60") == 2
    # A budget that the grid compares gets a run of its own, with its own schedules.
    assert "Resuming" not in sweep(EAGER, "trainer.total_steps=80,90 seed=0").out
    assert sorted(field("env_steps").values()) == [60, 60, 80, 80, 90]


def test_a_stopped_sweep_resumes_from_its_folder_alone(sweep, rltrain, train, stopping_after):
    Path("configs/mine").mkdir(parents=True)
    Path("configs/mine/slow.yaml").write_text("# @package _global_\nagent:\n  lr: 1e-5\n")
    with stopping_after(300):
        stopped = sweep(EAGER, "seed=0,1 --config-dir configs +mine=slow")
    assert (stopped.status, field("status")) == (143, {"seed-0": "interrupted"})
    assert "seed-1  not started" in stopped.out
    Path("configs/mine/slow.yaml").unlink()
    moved = Path("sweep").rename("my résumé's")
    assert "agent.lr: 1e-05 -> 0.1" in rltrain("resume", moved, "agent.lr=0.1").err
    assert rltrain("resume", moved, "sampler=threads").status == 0
    assert field("weights_sha256", moved)["seed-0"] == train(EAGER, "agent.lr=1e-5").weights
    assert "Training" not in rltrain("resume", moved).out


def test_names_are_short_flat_and_free_of_what_an_override_cannot_hold():
    jobs = [
        {"seed": "0", "a.lr": "1e-3", "b.lr": "[64,64]", "trainer.init_from": "'../my runs/é/best one/'", "same": "1"},
        {"seed": "1", "a.lr": "-1", "b.lr": "..", "trainer.init_from": "x" * 300, "same": "1"},
    ]
    assert [name_for(job, varying_keys(jobs), []) for job in jobs] == [
        "a.lr-1e-3_b.lr-64x64_init_from-best_one_seed-0",
        f"a.lr--1_b.lr-none_init_from-{'x' * 20}_seed-1",
    ]
    assert name_for({"id": "A"}, ["id"], ["id-a"]) == "id-A_2"


def test_an_extension_can_be_taken_back_and_a_compared_key_is_kept(sweep, rltrain, stopping_after):
    sweep(SHORT, "agent.lr=1e-3,2e-3")
    with stopping_after(30):
        assert rltrain("resume", "sweep", "trainer.total_steps=1e7").status == 143
    assert rltrain("resume", "sweep", "trainer.total_steps=200").status == 0
    assert list(field("env_steps").values()) == [200, 200]
    assert "is what this sweep compares" in rltrain("resume", "sweep", "agent.lr=1e-3").err
    assert "keep their settings" in rltrain("resume", "sweep", "trainer.log_every=9").err


def test_a_key_typed_with_later_seeds_parts_no_group(sweep, rltrain):
    sweep(SHORT, "seed=0")
    sweep(SHORT, "seed=1 trainer.log_every=7")
    assert [group["n"] for group in json.loads(rltrain("report", "sweep", "--json").out)["groups"]] == [2]

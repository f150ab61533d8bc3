import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import field, random_batch, small_model, updater_for

from rltrain import load_policy
from rltrain.agents import iql
from rltrain.learning.losses import expectile_loss
from rltrain.replay.mixed import MixedReplay

MATCH = "env.id=toys:Match"
ONLINE = f"agent=auto {MATCH} trainer.total_steps=240 data.updates=20"
SHORT_ONLINE = ONLINE.replace("240", "80")
SIGNS = np.float32([[-1, 0], [1, 0]])


@pytest.mark.parametrize("continuous", [False, True])
def test_iql_finds_the_best_action_in_random_play_and_bc_copies_its_data(offline, logs, continuous):
    arrays = logs(continuous, episodes=200)
    settings = "data.updates=300 agent.lr=1e-2 agent.gamma=0.5 trainer.batch_size=64 trainer.log_every=300"
    settings += " trainer.eval_every=null trainer.compile=false"
    best = [-0.5, 0.5] if continuous else [0, 1]
    assert load_policy(offline(arrays, settings).folder).act(SIGNS).ravel() == pytest.approx(best, abs=0.15)
    worst = np.array(best[::-1])[(arrays["observations"][:, 0] > 0).astype(int)]
    cloned = offline(arrays | {"actions": worst}, settings, "agent=bc")
    assert load_policy(cloned.folder).act(SIGNS).ravel() == pytest.approx(best[::-1], abs=0.03)
    assert cloned.summary["held_out"]["action_error"] < 0.05


def test_iqls_targets_and_losses_by_hand():
    assert expectile_loss(torch.tensor([2.0, -2.0]), torch.tensor(0.75)).tolist() == [3, 1]
    np.savez("logs.npz")
    model = small_model("agent=iql data.source=logs.npz normalizer.observations=false normalizer.rewards=false")
    batch, agent = random_batch(model), model.agent
    before, after = (0.1 * agent.value(model.state["value"], states) for states in (batch.states, batch.next_states))
    logits, _ = agent.actor(model.state["actor"], batch.states)
    # The critics both start at 0, so nothing speaks against the greatest sharpness.
    emphasis = (10 * agent.beta * -before / before.square().mean().sqrt()).exp().clamp(max=100)
    expected = {
        "loss/value": (batch.weights * torch.where(before < 0, 0.85, 0.15) * before.square()).mean(),
        "loss/critic": (batch.weights * (batch.rewards + batch.discounts * after).square()).mean(),
        "loss/actor": -(
            batch.weights * emphasis / emphasis.mean() * logits.log_softmax(1).gather(1, batch.actions)
        ).mean(),
    }
    updater = updater_for(model, batch)
    updater.update(0, 0)
    metrics = updater.drain_metrics()
    assert {name: metrics[name] for name in expected} == pytest.approx(
        {k: v.item() for k, v in expected.items()}, rel=1e-4
    )


def test_advantages_count_for_as_much_as_they_stand_out_from_the_critics_disagreement():
    advantages = torch.tensor([3.0, -3.0])
    assert [iql.inverse_temperature(advantages, torch.tensor([gap, -gap])).item() for gap in (6.0, 1.0, 0.01)] == [
        0.5,
        3,
        10,
    ]


def test_with_no_env_it_claims_no_score_and_measuring_changes_nothing(offline, logs, rltrain):
    settings = "optimizer._target_=torch.optim.NAdam"
    run, unwatched = (offline(logs(), settings, f"trainer.eval_every={every}") for every in (10, "null"))
    assert (run.summary["eval_return"], run.summary["env_steps"], run.summary["updates"]) == (None, 0, 30)
    assert [line["step"] for line in run.metrics if "held_out/loss_critic" in line] == [10, 20, 30]
    assert not [tag for line in run.metrics for tag in line if tag.startswith("eval/")]
    assert "acts in Discrete(2)" in run.out and "no score" in run.out and run.weights == unwatched.weights
    assert "had no env" in rltrain("eval", run.folder).err
    assert "from update 30 scores" in rltrain("eval", run.folder, MATCH).out
    assert "but this env observes float32[4]" in rltrain("eval", run.folder, "env.id=CartPole-v1").err
    assert "from update 30" in rltrain("export", run.folder, "--output", "policy.pt2").out
    assert json.loads(rltrain("report", run.folder, "--json").out)["unscored"] == [str(run.folder)]


@pytest.mark.parametrize(
    "overrides",
    ["agent=bc buffer=per trainer.eval_every=10", f"{MATCH} trainer.eval_envs=0 trainer.eval_every=10", SHORT_ONLINE],
)
def test_stops_change_nothing(offline, logs, stopping_after, overrides):
    unbroken = offline(logs(), overrides)
    for looks in (7, 45) if overrides == SHORT_ONLINE else (12,):
        with stopping_after(looks):
            assert offline(None, overrides, folder="stopped").status == 143
    resumed = offline(None, overrides, folder="stopped")
    assert (resumed.weights, resumed.summary["resume_exact"]) == (unbroken.weights, True)
    assert resumed.curves == unbroken.curves


def test_a_checkpoint_holds_the_datas_hash_and_not_the_data(offline, logs, rltrain):
    run = offline(
        logs(episodes=20_000)
        | {
            "timeouts": np.zeros(100_000),
            "terminals": np.arange(100_000) % 5000 == 4999,
            "next_observations": np.ones((100_000, 2)),
            "observations": np.ones((100_000, 2)),
        }
    )
    assert max(file.stat().st_size for file in (run.folder / "checkpoints").iterdir()) < 100_000
    shutil.move("logs.npz", "moved.npz")
    assert "there is no file" in rltrain("resume", run.folder, "data.updates=40").err
    assert rltrain("resume", run.folder, "data.updates=40", "data.source=moved.npz").status == 0
    assert run.summary["updates"] == 40
    np.savez("moved.npz", **logs())
    assert "has changed since" in rltrain("resume", run.folder, "data.updates=50").err
    assert "has changed since" in offline(None, "data.source=moved.npz data.updates=40", folder=run.folder).err


def test_the_data_keeps_its_share_and_its_own_priorities_after_replay_has_wrapped(offline, logs, monkeypatch):
    shares, buffers, sample = [], [], MixedReplay.sample

    def watched(buffer, size, out):
        buffers.append(buffer)
        shares.append((sample(buffer, size, out).rewards >= 7).float().mean().item())

    monkeypatch.setattr(MixedReplay, "sample", watched)
    arrays = logs() | {"rewards": np.linspace(7, 8, 200)}
    run = offline(
        arrays, ONLINE.replace("auto", "dqn"), "buffer=per buffer.capacity=20 data.share=0.25 buffer.n_step=1"
    )
    assert (run.summary["env_steps"], run.summary["updates"]) == (240, 70)
    assert shares == [1] * 20 + [0.25] * 50
    assert (len(buffers[0].data), len(buffers[0].online)) == (200, 20)
    last = run.metrics[-1]
    assert last["replay/data_priority_min"] < last["replay/data_priority_max"]
    assert last["replay/priority_min"] < last["replay/priority_max"]


def test_auto_takes_a_logged_choice_for_the_best_where_rewards_say_nothing(offline, logs):
    arrays = logs()
    settings = (
        "agent=auto env.id=toys:Constant trainer.total_steps=8 data.updates=60 agent.lr=3e-3 trainer.eval_episodes=0"
    )
    for choice in (0, 1):
        # Costs alone would make the choice that was never tried look better.
        run = offline(
            arrays | {"actions": np.full(200, choice), "rewards": -np.linspace(1, 2, 200)},
            settings,
            "agent.imitation=5",
        )
        assert load_policy(run.folder).act(SIGNS).tolist() == [choice] * 2


def test_a_sweep_and_its_report_count_in_updates(sweep, logs, rltrain):
    np.savez("logs.npz", **logs())
    assert (
        sweep(
            f"agent=bc,iql {MATCH} data.source=logs.npz data.updates=10 trainer.total_steps=0 trainer.compile=eager"
        ).status
        == 0
    )
    assert "after 20 updates" in rltrain("resume", "sweep", "data.updates=20").out
    assert field("updates") == {"agent-bc": 20, "agent-iql": 20}
    assert "toys:Match, 20 updates" in rltrain("report", "sweep").out
    assert ">updates<" in Path("sweep/report-curves-1-steps.svg").read_text()


def test_an_offline_agent_takes_no_env_step_unless_told_to(rltrain):
    assert "total_steps: 0" in rltrain("agent=iql", "env=mujoco", "--cfg", "job").out
    assert "id: null" in rltrain("agent=iql", "data.source=logs.npz", "--cfg", "job").out


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.source=null data.updates=null", "IQL learns from a data set"),
        ("data.source=null agent=dqn", "data.updates: is unused"),
        ("data.source=null data.updates=null agent=dqn", "trainer.total_steps: must be at least 1"),
        ("agent=ppo", "PPO learns only from its own steps"),
        ("trainer.total_steps=10", "since no env is named"),
        (f"agent=bc {MATCH} trainer.total_steps=10", "would only copy itself"),
        ("data.updates=0", "data.updates: must be at least 1"),
        ("trainer.stop_at_return=1", "no env is named"),
        ("env=pettingzoo env.id=boards:Nim", "two-player"),
    ],
)
def test_what_cannot_work_is_refused_by_name(offline, logs, overrides, message):
    run = offline(logs(), overrides)
    assert run.status == 1 and message in run.err

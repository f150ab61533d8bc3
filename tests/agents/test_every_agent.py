import numpy as np
import pytest
import torch
from support import AGENTS, CONTINUOUS, DISCRETE, random_batch, small_model, updater_for

from rltrain import load_policy
from rltrain.utils.trees import leaves

REPLAY = [name for name in AGENTS if name != "ppo"]
KINDS = [(name, False) for name in DISCRETE] + [(name, True) for name in CONTINUOUS]
QUICK = "network.hidden=[32] trainer.batch_size=32 trainer.eval_every=null trainer.log_every=200 agent.lr=1e-2"


@pytest.mark.parametrize(("agent", "continuous"), KINDS)
def test_learns_a_tiny_env(train, agent, continuous):
    pace = (
        "trainer.total_steps=800 buffer.epochs=4"
        if agent == "ppo"
        else f"trainer.total_steps={600 if agent == 'crossq' else 400} trainer.updates_per_step=1"
    )
    env = f"env.id=toys:Match +env.kwargs.continuous={continuous} trainer.eval_episodes=10 agent.gamma=0.5"
    assert train(f"agent={agent} agent.final_lr_fraction=0", env, pace, QUICK).summary["eval_return"] > 4.4


@pytest.mark.parametrize(
    ("overrides", "tag"),
    [
        ("agent=dqn agent.target_every_updates=5", "q_mean"),
        ("agent=ppo sampler.steps_per_collect=10 buffer.epochs=8 normalizer.observations=false", "value_mean"),
    ],
)
def test_values_bootstrap_through_a_time_limit(train, overrides, tag):
    env = "env.id=toys:Constant +env.kwargs.terminates=false agent.gamma=0.9 normalizer.rewards=false"
    pace = "" if "ppo" in overrides else "trainer.updates_per_step=1"
    run = train(overrides, env, pace, QUICK, "trainer.total_steps=800 agent.final_lr_fraction=0.1")
    assert run.metrics[-1][f"agent/{tag}"] == pytest.approx(10, abs=0.4)


@pytest.mark.parametrize("agent", AGENTS)
def test_resumes_exactly(train, stopping_after, agent):
    """Tracing is the same for every agent, and would take most of the time, so only DQN's run is traced."""
    continuous = agent in CONTINUOUS
    overrides = f"agent={agent} env={'pendulum' if continuous else 'cartpole'} env.max_episode_steps=17"
    overrides += " normalizer.observations=true normalizer.rewards=true network._target_=parts.Regularised"
    overrides += " network.hidden=null trainer.total_steps=100 trainer.eval_every=null trainer.eval_max_steps=2"
    overrides += " trainer.compile=eager" * (agent != "dqn")
    with stopping_after(75):
        stopped = train(overrides, folder="stopped").summary
    assert (stopped["status"], stopped["updates"] > 0) == ("interrupted", True)
    resumed, unbroken = train(overrides, folder="stopped"), train(overrides)
    assert resumed.weights == unbroken.weights
    assert resumed.summary["resume_exact"]
    # Dropout and batch statistics must be off when acting, for a batch of one too.
    policy = load_policy(resumed.folder)
    observation = policy.observation_space.sample()
    assert np.array_equal(policy.act(observation), policy.act(observation))


@pytest.mark.parametrize("agent", [name for name in REPLAY if name != "crossq"])
def test_a_row_of_weight_zero_does_not_move_the_critic(agent):
    def critic_after(reward, weight):
        model = small_model(f"agent={agent}")
        batch = random_batch(model)
        batch.weights[0], batch.rewards[0] = weight, reward
        updater = updater_for(model, batch)
        errors = updater.update(0, 0)
        return model.state.get("critics", model.state.get("online"))["params"], abs(errors[0])

    (low, low_error), (high, high_error) = critic_after(-5, 0), critic_after(9, 0)
    assert torch.equal(low, high)
    assert low_error != high_error
    weighted, weighted_error = critic_after(9, 0.25)
    assert not torch.equal(weighted, high)
    assert weighted_error == high_error


@pytest.mark.parametrize(
    "overrides",
    [
        "agent=dqn agent.dueling=true",
        "agent=rainbow",
        "agent=rainbow agent.categorical=false agent.noisy=false agent.dueling=false agent.double=false",
        "agent=iqn agent.double=true",
        "agent=iqn agent.munchausen=true agent.noisy=true",
        "agent=ppo",
    ],
)
def test_masks_and_negative_discounts_keep_the_loss_finite(overrides):
    model = small_model(overrides, masks=True)
    updater = updater_for(model, random_batch(model))
    errors = [updater.update(0, step).copy() for step in range(3)]
    assert np.abs(errors).max() < 100
    assert model.is_finite()
    assert np.isfinite(list(updater.drain_metrics().values())).all()


@pytest.mark.parametrize("overrides", ["agent=dqn agent.target_every_updates=2", "agent=td3 agent.target_rate=1"])
def test_the_target_network_gets_its_buffers_too(overrides):
    model = small_model(f"{overrides} network._target_=parts.Regularised")
    updater = updater_for(model, random_batch(model), "traced")
    online, target = ("online", "target") if "dqn" in overrides else ("critics", "target_critics")

    def equal():
        return [
            torch.equal(*pair) for pair in zip(leaves(model.state[online]), leaves(model.state[target]), strict=True)
        ]

    updater.update(0, 0)
    assert not any(equal())
    updater.update(0, 1)
    assert all(equal())


def test_buffers_may_be_reassigned_or_infinite():
    model = small_model("network._target_=parts.OwnStatistics agent.target_every_updates=2")
    updater = updater_for(model, random_batch(model), "traced")
    for step in range(3):
        updater.update(0, step)
    assert [[t.item() for t in leaves(model.state[name]["buffers"])] for name in ("online", "target")] == [
        [3, -np.inf],
        [2, -np.inf],
    ]


def test_ppo_ratios_are_one_until_something_changes(train):
    run = train(
        "agent=ppo agent.lr=1e-20 network._target_=parts.Regularised network.hidden=null buffer.epochs=1 trainer.batch_size=40",
        "trainer.total_steps=80 trainer.compile=eager",
    )
    assert max(abs(line["agent/kl"]) for line in run.metrics) < 1e-7


def test_crossq_s_actor_learns_its_statistics_and_acts_on_them_alone():
    model = small_model("agent=crossq agent.actor_every_updates=1")
    batch = random_batch(model)
    before = [buffer.clone() for buffer in leaves(model.state["actor"]["buffers"])]
    updater_for(model, batch).update(0, 0)
    assert before
    assert not any(map(torch.equal, before, leaves(model.state["actor"]["buffers"])))
    together, alone = (model.act(model.state, states, None, None, {})[0] for states in (batch.states, batch.states[:1]))
    assert torch.allclose(together[:1], alone, atol=1e-6)

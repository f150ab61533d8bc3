import edits
import gymnasium as gym
import numpy as np
import pytest
import torch
import toys

from rltrain import DirectSampler, DirectSamplerCore
from rltrain.sampler import episodes

NORMALIZE = "env.wrappers=[gymnasium.wrappers.Normalize{}]"


@pytest.fixture
def resumed(train, stopping_after):
    def run(overrides):
        with stopping_after(151):
            assert train(overrides, folder="stopped").summary["status"] == "interrupted"
        return train(overrides, folder="stopped")

    return run


@pytest.mark.parametrize(
    "overrides",
    [
        "env.id=rigs:SavedDays",
        "env.id=rigs:SavedDays sampler=threads env.frame_stack=2",
        f"env.id=toys:Match {NORMALIZE.format('Reward')}",
        "env.id=rigs:Unseeded",
        "env.id=rigs:wrapped_vector env.vectorized=true",
        "env.id=rigs:wrapped_vector env.vectorized=true env.wrappers=[rigs.CountsBatches] sampler.num_envs=1",
    ],
)
def test_lasting_state_and_every_generator_resume_exactly(train, resumed, overrides):
    run = resumed(overrides)
    assert (run.weights, run.summary["resume_exact"]) == (train(overrides).weights, True)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ("env.id=rigs:Curriculum", "Curriculum.episodes came back different"),
        ("env.id=rigs:HiddenLength trainer.eval_max_steps=5", "HiddenLength.length came back different"),
        ("env.id=rigs:HalfSaved", "HalfSaved.wins came back different"),
        ("env.id=rigs:annealed", "TransformReward.func came back different"),
        ("optimizer._target_=edits.CountingOptimizer", "CountingOptimizer.count is kept outside"),
        ("network._target_=edits.Hooked network.hidden=null", "Fading.calls is kept outside"),
        ("env.id=rigs:BadlySavedDays", "not exact"),
        ("agent._target_=edits.OwnOptimizer", "OwnOptimizer.optimizer is kept outside the agent's state"),
    ],
)
def test_what_was_not_saved_is_named(resumed, overrides, reason):
    run = resumed(overrides)
    assert (run.status, run.summary["resume_exact"]) == (0, False)
    assert reason in run.err


def test_an_episode_that_is_too_long_to_replay_is_cut_at_once(monkeypatch):
    def core():
        return DirectSamplerCore.build(lambda: toys.Toy(length=0))

    monkeypatch.setattr(episodes, "REPLAY_LIMIT", 10)
    with core() as first, core() as second:
        for _ in range(15):
            DirectSampler(first).collect(lambda *_: np.zeros(1, np.int64))
        second.reset_all_envs()
        monkeypatch.setattr(toys.Toy, "step", None)
        monkeypatch.setattr(second._engine, "step", pytest.fail)
        assert "was cut as a truncation" in second.load_state_dict(first.state_dict())[0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (NORMALIZE.format("Observation"), "missing from the saved policy. Use normalizer.observations=true"),
        ("env.id=rigs:one_object_twice env.vectorized=true", "it gave the same object twice"),
        ("env.id=rigs:Overflowing", "observation holds 300, which its space's dtype uint8 cannot"),
        ("env.id=rigs:Boundless agent=sac", "needs bounded actions"),
        ("env.id=rigs:Mission", "in observation['mission']. To leave it out, add \"env.drop_keys=[mission]\""),
        ("env.id=MinAtar-Pong-v9", "If the package minatar registers it, write env.id=minatar:MinAtar-Pong-v9"),
        ("env.id=pettingzoo.classic.rps.rps:parallel_env", "Its players move at once"),
        ("env=atari +env.kwargs.episodic_life=true", "life_loss_info"),
        (
            "env.id=Blackjack-v1 env.wrappers=[gymnasium.wrappers.ClipAction]",
            "gymnasium/wrappers/transform_action.py, line",
        ),
    ],
)
def test_a_message_leads_to_the_place_and_the_cure(train, overrides, message):
    run = train(overrides)
    assert (run.status, message in run.err) == (1, True), run.err


@pytest.mark.parametrize(
    "overrides",
    [
        "env.id=rigs:OldHabits-v0",
        "env.id=toys:Remote",
        "env.id=rigs:OldHabits env.max_episode_steps=5 sampler=processes sampler.num_workers=1 trainer.eval_every=null",
        "env.wrappers=[{_target_:rigs.WantsTuple,shape:[1,2]}]",
        "env.id=rigs:Mission env.drop_keys=[mission]",
        "env.id=rigs:Boundless agent=ppo",
    ],
)
def test_other_trainers_habits_just_work(train, overrides):
    run = train(overrides, "trainer.total_steps=80")
    assert (run.status, run.err) == (0, "")


@pytest.mark.parametrize("mode", ["false", "eager"])
def test_an_env_may_change_torchs_settings(train, mode):
    plain = train(f"env.id=toys:Match trainer.compile={mode}").weights
    try:
        assert train(f"env.id=rigs:Meddling trainer.compile={mode}").weights == plain
        assert (torch.get_default_dtype(), torch.get_num_threads()) == (torch.float64, 1)
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_grad_enabled(True)


@pytest.mark.parametrize(
    ("overrides", "found", "warning"),
    [
        ("env.id=toys:Masked", "from info['action_mask']", ""),
        ("env.id=rigs:misnamed_vector env.vectorized=true", "from action_masks()", "from beneath Same"),
        ("env.wrappers=[rigs.Centring]", "none found", "Centring changes observations and keeps state"),
        ("env.id=rigs:Misnamed", "none found", "info['mask'] looks like an action mask"),
        (
            "env.id=toys:Masked +env.kwargs.way=method env.wrappers=[rigs.Same]",
            "from action_masks()",
            "from beneath Same",
        ),
    ],
)
def test_start_up_says_where_the_mask_is(train, overrides, found, warning):
    run = train(overrides, "trainer.total_steps=80")
    assert (f"Action mask: {found}." in run.out, warning in run.err, bool(run.err)) == (True, True, bool(warning))


def test_gymnasiums_own_seeding_is_left_as_it_was(train):
    train("env.id=rigs:Unseeded trainer.total_steps=2")
    assert gym.spaces.Box(0, 1).sample() != gym.spaces.Box(0, 1).sample()


def test_a_rule_whose_state_is_in_a_class_is_named(train, stopping_after):
    with stopping_after(151):
        train("buffer.priority._target_=edits.by_clock", folder="run")
    edits.forget()
    assert (
        "Clock.ticks (of the class) is in no state_dict"
        in train("buffer.priority._target_=edits.by_clock", folder="run").err
    )

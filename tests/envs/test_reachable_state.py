"""A resume is exact only if all the state that an env's code can reach has come back."""

import importlib
import pickle

import counters
import hideouts
import numpy as np
import pytest

from rltrain import DirectSampler, DirectSamplerCore
from rltrain.envs.builders import GymEnvs
from rltrain.envs.compat import discrete_action
from rltrain.envs.hosted import reachable_state
from rltrain.sampler.direct import StepsHook


def as_in_a_new_process():
    importlib.reload(counters)
    importlib.reload(hideouts)


def saved_state(builder, mode="inline", steps=13):
    with DirectSamplerCore.build(builder(), mode, num_envs=2, num_workers=1) as core:
        actions = np.zeros((2, *core.spec.agent_action_space.shape), core.spec.agent_action_space.dtype)
        DirectSampler(core, StepsHook(steps)).collect(lambda *_: actions)
        return pickle.loads(pickle.dumps(core.state_dict()))


def reasons_on_resume(builder, mode="inline", steps=13):
    as_in_a_new_process()
    state = saved_state(builder, mode, steps)
    as_in_a_new_process()
    with DirectSamplerCore.build(builder(), mode, num_envs=2, num_workers=1) as core:
        core.reset_all_envs()
        return "; ".join(core.load_state_dict(state))


@pytest.mark.parametrize("place", hideouts.HIDING)
def test_state_that_was_lost_is_named_wherever_it_was_kept(place):
    reasons = reasons_on_resume(lambda: hideouts.HIDING[place][1])
    assert hideouts.HIDING[place][0] in reasons


@pytest.mark.parametrize("mode", ["inline", "threads", "processes"])
@pytest.mark.parametrize(("name", "reason"), [("Ordinary", ""), ("SavedLeveller", ""), ("Leveller", "hideouts.LEVEL")])
def test_with_every_sampler_only_lost_state_counts(name, reason, mode):
    assert reasons_on_resume(lambda: GymEnvs(f"hideouts:{name}"), mode).partition(" came back")[0] == reason


def test_a_users_wrapper_inside_an_async_vector_env_is_out_of_reach():
    def builder(**kwargs):
        return lambda: GymEnvs("CartPole-v1", {"vectorization_mode": "async", **kwargs}, vectorized=True)

    assert reasons_on_resume(builder()) == ""
    assert "AsyncVectorEnv" in reasons_on_resume(builder(wrappers=[hideouts.levelled]))


def test_a_table_counts_by_its_values_and_not_by_its_caches():
    pandas = pytest.importorskip("pandas")
    envs = [hideouts.Quiet(pandas.DataFrame({"price": [1.0, 2.0], "day": ["mon", "tue"]})) for _ in range(3)]
    assert envs[1].token["price"].loc[1] == envs[1].token.iloc[1, 0]
    envs[2].token.loc[1, "price"] = 3.0
    fresh, used, changed = (reachable_state({0: [env]}) for env in envs)
    assert fresh == used != changed


def test_a_history_of_discrete_actions_counts_by_its_values():
    histories = [discrete_action(1), True], [1, True], [discrete_action(0), True]
    played, loaded, other = (reachable_state({0: [hideouts.Quiet(history)]}) for history in histories)
    assert played == loaded != other


def test_a_change_to_a_mujoco_model_counts():
    envs = [hideouts.Quiet(hideouts.gym.make("InvertedPendulum-v5").unwrapped.model) for _ in range(3)]
    envs[2].token.body_mass[1] *= 2
    first, second, heavier = (reachable_state({0: [env]}) for env in envs)
    assert first == second != heavier


def test_an_attribute_is_stored_only_as_a_salted_digest():
    states = [saved_state(lambda: GymEnvs("hideouts:Quiet", {"token": "hunter2"}))["envs"] for _ in range(2)]
    assert "hunter2" not in repr(states)
    assert states[0][0]["unsaved"]["Quiet.token"] != states[1][0]["unsaved"]["Quiet.token"]


def test_a_global_that_only_evaluation_changes_makes_a_resume_inexact(train, stopping_after):
    overrides = "env.id=hideouts:LevelledByEvaluation +env.eval_kwargs.is_evaluation=true trainer.eval_every=20"
    as_in_a_new_process()
    with stopping_after(101):
        train(overrides, folder="run")
    as_in_a_new_process()
    resumed = train(overrides, folder="run")
    assert (resumed.summary["resume_exact"], "hideouts.LEVEL came back different" in resumed.err) == (False, True)

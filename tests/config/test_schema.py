"""Parsing and resolving, as functions."""

import dataclasses
import pickle

import pytest
from gymnasium import spaces
from omegaconf import OmegaConf
from support import USER, composed

from rltrain.config.comparing import check_same_run, settings_of
from rltrain.config.components import Component
from rltrain.config.composed import overridden, plain_config
from rltrain.config.parsing import parse
from rltrain.config.resolving import resolve
from rltrain.config.schema import Config
from rltrain.specs.spaces import EnvSpec
from rltrain.utils.errors import RltrainError, SettingError

SPEC = EnvSpec(spaces.Box(0, 1, (3,)), spaces.Discrete(2))


@pytest.fixture(scope="module")
def requested():
    return composed("agent=auto", "tuned=none", "+env.kwargs.sizes=[1,{a:2}]", "+tags=[x]", "logger=[tensorboard,none]")


@pytest.fixture(scope="module")
def resolved(requested):
    return resolve(requested, SPEC)


def builder_without_optional_arguments(id, kwargs, wrappers, max_episode_steps, frame_stack, vectorized, action_bounds):
    pass


def test_a_config_cannot_be_changed_at_any_depth(requested):
    with pytest.raises(dataclasses.FrozenInstanceError):
        requested.trainer.total_steps = 1
    with pytest.raises(TypeError):
        requested.env.get("kwargs")["sizes"][1]["a"] = 3
    requested.to_dict()["env"]["kwargs"]["sizes"].clear()
    assert requested.to_dict()["env"]["kwargs"] == {"sizes": [1, {"a": 2}]}


def test_the_stored_form_reads_back_as_the_same_config(requested, resolved):
    for config in (requested, resolved):
        assert Config.from_dict(config.to_dict()) == parse(config.to_dict()) == pickle.loads(pickle.dumps(config))
        assert parse(config.to_dict()) == config


def test_features_that_are_off_are_stored_too(resolved):
    stored = resolved.to_dict()
    off = stored["buffer"]["hindsight"], stored["buffer"]["priority"], stored["network"]["memory"]
    assert (*off, stored["optimizer"]["betas"]) == (None,) * 4


def test_resolving_decides_each_auto_and_leaves_the_request(requested, resolved):
    assert (requested.agent.get("gamma"), resolved.agent.get("gamma")) == ("auto", 0.99)
    still_auto = {key for key, value in settings_of(resolved.to_dict()).items() if value == "auto"}
    decided_later = {"agent.gamma", "buffer.n_step", "network.history", "trainer.checkpoint_every", "trainer.replay_on"}
    assert still_auto <= {"agent", "network.kind", *decided_later}
    assert resolve(resolved, SPEC) == resolved


def test_a_resumed_run_keeps_its_values_though_its_budget_has_grown(requested, resolved):
    longer = {"trainer.total_steps": 10**7}
    assert resolve(requested.updated(longer), saved=resolved) == resolved.updated(longer)
    assert resolve(requested.updated(longer), SPEC).buffer != resolved.buffer


def test_a_typed_gamma_is_another_setting_than_the_same_value_from_auto(resolved):
    typed = parse(resolved.to_dict(), ["agent.gamma"])
    with pytest.raises(RltrainError, match=r"agent\.gamma: auto -> 0\.99"):
        check_same_run(resolved.to_dict(), typed.to_dict(), 0, "run")


def test_a_users_builder_need_not_take_an_optional_argument_at_its_default(requested):
    own = requested.updated({"env._target_": f"{__name__}.builder_without_optional_arguments"})
    parse(own.to_dict()).env.build()
    with pytest.raises(SettingError, match=r"env\.score: .* has no such setting"):
        parse(own.updated({"env.score": "outer"}).to_dict())


def test_an_override_on_resume_leaves_stored_text_as_it_is(resolved):
    stored = resolved.updated({"env.kwargs.pattern": r"${seed} \${x}"}).to_dict()
    assert overridden(stored, ["seed=3"]) == stored | {"seed": 3}


@pytest.mark.parametrize("release", ["format_1/dqn", "format_2/discrete"])
def test_an_older_runs_config_file_serves_as_a_config(release):
    file = USER.parent / "migrations" / release / "config.yaml"
    config = parse(plain_config(OmegaConf.load(file)))
    assert config.derived == (*["agent.gamma"] * ("format_2" in release), "buffer.per.n_opts_final")


def test_nested_nodes_are_built_as_hydra_builds_them():
    fraction = {"_target_": "fractions.Fraction", "_args_": [1, 4]}
    node = {"_target_": "builtins.dict", "a": [fraction], "b": fraction | {"_partial_": True}, "text": ["${x}"]}
    built = Component.from_dict("env", node).build()
    assert (built["a"], built["b"](), built["text"]) == ([0.25], 0.25, ["${x}"])
    assert Component.from_dict("env", node | {"_recursive_": False}).build()["a"] == [fraction]

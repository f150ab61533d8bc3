"""Fences around each input, the marks that the normaliser gives wild readings, and the policy that imputes them."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from support import CPU, USER, composed

from rltrain import Normalizer, load_policy
from rltrain.config.resolving import resolve
from rltrain.networks.encoders import building
from rltrain.networks.outliers import WILD, Fences
from rltrain.policy.export import export_policy
from rltrain.policy.loading import read_policy
from rltrain.policy.models import build_model, describe_model
from rltrain.specs.spaces import EnvSpec
from rltrain.specs.trajectory import TrajectoryBlock

SPEC = EnvSpec(spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(-1, 1, (1,)))


def readings(wild_row):
    """Both inputs alternate between 1 and 3, so their fences are at -19 and 23. The first has one wild reading."""
    values = np.tile(np.float32([[1, 1], [3, 3]]), (200, 1))
    values[wild_row, 0] = 65_535
    return values


def observe(normalizer, state, values):
    block = TrajectoryBlock(SPEC, 8, has_masks=False)
    block.length = 1
    for rows in np.split(values, len(values) // 8):
        block.states[0] = rows
        normalizer.observe_states(state, block)


def model_after(values, *overrides):
    config = resolve(composed("tuned=none", "network.hidden=[8]", *overrides), SPEC)
    model = build_model(describe_model(config, SPEC, False), SPEC, CPU)
    observe(model.normalizer, model.state["normalizer"], values)
    return model


def scaled(model, *observations):
    return model.normalizer.scale_observations(model.state["normalizer"], torch.tensor(observations)).numpy()


def test_fences_lie_ten_ranges_out_and_an_alarm_has_none():
    fences, rows = Fences((2,)), np.column_stack([np.tile([1, 3], 100), np.arange(200) == 7])
    assert not fences.add(rows[:100])
    assert fences.add(rows[100:])
    wild = fences.are_wild(np.array([[-19.1, -1e9], [-18.9, 0], [22.9, 1], [23.1, 1e9]]))
    assert wild.T.tolist() == [[True, False, False, True], [False] * 4]


def test_fences_follow_all_of_a_long_run_and_not_only_its_start_or_its_end():
    fences = Fences(())
    for rows in np.split(np.arange(20_000.0), 100):
        fences.add(rows)
    assert fences.moments() == pytest.approx((10_000, 20_000**2 / 12), rel=0.1)


@pytest.mark.parametrize("agent", ["bc", "iql"])
@pytest.mark.parametrize("wild_row", [0, 50, 398], ids=["first", "before any fence", "after the last fit"])
def test_a_wild_reading_stays_out_of_the_statistics_and_is_clipped(agent, wild_row):
    model = model_after(readings(wild_row), f"agent={agent}", f"data.source={USER.parent}/migrations/format_2/logs.npz")
    assert scaled(model, [1.0, 1], [3, 3], [65_535, 2]) == pytest.approx(np.array([[-1, -1], [1, 1], [5, 0]]), abs=0.01)


def test_for_auto_it_is_marked_but_only_on_an_input_that_had_one_in_training():
    model = model_after(readings(300), "agent=auto")
    # The fences are at -19 and 23. A mark grows with the log of the distance beyond them, in widths of 42, up to 3.
    marked, sound = scaled(model, [65.0, 65], [-1e9, -1e9], [22, 22]).T.astype(float)
    assert marked == pytest.approx([WILD * (1 + np.log(2) / 2), -3 * WILD, 5])
    assert sound.tolist() == [5, -5, 5]


def test_an_input_loses_its_marks_once_the_fences_cover_all_that_it_has_read():
    fences = Fences((1,))
    fences.add(np.tile([[50.0], [51]], (200, 1)))
    fences.add(np.array([[80.0]]))
    assert fences.for_faulty_inputs()[1] == 61
    fences.add(np.full((200, 1), 80.0))
    assert fences.for_faulty_inputs()[1] == np.inf


class Halving(Normalizer):
    def scale_observations(self, state, observations):
        return super().scale_observations(state, observations) / 2


def test_no_mark_goes_where_it_would_not_be_imputed():
    model = model_after(readings(300), "agent=auto", f"normalizer._target_={__name__}.Halving")
    assert scaled(model, [24.0, 24]).tolist() == [[2.5, 2.5]]
    normalizer = Normalizer(observations=True, signed_log=False, rewards=False, clip=5)
    normalizer.marks_wild_readings = True
    state = normalizer.initial_state(spaces.Tuple([SPEC.observation_space, spaces.Box(0, 1, (1, 6, 6))]))
    assert ["low" in moments for moments in state.values()] == [True, False]


def test_a_stored_run_keeps_its_plain_statistics():
    normalizer = Normalizer(observations=True, signed_log=False, rewards=False, clip=5)
    with building(revision=1):
        state = normalizer.initial_state(SPEC.observation_space)
    observe(normalizer, state, values := readings(300))
    assert state["observation0"]["mean"].numpy() == pytest.approx(values.mean(0))


def test_an_exported_policy_imputes_as_the_loaded_one_does(train, _one_table_of_onnx_operators):
    run = train(
        "agent=auto env=gym env.id=dead_time:Pipe +env.kwargs={delay:0,wild:0.02,useless:1} trainer.learning_starts=200",
        "trainer.eval_episodes=0 trainer.compile=eager",
    )
    export_policy(read_policy(run.folder, best=False), Path("policy.onnx"))
    # Very wild readings count alike, and unlike a reading that is merely clipped.
    observations = np.float32([[-1e7, 1], [-1e9, 1], [-80, 1]])
    (actions,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": observations})
    assert actions == pytest.approx(load_policy(run.folder).act(observations), abs=1e-6)
    assert actions[0] == pytest.approx(actions[1], abs=1e-6)
    assert actions[0] != pytest.approx(actions[2], abs=1e-3)


def from_a_saved_policy():
    """A model with the statistics of 800 steps and no sample of their readings, as `trainer.init_from` makes."""
    model = model_after(np.tile(readings(300), (2, 1)), "agent=auto")
    # This makes the sample anew, and leaves the model's state as it is.
    model.normalizer.initial_state(SPEC.observation_space)
    return model


@pytest.mark.parametrize("wild_row", [50, 300], ids=["before any fence", "after the first fit"])
def test_a_wild_reading_stays_out_of_statistics_that_came_with_a_policy(wild_row):
    model = from_a_saved_policy()
    observe(model.normalizer, model.state["normalizer"], readings(wild_row))
    assert scaled(model, [1.0, 1], [3, 3], [65_535, 2]) == pytest.approx(
        np.array([[-1, -1], [1, 1], [3 * WILD, 0]]), abs=0.01
    )


def test_a_saved_policys_fences_are_dropped_from_an_input_that_has_moved_beyond_them():
    model = from_a_saved_policy()
    observe(model.normalizer, model.state["normalizer"], readings(300) + np.float32([1000, 0]))
    (low, _), (high, _) = scaled(model, [1001.0, 2], [1003, 2])
    assert 0 < low < high < 5

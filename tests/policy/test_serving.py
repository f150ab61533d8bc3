"""A loaded policy inside someone else's program: its threads, its torch state and its raw inputs."""

import contextlib
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from gymnasium import spaces
from saved_policies import saved_policy
from torch import nn

from rltrain.policy.loading import Policy

VECTOR, TORQUE = spaces.Box(-1, 1, (2,)), spaces.Box(-2, 2, (1,))
OBSERVATIONS = np.random.default_rng(0).uniform(-1, 1, (4, 60, 2)).astype(np.float32)


@pytest.fixture
def _frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def stacked(frames, overrides="agent=sac network.hidden=[8]", frame=VECTOR, actions=TORQUE):
    saved, _ = saved_policy(f"{overrides} env.frame_stack={frames}", spaces.Box(-1, 1, (frames, *frame.shape)), actions)
    return saved


@pytest.mark.usefixtures("_frequent_switches")
@pytest.mark.parametrize("kind", ["plain", "stack", "memory"])
@pytest.mark.parametrize("is_shared", [True, False])
def test_threads_get_their_own_actions_from_the_first_call_on(kind, is_shared, caplog):
    memory = "network.memory=gru" if kind == "memory" else ""
    saved = (
        stacked(3) if kind == "stack" else saved_policy(f"agent=auto network.hidden=[8] {memory}", VECTOR, TORQUE)[0]
    )
    shared, start = Policy(saved), threading.Barrier(len(OBSERVATIONS))

    def play(policy, episode):
        return np.array(list(map(policy.start(), episode)))

    def serve(episode):
        start.wait()
        return play(shared if is_shared else Policy(saved), episode)

    with ThreadPoolExecutor(len(OBSERVATIONS)) as pool:
        served = list(pool.map(serve, OBSERVATIONS))
    alone = Policy(saved)
    assert np.array_equal(served, [play(alone, episode) for episode in OBSERVATIONS])
    assert not caplog.records


@pytest.mark.usefixtures("_frequent_switches")
def test_threads_share_out_the_same_random_actions_as_one_thread_gets():
    saved, alone = saved_policy("agent=sac network.hidden=[8]", VECTOR, TORQUE)
    shared = Policy(saved, 0)
    with ThreadPoolExecutor(4) as pool:
        served = list(pool.map(lambda _: shared.act([0, 0], stochastic=True).item(), range(200)))
    assert sorted(served) == sorted(alone.act([0, 0], stochastic=True).item() for _ in range(200))


class Interrupted(nn.Linear):
    """While it is built or run, another thread draws a number."""

    drawn = None

    def __init__(self, space):
        super().__init__(2, 4)
        self.register_buffer("mix", torch.randn(2, 2))
        self.draw()

    def forward(self, observations):
        self.draw()
        return super().forward(observations)

    def draw(self):
        if self.drawn is not None:
            thread = threading.Thread(target=lambda: self.drawn.append(torch.rand(()).item()))
            thread.start()
            thread.join()


def test_loading_and_acting_leave_the_draws_of_other_threads_alone(monkeypatch):
    saved, _ = saved_policy(f"network._target_={__name__}.Interrupted", VECTOR, spaces.Discrete(2))
    monkeypatch.setattr(Interrupted, "drawn", drawn := [])
    torch.manual_seed(0)
    Policy(saved).act([0, 0])
    drawn.append(torch.rand(()).item())
    torch.manual_seed(0)
    assert len(drawn) > 3
    assert drawn == [torch.rand(()).item() for _ in drawn]


def test_a_thread_that_draws_numbers_does_not_make_a_policy_run_eagerly(caplog):
    saved, _ = saved_policy("agent=sac network.hidden=[8]", VECTOR, TORQUE)
    stop = threading.Event()

    def draw():
        while not stop.wait(1e-4):
            random.random()

    (thread := threading.Thread(target=draw)).start()
    try:
        Policy(saved).act([0, 0])
    finally:
        stop.set()
        thread.join()
    assert not caplog.records


@contextlib.contextmanager
def default_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "state",
    [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta"), default_float64],
    ids=["no_grad", "inference_mode", "autocast", "device", "float64"],
)
def test_the_callers_torch_state_changes_no_action(state, caplog):
    saved, warm = saved_policy("agent=sac network.hidden=[8]", VECTOR, TORQUE)
    expected = [warm.act(batch) for batch in OBSERVATIONS for _ in range(3)][::3]
    with state():
        cold = Policy(saved)
        inside = [cold.act(OBSERVATIONS[0]), warm.act(OBSERVATIONS[1])]
    assert np.array_equal([*inside, cold.act(OBSERVATIONS[2]), warm.act(OBSERVATIONS[3])], expected)
    assert not caplog.records


def box(dtype, high=1):
    return spaces.Box(0, high, (2,), dtype)


@pytest.mark.parametrize(
    ("space", "refused", "accepted"),
    [
        (box(np.uint8, 255), [[0.78, 0], [256, 0], [-1, 0], [np.nan, 0], [np.inf, 0], np.int8([-1, 0])], [[200.0, 0]]),
        (box(np.int16, 9), [[40_000, 0], [1e30, 0], [2**70, 0]], [[500, -3], [True, False]]),
        (box(np.int64, 9), [[2.0**63, 0], np.uint64([2**63, 0])], [[2**62, 0]]),
        (box(np.bool_), [[2, 0], [0.5, 0]], [[1, 0], [1.0, 0]]),
        (spaces.MultiBinary(2), [[0.5, 0], [257, 0]], [[True, False]]),
        (box(np.float16), [[70_000, 0]], [[0.1, 9]]),
        (
            box(np.float32),
            [[1e39, 0], [np.nan, 0], ["1", "0"], [None, 0], [1j, 0], None, np.ma.masked_equal([7.0, 0], 7)],
            [[0.1, -50], np.array([1, 0.5], object)],
        ),
        (spaces.Discrete(3), [1.5, 3, "1", None], [1.0, np.uint8(2)]),
        (spaces.MultiDiscrete([3, 3]), [[0.5, 1], [0, 3]], [[2.0, 1]]),
    ],
    ids=lambda value: str(value.dtype) if isinstance(value, spaces.Space) else "",
)
def test_a_value_that_the_dtype_cannot_hold_is_refused_and_one_past_the_bounds_is_not(space, refused, accepted):
    _, policy = saved_policy("agent=sac network.hidden=[8]", space, TORQUE)
    for observation in refused:
        with pytest.raises(ValueError, match=r"^observation "):
            policy.act(observation)
    for observation in accepted:
        assert policy.act(observation) == policy.act(np.asarray(observation).astype(space.dtype))


def test_an_input_that_overflows_in_the_network_gives_no_nan_action():
    saved, _ = saved_policy("agent=sac network.hidden=[8] normalizer.observations=false", box(np.float64), TORQUE)
    with pytest.raises(ValueError, match="gives NaN"):
        Policy(saved).act([1e300, -1e300])


def test_a_refused_frame_stays_out_of_the_stack():
    policy = Policy(stacked(3))
    actor, undisturbed = policy.start(), policy.start()
    for frame in OBSERVATIONS[0, :4]:
        for bad, mask in (([np.nan, 0], None), ([1e39, 0], None), ([1, 1], [True])):
            with pytest.raises(ValueError, match=r"observation|mask"):
                actor(bad, mask)
        assert actor(frame) == undisturbed(frame)


def test_it_warns_once_if_it_was_trained_with_masks_and_gets_none(caplog):
    _, policy = saved_policy("network.hidden=[8]", VECTOR, spaces.Discrete(2), masks=True)
    policy.act([0, 0], [1, 0])
    assert not caplog.text
    policy.act([0, 0]), policy.act([0, 0])
    assert caplog.text.count("may pick illegal actions") == 1


def test_a_mask_holds_only_zeros_and_ones_and_leaves_each_dimension_an_action():
    _, policy = saved_policy("agent=ppo network.hidden=[8]", VECTOR, spaces.MultiDiscrete([2, 2]), masks=True)
    for mask in ([0, -np.inf, 0, 0], [1, 1, 0, 0]):
        with pytest.raises(ValueError, match=r"^The mask"):
            policy.act([0, 0], mask)

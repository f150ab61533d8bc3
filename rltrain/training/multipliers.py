"""Learning under limits: a Lagrange multiplier for each, which follows the cost of the greedy policy.

Each replayed transition is charged `reference * (1 + WIDTH * offset)` for its cost, with an offset from -1 to 1 that is
drawn anew and given to the networks. They thus learn the policies for a range of multipliers at once, and a new offset
changes the policy immediately. That removes the lag which makes a plain multiplier oscillate (Stooke et al. 2020).
The reference follows the multiplier slowly, so that the range stays around it.
"""

from typing import Any

import numpy as np
import torch

from rltrain.backends.native.draws import Draw
from rltrain.learning.model import Model
from rltrain.replay.buffer import ReplayBuffer
from rltrain.replay.compiling import DIRECTLY, Run
from rltrain.replay.kernels import charge_costs, price_costs
from rltrain.specs.batch import TransitionBatch, aligned_zeros
from rltrain.specs.limits import COSTS, IS_GREEDY, OFFSETS
from rltrain.specs.trajectory import TrajectoryBlock
from rltrain.training.costs import CostStatistics
from rltrain.training.limit_search import expected_margin
from rltrain.utils.trees import Array

WIDTH = 0.5
# Multipliers are logs, in units of the reward's size over the cost's. Those settle once this many values are nonzero.
_LEAST, _MOST, _VALUES_FOR_A_SIZE = -4.0, 8.0, 100
_GAIN, _REFERENCE_STEP, _LEAST_PACE = 0.4, 0.3, 0.05
# A limit of 0 leaves no slack to measure, and a multiplier that early mistakes have raised must still come down.
_ERROR_WHEN_CLEAN = -0.1
# A greedy stretch has a hundredth of the steps so far, and then goes on to an episode's end, within reason.
_SHARE_OF_STEPS, _LEAST_STEPS, _LEAST_STEPS_PER_ENV, _LONGEST_WAIT, _EXPLORING_RATIO = 0.01, 64, 32, 5, 2
# A cost's noise is measured on this many stretches. Its margin takes at most this share of the bound.
_RECENT_STRETCHES, _MOST_MARGIN = 16, 0.5
_SAVED = ("is_greedy", "_multipliers", "_references", "_sizes", "_baselines", "_steps", "_costs", "_lengths", "_rates")


class Multipliers:
    """Training alternates between exploring stretches and shorter greedy ones, which measure the costs."""

    def __init__(self, model: Model, buffer: ReplayBuffer, batch: TransitionBatch, random: np.random.Generator) -> None:
        """Call before `batch` is bound to an update, since it gains the offsets."""
        self.limits, self._buffer = model.agent.limits, buffer
        self.statistics, count = CostStatistics(self.limits, buffer.num_envs), len(self.limits)
        self._offsets, self._is_published = model.state[OFFSETS], False
        self._drawn = aligned_zeros((len(batch.indices), count), np.float32)
        self.draw = Draw(random, "uniform", self._drawn)
        """Of the random numbers that each `charge` uses up."""
        batch.attach(extras=(batch.extras or {}) | {OFFSETS: torch.from_numpy(self._drawn)})
        self._bounds = np.array([limit.bound for limit in self.limits])
        self._is_per_step = np.array([limit.per == "step" for limit in self.limits])
        self._allowances = self._bounds * self._is_per_step
        self._multipliers, self._references, self._baselines = np.zeros(count), np.zeros(count), np.zeros(count)
        self._sizes = np.zeros(count + 1)
        self._prices, self._charged_baselines = np.zeros((2, count))
        self.is_greedy = False
        self._steps, self._costs, self._lengths = 0, np.zeros(count), list[int]()
        """These three are of the present stretch."""
        self._rates = np.zeros((0, count))
        """The recent greedy stretches' costs, in the limits' units."""

    @property
    def offsets(self) -> Array:
        """Those that the policy acts with. They are saved with it."""
        return np.array(self._offsets.tolist())

    @offsets.setter
    def offsets(self, offsets: Array) -> None:
        self._offsets.copy_(torch.from_numpy(offsets))
        self._is_published = False

    def exploration(self) -> dict[str, float]:
        return dict.fromkeys(("explores", "offset_noise"), float(not self.is_greedy))

    def publish(self) -> None:
        """Call before acting. The search at a run's end has changed the offsets, and an extended run ignores that."""
        if not self._is_published:
            self.offsets = self.training_offsets
            self._is_published = True

    def observe(self, block: TrajectoryBlock, progress: float, is_learning: bool) -> None:
        """Call with each round, before it is stored."""
        costs, lengths = self.statistics.observe(block)
        was_greedy = block.extras.pop(IS_GREEDY)[0, 0]
        if not is_learning:
            self._measure_units(is_learning)
            return
        # Ray's actors may still send rounds of the last stretch.
        if was_greedy != self.is_greedy:
            return
        self._steps, self._costs = self._steps + len(costs), self._costs + costs.sum(0)
        self._lengths += lengths
        envs = self._buffer.num_envs
        least = max(_SHARE_OF_STEPS * self.statistics.steps, _LEAST_STEPS, _LEAST_STEPS_PER_ENV * envs)
        due = least if self.is_greedy else _EXPLORING_RATIO * least
        if self._steps < due or not ((lengths and len(self._lengths) >= envs) or self._steps >= _LONGEST_WAIT * least):
            return
        if self.is_greedy:
            self._adjust(progress)
            self._is_published = False
        self._measure_units(is_learning)
        self.is_greedy, self._steps, self._costs, self._lengths = not self.is_greedy, 0, 0 * self._costs, []

    def charge(self, batch: TransitionBatch, run: Run = DIRECTLY) -> None:
        """Turns a drawn batch's rewards into the Lagrangian's."""
        buffer, arrays, prices = self._buffer, batch.arrays, np.empty(self._drawn.shape)
        costs = buffer.ring.extra(COSTS, self._drawn[0]).buf.view(np.float32)
        run(price_costs, self._drawn, self._prices, WIDTH, prices)
        run(
            charge_costs, buffer.ring.steps, costs, arrays.indices, buffer.num_envs, buffer.n_step, buffer.gamma,
            prices, self._allowances, self._charged_baselines, arrays.discounts, arrays.rewards,
        )  # fmt: skip

    def scalars(self) -> dict[str, float]:
        multipliers = self._prices * (1 + WIDTH * self.training_offsets)
        rates = self._rates[-1] if len(self._rates) else np.full(len(self.limits), np.nan)
        figures = {"multiplier": multipliers.tolist(), "greedy_value": rates.tolist()}
        return {
            f"limits/{limit.key}/{name}": figures[name][i] for i, limit in enumerate(self.limits) for name in figures
        }

    @property
    def training_offsets(self) -> Array:
        return np.minimum(np.maximum(np.expm1(self._multipliers - self._references) / WIDTH, -1), 1)

    @property
    def has_room(self) -> bool:
        """Whether every cost has stayed within its bound for so long that it is all but free."""
        return bool((self._multipliers < _LEAST + 1).all())

    def state_dict(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in _SAVED} | {"statistics": self.statistics.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.statistics.load_state_dict(state["statistics"])
        vars(self).update({name: state[name] for name in _SAVED})
        self._set_prices()

    def _adjust(self, progress: float) -> None:
        """A step of integral control. The error is relative to the bound, or to the cost's own size if that is less."""
        statistics, steps, pace = self.statistics, self._steps, max(1 - progress, _LEAST_PACE)
        length = np.mean(self._lengths) if self._lengths else statistics.length or statistics.steps
        counts = np.where(self._is_per_step, steps, steps / length)
        self._rates = np.vstack([self._rates, self._costs / counts])[-_RECENT_STRETCHES:]
        allowed, sizes = self._bounds * counts, statistics.sizes()[:-1]
        # One rare event must not count for less than it is, or the multiplier would settle too low.
        event = statistics.event_sizes() * statistics.zero_shares[:-1]
        scales = np.maximum(np.minimum(np.abs(allowed), sizes * steps), event)
        scales = np.where(scales > 0, scales, np.maximum(sizes * steps, 1e-30))
        errors = ((self._costs - allowed + self._margins(progress) * counts) / scales).clip(-1, 2)
        errors[(self._bounds == 0) & (self._costs == 0)] = _ERROR_WHEN_CLEAN
        self._multipliers = (self._multipliers + pace * _GAIN * errors * (sizes > 0)).clip(_LEAST, _MOST)
        # A multiplier that would leave the range drags it along.
        lead = (1 - pace * _REFERENCE_STEP) * (self._multipliers - self._references)
        self._references = self._multipliers - lead.clip(np.log1p(-WIDTH), np.log1p(WIDTH))

    def _margins(self, progress: float) -> Array:
        """How far below its bound each cost will have to be for the verdict.

        Training aims there, because a policy may respond too weakly to its offsets for the search to make up the gap.
        """
        if len(self._rates) < 2:
            return np.zeros(len(self.limits))
        # The median of successive differences ignores the cost's drift. That of a normal is 0.954 standard deviations.
        noise = np.median(np.abs(np.diff(self._rates, axis=0)), axis=0) / 0.954
        margins = expected_margin(noise, self._steps * progress / self.statistics.steps)
        return margins.clip(max=_MOST_MARGIN * np.abs(self._bounds))

    def _measure_units(self, is_learning: bool) -> None:
        statistics = self.statistics
        is_settled = is_learning & (statistics.nonzero > _VALUES_FOR_A_SIZE) & (self._sizes > 0)
        self._sizes = np.where(is_settled, self._sizes, statistics.sizes())
        # The value of spending an episode's bound evenly.
        ending = 1 - self._buffer.gamma * (1 - statistics.terminations / max(statistics.steps, 1))
        horizon = 1 / max(ending * statistics.length, 1) if statistics.length else 0.0
        self._baselines = ~self._is_per_step * self._bounds * horizon
        self._set_prices()

    def _set_prices(self) -> None:
        """In place, since a recording of `charge` holds these arrays."""
        sizes, self._charged_baselines[:] = self._sizes[:-1], self._baselines
        self._prices[:] = np.exp(self._references) * (self._sizes[-1] or 1.0) / np.where(sizes > 0, sizes, np.inf)

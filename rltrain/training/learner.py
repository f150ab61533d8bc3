"""The learner: stores each round in a buffer, says how many updates are due, and does them."""

import math
import time
from typing import Any

import numpy as np

from rltrain.backends.executor import Executor
from rltrain.backends.torch_settings import own_torch_settings
from rltrain.config.schema import TrainerSettings
from rltrain.inspection.digests import changed_names
from rltrain.learning.model import Model
from rltrain.networks.normalizer import Normalizer
from rltrain.replay.buffer import ReplayBuffer
from rltrain.replay.device import DeviceReplay
from rltrain.replay.history import newest_steps, with_recorded_history
from rltrain.replay.mixed import MixedReplay
from rltrain.specs.batch import TransitionBatch
from rltrain.specs.trajectory import TrajectoryBlock
from rltrain.training.bursts import Bursts
from rltrain.training.multipliers import Multipliers
from rltrain.training.novelty import NoveltyBonus
from rltrain.training.updater import Updater
from rltrain.utils.errors import DivergedError
from rltrain.utils.trees import Array

_MOST_UNOBSERVED = 128


class Learner:
    """Its `buffer` is a `RolloutBuffer`, a `ReplayBuffer`, or one of the wrappers `MixedReplay` and `DeviceReplay`."""

    @own_torch_settings()
    def __init__(
        self, buffer: Any, model: Model, executor: Executor, random: np.random.Generator, settings: TrainerSettings
    ) -> None:
        self.buffer, self._model, self.executor, self._settings = buffer, model, executor, settings
        self.updates = self._reported_updates = 0
        self.is_on_policy = model.agent.is_on_policy
        self.seconds = {"sample": 0.0, "update": 0.0}
        """Where its time went. The loop reads and clears these."""
        self._batch = buffer.empty_batch(settings.batch_size, model.has_masks)
        self.multipliers = Multipliers(model, buffer, self._batch, random) if model.agent.limits else None
        self._updater = Updater(model, self._batch, executor, random, settings.bf16)
        self._bind()
        # Replay on a GPU fills its batches inside the compiled update, where the host can add nothing.
        strength = 0.0 if isinstance(buffer, DeviceReplay) else model.agent.novelty_strength()
        self.novelty = NoveltyBonus(model.spec.observation_space, strength)
        self._bursts = Bursts.if_possible(buffer, self._updater, executor, self.multipliers, self.novelty)
        self._has_settled_rewards = type(model.normalizer) is Normalizer and not model.normalizer.rewards
        self.observes_states = type(model.normalizer) is not Normalizer or model.normalizer.observations
        self._observed_heads = buffer.ring.heads.copy() if type(buffer) is ReplayBuffer else np.zeros(0, np.int64)

    def store(self, block: TrajectoryBlock) -> None:
        model = self._model
        statistics = model.state["normalizer"]
        # A first huge penalty would otherwise shrink every reward at once, and void all that the critics have learned.
        if self.updates and model.agent.scales_values and not self._has_settled_rewards:
            self._has_settled_rewards = model.normalizer.has_seen_rewards(statistics)
        if not self._has_settled_rewards:
            # Before the updates, or the first round's would fit values to unscaled rewards.
            model.normalizer.observe_rewards(statistics, block, model.agent.gamma, self.buffer.reward_clip)
        self.buffer.add_block(block)
        if self.novelty.is_on:
            self.novelty.observe(block)

    def observe_states(self, block: TrajectoryBlock, progress: float, may_wait: bool = False) -> None:
        """Updates the normaliser with the round that was stored last.

        A call costs the same for many steps as for few. So if it `may_wait`, it takes several rounds at once, from replay.
        """
        model = self._model
        if may_wait := may_wait and type(self.buffer) is ReplayBuffer:
            stored, ring = self.buffer.ring.heads.item(0), self.buffer.ring
            if stored - self._observed_heads.item(0) < min(_MOST_UNOBSERVED, stored / 16, ring.capacity / 2):
                return
        if model.agent.scales_values:
            # Networks whose learning rate has decayed cannot follow a drift in their inputs, which costs precision.
            model.normalizer.step_weight = min(1.0, 2 * (1 - progress)) ** 4
        if may_wait:
            counts, self._observed_heads = self._unobserved(), ring.heads.copy()
            if not counts.any():
                return
            block = newest_steps(ring, model.history or model.spec, counts)
        elif model.history and self.is_on_policy:
            block = with_recorded_history(block, model.history)
        elif model.history:
            ring = (self.buffer.online if isinstance(self.buffer, MixedReplay) else self.buffer).ring
            counts = np.zeros(ring.num_envs, np.int64)
            counts[block.envs] = np.sum(~block.dropped[: block.length], axis=0)
            if not counts.any():
                return
            block = newest_steps(ring, model.history, counts)
        model.normalizer.observe_states(model.state["normalizer"], block)

    def updates_due(self, planned: int) -> int:
        """`planned` is how many updates from replay should be done by now."""
        if self.is_on_policy:
            return int(self.buffer.batches_left)
        return planned - self.updates if self.buffer.can_sample else 0

    def update_some(self, due: int, progress: float, collect_seconds: float) -> int:
        """Does at least one of the `due` updates, and no more than take a moment. Returns how many.

        If the envs may step meanwhile, `collect_seconds` is for how long. The last updates may then go on until `wait`.
        """
        if not self._bursts:
            self.update(progress)
            return 1
        if self.novelty.is_adding:
            self._size_novelty(progress)
        self.updates += (count := self._bursts.run(self.updates, due, progress, collect_seconds, self.seconds))
        return count

    def wait(self) -> None:
        """For updates that run on the second thread. Until then, only `updates` and what acting needs may be read."""
        if self._bursts and self._bursts.queue.is_posted:
            started = time.perf_counter()
            self._bursts.queue.finish()
            self.seconds["update"] += time.perf_counter() - started

    def end_thread(self) -> None:
        if self._bursts:
            self._bursts.queue.close()

    def update(self, progress: float) -> None:
        started = time.perf_counter()
        self.buffer.sample(self._settings.batch_size, self._batch)
        if self.multipliers:
            self.multipliers.draw.fill()
            self.multipliers.charge(self._batch)
        if self.novelty.is_adding:
            self._size_novelty(progress)
            self.novelty.add_to(self._batch)
        drawn = time.perf_counter()
        td_errors = self._updater.update(progress, self.updates)
        updated = time.perf_counter()
        if not self.is_on_policy:
            self.buffer.update_priorities(self._updater.indices, td_errors)
        elif not math.isfinite(np.vdot(td_errors, td_errors)):
            raise DivergedError("A TD error is NaN or infinite.")
        self.updates += 1
        self.seconds["update"] += updated - drawn
        self.seconds["sample"] += time.perf_counter() - updated + drawn - started

    def set_gamma(self, gamma: float) -> None:
        self.buffer.gamma = self._model.agent.gamma = gamma
        if isinstance(self.buffer, DeviceReplay):
            # Gamma is a constant of the traced draw.
            self._bind()

    def set_n_step(self, n_step: int) -> None:
        ring = self.buffer.ring
        if (n_step := min(n_step, ring.capacity // ring.num_envs)) != ring.n_step:
            self.buffer.set_n_step(n_step)
            if isinstance(self.buffer, DeviceReplay):
                self._bind()

    def is_finite(self) -> bool:
        return self._model.is_finite() and not getattr(self.buffer, "has_diverged", False)

    def drain(self) -> tuple[TransitionBatch | None, dict[str, float]]:
        """The last batch, if this process has drawn one since the last call, and scalars to log."""
        batch = self._batch if self.updates > self._reported_updates else None
        self._reported_updates = self.updates
        scalars = {f"replay/{name}": value for name, value in self.buffer.statistics(batch).items()}
        scalars |= self.multipliers.scalars() if self.multipliers else {}
        return batch, scalars | self._updater.drain_metrics()

    def state_dict(self) -> dict[str, Any]:
        """The model's weights are saved apart, as the policy."""
        return {
            "updates": self.updates,
            "optimizers": {name: part for name, part in self._model.arrays().items() if name.endswith("optimizer")},
            "torch_optimizers": [optimizer.state_dict() for optimizer in self._model.torch_optimizers()],
            **self._model.normalizer.state_dict(),
            "learner": self._updater.state_dict(),
            "novelty": self.novelty.state_dict(),
            "unobserved": self._unobserved() if len(self._observed_heads) and self.executor.overlaps else 0,
            "multipliers": self.multipliers and self.multipliers.state_dict(),
            "checks": self.executor.state_dict(),
            "buffer": self.buffer.state_to_save(),
            "unsaved": self.buffer.unsaved_state(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        self.updates = self._reported_updates = self.executor.updates = state["updates"]
        self._model.load(state["optimizers"])
        for optimizer, saved in zip(self._model.torch_optimizers(), state["torch_optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        self._model.normalizer.load_state_dict(state)
        self._updater.load_state_dict(state["learner"])
        self.novelty.load_state_dict(state.get("novelty"))
        if self.multipliers:
            self.multipliers.load_state_dict(state["multipliers"])
        self.buffer.load_state_dict(state["buffer"])
        if len(self._observed_heads):
            self._observed_heads = self.buffer.ring.heads - state.get("unobserved", 0) * self.buffer.num_envs
        lost = [] if state["unsaved"] is None else changed_names(state["unsaved"], self.buffer.unsaved_state())
        return [*self.executor.unsaved_state, *(f"{name} is in no state_dict, and was not saved" for name in lost[:3])]

    def _unobserved(self) -> Array:
        """How many of each env's newest steps the normaliser is yet to see."""
        counts: Array = (self.buffer.ring.heads - self._observed_heads) // self.buffer.num_envs
        return counts

    def _size_novelty(self, progress: float) -> None:
        scale = self._model.state["normalizer"]["returns"]["scale"].item() if self._model.normalizer.rewards else 1
        self.novelty.set_size(progress, scale)

    def _bind(self) -> None:
        if isinstance(self.buffer, DeviceReplay):
            self._updater.bind(around=self.buffer.steps_around(self._batch, self._updater.td_errors))
            self.buffer.on_move = self._bind
            return
        self._updater.bind()
        if self.is_on_policy:
            self.buffer.assess = self._updater.bind_assessment()

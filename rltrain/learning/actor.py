"""Acting on NumPy batches of one size."""

import functools

import numpy as np
import torch

from rltrain.backends.executor import Executor
from rltrain.backends.native.calls import NativeCall
from rltrain.backends.native.queue import Job, Queue
from rltrain.backends.steps import Program, Step
from rltrain.backends.torch_settings import own_torch_settings
from rltrain.learning.agent import Hyper, State
from rltrain.learning.feeds import Feed
from rltrain.learning.model import Model, without_optimizers
from rltrain.networks.noise import Noise
from rltrain.specs.batch import MEMORIES, NEXT_MEMORIES, aligned_zeros
from rltrain.specs.spaces import allocate
from rltrain.utils.trees import Array, Tree, assign, tree_map


class Actor:
    """Explores if it is given `random`, and is otherwise greedy. Each call overwrites the array that it returns.

    An actor that is greedy or `is_scored` is never compiled, so an evaluation gives the same bits in every mode.
    """

    @own_torch_settings()
    def __init__(
        self,
        model: Model,
        size: int,
        executor: Executor,
        random: np.random.Generator | None = None,
        is_scored: bool = False,
        rewinds_generator: bool = True,
    ) -> None:
        spec = model.spec
        # A saved policy may meet an env that has gained masks since.
        takes_masks = spec.mask_size > 0 and (is_scored or not random)
        self._observations = allocate(spec.observation_space, size, zeros=aligned_zeros)
        self._masks = np.ones((size, spec.mask_size), np.bool_) if model.has_masks or takes_masks else None
        self._actions: Array = allocate(spec.agent_action_space, size, zeros=aligned_zeros)

        self.memories, self.next_memories = (aligned_zeros((size, model.memory_size), np.float32) for _ in range(2))
        """The carry that the last call read, and the one that the next will. Zeros begin an episode."""
        self.columns = {MEMORIES: self.memories} if model.memory else {}
        """What each call adds to the step that is recorded."""
        if model.history and model.agent.is_on_policy:
            # A rollout has no ring from which to gather a history.
            self.columns = {MEMORIES: self.memories, NEXT_MEMORIES: self.next_memories}
        self._model = model

        def act(noise: Noise, hyper: Hyper, state: State, observations: Tree, masks: Tree, carry: Tree) -> Tree:
            return model.act(state, observations, masks, noise if random else None, hyper, carry)

        carry, next_carry = (self.memories, self.next_memories) if model.memory_size else (None, None)
        inputs = tree_map(torch.from_numpy, {"observations": self._observations, "masks": self._masks, "carry": carry})
        outputs = tree_map(torch.from_numpy, (self._actions, next_carry))
        weights = without_optimizers(model.learned)
        self.publish: Program = lambda: None
        """Hands the newest weights to an actor that runs beside learning."""
        explores = random is not None and not is_scored
        if explores:
            weights, self.publish = executor.weights_for_acting(weights)
        self.lagging_weights: State | None = weights if explores and executor.overlaps else None
        # The optimizers are left out, since a check against eager would otherwise undo an update that runs beside it.
        inputs["state"] = without_optimizers(model.state) | weights
        self.hyper = feed = Feed(model, executor, act, inputs, random or np.random.default_rng(0), rewinds_generator)
        self.noise, self._draw_noise = feed.noise, feed.draw_noise
        step = Step("acting", feed, feed.inputs, outputs, kept=(model.learned, weights), data=inputs["observations"])
        self._program = executor.bind("acting" if explores else "scoring", step)
        # Where it can, one native call draws the noise and acts.
        fast, self._skips_check = executor.shortcut("acting", 0)
        self._at_once: Program | None = None
        if explores and isinstance(fast, NativeCall) and not fast.is_large:
            queue = Queue()
            queue.reserve([job := Job([*map(queue.call_for, feed.draws), fast], [])], 1)
            self._at_once = functools.partial(queue.run, job)

    def __call__(self, observations: Tree, masks: Array | None, keeps_noise: bool = False) -> Array:
        assign(self._observations, observations)
        if self._masks is not None:
            self._masks[:] = True if masks is None else masks
        if self.memories.size:
            self.memories[:] = self.next_memories
        if self._at_once and not keeps_noise and self._skips_check():
            self._at_once()
            return self._actions
        if not keeps_noise:
            self._draw_noise()
        self._program()
        return self._actions

    def replace_actions(self, chosen: Array) -> Array:
        """Takes these in place of the agent's last choice, and returns the actions to take, which the carry then holds."""
        actions: Array = self._model.limited(torch.from_numpy(chosen), torch.from_numpy(self.memories)).numpy()
        self.next_memories[:, self._model.action_columns] = actions.reshape(len(actions), -1)
        return actions

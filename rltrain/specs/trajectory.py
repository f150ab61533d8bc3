"""The steps of one round of collection."""

from typing import Any

import numpy as np

from rltrain.specs.env_output import BatchOutMinimalBuffers
from rltrain.specs.spaces import EnvSpec, allocate
from rltrain.utils.trees import Array, Tree, assign, tree_map


class TrajectoryBlock:
    """Every env's steps, indexed [step, env]. Only the first `length` steps are filled."""

    states: Tree
    next_states: Tree
    """What the step led to, which at an episode's end is its final observation."""
    actions: Array
    rewards: Array
    terminated: Array
    truncated: Array
    same_seat: Array
    masks: Array | None
    next_masks: Array | None
    memories: Array | None
    """What an agent with a memory had before the step."""
    dropped: Array
    """The step is no transition, because the env failed or was resetting, or an opponent is yet to answer."""
    cut_before: Array
    """The episode that was running before this step ended with no final transition."""

    def __init__(self, spec: EnvSpec, num_envs: int, has_masks: bool, first_env: int = 0, memory_size: int = 0) -> None:
        self.envs = range(first_env, first_env + num_envs)
        """Which of the run's envs these are."""
        self._spec, self._num_envs, self._has_masks = spec, num_envs, has_masks
        self.length, self._memory_size = 0, memory_size
        self.is_regular = True
        """No step is dropped and no episode cut."""
        self._allocate(1)

    @classmethod
    def of(cls, spec: EnvSpec, arrays: dict[str, Any]) -> "TrajectoryBlock":
        """Around arrays like `state_dict`'s, with no copy. None of their steps is dropped or cut."""
        block = cls(spec, arrays["rewards"].shape[1], arrays["masks"] is not None)
        block._arrays, block._capacity, block.length = arrays, len(arrays["rewards"]), len(arrays["rewards"])
        vars(block).update(arrays)
        return block

    def clear(self) -> None:
        self.length = 0
        if not self.is_regular:
            self.dropped[:] = self.cut_before[:] = False
            self.is_regular = True

    def begin_step(self, out: BatchOutMinimalBuffers, actions: Array, memories: Array | None = None) -> None:
        step = self.length
        if step == self._capacity:
            self._grow(2 * step)
        assign_step(self.states, step, out.obs)
        self.actions[step] = actions
        if self.memories is not None:
            self.memories[step] = memories
        if self.masks is not None:
            self.masks[step] = out.masks

    def end_step(self, out: BatchOutMinimalBuffers) -> None:
        step = self.length
        assign_step(self.next_states, step, out.obs)
        self.rewards[step] = out.rewards
        self.terminated[step] = out.terminated
        self.truncated[step] = out.truncated
        if self.next_masks is not None:
            self.next_masks[step] = out.masks
        self.length = step + 1

    def cut(self, rows: Any) -> None:
        """Marks the last step of these envs as following a cut."""
        self.cut_before[self.length - 1, rows] = True
        self.is_regular = False

    def drop(self, rows: Any) -> None:
        """Marks the last step of these envs as no transition."""
        self.dropped[self.length - 1, rows] = True
        self.is_regular = False

    def state_dict(self) -> dict[str, Any]:
        filled: dict[str, Any] = tree_map(lambda array: array[: self.length], self._arrays)
        return filled

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.length = len(state["rewards"])
        self._allocate(max(1, self.length))
        assign(self.state_dict(), state)
        self.is_regular = not (self.cut_before | self.dropped).any()

    def _grow(self, capacity: int) -> None:
        filled = self.state_dict()
        self._allocate(capacity)
        assign(self.state_dict(), filled)

    def _allocate(self, capacity: int) -> None:
        spec, shape = self._spec, (capacity, self._num_envs)
        self._capacity = capacity
        self._arrays = {
            "states": allocate(spec.observation_space, *shape),
            "next_states": allocate(spec.observation_space, *shape),
            "actions": allocate(spec.agent_action_space, *shape),
            "rewards": np.zeros(shape, np.float32),
            "same_seat": np.ones(shape, np.bool_),
        }
        for name in ("terminated", "truncated", "dropped", "cut_before"):
            self._arrays[name] = np.zeros(shape, np.bool_)
        for name in ("masks", "next_masks"):
            self._arrays[name] = np.zeros((*shape, spec.mask_size), np.uint8) if self._has_masks else None
        if self._memory_size:
            self._arrays["memories"] = np.zeros((*shape, self._memory_size), np.float32)
        vars(self).update({"memories": None} | self._arrays)


def assign_step(target: Tree, step: int, source: Tree) -> None:
    if isinstance(target, np.ndarray):
        target[step] = source
    else:
        tree_map(lambda array, values: assign_step(array, step, values), target, source)


class TrajectoryBuffer:
    """One env's steps of the current round. Each field is a writable view, with a row for each step."""

    def __init__(self, block: TrajectoryBlock, env: int) -> None:
        self._block, self._env = block, env

    def __len__(self) -> int:
        return self._block.length

    def _view(self, field: Tree) -> Any:
        return tree_map(lambda array: array[: len(self), self._env], field)

    states = property(lambda self: self._view(self._block.states))
    next_states = property(lambda self: self._view(self._block.next_states))
    actions = property(lambda self: self._view(self._block.actions))
    rewards = property(lambda self: self._view(self._block.rewards))
    terminated = property(lambda self: self._view(self._block.terminated))
    truncated = property(lambda self: self._view(self._block.truncated))
    same_seat = property(lambda self: self._view(self._block.same_seat))
    masks = property(lambda self: self._view(self._block.masks))
    next_masks = property(lambda self: self._view(self._block.next_masks))
    dropped = property(lambda self: self._view(self._block.dropped))

"""The replay buffer: a ring of one-step rows, from which n-step windows are gathered when sampling."""

import copy
import math
from typing import Any

import numpy as np
from gymnasium import spaces

from rltrain.inspection.digests import state_digests
from rltrain.replay import kernels
from rltrain.replay.arguments import as_column, as_flat, checked_envs
from rltrain.replay.columns import ActBatch
from rltrain.replay.footprint import check_fits
from rltrain.replay.frames import FrameStore
from rltrain.replay.per import PerConfig, WeightNormalizer
from rltrain.replay.priorities import Lap, PriorityRule, priorities_by, takes_ages
from rltrain.replay.tree import PriorityTree
from rltrain.specs.actions import ActionLayout
from rltrain.specs.batch import BatchLayout, TransitionBatch, aligned_zeros
from rltrain.specs.spaces import Space
from rltrain.specs.trajectory import TrajectoryBlock
from rltrain.utils.errors import DivergedError, SettingError
from rltrain.utils.settings import Count, Fraction, Natural, NonNegative, Positive, Repeats, checked
from rltrain.utils.trees import Array, Tree, leaves, tree_map

_NO_REWARDS, _NO_FLAGS = np.zeros(0, np.float32), np.zeros(0, np.bool_)


class ReplayBuffer:
    """Prioritized replay, or uniform with `per=None`. Each env gets an equal share of `capacity`.

    A transition can be drawn once its n-step window is complete. With `frame_stack=k`, observations are
    stacks of k frames on their first axis, oldest first, and each frame is stored once. `reward_clip`
    bounds each step's reward as it is sampled. `min_priority` is a floor under priorities, as in LAP.
    A `priority` rule takes the place of the absolute TD error.
    """

    is_on_policy = False

    @checked
    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        capacity: Count = 1_000_000,
        per: PerConfig | None = None,
        seed: Natural | None = 0,
        num_envs: Count = 1,
        n_step: Repeats = 1,
        gamma: Fraction = 0.99,
        frame_stack: Count = 1,
        reward_clip: Positive | None = None,
        min_priority: NonNegative = 0.0,
        priority: PriorityRule | None = None,
    ) -> None:
        if capacity < num_envs * n_step:
            raise SettingError("capacity", f"must be at least num_envs * n_step = {num_envs * n_step}, not {capacity}.")
        if not isinstance(per, PerConfig | None):
            raise SettingError("per", f"must be a PerConfig or None, not {per!r}.")
        self.observation_space, self.action_space = observation_space, action_space
        self.capacity = capacity - capacity % num_envs
        self._per, self.num_envs, self.n_step, self.gamma = per, num_envs, n_step, gamma
        self._stack, self.reward_clip, self._min_priority = frame_stack, reward_clip or math.inf, min_priority
        # The extra rows hold the newest step's next frame, and the frames before the oldest step.
        self._size = self.capacity + num_envs * frame_stack
        check_fits(observation_space, action_space, self._size, frame_stack)
        self._steps = np.zeros(self._size, kernels.STEP)
        self._actions = ActBatch(self._size, action_space)
        self._mask_size = ActionLayout.of(action_space).mask_size
        self._frames = FrameStore(observation_space, self._steps, num_envs, frame_stack)
        self._tree = PriorityTree(self._size)
        self._random = np.random.default_rng(seed)
        self._all_envs = np.arange(num_envs)
        self._heads = np.arange(num_envs)
        """The index that each env's next transition will have."""
        self._waiting = np.zeros(num_envs, np.int64)
        """How many of each env's newest transitions still have an open window."""
        self._in_lockstep = True
        self._largest_leaf = 1.0
        self._priority_updates = 0
        self._touched = np.zeros(num_envs * (n_step + 1), np.int64)
        self._scratch: dict[int, tuple[Array, Array, Array, Array]] = {}
        self._layout = BatchLayout(observation_space, action_space)
        self._weigh_in_batch = per is not None and per.normalize is WeightNormalizer.BATCH
        self._exponent_and_epsilon = (per.alpha, per.epsilon) if per else (0.0, 1.0)
        if priority is not None and (min_priority or per is None):
            raise SettingError("priority", "needs a per, and no min_priority. Use buffer=per.")
        self.priority = Lap(min_priority, self._exponent_and_epsilon[1]) if min_priority else priority
        self._takes_ages = self.priority is not None and takes_ages(self.priority)
        self._last_indices: tuple[object, Array] = (object(), self._all_envs)
        self._last_batch: TransitionBatch | None = None
        self._own_names = {*vars(self), "_own_names"} - {"gamma", "n_step", "reward_clip"}

    def __len__(self) -> int:
        return int(np.minimum(self._heads // self.num_envs, self.capacity // self.num_envs).sum())

    @property
    def per(self) -> PerConfig | None:
        return self._per

    @per.setter
    def per(self, _: PerConfig | None) -> None:
        raise AttributeError("per cannot change: the stored priorities hold its exponent. Build a new ReplayBuffer.")

    @property
    def can_sample(self) -> bool:
        return self._tree.total > 0

    @property
    def beta(self) -> float:
        return self.per.beta(self._priority_updates) if self.per else 0.0

    def add(
        self,
        states: Tree,
        actions: Any,
        rewards: Any,
        next_states: Tree,
        terminated: Any,
        truncated: Any,
        *,
        env_ids: Any = None,
        masks: Any = None,
        next_masks: Any = None,
        same_seat: Any = None,
    ) -> None:
        """Stores one step of every env, or of `env_ids`. Input that is refused changes nothing.

        `same_seat` is false where the next state is the opponent's to move. A state that is not its env's
        last next state starts a new episode, and the old one counts as truncated.
        """
        envs = self._all_envs if env_ids is None else checked_envs(env_ids, self.num_envs)
        count, frames = len(envs), self._frames
        mask_size = frames.mask_size if masks is None or len(self) else self._mask_size
        before = frames.checked("states", states, masks, count, mask_size)
        after = frames.checked("next_states", next_states, next_masks, count, mask_size)
        actions = self._actions.checked(actions, count)
        rewards = as_column("rewards", rewards, np.float32, count)
        terminated = as_column("terminated", terminated, np.bool_, count)
        truncated = as_column("truncated", truncated, np.bool_, count)
        same_seat = _NO_FLAGS if same_seat is None else as_column("same_seat", same_seat, np.bool_, count)
        if not math.isfinite(sum(rewards.tolist())):
            raise ValueError(f"rewards must be finite, not {rewards}.")
        if self._stack > 1:
            frames.check_stacks(before, after)
        if count:
            self._store(envs, before, after, actions, rewards, terminated, truncated, same_seat)

    def add_block(self, block: TrajectoryBlock) -> None:
        """Stores a sampler's round, less any steps that are no transitions. The sampler has checked it."""
        before, after = leaves((block.states, block.masks)), leaves((block.next_states, block.next_masks))
        others = (block.actions, block.rewards, block.terminated, block.truncated, block.same_seat)
        is_whole = len(block.envs) == self.num_envs
        own_envs = self._all_envs if is_whole else self._all_envs[block.envs.start : block.envs.stop]
        for step in range(block.length):
            envs = own_envs
            rows: Any = step
            if not block.is_regular:
                self.cut(own_envs[block.cut_before[step]])
                if block.dropped[step].any():
                    rows = (step, np.flatnonzero(~block.dropped[step]))
                    envs = own_envs[rows[1]]
            self._before_step(envs, block, rows)
            if len(envs) and type(self).add is not ReplayBuffer.add:
                self._add_checked(envs, block, rows)
            elif len(envs):
                self._store(envs, [a[rows] for a in before], [a[rows] for a in after], *[a[rows] for a in others])

    def add_stretch(self, block: TrajectoryBlock) -> None:
        """Stores a block's steps all at once, in a buffer of one env that has room for them."""
        before, after = leaves((block.states, block.masks)), leaves((block.next_states, block.next_masks))
        others = (block.actions, block.rewards, block.terminated, block.truncated, block.same_seat)
        self._store(self._all_envs, [a[0] for a in before], [a[0] for a in after], *[a[0] for a in others])
        envs, head = np.zeros(block.length - 1, np.int64), self._heads.item(0)
        if len(envs):
            actions, *outcome = (np.ascontiguousarray(array[1:, 0]) for array in others)
            self._actions.push(head, actions)
            self._frames.advance_stretch(head + 1, [array[1:, 0] for array in after])
            self._touched = np.zeros(len(envs) + self.n_step + 1, np.int64)
            self._append(envs, *outcome)
            if len(ends := np.flatnonzero((block.terminated | block.truncated)[:-1])):
                self._frames.start(head + ends, [array[ends + 1, 0] for array in before])

    def cut(self, env_ids: Any) -> None:
        """Ends these envs' episodes as truncations."""
        self._append(checked_envs(env_ids, self.num_envs))

    def sample(self, n: int, out: TransitionBatch | None = None) -> TransitionBatch:
        """Draws `n` transitions with replacement, into `out` if it is given."""
        if not self.can_sample:
            raise ValueError("There is nothing to sample yet: no transition has a complete n-step window.")
        if out is None:
            out = self._layout.allocate(n, self._frames.mask_size)
        arrays = out.reclaim()
        if len(arrays.indices) != n:
            raise ValueError(f"out holds {len(arrays.indices)} transitions, not {n}.")
        uniform, slots, _, frames = self._scratch_for(n)
        self._tree.draw(self._random.random(out=uniform), slots, self.beta, self._weigh_in_batch, arrays.weights)
        self._read_transitions(frames, out)
        return out

    def empty_batch(self, n: int, has_masks: bool = False) -> TransitionBatch:
        """A batch for `sample(n, out=...)` to fill, which can be made before the first `add`."""
        return self._layout.allocate(n, self._mask_size if has_masks else 0, aligned_zeros)

    def update_priorities(self, indices: Any, td_errors: Any) -> None:
        """Sets priorities from TD errors of any sign, given as NumPy arrays or torch tensors."""
        # Asking torch for a NumPy view takes as long as the rest of a small update.
        indices = self._last_indices[1] if indices is self._last_indices[0] else as_flat(indices)
        td_errors = as_flat(td_errors)
        if len(indices) != len(td_errors) or indices.dtype.kind not in "iu":
            raise ValueError(f"There must be one integer index for each of the {len(td_errors)} TD errors.")
        epsilon, floor = self._exponent_and_epsilon[1], 0.0
        if self.priority is not None and np.isfinite(td_errors).all():
            # A rule's priorities stand as they are, except that none is so small as never to be drawn again.
            td_errors, epsilon, floor = self._ruled(self.priority, indices, td_errors), 0.0, epsilon
        self._write_priorities(indices, td_errors, epsilon, floor)

    def _write_priorities(self, indices: Array, sizes: Array, epsilon: float, floor: float) -> None:
        errors, slots, named, _ = self._scratch_for(len(indices))
        errors[:], named[:], alpha = sizes, indices, self._exponent_and_epsilon[0]
        count, largest = kernels.reprioritize(
            self._steps, self._tree.leaves, named, errors, alpha, epsilon, floor, slots
        )
        if count < 0:
            raise DivergedError("A TD error is NaN or infinite.")
        if alpha:
            self._tree.repair(slots, count)
        self._largest_leaf = max(self._largest_leaf, largest)
        self._priority_updates += 1

    def statistics(self, batch: TransitionBatch | None = None) -> dict[str, float]:
        """The buffer's state, and the spread of a batch that was drawn from it."""
        scalars = {"size": float(len(self)), "beta": self.beta}
        if batch is None:
            return scalars
        indices = as_flat(batch.indices)
        scalars["sample_age"] = float(self._ages(indices).mean())
        if self.per and self.per.alpha:
            powers = self._tree.leaves[indices % self._size]
            scalars |= _spread("priority", powers[powers > 0] ** (1 / self.per.alpha))
            scalars |= _spread("weight", as_flat(batch.weights))
        return scalars

    def state_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.state_views())

    def state_views(self) -> dict[str, Any]:
        """As `state_dict`, with no copy. It is valid only until the buffer next changes."""
        filled = self._filled()
        return {
            "layout": self._describe_layout(),
            "steps": self._steps[:filled],
            "actions": self._actions.buf[:filled],
            "frames": self._frames.state_dict(filled),
            "heads": self._heads,
            "waiting": self._waiting,
            "in_lockstep": self._in_lockstep,
            **self.sampling_state(),
        }

    def sampling_state(self) -> dict[str, Any]:
        """All that drawing and new priorities change. It holds no transition."""
        return {
            "leaves": self._tree.leaves[: self._filled()],
            "largest_leaf": self._largest_leaf,
            "priority_updates": self._priority_updates,
            "random": self._random.bit_generator.state,
            "rule": self.priority.state_dict() if self.priority and hasattr(self.priority, "state_dict") else None,
        }

    def state_to_save(self) -> dict[str, Any]:
        return self.state_views() if type(self).state_dict is ReplayBuffer.state_dict else self.state_dict()

    def unsaved_state(self) -> dict[str, str]:
        rule = getattr(self.priority, "func", self.priority)
        return state_digests([rule]) | state_digests([self], self._own_names)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["layout"] != self._describe_layout():
            raise ValueError(f"This state is of a buffer with {state['layout']}, not {self._describe_layout()}.")
        filled = len(state["steps"])
        self._steps[filled : self._filled()] = self._tree.leaves[filled : self._filled()] = 0
        self._steps[:filled] = state["steps"]
        self._actions.load(state["actions"])
        self._frames.load_state_dict(state["frames"])
        self._heads[:], self._waiting[:], self._in_lockstep = state["heads"], state["waiting"], state["in_lockstep"]
        self.load_sampling_state(state)

    def load_sampling_state(self, state: dict[str, Any]) -> None:
        self._tree.leaves[: len(state["leaves"])] = state["leaves"]
        self._tree.rebuild()
        self._largest_leaf, self._priority_updates = state["largest_leaf"], state["priority_updates"]
        self._random.bit_generator.state = state["random"]
        if state.get("rule") is not None and self.priority and hasattr(self.priority, "load_state_dict"):
            self.priority.load_state_dict(state["rule"])

    def __reduce__(self) -> tuple[Any, ...]:
        """Copying attribute by attribute would part the many views from their arrays."""
        spaces = (self.observation_space, self.action_space)
        clip = None if self.reward_clip == math.inf else self.reward_clip
        settings: tuple[Any, ...] = (self.num_envs, self.n_step, self.gamma, self._stack, clip, self._min_priority)
        if self.priority is not None and not self._min_priority:
            settings += (self.priority,)
        return type(self), (*spaces, self.capacity, self.per, 0, *settings), self.state_views()

    __setstate__ = load_state_dict

    def _read_transitions(self, frames: Array, out: TransitionBatch) -> None:
        """The first half of `frames` holds the transitions' slots, and the second is scratch."""
        arrays = out.arrays
        kernels.read_windows(
            self._steps, frames, self.num_envs, self.n_step, self.gamma, self.reward_clip,
            arrays.indices, arrays.rewards, arrays.dones, arrays.discounts,
        )  # fmt: skip
        self._frames.read(frames, arrays.frame_bytes)
        self._actions.sample_into(frames[: len(arrays.indices)], arrays.action_bytes)
        self._last_indices, self._last_batch = (out.indices, arrays.indices), out

    def _ruled(self, rule: PriorityRule, indices: Array, td_errors: Array) -> Array:
        batch = self._last_batch
        if not (isinstance(rule, Lap) or (batch and np.array_equal(indices, self._last_indices[1]))):
            raise ValueError("A priority rule needs the batch, so the indices must be those of the last sample().")
        return priorities_by(rule, batch, td_errors, self._ages(indices) if self._takes_ages else None)

    def _before_step(self, envs: Array, block: TrajectoryBlock, rows: Any) -> None:
        """For a subclass that has columns of its own."""

    def _ages(self, indices: Array) -> Array:
        """In env steps, summed over envs."""
        return np.asarray(self._heads[indices % self.num_envs] - indices)

    def _add_checked(self, envs: Array, block: TrajectoryBlock, rows: Any) -> None:
        """Through `add`, for a subclass that has its own."""
        names = ("states", "actions", "rewards", "next_states", "terminated", "truncated")
        columns = tree_map(lambda column: column[rows], tuple(getattr(block, name) for name in names))
        extra = {
            "env_ids": None if envs is self._all_envs else envs,
            "same_seat": None if block.same_seat[rows].all() else block.same_seat[rows],
        }
        extra |= {name: tree_map(lambda masks: masks[rows], getattr(block, name)) for name in ("masks", "next_masks")}
        self.add(*columns, **{name: value for name, value in extra.items() if value is not None})

    def _filled(self) -> int:
        return int(self._heads.max()) + self.num_envs

    def _describe_layout(self) -> dict[str, Any]:
        sizes = {"capacity": self.capacity, "num_envs": self.num_envs, "n_step": self.n_step}
        return sizes | {"frame_stack": self._stack, "alpha": self.per.alpha if self.per else None}

    def _store(self, envs: Array, before: list[Array], after: list[Array], actions: Array, *outcome: Array) -> None:
        frames, head = self._frames, self._heads.item(0)
        # While all envs step together their rows are adjacent, and slices are much quicker than index arrays.
        in_lockstep = self._in_lockstep = self._in_lockstep and envs is self._all_envs
        rows: Any = slice(None) if in_lockstep else envs
        starts = frames.jumps(rows, before)
        if not (head and in_lockstep):
            starts = (self._heads[envs] < self.num_envs) | (False if starts is None else starts)
        if starts is not None and starts.any():
            self._append(envs[starts])
            frames.start(self._heads[envs[starts]], [array[starts] for array in before])
        heads = head if in_lockstep else self._heads[envs]
        self._actions.push(heads % self._size, actions)
        frames.advance(rows, (heads + self.num_envs) % self._size, after)
        self._append(envs, *outcome)

    def _append(
        self,
        envs: Array,
        rewards: Array = _NO_REWARDS,
        terminated: Array = _NO_FLAGS,
        truncated: Array = _NO_FLAGS,
        same_seat: Array = _NO_FLAGS,
    ) -> None:
        """With no rewards it only closes these envs' open windows."""
        count = kernels.append(
            self._steps, self._heads, self._waiting, self._tree.leaves, envs, rewards, terminated, truncated,
            same_seat, self.capacity, self.n_step, self._largest_leaf, self._touched,
        )  # fmt: skip
        self._tree.repair(self._touched, count)

    def _scratch_for(self, n: int) -> tuple[Array, Array, Array, Array]:
        """n floats, then the two halves of 2n integers, then all of those."""
        if n not in self._scratch:
            integers = np.zeros(2 * n, np.int64)
            self._scratch = {n: (np.zeros(n), integers[:n], integers[n:], integers)}
        return self._scratch[n]


def _spread(name: str, values: Array) -> dict[str, float]:
    return {f"{name}_{kind}": float(getattr(values, kind)()) for kind in ("min", "mean", "max") if values.size}


def load_kernels() -> None:
    """Compiles the kernels, or loads them from Numba's cache, so that the first steps need not."""
    buffer = ReplayBuffer(spaces.Discrete(1), spaces.Discrete(1), 1, PerConfig())
    buffer.add([0], [0], [0], [0], [False], [False])
    buffer.update_priorities(buffer.sample(1).indices, [0])

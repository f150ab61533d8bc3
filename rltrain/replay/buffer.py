"""The replay buffer: checks what it is given, and passes it between its ring, sampler, view and transforms."""

import copy
import math
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from rltrain.inspection.digests import state_digests
from rltrain.replay.columns import as_column, as_flat, checked_envs
from rltrain.replay.compiling import Run
from rltrain.replay.hindsight import GoalRule, Hindsight
from rltrain.replay.kernels import TERMINATED
from rltrain.replay.per import Lap, PerConfig, PriorityRule, priorities_by, takes_ages
from rltrain.replay.ring import NO_FLAGS, Ring, check_fits
from rltrain.replay.sampler import PrioritySampler
from rltrain.replay.spans import SpanWriter, columns_of
from rltrain.replay.views import Sequences, Transitions
from rltrain.specs.batch import MEMORIES, BatchLayout, TransitionBatch, aligned_zeros
from rltrain.specs.spaces import EnvSpec, Space
from rltrain.specs.trajectory import TrajectoryBlock
from rltrain.utils.errors import SettingError
from rltrain.utils.settings import Count, Fraction, Natural, NonNegative, Positive, Repeats, checked
from rltrain.utils.trees import Array, Tree, tree_map


class ReplayBuffer:
    """Prioritized replay, or uniform with `per=None`. Each env gets an equal share of `capacity`.

    A transition can be drawn once its n-step return is complete. With `frame_stack=k`, observations are
    stacks of k frames on their first axis, oldest first, and each frame is stored once. `reward_clip`
    bounds each step's reward as it is sampled. `min_priority` is a floor under priorities, as in LAP.
    A `priority` rule takes the place of the absolute TD error, and of `per`'s relative floor.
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
        subclass_names = set(vars(self))
        if capacity < num_envs * n_step:
            raise SettingError("capacity", f"must be at least num_envs * n_step = {num_envs * n_step}, not {capacity}.")
        if not isinstance(per, PerConfig | None):
            raise SettingError("per", f"must be a PerConfig or None, not {per!r}.")
        self.observation_space, self.action_space = observation_space, action_space
        self.capacity = capacity - capacity % num_envs
        self._per, self.num_envs, self.n_step, self.gamma = per, num_envs, n_step, gamma
        self.reward_clip = reward_clip or math.inf
        check_fits(observation_space, action_space, size := self.capacity + num_envs * frame_stack, frame_stack)
        self.sampler = PrioritySampler(size, per, seed)
        self.ring = Ring((observation_space, action_space), self.sampler, num_envs, n_step, frame_stack)
        self.view = Transitions()
        self.transforms: list[Hindsight] = []
        """Each sees every block, and rewrites each batch once the view has filled it."""
        self._layout = BatchLayout(observation_space, action_space)
        if priority is not None and (min_priority or per is None):
            raise SettingError("priority", "needs a per, and no min_priority. Use buffer=per.")
        self.priority = Lap(min_priority, self.sampler.epsilon) if min_priority else priority
        self._takes_ages = self.priority is not None and takes_ages(self.priority)
        self._spans = SpanWriter(self.ring)
        self._last_batch: TransitionBatch | None = None
        self._own_names = {*vars(self), "_own_names"} - {"gamma", "n_step", "reward_clip", *subclass_names}

    def __len__(self) -> int:
        return int(np.minimum(self.ring.heads // self.num_envs, self.capacity // self.num_envs).sum())

    @property
    def per(self) -> PerConfig | None:
        return self._per

    @per.setter
    def per(self, _: PerConfig | None) -> None:
        raise AttributeError("per cannot change: the stored priorities hold its exponent. Build a new ReplayBuffer.")

    @property
    def can_sample(self) -> bool:
        return self.sampler.total[0] > 0

    @property
    def beta(self) -> float:
        return self.sampler.beta(self.sampler.updates)

    @property
    def other_rewards(self) -> list[float]:
        return [reward for transform in self.transforms for reward in transform.rule.rewards]

    def compose(self, memory_size: int = 0, goal_rule: GoalRule | None = None, is_logged: bool = False) -> Self:
        """Picks its view and transforms, before the first batch is made. `is_logged` says that it will hold a data set."""
        if memory_size:
            self.view = Sequences(memory_size, is_logged)
        if memory_size and not is_logged:
            # Added now, so that a column that cannot fit is refused before the run begins.
            self.ring.extra(MEMORIES, np.zeros(memory_size, np.float32))
        if goal_rule:
            self.transforms.append(Hindsight(goal_rule, is_logged))
        return self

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
        ring, frames = self.ring, self.ring.frames
        envs = ring.all_envs if env_ids is None else checked_envs(env_ids, self.num_envs)
        count, mask_size = len(envs), frames.mask_size if masks is None or len(self) else self._layout.mask_size
        before = frames.checked("states", states, masks, count, mask_size)
        after = frames.checked("next_states", next_states, next_masks, count, mask_size)
        actions = ring.actions.checked(actions, count)
        rewards = as_column("rewards", rewards, np.float32, count)
        terminated = as_column("terminated", terminated, np.bool_, count)
        truncated = as_column("truncated", truncated, np.bool_, count)
        same_seat = NO_FLAGS if same_seat is None else as_column("same_seat", same_seat, np.bool_, count)
        if not math.isfinite(sum(rewards.tolist())):
            raise ValueError(f"rewards must be finite, not {rewards}.")
        if ring.frame_stack > 1:
            frames.check_stacks(before, after)
        if count:
            ring.store(envs, before, after, actions, rewards, terminated, truncated, same_seat)

    def add_block(self, block: TrajectoryBlock) -> None:
        """Stores a sampler's round, less any steps that are no transitions. The sampler has checked it."""
        for transform in self.transforms:
            transform.observe(block)
        ring, is_whole = self.ring, len(block.envs) == self.num_envs
        own_envs = ring.all_envs if is_whole else ring.all_envs[block.envs.start : block.envs.stop]
        has_extras, is_plain = (
            bool(block.extras or ring.extras),
            block.is_regular and type(self).add is ReplayBuffer.add,
        )
        if has_extras and block.length and is_plain:
            # Every step's row is known already, so one write for each column will do.
            indices = ring.heads[own_envs] + self.num_envs * np.arange(block.length)[:, None]
            flat = {name: np.concatenate(column[: block.length]) for name, column in block.extras.items()}
            ring.put_extras(indices.ravel(), flat)
            has_extras = False
        if is_plain and is_whole and self._spans.store(block):
            return
        before, after, others = columns_of(block)
        for step in range(block.length):
            envs = own_envs
            rows: Any = step
            if not block.is_regular:
                ring.cut(own_envs[block.cut_before[step]])
                if block.dropped[step].all():
                    continue
                if block.dropped[step].any():
                    rows = (step, np.flatnonzero(~block.dropped[step]))
                    envs = own_envs[rows[1]]
            if has_extras:
                ring.put_extras(ring.heads[envs], {name: column[rows] for name, column in block.extras.items()})
            if type(self).add is ReplayBuffer.add:
                ring.store(envs, [a[rows] for a in before], [a[rows] for a in after], *[a[rows] for a in others])
            else:
                self._call_own_add(envs, block, rows)

    def add_logged(self, block: TrajectoryBlock) -> None:
        """Stores a data set's block all at once, in a buffer of one env that has room for it."""
        for transform in self.transforms:
            transform.observe(block)
        before, after, others = ([array[:, 0] for array in arrays] for arrays in columns_of(block))
        extras = {name: column[:, 0] for name, column in block.extras.items()} | self.view.logged_extras(block)
        self.ring.put_extras(self.ring.heads + np.arange(block.length), extras)
        self.ring.store_many(before, after, *others)

    def cut(self, env_ids: Any) -> None:
        """Ends these envs' episodes as truncations."""
        self.ring.cut(checked_envs(env_ids, self.num_envs))

    def sample(self, n: int, out: TransitionBatch | None = None) -> TransitionBatch:
        """Draws `n` transitions with replacement, into `out` if it is given."""
        if not self.sampler.total[0]:
            raise ValueError("There is nothing to sample yet: no transition has a complete n-step return.")
        if out is None:
            self.view.extend(self, out := self._layout.allocate(n, self.ring.frames.mask_size))
        if len(out.reclaim().indices) != n:
            raise ValueError(f"out holds {len(out.indices)} transitions, not {n}.")
        frames, self._last_batch = self.view.fill(self, out), out
        for transform in self.transforms:
            transform.apply(self, frames, out)
        return out

    def empty_batch(self, n: int, has_masks: bool = False) -> TransitionBatch:
        """A batch for `sample(n, out=...)` to fill, which can be made before the first `add`."""
        self.view.extend(self, batch := self._layout.allocate(n, has_masks * self._layout.mask_size, aligned_zeros))
        return batch

    def update_priorities(self, indices: Any, td_errors: Any) -> None:
        """Sets priorities from TD errors of any sign, given as NumPy arrays or torch tensors."""
        batch, td_errors = self._last_batch, as_flat(td_errors)
        # Asking torch for a NumPy view takes as long as the rest of a small update.
        indices = batch.arrays.indices if batch and indices is batch.arrays.tensors["indices"] else as_flat(indices)
        if len(indices) != len(td_errors) or indices.dtype.kind not in "iu":
            raise ValueError(f"There must be one integer index for each of the {len(td_errors)} TD errors.")
        epsilon, floor, td_errors = self.sampler.epsilon, 0.0, td_errors.astype(np.float64)
        if self.priority is not None and np.isfinite(td_errors).all():
            if not (isinstance(self.priority, Lap) or (batch and np.array_equal(indices, batch.arrays.indices))):
                raise ValueError("A priority rule needs the batch, so the indices must be those of the last sample().")
            td_errors = priorities_by(
                self.priority, batch, td_errors, self._ages(indices) if self._takes_ages else None
            )
            # A rule's priorities stand as they are, except that none is so small as never to be drawn again.
            epsilon, floor = 0.0, epsilon
        elif self.sampler.relative_floor:
            td_errors, epsilon, floor = self.sampler.sizes(td_errors, is_relative=True), 0.0, 1.0
        indices, td_errors = self.view.share_errors(indices, td_errors)
        self.sampler.update(self.ring.steps, indices.astype(np.int64), td_errors.astype(np.float64), epsilon, floor)
        self.sampler.updates += 1

    @property
    def can_be_recorded(self) -> bool:
        """Whether kernels alone draw its batches and set their priorities."""
        has_own_rule = self.priority is not None and type(self.priority) is not Lap
        return type(self) is ReplayBuffer and self.view.can_be_recorded and not (self.transforms or has_own_rule)

    def recorded_values(self) -> tuple[Any, ...]:
        """A recording of a draw holds for as long as these stay equal."""
        columns = self.ring.frames.columns
        return self.gamma, self.n_step, len(columns), id(columns[0].spare)

    def record_priorities(self, indices: Array, td_errors: Array, run: Run) -> None:
        """As `update_priorities`, but it leaves beta's clock to the caller."""
        sampler, rule = self.sampler, self.priority
        epsilon, floor = (0.0, 1.0) if sampler.relative_floor else (sampler.epsilon, 0.0)
        if isinstance(rule, Lap):
            epsilon, floor = rule.epsilon, max(rule.floor, sampler.epsilon)
        sampler.update(self.ring.steps, indices, sampler.sizes(td_errors, rule is None, run), epsilon, floor, run)

    def make_terminal(self, slots: Array) -> None:
        self.ring.steps["flags"][slots] |= TERMINATED

    def set_n_step(self, n_step: int) -> None:
        self.n_step = n_step
        self.ring.set_n_step(n_step)

    def statistics(self, batch: TransitionBatch | None = None) -> dict[str, float]:
        """The buffer's state, and the spread of a batch that was drawn from it."""
        scalars = {"size": float(len(self)), "beta": self.beta}
        if batch is None:
            return scalars
        indices = as_flat(batch.indices)
        scalars["sample_age"] = float(self._ages(indices).mean())
        if self.sampler.alpha:
            powers = self.sampler.leaves[indices % self.ring.size]
            scalars |= _spread("priority", powers[powers > 0] ** (1 / self.sampler.alpha))
            scalars |= _spread("weight", as_flat(batch.weights))
        return scalars

    def state_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.state_views())

    def state_views(self) -> dict[str, Any]:
        """As `state_dict`, with no copy. It is valid only until the buffer next changes."""
        return {"layout": self._describe_layout()} | self.ring.state_dict() | self.sampling_state()

    def sampling_state(self) -> dict[str, Any]:
        """The state that sampling and priority updates change. It holds no transitions."""
        state = self.sampler.state_dict(self.ring.filled)
        state["rule"] = self.priority.state_dict() if self.priority and hasattr(self.priority, "state_dict") else None
        return state | {transform.name: transform.rule.state_dict() for transform in self.transforms}

    def state_to_save(self) -> dict[str, Any]:
        return self.state_views() if type(self).state_dict is ReplayBuffer.state_dict else self.state_dict()

    def unsaved_state(self) -> dict[str, str]:
        """Digests of what a user's rule or subclass keeps outside its `state_dict`."""
        rule = getattr(self.priority, "func", self.priority)
        return state_digests([rule]) | state_digests([self], self._own_names)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["layout"] != self._describe_layout():
            raise ValueError(f"This state is of a buffer with {state['layout']}, not {self._describe_layout()}.")
        self.ring.load_state_dict(state)
        self._spans = SpanWriter(self.ring)
        self.load_sampling_state(state)

    def load_sampling_state(self, state: dict[str, Any]) -> None:
        self.sampler.load_state_dict(state)
        if state.get("rule") is not None and self.priority and hasattr(self.priority, "load_state_dict"):
            self.priority.load_state_dict(state["rule"])
        for transform in self.transforms:
            transform.rule.load_state_dict(state[transform.name])

    def __getstate__(self) -> dict[str, Any]:
        """A copy is built anew and then loaded, since copying each attribute would detach NumPy views from their arrays."""
        first = (self.observation_space, self.action_space, self.capacity, self.per, 0, self.num_envs, self.n_step)
        others = {name: value for name, value in vars(self).items() if name not in self._own_names}
        others |= {"priority": self.priority, "_takes_ages": self._takes_ages}
        return self.state_views() | {"settings": (*first, self.gamma, self.ring.frame_stack), "others": others}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # An earlier release's pickle has no settings here, and has called the constructor itself.
        if "settings" in state:
            ReplayBuffer.__init__(self, *state["settings"])
            vars(self).update(state["others"])
        ReplayBuffer.load_state_dict(self, state)

    def _ages(self, indices: Array) -> Array:
        """In env steps, summed over envs."""
        return np.asarray(self.ring.heads[indices % self.num_envs] - indices)

    def _call_own_add(self, envs: Array, block: TrajectoryBlock, rows: Any) -> None:
        """A subclass's `add` is given only the optional arguments that it needs, since it may not name the others."""
        names = ("states", "actions", "rewards", "next_states", "terminated", "truncated", "masks", "next_masks")
        *columns, masks, next_masks = tree_map(lambda column: column[rows], tuple(getattr(block, n) for n in names))
        optional = {"masks": masks, "next_masks": next_masks, "env_ids": None if envs is self.ring.all_envs else envs}
        optional["same_seat"] = None if block.same_seat[rows].all() else block.same_seat[rows]
        self.add(*columns, **{name: value for name, value in optional.items() if value is not None})

    def _describe_layout(self) -> dict[str, Any]:
        sizes = {"capacity": self.capacity, "num_envs": self.num_envs, "n_step": self.n_step}
        return sizes | {"frame_stack": self.ring.frame_stack, "alpha": self.per.alpha if self.per else None}


def _spread(name: str, values: Array) -> dict[str, float]:
    return {f"{name}_{kind}": float(getattr(values, kind)()) for kind in ("min", "mean", "max") if values.size}


def load_kernels() -> None:
    """Compiles the kernels, or loads them from Numba's cache, so that the first steps need not."""
    buffer = ReplayBuffer(spaces.Discrete(1), spaces.Discrete(1), 1, PerConfig())
    buffer.add([0], [0], [0], [0], [False], [False])
    buffer.update_priorities(buffer.sample(1).indices, [0])
    block = TrajectoryBlock(EnvSpec(buffer.observation_space, buffer.action_space), 1, has_masks=False)
    block.length = 1
    # A block's second round is the first to be stored by a recording.
    for _ in range(2):
        buffer.add_block(block)

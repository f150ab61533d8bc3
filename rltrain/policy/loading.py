"""A saved policy, from raw observation to env action."""

import copy
import logging
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from rltrain.backends.executor import CompileMode, Executor
from rltrain.learning.actor import Actor
from rltrain.learning.team import TeamModel
from rltrain.policy.models import isolated, policy_of_agent, restore_model
from rltrain.specs.spaces import MASK_KEY, Space, cast_problem, integer_bounds, leaf_name, space_tree
from rltrain.storage.archive import read_archive
from rltrain.storage.checkpoints import Checkpoints
from rltrain.storage.migrations import FORMAT
from rltrain.storage.migrations.checkpoints import migrate_pickled_policy
from rltrain.utils.errors import CheckpointError
from rltrain.utils.imports import search_current_folder
from rltrain.utils.trees import Array, Tree, TreePath, descend, leaves, tree_map, walk

log = logging.getLogger(__name__)

_KEPT_ACTORS = 8


class Policy:
    """Any number of threads may call it. They take turns."""

    def __init__(self, saved: dict[str, Any], seed: int | None = None, mode: CompileMode = "traced") -> None:
        self._saved, self._model, self._mode = saved, restore_model(saved), mode
        self.observation_space, self.action_space = self._model.spec.observation_space, self._model.spec.action_space
        self.env_steps: int = saved["env_steps"]
        """How long it had trained."""
        self._random = np.random.default_rng(seed)
        self._actors: dict[tuple[int, bool], Actor] = {}
        self._warns_of_no_mask = self._model.has_masks

    def start(self, *, stochastic: bool = False) -> "EpisodeActor":
        """An actor for one episode, which takes the env's observations one at a time and keeps their frames and its memory."""
        return EpisodeActor(self, self._saved["env"]["frame_stack"], stochastic)

    def __getstate__(self) -> tuple[Any, ...]:
        return self._saved, self._random, FORMAT

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        search_current_folder()
        Policy.__init__(self, migrate_pickled_policy(state[0], *state[2:]))
        self._random = state[1]

    def act(self, observation: Tree, mask: Any = None, *, stochastic: bool = False) -> Any:
        """The env's action for one observation, or an array of them for a batch.

        `stochastic` explores as the agent did when it was saved. With no mask, every action counts as legal. A team
        takes dicts by agent, and returns an action for each agent that has an observation.
        """
        if self._model.memory_size:
            kind = f"reads {self._model.history} (network.history)" if self._model.history else "has a memory"
            kind = "moves from its previous action (env.max_action_change)" if self._model.window else kind
            raise ValueError(
                f"This policy {kind}. Call policy.start() for each episode, and act with what that returns."
            )
        if isinstance(self._model, TeamModel):
            return self._act_by_agent(self._model, observation, mask, stochastic)
        return self._act(observation, mask, stochastic, None)

    def _act_by_agent(self, model: TeamModel, observations: Any, masks: Any, stochastic: bool) -> dict[Any, Any]:
        team = model.team
        own, given = team.by_name(observations, "observations"), team.by_name(masks or {}, "masks")
        for name, observation in own.items():
            if given.get(name) is None and isinstance(observation, dict) and team.members[name].mask_size:
                given[name] = observation.get(MASK_KEY)
        given = {name: given[name] for name in own if given.get(name) is not None}
        if any(name in self._saved["masked_agents"] or model.was_masked(name) for name in own.keys() - given.keys()):
            self._warn_of_no_mask()
        mask = team.joint_mask(given)
        actions = self._act(team.joint_observation(own), mask if mask.size else None, stochastic, None)
        return {agent: team.own_action(str(agent), actions, int) for agent in observations}

    def _act(self, observation: Tree, mask: Any, stochastic: bool, memory: Array | None) -> Any:
        """`memory` is one episode's, and is changed in place."""
        if mask is None and self._model.has_masks and isinstance(observation, dict):
            mask = observation.get(MASK_KEY)
        batch, is_single = self._as_batch(observation)
        size, spec = len(leaves(batch)[0]), self._model.spec
        masks = self._as_masks(mask, size, is_single)
        if memory is not None and not is_single:
            raise ValueError("An episode's actor takes one observation at a time.")
        with isolated():
            actor = self._actor(size, stochastic)
            if memory is not None:
                actor.next_memories[0] = memory
            rows = actor(batch, masks)
            if rows.dtype.kind == "f" and np.isnan(rows).any():
                raise ValueError("The network gives NaN for this observation. Its values may be too large for float32.")
            actions = spec.actions.to_env(rows)
            if memory is not None:
                memory[:] = actor.next_memories[0]
        if not is_single:
            return actions
        return int(actions[0]) if isinstance(self.action_space, Discrete) else tree_map(itemgetter(0), actions)

    def _as_batch(self, observation: Tree) -> tuple[Tree, bool]:
        spaces = space_tree(self.observation_space)
        leading = set()
        for path, space in walk(spaces):
            value = _part_of(observation, path, space)
            extra = value.ndim - len(space.shape)
            if extra not in (0, 1) or value.shape[extra:] != space.shape:
                raise ValueError(f"{leaf_name(path)} has shape {value.shape}, not {space.shape} or a batch of those.")
            bounds = integer_bounds(space)
            # A `Box` may be read past its bounds. A category that was never declared has no one-hot code.
            if not (((bounds[0] <= value) & (value < bounds[1])) if bounds else np.isfinite(value)).all():
                raise ValueError(f"{leaf_name(path)} is {value}, which is outside {space}.")
            leading.add(value.shape[:extra])
        if len(leading) > 1:
            raise ValueError("The parts of the observation have different batch sizes.")
        return tree_map(lambda space, value: np.reshape(value, (-1, *space.shape)), spaces, observation), () in leading

    def _as_masks(self, mask: Any, size: int, is_single: bool) -> Any:
        spec = self._model.spec
        if mask is None:
            self._warn_of_no_mask()
            return np.ones((size, spec.mask_size), np.bool_)
        try:
            if not spec.mask_size:
                raise ValueError("no part of them is discrete")
            rows = [mask] if is_single else _rows_of(mask, size)
            masks = np.array([spec.actions.flat_mask(row) for row in rows])
        except ValueError as error:
            raise ValueError(f"The mask does not fit the actions {spec.action_space}: {error}.") from None
        if not (allowed := spec.actions.layout.allow_an_action(masks)).all():
            raise ValueError(f"The mask {spec.actions.why_no_action(masks[allowed.argmin()])}.")
        return masks

    def _warn_of_no_mask(self) -> None:
        if self._warns_of_no_mask:
            self._warns_of_no_mask = False
            log.warning("This policy was trained with action masks and got none, so it may pick illegal actions.")

    def _actor(self, size: int, stochastic: bool) -> Actor:
        if (size, stochastic) not in self._actors:
            if len(self._actors) == _KEPT_ACTORS:
                del self._actors[next(iter(self._actors))]
            executor, random = Executor(self._mode), self._random if stochastic else None
            actor = Actor(self._model, size, executor, random, is_scored=True, rewinds_generator=False)
            actor.hyper.refresh(self._saved["progress"], 0)
            self._actors[size, stochastic] = actor
        return self._actors[size, stochastic]


class EpisodeActor:
    def __init__(self, policy: Policy, frame_stack: int, stochastic: bool) -> None:
        self._policy, self._stochastic = policy, stochastic
        self._frame_stack = frame_stack
        self._frames: list[Tree] = []
        self._spaces, size = space_tree(policy.observation_space), policy._model.memory_size
        self._memory = np.zeros(size, np.float32) if size else None

    def __call__(self, observation: Tree, mask: Any = None) -> Any:
        """A call that raises leaves the frames and the memory as they were."""
        if self._policy._model.spec.is_team:
            return self._policy.act(observation, mask, stochastic=self._stochastic)
        if self._frame_stack == 1:
            return self._policy._act(observation, mask, self._stochastic, self._memory)
        for path, space in walk(self._spaces):
            if (shape := _part_of(observation, path, space).shape) != space.shape[1:]:
                raise ValueError(f"{leaf_name(path)} has shape {shape}, not {space.shape[1:]}. Give it one frame.")
        # A copy, since an env may overwrite its array.
        frame = tree_map(lambda space, part: np.asarray(part).astype(space.dtype), self._spaces, observation)
        with isolated():
            # An episode's first frame fills the whole stack.
            frames = [*self._frames[1:], frame] if self._frames else [frame] * self._frame_stack
            stack = tree_map(lambda *parts: np.stack(parts), *frames)
            if isinstance(observation, dict) and MASK_KEY in observation:
                stack.setdefault(MASK_KEY, observation[MASK_KEY])
            action = self._policy._act(stack, mask, self._stochastic, self._memory)
            self._frames = frames
        return action


def _part_of(observation: Tree, path: TreePath, space: Space) -> Array:
    """One array of the observation, in its space's dtype."""
    try:
        part = descend(observation, path)
    except (KeyError, IndexError, TypeError):
        is_dict = isinstance(observation, dict)
        given = f"has the keys {list(observation)}" if is_dict else f"is a {type(observation).__name__}"
        raise ValueError(f"{leaf_name(path)} is missing: the observation {given}.") from None
    if np.ma.is_masked(part):
        raise ValueError(f"{leaf_name(path)} is a masked array, and some of its values are missing.")
    value, dtype = np.asarray(part), np.dtype(space.dtype)
    if problem := cast_problem(value, dtype):
        raise ValueError(f"{leaf_name(path)} {problem}")
    return value.astype(dtype, copy=False)


def _rows_of(masks: Tree, size: int) -> list[Tree]:
    if any(len(part) != size for part in leaves(masks)):
        raise ValueError(f"it needs a row for each of the {size} observations")
    return [tree_map(itemgetter(row), masks) for row in range(size)]


def read_policy(run_or_file: str | Path, best: bool) -> dict[str, Any]:
    """From a run's folder, or from one of the files in its `checkpoints/`."""
    path = Path(run_or_file).expanduser()
    if path.is_file():
        saved = read_archive(path, ["policy"])["policy"]
    elif path.suffix == ".npz":
        raise CheckpointError(f"There is no file {path}.")
    else:
        checkpoints = Checkpoints(path)
        if best and not checkpoints.best.exists():
            raise CheckpointError(f"There is no best policy in {checkpoints.folder}: no evaluation has finished.")
        saved = (read_archive(checkpoints.best) if best else checkpoints.load_latest(["policy"]))["policy"]
    # Large arrays are maps of the file, which on Windows would keep a run from replacing it.
    return copy.deepcopy(dict(saved))


def load_policy(run_dir: str | Path, *, best: bool = False, seed: int | None = None, agent: object = None) -> Policy:
    """A run's latest policy, or the one with its best evaluation. `run_dir` may also be one `.npz` file of a run.

    `seed` is for stochastic acting. `agent` picks one agent of a team, whose policy is then an ordinary one.
    """
    search_current_folder()
    saved = read_policy(run_dir, best)
    if wrappers := saved["env"]["wrappers"]:
        log.warning(
            "The policy applies no wrappers, so apply these to the env as in training: %s.", ", ".join(wrappers)
        )
    return Policy(saved if agent is None else policy_of_agent(saved, agent, "agent"), seed)

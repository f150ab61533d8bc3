"""A saved policy, from raw observation to env action."""

from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from rltrain.agents.actor import Actor
from rltrain.agents.model import Model
from rltrain.base.errors import CheckpointError
from rltrain.base.imports import search_current_folder
from rltrain.base.trees import Tree, descend, leaves, tree_map, walk
from rltrain.compile.executor import Executor
from rltrain.data.spaces import MASK_KEY, integer_bounds, leaf_name, space_tree
from rltrain.policy.models import restore_model
from rltrain.storage.archive import read_archive
from rltrain.storage.checkpoints import Checkpoints

_KEPT_ACTORS = 8


class Policy:
    def __init__(self, model: Model, env_steps: int, progress: float, seed: int | None) -> None:
        self.observation_space, self.action_space = model.spec.observation_space, model.spec.action_space
        self.env_steps = env_steps
        """How long it had trained."""
        self._model, self._progress = model, progress
        self._random = np.random.default_rng(seed)
        self._actors: dict[tuple[int, bool], Actor] = {}

    def act(self, observation: Tree, mask: Any = None, *, stochastic: bool = False) -> Any:
        """The env's action for one observation, or an array of them for a batch.

        `stochastic` explores as the agent did when it was saved. With no mask, every action counts as legal.
        """
        if mask is None and self._model.has_masks and isinstance(observation, dict):
            mask = observation.get(MASK_KEY)
        batch, is_single = self._as_batch(observation)
        size, spec = len(leaves(batch)[0]), self._model.spec
        masks = self._as_masks(mask, size, is_single)
        actions = spec.actions.to_env(self._actor(size, stochastic)(batch, masks))
        if not is_single:
            return actions
        return int(actions[0]) if isinstance(self.action_space, Discrete) else tree_map(itemgetter(0), actions)

    def _as_batch(self, observation: Tree) -> tuple[Tree, bool]:
        spaces = space_tree(self.observation_space)
        leading = set()
        for path, space in walk(spaces):
            value = np.asarray(descend(observation, path))
            extra = value.ndim - len(space.shape)
            if extra not in (0, 1) or value.shape[extra:] != space.shape:
                raise ValueError(f"{leaf_name(path)} has shape {value.shape}, not {space.shape} or a batch of those.")
            bounds = integer_bounds(space)
            if not (((bounds[0] <= value) & (value < bounds[1])) if bounds else np.isfinite(value)).all():
                raise ValueError(f"{leaf_name(path)} is {value}, which is outside {space}.")
            leading.add(value.shape[:extra])
        if len(leading) > 1:
            raise ValueError("The parts of the observation have different batch sizes.")
        return tree_map(lambda space, value: np.reshape(value, (-1, *space.shape)), spaces, observation), () in leading

    def _as_masks(self, mask: Any, size: int, is_single: bool) -> Any:
        spec = self._model.spec
        if mask is None:
            return np.ones((size, spec.mask_size), np.bool_)
        try:
            if not spec.mask_size:
                raise ValueError("no part of them is discrete")
            rows = [mask] if is_single else _rows_of(mask, size)
            masks = np.array([spec.actions.flat_mask(row) for row in rows])
        except ValueError as error:
            raise ValueError(f"The mask does not fit the actions {spec.action_space}: {error}.") from None
        if not spec.actions.layout.allow_an_action(masks).all():
            raise ValueError("The mask allows no action.")
        return masks

    def _actor(self, size: int, stochastic: bool) -> Actor:
        if (size, stochastic) not in self._actors:
            if len(self._actors) == _KEPT_ACTORS:
                del self._actors[next(iter(self._actors))]
            executor, random = Executor("traced"), self._random if stochastic else None
            actor = Actor(self._model, size, executor, random, takes_masks=self._model.spec.mask_size > 0)
            actor.hyper.refresh(self._progress, 0)
            self._actors[size, stochastic] = actor
        return self._actors[size, stochastic]


def _rows_of(masks: Tree, size: int) -> list[Tree]:
    if any(len(part) != size for part in leaves(masks)):
        raise ValueError(f"it needs a row for each of the {size} observations")
    return [tree_map(itemgetter(row), masks) for row in range(size)]


def read_policy(run_dir: str | Path, best: bool) -> dict[str, Any]:
    if Path(run_dir).is_file():
        raise CheckpointError(f"{run_dir} is a file. Give the run's folder.")
    checkpoints = Checkpoints(Path(run_dir).expanduser())
    if best and not checkpoints.best.exists():
        raise CheckpointError(f"There is no best policy in {checkpoints.folder}: no evaluation has finished.")
    saved: dict[str, Any] = (read_archive(checkpoints.best) if best else checkpoints.load_latest(["policy"]))["policy"]
    return saved


def load_policy(run_dir: str | Path, *, best: bool = False, seed: int | None = None) -> Policy:
    """A run's latest policy, or the one with its best evaluation. `seed` is for stochastic acting."""
    search_current_folder()
    saved = read_policy(run_dir, best)
    return Policy(restore_model(saved), saved["env_steps"], saved["progress"], seed)

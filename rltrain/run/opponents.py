"""Builds a game's opponent from its name, or from another run's folder."""

from pathlib import Path

import numpy as np

from rltrain.backends.executor import Executor
from rltrain.learning.actor import Actor
from rltrain.policy.loading import read_policy
from rltrain.policy.models import check_layout, restore_model
from rltrain.sampler.core import DirectSamplerCore
from rltrain.sampler.games.match import Opponent
from rltrain.sampler.games.minimax import is_tictactoe, minimax_actions
from rltrain.sampler.random_play import random_legal_actions
from rltrain.specs.env_output import BatchOutMinimalBuffers
from rltrain.utils.errors import CheckpointError, SettingError, suggest
from rltrain.utils.trees import Array

_NAMES = ("random", "heuristic", "minimax")


def settled_name(name: str) -> str:
    """A built-in opponent's name, or a folder's path that holds wherever the run goes on."""
    return name.lower() if name.lower() in ("self", *_NAMES) else str(Path(name).expanduser().absolute())


def build_opponent(key: str, name: str, core: DirectSamplerCore) -> Opponent:
    """`core` must have been reset."""
    if name == "random":
        return lambda out, random: random_legal_actions(out.masks, random)
    if name == "minimax":
        if not is_tictactoe(core.spec):
            raise SettingError(key, "minimax plays only PettingZoo's tic-tac-toe. Use random, or a run's folder.")
        return minimax_actions
    if name == "heuristic":
        if core.heuristic_actions() is None:
            raise SettingError(key, "this game's engine has no heuristic. Use random, or a run's folder.")
        return lambda out, random: np.asarray(core.heuristic_actions())
    if name == "self":
        raise SettingError(key, f"against itself every policy scores alike. Use {', '.join(_NAMES)} or a run's folder.")
    if not Path(name).is_dir():
        hint = suggest(Path(name).name, _NAMES)
        raise SettingError(key, f"must be {', '.join(_NAMES)} or a run's folder, and there is no {name}.{hint}")
    try:
        model = restore_model(read_policy(name, best=False))
        check_layout(model.spec, core.spec, "The opponent")
    except CheckpointError as error:
        raise SettingError(key, str(error)) from None
    return SavedOpponent(Actor(model, core.num_envs, Executor("traced")), model.sha256())


class SavedOpponent:
    def __init__(self, actor: Actor, weights_sha256: str) -> None:
        self._actor, self.weights_sha256 = actor, weights_sha256

    def __call__(self, out: BatchOutMinimalBuffers, random: np.random.Generator) -> Array:
        return self._actor(out.obs, out.masks)

"""PettingZoo's two-player, turn-based, zero-sum games."""

from dataclasses import replace
from typing import Any, NoReturn

import gymnasium as gym

from rltrain.envs.builders import GymEnvs
from rltrain.envs.engine import BadOutputError, Engine
from rltrain.envs.gym_engine import Env, GymEngine
from rltrain.specs.spaces import EnvSpec
from rltrain.utils.errors import SettingError
from rltrain.utils.imports import locate, require_extra


class PettingZooEnvs(GymEnvs):
    """`id` is `module:factory`. Wrappers are PettingZoo's, and go around the game itself."""

    def _build_unstacked(self, rows: range, timeout_seconds: float | None) -> Engine:
        require_extra("pettingzoo", "env.id", self.id)
        if self.vectorized:
            raise SettingError("env.vectorized", "PettingZoo's games have no vector form. Use sampler=processes.")
        return _GameEngine([self._builder(self._make, row) for row in rows], len(rows), timeout_seconds)

    def _make(self, /, **kwargs: Any) -> Env:
        factory = self._live or locate("env.id", self.id)
        if not callable(factory):
            raise SettingError("env.id", f"must be module:factory, such as {self.id}:env.")
        game = self._wrap(factory(**kwargs))
        self._check_kind(game)
        env: Env = self._without_dropped_keys(_Turns(game))
        return gym.wrappers.TimeLimit(env, self.max_episode_steps) if self.max_episode_steps else env

    def _check_kind(self, game: Any) -> None:
        from pettingzoo import AECEnv, ParallelEnv

        def refuse(reason: str) -> NoReturn:
            raise SettingError("env.id", f"{self.id} {reason}. Only two-player, turn-based, zero-sum games work.")

        if isinstance(game, ParallelEnv):
            raise SettingError(
                "env.id", f"{self.id} is a ParallelEnv. To train its agents as a team, leave env=pettingzoo out."
            )
        if not isinstance(game, AECEnv):
            refuse(f"gave a {type(game).__name__}, not a pettingzoo.AECEnv")
        if len(players := game.possible_agents) != 2:
            refuse(f"has {len(players)} players")
        if getattr(game, "metadata", {}).get("is_parallelizable"):
            refuse("is a game of simultaneous moves, by its metadata['is_parallelizable']")
        if any(space(players[0]) != space(players[1]) for space in (game.observation_space, game.action_space)):
            refuse("gives its players different spaces, so one network cannot play both")


class _Turns(gym.Env[Any, Any]):
    """The observation is that of the player to move, and the reward is that of the one who has just moved."""

    def __init__(self, game: Any) -> None:
        self.env, self.players = game, list(game.possible_agents)
        self.observation_space = game.observation_space(self.players[0])
        self.action_space = game.action_space(self.players[0])
        if hasattr(game, "action_masks"):
            self.action_masks = game.action_masks

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self.env.reset(seed=seed)
        return self._view()

    def step(self, action: Any) -> Any:
        game, mover = self.env, self.env.agent_selection
        game.step(action)
        first, second = (game.rewards.get(player, 0) for player in self.players)
        if abs(first + second) > 1e-6 * abs(first):
            raise BadOutputError(f"it paid its players {first} and {second}. Only zero-sum games work.")
        observation, info = self._view()
        terminated = any(game.terminations.values())
        return observation, game.rewards.get(mover, 0), terminated, any(game.truncations.values()), info

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _view(self) -> tuple[Any, dict[str, Any]]:
        player = self.env.agent_selection
        return self.env.observe(player), self.env.infos.get(player, {})


class _GameEngine(GymEngine):
    def _inspect_envs(self) -> EnvSpec:
        return replace(super()._inspect_envs(), seats=2)

    def _write_step(self, row: int, result: Any) -> None:
        super()._write_step(row, result)
        self.out.actor[row] = -1 if self.out.terminated[row] or self.out.truncated[row] else self._seat(row)

    def _write_reset(self, row: int, result: Any) -> None:
        super()._write_reset(row, result)
        self.out.actor[row] = self._seat(row)

    def _seat(self, row: int) -> int:
        turns = self._envs[row].unwrapped
        return int(turns.players.index(turns.env.agent_selection))

"""Atari through ale-py's own vector env, and MinAtar's five games."""

import functools
from typing import Any, Self

import gymnasium as gym
import numpy as np

from rltrain.envs.builders import GymEnvs
from rltrain.envs.vector_engine import VectorEngine
from rltrain.utils.errors import SettingError, suggest
from rltrain.utils.imports import require_extra
from rltrain.utils.trees import Tree

_FIXED = {
    # ale-py would clip them and keep no true score. Replay clips for learning instead.
    "reward_clipping": False,
    # Single frames let replay store each one once.
    "stack_num": 1,
    "autoreset_mode": "NextStep",
}


class AtariEnvs(GymEnvs):
    """`id` is `ALE/Pong-v5` or `pong`, and `kwargs` go to `ale_py.AtariVectorEnv`."""

    def for_video(self) -> Self:
        return self

    def _build_unstacked(self, rows: range, timeout_seconds: float | None) -> VectorEngine:
        require_extra("atari", "env.id", self.id)
        return _AtariEngine([self._builder(self._make_vector, rows.start, len(rows))], len(rows), timeout_seconds)

    def _make_vector(self, count: int, /, **kwargs: Any) -> Any:
        from ale_py.vector_env import AtariVectorEnv

        games = {name: spec.kwargs["game"] for name, spec in gym.registry.items() if name.startswith("ALE/")}
        if self.id not in games and self.id not in games.values():
            raise SettingError("env.id", f"there is no Atari game {self.id}.{suggest(self.id, games)}")
        if fixed := [key for key in kwargs if key in _FIXED]:
            raise SettingError(f"env.kwargs.{fixed[0]}", "is fixed. See env.frame_stack and buffer.reward_clip.")
        if self.wrappers:
            raise SettingError("env.wrappers", "ale-py's vector env takes none. Use env=gym env.id=ale_py:ALE/...")
        if kwargs.get("episodic_life"):
            raise SettingError(
                "env.kwargs.episodic_life", "restarts the whole game at each life. Use +env.kwargs.life_loss_info=true."
            )
        kwargs |= _FIXED
        if self.max_episode_steps:
            kwargs["max_num_frames_per_episode"] = self.max_episode_steps * kwargs.get("frameskip", 4)
        return AtariVectorEnv(games.get(self.id, self.id), count, **kwargs)


class _AtariEngine(VectorEngine):
    """Drops ale-py's stack axis of length 1, and seeds each episode."""

    def render(self, row: int) -> Any:
        """ale-py's vector env draws nothing but what the agent sees."""
        return self.out.obs[row].copy()

    def _close_env(self, row: int) -> None:
        super()._close_env(row)
        # ale-py's own `close` frees nothing, and emulators that are alive at exit are reported as leaks.
        vars(self._envs[row]).pop("ale", None)

    def _is_replayable(self) -> bool:
        return True

    def _observation_space(self) -> Any:
        return gym.spaces.Box(0, 255, super()._observation_space().shape[1:], np.uint8)

    def _seed_argument(self, seeds: dict[int, int]) -> Any:
        return np.array(list(seeds.values()))

    def _write_observations(self, observations: Tree, rows: Any) -> None:
        super()._write_observations(observations[:, 0], rows)


class MinAtarEnvs(GymEnvs):
    def _register(self, name: str) -> None:
        require_extra("minatar", "env.id", name)
        if "MinAtar/Breakout-v0" not in gym.registry:
            from minatar.gym import register_envs

            register_envs()

    def _make(self, /, **kwargs: Any) -> Any:
        env = _ForgetLastAction(super()._make(**kwargs))
        game = env.get_wrapper_attr("game")
        game.seed = functools.partial(_reseed, game)
        return env


def _reseed(game: Any, seed: int | None = None) -> None:
    """MinAtar would make a new generator for each episode, which draws the same numbers but costs several steps."""
    if seed is not None:
        game.random.seed(seed)
        game.env.random = game.random


class _ForgetLastAction(gym.Wrapper[Any, Any, Any, Any]):
    """MinAtar carries its sticky action into the next episode, which would then not follow from its seed."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self.get_wrapper_attr("game").last_action = 0
        return super().reset(seed=seed, options=options)

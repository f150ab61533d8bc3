"""MinAtar's five games."""

from typing import Any

import gymnasium as gym

from rltrain.envs.builders import GymEnvs
from rltrain.envs.gym_engine import Env
from rltrain.utils.imports import require_extra


class MinAtarEnvs(GymEnvs):
    def _register(self, name: str) -> None:
        require_extra("minatar", "env.id", name)
        if "MinAtar/Breakout-v0" not in gym.registry:
            from minatar.gym import register_envs

            register_envs()

    def _make(self, /, **kwargs: Any) -> Env:
        return _ForgetLastAction(super()._make(**kwargs))


class _ForgetLastAction(gym.Wrapper[Any, Any, Any, Any]):
    """MinAtar carries its sticky action into the next episode, which would then not follow from its seed."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self.get_wrapper_attr("game").last_action = 0
        return super().reset(seed=seed, options=options)

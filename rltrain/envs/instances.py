"""Two envs must not be one object."""

from typing import Any
from weakref import WeakValueDictionary

from rltrain.utils.errors import SettingError

ONE_INSTANCE = "To train on a single instance, add sampler.num_envs=1 trainer.eval_envs=0."

_claims: WeakValueDictionary[int, "Claim"] = WeakValueDictionary()


class Claim:
    """Lasts until it is released or dropped."""

    def __init__(self, *envs: Any) -> None:
        self._cores = [getattr(env, "unwrapped", env) for env in envs]
        keys = set(map(id, self._cores))
        if len(keys) < len(envs) or any(key in _claims for key in keys):
            raise SettingError(
                "env.id", f"it gave the same object twice, and two envs cannot share one. {ONE_INSTANCE}"
            )
        _claims.update(dict.fromkeys(keys, self))

    def release(self) -> None:
        while self._cores:
            del _claims[id(self._cores.pop())]

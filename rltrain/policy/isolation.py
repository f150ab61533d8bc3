"""Keeps a loaded policy and the program that serves it from changing each other's torch state."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from rltrain.backends.torch_settings import own_torch_settings

_RANDOM_FUNCTIONS = {
    *("rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial", "poisson"),
    *("uniform_", "normal_", "bernoulli_", "random_", "exponential_", "cauchy_", "log_normal_", "geometric_"),
    *("rand_like", "randn_like", "randint_like"),
}


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Admits one thread at a time, and suspends the caller's autocast, gradient mode, default device and dtype.

    Threads must take turns because actors reuse their buffers, and tracing uses process-wide state.
    """
    with own_torch_settings():
        # The contexts below take as long as a small network does, so they are entered only when needed.
        if not torch.is_autocast_enabled("cpu") and torch.empty(0).is_cpu:
            yield
            return
        with torch.autocast("cpu", enabled=False), torch.device("cpu"):
            yield


class PrivateGenerator(TorchFunctionMode):
    """Gives this thread's random draws a generator of their own.

    `torch.random.fork_rng` would not do: it also rewinds what other threads draw in the meantime.
    """

    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_random = "generator" in kwargs or getattr(func, "__name__", None) in _RANDOM_FUNCTIONS
        if is_random and kwargs.get("generator") is None:
            kwargs = kwargs | {"generator": self._generator}
        return func(*args, **kwargs)

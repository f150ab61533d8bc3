"""An env may change torch's global settings for its own use. rltrain's code runs under its own."""

import contextlib
import os
import threading
from collections.abc import Iterator

import torch

_lock = threading.RLock()


def _renew_lock() -> None:
    """The thread that held it at a fork does not exist in the child."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


@contextlib.contextmanager
def own_torch_settings() -> Iterator[None]:
    """One thread at a time: these settings are process-wide, and an eager call swaps weights into shared modules."""
    with _lock:
        dtype, has_fast_path = torch.get_default_dtype(), torch.backends.mha.get_fastpath_enabled()
        torch.set_default_dtype(torch.float32)
        # Attention takes that path or not by what needs gradients, so a trace would round differently from eager.
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            is_inferring = torch.is_inference_mode_enabled()
            with torch.inference_mode(False) if is_inferring else contextlib.nullcontext(), torch.enable_grad():
                yield
        finally:
            torch.set_default_dtype(dtype)
            torch.backends.mha.set_fastpath_enabled(has_fast_path)

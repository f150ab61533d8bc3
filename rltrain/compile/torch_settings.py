"""An env may change torch's global settings for its own use. rltrain's code runs under its own."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def own_torch_settings() -> Iterator[None]:
    dtype, has_fast_path = torch.get_default_dtype(), torch.backends.mha.get_fastpath_enabled()
    torch.set_default_dtype(torch.float32)
    # Attention takes that path or not by what needs gradients, so a trace would round differently from eager.
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.enable_grad():
            yield
    finally:
        torch.set_default_dtype(dtype)
        torch.backends.mha.set_fastpath_enabled(has_fast_path)

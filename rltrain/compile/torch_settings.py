"""An env may change torch's global settings for its own use. rltrain's code runs under its own."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def own_torch_settings() -> Iterator[None]:
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.enable_grad():
            yield
    finally:
        torch.set_default_dtype(dtype)

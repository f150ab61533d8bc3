import pytest
import torch

from rltrain.backends.native import stages
from rltrain.backends.native.operations import is_left_to_torch


@pytest.fixture
def left_to_torch(monkeypatch):
    names, fuse = set(), stages.fuse

    def noting(operations, temporaries):
        names.update(call.function.overloadpacket.__name__ for call in operations if is_left_to_torch(call))
        return fuse(operations, temporaries)

    monkeypatch.setattr(stages, "fuse", noting)
    torch.manual_seed(0)
    return names

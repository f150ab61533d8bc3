import pytest
from devices import REPLAYS, replay_class


@pytest.fixture(params=REPLAYS)
def every_replay(request, monkeypatch):
    """`ReplayBuffer` is each kind of replay in turn."""
    monkeypatch.setattr(request.module, "ReplayBuffer", replay_class(request.param))

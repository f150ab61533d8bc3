import pytest


@pytest.fixture
def eager_updates(monkeypatch):
    """A stored run has so few updates left that tracing would take longer, and `trainer.compile` cannot change on resume.

    The stored sweeps go without this, and resume traced.
    """
    monkeypatch.setattr("rltrain.run.model.compile_mode", lambda _: "eager")

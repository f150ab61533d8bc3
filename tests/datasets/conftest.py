import logging

import numpy as np
import pytest
from gymnasium import spaces

from rltrain.datasets.blocks import BlockReader
from rltrain.datasets.npz import open_npz
from rltrain.datasets.table import ReadRules
from rltrain.specs.spaces import EnvSpec
from rltrain.utils.trees import tree_map


@pytest.fixture
def read(tmp_path, caplog):
    """The checked transitions of these arrays, with the spaces as `spec` and the warnings as `said`."""

    def run(arrays, observations=None, actions=None, rules=None, clips=False, stack=1, holds_out=False, bounds=None):
        caplog.clear()
        np.savez(path := tmp_path / "read.npz", **arrays)
        logging.getLogger("rltrain").addHandler(caplog.handler)
        try:
            data = open_npz(path, rules := rules or ReadRules())
            spec = (
                EnvSpec(observations, actions or spaces.Box(-1, 1, (1,))) if observations else data.spec(bounds)
            ).stacked(stack)
            reader = BlockReader(data, spec, stack, data.has_masks, clips)
            blocks, held_out = zip(*reader.blocks(holds_out), strict=True)
            reader.audit(rules.needs_outcomes)
        finally:
            logging.getLogger("rltrain").removeHandler(caplog.handler)
        said = " ".join({record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING})
        steps = tree_map(lambda *columns: np.concatenate(columns)[:, 0], *(block.state_dict() for block in blocks))
        return steps | {
            "spec": spec,
            "said": said,
            "blocks": blocks,
            "held_out": np.repeat(held_out, [block.length for block in blocks]),
        }

    return run


@pytest.fixture
def logs():
    """`toys.Match` played at random, as D4RL's arrays: 40 episodes of 5 steps, of which every other times out."""

    def make(continuous=False, episodes=40):
        random, steps = np.random.default_rng(0), 5 * episodes
        signs = random.choice([-1.0, 1.0], (episodes, 6))
        states = np.stack([signs, np.zeros_like(signs)], axis=2).astype(np.float32)
        signs, row = signs[:, :5].ravel(), np.arange(steps)
        actions = random.uniform(-1, 1, (steps, 1)).astype(np.float32) if continuous else random.integers(2, size=steps)
        rewards = 1 - np.abs(actions[:, 0] - 0.5 * signs) if continuous else actions == (signs > 0)
        return {
            "observations": states[:, :5].reshape(steps, 2),
            "next_observations": states[:, 1:].reshape(steps, 2),
            "actions": actions,
            "rewards": rewards.astype(np.float32),
            "terminals": row % 10 == 4,
            "timeouts": row % 10 == 9,
        }

    return make


@pytest.fixture
def offline(train):
    """A tiny offline run on these arrays, or on the file as it is."""

    def run(arrays, *overrides, folder=None):
        if arrays is not None:
            np.savez("logs.npz", **arrays)
        words = " ".join(overrides).split()
        defaults = [
            "agent=iql",
            "data.source=logs.npz",
            "data.updates=30",
            "trainer.compile=eager",
            "trainer.total_steps=0",
            "trainer.log_every=10",
        ]
        given = {word.partition("=")[0] for word in words}
        return train(*(word for word in defaults if word.partition("=")[0] not in given), *words, folder=folder)

    return run

"""`rltrain record`. `tests/datasets/test_minari.py` checks that what it writes can be read."""

from pathlib import Path

import minari
import pytest

from rltrain.training import step_limit

BRIEF = "trainer.total_steps=2 trainer.compile=eager"
RULE = """
class Once:
    def __init__(self, env):
        self.env, self.calls = env, 0

    def __call__(self, observation):
        self.calls += 1
        return int(self.calls == 2 and self.env.t == 1)
"""


@pytest.fixture
def record(rltrain):
    def run(folder, *words):
        output = Path(f"data{len(list(Path().glob('data*')))}")
        result = rltrain("record", folder, "--episodes", 2, "--output", output, *words)
        assert result.status == 0, result.err
        return minari.MinariDataset(output / "data")

    return run


def actions(data):
    return [episode.actions.tolist() for episode in data]


def test_a_baseline_may_be_a_class_that_takes_the_env_or_another_run(trained, record):
    run = trained("env.id=toys:Toy-v0", BRIEF)
    config = run.folder / "config.yaml"
    config.write_text(config.read_text().replace("mode: inline", "mode: processes"))
    Path("once.py").write_text(RULE)
    assert actions(record(run.folder, "--baseline", "once:Once")) == [[0, 1, 0, 0, 0]] * 2
    other = trained("env.id=toys:Toy-v0", BRIEF).folder
    assert actions(record(run.folder, "--baseline", other)) == actions(record(other))


def test_episodes_are_whole_unless_they_are_capped_or_endless(trained, record, monkeypatch):
    monkeypatch.setattr(step_limit, "_PATIENCE", 30)
    monkeypatch.setattr(step_limit, "ENDLESS_STEPS", 7)
    folder = trained("env.id=toys:Toy-v0", BRIEF).folder
    cases = {"env.kwargs.length=20": 20, "trainer.eval_max_steps=3": 3, "env.kwargs.length=0": 7}
    assert {word: record(folder, word).total_steps / 2 for word in cases} == cases


def test_a_variables_value_is_not_written_into_the_envs_spec(trained, record, monkeypatch):
    monkeypatch.setenv("PASSWORD", "hunter2")
    folder = trained("env.id=toys:Toy-v0", BRIEF).folder
    assert record(folder, "env.id=recorded:Named-v0").env_spec is not None
    assert record(folder, "env.id=recorded:Named-v0", "env.kwargs.token=${oc.env:PASSWORD}").env_spec is None
    assert [file for file in Path().rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()] == []

"""The manual's examples, run as they are printed."""

from pathlib import Path

import pytest
from support import blocks, flat

from rltrain.storage.checkpoints import Checkpoints


def test_your_own_classes(train):
    Path("mine.py").write_text("\n".join(blocks("extending.md", "python")))
    run = train(blocks("extending.md", "sh")[0].removeprefix("rltrain"), "network.hidden=null")
    assert (run.status, run.err) == (0, "")
    assert "\n240 " in run.out


def test_the_python_page(train, capfd):
    train(folder="run")
    names = {}
    for block in blocks("python.md", "python"):
        exec(block, names)
    assert names["action"] in (0, 1)
    assert names["batch"].rewards.tolist() == [[1]] * 32
    assert capfd.readouterr().out.count("[1.]") == 4


def test_an_experiment_file(rltrain):
    Path("configs/experiment").mkdir(parents=True)
    Path("configs/experiment/quick.yaml").write_text(blocks("configuration.md", "yaml")[0])
    result = rltrain("--config-dir", "configs", "+experiment=quick", "trainer.total_steps=1", "trainer.eval_episodes=1")
    assert (result.status, result.out.split()[:4]) == (0, ["Training", "PPO", "on", "Acrobot-v1"])


def test_your_own_batched_engine_plays_perfectly(rltrain):
    Path("nim.py").write_text(blocks("games.md", "python")[0])
    result = rltrain(*blocks("games.md", "sh")[1].split()[1:])
    # The first seat wins with best play, so this is the most that can be had against it.
    assert "Against heuristic: 50.0% wins" in result.out


@pytest.mark.parametrize(
    "command", blocks("recipes.md", "sh"), ids=lambda command: command.split("ideas.")[1].split()[0]
)
def test_each_recipe_changes_what_is_learned_at_full_speed(train, trained, command):
    Path("ideas.py").write_text("\n".join(blocks("recipes.md", "python")))
    run = train(command.removeprefix("rltrain"))
    assert (run.status, run.err) == (0, "")
    online = [flat(Checkpoints(r.folder).load_latest()["policy"]["weights"]["online"]) for r in (run, trained())]
    assert online[0] != pytest.approx(online[1], abs=1e-5)

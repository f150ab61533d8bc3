"""The manual's examples, run as they are printed, and its links."""

import re
from pathlib import Path

import pytest
from manual import ROOT, blocks
from support import flat

from rltrain.storage.checkpoints import Checkpoints


def test_your_own_classes(train):
    Path("mine.py").write_text("\n".join(blocks("extending.md", "python", "Your own classes")))
    (command,) = blocks("extending.md", "sh", "Your own classes")
    run = train(command.removeprefix("rltrain"), "network.hidden=null")
    assert (run.status, run.err) == (0, "")
    assert "\n240 " in run.out


def run_example(page, section):
    """Returns the names that it defines."""
    names = {}
    exec(blocks(page, "python", section)[0], names)
    return names


def test_training_from_python():
    assert run_example("runs.md", "Training from Python")["run"].summary["status"] == "finished"


def test_loading_a_policy(trained):
    trained(folder="run")
    assert run_example("policies.md", "Loading a policy in Python")["action"] in (0, 1)


def test_replay_on_its_own():
    assert run_example("extending.md", "Replay on its own")["batch"].rewards.tolist() == [[1]] * 32


def test_the_sampler_on_its_own(capfd):
    run_example("extending.md", "The sampler on its own")
    assert capfd.readouterr().out.count("[1.]") == 4


def test_an_experiment_file(rltrain):
    Path("configs/experiment").mkdir(parents=True)
    Path("configs/experiment/quick.yaml").write_text(blocks("configuration.md", "yaml")[0])
    result = rltrain("--config-dir", "configs", "+experiment=quick", "--cfg", "job")
    assert result.status == 0
    assert [text for text in ("rltrain.agents.PPO", "id: Acrobot-v1", "lr: 0.001") if text not in result.out] == []


def test_your_own_batched_engine_plays_perfectly(rltrain):
    Path("nim.py").write_text(blocks("extending.md", "python", "A batched engine")[0])
    result = rltrain(*blocks("extending.md", "sh", "A batched engine")[0].split()[1:])
    # The first seat wins with best play, so this is the most that can be had against it.
    assert "Against heuristic: 50.0% wins" in result.out


@pytest.mark.parametrize(
    "command",
    blocks("extending.md", "sh", "Recipes for research"),
    ids=lambda command: command.split("ideas.")[1].split()[0],
)
def test_each_recipe_changes_what_is_learned_at_full_speed(train, trained, command):
    Path("ideas.py").write_text("\n".join(blocks("extending.md", "python", "Recipes for research")))
    run = train(command.removeprefix("rltrain"))
    assert (run.status, run.err) == (0, "")
    online = [flat(Checkpoints(r.folder).load_latest()["policy"]["weights"]["online"]) for r in (run, trained())]
    assert online[0] != pytest.approx(online[1], abs=1e-5)


def prose_of(page):
    return re.sub("```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors_of(page):
    """As GitHub derives them from the headings."""
    headings = re.findall("^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\((?!https?:)([^#)]*)#?([^)]*)\)", prose_of(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []

"""`trainer.init_from` keeps the settings that the saved weights depend on."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from rltrain import load_policy

SAC = (
    "agent=sac env.id=toys:Match +env.kwargs.continuous=true trainer.compile=eager logger=none trainer.eval_episodes=0"
)
FORM = "normalizer.observations=true normalizer.signed_log=true normalizer.clip=0.5 network.activation=tanh"
READINGS = np.float32([[1, 0], [-1, 0], [30, 2]])


@pytest.mark.parametrize("form", [FORM, "network._target_=released_2.Squashed"])
def test_the_loaded_weights_act_as_in_their_own_run(train, trained, form):
    source = trained(SAC, form, "trainer.total_steps=80", folder="source")
    # One step is one reading, which barely moves the normaliser's statistics.
    copy = train(SAC, "trainer.init_from=source trainer.total_steps=1 sampler.num_envs=1")
    assert "may act otherwise" not in copy.err
    assert load_policy(copy.folder).act(READINGS) == pytest.approx(load_policy(source.folder).act(READINGS), abs=0.01)


def test_a_setting_that_the_user_chose_wins_and_is_named(train, trained):
    trained(SAC, FORM, "trainer.total_steps=80", folder="source")
    Path("configs/mine").mkdir(parents=True)
    Path("configs/mine/plain.yaml").write_text("# @package _global_\nnormalizer: {signed_log: false}")
    wrapper = "env.wrappers=[gymnasium.wrappers.ClipAction] env.action_bounds=[-1,1]"
    run = train(
        SAC,
        "trainer.init_from=source trainer.total_steps=2 network.activation=relu",
        wrapper,
        "+mine=plain --config-dir configs",
    )
    assert run.status == 0, run.err
    assert "network.activation was tanh and is now relu" in run.err
    assert "normalizer.signed_log was True and is now False" in run.err
    assert "env.wrappers was [] and is now" in run.err
    assert "normalizer.clip" not in run.err


def test_the_same_command_goes_on_once_the_source_is_gone(train, trained):
    trained(SAC, FORM, "trainer.total_steps=80", folder="source")
    train(SAC, "trainer.init_from=source trainer.total_steps=2", folder="copy")
    shutil.rmtree("source")
    assert "Resuming" in train(SAC, "trainer.init_from=source trainer.total_steps=4", folder="copy").out

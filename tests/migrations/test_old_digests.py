"""Formats 1 and 2 recorded only a sample of a user's Python state, and not the compiler's target."""

import pytest
from support import USER

from rltrain.config.components import Component
from rltrain.replay.per import Lap
from rltrain.storage.checkpoints import Checkpoints
from rltrain.storage.migrations.checkpoints import _drop_old_digests
from rltrain.storage.migrations.configs import migrate_config


@pytest.mark.parametrize(
    ("run", "is_marked"), [("format_1/dqn", False), ("format_1/own", True), ("format_2/sac", True)]
)
def test_only_a_run_with_a_users_state_is_marked_inexact(run, is_marked):
    checkpoint = Checkpoints(USER.parent / "migrations" / run).load_latest()
    assert any("did not record all" in reason for reason in checkpoint["inexact"]) == is_marked


def test_an_old_compiled_run_matches_no_target_and_a_scripts_text_is_not_compared():
    execution = "compiled by g++ 12 with torch 2.13.0 on AVX2"
    record = {"unsaved": {}, "code": {"shop.py": "a", "__main__.Shop": "b"}, "execution": execution}
    _drop_old_digests({"record": record, "training": {"unsaved": {}, "sampler": {}}, "inexact": []}, {})
    assert record == {"unsaved": {}, "code": {"shop.py": "a"}, "execution": f"{execution} (target unknown)"}


def test_laps_rule_is_found_under_the_path_that_format_2_stored():
    config = {"agent": {}, "buffer": {"priority": {"_target_": "rltrain.replay.priorities.Lap"}}}
    assert Component.from_dict("buffer.priority", migrate_config(config, 2)["buffer"]["priority"]).cls is Lap


def test_laps_own_settings_are_no_state_of_the_users():
    record = {"unsaved": {}, "code": {}, "execution": "eager"}
    parts = {"record": record, "training": {"unsaved": {"Lap.floor": "a"}}, "inexact": []}
    _drop_old_digests(parts, {"buffer": {"_target_": "rltrain.ReplayBuffer"}})
    assert (parts["inexact"], parts["training"]["unsaved"]) == ([], None)

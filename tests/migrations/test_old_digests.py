"""Formats 1 and 2 recorded only a sample of a user's Python state, and not the compiler's target."""

import pytest
from support import USER

from rltrain.storage.checkpoints import Checkpoints
from rltrain.storage.migrations.checkpoints import _drop_old_digests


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

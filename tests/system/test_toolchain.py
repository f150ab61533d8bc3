"""Finding developer tools on macOS, whose stubs of them open a dialog and fail."""

import os
import platform
import sys

import pytest

from rltrain.system import toolchain


@pytest.mark.skipif(sys.platform == "win32", reason="the stubs are shell scripts")
@pytest.mark.parametrize(
    ("xcode_select", "is_installed"), [("exit 2", False), ("echo /deleted/Xcode.app", False), ("echo /", True)]
)
def test_macos_stubs_count_as_missing_until_the_tools_are_installed(xcode_select, is_installed, tmp_path, monkeypatch):
    stubs, homebrew = tmp_path / "usr", tmp_path / "homebrew"
    for program in (stubs / "g++", stubs / "clang++", stubs / "git", stubs / "xcode-select", homebrew / "git"):
        program.parent.mkdir(exist_ok=True)
        program.write_text(f"#!/bin/sh\n{xcode_select}")
        program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{stubs}{os.pathsep}{homebrew}")
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(toolchain, "_MACOS_STUBS", str(stubs))
    monkeypatch.setattr(toolchain, "_has_xcode_tools", toolchain._has_xcode_tools.__wrapped__)
    assert toolchain.compiler() == (str(stubs / "g++") if is_installed else None)
    assert toolchain.find_program("git") == str((stubs if is_installed else homebrew) / "git")

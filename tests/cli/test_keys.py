"""`docs/keys.md` against `conf/`."""

import json
import re
from collections import defaultdict

from omegaconf import OmegaConf
from support import USER

from rltrain.config import CONF

GROUPS = ("agent", "buffer", "sampler", "network", "optimizer", "logger")


def settings_in(file):
    def flat(node, path):
        if not (isinstance(node, dict) and node):
            return {".".join(path): node}
        return {key: value for name, branch in node.items() for key, value in flat(branch, (*path, name)).items()}

    is_global = file.parent == CONF or file.read_text().startswith("# @package _global_")
    found = flat(OmegaConf.to_container(OmegaConf.load(file)), () if is_global else (file.parent.name,))
    return {key: value for key, value in found.items() if "." in key or key in ("seed", "device")}


def defaults():
    """For each key: the value in `config.yaml`, if any, and then those of the options that have another."""
    options = defaultdict(lambda: defaultdict(list))
    files = [file for group in (*GROUPS, "priorities", "budget") for file in sorted((CONF / group).glob("*.yaml"))]
    for file in [CONF / "config.yaml", *files]:
        for key, value in settings_in(file).items():
            if key.startswith("hydra.") or (key.endswith("._target_") and value):
                continue
            shown = json.dumps(value, separators=(",", ":")).strip('"')
            name = "" if file.parent == CONF else file.stem.rpartition("_")[2]
            options[key][f"{value:g}" if isinstance(value, float) else shown].append(name)
    return {
        key: "; ".join(
            f"`{value}`" + ("" if "" in names else f" for {', '.join(names)}") for value, names in values.items()
        )
        for key, values in options.items()
    }


def test_every_key_has_its_default_and_a_meaning():
    page = (USER.parents[1] / "docs/keys.md").read_text("utf-8")
    rows = re.findall(r"^\| `([\w.]+)` \| (.*?) \| (.*?) ?\|$", page, re.MULTILINE)
    assert sorted((key, default) for key, default, _ in rows) == sorted(defaults().items())
    assert [key for key, _, meaning in rows if len(meaning) < 10] == []


def test_presets_set_no_other_keys():
    presets = [*(CONF / "env").glob("*.yaml"), *(CONF / "tuned").rglob("*.yaml")]
    keys = {key for file in presets for key in settings_in(file) if not re.search(r"_target_|^env\.kwargs\.", key)}
    assert keys <= defaults().keys()

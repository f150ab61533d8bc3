"""`rltrain resume DIR [overrides]`."""

import argparse
from pathlib import Path

from rltrain.config.arguments import quoted
from rltrain.config.resumed import overridden
from rltrain.run.job import Origin, run_job
from rltrain.storage.folder import RunFolder
from rltrain.storage.manifest import Manifest
from rltrain.utils.overrides import typed_values


def main(arguments: list[str]) -> int:
    description = "Continues a run or a sweep from its folder alone."
    parser = argparse.ArgumentParser("rltrain resume", description=description)
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("overrides", nargs="*", default=[], help="such as trainer.total_steps=2e6 or sampler=processes")
    options = parser.parse_args(arguments)
    if (manifest := Manifest(Path(options.folder).expanduser().absolute())).file.exists():
        return _resume_sweep(manifest, options.overrides)
    folder = RunFolder.of_run(options.folder)
    origin = Origin(command=["rltrain", "resume", *arguments])
    run_job(folder.path, lambda: overridden(folder.config(), options.overrides), origin)
    return 0


def _resume_sweep(manifest: Manifest, overrides: list[str]) -> int:
    from rltrain.cli import train

    folder = f"hydra.sweep.dir={quoted(str(manifest.folder))}"
    if manifest.search:
        replaced = tuple(f"{key}=" for key in typed_values([*overrides, folder]))
        if "hydra/launcher=" in replaced:
            replaced += ("hydra.launcher.",)
        return train.main([*(word for word in manifest.search if not word.startswith(replaced)), *overrides, folder])
    launcher = [override for override in overrides if override.startswith("hydra/launcher=")]
    others = ",".join(quoted(override) for override in overrides if override not in launcher)
    sweeper = [f"hydra.sweeper.overrides=[{others}]", f"hydra.sweeper.keeps_launcher={not launcher}"]
    return train.main(["-m", "hydra/sweeper=saved", *sweeper, *launcher, folder])

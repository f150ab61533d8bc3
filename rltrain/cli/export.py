"""`rltrain export RUN --output FILE`."""

import argparse
from pathlib import Path

from rltrain.base.imports import require_extra
from rltrain.config.arguments import checked_output
from rltrain.storage.folder import RunFolder


def main(arguments: list[str]) -> int:
    description = "Writes the greedy policy as one file, from raw observation to env action."
    parser = argparse.ArgumentParser("rltrain export", description=description)
    parser.add_argument("run", metavar="RUN", help="a run's folder")
    parser.add_argument("--output", metavar="FILE", type=Path, required=True, help="F.onnx, or F.pt2 for torch.export")
    parser.add_argument("--best", action="store_true", help="the policy with the best evaluation, not the last")
    options = parser.parse_args(arguments)
    folder = RunFolder.of_run(options.run)
    output = checked_output("--output", options.output, [".onnx", ".pt2"])
    if output.suffix.lower() == ".onnx":
        require_extra("onnx", "--output", "ONNX")

    from rltrain.policy.export import export_policy
    from rltrain.policy.loading import read_policy

    saved = read_policy(folder.path, options.best)
    signature = export_policy(saved, output)
    print(f"Wrote {output}, and checked it against the policy from step {saved['env_steps']:,}.\n{signature}")
    env = folder.config()["env"]
    steps = [wrapper["_target_"] for wrapper in env.get("wrappers") or []]
    if env["_target_"].endswith("AtariEnvs"):
        steps.append("Atari's preprocessing")
    if env.get("frame_stack", 1) > 1:
        steps.append(f"stacking {env['frame_stack']} frames")
    if steps:
        print(f"Not in the file, so apply these to the env as in training: {', '.join(steps)}.")
    return 0

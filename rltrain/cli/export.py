"""`rltrain export RUN --output FILE`."""

import argparse
from pathlib import Path
from typing import Annotated

from rltrain.config.arguments import checked_output
from rltrain.storage.folder import RunFolder
from rltrain.utils.budget import position_of
from rltrain.utils.errors import SettingError
from rltrain.utils.imports import require_extra
from rltrain.utils.settings import Range, check


def main(arguments: list[str]) -> int:
    description = "Writes the greedy policy as one file, from raw observation to env action."
    parser = argparse.ArgumentParser("rltrain export", description=description)
    parser.add_argument("run", metavar="RUN", help="a run's folder, or one of its .npz files")
    parser.add_argument("--output", metavar="FILE", type=Path, required=True, help="F.onnx, or F.pt2 for torch.export")
    parser.add_argument("--best", action="store_true", help="the policy with the best evaluation, not the last")
    parser.add_argument("--opset", metavar="N", help="of the ONNX file. Default: torch's own")
    options = parser.parse_args(arguments)
    opset = check("--opset", options.opset, Annotated[int, Range(7, 99)] | None)
    source = options.run if Path(options.run).expanduser().is_file() else RunFolder.of_run(options.run).path
    output = checked_output("--output", options.output, [".onnx", ".pt2"])
    if output.suffix.lower() == ".onnx":
        require_extra("onnx", "--output", "ONNX")
    elif opset:
        raise SettingError("--opset", "is unused, since the output is no ONNX file.")

    from rltrain.policy.export import export_policy
    from rltrain.policy.loading import read_policy

    saved = read_policy(source, options.best)
    lines = export_policy(saved, output, opset)
    print(f"Wrote {output}, and checked it against the policy from {position_of(saved)}.", *lines, sep="\n")
    return 0

"""The size of policies in C and their time for a call, beside onnxruntime's, and whether the header's bounds hold.

    python benchmarks/c_export.py [--compilers gcc clang "arm-none-eabi-gcc -mcpu=cortex-m4 -mfloat-abi=hard"]

Neither size nor time depends on what a policy has learned, so each run is a short one. Both runtimes are called from
Python on one thread, with one observation at a time, and take turns. Times are processor time.
"""

import argparse
import ctypes
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from common import train

from rltrain.policy.c_export import export_c
from rltrain.policy.export import export_policy
from rltrain.policy.loading import read_policy

POLICIES = {
    "`auto`, Pendulum": "agent=auto env.id=Pendulum-v1",
    "`auto`, CartPole": "agent=auto env.id=CartPole-v1",
    "`auto` with a GRU, CartPole": "agent=auto env.id=CartPole-v1 network.memory=gru",
    "PPO 64x64, Pendulum": "agent=ppo env.id=Pendulum-v1 network.hidden=[64,64]",
    "SAC 256x256, Pendulum": "agent=sac env.id=Pendulum-v1 network.hidden=[256,256]",
}
SHORT = "seed=50 trainer.total_steps=200 trainer.eval_episodes=0 trainer.compile=eager"
STRICT = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]
TIMED = ("-O2", "-O3 -march=native")
CALLS, TURNS = 1000, 7


def microseconds(calls):
    """The median of each function's turns."""

    def turn(call):
        started = time.process_time()
        for _ in range(CALLS):
            call()
        return (time.process_time() - started) / CALLS * 1e6

    return [statistics.median(times) for times in zip(*(map(turn, calls) for _ in range(TURNS)), strict=True)]


def in_onnxruntime(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    inputs = {entry.name: np.full((1, *entry.shape[1:]), 0.1, np.float32) for entry in session.get_inputs()}
    return lambda: session.run(None, inputs)


def in_c(folder, options, numbers):
    library = folder / f"policy{options.split()[0]}.so"
    subprocess.run(
        ["gcc", *STRICT, *options.split(), "-shared", "-fPIC", folder / "policy.c", "-o", library, "-lm"], check=True
    )
    observation = (ctypes.c_double * numbers["OBSERVATION_SIZE"])(*[0.1] * numbers["OBSERVATION_SIZE"])
    memory, action = (ctypes.c_float * numbers["MEMORY_SIZE"])(), (ctypes.c_double * numbers["ACTION_SIZE"])()
    act = ctypes.CDLL(library).policy_act
    assert act(observation, None, memory, action) == 0
    return lambda: act(observation, None, memory, action)


def footprint(folder, compiler, level):
    """Flash and stack. The deepest call goes from the entry point through `compute` to a nest of loops and a helper."""
    subprocess.run([*shlex.split(compiler), *STRICT, level, "-fstack-usage", "-c", "policy.c"], cwd=folder, check=True)
    flash, data, bss = map(int, subprocess.check_output(["size", "policy.o"], cwd=folder).split()[6:9])
    assert data == bss == 0, "The file has global state."
    deepest = {}
    for name, size in re.findall(r":([a-z]+)[^:\s]*\t(\d+)\t", (folder / "policy.su").read_text()):
        depth = name if name in ("policy", "compute", "loops") else "helper"
        deepest[depth] = max(deepest.get(depth, 0), int(size))
    return flash, sum(deepest.values())


def empty_model():
    given, returned = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 1]) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Identity", ["x"], ["y"])], "empty", [given], [returned])
    return onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 18)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compilers", nargs="+", default=["gcc"], help="commands, each with its target's options")
    compilers, speeds, sizes, are_bounded = parser.parse_args().compilers, [], [], True
    empty = in_onnxruntime(empty_model().SerializeToString())
    for name, overrides in POLICIES.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            train(*overrides.split(), *SHORT.split(), folder=folder / "run")
            saved = read_policy(folder / "run", best=False)
            export_c(saved, folder / "policy.c")
            export_policy(saved, model := folder / "policy.onnx")
            defined = re.findall(r"#define POLICY_(\w+) (\d+)", (folder / "policy.h").read_text())
            numbers = {key: int(value) for key, value in defined}
            calls = [*(in_c(folder, options, numbers) for options in TIMED), in_onnxruntime(str(model)), empty]
            times = microseconds(calls)
            speeds.append([name, *(f"{each:.1f}" for each in times), f"{times[2] / times[0]:.1f}"])
            flash, stack = numbers["FLASH_BYTES"], numbers["STACK_BYTES"]
            cells = [f"{model.stat().st_size:,}", f"{flash:,} and {stack:,}"]
            for compiler in compilers:
                built = {level: footprint(folder, compiler, level) for level in ("-Os", "-O2", "-O0", "-O3")}
                are_bounded &= max(built["-Os"][0], built["-O2"][0]) <= flash
                are_bounded &= max(used for _, used in built.values()) <= stack
                cells.append("{:,} and {:,}".format(*built["-O2"]))
            sizes.append([name, *cells])
    table(["Microseconds", *(f"C, {options}" for options in TIMED), "onnxruntime", "An empty model", "Ratio"], speeds)
    table(["Bytes", "ONNX file", "The header's flash and stack", *(f"{name} -O2" for name in compilers)], sizes)
    (library,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so*")
    print(f"onnxruntime {onnxruntime.__version__} takes {library.stat().st_size:,} bytes itself.")
    print("Every bound holds." if are_bounded else "A BOUND IS EXCEEDED.")
    return not are_bounded


def table(columns, rows):
    print(*(f"| {' | '.join(row)} |" for row in (columns, ["---"] * len(columns), *rows)), "", sep="\n")


if __name__ == "__main__":
    sys.exit(main())

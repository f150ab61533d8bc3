"""Whether the tests can fail: makes each break below alone, in a copy of the source, and runs the tests that should see it.

python benchmarks/mutations.py [part of a break's name ...]
"""

import contextlib
import importlib
import multiprocessing
import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BY_HAND = "tests/agents/test_by_hand.py"
RULES = "tests/agents/test_rules.py"
MEMORY = "tests/agents/test_memory.py -k gradient"
CROSSQ = "tests/agents/test_crossq.py"
ROLLOUT = "tests/replay/test_rollout.py"
PRIORITIES = "tests/replay/test_priorities.py -k 'not cliffwalk and not cpu and not cuda'"
DRIFT = "tests/replay/test_priorities.py::test_sums_do_not_drift"
TRANSITIONS = "tests/replay/test_transitions.py -k '(not oracle or numba-1) and not cpu and not cuda'"
SAMPLER = "tests/sampler/test_sampler.py -k 'not processes and not every_mode'"
AUTO = "tests/agents/test_auto.py -k 'action or horizon or penalty or two_critics'"
SCALE = "tests/agents/test_value_scale.py"
MAGNIFIED = "tests/networks/test_magnified.py"
WILD = "tests/networks/test_wild_readings.py -k 'not exported'"
LATE_PAY = "tests/training/test_late_pay.py -k 'not resumes'"
LATE_RUN = "tests/training/test_late_pay.py -k history"
NORMALIZER = "tests/networks/test_normalizer.py -k 'not policy and not rollout'"

# Name, file in rltrain/, old text, new text, pytest's arguments.
NATIVE = "tests/backends/test_native.py"
KERNELS = "tests/backends/test_kernels.py"
READING = "tests/datasets/test_reading.py -k 'n_step_returns_end or stacked'"
OFFLINE = "tests/datasets/test_learning.py -k 'by_hand or logged_choice or keeps_its_share'"
ORACLE = "tests/replay/test_hindsight.py -k oracle"
BREAKS = [
    ("compiler: fuses past a reader", "backends/native/fusion.py", "(reads[access.storage] if is_write else [])", "[]", f"{NATIVE} -k any_mix"),
    ("compiler: frees too early", "backends/native/arena.py", "if last_use[storage] == position:", "if last_use[storage] <= position + 1:", f"{NATIVE} -k any_mix"),
    ("compiler: skips a zero beside infinity", "backends/native/products.cpp", "may_skip && is_finite((float*)panel, depth * COLUMNS)", "may_skip", f"{KERNELS} -k infinity"),
    ("compiler: drops a copy that changes", "backends/native/copies.py", "n < position or (n > position and is_write)", "n < position", f"{KERNELS} -k dropped"),
    ("data: keeps an unknown next state", "datasets/table.py", "self._is_kept &= ~lost", "pass", READING),
    ("data: forgets earlier frames", "datasets/blocks.py", "None if has_ended else", "None if True else", READING),
    ("data: the share is the other part's", "replay/mixed.py", "round(self._share * n)", "round((1 - self._share) * n)", OFFLINE),
    ("data: no imitation", "learning/value_fit.py", "importance * batch.is_logged", "importance * 0", OFFLINE),
    ("iql: the lower expectile", "learning/losses.py", "errors > 0, expectile", "errors < 0, expectile", OFFLINE),
    ("hindsight: the old goal's end stands", "replay/hindsight.py", "ends[ended] |= ~old_ends", "ends[ended] = True", ORACLE),
    ("hindsight: the old n-step return's last state", "replay/hindsight.py", "frames[len(arrays.indices) + rows] = last_frames", "pass", ORACLE),
    ("rules: the target critic selects", "learning/rules.py", "greedy(layout, q_selector,", "greedy(layout, q,", RULES),
    ("rules: errors count alike", "learning/rules.py", "importance / (scale + _LEAST_ERROR_SCALE)", "importance", RULES),
    ("rules: the memory gets one loss of two", "learning/recurrent.py", "sum(gradients[1:], gradients[0])", "gradients[0]", MEMORY),
    ("auto: a Huber loss", "learning/rules.py", "weights.sum(0) * td_errors", "weights.sum(0) * td_errors.clamp(-1, 1)", AUTO),
    ("auto: both horizons are long", "learning/horizons.py", "_SHORT_DISCOUNT = 0.9", "_SHORT_DISCOUNT = 1.0", AUTO),
    ("auto: old terminations count", "learning/rules.py", " * ((4 * batch.indices[:, None] >= 3 * newest) | (newest < 0))", "", RULES),
    ("auto: entropy has no floor", "learning/rules.py", "entropy - least_entropy)", "above_errors.abs() + 99)", RULES),
    ("auto: the spread has no floor", "learning/value_scale.py", "torch.maximum(growth, to_floor)", "growth", SCALE),
    ("auto: the centre starts at 0", "learning/value_scale.py", "ValueScale(median, spread.max", "ValueScale(0 * median, spread.max", SCALE),
    ("auto: imputes the mean", "networks/magnified.py", "centre - known @ precision", "centre - 0 * known @ precision", MAGNIFIED),
    ("auto: prunes the action", "learning/relevance.py", "[(0, self._observed), ", "[(0, self._observed + actions), ", MAGNIFIED),
    ("auto: prunes strong inputs", "learning/relevance.py", "own / (_KNEE * own.amax())", "0 * own", MAGNIFIED),
    ("fences: wild readings count", "networks/normalizer.py", "if has_wild else values", "if False else values", WILD),
    ("fences: an early one stays in", "networks/normalizer.py", "if is_refitted and may_reset:", "if False:", WILD),
    ("fences: sound inputs are marked", "networks/outliers.py", "np.where(is_faulty, self._high, np.inf)", "self._high", WILD),
    ("fences: marks an image", "networks/normalizer.py", " and not is_image(shapes[name])", "", WILD),
    ("pip's target is the user's code", "inspection/source.py", "path.name in _installed_in(path.parent)", "False", "tests/backends/test_guards.py -k pips"),
    ("fences: not restored", "networks/normalizer.py", "self._fences[name].load_state_dict(saved)", "pass", LATE_RUN),
    ("late pay: progress is a stock", "training/late_pay.py", "_STEADY = 0.5, 0.2", "_STEADY = 0.5, 2", LATE_PAY),
    ("late pay: a leak is a stock", "training/late_pay.py", "(is_paid_for & is_lasting)", "is_paid_for", LATE_PAY),
    ("late pay: returns pass the newest step", "replay/ring.py", "leaves[slots[: self._waiting[env]]] = 0", "pass", LATE_PAY),
    ("late pay: bootstraps through the end", "training/horizon.py", "|= block.truncated", "|= False", LATE_RUN),
    ("SAC takes the higher critic", "agents/sac.py", ".amin(", ".amax(", BY_HAND),
    ("TD3 takes the higher critic", "agents/td3.py", ".amin(", ".amax(", BY_HAND),
    ("CrossQ takes the higher critic", "agents/crossq.py", ".amin(", ".amax(", BY_HAND),
    ("entropy bonus negated", "agents/sac.py", "actions, -state[", "actions, state[", BY_HAND),
    ("Munchausen bonus negated", "agents/iqn.py", '+ hyper["munchausen_scale"]', '- hyper["munchausen_scale"]', BY_HAND),
    ("no PPO clipping", "agents/ppo.py", "torch.where(gains <= clipped_gains, gains, clipped_gains)", "gains", BY_HAND),
    ("no TD3 smoothing", "agents/td3.py", "+ smoothing", "", BY_HAND),
    ("silent noisy layers", "networks/layers.py", "noise is None or not self._is_noisy", "True", BY_HAND),
    ("no dueling baseline", "networks/value_heads.py", " - baseline", "", BY_HAND),
    ("GAE runs across a truncation", "replay/rollout.py", '~steps["truncated"] * ', "", ROLLOUT),
    ("GAE runs across a cut", "replay/rollout.py", '~steps["cut_before"][1:]', "1", ROLLOUT),

    ("IQN chooses with its target's draws", "agents/iqn.py", "(1 if self.double else 2)", "1", f"{BY_HAND} -k overvalue"),
    ("CrossQ's running means lag", "agents/crossq.py", "buffers | moved", "buffers", CROSSQ),

    ("replay: filling rows count", "replay/rollout.py", "= rows >= 0", "= 1", ROLLOUT),
    ("replay: n-step returns cross a truncation", "replay/kernels.py", "EPISODE_END if truncated[i] else 0", "0", TRANSITIONS),
    ("replay: a block's cuts are ignored", "replay/buffer.py", "ring.cut(own_envs[block.cut_before[step]])", "pass", TRANSITIONS),
    ("replay: dropped steps are stored", "replay/buffer.py", "block.dropped[step].any()", "False", TRANSITIONS),
    ("replay: the largest priority is forgotten", "replay/kernels.py", "if errors[i] > largest[0] else largest[0]", "", PRIORITIES),
    ("replay: beta restarts on a resume", "replay/sampler.py", 'state["priority_updates"]', "0", PRIORITIES),
    ("replay: sums go stale", "replay/sampler.py", "            self.repair(changed, run)", "            self.repair(np.array([changed[0], 1]), run)", DRIFT),
    ("replay: device priorities never fall", "replay/device.py", "new > 0, new", "new > leaves, new", DRIFT),

    ("sampler: truncations are not recorded", "specs/trajectory.py", "out.terminated, out.truncated)", "out.terminated, out.terminated)", SAMPLER),
    ("sampler: drops outlive their round", "specs/trajectory.py", "            self.dropped[:] = self.cut_before[:]", "            self.cut_before[:]", SAMPLER),
    ("sampler: no reset at a time limit", "sampler/core.py", "terminated == truncated:", "terminated:", SAMPLER),
    ("sampler: a failed step cuts nothing", "sampler/core.py", "self.block.cut(status != 0)", "pass", SAMPLER),
    ("sampler: every episode has one seed", "sampler/episodes.py", "row, self.numbers[row], self", "row, 0, self", SAMPLER),
    ("sampler: scores carry over", "sampler/episodes.py", "self.scores[row] = 0.0", "pass", SAMPLER),
    ("sampler: a pause loses the round", "sampler/direct.py", "if not self._in_round:", "if True:", SAMPLER),

    ("normalizer: no clipping", "networks/normalizer.py", ".clamp(-self.clip, self.clip)", "", NORMALIZER),
    ("normalizer: the log loses its sign", "networks/normalizer.py", "batch.sign() * ", "", NORMALIZER),
    ("normalizer: variance ignores the mean's move", "networks/normalizer.py", " - shift**2", "", NORMALIZER),
    ("normalizer: returns cross a termination", "networks/normalizer.py", "block.terminated[steps]", "False", NORMALIZER),
    ("normalizer: dropped steps end a return", "networks/normalizer.py", "latest if is_dropped else share", "0 if is_dropped else share", NORMALIZER),
    ("normalizer: a rare reward is huge", "networks/normalizer.py", "largest / _LARGEST_SCALED_RETURN", "0", NORMALIZER),
]  # fmt: skip


def run_pytest(folder, tests):
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    with open("pytest.log", "w") as log, contextlib.redirect_stdout(log):
        status = pytest.main(["-x", "-q", "--tb=no", "--assert=plain", *shlex.split(tests)])
    sys.exit(status)


def outcome(tests, file=None, text=None):
    """pytest's exit status and its first failure, in a copy of the source where `file` holds `text`."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name in ("rltrain", "tests", "benchmarks", "conf"):
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("format_1"))
        shutil.copy(ROOT / "pyproject.toml", folder)
        if file:
            (folder / "rltrain" / file).write_text(text)
        process = multiprocessing.get_context("fork").Process(target=run_pytest, args=(folder, tests))
        process.start()
        process.join()
        lines = (folder / "pytest.log").read_text().splitlines()
    return process.exitcode, next((line.split()[1] for line in lines if line.startswith(("FAILED", "ERROR"))), "")


def main(words):
    # Each fork then has the slow imports already. rltrain itself must come from the copy.
    for module in ("torch", "torch._dynamo", "numba", "gymnasium", "hydra"):
        importlib.import_module(module)
    chosen = [row for row in BREAKS if not words or any(word in row[0] for word in words)]
    for tests in dict.fromkeys(row[-1] for row in chosen):
        if outcome(tests)[0]:
            sys.exit(f"These fail with no break: pytest {tests}")
    caught = 0
    for name, file, old, new, tests in chosen:
        source = (ROOT / "rltrain" / file).read_text()
        if source.count(old) != 1:
            print(f"STALE     {name}: {file} has its old text {source.count(old)} times", flush=True)
            continue
        status, failure = outcome(tests, file, source.replace(old, new))
        caught += status == pytest.ExitCode.TESTS_FAILED
        verdict = {pytest.ExitCode.OK: "SURVIVED", pytest.ExitCode.TESTS_FAILED: "caught"}.get(status, "ERROR")
        print(f"{verdict:9} {name:46} {failure}", flush=True)
    print(f"{caught} of {len(chosen)} breaks were caught.")
    sys.exit(caught < len(chosen))


if __name__ == "__main__":
    main(sys.argv[1:])

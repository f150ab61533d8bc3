"""Which runs are seeds of one setting, which settings can be ranked together, and what to call each."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from rltrain.config.comparing import INCIDENTAL
from rltrain.report.runs import Found, Run, as_text
from rltrain.storage.task import OPPONENT, SAMPLE_KEYS
from rltrain.utils.budget import OPEN_STEPS
from rltrain.utils.users_code import short_hash

T = TypeVar("T")

# These keys define the task, so a label names a difference in one of them even between two agents.
_TASK = (
    "env.id", "env._target_", "env.kwargs.", "env.wrappers", "env.max_episode_steps", "trainer.total_steps",
    "trainer.stop_at_return", "trainer.eval_opponent", "trainer.eval_max_steps", "env.eval_kwargs.", "env.score",
    "trainer.eval_stochastic", "trainer.max_time",
)  # fmt: skip
# Each choice of these brings its own keys and defaults, so other keys are compared only where these are equal.
_FAMILY = ("env.id", "agent", "buffer", "optimizer", "network._target_")
_NAMED_DIFFERENCES = {
    "preset": "their presets",
    "trainer.total_steps": "their budgets",
    "trainer.max_time": "their time limits",
    "code": "your own code",
    "version": "rltrain's version",
}
_MOST_DIFFERENCES = 8


class Group:
    """The finished runs of one setting. `params` set it apart from other groups, and `left_out` more did not finish."""

    def __init__(self, params: dict[str, Any], runs: list[Run], left_out: int) -> None:
        # A run that was simply repeated is no further evidence.
        unique = {
            (run.settings["seed"], run.summary["weights_sha256"], run.summary["eval_return"]): run for run in runs
        }
        self.runs, self.copies = list(unique.values()), len(runs) - len(unique)
        self.params, self.left_out, self.label = params, left_out, ""
        self.scores = np.array([run.summary["eval_return"] for run in self.runs], np.float64)
        self.env_name = " ".join(runs[0].evaluation_words())


def assign_code_versions(runs: Sequence[Run]) -> None:
    """Adds the setting `code`, so that runs of different code are not pooled. A resume after an edit is a version too."""

    def starts(run: Run) -> list[dict[str, Any]]:
        provenance = run.summary.get("provenance") or {}
        return [start for start in (provenance, *provenance.get("resumes", ())) if start.get("files")]

    # Files that differ only in comments have one digest of their syntax, where some run has recorded it.
    known = (start for run in runs for start in starts(run))
    syntax = {start["files"].get(name): digest for start in known for name, digest in start["syntax"].items()}
    for run in filter(starts, runs):
        versions = (_canonical({name: syntax.get(sha, sha) for name, sha in s["files"].items()}) for s in starts(run))
        run.settings["code"] = short_hash(list(dict.fromkeys(versions)))[:7]


def assign_evaluations(runs: Sequence[Run]) -> list[str]:
    """Fills in each run's `evaluation`. Returns a note for each env whose runs differ in its code, data or opponent."""
    notes = []
    for run in runs:
        run.evaluation = {key: value for key, value in run.task.settings.items() if key not in SAMPLE_KEYS}
    for alike in _split(runs, lambda run: run.evaluation):
        versions = _versions(alike)
        for first, *others in versions:
            if len(versions) > 1:
                first.evaluation["env.version"] = short_hash([first.task.contents, first.task.sources])[:7]
            if OPPONENT in first.evaluation:
                first.evaluation[OPPONENT] = first.settings[OPPONENT]
            for run in others:
                run.evaluation = first.evaluation
        if len(versions) > 1:
            names = {name for first, *_ in versions for run in alike for name in first.task.content_changes(run.task)}
            env = alike[0].evaluation.get("env.id", "this env")
            notes.append(
                f"The runs on {env} differ in {', '.join(sorted(names)[:5])}, so each version is ranked apart."
            )
    return notes


def group_runs(found: Found) -> list[list[Group]]:
    """A list of groups for each evaluation and budget."""
    swept = found.swept_keys
    left_out = _split((_relevant(settings, swept) for settings in found.left_out_settings), lambda setting: setting)
    seeds = _split(found.finished, lambda run: [_relevant(run.settings, swept), run.evaluation])
    settings = [_relevant(runs[0].settings, swept) for runs in seeds]
    keys = [key for key in _varying(settings) if key in _FAMILY or key in swept or key.startswith(_TASK)]
    if "env.id" in keys:
        # Between envs, budgets and limits differ as a matter of course, and each table's title shows them.
        keys = [key for key in keys if key in _FAMILY or key in swept]
    for family in _split(settings, lambda setting: [setting.get(key) for key in _FAMILY]):
        keys += _varying(family)
    groups = []
    for setting, runs in zip(settings, seeds, strict=True):
        lost = sum(len(alike) for alike in left_out if _would_have_had(alike[0], setting, swept))
        groups.append(Group({key: setting.get(key) for key in keys}, runs, lost))
    rankings = _split(groups, lambda group: group.runs[0].conditions())
    for rivals in rankings:
        _set_labels(rivals)
    return rankings


def by_env(groups: Iterable[Group]) -> list[list[Group]]:
    return _split(groups, lambda group: group.runs[0].evaluation)


def by_setting(groups: Sequence[Group]) -> list[tuple[dict[str, Any], list[Group]]]:
    """Matches groups across envs. A setting is known by its agent, and by the keys that vary within some env."""
    compared = {key for alike in by_env(groups) for key in _varying([group.params for group in alike])}

    def setting_of(group: Group) -> dict[str, Any]:
        own = {key: value for key, value in group.params.items() if key in compared}
        return {"agent": group.runs[0].settings["agent"]} | own

    return [(setting_of(members[0]), members) for members in _split(groups, setting_of)]


def label_of(params: dict[str, Any], shows_null: bool = False) -> str:
    return " ".join(f"{key}={as_text(value)}" for key, value in params.items() if shows_null or value is not None)


def other_differences(groups: Sequence[Group]) -> Iterable[str]:
    """For each env, a note on what sets its settings apart besides the keys in their labels."""
    for alike in by_env(groups):
        facts = [_relevant(group.runs[0].settings, ()) | _origin_of(group.runs[0]) for group in alike]
        named = {*_varying([group.params for group in alike]), *_NAMED_DIFFERENCES}
        # A key that only some agents have is no difference worth naming.
        keys = {key: key for key in _varying(facts) if key not in named and all(key in fact for fact in facts)}
        differences = []
        for key, name in (_NAMED_DIFFERENCES | keys).items():
            if len(values := dict.fromkeys(str(fact.get(key, "none")) for fact in facts)) > 1:
                differences.append(f"{name} ({', '.join(values)})")
        if more := differences[_MOST_DIFFERENCES:]:
            differences[_MOST_DIFFERENCES:] = [f"and {len(more)} more keys"]
        if differences:
            yield f"On {alike[0].env_name}, the settings also differ in {'; '.join(differences)}."


def _set_labels(rivals: Sequence[Group]) -> None:
    """Names each group by the keys that differ within its ranking. One with no rival omits what the title says."""
    first = rivals[0]
    keys = (
        _varying([group.params for group in rivals]) if rivals[1:] else first.params.keys() - first.runs[0].conditions()
    )
    # Between agents or buffers, a null is a key that one of them lacks.
    shows_null = not first.params.keys() & {"agent", "buffer"}
    for group in rivals:
        shown = {key: value for key, value in group.params.items() if key in keys}
        group.label = label_of(shown, shows_null) or f"agent={group.runs[0].settings['agent']}"


def _origin_of(run: Run) -> dict[str, Any]:
    provenance = run.summary.get("provenance") or {"tuned": "unknown"}
    return {"preset": provenance["tuned"] or "none", "version": run.summary.get("versions", {}).get("rltrain")}


def _relevant(settings: dict[str, Any], swept: Collection[str]) -> dict[str, Any]:
    """Leaves out the seed, and unless a sweep varied them, keys that leave scores alone or follow from other keys."""
    # A data set is known by its hash, since one file may lie in two places, and two files in one.
    dropped, implied = ("seed", "data.hash" if "data.source" in swept else "data.source"), _implied(settings)
    swept = {*swept, "sampler.mode"} if "sampler" in swept else swept
    return {
        key: value
        for key, value in settings.items()
        if key not in dropped and (key in swept or not (key.startswith(INCIDENTAL) or implied.get(key, ...) == value))
    }


def _would_have_had(unfinished: dict[str, Any], setting: dict[str, Any], swept: Collection[str]) -> bool:
    """A job that never started has recorded no code, and still has `auto` where a run has the derived value."""
    open_keys = {"code", *(key for key, value in unfinished.items() if value == "auto" and key not in swept)}
    return all(unfinished.get(key) == setting.get(key) for key in (unfinished | setting).keys() - open_keys)


def _implied(settings: dict[str, Any]) -> dict[str, int]:
    """The lengths that schedules get when they are left null."""
    steps, data_updates = settings.get("trainer.total_steps", "auto"), settings.get("data.updates", 0)
    steps = OPEN_STEPS if steps == "auto" else steps
    pace = [settings.get("trainer.schedule_steps", steps)]
    pace += [settings.get(f"trainer.{name}", 0) for name in ("learning_starts", "updates_per_step")]
    updates = data_updates + (int((pace[0] - pace[1]) * pace[2] + 1e-9) if steps and "auto" not in pace else 0)
    return {"trainer.schedule_steps": steps or data_updates, "buffer.per.n_opts_final": max(1, updates)}


def _varying(settings: Sequence[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for setting in settings for key in setting)
    return [key for key in keys if any(setting.get(key) != settings[0].get(key) for setting in settings)]


def _versions(runs: Sequence[Run]) -> list[list[Run]]:
    """Splits runs by their env's code and data. One with only its files' hashes joins a run that had the same files."""
    versions: list[list[list[Run]]] = []
    for same in _split(sorted(runs, key=lambda run: -len(run.task.contents)), lambda run: vars(run.task)):
        task, agree = same[0].task, all if same[0].task.contents else any
        fitting = (version for version in versions if agree(not task.content_changes(runs[0].task) for runs in version))
        if version := next(fitting, None):
            version.append(same)
        else:
            versions.append([same])
    return [[run for same in version for run in same] for version in versions]


def _split(items: Iterable[T], by: Callable[[T], Any]) -> list[list[T]]:
    parts = defaultdict(list)
    for item in items:
        parts[_canonical(by(item))].append(item)
    return list(parts.values())


def _canonical(value: object) -> str:
    """Text that is the same for equal values, such as 1 and 1.0."""
    plain = json.loads(
        json.dumps(value, default=str), parse_float=lambda s: int(n) if (n := float(s)).is_integer() else n
    )
    return json.dumps(plain, sort_keys=True)

"""Which runs are seeds of one setting, which settings can be ranked together, and what to call each."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from rltrain.config.flat import INCIDENTAL
from rltrain.report.runs import Found, Run
from rltrain.report.tasks import canonical

T = TypeVar("T")

# A difference in one of these is named even between two agents.
_TASK = (
    "env.id", "env._target_", "env.kwargs.", "env.wrappers", "env.max_episode_steps", "trainer.total_steps",
    "trainer.stop_at_return", "trainer.eval_opponent", "trainer.eval_max_steps", "env.eval_kwargs.", "env.score",
    "trainer.eval_stochastic",
)  # fmt: skip
_BUDGET = ("trainer.total_steps", "trainer.stop_at_return")
# Each of these brings keys and defaults of its own.
_FAMILY = ("env.id", "agent", "buffer", "optimizer", "network._target_")
_NAMED_DIFFERENCES = {
    "preset": "their presets",
    "trainer.total_steps": "their budgets",
    "code": "your own code",
    "version": "rltrain's version",
}


@dataclass
class Group:
    params: dict[str, Any]
    """What sets it apart from the report's other groups."""
    runs: list[Run]
    left_out: int
    """How many more have failed or are unfinished."""


def group_runs(found: Found) -> list[list[Group]]:
    """A list of groups for each task and budget."""
    runs, swept = found.finished, found.swept_keys
    # A job that never started has no code to tell it by.
    left_out = Counter(canonical(_telling(settings, swept) | {"code": None}) for settings in found.left_out_settings)
    by_setting = _split(runs, lambda run: [_telling(run.settings, swept), run.evaluation])
    settings = [_telling(members[0].settings, swept) for members in by_setting]
    keys = [key for key in _varying(settings) if key in _FAMILY or key in swept or key.startswith(_TASK)]
    if "env.id" in keys:
        # An env's preset brings its own budget and limits, and each table's title shows them.
        keys = [key for key in keys if key in _FAMILY or key in swept]
    for family in _split(settings, lambda setting: [setting.get(key) for key in _FAMILY]):
        keys += _varying(family)
    groups = [
        Group({key: setting.get(key) for key in keys}, members, left_out[canonical(setting | {"code": None})])
        for setting, members in zip(settings, by_setting, strict=True)
    ]
    return _split(groups, lambda group: task_of(group.runs[0]))


def by_env(groups: Iterable[Group]) -> list[list[Group]]:
    return _split(groups, lambda group: group.runs[0].evaluation)


def by_setting(groups: Sequence[Group]) -> list[tuple[dict[str, Any], list[Group]]]:
    """Across envs. A setting is known by the keys that are compared within some env, and by its agent."""
    compared = {key for alike in by_env(groups) for key in _varying([group.params for group in alike])}

    def setting_of(group: Group) -> dict[str, Any]:
        own = {key: value for key, value in group.params.items() if key in compared}
        return {"agent": group.runs[0].settings["agent"]} | own

    return [(setting_of(members[0]), members) for members in _split(groups, setting_of)]


def other_differences(groups: Sequence[Group]) -> list[str]:
    """What sets one env's settings apart besides the keys that name them."""
    runs = [group.runs[0] for group in groups]
    shown = _varying([group.params for group in groups])
    facts = [_telling(run.settings, ()) | _origin_of(run) for run in runs]
    notes = []
    for key, name in _NAMED_DIFFERENCES.items():
        if len(values := dict.fromkeys(str(fact.get(key, "none")) for fact in facts)) > 1:
            notes.append(f"{name} ({', '.join(values)})")
    # A key that only some agents have is no news.
    keys = [key for key in _varying(facts) if key not in {*shown, *_NAMED_DIFFERENCES} and all(key in f for f in facts)]
    return notes + [f"{key} ({', '.join(dict.fromkeys(str(fact[key]) for fact in facts))})" for key in keys]


def _origin_of(run: Run) -> dict[str, Any]:
    provenance = run.summary.get("provenance") or {"tuned": "unknown"}
    return {"preset": provenance["tuned"] or "none", "version": run.summary.get("versions", {}).get("rltrain")}


def task_of(run: Run) -> dict[str, Any]:
    """Runs are ranked together if they were evaluated alike, and had the same budget."""
    task = run.evaluation | {key: run.settings[key] for key in _BUDGET if key in run.settings}
    is_unevaluated = run.settings.get("trainer.eval_episodes") == 0
    if not task["trainer.total_steps"]:
        task["data.updates"] = run.settings["data.updates"]
    return task | {"is_pretrained": "trainer.init_from" in run.settings, "is_unevaluated": is_unevaluated}


def _telling(settings: dict[str, Any], swept: Collection[str]) -> dict[str, Any]:
    """Leaves out the seed, what is incidental, and what merely follows from other settings."""

    def matters(key: str) -> bool:
        return key in swept or (key == "sampler.mode" and "sampler" in swept) or not key.startswith(INCIDENTAL)

    kept = {key: value for key, value in settings.items() if key != "seed" and matters(key)}
    pace = [kept.get(f"trainer.{name}", 0) for name in ("schedule_steps", "learning_starts", "updates_per_step")]
    updates = 0 if "auto" in pace else (pace[0] - pace[1]) * pace[2] if kept.get("trainer.total_steps") else 0
    derived = {
        "trainer.schedule_steps": kept.get("trainer.total_steps") or kept.get("data.updates"),
        "buffer.per.n_opts_final": max(1, int(updates + 1e-9) + kept.get("data.updates", 0)),
    }
    # One file may lie in two places, and two in one.
    kept.pop("data.hash" if "data.source" in swept else "data.source", None)
    return {key: value for key, value in kept.items() if key in swept or derived.get(key, ...) != value}


def _varying(settings: Sequence[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for setting in settings for key in setting)
    return [key for key in keys if any(setting.get(key) != settings[0].get(key) for setting in settings)]


def _split(items: Iterable[T], by: Callable[[T], Any]) -> list[list[T]]:
    parts = defaultdict(list)
    for item in items:
        parts[canonical(by(item))].append(item)
    return list(parts.values())

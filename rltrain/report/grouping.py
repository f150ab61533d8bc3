"""Which runs are seeds of one setting, which settings can be ranked together, and what to call each."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from rltrain.config.comparing import INCIDENTAL
from rltrain.report.runs import Found, Run, as_text
from rltrain.report.tasks import canonical, split

# A difference in one of these is named even between two agents.
_TASK = (
    "env.id", "env._target_", "env.kwargs.", "env.wrappers", "env.max_episode_steps", "trainer.total_steps",
    "trainer.stop_at_return", "trainer.eval_opponent", "trainer.eval_max_steps", "env.eval_kwargs.", "env.score",
    "trainer.eval_stochastic",
)  # fmt: skip
# Each of these brings keys and defaults of its own.
_FAMILY = ("env.id", "agent", "buffer", "optimizer", "network._target_")
_NAMED_DIFFERENCES = {
    "preset": "their presets",
    "trainer.total_steps": "their budgets",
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


def group_runs(found: Found) -> list[list[Group]]:
    """A list of groups for each evaluation and budget."""
    swept = found.swept_keys
    # A job that never started has recorded no code.
    left_out = Counter(canonical(_relevant(settings, swept) | {"code": None}) for settings in found.left_out_settings)
    seeds = split(found.finished, lambda run: [_relevant(run.settings, swept), run.evaluation])
    settings = [_relevant(runs[0].settings, swept) for runs in seeds]
    keys = [key for key in _varying(settings) if key in _FAMILY or key in swept or key.startswith(_TASK)]
    if "env.id" in keys:
        # An env's preset brings its own budget and limits, and each table's title shows them.
        keys = [key for key in keys if key in _FAMILY or key in swept]
    for family in split(settings, lambda setting: [setting.get(key) for key in _FAMILY]):
        keys += _varying(family)
    groups = [
        Group({key: setting.get(key) for key in keys}, runs, left_out[canonical(setting | {"code": None})])
        for setting, runs in zip(settings, seeds, strict=True)
    ]
    rankings = split(groups, lambda group: group.runs[0].conditions())
    for rivals in rankings:
        _set_labels(rivals)
    return rankings


def by_env(groups: Iterable[Group]) -> list[list[Group]]:
    return split(groups, lambda group: group.runs[0].evaluation)


def by_setting(groups: Sequence[Group]) -> list[tuple[dict[str, Any], list[Group]]]:
    """Matches groups across envs. A setting is known by its agent, and by the keys that vary within some env."""
    compared = {key for alike in by_env(groups) for key in _varying([group.params for group in alike])}

    def setting_of(group: Group) -> dict[str, Any]:
        own = {key: value for key, value in group.params.items() if key in compared}
        return {"agent": group.runs[0].settings["agent"]} | own

    return [(setting_of(members[0]), members) for members in split(groups, setting_of)]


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


def _implied(settings: dict[str, Any]) -> dict[str, int]:
    """The lengths that schedules get when they are left null."""
    steps, data_updates = settings.get("trainer.total_steps"), settings.get("data.updates", 0)
    pace = [settings.get(f"trainer.{name}", 0) for name in ("schedule_steps", "learning_starts", "updates_per_step")]
    updates = data_updates + (int((pace[0] - pace[1]) * pace[2] + 1e-9) if steps and "auto" not in pace else 0)
    return {"trainer.schedule_steps": steps or data_updates, "buffer.per.n_opts_final": max(1, updates)}


def _varying(settings: Sequence[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for setting in settings for key in setting)
    return [key for key in keys if any(setting.get(key) != settings[0].get(key) for setting in settings)]

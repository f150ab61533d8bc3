"""Ranks the groups of one task, and says how far the ranking can be trusted."""

import json
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from rltrain.report.grouping import Group, task_of
from rltrain.report.runs import Run
from rltrain.report.statistics import bootstrap_interval, chance_to_beat, differs_clearly, interquartile_mean
from rltrain.utils.budget import length_of
from rltrain.utils.trees import Array

ENOUGH_SEEDS = 5


@dataclass
class Row:
    label: str
    runs: list[Run]
    figures: dict[str, Any]
    """As `--json` gives them."""


@dataclass
class Ranking:
    title: str
    threshold: float
    rows: list[Row]
    verdicts: list[str]


def rank(groups: list[Group], threshold: float | None) -> Ranking:
    copies = sum(map(_drop_copies, groups))
    groups = sorted(groups, key=lambda group: (-interquartile_mean(_scores(group)), -_scores(group).mean()))
    leader, task = _scores(groups[0]), task_of(groups[0].runs[0])
    goal = task.get("trainer.stop_at_return")
    if threshold is None:
        threshold = _most_of_the_way(groups) if goal is None else goal
    title, rows = _title(task, groups[0].runs[0]), []
    for place, group in enumerate(groups, 1):
        scores = _scores(group)
        low, high = bootstrap_interval(scores) if len(scores) > 1 else (None, None)
        figures = {"task": title, "rank": place, "params": group.params, "n": len(scores), "left_out": group.left_out}
        figures |= {"mean": scores.mean(), "iqm": float(interquartile_mean(scores)), "ci_low": low, "ci_high": high}
        figures["best_mean"] = None if task["is_unevaluated"] else float(_scores(group, "best_eval_return").mean())
        figures["success_rate"] = _mean_of([run.summary.get("success_rate") for run in group.runs])
        infos = [run.summary.get("eval_info", {}) for run in group.runs]
        figures["info"] = {key: _mean_of([info.get(key) for info in infos]) for key in infos[0]}
        steps = [run.summary.get("eval_info_per_step", {}) for run in group.runs]
        figures["info_per_step"] = {
            key: _mean_of([info.get(key, {}).get("mean") for info in steps]) for key in steps[0]
        }
        figures |= _time_to(threshold, group.runs)
        chance = chance_to_beat(leader, scores)
        figures["leader_beats"] = chance if place > 1 else None
        figures["is_clearly_behind"] = chance > 0.5 and differs_clearly(leader, scores)
        figures["runs"] = [str(run.folder) for run in group.runs]
        rows.append(Row(_label(group, groups), group.runs, figures))
    verdicts = _verdicts(rows)
    if goal is not None:
        verdicts.append(f"These runs stop early at {goal:g}, so the steps that they took say more than their scores.")
    summaries = [run.summary for group in groups for run in group.runs]
    if cut := sum(bool(summary.get("eval_episodes_cut")) for summary in summaries):
        verdicts.append(f"The scores of {cut} runs include episodes that were cut at trainer.eval_max_steps.")
    if doubted := sum("updates_in_doubt" in summary for summary in summaries):
        verdicts.append(f"In {doubted} runs, some compiled updates differed from eager ones. Their logs say which.")
    if changed := sum(bool(summary.get("task_since")) for summary in summaries):
        verdicts.append(
            f"The evaluation of {changed} runs changed on the way. Their curves begin there, so they may have reached "
            "the threshold earlier."
        )
    if copies:
        verdicts.append(f"Left out, since they repeat another run's seed and weights: {copies} runs.")
    return Ranking(title, threshold, rows, verdicts)


def evaluation_words(run: Run) -> list[str]:
    """The env's id, and each way in which its evaluation is not the plain one."""
    rest = dict(run.evaluation)
    words = [str(rest.pop("env.id", ""))]
    if str(rest.get("env._target_")).startswith("rltrain."):
        del rest["env._target_"]
    opponent, max_steps = rest.pop("trainer.eval_opponent", "random"), rest.pop("trainer.eval_max_steps", None)
    phrases = {
        f"against {opponent}": "win_rate" in run.summary or opponent != "random",
        "scored by the recent training return": run.settings.get("trainer.eval_episodes") == 0,
        "sampling actions": rest.pop("trainer.eval_stochastic", False),
        f"evaluated for at most {max_steps or 0:,}": max_steps,
    }
    words += [f"{key.partition('.')[2]}={as_text(value)}" for key, value in rest.items()]
    return [*filter(None, words), *(phrase for phrase, applies in phrases.items() if applies)]


def as_text(value: Any) -> str:
    return (
        value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=str)
    )


def _scores(group: Group, which: str = "eval_return") -> Array:
    return np.array([run.summary[which] for run in group.runs], np.float64)


def _mean_of(values: list[Any]) -> float | None:
    return None if None in values else float(np.mean(values))


def _drop_copies(group: Group) -> int:
    """A run that was simply repeated is no further evidence."""
    count = len(group.runs)
    unique = {
        (run.settings["seed"], run.summary["weights_sha256"], run.summary["eval_return"]): run for run in group.runs
    }
    group.runs = list(unique.values())
    return count - len(unique)


def _most_of_the_way(groups: list[Group]) -> float:
    start = min(np.median([run.curve[0, 2] for run in group.runs]) for group in groups)
    end = float(interquartile_mean(_scores(groups[0])))
    return float(f"{end - 0.1 * abs(end - start):.3g}")


def _time_to(threshold: float, runs: list[Run]) -> dict[str, Any]:
    """Medians over all runs, so a group that mostly fails is not judged by its lucky ones."""
    firsts = np.array([next(iter(run.curve[run.curve[:, 2] >= threshold, :2]), (math.inf, math.inf)) for run in runs])
    steps, seconds = (float(median) if math.isfinite(median) else None for median in np.median(firsts, axis=0))
    reached = int(np.isfinite(firsts[:, 0]).sum())
    return {"threshold": threshold, "reached": reached, "steps_to_threshold": steps, "seconds_to_threshold": seconds}


def _title(task: dict[str, Any], run: Run) -> str:
    length = length_of({"env_steps": task["trainer.total_steps"], "updates": task.get("data.updates", 0)})
    parts = [*evaluation_words(run), length + (" after pretraining" if task["is_pretrained"] else "")]
    if "trainer.stop_at_return" in task:
        parts.append(f"stopping at {task['trainer.stop_at_return']:g}")
    return ", ".join(parts)


def _label(group: Group, groups: list[Group]) -> str:
    def is_telling(key: str) -> bool:
        if len(groups) == 1:
            return key not in task_of(group.runs[0])
        return any(other.params[key] != group.params[key] for other in groups)

    family = [key for key in ("agent", "buffer") if key in group.params]
    # A key that this agent or buffer lacks is no news.
    shown = [key for key in group.params if is_telling(key) and not (family and group.params[key] is None)]
    return (
        " ".join(f"{key}={as_text(group.params[key])}" for key in shown) or f"agent={group.runs[0].settings['agent']}"
    )


def _verdicts(rows: list[Row]) -> list[str]:
    def name(row: Row) -> str:
        return row.label if len(row.label) <= 40 else f"#{row.figures['rank']}"

    verdicts, (leader, *others) = [], rows
    if level := [name(row) for row in others if not row.figures["is_clearly_behind"]]:
        named = " or ".join(level) if len(level) <= 3 else f"{len(level)} of the other settings"
        verdicts.append(f"No clear difference between the leader, {name(leader)}, and {named}.")
    elif others:
        verdicts.append(f"The leader, {name(leader)}, is clearly ahead of every other setting.")
    if upsets := [name(row) for row in others if row.figures["leader_beats"] < 0.5]:
        verdicts.append(f"The leader has the best IQM, yet one of its runs usually loses to one of {upsets[0]}.")
    for row in [row for row in rows if row.figures["left_out"]][:3]:
        lost, kept = row.figures["left_out"], row.figures["n"]
        verdicts.append(
            f"{lost} of the {lost + kept} runs of {name(row)} failed or are unfinished, which may flatter it."
        )
    if (fewest := min(row.figures["n"] for row in rows)) < ENOUGH_SEEDS:
        verdicts.append(
            f"Too few seeds: a setting has only {fewest}. Intervals are too narrow with under {ENOUGH_SEEDS}."
        )
    return verdicts

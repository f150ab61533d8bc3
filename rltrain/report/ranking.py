"""Ranks the groups of one task, and says how far the ranking can be trusted."""

import math
from typing import Any

import numpy as np

from rltrain.report.grouping import Group
from rltrain.report.limits import are_met
from rltrain.report.statistics import bootstrap, differs_clearly, pooled_iqm, probability_of_improvement
from rltrain.report.tradeoffs import shortfall, verdicts_of

_ENOUGH_SEEDS = 5
# A note for each field of a summary that casts doubt on its score. It is given the number of such runs.
_CAVEATS = {
    "eval_episodes_cut": "The scores of {} runs include episodes that were cut at trainer.eval_max_steps.",
    "updates_in_doubt": "In {} runs, some compiled updates differed from eager ones. Their logs say which.",
    "task_since": "The evaluation of {} runs changed on the way. Their curves begin there, so they may have reached "
    "the threshold earlier.",
}


class Ranking:
    def __init__(self, groups: list[Group], threshold: float | None) -> None:
        self.groups = sorted(groups, key=lambda g: (shortfall([g]), -pooled_iqm([g.scores]), -g.scores.mean()))
        run = self.groups[0].runs[0]
        self._target = run.budget.target_return
        parts = [*run.evaluation_words(), f"{run.budget}{' after pretraining' * run.conditions()['is_pretrained']}"]
        self.title = ", ".join(parts if self._target is None else [*parts, f"stopping at {self._target:g}"])
        self.threshold = self._default_threshold() if threshold is None else threshold
        self.rows = [self._row(place, group) for place, group in enumerate(self.groups, 1)]
        """Each group's figures, as `--json` gives them."""
        self.verdicts = self._compare_with_leader() + self._caveats()

    def _default_threshold(self) -> float:
        """The early stop, or else 90% of the way from the lowest first evaluation to the leader's score."""
        start = min(np.median([run.curve[0, 2] for run in group.runs]) for group in self.groups)
        end = float(min(pooled_iqm([self.groups[0].scores]), self.groups[0].scores.max()))
        exact, gain = end - 0.1 * abs(end - start), abs(end - start)
        # Rounding must not carry it past the leader's score, or back to the start.
        rounded = (float(f"{exact:.{digits}g}") for digits in range(3, 18))
        return next(x for x in rounded if abs(x - exact) <= 0.05 * gain) if self._target is None else self._target

    def _row(self, place: int, group: Group) -> dict[str, Any]:
        scores, leader, summaries = group.scores, self.groups[0].scores, [run.summary for run in group.runs]
        row = {"task": self.title, "rank": place, "params": group.params, "n": len(scores), "left_out": group.left_out}
        row |= {"mean": scores.mean()} | bootstrap("iqm", pooled_iqm, [scores])
        if len(scores) == 1:
            row["ci_low"] = row["ci_high"] = None
        row |= {"best_mean": _mean(summaries, "best_eval_return"), "success_rate": _mean(summaries, "success_rate")}
        for name, path in (("info", ()), ("info_per_step", ("mean",))):
            keys = summaries[0].get(f"eval_{name}", {})
            row[name] = {key: _mean(summaries, f"eval_{name}", key, *path) for key in keys}
        # Medians are over all runs, so that a group that mostly fails is not judged by its lucky seeds.
        reached = (run.curve[run.curve[:, 2] >= self.threshold, :2] for run in group.runs)
        firsts = np.array([next(iter(points), (math.inf, math.inf)) for points in reached])
        steps, seconds = (float(median) if math.isfinite(median) else None for median in np.median(firsts, axis=0))
        row |= {"threshold": self.threshold, "reached": int(np.isfinite(firsts[:, 0]).sum())}
        row |= {"steps_to_threshold": steps, "seconds_to_threshold": seconds}
        odds = float(probability_of_improvement([leader], [scores]))
        row["leader_beats"] = odds if place > 1 else None
        row["is_clearly_behind"] = odds > 0.5 and differs_clearly(leader, scores)
        row |= {"limits": verdicts} if (verdicts := verdicts_of(group)) else {}
        return row | {"runs": [str(run.folder) for run in group.runs]}

    def _name(self, row: dict[str, Any]) -> str:
        label: str = self.groups[row["rank"] - 1].label
        return label if len(label) <= 40 else f"#{row['rank']}"

    def _compare_with_leader(self) -> list[str]:
        verdicts, leader, others = [], self._name(self.rows[0]), self.rows[1:]
        among = ""
        if unmet := [self._name(row) for row in self.rows if not are_met(row.get("limits"))]:
            named = ", ".join(unmet) if len(unmet) <= 3 else f"{len(unmet)} settings"
            verdicts.append(f"Not every run met its limits with {named}.")
            verdicts[-1] += " Such settings rank last, by how near they came and whatever their return." * bool(others)
            others, among = [row for row in others if are_met(row.get("limits"))], " that met its limits"
        bounds = ([(key, own["per"], own["bound"]) for key, own in row.get("limits", {}).items()] for row in self.rows)
        if len(set(map(tuple, bounds))) > 1:
            verdicts.append("These settings have different limits, so a higher return may only reflect a looser one.")
        if level := [self._name(row) for row in others if not row["is_clearly_behind"]]:
            named = " or ".join(level) if len(level) <= 3 else f"{len(level)} of the other settings"
            verdicts.append(f"No clear difference between the leader, {leader}, and {named}.")
        elif others:
            verdicts.append(f"The leader, {leader}, is clearly ahead of every other setting{among}.")
        if upsets := [self._name(row) for row in others if row["leader_beats"] < 0.5]:
            verdicts.append(f"The leader has the best IQM, yet one of its runs usually loses to one of {upsets[0]}.")
        return verdicts

    def _caveats(self) -> list[str]:
        notes = [
            f"{lost} of the {lost + row['n']} runs of {self._name(row)} failed or are unfinished, which may flatter it."
            for row in self.rows
            if (lost := row["left_out"])
        ][:3]
        if (fewest := min(row["n"] for row in self.rows)) < _ENOUGH_SEEDS:
            notes.append(
                f"Too few seeds: a setting has only {fewest}. Intervals are too narrow with under {_ENOUGH_SEEDS}."
            )
        if self._target is not None:
            notes.append(f"These runs stop early at {self._target:g}, so their steps say more than their scores.")
        for name, caveat in _CAVEATS.items():
            if count := sum(bool(run.summary.get(name)) for group in self.groups for run in group.runs):
                notes.append(caveat.format(count))
        if copies := sum(group.copies for group in self.groups):
            notes.append(f"Left out, since they repeat another run's seed and weights: {copies} runs.")
        return notes


def _mean(values: list[Any], *path: str) -> float | None:
    """The mean over summaries of the number under these nested keys, or `None` if any lacks it."""
    for key in path:
        values = [(value or {}).get(key) for value in values]
    return None if None in values else float(np.mean(values))

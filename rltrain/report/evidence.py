"""The page of an evaluation, for a reader who has to decide whether the policy may run the plant."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rltrain.report import charts
from rltrain.report.evidence_charts import MOST_BUCKETS, MOST_PANELS, PLAYER_COLOURS, by_episode, over_grid, over_time
from rltrain.report.limits import are_met, describe_limit
from rltrain.report.sentences import broken_limits, caveats, grid_caption, grid_rows, headline, limits_among
from rltrain.report.statistics import paired_leads
from rltrain.sampler.games.match import describe_rates
from rltrain.specs.limits import Limit
from rltrain.specs.spaces import MASK_KEY
from rltrain.storage.traces import Evaluated, Steps
from rltrain.utils.budget import position_of
from rltrain.utils.numbers import significant
from rltrain.utils.overrides import as_typed
from rltrain.utils.trees import Array

_MOST_SIGNALS, _SIGNALS_IN_VIEW = 128, 8
"""How many signals of each group are drawn, and how many of those show before the reader unfolds the rest."""
_MOST_POINTS = 150_000
"""The most points in all the plots over time together. Each takes about 12 bytes."""
_WEAKEST_SETTINGS = (
    "the settings where a limit is broken",
    "the settings where a limit is unproven",
    "all the settings",
)


@dataclass
class _Section:
    title: str
    text: Sequence[str]
    charts: list[charts.Chart]
    caption: str
    rows: list[dict[str, str]] = field(default_factory=list)


def evidence_page(env: str, about: Mapping[str, str], results: Sequence[Evaluated], notes: Sequence[str] = ()) -> str:
    """`about` has the facts that identify the evaluation, by name. A grid shows one of its cells in detail."""
    shown = min(results, key=_strength)
    scores, is_grid = shown.scores, bool(shown.cell)
    facts = dict(about) | {"Policy": f"from {position_of(scores)}" + ", sampling its actions" * scores["stochastic"]}
    facts |= {"Baseline": scores.get("baseline", {}).get("name"), "Opponent": scores.get("opponent")}
    order = np.argsort(scores["returns"], kind="stable")
    return charts.render(
        "evidence.html",
        env=env,
        headline=headline(results),
        caveats=caveats(results),
        notes=notes,
        baseline=facts["Baseline"],
        grid=_grid_sections(results) if is_grid else [],
        detail=is_grid and (as_typed(shown.cell), _why_shown(shown), headline([shown._replace(cell={})])),
        sections=[_returns(shown, order), *_limits(shown, order)],
        timeline=_Timeline(shown, order),
        colours={player: PLAYER_COLOURS[player] for player in shown.players()},
        facts={name: value for name, value in facts.items() if value},
    )


def _strength(result: Evaluated) -> tuple[int, float]:
    """Sorts the weakest cell first. The first number is an index into `_WEAKEST_SETTINGS`."""
    scores = result.scores
    lead = scores["difference"]["mean"] if "difference" in scores else scores["return_mean"]
    return (not broken_limits(scores)) + are_met(scores.get("limits")), lead


def _why_shown(result: Evaluated) -> str:
    among = _WEAKEST_SETTINGS[_strength(result)[0]]
    measure = "does worst against the baseline" if "baseline" in result.scores else "scores lowest"
    return f"Of {among}, this is the one where the policy {measure}. The rest of the page is about it alone."


def _grid_sections(results: Sequence[Evaluated]) -> list[_Section]:
    plots = over_grid(results, "return", lambda own: (own["return_min"], own["return_mean"], max(own["returns"])))
    caption = "A dot is the mean return, and its bar runs from the worst episode to the best."
    if len(plots) == MOST_PANELS:
        caption += f" At most {MOST_PANELS} charts are drawn, and the table has every setting."
    sections = [_Section("When the plant differs", [grid_caption(results)], plots, caption, grid_rows(results))]
    for key, verdict in limits_among(results).items():

        def span(own: dict[str, Any], key: str = key) -> tuple[float | None, ...]:
            return tuple(own.get("limits", {}).get(key, {}).get(name) for name in ("value", "value", "ci_high"))

        # A grid may vary the limit itself.
        is_fixed = not any(name.startswith("limits.") for name in results[0].cell)
        plots = over_grid(results, f"mean of {key} per {verdict['per']}", span, verdict["bound"] if is_fixed else None)
        caption = "A dot is the measured mean, and its bar reaches up to the 95% confidence bound."
        caption += f" The dashes mark the limit of {verdict['bound']:g}." * is_fixed
        sections.append(_Section(f"The limit on {key}, when the plant differs", [], plots, caption))
    return sections


def _returns(result: Evaluated, order: Array) -> _Section:
    scores, players = result.scores, result.players()
    returns = {player: np.array(own["returns"]) for player, own in players.items()}
    rows = [
        {"": player, "episodes": f"{own['episodes']:,}", "mean": significant(own["return_mean"])}
        | {"5th percentile": significant(own["return_p05"]), "worst": significant(own["return_min"])}
        | {"best": significant(max(own["returns"])), "seed of the worst": str(own["worst_seed"] or "-")}
        | ({"success rate": f"{own.get('success_rate', 0):.0%}"} if "success_rate" in scores else {})
        for player, own in players.items()
    ]
    text = [describe_rates(scores, scores["opponent"])] if "opponent" in scores else []
    plots = [by_episode("The return of each episode", "return", returns, order)]
    if "baseline" in returns:
        leads = paired_leads(scores["returns"], scores["baseline"]["returns"])
        plots.append(by_episode("The policy's lead over the baseline", "lead in return", {"lead": leads}, order, 0))
        ahead, behind = int((leads > 0).sum()), int((leads < 0).sum())
        text.append(f"The policy is ahead in {ahead:,} of {len(leads):,} episodes, and behind in {behind:,}.")
    caption = "About one episode in twenty scores below the 5th percentile."
    caption += " A seed is the number that fixes an episode's random draws, so that it can be played again."
    return _Section("Returns", text, plots, caption, rows)


def _limits(result: Evaluated, order: Array) -> list[_Section]:
    sections = []
    for key, verdict in result.scores.get("limits", {}).items():
        per, total = verdict["per"], np.mean if verdict["per"] == "step" else np.sum
        # A limit counts a step that lacks its key as 0.
        values = {
            player: np.array([total(np.nan_to_num(_limited_values(key, steps))) for steps in result.traces[player]])
            for player, own in result.players().items()
            if own["limits"][key]["value"] is not None
        }
        text = [f"{name.title()}: {describe_limit(key, own['limits'][key])}" for name, own in result.players().items()]
        y_axis = "mean over its steps" if per == "step" else "sum over its steps"
        plots = [by_episode(f"{key} in each episode", y_axis, values, order, verdict["bound"])] if values else []
        caption = "The dashes mark the limit. It bounds the mean over all episodes, and not each single one."
        sections.append(_Section(f"The limit on {key}", text, plots, caption))
    return sections


def _is_named(key: str, name: str) -> bool:
    return Limit(key, "step", 0).matches(name)


def _limited_values(key: str, steps: Steps) -> Array:
    absent = np.full(len(steps.outcomes["reward"]), np.nan)
    return next((values for name, values in steps.info.items() if _is_named(key, name)), absent)


class _Timeline:
    """The policy's typical and worst episodes, signal by signal."""

    def __init__(self, result: Evaluated, order: Array) -> None:
        median, worst, players = int(order[len(order) // 2]), int(order[0]), result.players()
        chosen = {"the typical episode": median, "the worst episode": worst} if median != worst else {"the episode": 0}
        self.headings = [_heading(name, episode, players) for name, episode in chosen.items()]
        self._limits = result.scores.get("limits", {})
        self._episodes = {
            name: {player: self._signals(result.traces[player][episode]) for player in players}
            for name, episode in chosen.items()
        }
        played = [signals for own in self._episodes.values() for signals in own.values()]
        names = {group: list({name: 0 for own in played for name in own[group]}) for group in played[0]}
        lines = len(played) * sum(min(len(own), _MOST_SIGNALS) for own in names.values())
        self._buckets = min(MOST_BUCKETS, _MOST_POINTS // (2 * lines))
        self.is_thinned = any(len(signals["Reward"]["reward"]) > 2 * self._buckets for signals in played)
        self.groups = [
            {
                "title": group,
                "in_view": self._charts(group, own[:_SIGNALS_IN_VIEW]),
                "folded": self._charts(group, own[_SIGNALS_IN_VIEW:_MOST_SIGNALS]),
                "left_out": len(own[_MOST_SIGNALS:]),
            }
            for group, own in names.items()
            if own
        ]

    def _signals(self, steps: Steps) -> dict[str, dict[str, Array]]:
        rewards = steps.outcomes["reward"]
        limited = {key: _limited_values(key, steps) for key in self._limits}
        others = {
            name: values
            for name, values in steps.info.items()
            if not (name.partition("[")[0] == MASK_KEY or any(_is_named(key, name) for key in limited))
        }
        return {
            "Reward": {"return so far": np.cumsum(rewards, dtype=np.float64), "reward": rewards},
            "Limited quantities": limited,
            "Actions: what the controller did": steps.actions,
            "Observations: what the controller saw": steps.observations,
            "Other readings of the plant": others,
        }

    def _charts(self, group: str, names: list[str]) -> list[charts.Chart]:
        plots = []
        for name in names:
            lines = {
                episode: {
                    player: own[group].get(name, np.full(len(own["Reward"]["reward"]), np.nan)).astype(np.float64)
                    for player, own in players.items()
                }
                for episode, players in self._episodes.items()
            }
            verdict = self._limits[name] if group.startswith("Limited") else {}
            bound = verdict["bound"] if verdict.get("per") == "step" else None
            title = name if bound is None else f"{name} (the dashes are the limit on its mean)"
            plots += over_time(title, lines, self._buckets, group.startswith("Actions"), bound)
        return plots


def _heading(name: str, episode: int, players: Mapping[str, Any]) -> tuple[str, str]:
    returns = ", ".join(f"{player} {significant(own['returns'][episode])}" for player, own in players.items())
    seed = players["policy"]["seeds"][episode]
    return name.capitalize(), f"Return: {returns}." + ("" if seed is None else f" Seed {seed}.")

"""How games ended."""

from collections import Counter
from collections.abc import Mapping, Sequence

from rltrain.sampler.episodes import Episode

_OUTCOMES = {"win": "wins", "draw": "draws", "loss": "losses", "timeout": "timeouts"}


def outcome_rates(games: Sequence[Episode]) -> dict[str, float]:
    counts = Counter(
        "timeout" if game.timed_out else "win" if game.score > 0 else "loss" if game.score < 0 else "draw"
        for game in games
    )
    return {f"{outcome}_rate": counts[outcome] / len(games) for outcome in _OUTCOMES}


def rates_among(scores: Mapping[str, float]) -> dict[str, float]:
    return {f"{outcome}_rate": scores[f"{outcome}_rate"] for outcome in _OUTCOMES if f"{outcome}_rate" in scores}


def describe_rates(rates: Mapping[str, float], opponent: str) -> str:
    shares = ", ".join(f"{rates[f'{outcome}_rate']:.1%} {plural}" for outcome, plural in _OUTCOMES.items())
    return f"Against {opponent}: {shares}."

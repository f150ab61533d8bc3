"""Reads Hydra's sweep syntax as Optuna's distributions."""

import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, cast

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep
from omegaconf import DictConfig, OmegaConf
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from rltrain.config import CONF
from rltrain.config.arguments import check_grid
from rltrain.utils.errors import SettingError


@dataclass
class SearchSpace:
    fixed: list[str] = field(default_factory=list)
    averaged: dict[str, list[str]] = field(default_factory=dict)
    """The overrides of a sweep over `seed`, `env` or `env.id`. These are not searched: each trial runs them all."""
    distributions: dict[str, BaseDistribution] = field(default_factory=dict)

    def repeats(self) -> list[tuple[str, ...]]:
        """The overrides that set each of a trial's jobs apart."""
        return list(itertools.product(*self.averaged.values()))

    def overrides(self, params: dict[str, Any]) -> list[str]:
        """Rounding keeps the best trial's command line readable, and the trial runs with the rounded values."""
        return [f"{key}={_rounded(value, self.distributions.get(key))}" for key, value in params.items()]

    def ends(self) -> list[dict[str, Any]]:
        """The params with each key at its lowest, and at its highest."""
        spans: dict[str, Any] = self.distributions
        values = {key: getattr(span, "choices", None) or (span.low, span.high) for key, span in spans.items()}
        return [{key: listed[end] for key, listed in values.items()} for end in (0, -1)]


def read_space(arguments: list[str], config: DictConfig, loader: Any, searched: Collection[str] = ()) -> SearchSpace:
    """What the arguments sweep over; or, if that is nothing but seeds and envs, the agent's own space.

    An env key stays among the `searched` where a study's earlier trials had it so.
    """
    averaged = {"seed", "env", "env.id"} - set(searched)
    space, parse = SearchSpace(), OverridesParser.create(loader).parse_overrides
    overrides = {override.key_or_group: override for override in parse(arguments)}
    if not any(override.is_sweep_override() for key, override in overrides.items() if key not in averaged):
        file = CONF / "hydra/search" / f"{config.hydra.runtime.choices['agent']}.yaml"
        own = yaml.safe_load(file.read_text("utf-8")) if file.exists() else {}
        has_own_network = not config.network._target_.startswith("rltrain.")
        for key, text in own.items():
            is_used = OmegaConf.select(config, key, default=...) is not ...
            if is_used and key not in overrides and not (has_own_network and key.startswith("network.")):
                overrides[key] = parse([f"{key}={text}"])[0]
    for key, override in overrides.items():
        if not override.is_sweep_override():
            space.fixed.append(str(override.input_line))
        elif key in averaged and override.is_discrete_sweep():
            check_grid([override])
            space.averaged[key] = [f"{key}={value}" for value in override.sweep_string_iterator()]
        else:
            space.distributions[override.get_key_element()] = _distribution(override)
    if not space.distributions:
        raise SettingError("hydra/sweeper", "there is nothing to search. Add a range: 'agent.lr=interval(1e-4,1e-2)'")
    return space


def _distribution(override: Override) -> BaseDistribution:
    sweep = override.value()
    try:
        if isinstance(sweep, IntervalSweep):
            kind: Any = IntDistribution if isinstance(sweep.start, int) else FloatDistribution
            distribution: BaseDistribution = kind(sweep.start, sweep.end, log="log" in sweep.tags)
            return distribution
        if isinstance(sweep, RangeSweep) and all(isinstance(end, int) for end in (sweep.start, sweep.stop, sweep.step)):
            values = cast(range, sweep.range())
            return IntDistribution(min(values[0], values[-1]), max(values[0], values[-1]), step=abs(values.step))
        check_grid([override])
        return CategoricalDistribution(list(override.sweep_string_iterator()))
    except (ValueError, IndexError) as error:
        raise SettingError(override.key_or_group, f"cannot be searched: {error}") from None


def _rounded(value: Any, span: Any) -> Any:
    """To four digits, or to more where the range is so narrow that four would leave under 100 values."""
    if not isinstance(value, float):
        return value
    low, high, digits = getattr(span, "low", value), getattr(span, "high", value), 4
    if low < high:
        values_in_range = (high - low) / 10 ** (math.floor(math.log10(max(abs(low), abs(high)))) - 3)
        digits += 0 if values_in_range >= 100 else math.ceil(4 - math.log10(values_in_range))
    rounded = float(f"{value:.{digits}g}")
    # A range may have been changed since a stopped trial drew its value.
    return float(min(max(rounded, low), high)) if span and low <= value <= high else rounded

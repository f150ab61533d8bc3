"""Overrides as they were typed."""

from collections.abc import Iterable, Mapping, Sequence


def typed_values(overrides: Iterable[str]) -> dict[str, str]:
    return {key.lstrip("+~"): value for key, _, value in (override.partition("=") for override in overrides)}


def as_typed(values: Mapping[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items())


def varying_keys(jobs: Sequence[Mapping[str, str]]) -> list[str]:
    """The seed comes last, so that a list of folders keeps each setting's runs together."""
    keys = dict.fromkeys(key for job in jobs for key in job)
    return sorted((key for key in keys if len({job.get(key) for job in jobs}) > 1), key="seed".__eq__)

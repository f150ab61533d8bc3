"""Formats numbers for messages and tables."""


def significant(value: float) -> str:
    """At least three digits, and one decimal unless the number is large."""
    if abs(value) >= 10_000:
        return f"{value:,.0f}"
    return f"{value:.1f}" if abs(value) >= 10 or value == round(value, 1) else f"{value:.3g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"

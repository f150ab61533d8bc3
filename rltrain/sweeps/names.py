"""Folder names for jobs."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

_VALUE_LENGTH, _NAME_LENGTH = 20, 64


def name_for(values: Mapping[str, str], keys: Sequence[str], taken: Collection[str]) -> str:
    """Such as `alpha-0.4_seed-2`. It has no `=` or comma, so it can be typed in an override without quotes.

    `taken` is in lower case, since some file systems take two spellings for one name.
    """
    words = {key: [word for word in key.split(".") if word != "_target_"] for key in keys}
    endings = Counter(parts[-1] for parts in words.values())
    labels = {key: parts[-1] if endings[parts[-1]] == 1 else ".".join(parts) for key, parts in words.items()}
    parts = {key: f"{_plain(labels[key])}-{_plain(values[key])[-_VALUE_LENGTH:]}" for key in keys if key in values}
    seed = [parts.pop("seed")] if "seed" in parts else []
    name = "_".join(filter(None, ["_".join(parts.values())[:_NAME_LENGTH], *seed]))
    # Windows would drop a final dot.
    name = name.rstrip(".") or "job"
    choices = itertools.chain([name], (f"{name}_{serial}" for serial in itertools.count(2)))
    return next(choice for choice in choices if choice.lower() not in taken)


def _plain(text: str) -> str:
    last_part = text.strip("'\"").replace("\\", "/").rstrip("/").rpartition("/")[2]
    return "x".join(re.findall(r"[A-Za-z0-9_.+-]+", re.sub(r"[\s:]+", "_", last_part))).strip(".") or "none"

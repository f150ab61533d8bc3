"""Takes secrets out of messages and saved state, since an env may quote its arguments or keep them in its state."""

import contextlib
import os
import re
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from rltrain.utils.trees import map_text

# A shorter value is too easy to guess to be a secret, and replacing it would garble the numbers in a message.
_SHORTEST = 4
# A shorter value may be part of an ordinary word, so it is replaced only where it stands alone.
_SHORTEST_WITHIN_WORDS = 8

_references: dict[str, str] = {}
"""For each spelling of a secret that this process has read, the text that is shown in its place."""
_variables: dict[str, str] = {}
"""For each secret, the environment variable that it came from."""


def register_secret(variable: str) -> None:
    """Python's and a URL's escaped spellings count too, and so does the password in a URL on its own."""
    value, reference = os.environ.get(variable, ""), f"${{oc.env:{variable}}}"
    if len(value) >= _SHORTEST:
        _variables[value] = variable
    spellings = [value, value.strip(), repr(value)[1:-1], quote(value, safe="")]
    with contextlib.suppress(ValueError):
        password = urlsplit(value).password or ""
        spellings += [password, unquote(password)]
    _references.update({spelling: reference for spelling in spellings if len(spelling) >= _SHORTEST})


def redacted(text: str) -> str:
    if not _references:
        return text
    patterns = [
        re.escape(secret) if len(secret) >= _SHORTEST_WITHIN_WORDS else rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])"
        for secret in sorted(_references, key=len, reverse=True)
    ]
    # References are matched first and kept, so that redacting twice changes nothing.
    pattern = "|".join([r"\$\{oc\.env:[^}]*\}", *patterns])
    return re.sub(pattern, lambda match: _references.get(match[0], match[0]), text)


def without_secrets(state: Any) -> Any:
    """An env's `state_dict()`, with each secret in its text replaced by a placeholder that `with_secrets` fills in."""
    if not _variables:
        return state
    pattern = "|".join(map(re.escape, sorted(_variables, key=len, reverse=True)))
    return map_text(lambda _, text: re.sub(pattern, lambda match: f"\0env:{_variables[match[0]]}\0", text), state)


def with_secrets(state: Any) -> Any:
    return map_text(lambda _, text: re.sub("\0env:(.+?)\0", lambda match: os.environ.get(match[1], ""), text), state)

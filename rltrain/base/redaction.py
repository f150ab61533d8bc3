"""Takes the values of secrets out of messages, since an env's own exception or log line may quote its arguments."""

import contextlib
import re
from urllib.parse import quote, unquote, urlsplit

# A shorter value is too easy to guess to be a secret, and replacing it would garble the numbers in a message.
_SHORTEST = 4
# A shorter value may be part of an ordinary word, so it is replaced only where it stands alone.
_SHORTEST_WITHIN_WORDS = 8

_references: dict[str, str] = {}
"""For each spelling of a secret that this process has read, the text that is shown in its place."""


def register_secret(value: str, reference: str) -> None:
    """Python's and a URL's escaped spellings count too, and so does the password in a URL on its own."""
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

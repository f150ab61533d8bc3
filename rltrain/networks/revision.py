"""Which release's networks to build. Saved weights fit only the architecture that they were trained in.

Revision 1 has Nature convolutions with no padding, and critics that use only the `body` of most `Encoder` subclasses.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

LATEST_REVISION = 2

# A context variable, since a user's class may construct an `Encoder` itself, and passes it no revision.
_revision = ContextVar("revision", default=LATEST_REVISION)


@contextlib.contextmanager
def building(revision: int) -> Iterator[None]:
    token = _revision.set(revision)
    try:
        yield
    finally:
        _revision.reset(token)


def is_first_revision() -> bool:
    return _revision.get() == 1

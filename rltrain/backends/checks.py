"""When a fast program is compared with eager.

That depends only on the count of calls and on their inputs, and never on the clock. So a resumed run checks the same
calls as an unbroken one, and falls back to eager at the same one.
"""

import zlib
from dataclasses import dataclass, field

from rltrain.backends.comparison import Comparison
from rltrain.utils.trees import Tree, leaves

_GROWTH, _LONGEST_GAP = 16, 8192


@dataclass
class Progress:
    """A checkpoint holds this for each program that training runs."""

    calls: int = 0
    checked_call: int = 0
    checked_update: int = 0
    """How many updates were done by the end of that call."""
    seen: list[int] = field(default_factory=list)
    """Checksums of the data that it was traced on, and of the first that it was checked on."""


class Check:
    """The first call is checked, and so is each with new `data` until `first_checks` different ones have passed.

    After that, the count of calls grows sixteenfold from one check to the next, up to a longest gap.
    """

    def __init__(self, name: str, comparison: Comparison, data: Tree, first_checks: int) -> None:
        self.name, self.comparison = name, comparison
        self._data, self._first_checks = data, first_checks
        self.progress = Progress(seen=[self._checksum()])
        self.has_failed = False
        self.last_free_call = 0
        """No check is due up to this one."""
        self.has_unchecked_inputs = False
        """Whether its inputs are now those of a call that was not checked."""

    def is_due(self) -> bool:
        """Counts a call."""
        progress = self.progress
        progress.calls, self.has_unchecked_inputs = progress.calls + 1, True
        if len(progress.seen) <= self._first_checks and (checksum := self._checksum()) not in progress.seen:
            progress.seen.append(checksum)
            return True
        due = min(_GROWTH * progress.checked_call, progress.checked_call + _LONGEST_GAP)
        if progress.calls < due and len(progress.seen) > self._first_checks:
            self.last_free_call = due - 1
        return progress.calls >= due

    def skips(self) -> bool:
        """Counts the next call only if it is known not to be due, whatever its data will be."""
        if is_free := self.progress.calls < self.last_free_call:
            self.progress.calls += 1
            self.has_unchecked_inputs = True
        return is_free

    def _checksum(self) -> int:
        return zlib.crc32(b"".join(tensor.numpy(force=True).tobytes() for tensor in leaves(self._data)))

"""One call of machine code, with all of its arguments fixed."""

import ctypes
import functools
from typing import Any

from rltrain.utils.trees import Array

_Function = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)


class NativeCall:
    """`function` is the address of one that takes the address of `words`, and returns whether it has failed."""

    is_large = False
    """Whether helper threads could take a share of it."""

    def __init__(self, function: int, words: Array, error: Exception, held: Any) -> None:
        """`held` is whatever owns the memory that the words point at."""
        self.function, self.words, self.error, self._held = function, words, error, held
        self._call = functools.partial(_Function(function), ctypes.c_void_p(words.ctypes.data))

    def __call__(self) -> None:
        if self._call():
            raise self.error

    def invite_helpers(self, are_welcome: bool) -> None:
        """Decides for the calls that native code makes next."""

"""Random numbers from the C functions behind NumPy's `Generator`, which NumPy exports for use from other code."""

import ctypes
import functools

import numpy as np

from rltrain.utils.trees import Array

# These calls keep the GIL, which stands in for the generator's own lock.
_LIBRARY = ctypes.PyDLL(np.random._generator.__file__)


class Draw:
    """`fill()` gives the contiguous `array` numbers of that `kind`, uniform or normal, as the generator itself would."""

    def __init__(self, random: np.random.Generator, kind: str, array: Array) -> None:
        function = _LIBRARY[f"random_standard_{kind}_fill{'_f' * (array.dtype == np.float32)}"]
        state, self._held = random.bit_generator.ctypes.bit_generator, (random, array)
        self.fill = functools.partial(function, state, ctypes.c_ssize_t(array.size), ctypes.c_void_p(array.ctypes.data))
        address = ctypes.cast(function, ctypes.c_void_p).value
        self.words = np.array([address, state.value, array.size, array.ctypes.data], np.int64)
        """As `draw` in `queue.cpp` reads them."""

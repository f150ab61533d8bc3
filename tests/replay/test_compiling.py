"""Numba's cache of replay's kernels."""

import numba
import numpy as np

from rltrain.replay.compiling import Recording, kernel


def negate(values):
    values[0] = -values[0]


def test_a_cached_kernel_of_another_signature_is_compiled_again(tmp_path, monkeypatch):
    """Numba numbers its files with no lock, so two jobs that start together may each write over the other's."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    first = kernel(negate)
    for dtype in (np.float32, np.int32):
        first(np.ones(1, dtype))
    of_floats, of_integers = sorted(tmp_path.glob("*/*.negate-*.nbc"))
    of_floats.write_bytes(of_integers.read_bytes())
    for hits in (0, 1):
        later, values, recording = kernel(negate), np.ones(1, np.float32), Recording()
        recording(later, values)
        recording.as_one()()
        assert (values[0], later.stats.cache_hits.total()) == (-1, hits)

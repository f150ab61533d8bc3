"""A flexible regression that takes milliseconds, and that useless variables do not harm.

It follows the forward pass of multivariate adaptive regression splines (Friedman 1991): each new term is an earlier
term times a function of one variable. It also tries the product of any two variables, since neither may matter alone.
"""

import math
from typing import NamedTuple

import numpy as np

from rltrain.utils.trees import Array

_KNOTS, _HALF_WAVES = (0.1, 0.3, 0.5, 0.7, 0.9), np.arange(2, 25, dtype=np.float32)
_PASSES, _SHORTLIST, _TERMS_PER_PASS = 8, 32, 6
_TINY = 1e-9


class Gain(NamedTuple):
    """What one term achieved, in mean squared error."""

    variable: int
    error_before: float
    decrease: float
    """The decrease on the fitted rows or on the held-out rows, whichever is less."""


class Fit:
    """A least-squares fit of a standardised target to standardised variables, which are [rows, count]."""

    def __init__(self, variables: Array, target: Array) -> None:
        self.variables, self.basis = variables.astype(np.float32), linear_basis(variables)
        linear = target - self.basis @ (self.basis.T @ target)
        search = _Search(self.variables, self.basis, np.ones((len(target), 1), np.float32), linear)
        search.run(self.variables, np.hstack([_kinks(self.variables), _waves(self.variables)]))
        self.basis, self.terms, self.residuals = (
            np.hstack([self.basis, search.directions]),
            search.terms,
            search.residuals,
        )

    def residuals_with(self, variables: Array, is_held_out: Array) -> tuple[Array, list[Gain]]:
        """Adds terms that have one of these further variables as a factor, and fits them without the held-out rows."""
        search = _Search(self.variables, self.basis, self.terms, self.residuals, is_held_out)
        search.run(plain := variables.astype(np.float32), _kinks(plain))
        return search.residuals, search.gains


class _Search:
    """Greedily adds terms to a fit whose terms span the orthonormal `basis`."""

    def __init__(
        self, variables: Array, basis: Array, terms: Array, residuals: Array, is_held_out: Array | None = None
    ) -> None:
        self._variables, self._basis, self.terms, self.residuals = variables, basis, terms, residuals
        self._weights = np.ones(len(terms)) if is_held_out is None else 1.0 - is_held_out
        self._is_judged = slice(None) if is_held_out is None else is_held_out
        self.directions = np.zeros((len(terms), 0))
        """An orthonormal basis of what the new terms add."""
        self.gains: list[Gain] = []

    def run(self, variables: Array, curves: Array) -> None:
        """Column i of `curves` is a function of variable i modulo their count."""
        factors = np.hstack([variables, curves])
        squares, count = factors**2, variables.shape[1]
        for _ in range(_PASSES):
            products = ((self.terms[:, :1], count), (self.terms, factors.shape[1]), (self._variables, count))
            shortlists = [self._shortlist(parents, factors[:, :n], squares[:, :n]) for parents, n in products]
            terms, columns = (np.concatenate(parts, axis=-1) for parts in zip(*shortlists, strict=True))
            # Somewhat above the risk inflation criterion (Foster and George 1994), which noise alone rarely passes.
            least_share = 3 * math.log(factors.shape[1] * self._variables.shape[1]) / self._weights.sum()
            if not self._add(standardised(terms.astype(np.float64)), columns % count, least_share):
                return

    def _shortlist(self, parents: Array, factors: Array, squares: Array) -> tuple[Array, Array]:
        """The products that are most correlated with the residuals, and the factor of each."""
        covariances = (parents * (self.residuals * self._weights)[:, None].astype(np.float32)).T @ factors
        scores = (covariances**2 / ((parents**2).T @ squares + 1e-3)).ravel()
        best = np.argpartition(-scores, min(_SHORTLIST, len(scores) - 1))[:_SHORTLIST]
        rows, columns = np.divmod(best, factors.shape[1])
        return parents[:, rows] * factors[:, columns], columns

    def _add(self, terms: Array, variables: Array, least_share: float) -> bool:
        """Adds the best few terms that each remove this share of the error, and returns whether there were any."""
        weights, rows, count = self._weights, self._weights.sum(), len(self.gains)
        news = terms - self._basis @ (self._basis.T @ terms)
        news -= self.directions @ (self.directions.T * weights @ news)
        for _ in range(_TERMS_PER_PASS):
            norms, error = weights @ news**2 + 1e-6, weights @ self.residuals**2 / rows
            gains = (weights * self.residuals @ news) ** 2 / norms / rows
            if gains[best := gains.argmax()] <= least_share * error + _TINY:
                break
            direction = news[:, best] / math.sqrt(norms[best])
            news -= np.outer(direction, weights * direction @ news)
            before, self.residuals = self.residuals, self.residuals - direction * (weights * direction @ self.residuals)
            self.directions = np.column_stack([self.directions, direction])
            self.terms = np.column_stack([self.terms, terms[:, best].astype(np.float32)])
            decrease = np.mean((before**2 - self.residuals**2)[self._is_judged])
            self.gains.append(Gain(int(variables[best]), error, min(gains[best], decrease)))
        return len(self.gains) > count


def _kinks(variables: Array) -> Array:
    """Each variable's distances from some of its quantiles, less their linear parts."""
    columns = variables[:, None]
    kinks = np.abs(columns - np.quantile(variables, _KNOTS, axis=0).astype(np.float32))
    curved: Array = kinks - kinks.mean(0) - columns * (kinks * columns).mean(0)
    return curved.reshape(len(variables), -1)


def _waves(variables: Array) -> Array:
    """A cosine series over each variable's range."""
    angles = np.pi * (variables - variables.min(0)) / np.maximum(np.ptp(variables, axis=0), 1)
    waves: Array = np.cos(angles[:, None] * _HALF_WAVES[:, None])
    return waves.reshape(len(variables), -1)


def standardised(columns: Array) -> Array:
    """A constant column becomes zeros."""
    centred = columns - columns[0]
    centred = centred - centred.mean(0)
    scaled: Array = centred / np.where((spread := centred.std(0)) > 0, spread, 1)
    return scaled


def linear_basis(variables: Array) -> Array:
    """Orthonormal columns that span a constant and the variables."""
    columns = np.column_stack([np.ones(len(variables)), variables])
    values, vectors = np.linalg.eigh(columns.T @ columns)
    kept = values > 1e-12 * values[-1]
    basis: Array = columns @ (vectors[:, kept] / np.sqrt(values[kept]))
    return basis

"""Fast algorithms for a short one-dimensional correlation (Toom and Cook; Winograd 1980).

Read the taps as a polynomial, and the outputs as the dual of another. Their product is fixed by its values at
span = outputs + taps - 1 points, so that many multiplications do the work of outputs × taps. More than eight real
points lose too many digits. The others are therefore conjugate pairs on the unit circle, as in a Fourier transform, at
three real multiplications a pair.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.float64]

MOST_REAL_POINTS = 8


class Algorithm(NamedTuple):
    """y = outputs.T @ ((taps @ w) * (inputs @ x)), where y[i] = Σ w[k] x[i + k].

    Each matrix has a row for each product. For a kernel with one tap fewer, drop the last product, tap and input.
    """

    inputs: Matrix
    taps: Matrix
    outputs: Matrix

    @property
    def error_growth(self) -> float:
        """How many times larger rounding errors are than in the direct sum, on random data."""
        energy = np.prod([np.square(matrix).sum(1) for matrix in self], axis=0).sum()
        return float(np.sqrt(energy / (self.outputs.shape[1] * self.taps.shape[1])))


@cache
def algorithm(outputs: int, taps: int, pairs: int) -> Algorithm:
    """The algorithm with that many pairs of complex points. It takes outputs + taps - 1 + pairs products."""
    if outputs == 1:
        return Algorithm(np.eye(taps), np.eye(taps), np.ones((taps, 1)))
    span = outputs + taps - 1
    at_taps, at_outputs = (_evaluation(length, span - 2 * pairs, pairs) for length in (taps, outputs))
    # Given two of the matrices, "output i meets tap k at input i + k alone" is a linear system for the third.
    system = np.einsum("pi,pk->ikp", at_outputs, at_taps).reshape(outputs * taps, -1)
    wanted = np.eye(span)[np.add.outer(range(outputs), range(taps)).ravel()]
    return Algorithm(np.linalg.lstsq(system, wanted)[0], at_taps, at_outputs)


def _evaluation(length: int, reals: int, pairs: int) -> Matrix:
    """The rows that evaluate a polynomial of `length` coefficients at each point, with infinity last."""
    powers = np.arange(length)
    # Even steps of angle, drawn a little towards ±1, come within a few percent of the points that a search finds.
    slopes = np.tan(np.pi * (np.arange(1, reals) / reals - 0.5))
    rows = [point**powers for point in np.sign(slopes) * np.abs(slopes) ** 0.75]
    for angle in np.pi * np.arange(1, pairs + 1) / (pairs + 1):
        rows += [np.cos(angle * powers + turn * np.pi / 3) for turn in range(3)]
    matrix = np.array([*rows, powers == length - 1], dtype=np.float64)
    return matrix / np.linalg.norm(matrix, axis=1, keepdims=True)

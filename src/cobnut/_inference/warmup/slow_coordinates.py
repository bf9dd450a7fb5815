"""Raises the variances of a diagonal metric's few slowest coordinates, such as the scale of a large hierarchy.

A tree ends when most coordinates have turned, so one whose spread is far above its variance mixes slowest. Raising that
makes it stiffer. But the step goes as (Σ frequency⁴)^-¼, so among many coordinates it hardly gets shorter.
"""

import numpy as np
from torch import Tensor

from cobnut._inference.warmup.fisher import Array, Diagonal

FEWEST_DIMENSIONS = 50  # With fewer, no variance could rise by much.

_CAPS = 24  # How many limits on slowness are tried.
_LEAST_RAISE, _MOST_RAISE = 1.25, 8  # A smaller factor is mostly noise.
_MOST_STIFFENING = 1.2  # That shortens a normal posterior's step by 4.5%.
_PLAIN_KURTOSIS, _WALL_KURTOSIS = 3.5, 6


def raised_variances(diagonal: Diagonal) -> np.ndarray:
    """A gradient with heavy tails shows a wall, as a scale near zero has. Raised, that would set the step."""
    variances = _on_host(diagonal.variances)
    raises = _affordable_raises(np.maximum(_on_host(diagonal.spreads) / variances, 1))
    slow, factors = np.flatnonzero(raises > _LEAST_RAISE), np.ones(len(variances))
    places = slow if isinstance(diagonal.places, slice) else _on_host(diagonal.places)[slow]
    gradients = _on_host(diagonal.history[:, :, 1, places]).astype(float)
    squares = np.square(gradients - gradients.mean(0))
    kurtosis = np.square(squares).mean((0, 1)) / np.square(squares.mean((0, 1)))
    trust = np.nan_to_num((_WALL_KURTOSIS - kurtosis) / (_WALL_KURTOSIS - _PLAIN_KURTOSIS)).clip(0, 1)
    factors[slow] = raises[slow] ** trust
    return np.asarray(variances * factors)


def _affordable_raises(slowness: np.ndarray) -> np.ndarray:
    """Those that bring all under one cap, as low as it may be. A slowness is also the square of a frequency."""
    raises = (slowness / np.geomspace(slowness.max(), 1, _CAPS)[:, None]).clip(1, _MOST_RAISE)
    stiffness = np.square(slowness * raises).sum(1)
    return np.asarray(raises[(stiffness <= _MOST_STIFFENING * stiffness[0]).sum() - 1])


def _on_host(array: Array) -> np.ndarray:
    return array.numpy(force=True) if isinstance(array, Tensor) else np.asarray(array)

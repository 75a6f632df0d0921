"""The exact mean of a quadratic metric, at the last iterate and at the average.

Let S_t be the sum of the averaged errors before step t. Beside X = E[xxᵀ], follow

    W = E[x Sᵀ]          W ← E[(I − αÃ)(W + E[x eᵀ])]
    q = E[Sᵀ G S]        q ← q + 2 E[eᵀ G S] + E[eᵀ G e]

for the weight G of each metric. Each feeds only the next, and W's columns move like the mean. The
mean itself, and its sum, are followed apart, so that the bias stays finite when X overflows.
"""

import functools
from typing import Any

import numpy as np
import xarray as xr

from tts_jax.theory.arguments import Recursion, run_of, steps_of
from tts_jax.theory.cascade import Cascade, Part, product
from tts_jax.theory.laws import Law
from tts_jax.theory.limits import MAX_SECONDS, seconds
from tts_jax.theory.moments import Triangles, mean_cost, mean_gain, square_cost, square_gain
from tts_jax.theory.solvers import LinearMap


def exact_mse(algorithm: Any, steps: Any, *, max_seconds: float = MAX_SECONDS) -> xr.Dataset:
    """Return the exact mean of each metric that `tts.run` records, over `step`.

    `steps` lists the steps, in any order; one number gives that step alone. Each metric, such as
    `error` or `last_error`, comes with `_bias`, its value at the mean iterate, and `_variance`,
    the rest. A value too large for float64 is `inf`.

    >>> import tts_jax as tts
    >>> lsa = tts.LSA(tts.GaussianLinear(A=1, b=4, vector_noise=2), step_size=0.5)
    >>> curve = exact_mse(lsa, [0, 1, 10**9])
    >>> curve["last_error"].values.round(6)
    array([16.      ,  5.      ,  1.333333])
    >>> float(curve["error_bias"][1]), float(curve["error_variance"][1])
    (9.0, 0.25)
    """
    steps = steps_of(steps)
    _, recursion = run_of(algorithm, max_seconds)
    with np.errstate(all="ignore"):
        return xr.Dataset(
            {name: ("step", values) for name, values in _curves(recursion, steps).items()},
            {"step": steps},
        )


def _curves(recursion: Recursion, steps: np.ndarray) -> dict[str, np.ndarray]:
    law, step_size, x = recursion.law, recursion.step_size, recursion.start
    weights = np.array([F[:, 1:].T @ F[:, 1:] for F in recursion.metrics.values()])
    terms = np.maximum(steps - recursion.burn_in, 0)[:, None] + 1.0

    # Both are planned before either is run, so that a refusal is quick.
    means = _Schedule(_mean_cascade(law, step_size), recursion, steps)
    if not law.noiseless:
        triangles = Triangles(law, bordered=True)
        squares = _Schedule(_square_cascade(triangles, step_size, weights), recursion, steps)

    u, total = means.run(np.outer(law.start, x).reshape(1, -1))
    centres = {"": (total + u[:, : law.size]) / terms, "last_": u[:, : law.size]}
    if not law.noiseless:
        X, W, q = squares.run(triangles.pack(np.multiply.outer(law.start, np.outer(x, x))[:, None]))
        last = _weigh_squares(triangles, weights, X)
        powers = {"": (q + 2 * _weigh_cross(law, weights, W) + last) / terms**2, "last_": last}

    curves = {}
    for prefix, centre in centres.items():
        for i, (name, F) in enumerate(recursion.metrics.items()):
            bias, variance = _square_norms(centre, F), np.zeros(len(steps))
            if not law.noiseless:
                variance = powers[prefix][:, i] - _square_norms(centre[:, 1:], F[:, 1:])
                variance = np.maximum(_or_infinite(variance), 0) * (steps > 0)
            curves[prefix + name] = bias + variance
            curves[f"{prefix}{name}_bias"], curves[f"{prefix}{name}_variance"] = bias, variance
    return curves


class _Schedule:
    """A cascade's way to the steps. Its later parts are sums, which start when the burn-in ends."""

    def __init__(self, cascade: Cascade, recursion: Recursion, steps: np.ndarray):
        self.cascade = cascade
        self.early = np.minimum(steps, recursion.burn_in)
        self.late = steps - self.early
        self.plans = [
            cascade.leading().plan(self.early, recursion.budget),
            cascade.plan(self.late, recursion.budget),
        ]

    def run(self, first: np.ndarray) -> list[np.ndarray]:
        (early,) = self.cascade.leading().advance([first], self.early, self.plans[0])
        sums = [np.zeros((1, part.size * part.copies)) for part in self.cascade.parts[1:]]
        start = [early[[self.early.argmax()]], *sums]
        ends = self.cascade.advance(start, self.late, self.plans[1])
        ends[0][self.late == 0] = early[self.late == 0]
        return ends


def _mean_part(law: Law, step_size: float, copies: int) -> Part:
    gain, cost = functools.partial(mean_gain, law, step_size), functools.partial(mean_cost, law)
    return Part(law.states * law.size, copies, gain, cost)


def _sums(count: int) -> Part:
    return Part(1, count, np.zeros_like, lambda _: seconds(calls=4))


def _mean_cascade(law: Law, step_size: float) -> Cascade:
    parts = [_mean_part(law, step_size, 1), _sums(law.size)]
    return Cascade(parts, {(0, 1): lambda u: u[:, : law.size]}, law.footprint // law.size)


def _square_cascade(triangles: Triangles, step_size: float, weights: np.ndarray) -> Cascade:
    law = triangles.law

    def gain(rows: np.ndarray) -> np.ndarray:
        return triangles.pack(square_gain(law, step_size, triangles.unpack(rows)))

    def carry(rows: np.ndarray) -> np.ndarray:
        columns = triangles.unpack(rows)[:, :, 1:].transpose(1, 2, 0, 3)
        columns = columns.reshape(-1, law.states * law.size)
        return (columns + mean_gain(law, step_size, columns)).reshape(len(rows), -1)

    squares = Part(triangles.size, 1, gain, functools.partial(square_cost, law))
    feeds: dict[tuple[int, int], LinearMap] = {
        (0, 1): carry,
        (0, 2): functools.partial(_weigh_squares, triangles, weights),
        (1, 2): lambda W: 2 * _weigh_cross(law, weights, W),
    }
    parts = [squares, _mean_part(law, step_size, law.size - 1), _sums(len(weights))]
    return Cascade(parts, feeds, law.footprint)


def _weigh_squares(triangles: Triangles, weights: np.ndarray, X: np.ndarray) -> np.ndarray:
    """Return E[eᵀGe] for each weight G."""
    return _weigh(weights, triangles.unpack(X[:, : triangles.width])[0, :, 1:, 1:])


def _weigh_cross(law: Law, weights: np.ndarray, W: np.ndarray) -> np.ndarray:
    """Return E[eᵀGS] for each weight G."""
    return _weigh(weights, W.reshape(len(W), law.size - 1, -1)[..., 1 : law.size])


def _weigh(weights: np.ndarray, moments: np.ndarray) -> np.ndarray:
    return product(moments.reshape(len(moments), -1), weights.reshape(len(weights), -1).T)


def _square_norms(rows: np.ndarray, F: np.ndarray) -> np.ndarray:
    return _or_infinite(np.sum(product(rows, F.T) ** 2, axis=1))


def _or_infinite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, np.inf)

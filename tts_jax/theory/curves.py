"""The exact mean of each quadratic metric, at the last iterate and at the average.

    E‖Fx‖² = ‖F E[x]‖² + tr(F Cov(x) Fᵀ)

The mean and its sum are followed apart from the second moments, so that the bias stays finite when
those overflow, and a problem without noise needs nothing more.
"""

import functools
from typing import Any

import numpy as np
import xarray as xr

from tts_jax.theory.arguments import Recursion, run_of, steps_of
from tts_jax.theory.cascade import Cascade, Part, Settled, State
from tts_jax.theory.limits import MAX_SECONDS
from tts_jax.theory.normal_modes import mode_cascade
from tts_jax.theory.powers import product
from tts_jax.theory.projection import projected
from tts_jax.theory.squares import mean_part, settled, square_cascade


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
    _, run = run_of(algorithm, max_seconds)
    with np.errstate(all="ignore"):
        curves = _curves(run, steps)
    return xr.Dataset({name: ("step", values) for name, values in curves.items()}, {"step": steps})


def _curves(run: Recursion, steps: np.ndarray) -> dict[str, np.ndarray]:
    law = run.law
    terms = np.maximum(steps - run.burn_in, 0)[:, None] + 1.0
    parts = [mean_part(law, run.step_size, 1), Part.constant(law.size)]
    totals = np.eye(parts[0].size, law.size)
    first = np.outer(law.start, run.start).reshape(1, -1)
    # Both are planned before either is run, so that a refusal is quick.
    means = _Course(Cascade(parts, {(0, 1): totals}, law.footprint // law.size), first, run, steps)
    squares = None
    if not law.noiseless:
        shrunk = mode_cascade(run) or projected(*square_cascade(run), run, steps)
        squares = _Course(*shrunk, run, steps)

    u, total = means.follow()
    centres = {"": (total + u[:, : law.size]) / terms, "last_": u[:, : law.size]}
    if squares:
        X, W, q = squares.follow(functools.partial(settled, run, u[[steps.argmax()]]))
        last = squares.cascade.feed(0, 2, X)
        raw = {"": (q + squares.cascade.feed(1, 2, W) + last) / terms**2, "last_": last}

    curves = {}
    for prefix, centre in centres.items():
        for i, (name, F) in enumerate(run.metrics.items()):
            bias, variance = _square_norms(centre, F), np.zeros(len(steps))
            if squares:
                spread = _or_infinite(raw[prefix][:, i] - _square_norms(centre[:, 1:], F[:, 1:]))
                variance = np.where(steps > 0, np.maximum(spread, 0), 0)
            curves[prefix + name] = bias + variance
            curves[f"{prefix}{name}_bias"], curves[f"{prefix}{name}_variance"] = bias, variance
    return curves


class _Course:
    """A cascade's way to the steps. Its later parts are sums, which start when the burn-in ends."""

    def __init__(self, cascade: Cascade, first: np.ndarray, run: Recursion, steps: np.ndarray):
        self.cascade, self.first, self.budget = cascade, first, run.budget
        self.early = np.minimum(steps, run.burn_in)
        self.late = steps - self.early
        cascade.plan(self.late, self.budget)
        cascade.leading().plan(self.early, self.budget)

    def follow(self, settled: Settled | None = None) -> State:
        (early,) = self.cascade.leading().advance([self.first], self.early, self.budget, settled)
        sums = [np.zeros((1, part.length)) for part in self.cascade.parts[1:]]
        start = [early[[self.early.argmax()]], *sums]
        ends = self.cascade.advance(start, self.late, self.budget, settled)
        ends[0][self.late == 0] = early[self.late == 0]
        return ends


def _square_norms(rows: np.ndarray, F: np.ndarray) -> np.ndarray:
    return _or_infinite(np.sum(product(rows, F.T) ** 2, axis=1))


def _or_infinite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, np.inf)

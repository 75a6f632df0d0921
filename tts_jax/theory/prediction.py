"""The mean of each metric of `TwoTimeScaleSGD`, predicted from its linearisation at the solution.

With y = (θ − θ*, ω − ω*), J the derivative of (h, g), and D_k = diag(α_k, β_k),

    y' = y − D_k (Jy + ξ),        Cov ξ = Γ.

The curve follows the mean and covariance of that recursion. As k grows, Cov θ → α_k V, where

    (S − I/(2α₀)) V + V (S − I/(2α₀))ᵀ = Cov(H − h_ω g_ω⁻¹ G)

for α_k = α₀/(k + k₀), and I/(2α₀) drops out for a slower decay. If 2α₀λ_s < 1, for the least real
part λ_s of an eigenvalue of S, then there is no V and the error falls as k^(−2α₀λ_s).

One effect beyond first order is kept. The critic wanders by √β_k, which biases an H that is not
linear in ω: by order β_k if it is smooth, and by order √β_k at a kink. The paper's k^(−2/3) is
the square of the second.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import xarray as xr

from tts_jax._arguments import check_instance, whole_number
from tts_jax._precision import float64_scope
from tts_jax.algorithms.two_time_scale import TwoTimeScaleSGD
from tts_jax.schedules import PowerLaw, step_size_at
from tts_jax.theory import oracles
from tts_jax.theory.arguments import steps_of
from tts_jax.theory.limits import TheoryError, UnstableError
from tts_jax.theory.linearisation import Linearisation, at_solution, is_nonzero
from tts_jax.theory.mean_fields import MeanFields
from tts_jax.theory.oracles import CHAINS, LENGTH

# The step sizes are held over stretches of at most this share of the steps so far.
STRETCH = 1 / 4
MAX_MODES = 400


class Asymptote(NamedTuple):
    """mean ≈ constant · k^slope. The constant is None where the start decides it."""

    slope: float
    constant: float | None
    cause: str


def predicted_curve(algorithm: Any, steps: Any, *, seed: int = 0) -> xr.Dataset:
    """Return the predicted mean of each metric of a `TwoTimeScaleSGD`, over `step`.

    It is a first-order prediction: close once the runs are near the solution and the step sizes
    are small, and rough before. The noise is estimated from samples drawn with `seed`.

    >>> import tts_jax as tts
    >>> steps = tts.PowerLaw(4, 1, 23), tts.PowerLaw(8, 2 / 3, 23)
    >>> curve = predicted_curve(tts.TwoTimeScaleSGD(tts.catalog.strongly_convex(), *steps), [10**6])
    >>> print(f"{curve['error'].item():.0e}")
    3e-04
    """
    check_instance("algorithm", algorithm, TwoTimeScaleSGD, "tts.tune(problem, steps=10**6)")
    steps, seed = steps_of(steps), whole_number("seed", seed, 0)
    require_plain(algorithm)
    with float64_scope():
        model = at_solution(MeanFields(algorithm.problem, seed))
        return Prediction(algorithm, model).curves(steps)


def require_plain(algorithm: TwoTimeScaleSGD) -> None:
    if type(algorithm) is not TwoTimeScaleSGD or algorithm.average or algorithm.optimizer:
        raise TheoryError(
            "the prediction covers TwoTimeScaleSGD itself, without `average` or an `optimizer`"
        )


def power_law(step_size: Any) -> tuple[float, float] | None:
    """Return the scale and exponent of a number or a `PowerLaw`."""
    if type(step_size) is PowerLaw:
        return float(np.asarray(step_size.scale)), float(np.asarray(step_size.exponent))
    return None if callable(step_size) else (float(step_size), 0.0)


class Prediction:
    """Works in the coordinates of the non-null modes, θ's first. Use it in `float64_scope`."""

    def __init__(self, algorithm: TwoTimeScaleSGD, model: Linearisation):
        require_plain(algorithm)
        self.algorithm, self.model, slow, fast = algorithm, model, model.slow, model.fast
        if min(slow.slowest, model.critic_rate) <= 0:
            raise UnstableError("the solution does not attract the mean steps; see tts.diagnose")
        self.size = len(slow.values)
        if (modes := self.size + len(fast.values)) > MAX_MODES:
            raise TheoryError(f"θ and ω have {modes:,} modes; a prediction covers {MAX_MODES}")
        _, self.drift, self.basis, self.coordinates = model.joint
        self.noise = self.coordinates @ model.noise @ self.coordinates.T
        self._metrics_at_solution = self._metrics(np.zeros((1, len(self.drift))))[0]

    def curves(self, steps: np.ndarray) -> xr.Dataset:
        """Interpolate the course, on log-log axes."""
        points = []
        for point in self.course():
            points.append(point)
            if point[0] >= steps.max():
                break
        knots, values = map(np.array, zip(*points, strict=True))
        curves = {}
        with np.errstate(all="ignore"):
            for name, column in zip(self.model.fields.metric_names, values.T, strict=True):
                x = np.log1p(steps), np.log1p(knots)
                curve = np.exp(np.interp(*x, np.log(column)))
                curve = np.where(np.isnan(curve), np.interp(*x, column), curve)
                curve = np.where(np.isfinite(curve), curve, np.nan)
                curves[name] = "step", curve, {"long_name": "predicted"}
        return xr.Dataset(curves, {"step": steps})

    def course(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield a step and the mean of every metric there, about twice an octave, for ever."""
        starts = (self.model.fields.starts - self.model.point) @ self.coordinates.T
        mean, covariance = starts.mean(0), np.atleast_2d(np.cov(starts, rowvar=False))
        warmup = 0 if self.algorithm.warmup is None else int(np.asarray(self.algorithm.warmup))
        k, due = 0, 0.0
        while True:
            # The error is least at the middle of a stretch, so that is where it is read.
            length = 2 ** int(math.log2(max(STRETCH * min(k, 4 * abs(k - warmup) + 4), 1)))
            halves = min(length, 2)
            move, push, noise = self._stretch(k + (length - 1) / 2, length // halves, k >= warmup)
            for half in range(halves):
                if k >= due and half == halves - 1:
                    yield k, self._expected(mean, covariance)
                    due = 1.3 * k + 1
                with np.errstate(all="ignore"):
                    mean, covariance = move @ mean + push, move @ covariance @ move.T + noise
                k += length // halves

    def asymptote(self, metric: str) -> Asymptote:
        """Return the term of a metric that outlasts the others."""
        laws = power_law(self.algorithm.alpha), power_law(self.algorithm.beta)
        if laws[0] is None or laws[1] is None or not 0 < laws[1][1] < laws[0][1] <= 1:
            raise TheoryError(
                "a slope is predicted for PowerLaw steps with exponents 0 < b < a ≤ 1"
            )
        (alpha, a), (beta, b), model = laws[0], laws[1], self.model
        column = model.fields.metric_names.index(metric)
        if floor := self._floor[column]:
            raise TheoryError(f"{metric!r} tends to {floor:.6g}; subtract that to see a rate")
        S, lift = model.slow.matrix, self._lift()
        exponent, identity = 2 * alpha * model.slow.slowest if a == 1 else math.inf, np.eye(len(S))
        elimination = model.slow.coordinates @ model.elimination
        noise = elimination @ model.noise @ elimination.T
        if exponent > 1:
            V = _lyapunov(S - (a == 1) * identity / (2 * alpha), noise)
            terms = [(-a, alpha * lift @ V @ lift.T, "the noise in θ")]
        else:
            V = _lyapunov(S, noise) if noise.any() else identity
            terms = [(-exponent, alpha * lift @ V @ lift.T, "the start")]
        terms.append((-b, beta * self._critic_covariance, "the noise in ω"))
        bias, order = self._bias
        if order:
            shifted = S - (a == 1) * order * b / alpha * identity
            if np.linalg.eigvals(shifted).real.min() > 0:
                shift = lift @ np.linalg.solve(shifted, bias[: self.size]) * beta**order
                terms.append((-2 * order * b, np.outer(shift, shift), "the bias from ω's noise"))
        for slope, moment, cause in sorted(terms, key=lambda term: -term[0]):
            # Go further out until the metric is as good as quadratic.
            for scale in 1e6**slope * 16.0 ** -np.arange(12):
                near, nearer = (self._spread(x * moment)[column] for x in (scale, scale / 4))
                if near == 0:
                    break
                if 3.96 * nearer < near < 4.04 * nearer:
                    constant = None if cause == "the start" else float(near / scale)
                    return Asymptote(slope, constant, cause)
            else:
                break
        raise TheoryError(f"{metric!r} is not a quadratic error that noise keeps above zero")

    @functools.cached_property
    def _floor(self) -> np.ndarray:
        """The metrics at the solution, with 0 where the error of finding it could explain them."""
        fields = self.model.fields
        samples = 1e14 if fields.exact else fields.effort * CHAINS * LENGTH / 50
        inverse = np.linalg.inv(self.drift)
        doubt = np.abs(self._spread(inverse @ self.noise @ inverse.T / samples)) + 1e-20
        return np.where(np.abs(self._metrics_at_solution) > doubt, self._metrics_at_solution, 0)

    @functools.cached_property
    def _critic_covariance(self) -> np.ndarray:
        """The covariance of y at a fixed θ, over β."""
        fast = slice(self.size, None)
        return np.pad(_lyapunov(self.drift[fast, fast], self.noise[fast, fast]), (self.size, 0))

    @functools.cached_property
    def _bias(self) -> tuple[np.ndarray, float]:
        """Return c and p such that the critic's noise adds c β^p to the drift of θ.

        Errors of three sizes are compared with each other, as a sampled ω* may just miss a kink.
        """
        model, fields, none = self.model, self.model.fields, (np.zeros(len(self.drift)), 0)
        if not self._critic_covariance.any():
            return none
        root, gains = self.basis @ _root(self._critic_covariance), []
        beta = 1e-3 / model.fast.fastest
        for chunk in model.chains.chunks(8 * fields.effort):
            errors = math.sqrt(beta) * fields.rng.normal(size=(CHAINS, root.shape[1])) @ root.T
            above, below = (
                np.array([model.chains.means(model.point + x * errors, [chunk]) for x in sizes])
                for sizes in ((1, 2, 4), (-1, -2, -4))
            )
            gains.append(np.diff(above + below, axis=0) / 2 @ model.elimination.T)
            # Where the oracles are linear in ω, only rounding is left.
            if np.abs(gains[0]).max() <= 1e-7 * np.abs((above - below)[..., : fields.slow]).max():
                return none
        near, far = np.hstack(gains)
        if not is_nonzero(far):
            return none
        order = 1 if np.linalg.norm(far.mean(0)) > 3 * np.linalg.norm(near.mean(0)) else 0.5
        bias = model.slow.coordinates @ far.mean(0) / ((16 * beta) ** order - (4 * beta) ** order)
        return np.pad(bias, (0, len(self.drift) - self.size)), order

    def _lift(self) -> np.ndarray:
        """Return the map from θ's coordinates to y, for a critic that keeps up."""
        model = self.model
        return self.coordinates @ np.vstack([model.slow.basis, model.tracking @ model.slow.basis])

    @np.errstate(all="ignore")
    def _stretch(self, k: float, count: int, moves_theta: bool) -> tuple[np.ndarray, ...]:
        """Return M, m and Q such that `count` steps, a power of two, take y to My + m + N(0, Q)."""
        alpha, beta = (
            float(step_size_at(x, k)) for x in (self.algorithm.alpha, self.algorithm.beta)
        )
        (bias, order), gain = self._bias, self.model.gain(alpha * moves_theta, beta)
        # M is held as M − I, which small steps would lose to rounding.
        change, push, noise = (
            -gain @ self.drift,
            -gain @ bias * beta**order,
            gain @ self.noise @ gain.T,
        )
        identity = np.eye(len(bias))
        for _ in range(count.bit_length() - 1):
            move = identity + change
            push, noise = push + move @ push, noise + move @ noise @ move.T
            change = change + move @ change
        return identity + change, push, noise

    @np.errstate(all="ignore")
    def _expected(self, mean: np.ndarray, covariance: np.ndarray) -> np.ndarray:
        if not np.isfinite(covariance).all():
            return np.full(len(self._floor), np.inf)
        shifted, above, below = self._metrics(np.outer([1, 1e-3, -1e-3], mean))
        # An error is flat at the solution, so a slope there is only the error of finding it.
        tilt = np.where(self._floor == 0, (above - below) / 2e-3, 0)
        return self._floor + shifted - tilt - self._metrics_at_solution + self._spread(covariance)

    @np.errstate(all="ignore")
    def _spread(self, covariance: np.ndarray) -> np.ndarray:
        """Return what a covariance adds to the mean of each metric; exact if it is quadratic."""
        axes = _root(covariance).T
        return (self._metrics(np.vstack([axes, -axes])) - self._metrics_at_solution).sum(0) / 2

    def _metrics(self, offsets: np.ndarray) -> np.ndarray:
        """Return a row of metrics for each y. Calls have one size, and so one compilation."""
        fields, points = self.model.fields, self.model.point + offsets @ self.basis.T
        rows = []
        for batch in np.resize(points, (-(-len(points) // 8), 8, points.shape[1])):
            values = fields.call(oracles.metrics, batch)
            rows.append([np.asarray(values[name], float).ravel() for name in fields.metric_names])
        return np.hstack(rows).T[: len(points)]


def _lyapunov(matrix: np.ndarray, noise: np.ndarray) -> np.ndarray:
    return scipy.linalg.solve_continuous_lyapunov(matrix, noise)


def _root(covariance: np.ndarray) -> np.ndarray:
    """Return R with RRᵀ = covariance, whatever the units, and with no column of mere rounding."""
    units = np.sqrt(np.abs(covariance.diagonal()))
    scales = np.where(units > 0, units, 1)
    values, vectors = np.linalg.eigh(covariance / np.outer(scales, scales))
    kept = values >= 1e-12 * values[-1]
    return units[:, None] * vectors[:, kept] * np.sqrt(np.abs(values[kept]))

"""The mean fields to first order, around a θ and its critic ω*(θ).

With subscripts for derivatives, a critic that keeps up with θ leaves the slow system

    S = h_θ − h_ω g_ω⁻¹ g_θ,        driven by the noise of H − h_ω g_ω⁻¹ G.

Both g_ω and S may have null directions, such as a constant added to every logit. No mean step
moves along those, so each inverse is taken on the span of the other modes.
"""

import contextlib
import functools
import math
from typing import Any, NamedTuple

import numpy as np
import scipy  # it imports `optimize` on first use

from tts_jax.theory import oracles
from tts_jax.theory.limits import TheoryError
from tts_jax.theory.mean_fields import Chains, MeanFields, require

# The most entries of ω, and of θ, whose derivatives are taken: if exact, and if sampled.
MAX_FAST, MAX_SLOW = {True: 1024, False: 512}, {True: 512, False: 128}
# An eigenvalue is null below this share of the largest.
NULL = 1e-11
# The chance of calling a mean of zero non-zero.
FALSE_ALARM = 1e-7
MAX_NEWTON_STEPS = 30


class Modes(NamedTuple):
    """A matrix on the span of its non-null modes: it maps `basis` to `basis @ matrix`."""

    values: np.ndarray
    matrix: np.ndarray
    basis: np.ndarray
    coordinates: np.ndarray  # a left inverse of `basis`

    @classmethod
    def of(cls, matrix: np.ndarray) -> "Modes":
        if not np.isfinite(matrix).all():
            raise TheoryError("the derivative of the problem's gradient or residual is not finite")
        if not matrix.any():
            return cls(np.zeros(0), matrix[:0, :0], matrix[:, :0], matrix[:0])
        balanced, (units, _) = scipy.linalg.matrix_balance(matrix, permute=False, separate=True)
        floor = NULL * np.linalg.norm(balanced)
        form, vectors, rank = scipy.linalg.schur(balanced, sort=lambda x, y: np.hypot(x, y) > floor)
        form, vectors = form[:rank, :rank], vectors[:, :rank]
        return cls(np.linalg.eigvals(form), form, units[:, None] * vectors, vectors.T / units)

    @property
    def slowest(self) -> float:
        """The least real part of an eigenvalue, or 0 if all are null."""
        return float(self.values.real.min()) if len(self.values) else 0.0

    @property
    def fastest(self) -> float:
        return float(np.abs(self.values).max(initial=0))

    def solve(self, right: np.ndarray) -> np.ndarray:
        return self.basis @ np.linalg.solve(self.matrix, self.coordinates @ right)

    def flow(self, field: np.ndarray, time: float) -> np.ndarray:
        """Return an implicit step along a field, for `time` over the fastest rate.

        A long one is Newton's step, except that it moves away from an unstable root.
        """
        shift = self.fastest / time - 2 * min(self.slowest, 0)
        return self._replace(matrix=self.matrix + shift * np.eye(len(self.matrix))).solve(field)


class Linearisation:
    """The model at the θ of a point. Each part is worked out when it is first read."""

    def __init__(self, fields: MeanFields, guess: np.ndarray):
        self.fields, self.theta, self._guess = fields, guess[: fields.slow], guess
        self._last: Any = None, None  # a point, and its sampled derivatives in ω

    @functools.cached_property
    def chains(self) -> Chains:
        return Chains(self.fields, self._guess)

    @functools.cached_property
    def point(self) -> np.ndarray:
        """(θ, ω*(θ)). For a sampled g, that is an unstable root only if no stable one is found."""
        if self.fields.exact:
            return np.asarray(self.fields.call(oracles.exact_point, self._guess)[0])
        tolerance = 1e-7 * np.linalg.norm(self._residual(self._guess))
        root = self._by_newton(tolerance)
        if self._critic_modes(root).slowest >= 0:
            return root
        return root if (reached := self._by_flow(tolerance)) is None else reached

    @functools.cached_property
    def by_omega(self) -> np.ndarray:
        """h_ω above g_ω."""
        return self.by_omega_estimates.mean(0)

    @functools.cached_property
    def by_omega_estimates(self) -> np.ndarray:
        """The same from each chunk of samples, or once if it is exact."""
        return self._by_omega_at(self.point)

    @functools.cached_property
    def by_theta(self) -> np.ndarray:
        """h_θ above g_θ.

        θ also moves the law of the samples, which no derivative of a discrete draw shows. So
        sampled ones are central differences, between chains that share their draws.
        """
        fields = self.fields
        require("θ", fields.slow, MAX_SLOW[fields.exact])
        if fields.exact:
            return np.asarray(fields.call(oracles.exact_slopes, self.point, True))
        return np.transpose(
            [self._difference(axis) for axis in np.eye(fields.slow, len(self.point))]
        )

    @functools.cached_property
    def fast(self) -> Modes:
        """The modes of g_ω."""
        return Modes.of(self.by_omega[self.fields.slow :])

    @property
    def critic_rate(self) -> float:
        """The rate of ω's slowest mode. It is inf if there is none, as in plain SGD."""
        return self.fast.slowest if len(self.fast.values) else math.inf

    @functools.cached_property
    def elimination(self) -> np.ndarray:
        """The matrix that takes (H, G) to H − h_ω g_ω⁻¹ G."""
        slow = self.fields.slow
        inverse = self.fast.solve(np.eye(self.fields.fast))
        return np.hstack([np.eye(slow), -self.by_omega[:slow] @ inverse])

    @functools.cached_property
    def drift(self) -> np.ndarray:
        """S."""
        by_theta = self.by_theta  # first, as its size limit is the lower
        return self.elimination @ by_theta

    @functools.cached_property
    def slow(self) -> Modes:
        """The modes of S."""
        return Modes.of(self.drift)

    @functools.cached_property
    def tracking(self) -> np.ndarray:
        """dω*/dθ."""
        return -self.fast.solve(self.by_theta[self.fields.slow :])

    @functools.cached_property
    def noise(self) -> np.ndarray:
        """Γ, the long-run covariance of (H, G)."""
        return self.chains.long_run_covariance(self.point, 16 * self.fields.effort)

    @functools.cached_property
    def joint(self) -> Modes:
        """J, the derivative of (h, g), in the coordinates of S's modes and then g_ω's.

        Its `values` are theirs, which are J's own in the limit of separate time scales.
        """
        slow, fast = self.slow, self.fast
        basis = scipy.linalg.block_diag(slow.basis, fast.basis)
        coordinates = scipy.linalg.block_diag(slow.coordinates, fast.coordinates)
        matrix = coordinates @ np.hstack([self.by_theta, self.by_omega]) @ basis
        return Modes(np.hstack([slow.values, fast.values]), matrix, basis, coordinates)

    def gain(self, alpha: float, beta: float) -> np.ndarray:
        """Return the D for which one step moves the joint coordinates by −D (H, G)."""
        size, J = len(self.slow.values), self.joint.matrix
        gain = np.diag(np.where(np.arange(len(J)) < size, alpha, beta))
        gain[size:, :size] = -alpha * beta * J[size:, :size]  # G sees the new θ
        return gain

    def growth(self, alpha: float, beta: float) -> float:
        """Return the largest |1 − λ|² − 1 over the eigenvalues of DJ. It is negative if stable."""
        values = np.linalg.eigvals(self.gain(alpha, beta) @ self.joint.matrix)
        return float(np.max(np.abs(values) ** 2 - 2 * values.real) - 1e-13 * np.abs(values).max())

    def estimates(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return independent estimates of h and of g at ω*(θ), or one row each if they are exact.

        Both are corrected for the error in ω*, so g keeps only what no change of ω can cancel.
        """
        fields, point, slow = self.fields, self.point, self.fields.slow
        if fields.exact:
            means = np.asarray(fields.call(oracles.exact_point, point)[1])[None]
            return means[:, :slow], means[:, slow:]
        chains = self.chains
        if count > fields.effort:
            residual = chains.means(point, chains.chunks(count // 4)).mean(0)[slow:]
            point = point - np.pad(self.fast.solve(residual), (slow, 0))
        means = chains.means(point, chains.chunks(count))
        means -= (self.by_omega @ self.fast.solve(means[:, slow:].T)).T
        return means[:, :slow], means[:, slow:]

    @functools.cached_property
    def _samples(self) -> list[object]:
        return list(self.chains.chunks(self.fields.effort))

    def _residual(self, point: np.ndarray) -> np.ndarray:
        return self.chains.means(point, self._samples).mean(0)[self.fields.slow :]

    def _critic_modes(self, point: np.ndarray) -> Modes:
        return Modes.of(self._by_omega_at(point).mean(0)[self.fields.slow :])

    def _by_newton(self, tolerance: Any) -> np.ndarray:
        point, residual = self._guess, self._residual(self._guess)
        for _ in range(MAX_NEWTON_STEPS):
            if (size := np.linalg.norm(residual)) <= tolerance:
                break
            step = np.pad(self._critic_modes(point).solve(residual), (self.fields.slow, 0))
            for share in 0.25 ** np.arange(6):
                residual = self._residual(point - share * step)
                if np.linalg.norm(residual) < (1 - share / 10) * size:
                    point = point - share * step
                    break
            else:
                break
        return point

    def _by_flow(self, tolerance: Any) -> np.ndarray | None:
        """Return the root that dω/dt = −g leads to, if there is one."""
        point, slowest = self._guess, np.inf
        with contextlib.suppress(TheoryError):
            for i in range(MAX_NEWTON_STEPS):
                modes, residual = self._critic_modes(point), self._residual(point)
                if modes.slowest > 0 and np.linalg.norm(residual) <= tolerance:
                    return point
                if math.isclose(modes.slowest, slowest) and slowest < 0:  # g is linear in ω
                    break
                point = point - np.pad(modes.flow(residual, 2**i), (self.fields.slow, 0))
                slowest = modes.slowest
        return None

    def _difference(self, axis: np.ndarray) -> np.ndarray:
        fields, slow = self.fields, self.fields.slow
        reach = np.abs(self.theta - fields.start[:slow]).max()
        width = 0.1 * (reach or np.abs(self.theta).max() or 1)
        while not all(fields.allows(self.point + side * width * axis) for side in (-4, 4)):
            if (width := width / 2) < 1e-100:
                raise TheoryError("θ is on the edge of the problem's domain")
        sides = {
            side: list(self.chains.chunks(fields.effort, self.point + side * axis))
            for side in (width, -width)
        }

        def along(direction: np.ndarray) -> np.ndarray:
            means = (self.chains.means(self.point + x * direction, sides[x]) / x for x in sides)
            return np.add(*means).mean(0) / 2

        # The difference is taken with ω following θ, as H may have a kink at ω*(θ).
        following = -self.fast.solve(along(axis)[slow:])
        return along(axis + np.pad(following, (slow, 0))) - self.by_omega @ following

    def _by_omega_at(self, point: np.ndarray) -> np.ndarray:
        fields = self.fields
        require("ω", fields.fast, MAX_FAST[fields.exact])
        if fields.exact:
            return np.asarray(fields.call(oracles.exact_slopes, point, False))[None]
        if point is not self._last[0]:
            slopes = [fields.call(oracles.sampled_slopes, point, x) for x in self._samples]
            self._last = point, np.array(slopes)
        return self._last[1]


def is_nonzero(estimates: np.ndarray) -> bool:
    """Test independent estimates of a vector: the mean's square against a matching χ² law."""
    mean, count = estimates.mean(0), len(estimates)
    if count == 1 or (estimates == estimates[0]).all():
        return bool(mean.any())
    variances = np.linalg.svd(estimates - mean, compute_uv=False) ** 2 / (count * (count - 1))
    shares = variances / variances.sum()
    freedom = 1 / (shares @ shares)
    limit = scipy.special.fdtri(freedom, freedom * (count - 1), 1 - FALSE_ALARM)
    # The matching law's tail is too thin when one direction has much of the variance.
    return bool(mean @ mean > variances.sum() * max(limit, 1 + 36 * shares[0]))


def at_solution(fields: MeanFields) -> Linearisation:
    """Linearise at `optimum`, or at the minimiser of `objective`, or else at a root of h."""
    if fields.optimum is not None:
        return Linearisation(fields, fields.optimum)
    if getattr(fields.problem, "structure", None) == "non-convex":
        raise TheoryError("the objective is non-convex, with no known minimiser")
    require("θ", fields.slow, MAX_SLOW[fields.exact])
    if hasattr(fields.problem, "objective"):
        return Linearisation(fields, _minimiser(fields))
    try:
        return _root(fields)
    except np.linalg.LinAlgError:
        raise TheoryError(
            "the mean of H has no regular root; give the problem an `optimum`"
        ) from None


def _minimiser(fields: MeanFields) -> np.ndarray:
    theta = fields.start[: fields.slow]
    steepest = np.abs(fields.objective(theta)[1]).max()
    with np.errstate(all="ignore"):
        found = scipy.optimize.minimize(fields.objective, theta, jac=True, tol=1e-9 * steepest)
    if not np.abs(found.jac).max() <= 1e-4 * steepest or not np.isfinite(found.fun):
        raise TheoryError("no minimiser of the objective was found; give the problem an `optimum`")
    return fields.with_theta(fields.start, found.x)


def _root(fields: MeanFields) -> Linearisation:
    """Follow dθ/dt = −h by implicit steps, which lengthen into Newton's."""
    model, time = Linearisation(fields, fields.start), 1.0
    first = np.linalg.norm(model.estimates(fields.effort)[0].mean(0))
    for _ in range(MAX_NEWTON_STEPS):
        estimates = model.estimates(fields.effort)[0]
        h, slow = estimates.mean(0), model.slow
        if not slow.fastest:
            break
        arrived = not is_nonzero(estimates) or np.linalg.norm(h) <= 1e-9 * first
        step = slow.flow(h, math.inf if arrived and slow.slowest > 0 else time)
        while not fields.allows(fields.with_theta(model.point, model.theta - 2 * step)):
            step /= 2
        model, time = Linearisation(fields, model.point - np.pad(step, (0, fields.fast))), 3 * time
        if arrived:
            return model
    raise TheoryError("no root of the mean of H was found; give the problem an `optimum`")

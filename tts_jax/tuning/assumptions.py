"""The assumptions of Zeng, Doan and Romberg, checked at the start and at the solution.

Each check is local: it can refute an assumption, but not prove it for every θ.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import scipy.linalg

from tts_jax.theory import oracles
from tts_jax.theory.limits import TheoryError
from tts_jax.theory.linearisation import Linearisation, Modes, at_solution, is_nonzero
from tts_jax.theory.mean_fields import MeanFields
from tts_jax.tuning.report import ALARM, NOTE, OK, WARNING, Check

# The chunks of samples behind a test of a mean: two million samples, and fewer for a wide state.
TEST_CHUNKS, TEST_ENTRIES = 256, 2**14
# A mean this small, against the size of the field at the start, counts as zero.
NEGLIGIBLE = 2e-3


class Assumptions:
    """Each check raises `TheoryError` where it cannot be made. Use it in `float64_scope`."""

    def __init__(self, fields: MeanFields):
        self.fields, self.start = fields, Linearisation(fields, fields.start)
        self._count = int(np.clip(TEST_ENTRIES // len(fields.start), 16, TEST_CHUNKS))
        self._estimates = functools.cache(lambda model: model.estimates(self._count))
        self._models, self._failure = [self.start], TheoryError()
        try:
            self._models.append(at_solution(fields))
        except TheoryError as error:
            self._failure = error

    @property
    def solution(self) -> Linearisation:
        if len(self._models) == 1:
            raise self._failure
        return self._models[1]

    def critic_stability(self) -> Check:
        slow = self.fields.slow
        model = min(self._models, key=lambda model: model.critic_rate)
        if not self.fields.fast:
            raise TheoryError("ω is empty")
        estimates = model.by_omega_estimates[:, slow:]
        return stability(estimates, model.fast, "g_ω", self.fields.exact, self._flips(estimates))

    def monotonicity(self) -> Check:
        slow, exact = self.fields.slow, self.fields.exact
        checks = (monotonicity(x.by_omega[slow:], x.fast, "g_ω", exact) for x in self._models)
        return min(checks, key=lambda check: check.values["least"])

    def fixed_point(self) -> Check:
        fields, start, chains = self.fields, self.start, self.start.chains
        if fields.exact or not hasattr(fields.problem, "exact_critic"):
            estimates, where = (
                self._estimates(start)[1],
                "at its root" if fields.exact else "at best",
            )
        else:
            point = np.asarray(fields.call(oracles.critic_point, start.point))
            estimates = chains.means(point, chains.chunks(self._count))[:, fields.slow :]
            where = "at the problem's exact_critic"
        size = np.linalg.norm(estimates.mean(0))
        text, values = f"the mean of G {where} has norm {size:.2g}", {"residual": float(size)}
        if size > NEGLIGIBLE * self._sizes[1] and is_nonzero(estimates):
            return Check(
                ALARM, f"{text}, which is not zero; check `residual`", fields.exact, values
            )
        return Check(OK, text + ", within its noise" * (not fields.exact), fields.exact, values)

    def gradient(self) -> Check:
        """Compare h(θ₀, ω*(θ₀)) with ∇f(θ₀)."""
        fields = self.fields
        gradient, estimates = (
            self.fields.objective(self.start.theta)[1],
            self._estimates(self.start)[0],
        )
        if not (length := np.linalg.norm(gradient)):
            raise TheoryError("the gradient of the objective is zero at the start")
        along = estimates @ gradient / length**2
        across = estimates - np.outer(along, gradient)
        scale, off = along.mean(), np.linalg.norm(across.mean(0)) / length
        angle = np.degrees(np.arctan2(off, scale))
        result = functools.partial(
            Check, exact=fields.exact, values={"scale": scale, "angle": angle}
        )
        natural = getattr(fields.problem, "natural_gradient", False)
        if natural and fields.exact:
            return result(OK, f"h is a preconditioned gradient, {angle:.0f}° from ∇f")
        if not is_nonzero(along[:, None]) or abs(scale) < 1e-12 * off:
            if not is_nonzero(along[:, None] - 1):
                raise TheoryError("the noise of H hides a gradient as small as ∇f at the start")
            return result(ALARM, "h has no part along ∇f at the start, where ∇f is not zero")
        if scale < 0:
            cause = (
                "its sign is flipped, so negate `gradient`" if angle > 120 else "check `gradient`"
            )
            return result(ALARM, f"H climbs the objective, {angle:.0f}° from ∇f: {cause}")
        if off <= NEGLIGIBLE * scale or not is_nonzero(across):
            return result(OK, f"h is {scale:.3g} times ∇f")
        if natural:
            return result(OK, f"h is a preconditioned gradient, {angle:.0f}° from ∇f")
        return result(
            WARNING,
            f"h descends, but is not the gradient: it is off by {off / scale:.1%}. The law of the "
            "samples or the critic's approximation may be the cause; if H is preconditioned on "
            "purpose, set natural_gradient = True on the class",
        )

    def stationarity(self) -> Check:
        fields = self.fields
        if fields.optimum is None and not hasattr(fields.problem, "objective"):
            raise TheoryError("the problem has no `objective` or `optimum`")
        estimates = self._estimates(self.solution)[0]
        size, first = (
            np.linalg.norm(x.mean(0)) for x in (estimates, self._estimates(self.start)[0])
        )
        text, values = f"h at the minimiser has norm {size:.2g}", {"norm": float(size)}
        if size > NEGLIGIBLE * max(float(first), 1e-4 * self._sizes[0]) and is_nonzero(estimates):
            cause = "so θ settles elsewhere; check H, G and the law of the samples"
            return Check(ALARM, f"{text}, which is not zero, {cause}", fields.exact, values)
        return Check(OK, text + ", within its noise" * (not fields.exact), fields.exact, values)

    def actor_stability(self) -> Check:
        model, exact = self.solution, self.fields.exact
        slow, flipped = model.slow, []
        # Differences of samples are too rough to trust the sign of a much smaller eigenvalue.
        doubt = 0 if exact else 0.05 * slow.fastest
        if not exact and len(slow.values) and slow.values.real.max() < doubt:
            flipped = ["the sign of H is flipped, so negate `gradient`"]
        return stability(model.drift[None], slow, "S", exact, iter(flipped), doubt)

    def convexity(self) -> Check:
        """Take the Hessian of f at θ*, and the PL ratio on the way there from θ₀."""
        model = self.solution
        best, offset = self.fields.objective(model.theta)[0], self.start.theta - model.theta
        width = 1e-5 * (np.abs(offset).max() or np.abs(model.theta).max() or 1)
        if not model.slow.fastest:
            raise TheoryError("θ has no mode that moves")
        basis = scipy.linalg.orth(model.slow.basis).T
        above, below = (
            np.array([self.fields.objective(model.theta + x * axis)[1] for axis in basis])
            for x in (width, -width)
        )
        hessian = (above - below) @ basis.T / (2 * width)
        if not np.isfinite(hessian).all():
            raise TheoryError("the objective is not smooth at the solution")
        least, most = np.linalg.eigvalsh(hessian + hessian.T)[[0, -1]] / 2
        path = (self.fields.objective(model.theta + x * offset) for x in np.linspace(0.1, 1, 10))
        ratios = [g @ g / (2 * (f - best)) for f, g in path if best < f < np.inf]
        values = {"least": least, "largest": most, "pl": min([max(least, 0), *ratios])}
        text = (
            f"the Hessian of f at the solution has eigenvalues from {least:.3g} to {most:.3g}, and "
            f"the PL constant is at most {values['pl']:.3g}"
        )
        return Check(NOTE, text, True, values)

    def lipschitz(self) -> Check:
        model, fields = self._models[-1], self.fields
        arguments = model.point, model.chains.x, fields.key
        try:
            norms = fields.call(oracles.sample_norms, *arguments)
        except ValueError as error:  # such as a `while` loop, which has no transpose
            raise TheoryError("the oracles have no reverse-mode derivative") from error
        of_h, of_g = np.max(norms, axis=1)
        text = f"up to {of_h:.3g} for H and {of_g:.3g} for G, on {oracles.CHAINS} samples"
        values = {"H": of_h, "G": of_g}
        with contextlib.suppress(TheoryError):
            values["critic"] = np.linalg.norm(self.solution.tracking, 2)
            text += f"; {values['critic']:.3g} for ω*(θ)"
        return Check(NOTE, text, False, values)

    def mixing(self) -> Check:
        chains = max((model.chains for model in self._models), key=lambda chains: chains.memory)
        values = {"steps": chains.memory}
        if chains.mixed:
            return Check(OK, f"the samples' correlation time is {chains.memory:.2g}", False, values)
        text = (
            f"the samples' correlation time is {chains.memory:,.0f} steps or more, so they mix "
            "slowly or never, and the sampled checks are unreliable"
        )
        return Check(WARNING, text, False, values)

    @functools.cached_property
    def _sizes(self) -> tuple[float, float]:
        """The root mean squares of a chain's means of H and of G, at the start."""
        chains = self.start.chains
        parts = np.hsplit(chains.means(self.fields.start, chains.chunks(1)), [self.fields.slow])
        of_h, of_g = (float(np.sqrt(np.sum(part**2) / len(part))) for part in parts)
        return of_h, of_g

    def _flips(self, estimates: np.ndarray) -> Iterator[str]:
        """Name the parts of G whose negation makes the critic stable."""
        matrix, first = estimates.mean(0), 0
        parts: dict[str, Any] = {"G": slice(None)}
        for path, leaf in jax.tree.leaves_with_path(self.fields.omega_shapes):
            parts.setdefault(
                "G" + jax.tree_util.keystr(path), slice(first, first := first + leaf.size)
            )
        backward = np.flatnonzero(matrix.diagonal() < 0)
        parts[f"G's entries {np.array2string(backward, threshold=8)}"] = backward
        for name, rows in parts.items():
            flipped = matrix.copy()
            flipped[rows] *= -1
            if Modes.of(flipped).slowest > 0:
                yield f"the sign of {name} is flipped: ω moves by −βG, so negate that in `residual`"


def stability(
    estimates: np.ndarray,
    modes: Modes,
    name: str,
    exact: bool,
    causes: Iterator[str],
    doubt: float = 0,
) -> Check:
    """Judge a matrix by its eigenvalues, given independent estimates and their mean's modes."""
    null = len(estimates[0]) - len(modes.values)
    values = {"slowest": modes.slowest, "fastest": modes.fastest, "null": null}
    result = functools.partial(Check, exact=exact, values=values)
    if not len(modes.values):
        return result(WARNING, f"{name} is zero, so nothing pulls towards a solution")
    text = f"the eigenvalues of {name} have real parts from {modes.slowest:.3g}"
    if modes.slowest > 0:
        return result(
            OK, f"{text} and sizes up to {modes.fastest:.3g}" + f"; null ones: {null}" * bool(null)
        )
    if len(estimates) > 1:
        roots, vectors = np.linalg.eig(modes.matrix)
        left, right = np.linalg.pinv(vectors)[i := roots.real.argmin()], vectors[:, i]
        doubt = 3 * np.std((left @ modes.coordinates @ estimates @ modes.basis @ right).real)
    if -modes.slowest < doubt:
        return result(WARNING, f"{text}, which the samples cannot tell from zero")
    cause = "" if exact else next(causes, "")
    return result(ALARM, f"{text}, so no step size is stable" + f"; {cause}" * bool(cause))


def monotonicity(matrix: np.ndarray, modes: Modes, name: str, exact: bool) -> Check:
    if not len(modes.values):
        raise TheoryError(f"{name} is zero")
    basis = np.linalg.qr(modes.basis)[0]
    least = np.linalg.eigvalsh(basis.T @ (matrix + matrix.T) @ basis)[0] / 2
    verdict = (
        "is strongly monotone" if least > 0 else "is not monotone, which stability does not need"
    )
    text = f"{name} {verdict}: its symmetric part has the least eigenvalue {least:.3g}"
    return Check(NOTE, text, exact, {"least": least})

"""`diagnose`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from tts_jax._arguments import whole_number
from tts_jax._precision import float64_scope
from tts_jax.algorithms.base import Algorithm
from tts_jax.algorithms.lsa import LSA
from tts_jax.algorithms.richardson_romberg import RichardsonRomberg
from tts_jax.algorithms.two_time_scale import TwoTimeScaleSGD
from tts_jax.engine.options import MAX_STEPS
from tts_jax.problems.base import TwoTimeScaleProblem
from tts_jax.schedules import step_size_at
from tts_jax.theory.arguments import read_model
from tts_jax.theory.limits import TheoryError
from tts_jax.theory.linearisation import Modes
from tts_jax.theory.mean_fields import MeanFields
from tts_jax.theory.prediction import Asymptote
from tts_jax.tuning import horizon, linear
from tts_jax.tuning.assumptions import Assumptions, monotonicity, stability
from tts_jax.tuning.compilation import compiled
from tts_jax.tuning.pilots import MAX_SEED, Pilots, rounded
from tts_jax.tuning.report import ALARM, OK, SKIPPED, WARNING, Check, Diagnosis

Checks = dict[str, Callable[[], Check]]
Forecast = Callable[[horizon.Trial], tuple[Asymptote, float]]


def diagnose(
    algorithm: Algorithm,
    steps: int | float | None = None,
    *,
    metric: str | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Diagnosis:
    """Check an algorithm's problem and step sizes numerically, and predict its rate.

    Args:
        algorithm: a `TwoTimeScaleSGD`, `NestedLoop`, `LSA` or `RichardsonRomberg`.
        steps: the length of the study, for a warning if it is too short to show the rate.
        metric: the one to predict. By default it is `gap` or `error`, or else the first.
        seed: selects the draws behind the sampled estimates.
        progress: whether the trial runs show a bar, as in `run`.

    >>> import tts_jax as tts
    >>> diagnose(tts.LSA(tts.catalog.baird(method="td"), step_size=0.01), steps=100).alarms
    ['stability']
    """
    if not isinstance(algorithm, TwoTimeScaleSGD | LSA | RichardsonRomberg):
        raise TypeError(
            f"algorithm is {type(algorithm).__name__}; it must be a TwoTimeScaleSGD, NestedLoop, "
            "LSA or RichardsonRomberg, such as tts.tune(problem, steps=10**6)"
        )
    steps = None if steps is None else whole_number("steps", steps, 1, MAX_STEPS)
    seed, metric = whole_number("seed", seed, 0, MAX_SEED), linear.metric_of(algorithm, metric)
    two = isinstance(algorithm, TwoTimeScaleSGD)
    with float64_scope():
        checks, forecast = (_two_time_scale if two else _linear)(algorithm, steps, seed)
        found = {name: _attempt(check) for name, check in checks.items()}
    predictable = two and found["separation"].status != SKIPPED
    trial = horizon.Trial(algorithm, steps, Pilots(metric, seed, progress), curve=predictable)
    report = Diagnosis(found | {"trial runs": trial.check()}, metric, steps)
    try:
        if not report.ok:
            raise TheoryError("there is no rate to predict while there are alarms")
        with float64_scope():
            asymptote, needed = forecast(trial)
    except TheoryError as error:
        report.checks["rate"] = Check(SKIPPED, str(error))
        return report
    (slope, constant, _), needed = asymptote, rounded(needed)
    report.checks["rate"] = horizon.verdict(asymptote, needed, metric, steps, exact=not two)
    return dataclasses.replace(report, slope=slope, constant=constant, min_steps=needed)


def _attempt(check: Callable[[], Check]) -> Check:
    try:
        return check()
    except (TheoryError, np.linalg.LinAlgError) as error:
        return Check(SKIPPED, str(error))


def _two_time_scale(sgd: Any, steps: int | None, seed: int) -> tuple[Checks, Forecast]:
    facts = Assumptions(MeanFields(sgd.problem, seed, compiler=compiled))
    checks = {
        "critic stability": facts.critic_stability,
        "monotonicity": facts.monotonicity,
        "fixed point": facts.fixed_point,
        "gradient": facts.gradient,
        "stationarity": facts.stationarity,
        "actor stability": facts.actor_stability,
        "convexity": facts.convexity,
        "Lipschitz": facts.lipschitz,
        "mixing": facts.mixing,
        "separation": lambda: horizon.separation(sgd, facts.solution, steps),
    }
    return checks, lambda trial: horizon.of_two_time_scale(sgd, facts.solution, trial)


class _AsCritic(TwoTimeScaleProblem):
    """A linear recursion as the critic of a θ that stays at its optimum, so that g_ω is A."""

    lsa: LSA
    optimum = 0.0

    def init(self, key: Array) -> tuple[float, Array, PyTree]:
        state = self.lsa.init(key)
        return 0.0, state.theta, state.x

    def gradient(self, theta: Array, omega: Array, x: PyTree) -> Array:
        return theta

    def residual(self, theta: Array, omega: Array, x: PyTree) -> Any:
        return -self.lsa.problem.direction(omega, x)

    def sample(self, key: Array, x: PyTree, theta: Array) -> PyTree:
        return self.lsa.draw(key, x)

    def metrics(self, theta: Array, omega: Array) -> dict[str, Array]:
        return {"size": jnp.sum(omega**2)}


def _linear(algorithm: Any, steps: int | None, seed: int) -> tuple[Checks, Forecast]:
    lsa = getattr(algorithm, "lsa", algorithm)

    @functools.cache
    def sampled() -> Assumptions:
        return Assumptions(MeanFields(_AsCritic(lsa), seed, compiler=compiled))

    @functools.cache
    def mean_matrix() -> tuple[np.ndarray, Modes, bool]:
        """Return estimates of A, the modes of their mean, and whether it is exact."""
        try:
            A = read_model(algorithm, linear.THRESHOLD_SECONDS).law.A
        except TheoryError:
            return sampled().start.by_omega_estimates[:, 1:], sampled().start.fast, False
        return A[None], Modes.of(A), True

    def is_stable() -> Check:
        estimates, modes, exact = mean_matrix()
        flipped = ["its sign is flipped: `direction` must be b − Aθ"] * bool(
            all(modes.values.real < 0)
        )
        return stability(estimates, modes, "A", exact, iter(flipped))

    def is_monotone() -> Check:
        estimates, modes, exact = mean_matrix()
        return monotonicity(estimates.mean(0), modes, "A", exact)

    def lipschitz() -> Check:
        check = sampled().lipschitz()
        size = check.values["G"]
        return dataclasses.replace(check, text=f"‖A_t‖ is up to {size:.3g}", values={"A": size})

    def step_size() -> Check:
        try:
            limit, exact = linear.threshold(algorithm, seed)
        except ValueError as error:
            raise TheoryError("no stable step size was found") from error
        sizes = [float(step_size_at(lsa.step_size, k)) for k in horizon.study_steps(steps)]
        peak, last = max(sizes), sizes[-1]
        status = ALARM if last >= limit else WARNING if max(peak, 2 * last) >= limit else OK
        text = f"it {'rises to' if peak > sizes[0] else 'is'} {peak:.3g}"
        text += f", falling to {last:.3g}" * (last < peak)
        text += f", and the error's mean square is bounded only below {limit:.3g}"
        if status == WARNING and peak < limit:
            text += "; so close to that, rare runs carry the mean"
        return Check(status, text, exact, {"step_size": last, "threshold": limit})

    checks = {
        "stability": is_stable,
        "monotonicity": is_monotone,
        "Lipschitz": lipschitz,
        "mixing": lambda: sampled().mixing(),
        "step size": step_size,
    }
    return checks, lambda trial: horizon.of_linear(algorithm, trial.metric)

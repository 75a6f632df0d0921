"""`tune`."""

from typing import Any

from tts_jax._arguments import check_instance, one_of, shaped, whole_number
from tts_jax._warn import warn
from tts_jax.algorithms.lsa import LSA
from tts_jax.algorithms.two_time_scale import TwoTimeScaleSGD
from tts_jax.engine.options import MAX_STEPS
from tts_jax.problems.base import LinearProblem, Problem, TwoTimeScaleProblem
from tts_jax.theory.finite_time import EXPONENTS
from tts_jax.tuning import linear
from tts_jax.tuning.pilots import MAX_SEED, Pilots
from tts_jax.tuning.two_time_scale import Tuner, survey


class HorizonWarning(UserWarning):
    """The study will end before its asymptotic rate shows."""


def tune(
    problem: Problem,
    steps: int | float,
    *,
    structure: str | None = None,
    exponents: tuple[float, float] | None = None,
    metric: str | None = None,
    initial: Any = None,
    pilots: int = 640,
    seed: int = 0,
    progress: bool | None = None,
) -> TwoTimeScaleSGD | LSA:
    """Return an algorithm whose step sizes make a metric small after `steps` samples.

    A two-time-scale problem gets a `TwoTimeScaleSGD` with two `PowerLaw`s and a warm-up. A linear
    one gets an `LSA` with a constant step size and a burn-in.

    Args:
        structure: "strongly convex", "PL" or "non-convex", which selects the exponents. By default
            it is the problem's `structure`, or else inferred from its curvature at the solution.
        exponents: (a, b), of α and of β, in place of those.
        metric: the one to make small. By default it is `gap` or `error`, or else the first.
        initial: θ₀, for a linear problem.
        pilots: the most runs of `steps` samples that the search may take. With 0 there are only
            short ones.
        seed: selects the pilots' draws.
        progress: whether the pilots show bars, as in `run`.

    >>> import tts_jax as tts
    >>> lsa = tune(tts.GaussianLinear(A=1, b=1, matrix_noise=2), steps=10_000)
    >>> bool(lsa.step_size < tts.theory.max_step_size(lsa))
    True
    """
    steps, seed = (
        whole_number("steps", steps, 1, MAX_STEPS),
        whole_number("seed", seed, 0, MAX_SEED),
    )
    runs = whole_number("pilots", pilots, 0)
    if check_options(problem, structure, exponents, initial):
        return linear.choose(problem, steps, initial, metric, runs, seed, progress)
    structure = structure or getattr(problem, "structure", None)
    exponents = None if exponents is None else _exponents(exponents)

    facts = survey(problem, structure, metric, seed)
    tuner = Tuner(problem, steps, facts, exponents, Pilots(facts.guide, seed, progress))
    setting = tuner.choose(runs)
    if tuner.is_hurried(setting):
        warn(
            f"steps is {steps:,}, too few for this problem's slowest mode: the step sizes suit "
            "that horizon, but its slope is not the asymptotic one; raise steps to measure a rate",
            HorizonWarning,
        )
    return tuner.algorithm(setting)


def check_options(problem: Any, structure: Any, exponents: Any, initial: Any) -> bool:
    """Refuse options that do not suit the problem, and tell whether it gets an `LSA`."""
    check_instance("problem", problem, Problem, "tts.LQR(...)")
    if _is_linear(problem):
        if structure is not None or exponents is not None:
            raise ValueError(
                "structure and exponents are for two time scales, and this problem gets LSA's "
                "constant step; leave them out"
            )
        return True
    if initial is not None:
        raise ValueError("initial is for linear problems; this one takes its start from its init")
    if (structure := structure or getattr(problem, "structure", None)) is not None:
        one_of("structure", structure, EXPONENTS)
    if exponents is not None:
        _exponents(exponents)
    return False


def _is_linear(problem: Problem) -> bool:
    """A problem of both kinds is run on two time scales, unless it refuses."""
    if not isinstance(problem, TwoTimeScaleProblem):
        return True
    try:
        problem.check_two_time_scale()
    except ValueError:
        if not isinstance(problem, LinearProblem):
            raise
        return True
    return False


def _exponents(exponents: Any) -> tuple[float, float]:
    a, b = shaped("exponents", exponents, (2,), "those of α and of β").tolist()
    if not 0 <= b <= a <= 1:
        raise ValueError(f"exponents is ({a:g}, {b:g}); it must be (a, b) with 0 ≤ b ≤ a ≤ 1")
    return a, b

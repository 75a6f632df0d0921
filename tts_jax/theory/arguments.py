"""Read what users pass to the theory: an algorithm, or a problem and a step size."""

from typing import Any, NamedTuple, cast

import numpy as np

from tts_jax._arguments import magnitude, real_array, whole_number
from tts_jax.algorithms.base import Algorithm
from tts_jax.algorithms.lsa import LSA
from tts_jax.algorithms.richardson_romberg import RichardsonRomberg
from tts_jax.problems.base import Problem
from tts_jax.schedules import PowerLaw
from tts_jax.theory.laws import Law, Stacked
from tts_jax.theory.limits import Budget, TheoryError
from tts_jax.theory.models import Model, Request, model_of

# Each algorithm runs copies of LSA at multiples of its step size, and reports a weighted sum.
_COPIES: dict[type, dict[float, float]] = {LSA: {1: 1}, RichardsonRomberg: {1: 2, 2: -1}}


class Setting(NamedTuple):
    """A model with a step size, and the weight of each copy by its multiple of that size."""

    model: Model
    step_size: float
    copies: dict[float, float]

    @property
    def law(self) -> Law:
        base = self.model.law
        return base if len(self.copies) == 1 else Stacked(base, tuple(self.copies))

    @property
    def readout(self) -> np.ndarray:
        """The matrix that takes the error of the law's recursion to θ − θ*."""
        return np.kron(list(self.copies.values()), self.model.readout)


class Recursion(NamedTuple):
    """A run of x = (1, e) from `start`. Each metric is ‖Fx‖², for its F in `metrics`."""

    law: Law
    step_size: float
    start: np.ndarray
    burn_in: int
    metrics: dict[str, np.ndarray]
    budget: Budget


def read_model(subject: Any, max_seconds: float, long_run: bool = True) -> Model:
    """Return the model of a problem, or of an algorithm's problem."""
    lsa = _lsa_of(subject)
    if lsa is None:
        return model_of(subject, Request(max_seconds))
    return model_of(lsa.problem, Request(max_seconds, real_array("initial", lsa.initial), long_run))


def copies_of(subject: Any) -> dict[float, float]:
    return _COPIES.get(type(subject), _COPIES[LSA])


def setting_of(
    subject: Any,
    step_size: Any,
    max_seconds: float,
    default: float | None = None,
    long_run: bool = True,
) -> Setting:
    """Read a problem or an algorithm. `step_size`, if given, replaces the algorithm's."""
    lsa = _lsa_of(subject)
    if step_size is None:
        step_size = default if lsa is None else lsa.step_size
    if step_size is None:
        raise TypeError("step_size is missing; pass it, or pass tts.LSA(problem, step_size)")
    if type(step_size) is PowerLaw and step_size.exponent == 0:
        step_size = step_size.scale
    if callable(step_size):
        raise TheoryError(
            f"step_size is the schedule {step_size!r:.60}; the theory needs a constant step size"
        )
    step_size = float(magnitude("step_size", step_size))
    return Setting(read_model(subject, max_seconds, long_run), step_size, copies_of(subject))


def run_of(algorithm: Any, max_seconds: float) -> tuple[Setting, Recursion]:
    lsa = _lsa_of(algorithm) if isinstance(algorithm, Algorithm) else None
    if lsa is None:
        raise TypeError(
            f"algorithm is {type(algorithm).__name__}; it must be an algorithm, such as "
            "tts.LSA(problem, step_size)"
        )
    setting = setting_of(algorithm, None, max_seconds, long_run=False)
    model = setting.model
    offset = real_array("initial", lsa.initial) - model.optimum
    error = model.readout.T @ offset
    # θ − θ* as a function of x. Its constant is the part of the offset that no step can move.
    whole = np.column_stack([offset - model.readout @ error, setting.readout])
    extended = np.vstack([np.eye(1, whole.shape[1]), whole])
    metrics = {"error": whole} | {name: F @ extended for name, F in model.factors.items()}
    start = np.append(1, np.tile(error, len(setting.copies)))
    burn_in = whole_number("burn_in", lsa.burn_in, 0)
    return setting, Recursion(setting.law, setting.step_size, start, burn_in, metrics, model.budget)


def _lsa_of(subject: Any) -> LSA | None:
    """Return the `LSA` that holds an algorithm's arguments, or None for a problem."""
    if isinstance(subject, Problem):
        return None
    if not isinstance(subject, Algorithm):
        found = subject.__name__ if isinstance(subject, type) else type(subject).__name__
        raise TypeError(
            f"problem is {'the class ' * isinstance(subject, type)}{found}; it must be a linear "
            "problem, such as tts.GaussianLinear(...), or an algorithm, such as tts.LSA(...)"
        )
    if type(subject) not in _COPIES:
        names = " and ".join(kind.__name__ for kind in _COPIES)
        raise TheoryError(
            f"the theory does not cover {type(subject).__name__}; it covers {names}, whose step "
            "size is one constant"
        )
    return cast(LSA, getattr(subject, "lsa", subject))


def steps_of(steps: Any) -> np.ndarray:
    if np.ndim(steps) > 1 or np.size(steps) == 0:
        raise ValueError(f"steps has shape {np.shape(steps)}; it must be a list of step numbers")
    listed = steps if isinstance(steps, list | tuple) else np.ravel(steps)
    return np.array([whole_number("steps", step, 0) for step in listed], np.int64)

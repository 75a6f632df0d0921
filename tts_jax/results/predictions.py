"""What the theory says of each setting of a study, worked out when first asked for.

Answers are columns with a row for each setting of the flattened grid, and NaN where there is
none. The columns are all that a file keeps; the algorithms are needed only to fill them.
"""

import math
import pickle
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import numpy as np
import xarray as xr

from tts_jax import theory
from tts_jax._contents import digest
from tts_jax.algorithms.base import Algorithm
from tts_jax.algorithms.batch_means import BatchMeans
from tts_jax.algorithms.halving import HalvingLSA
from tts_jax.algorithms.lsa import LSA
from tts_jax.algorithms.richardson_romberg import RichardsonRomberg
from tts_jax.algorithms.two_time_scale import TwoTimeScaleSGD
from tts_jax.problems.finite_linear import FiniteLinear
from tts_jax.problems.gaussian_linear import GaussianLinear
from tts_jax.problems.least_squares import LeastSquares
from tts_jax.results import labels
from tts_jax.results.final import Leaves
from tts_jax.schedules import PowerLaw
from tts_jax.theory.stationary import bias_if_stable

# The theory's nominal seconds for each task, which the settings share equally.
MAX_SECONDS = 3.0
# What even the smallest problem costs: for a call, and for each step of a curve.
CALL_SECONDS, STEP_SECONDS = 0.004, 1e-4

THRESHOLD, BIAS, CURVES, BOUND = "stability_threshold", "squared_bias", "curves", "error_bound"
TASKS = THRESHOLD, BIAS, CURVES, BOUND  # the bias needs the threshold first
# Columns that describe the algorithm. For `HalvingLSA` the step size is the median of its runs'
# last ones; for the others, HALVES_FROM is 0.
FACTS = STEP_SIZE, BURN_IN, HALVES_FROM, BATCHES = "step size", "burn-in", "halves from", "batches"

# Curves for two time scales are estimates, so their columns have this before the metric's name.
# One takes a compilation, which the default cap does not admit.
PREDICTED, PREDICTION_SECONDS = "predicted", 5.0

UNASKED = (
    "the algorithm is not a linear one, or the file was saved without theory; a prediction for "
    f"TwoTimeScaleSGD needs max_seconds={PREDICTION_SECONDS:g} for each setting"
)

Columns = dict[str, np.ndarray]


def refusal(task: str) -> str:
    """Return the name of the column that says why a task has no answer."""
    return f"why no {task}"


class Predictions:
    def __init__(self, algorithms: Sequence[Algorithm | None], steps: np.ndarray, columns: Columns):
        self.algorithms, self.steps, self.columns = algorithms, steps, columns
        self._granted = dict.fromkeys(TASKS, -1.0)

    @classmethod
    def of(cls, algorithms: Sequence[Algorithm], steps: np.ndarray, final: Leaves) -> Self:
        if not any(map(_recursion, algorithms)):
            return cls(algorithms, steps, {})
        tuned = final.get((("key", "step_size"),), np.empty(0)).reshape(len(algorithms), -1)
        facts = np.transpose(list(map(_facts, algorithms, tuned)))
        return cls(algorithms, steps, dict(zip(FACTS, facts, strict=True)))

    @classmethod
    def stored(cls, data: xr.Dataset, columns: Columns) -> Self:
        return cls([None] * math.prod(data["diverged"].shape[:-1]), data["step"].values, columns)

    def take(self, rows: np.ndarray) -> Self:
        columns = {name: column[rows] for name, column in self.columns.items()}
        return type(self)([self.algorithms[row] for row in rows], self.steps, columns)

    def column(self, name: str, *shape: int) -> np.ndarray:
        if name in self.columns:
            return self.columns[name]
        return np.full((len(self.algorithms), *shape), np.nan)

    def curves(self, name: str, steps: np.ndarray) -> np.ndarray | None:
        """Return a column of curves at some of the recorded steps, if there is one."""
        if self.column(name).ndim == 1:
            return None
        return self.columns[name][:, np.searchsorted(self.steps, steps)]

    def refusals(self, task: str) -> np.ndarray:
        return self.columns.get(refusal(task), np.broadcast_to("", len(self.algorithms)))

    def too_dear(self, task: str) -> np.ndarray:
        """Tell which rows a higher `max_seconds` might answer."""
        return np.array(["max_seconds" in text for text in self.refusals(task)])

    def as_dataset(self, grid: xr.DataArray) -> xr.Dataset:
        """Lay the answers out over the axes of an array, and `step`."""
        refusals = [
            "\n".join(f"{task}: {text}" for task, text in zip(TASKS, row, strict=True) if text)
            or UNASKED * (math.isnan(threshold) and not predicted)
            for threshold, predicted, *row in zip(
                self.column(THRESHOLD), self._predicted(), *map(self.refusals, TASKS), strict=True
            )
        ]
        hidden = {*FACTS, *map(refusal, TASKS)}
        columns = {name: x for name, x in self.columns.items() if name not in hidden}
        columns |= {name: self.column(name) for name in (THRESHOLD, BIAS)}
        over = grid, grid.expand_dims(step=self.steps, axis=-1)
        variables = {
            name: over[x.ndim - 1].copy(data=x.reshape(over[x.ndim - 1].shape).copy())
            for name, x in (columns | {"refusals": np.array(refusals)}).items()
        }
        answers = labels.dataset(variables).assign_coords(step=self.steps)
        for name in variables:
            if name.startswith(f"{PREDICTED} "):
                answers[name].attrs["long_name"] = PREDICTED
        return answers

    def work_out(self, *tasks: str, max_seconds: float = MAX_SECONDS) -> None:
        """Fill the rows that these tasks have not answered, unless as much time has been tried."""
        for task in tasks:
            if self.columns and max_seconds > self._granted[task]:
                self._fill(task, max_seconds)
                self._granted[task] = max_seconds
        if CURVES in tasks and max_seconds >= PREDICTION_SECONDS:
            self._predict(max_seconds)

    def _predicted(self) -> np.ndarray:
        found = [x for name, x in self.columns.items() if name.startswith(f"{PREDICTED} ")]
        return np.isfinite(np.hstack([self.column(PREDICTED, 1), *found])).any(axis=1)

    def _predict(self, max_seconds: float) -> None:
        gaps = np.flatnonzero(~self._predicted() & (self.refusals(CURVES) == "")).tolist()
        rows = [i for i in gaps if isinstance(self.algorithms[i], TwoTimeScaleSGD)]
        for row in rows if len(rows) * PREDICTION_SECONDS <= max_seconds else []:
            try:
                curves = theory.predicted_curve(self.algorithms[row], self.steps)
            except (theory.TheoryError, np.linalg.LinAlgError) as error:
                self._store([row], {refusal(CURVES): str(error)})
            else:
                self._store([row], {f"{PREDICTED} {name}": x.values for name, x in curves.items()})

    def _fill(self, task: str, max_seconds: float) -> None:
        known = self.column("error" if task == CURVES else task).reshape(len(self.algorithms), -1)
        gaps: list[int] = np.flatnonzero(np.isnan(known[:, 0])).tolist()
        rows = [i for i in gaps if _recursion(self.algorithms[i])]
        if task == BIAS:
            rows = self._settle_plain_biases(rows)
        batches = self._by_problem(rows) if task == THRESHOLD else [[i] for i in rows]
        least = CALL_SECONDS + STEP_SECONDS * len(self.steps) * (task in (CURVES, BOUND))
        for batch in batches:
            answer: dict[str, Any] = {
                refusal(task): f"{len(batches):,} settings × {len(self.steps):,} recorded steps "
                f"are too many for max_seconds={max_seconds:g}; raise it, or use sel"
            }
            if (share := max_seconds / len(batches)) >= least:
                answer = _ask(task, self._subject(task, batch[0]), self.steps, share)
                if share < max_seconds and "max_seconds" in answer[refusal(task)]:
                    answer[refusal(task)] += f" ({len(batches):,} settings share max_seconds)"
            self._store(batch, answer)

    def _settle_plain_biases(self, rows: list[int]) -> list[int]:
        """Store the answers that need no solve, and return the rows left, which are stable."""
        step_sizes, thresholds, left = self.column(STEP_SIZE), self.column(THRESHOLD), []
        for row in rows:
            if not _is_markov(_lsa(self.algorithms[row]).problem):
                self._store([row], {BIAS: 0.0})
            elif step_sizes[row] < thresholds[row]:
                left.append(row)
            elif np.isnan(step_sizes[row]):
                self._store([row], {refusal(BIAS): "the theory needs a constant step size"})
            else:
                why = self.refusals(THRESHOLD)[row] or "the step size is past the threshold"
                self._store([row], {refusal(BIAS): why})
        return left

    def _subject(self, task: str, row: int) -> Any:
        """Return what to ask about. `HalvingLSA` has the long run of the `LSA` that it ends as."""
        recursion = _recursion(self.algorithms[row])
        if isinstance(recursion, HalvingLSA) and task in (THRESHOLD, BIAS):
            step_size = self.columns[STEP_SIZE][row]
            return eqx.tree_at(lambda lsa: lsa.step_size, recursion.lsa, step_size)
        return recursion

    def _store(self, rows: list[int], answer: dict[str, Any]) -> None:
        for name, value in answer.items():
            if name not in self.columns:
                blank = np.array("", object) if isinstance(value, str) else np.nan
                self.columns[name] = np.full((len(self.algorithms), *np.shape(value)), blank)
            self.columns[name][rows] = value

    def _by_problem(self, rows: Iterable[int]) -> list[list[int]]:
        """Group the settings that share a threshold."""

        def kind(leaf: Any) -> Hashable:
            return (leaf.shape, digest(leaf)) if isinstance(leaf, np.ndarray) else id(leaf)

        groups: dict[Hashable, list[int]] = {}
        for row in rows:
            lsa = _lsa(self.algorithms[row])
            leaves, treedef = jax.tree.flatten((lsa.problem, lsa.initial))
            key = type(_recursion(self.algorithms[row])), treedef, *map(kind, leaves)
            groups.setdefault(key, []).append(row)
        return list(groups.values())

    def __reduce__(self) -> Any:
        """Leave out algorithms that hold a local class or a lambda, as a file does."""
        try:
            return _unpickle, (pickle.dumps(self.algorithms), self.steps, self.columns)
        except (pickle.PicklingError, AttributeError, TypeError):
            self.work_out(*TASKS)
            return type(self), ([None] * len(self.algorithms), self.steps, self.columns)


def _unpickle(algorithms: bytes, steps: np.ndarray, columns: Columns) -> Predictions:
    return Predictions(pickle.loads(algorithms), steps, columns)


def _recursion(algorithm: Any) -> Any:
    """Return the linear algorithm that moves θ, or None."""
    inner = algorithm.algorithm if isinstance(algorithm, BatchMeans) else algorithm
    return inner if isinstance(inner, LSA | HalvingLSA | RichardsonRomberg) else None


def _lsa(algorithm: Any) -> LSA:
    return getattr(algorithm, "lsa", algorithm)


def _facts(algorithm: Any, last_step_sizes: np.ndarray) -> tuple[float, ...]:
    if not (recursion := _recursion(algorithm)):
        return np.nan, 0, 0, 0
    lsa: Any = _lsa(algorithm)
    step_size = lsa.step_size
    if type(step_size) is PowerLaw and step_size.exponent == 0:
        step_size = step_size.scale
    batches = algorithm.batches if isinstance(algorithm, BatchMeans) else 0
    constant = np.nan if callable(step_size) else float(step_size)
    if not isinstance(recursion, HalvingLSA):
        return constant, float(lsa.burn_in), 0, batches
    median = np.quantile(np.fmin(last_step_sizes, constant), 0.5, method="lower")
    return float(median), float(lsa.burn_in), constant, batches


def _is_markov(problem: Any) -> bool:
    """Tell whether samples may depend on each other, without the cost of a model."""
    if isinstance(problem, FiniteLinear):
        return problem.transitions is not None
    independent = isinstance(problem, GaussianLinear | LeastSquares)
    return not independent and getattr(problem, "sampling", None) != "iid"


def _threshold(algorithm: Any, steps: np.ndarray, seconds: float) -> dict[str, Any]:
    try:
        return {THRESHOLD: theory.max_step_size(algorithm, max_seconds=seconds)}
    except theory.UnstableError as error:
        return {THRESHOLD: 0.0, refusal(THRESHOLD): str(error)}


def _bias(algorithm: Any, steps: np.ndarray, seconds: float) -> dict[str, Any]:
    return {BIAS: np.sum(bias_if_stable(algorithm, seconds) ** 2)}


def _curves(algorithm: Any, steps: np.ndarray, seconds: float) -> dict[str, Any]:
    curves = theory.exact_mse(algorithm, steps, max_seconds=seconds)
    return {str(name): curve.values for name, curve in curves.items()}


def _bound(algorithm: Any, steps: np.ndarray, seconds: float) -> dict[str, Any]:
    return {BOUND: theory.mse_bound(algorithm, steps, max_seconds=seconds).values}


_SOLVERS: dict[str, Callable[[Any, np.ndarray, float], dict[str, Any]]] = {
    THRESHOLD: _threshold,
    BIAS: _bias,
    CURVES: _curves,
    BOUND: _bound,
}


@np.errstate(all="ignore")
def _ask(task: str, algorithm: Any, steps: np.ndarray, seconds: float) -> dict[str, Any]:
    try:
        return {refusal(task): ""} | _SOLVERS[task](algorithm, steps, seconds)
    except (theory.TheoryError, np.linalg.LinAlgError) as error:
        return {refusal(task): str(error)}

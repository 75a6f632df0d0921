"""LSA that halves its step size whenever a test finds it unstable (Lakshminarayanan, Szepesvári).

The paper's test, `NormTest`, fires when the norm of the average grows. But a norm also grows on
the way from θ₀ = 0 to θ*, at any step size, and a blown-up average keeps growing after the step
has become stable. Either way the halving does not stop.

`ProbeTest` watches a probe (see `probe`) that takes steps of 4α, and sums its growth:

    S ← max(0, S + g − 1),        halve when S > 2 + log n, n steps after the last halving

Under a stable step the highest S grows only as log n. The factor 4 covers what one path cannot
show of the mean square, and lets the test fire before θ itself has grown.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from tts_jax._arguments import flag, one_of
from tts_jax.algorithms import probe
from tts_jax.algorithms.averaging import Averager
from tts_jax.algorithms.base import Algorithm
from tts_jax.algorithms.lsa import LSA, LSAState
from tts_jax.problems.base import LinearProblem
from tts_jax.schedules import as_step_size


class Verdict(NamedTuple):
    watch: PyTree  # the test's own state
    halve: Array
    spoiled: Array  # θ may have blown up


class ProbeTest(eqx.Module):
    """Its state is the probe, S, the sum of g − 1 at α itself, and n."""

    margin: ArrayLike = 4.0

    def start(self, run: LSAState) -> PyTree:
        return probe.first_direction(run.theta.shape), *[jnp.zeros(())] * 3

    def __call__(self, watch: PyTree, lsa: LSA, run: LSAState, step_size: Array) -> Verdict:
        vector, growth, own_growth, age = watch
        image, trial = probe.times_matrix(lsa.problem, run.x, vector), self.margin * step_size
        growth = jnp.maximum(growth + probe.excess_growth(vector, image, trial), 0)
        own_growth += probe.excess_growth(vector, image, step_size)
        halve = growth > 2 + jnp.log((age + 1).astype(jnp.float32))
        # Another mode may lead at the new step size. But a wholly new probe would repeat the
        # transient growth of a non-normal A after every halving.
        vector = probe.pushed(vector, image, trial, jnp.where(halve, 1e-3, probe.NUDGE))
        sums = (jnp.where(halve, 0, x) for x in (growth, own_growth, age + 1))
        return Verdict((vector, *sums), halve, own_growth > 0)

    def restarted(self, watch: PyTree) -> PyTree:
        return watch


class NormTest(eqx.Module):
    """Fire if ‖θ̂‖ grew by over `ratio` in any of the last `windows` stretches of `period` steps.

    The defaults are the paper's c, k and T. Its state is the recent norms, oldest first.
    """

    ratio: ArrayLike = 1.025
    windows: int = eqx.field(default=2, static=True)
    period: int = eqx.field(default=5, static=True)

    def start(self, run: LSAState) -> PyTree:
        return jnp.full(self.windows * self.period + 1, _length(run.average))

    def __call__(self, watch: PyTree, lsa: LSA, run: LSAState, step_size: Array) -> Verdict:
        norms = jnp.append(watch[1:], _length(run.average))
        ends = norms[:: self.period]
        halve = (norms[0] >= 0) & jnp.any(ends[1:] > self.ratio * ends[:-1])
        return Verdict(norms, halve, halve)

    def restarted(self, watch: PyTree) -> PyTree:
        """Mark the norms as unknown, so that the test waits until it has new ones."""
        return jnp.full_like(watch, -1)


TESTS = {"probe": ProbeTest, "norm": NormTest}


class HalvingState(NamedTuple):
    run: LSAState
    step_size: Array
    restarted_at: Array  # the number of steps taken by the last restart, as a float
    halved_at: Array  # and by the last three halvings, the latest last
    watch: PyTree


class HalvingLSA(Algorithm):
    """`LSA` that tunes its step size as it runs, down from `max_step_size`.

    It has the metrics of `LSA` and `step_size`. `final` also keeps `step_size`, `restarted_at`
    and `halved_at`, the steps of the last three halvings. `tts.run` warns if the step size
    collapses or does not settle.

    Args:
        test: "probe", or "norm" for the paper's test, which depends on the origin.
        restart: whether a halving starts θ and the average afresh. The probe spares a run whose
            own step size was contracting. `test="norm", restart=False` is Algorithm 1 as printed.
        initial, burn_in: as for `LSA`. The burn-in counts from the last restart.

    >>> import tts_jax as tts
    >>> problem = tts.GaussianLinear(A=100, b=1)  # stable below 0.02
    >>> tts.run(HalvingLSA(problem, 1.0), steps=1000, seeds=1).final["step_size"]
    array([0.00390625])
    """

    lsa: LSA  # its step size is the first one
    test: ProbeTest | NormTest
    restart: bool = eqx.field(static=True)

    def __init__(
        self,
        problem: LinearProblem,
        max_step_size: ArrayLike,
        *,
        test: str = "probe",
        restart: bool = True,
        initial: Any = None,
        burn_in: int = 0,
    ):
        if callable(max_step_size):
            raise TypeError("max_step_size is a schedule; it must be one number, to halve from")
        first = as_step_size("max_step_size", max_step_size)
        if isinstance(first, np.ndarray) and not first:
            raise ValueError("max_step_size is 0; it must be positive")
        self.lsa = LSA(problem, first, initial=initial, burn_in=burn_in)
        self.test = TESTS[one_of("test", test, TESTS)]()
        self.restart = flag("restart", restart)

    def init(self, key: Array) -> HalvingState:
        run, step_size = self.lsa.init(key), jnp.asarray(self.lsa.step_size, float)
        watch = self.test.start(run)
        return HalvingState(run, step_size, jnp.zeros(()), jnp.zeros(3), watch)

    def step(self, state: HalvingState, k: ArrayLike, key: Array) -> HalvingState:
        """Take a step of LSA, test it, and halve and restart as the test says."""
        run, step_size, restarted_at, halved_at, watch = state
        run = self.lsa.move(run, self.lsa.draw(key, run.x), step_size, k - restarted_at)
        watch, halve, spoiled = self.test(watch, self.lsa, run, step_size)
        if self.restart:
            theta = self.lsa.problem.extend(jnp.asarray(self.lsa.initial, float))
            theta, averager, watch, restarted_at = jax.tree.map(
                lambda fresh, old: jnp.where(halve & spoiled, fresh, old),
                (theta, Averager.start(theta), self.test.restarted(watch), k + 1.0),
                (run.theta, run.averager, watch, restarted_at),
            )
            run = LSAState(theta, averager, run.x)
        step_size = jnp.where(halve, step_size / 2, step_size)
        halved_at = jnp.where(halve, jnp.append(halved_at[1:], k + 1.0), halved_at)
        return HalvingState(run, step_size, restarted_at, halved_at, watch)

    def measure(self, state: HalvingState) -> dict[str, Array]:
        return self.lsa.measure(state.run) | {"step_size": state.step_size}

    def iterates(self, state: HalvingState) -> dict[str, PyTree]:
        names = "step_size", "restarted_at", "halved_at"
        return self.lsa.iterates(state.run) | {name: getattr(state, name) for name in names}

    def in_domain(self, state: HalvingState) -> ArrayLike:
        return self.lsa.in_domain(state.run)

    def check(self, steps: np.ndarray) -> None:
        self.lsa.check(steps)


def _length(vector: Array) -> Array:
    return jnp.sqrt(jnp.sum(vector**2))

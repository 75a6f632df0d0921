"""Linear stochastic approximation with Polyak-Ruppert averaging (Lakshminarayanan, Szepesvári).

θ_t = θ_{t−1} + α (b_t − A_t θ_{t−1})        θ̂_t = (θ_0 + … + θ_t) / (t + 1)
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from tts_jax._arguments import check_instance, is_traced, real_array, shaped, step_count
from tts_jax.algorithms.averaging import Averager, with_last
from tts_jax.algorithms.base import Algorithm
from tts_jax.problems.base import LinearProblem, shaped_like
from tts_jax.schedules import StepSize, as_step_size, check_step_size, step_size_at


class LSAState(NamedTuple):
    theta: Array
    averager: Averager
    x: PyTree

    @property
    def average(self) -> Array:
        return self.averager.mean(self.theta)


class LSA(Algorithm):
    """Averaged linear SA from θ₀ = `initial`, which is the problem's `initial` or else zero.

    `step_size` is a constant in the paper; a schedule works too. Each metric of the problem is
    taken at the average, and again, with the prefix `last_`, at the last iterate. The
    average leaves out the first `burn_in` iterates; until they have passed it is the last iterate.

    >>> import tts_jax as tts
    >>> lsa = LSA(tts.GaussianLinear(A=1, b=4), step_size=0.5)
    >>> key = jax.random.key(0)
    >>> {name: float(x) for name, x in lsa.measure(lsa.step(lsa.init(key), 0, key)).items()}
    {'error': 9.0, 'last_error': 4.0}
    """

    problem: LinearProblem
    step_size: StepSize
    initial: ArrayLike
    burn_in: ArrayLike

    def __init__(
        self, problem: LinearProblem, step_size: StepSize, *, initial: Any = None, burn_in: int = 0
    ):
        check_instance("problem", problem, LinearProblem, "tts.GaussianLinear(...)")
        self.step_size = as_step_size("step_size", step_size)
        initial = problem.default_start() if initial is None else initial
        self.initial = _initial(initial, getattr(problem, "optimum", None))
        # Where the solutions form a flat, errors are measured from the one that the start leads to.
        moved = not is_traced(self.initial) and np.count_nonzero(self.initial)
        choose = getattr(problem, "started_at", None) if moved else None
        self.problem = choose(self.initial) if choose else problem
        self.burn_in = step_count("burn_in", burn_in)

    def init(self, key: Array) -> LSAState:
        theta = self.problem.extend(jnp.asarray(self.initial, float))
        x = jax.tree.map(jnp.asarray, self.problem.init_sample(key))
        return LSAState(theta, Averager.start(theta), x)

    def step(self, state: LSAState, k: ArrayLike, key: Array) -> LSAState:
        """Draw a sample, move θ along its direction, and add the new θ to the average."""
        return self.move(state, self.draw(key, state.x), step_size_at(self.step_size, k), k)

    def draw(self, key: Array, x: PyTree) -> PyTree:
        return shaped_like(x, self.problem.next_sample(key, x), "next_sample", "init_sample")

    def move(self, state: LSAState, x: PyTree, step_size: ArrayLike, k: ArrayLike) -> LSAState:
        """Take step k with a given sample and step size."""
        theta, averager, _ = state
        direction = shaped_like(theta, self.problem.direction(theta, x), "direction", "theta")
        averager = averager.at_step(k + 1 - self.burn_in)
        return LSAState(*averager.move(theta, step_size, direction), x)

    def measure(self, state: LSAState) -> dict[str, Array]:
        return self.measure_at(self.iterates(state))

    def measure_at(self, iterates: dict[str, PyTree]) -> dict[str, Array]:
        return with_last(*(self.problem.metrics(iterates[name]) for name in ("average", "theta")))

    def iterates(self, state: LSAState) -> dict[str, PyTree]:
        restrict = self.problem.restrict
        return {"theta": restrict(state.theta), "average": restrict(state.average)}

    def in_domain(self, state: LSAState) -> ArrayLike:
        return self.problem.in_domain(self.problem.restrict(state.theta))

    def check(self, steps: np.ndarray) -> None:
        self.problem.check()
        check_step_size("step_size", self.step_size, steps)


def _initial(initial: Any, optimum: Any) -> ArrayLike:
    if is_traced(initial):
        return jnp.asarray(initial, float)
    if optimum is not None:
        shape = np.shape(optimum)
        start = real_array("initial", 0 if initial is None else initial)
        return shaped("initial", start, shape, "like θ*") if start.ndim else np.full(shape, start)
    if initial is None:
        raise ValueError("initial is needed: the problem has no `optimum` to give the size of θ")
    return real_array("initial", initial)

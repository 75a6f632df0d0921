"""Richardson-Romberg extrapolation of two runs of LSA on the same samples.

Under Markov samples the average tends to θ* + αB + O(α²), so 2θ̂(α) − θ̂(2α) is off by O(α²) only.
Sharing the samples keeps its variance near that of one run.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from tts_jax.algorithms.base import Algorithm
from tts_jax.algorithms.lsa import LSA, LSAState
from tts_jax.problems.base import LinearProblem
from tts_jax.schedules import StepSize, step_size_at


class RichardsonRombergState(NamedTuple):
    fine: LSAState
    coarse: LSAState  # without the sample, which the fine run holds


class RichardsonRomberg(Algorithm):
    """`LSA` without the first-order bias of Markov samples. Twice `step_size` must be stable.

    Its arguments, metrics and `final` are those of `LSA`, all taken at the extrapolation.

    >>> import tts_jax as tts
    >>> chain = tts.FiniteLinear([0.2, 1.8], [1, 1], transitions=[[0.9, 0.1], [0.1, 0.9]])
    >>> methods = tts.LSA(chain, 0.01), RichardsonRomberg(chain, 0.01)
    >>> results = (tts.run(method, steps=100_000, seeds=64) for method in methods)
    >>> [round(float(result.final["average"].mean()), 2) for result in results]  # θ* is 1
    [1.02, 1.0]
    """

    lsa: LSA

    def __init__(
        self, problem: LinearProblem, step_size: StepSize, *, initial: Any = None, burn_in: int = 0
    ):
        self.lsa = LSA(problem, step_size, initial=initial, burn_in=burn_in)

    def init(self, key: Array) -> RichardsonRombergState:
        run = self.lsa.init(key)
        return RichardsonRombergState(run, run._replace(x=None))

    def step(
        self, state: RichardsonRombergState, k: ArrayLike, key: Array
    ) -> RichardsonRombergState:
        """Draw one sample, and move one run by α and the other by 2α."""
        x, step_size = self.lsa.draw(key, state.fine.x), step_size_at(self.lsa.step_size, k)
        fine = self.lsa.move(state.fine, x, step_size, k)
        coarse = self.lsa.move(state.coarse, x, 2 * step_size, k)
        return RichardsonRombergState(fine, coarse._replace(x=None))

    def measure(self, state: RichardsonRombergState) -> dict[str, Array]:
        return self.lsa.measure_at(self.iterates(state))

    def iterates(self, state: RichardsonRombergState) -> dict[str, PyTree]:
        return jax.tree.map(lambda fine, coarse: 2 * fine - coarse, *map(self.lsa.iterates, state))

    def in_domain(self, state: RichardsonRombergState) -> ArrayLike:
        return jnp.logical_and(*map(self.lsa.in_domain, state))

    def check(self, steps: np.ndarray) -> None:
        self.lsa.check(steps)

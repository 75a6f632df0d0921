"""The samples of a TD method without a trace, each a matrix of rank one or two.

Let ψ = γφ', which is 0 at the end of an episode, and let δ* be the TD error at θ*. On the state
x = (1, e, w), the vectors a = ρ(−δ*, φ − ψ, 0) and c = (0, 0, φ) give aᵀx = −ρδ and cᵀx = φᵀw. Then

    td      Ã = (0, φ) aᵀ
    gtd     Ã = (0, 0, ηφ) aᵀ + (0, ρ(ψ − φ), 0) cᵀ + η I_w
    gtd2    Ã = (0, 0, ηφ) aᵀ + (0, ρ(ψ − φ), ηφ) cᵀ
    tdc     Ã = (0, φ, ηφ) aᵀ + (0, ρψ, ηφ) cᵀ
    tdrc    that of tdc, plus η I_w
"""

from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse

from tts_jax.problems import markov
from tts_jax.problems.experience import ENDED
from tts_jax.problems.features import complement, dense, whiten
from tts_jax.problems.policy_evaluation import PolicyEvaluation
from tts_jax.theory.chain import Chain
from tts_jax.theory.laws import Law, LowRank
from tts_jax.theory.limits import TheoryError


class Walk(NamedTuple):
    """The chain of the states that a trajectory can reach, as `Chain` takes it."""

    draws: Any
    lands: Any
    stationary: np.ndarray
    start: np.ndarray


class Transitions(NamedTuple):
    """A row for each transition that can occur. `walk` is None if they are independent."""

    now: np.ndarray  # φ
    then: np.ndarray  # ψ
    rewards: np.ndarray
    ratios: np.ndarray
    probabilities: np.ndarray  # in the steady state
    walk: Walk | None

    @classmethod
    def of(cls, problem: PolicyEvaluation) -> Self:
        table, weights, walk = problem.experience.table, problem.experience.weights, None
        if problem.mdp is not None and problem.sampling == "markov":
            used, walk = _walk(table, weights, problem.mdp.initial)
            table, weights = table[used], walk.draws @ walk.stationary
        (states, next_states), features = table[:, :2].T.astype(int), problem.features.matrix()
        then = dense(features[next_states]) * (problem.discount * (next_states != ENDED))[:, None]
        now, (rewards, ratios) = dense(features[states]), table[:, 2:].T
        return cls(now, then, rewards, ratios, weights / weights.sum(), walk)

    def basis(self, method: str, long_run: bool) -> np.ndarray:
        """Return orthonormal columns that span every step, or those of the steady state."""
        counted, weighed = (self.probabilities > 0) | (not long_run), self.ratios > 0
        rows = [self.now[counted & weighed]]
        if method != "td":
            rows = [self.now[counted], self.then[counted & weighed]]
        basis = complement(whiten(np.sum([part.T @ part for part in rows], axis=0))[1])
        if basis.size == 0:
            raise TheoryError("every ratio is zero, so the mean matrix is singular; θ never moves")
        return basis

    def fixed_point(
        self, optimum: np.ndarray, initial: np.ndarray, basis: np.ndarray
    ) -> np.ndarray:
        """Return the solution of Aθ = b that steps within the basis can reach from `initial`."""
        weighted = self.now.T * (self.probabilities * self.ratios)
        change, offset = self.now - self.then, initial - optimum
        if basis.shape[1] < len(basis):
            # In a log, φ' may read a weight that no step moves. The others then make up for it.
            unmoved, A = offset - basis @ (basis.T @ offset), basis.T @ weighted @ change
            optimum = optimum + unmoved - basis @ np.linalg.lstsq(A @ basis, A @ unmoved)[0]
        scale = np.abs(weighted) @ (
            np.abs(self.rewards) + np.abs(change).sum(axis=1) * _top(optimum)
        )
        if _top(weighted @ (self.rewards - change @ optimum)) > 1e-7 * _top(scale):
            raise TheoryError(
                "the mean matrix A is singular and Aθ = b has no solution, so there is no TD fixed "
                "point to measure from; use a smaller discount, or other features"
            )
        return optimum

    def law(self, method: str, ratio: float, optimum: np.ndarray, basis: np.ndarray) -> Law:
        errors = self.rewards + (self.then - self.now) @ optimum
        now, then, rho = self.now @ basis, self.then @ basis, self.ratios[:, None]
        zero, blank = np.zeros_like(rho), np.zeros_like(now)
        a = [-rho * errors[:, None], rho * (now - then)]
        if method == "td":
            left, right = [[zero, now]], [a]
        else:
            corrects, critic = method in ("tdc", "tdrc"), ratio * now
            left = [
                [zero, now if corrects else blank, critic],
                [zero, rho * (then if corrects else then - now), critic * (method != "gtd")],
            ]
            right = [[*a, blank], [zero, blank, now]]
        lefts, rights = (np.stack([*map(np.hstack, side)], axis=1) for side in (left, right))
        of_w = np.arange(lefts.shape[-1]) > basis.shape[1]
        shared = np.diag(of_w * ratio * (method in ("gtd", "tdrc")))
        marginal = LowRank(lefts, rights, shared, self.probabilities)
        return Chain(marginal, *self.walk) if self.walk and len(self.walk.start) > 1 else marginal


def _walk(table: np.ndarray, weights: np.ndarray, initial: np.ndarray) -> tuple[np.ndarray, Walk]:
    """Return which transitions a trajectory can reach, and their chain."""
    states, next_states = table[:, :2].T.astype(int)
    samples, shape = np.arange(len(table)), (len(table), len(initial))
    chances = weights / np.bincount(states, weights)[states]
    draws = scipy.sparse.csr_array((chances, (samples, states)), shape)
    # The last row stands for the end of an episode, after which the next one starts.
    arrivals = scipy.sparse.vstack([scipy.sparse.eye_array(len(initial)), initial[None]])
    lands = scipy.sparse.csr_array(arrivals)[next_states].T.tocsr()
    moves = (lands @ draws).T
    reached = markov.reachable(moves, initial)
    stationary, used = markov.stationary_law("mdp", moves, initial), reached[states]
    draws, lands = draws[used][:, reached], lands[reached][:, used]
    return used, Walk(draws, lands, stationary[reached], initial[reached])


def _top(values: np.ndarray) -> float:
    return float(np.abs(values).max())

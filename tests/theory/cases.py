"""Problems for the theory's tests, and a recursion that shares no code with the theory."""

from decimal import Decimal

import numpy as np

import tts_jax as tts

AS = [[[2, 1], [0, 1]], [[0, -1], [1, 2]], [[1, 2], [-1, 0]]]
BS = [[1, 0], [0, 2], [-1, 1]]
IID = tts.FiniteLinear(AS, BS, np.array([11, 6, 5]) / 22)
MARKOV = tts.FiniteLinear(
    AS, BS, transitions=[[0.8, 0.15, 0.05], [0.2, 0.6, 0.2], [0.2, 0.15, 0.65]]
)


def assert_digits(values, printed):
    """Check numbers to within half a unit of the last printed digit."""
    for value, text in zip(np.ravel(values), printed.split(), strict=True):
        unit = 10.0 ** Decimal(text).as_tuple().exponent
        assert abs(value - float(text)) <= 0.501 * unit, f"{value} is not {text}"


def random_finite(seed, size=3, count=4, markov=False, kind="hurwitz"):
    """Draw correlated A_j and b_j, whose mean matrix is symmetric, definite or only Hurwitz."""
    rng = np.random.default_rng(seed)
    transitions = rng.dirichlet(np.ones(count), count) / 2 + np.eye(count) / 2
    law = np.linalg.matrix_power(transitions, 500)[0]
    root, twist, change = rng.normal(size=(3, size, size))
    A = root @ root.T / size + np.eye(size) / 2 + (kind != "symmetric") * (twist - twist.T) / 2
    if kind == "hurwitz":
        change = np.eye(size) + np.triu(change, 1) / np.sqrt(size) * 2
        A = change @ A @ np.linalg.inv(change)
    noise = rng.normal(size=(count, size, size)) / np.sqrt(size)
    As, bs = A + noise - np.tensordot(law, noise, 1), rng.normal(size=(count, size))
    return tts.FiniteLinear(As, bs, *((None, transitions) if markov else (law,)))


def chain_of(problem):
    """Return the samples of a FiniteLinear, with their chain and the law of the first."""
    law = problem.probabilities
    moves = np.tile(law, (len(law), 1)) if problem.transitions is None else problem.transitions
    return problem.As, problem.bs, moves, law


def brute_force(As, bs, moves, first, step_size, initial, steps, burn_in=0, dtype=float):
    """Return E[yyᵀ] at each step, for y = (1, last iterate, average), a sample at a time."""
    As, bs, moves, first = (np.array(x, dtype) for x in (As, bs, moves, first))
    count, size = bs.shape
    last, total = slice(1, size + 1), slice(size + 1, None)
    y = np.concatenate([[1], initial, initial]).astype(dtype)
    G = np.zeros((count, len(y), len(y)), dtype)
    G[:, 0, 0], G[:, last, 0] = 1, step_size * bs
    G[:, last, last] = np.eye(size) - step_size * As
    G[:, total] = G[:, last]
    drawn, moments = np.multiply.outer(first, np.outer(y, y)), [np.outer(y, y)]
    for step in range(1, steps + 1):
        G[:, total, total] = np.eye(size) * (step > burn_in)
        moved = G @ drawn @ G.mT
        scale = np.r_[np.ones(size + 1), np.full(size, 1 / (max(step - burn_in, 0) + 1))]
        moments.append(moved.sum(axis=0) * np.outer(scale, scale))
        drawn = np.tensordot(moves.T, moved, 1)
    return np.array(moments)


def squared_norms(moments, F, target):
    """Return the curves of ‖Fθ − target‖², named by their prefix and suffix."""
    curves, blank = {}, np.zeros_like(F)
    for prefix, blocks in {"last_": [F, blank], "": [blank, F]}.items():
        residual = np.column_stack([-target, *blocks])
        total = np.trace(residual @ moments @ residual.T, axis1=1, axis2=2)
        bias = np.sum((moments[:, 0] @ residual.T) ** 2, axis=1)
        curves |= {
            (prefix, ""): total,
            (prefix, "_bias"): bias,
            (prefix, "_variance"): total - bias,
        }
    return curves


def assert_curves(exact, name, curves):
    steps = exact["step"].values
    for (prefix, suffix), values in curves.items():
        np.testing.assert_allclose(
            exact[prefix + name + suffix], values[steps].astype(float), rtol=1e-9, atol=1e-11
        )


def radius(As, moves, step_size):
    """Return the spectral radius of the second moment's recursion, from Kronecker products."""
    blocks = [np.kron(H, H) for H in np.eye(As.shape[1]) - step_size * As]
    whole = np.block([[p * block for p in moves[:, j]] for j, block in enumerate(blocks)])
    return np.abs(np.linalg.eigvals(whole)).max()

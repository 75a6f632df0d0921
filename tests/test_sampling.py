"""Alias tables, chains on the host, and rows of a matrix."""

import jax
import numpy as np
import pytest
import scipy.sparse
import scipy.stats

from tts_jax.problems import markov
from tts_jax.problems.alias import AliasTable
from tts_jax.problems.rows import Rows
from tts_jax.problems.sparse import Sparse, dense_like


def implied_probabilities(table):
    first, count = np.repeat(table.extents, table.extents[:, 1], axis=0).T
    threshold, alias = table.columns.T
    assert ((alias >= 0) & (alias < count)).all()
    kept = np.clip(threshold, 0, 1)
    return (kept + np.bincount(first + alias.astype(int), 1 - kept, len(kept))) / count


@pytest.mark.parametrize("kind", ["smooth", "ties", "zeros", "rare"])
def test_an_alias_table_holds_its_distributions_exactly(kind):
    rng = np.random.default_rng(0)
    counts = np.concatenate([rng.integers(0, 9, 5000), [30_000, 1, 0]])
    starts, size = np.concatenate([[0], counts.cumsum()]), counts.sum()
    weights = {
        "smooth": rng.random(size),
        "ties": rng.integers(1, 4, size) / 7,
        "zeros": rng.random(size) * rng.integers(0, 2, size),
        "rare": 10.0 ** rng.uniform(-30, 0, size),
    }[kind]
    weights[starts[:-1][counts > 0]] += 1 / 7
    row = np.repeat(np.arange(len(counts)), counts)
    exact = weights / np.bincount(row, weights)[row]
    np.testing.assert_allclose(implied_probabilities(AliasTable(weights, starts)), exact, rtol=1e-9)


def test_draws_follow_the_row_and_skip_zeros_at_the_ends_of_the_uniforms(x64):
    weights = np.array([5, 0, 0.1, 0, 0.6, 0.3, 0])
    draw = jax.vmap(lambda u: AliasTable(weights, np.array([0, 1, 7])).draw(u, 1))
    counts = np.bincount(draw(jax.random.uniform(jax.random.key(0), (50_000, 2))), minlength=7)
    assert scipy.stats.chisquare(counts[[2, 4, 5]], 50_000 * weights[[2, 4, 5]]).pvalue > 0.01
    edges = np.array([[u, v] for u in [*np.arange(6) / 6, 1 - 2**-53] for v in (0, 1 - 2**-53)])
    assert set(draw(edges).tolist()) <= {2, 4, 5}


def test_the_stationary_law_keeps_rare_moves_and_leaves_out_transient_states():
    e = 1e-14
    P = np.array([[0, 0.5, 0.5], [0, 1 - e, e], [0, 3 * e, 1 - 3 * e]])
    np.testing.assert_allclose(markov.stationary_law("P", P), [0, 0.75, 0.25], rtol=1e-14)


@pytest.mark.parametrize("size", [900, 3000])
def test_the_stationary_law_of_a_long_queue_is_geometric(size):
    up, down = np.full(size - 1, 0.8), np.full(size - 1, 0.2)
    stay = np.concatenate([[0.2], np.zeros(size - 2), [0.8]])
    law = markov.stationary_law("P", scipy.sparse.diags_array([down, stay, up], offsets=[-1, 0, 1]))
    np.testing.assert_allclose(law[::-1], 0.75 * 0.25 ** np.arange(size), atol=1e-12)


def test_only_the_closed_classes_within_reach_count():
    P = np.array([[0, 1, 0], [0, 1, 0], [0, 0, 1.0]])
    assert markov.stationary_law("P", P, np.array([1, 0, 0])).tolist() == [0, 1, 0]
    with pytest.raises(ValueError, match=r"P has 2 closed classes \(states 1 and 2"):
        markov.stationary_law("P", P)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_matrix, scipy.sparse.coo_array])
@pytest.mark.parametrize("matrix", [np.eye(3), np.array([[0, 2, 3.0], [0, 0, 0], [4, 0, 0]])])
def test_rows_are_those_of_the_matrix(form, matrix):
    rows, vector = Rows.read("features", form(matrix)), jax.numpy.array([1.0, 10, 100])
    np.testing.assert_array_equal([dense_like(vector, rows[i]) for i in range(3)], matrix)
    np.testing.assert_array_equal([rows[i] @ vector for i in range(3)], matrix @ vector)
    np.testing.assert_array_equal(rows @ vector, matrix @ vector)
    np.testing.assert_array_equal(rows.matrix() @ np.eye(3), matrix)


def test_sparse_rows_add_up():
    total = Sparse(1, np.ones(2)) + Sparse(np.array([1, 2]), np.eye(2))
    assert total.to_dense((3, 2)).tolist() == [[0, 0], [2, 1], [0, 1]]

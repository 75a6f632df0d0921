import tracemalloc

import jax
import matplotlib.cbook
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import tts_jax as tts
from tests.gpu import run_on_gpu
from tests.linear_problems import iterates, samples_of
from tests.problems import BACKENDS
from tts_jax.problems import least_squares
from tts_jax.problems.least_squares import LeastSquares


def data(rows, columns, density=0.6):
    generator = np.random.default_rng(0)
    X = generator.normal(size=(rows, columns)) * (generator.random((rows, columns)) < density)
    return X, generator.normal(size=rows)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csc_matrix])
def test_a_run_matches_a_plain_loop(form, backend):
    X, y = data(12, 4)
    X[3] = 0
    problem = LeastSquares(form(X), y)
    result = tts.run(tts.LSA(problem, 0.1), steps=150, seeds=[3], backend=backend)
    drawn = samples_of(problem, 3, 150)
    assert set(drawn) == set(range(12))
    rows = X[drawn]
    path = iterates(rows[:, :, None] * rows[:, None], rows * y[drawn, None], 0.1, np.zeros(4))
    average, optimum = path.mean(0), np.linalg.solve(X.T @ X, X.T @ y)
    np.testing.assert_allclose(result.final["average"][0], average, rtol=1e-10)
    gap = (np.mean((X @ average - y) ** 2) - np.mean((X @ optimum - y) ** 2)) / 2
    assert result.mean("gap")[-1] == pytest.approx(gap, rel=1e-9)
    assert result.mean("error")[-1] == pytest.approx(np.sum((average - optimum) ** 2), rel=1e-9)
    if backend == "scan" and form is np.asarray:
        threads = run_on_gpu(tts.LSA(problem, 0.1), steps=150, seeds=[3])
        np.testing.assert_allclose(threads.data.to_dataarray(), result.data.to_dataarray(), 1e-9)


def test_sgd_on_real_share_prices_agrees_with_lstsq():
    path = matplotlib.cbook.get_sample_data("Stocks.csv", asfileobj=False)
    prices = pd.read_csv(path, comment="#", index_col="Date")
    returns = np.log(prices[["IBM", "AAPL", "MSFT", "XRX", "^GSPC"]].dropna()).diff().dropna()
    returns /= returns.std()
    X, y = returns.drop(columns="^GSPC").assign(intercept=True), returns["^GSPC"]
    result = tts.run(tts.LSA(LeastSquares(X, y), 0.01), steps=200_000, seeds=32)
    expected = np.linalg.lstsq(X.to_numpy(float), y.to_numpy())[0]
    np.testing.assert_allclose(result.final["average"].mean(0), expected, atol=1.5e-3)
    assert result.mean("gap")[-1] < 2e-5


@pytest.mark.parametrize("rows", [6, 40])
def test_the_gap_does_not_cancel(rows, x64):
    X, y = data(rows, 4)
    problem, offset = LeastSquares(X, y), 2.0**-35 * np.array([1, -2, 1, 3])
    gap = problem.metrics(problem.optimum + offset)["gap"]
    assert gap / (np.mean((X @ offset) ** 2) / 2) == pytest.approx(1, rel=1e-4)


@pytest.mark.parametrize("shape", [(300, 40), (40, 300)])
def test_large_sparse_data_get_the_solution_of_least_norm(shape, monkeypatch):
    X, y = data(*shape, density=0.1)
    X[:, 1], X[:, 2] = X[:, 0], 0
    monkeypatch.setattr(least_squares, "DENSE_ENTRIES", 0)
    optimum = LeastSquares(scipy.sparse.csr_array(X), y).optimum
    np.testing.assert_allclose(optimum, np.linalg.pinv(X, rtol=1e-10) @ y, atol=1e-11)
    monkeypatch.setattr(least_squares, "MAX_ITERATIONS", 3)
    with pytest.raises(ValueError, match="X is too badly conditioned"):
        LeastSquares(scipy.sparse.csr_array(X), y)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_hundred_thousand_columns_take_little_memory(sparse):
    size, generator = 100_000, np.random.default_rng(0)
    X = scipy.sparse.random_array((8, size), density=2e-4, rng=generator)
    X = X / scipy.sparse.linalg.norm(X, axis=1).max()
    X = X if sparse else X.toarray()
    tracemalloc.start()
    result = tts.run(tts.LSA(LeastSquares(X, np.arange(8)), 1.0), steps=400, seeds=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200 * 8 * size
    assert result.mean("last_error")[-1] < 1e-8 * result.mean("last_error")[0]


def test_a_sparse_step_does_no_arithmetic_on_whole_vectors():
    size = 100_000
    X = scipy.sparse.random_array((8, size), density=2e-4, rng=np.random.default_rng(0))
    lsa, key = tts.LSA(LeastSquares(X, np.arange(8)), 0.1), jax.random.key(0)
    equations = jax.make_jaxpr(lsa.step)(lsa.init(key), 0, key).eqns
    wide = {x.primitive.name for x in equations if any(y.aval.size >= size for y in x.outvars)}
    assert wide == {"scatter-add"}


FRAME = pd.DataFrame({"a": [1.0, 2, 4], "b": pd.array([1, 0, 1], "Int64")}, index=[7, 8, 9])
TARGET = pd.Series([1.0, 2, 3], index=[7, 8, 9])


@pytest.mark.parametrize(
    ("X", "y", "error", "message"),
    [
        (FRAME.assign(c=[1, None, 2]), TARGET, ValueError, "column 'c' of X has missing.*index 8"),
        (FRAME.assign(c=pd.array([1, 2, None])), TARGET, ValueError, "'c' of X has missing"),
        (FRAME, TARGET.shift(), ValueError, "y has missing values.*index 7"),
        (FRAME.assign(c=["1", "2", "3"]), TARGET, TypeError, "column 'c' of X holds.*get_dummies"),
        (FRAME, TARGET.astype("category"), TypeError, "y holds category"),
        (FRAME, TARGET[::-1], ValueError, r"different indexes.*y\.loc\[X\.index\]"),
        (FRAME, TARGET[:2], ValueError, r"y has shape \(2,\); it must be \(3,\)"),
        (FRAME, FRAME, ValueError, r"y has shape \(3, 2\)"),
        ([[1, np.nan]], [1], ValueError, r"X\[0, 1\] is nan"),
        (scipy.sparse.csr_array([[0, np.inf]]), [1], ValueError, r"X\[0, 1\] is inf"),
        (np.zeros((0, 2)), [], ValueError, "X has shape .* not empty"),
    ],
)
def test_bad_data_are_named(X, y, error, message):
    with pytest.raises(error, match=message):
        LeastSquares(X, y)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("shape", [(20, 4), (3, 6)])
def test_with_dependent_columns_the_error_is_the_distance_to_the_minimisers(shape, form):
    X, weights = data(*shape, density=1)
    X[:, 1] = 2 * X[:, 0]
    y, start = X @ X.T @ weights, np.arange(shape[1])
    lsa = tts.LSA(LeastSquares(form(X), y), 0.05, initial=start)
    result = tts.run(lsa, steps=20_000, seeds=2, backend="scan")
    correction = np.linalg.pinv(X, rtol=1e-10) @ (y - X @ start)
    np.testing.assert_allclose(result.final["theta"][0], start + correction, atol=1e-10)
    assert result.mean("error")[0] == pytest.approx(correction @ correction)
    assert result.mean("last_error")[-1] < 1e-20


def with_a_sum(dtype):
    X, y = data(200, 5)
    X = X.astype(dtype)
    X[:, 4] = X[:, :4] @ np.array([0.3, 1.7, -0.9, 0.1], dtype)
    return X, y


@pytest.mark.parametrize(
    "form", [np.asarray, jax.numpy.asarray, pd.DataFrame, scipy.sparse.csr_array]
)
def test_columns_that_are_dependent_in_float32_are_dependent(form):
    (X, y), exact = with_a_sum(np.float32), LeastSquares(*with_a_sum(np.float64))
    assert np.linalg.norm(np.linalg.lstsq(X.astype(float), y)[0]) > 1e4
    problem, start = LeastSquares(form(X), y), np.arange(5.0)
    np.testing.assert_allclose(problem.optimum, exact.optimum, atol=1e-6)
    ours, theirs = (x.started_at(start).optimum for x in (problem, exact))
    np.testing.assert_allclose(ours, theirs, atol=1e-6)
    assert tts.theory.max_step_size(problem) == pytest.approx(tts.theory.max_step_size(exact))


def test_independent_float32_columns_are_left_alone_in_any_units():
    X, y = data(200, 5)
    X[:, 1] = X[:, 0] + 1e-4 * X[:, 1]
    X = (X * [1, 1, 1e-4, 1e4, 1]).astype(np.float32)
    problem = LeastSquares(X, y)
    np.testing.assert_array_equal(problem.X.matrix(), X)
    np.testing.assert_allclose(problem.optimum, np.linalg.lstsq(X.astype(float), y)[0])


def test_large_sparse_float32_data_that_are_dependent_are_refused(monkeypatch):
    monkeypatch.setattr(least_squares, "DENSE_ENTRIES", 0)
    X, y = with_a_sum(np.float32)
    with pytest.raises(ValueError, match=r"columns \[0 1 2 4\] of X are dependent"):
        LeastSquares(scipy.sparse.csr_array(X), y)
    X[:, 4] = X[:, 0]
    optimum = LeastSquares(scipy.sparse.csr_array(X), y).optimum
    np.testing.assert_allclose(optimum, np.linalg.lstsq(X.astype(float), y)[0], atol=1e-10)

"""Bad input is refused before any work, by name. Good input is taken in any usual form."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tts_jax as tts
from tests.problems import Clock, clock, rotation_lsa
from tts_jax.engine import study

SYSTEM = {"A": [[0.5, 0], [0, 0.5]], "B": [[1], [1]], "Q": np.eye(2), "R": [[1]]}
refused = (ValueError, TypeError, MemoryError)


def edited(where, value):
    return eqx.tree_at(where, rotation_lsa(), value)


@pytest.fixture
def _no_work(monkeypatch):
    monkeypatch.setattr(study.Threads, "run", lambda *_: pytest.fail("work began"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"A": np.ones((2, 3))}, r"A has shape \(2, 3\); it must be a square"),
        ({"A": [[1, 2], [3]]}, "A must be a real number or a dense array"),
        ({"A": np.eye(2) * 0.5j}, "A must be a real.*complex"),
        ({"A": [[0.5, np.nan], [0, 0.5]]}, r"A\[0, 1\] is nan; it must be finite"),
        ({"B": [[1, 1]]}, r"B has shape \(1, 2\); it must have 2 rows"),
        ({"B": [1, 1, 1]}, r"B has shape \(3,\); it must be \(2, 1\)"),
        ({"Q": np.eye(3)}, r"Q has shape \(3, 3\); it must be \(2, 2\)"),
        ({"Q": [[1, 1], [0, 1]]}, "Q is not symmetric"),
        ({"Q": np.diag([1e9, -1e-3])}, "Q has the eigenvalue -0.001; it must be positive semi"),
        ({"R": None}, "R must be a real number"),
        ({"R": 0}, "R has the eigenvalue 0; it must be positive definite"),
        ({"B": np.eye(2), "R": [[1, 2], [2, 1]]}, "R has the eigenvalue -1"),
        ({"noise_cov": -1}, "noise_cov has the eigenvalue -1"),
        ({"noise_cov": 0}, "noise_cov.*unexcited"),
        ({"exploration": 0}, "exploration is 0; it must be positive"),
        ({"critic": "whitend"}, "critic: 'whitend' is unknown.*did you mean 'whitened'"),
        ({"A": np.diag([2, 0.5]), "B": [0, 1]}, r"\(A, B\) is not stabilisable.*eigenvalue 2"),
        ({"A": np.diag([1, 0.5]), "Q": np.diag([0, 1])}, "make Q positive definite"),
        ({"A": np.diag([2, 0.5])}, r"initial_gain \(zero by default\) does not stabilise"),
        ({"initial_gain": [3, 0]}, "initial_gain does not stabilise.*radius 2.5"),
        ({"initial_gain": np.eye(2)}, r"initial_gain has shape \(2, 2\); it must be \(1, 2\)"),
    ],
)
def test_lqr_refuses(change, message):
    with pytest.raises(refused, match=message):
        tts.LQR(**SYSTEM | change)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: tts.GaussianLinear(np.eye(2), [1, 2, 3]),
            r"b has shape \(3,\); it must be \(2,\)",
        ),
        (lambda: tts.GaussianLinear(1, np.inf), "b is inf"),
        (lambda: tts.GaussianLinear(np.ones((2, 2)), [1, 1]), r"A is singular \(rank 1 of 2\)"),
        (lambda: tts.GaussianLinear(1, 1, vector_noise=-2), "vector_noise is -2"),
        (lambda: rotation_lsa(-0.1), "step_size is -0.1; it must be positive"),
        (lambda: rotation_lsa(lambda k: 1 / np.sqrt(k + 1)), "step_size cannot.*jnp.sqrt"),
        (lambda: tts.catalog.paper_lqr().optimum.__iadd__(1), "read-only"),
        (lambda: rotation_lsa(np.nan), "step_size is nan"),
        (lambda: rotation_lsa("0.1"), "step_size must be a real number"),
        (lambda: rotation_lsa([0.1, 0.2]), "step_size has shape.*sweep"),
        (lambda: tts.LSA(tts.GaussianLinear(1, 1), 1, initial=[1, 2]), "initial has shape"),
        (lambda: tts.LSA(tts.catalog.paper_lqr(), 1), "problem is.*LinearProblem"),
        (lambda: tts.TwoTimeScaleSGD(Clock, 1, 1), "problem is.*an instance"),
        (lambda: tts.TwoTimeScaleSGD(Clock(), 1, -1), "beta is -1"),
        (lambda: tts.PowerLaw(-1, 1), "scale is -1"),
        (lambda: tts.PowerLaw(1, -0.5), "exponent is -0.5"),
        (lambda: tts.PowerLaw(1, 1, offset=0), "offset is 0"),
        (lambda: tts.catalog.paper_lqr().value(np.zeros((3, 2))), r"theta has shape \(3, 2\)"),
    ],
)
def test_constructors_refuse(make, message):
    with pytest.raises(refused, match=message):
        make()


@pytest.mark.usefixtures("_no_work")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps": -1}, "steps is -1; it must be a whole number from 1"),
        ({"steps": 10.5}, "steps is 10.5"),
        ({"steps": np.inf}, "steps is inf"),
        ({"steps": True}, "steps is True"),
        ({"steps": 10**30}, "steps is 1000"),
        ({"seeds": 0}, "seeds is 0"),
        ({"seeds": []}, "seeds has shape"),
        ({"seeds": [1, -1]}, r"seeds\[1\] is -1"),
        ({"seeds": [1, 2**63]}, r"seeds\[1\] is"),
        ({"seeds": [1, 0.5]}, r"seeds\[1\] is 0.5"),
        ({"seeds": [4, 2, 4]}, "seeds repeats 4"),
        ({"seeds": 10**13}, "seeds would take.*use fewer seeds"),
        ({"seeds": range(10**13)}, "seeds.*would take"),
        (
            {"seeds": 10**6, "steps": 10**6, "record": range(10**6)},
            "1,000,000 recorded steps would",
        ),
        ({"record": [0, 101]}, r"record\[1\] is 101.*0 to 100"),
        ({"seeds": jax.random.key(0)}, "seeds is a JAX key"),
        ({"seeds": jax.random.PRNGKey(42)}, "seeds is a JAX key"),
        ({"record": np.geomspace(1, 100, 4)}, "so round it"),
        ({"algorithm": edited(lambda a: a.problem.b, np.ones(2))}, "build a new GaussianLinear"),
        ({"algorithm": edited(lambda a: a.step_size, -0.1)}, r"step_size\(0\) is -0.1"),
        (
            {"algorithm": edited(lambda a: a.initial, np.full(2, np.nan))},
            "algorithm.initial holds NaN",
        ),
        ({"record": 10}, "record is 10; it must list steps"),
        ({"metrics": ["eror"]}, "metrics: 'eror' is unknown.*did you mean 'error'.*last_error"),
        ({"metrics": []}, r"metrics is \[\]"),
        ({"backend": "gpu"}, "backend: 'gpu' is unknown.*fused"),
        ({"algorithm": tts.GaussianLinear(1, 1)}, "algorithm is.*an instance of Algorithm"),
        ({"algorithm": rotation_lsa(lambda k: 0.05 - k / 1000)}, r"step_size\(63\) is -0.013"),
    ],
)
def test_run_refuses(change, message):
    with pytest.raises(refused, match="(?s)" + message):
        tts.run(**{"algorithm": rotation_lsa(), "steps": 100, "seeds": 2} | change)


@pytest.mark.usefixtures("_no_work")
@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ([1, 2], "axes is.*must be a dict"),
        ({"x": 3}, r"axes\['x'\] is 3"),
        ({"x": "abc"}, r"axes\['x'\] is 'abc'"),
        ({"x": []}, "is empty"),
        ({"x": [1, 1.0]}, "repeats a value"),
        ({"seed": [1]}, "axes has the key 'seed'"),
        ({"error": [1]}, "also a metric"),
        (dict.fromkeys("wxyz", range(1000)), "1,000,000,000,000 settings"),
    ],
)
def test_sweep_refuses(axes, message):
    with pytest.raises(refused, match=message):
        tts.sweep(lambda **_: rotation_lsa(), axes, steps=100, seeds=2)


@pytest.mark.usefixtures("_no_work")
def test_states_too_large_for_memory_are_refused():
    lsa = tts.LSA(tts.GaussianLinear(np.eye(2000), np.ones(2000)), 0.1)
    with pytest.raises(MemoryError, match="use fewer seeds"):
        tts.run(lsa, steps=1, seeds=3e7, record=[1])


@pytest.mark.usefixtures("_no_work")
@pytest.mark.parametrize(
    ("method", "returns", "message"),
    [
        ("gradient", jnp.ones(2), r"gradient returns shape \(2,\); it must match theta, \(\)"),
        ("residual", {"a": 1.0}, "residual returns shape.*must match omega"),
        ("sample", (1.0, 1.0), "sample returns shape"),
        ("init", (0.0, 0.0), "init must return three things"),
        ("init", (jnp.tanh, 0.0, 0.0), "init must return arrays alone"),
        ("metrics", 1.0, "must return a dict"),
        ("metrics", {"x": jnp.ones(2)}, r"metrics\['x'\] is.*one real number"),
        ("metrics", {"step": 1.0}, "metrics has the key 'step'"),
    ],
)
def test_a_users_wrong_shape_is_named(method, returns, message):
    problem = type("Wrong", (Clock,), {method: lambda *_: returns})()
    with pytest.raises(refused, match=message):
        tts.run(clock(problem), steps=1, seeds=1)


@pytest.mark.parametrize(
    "form", [list, np.array, jnp.array, lambda x: np.array(x, "f4", order="F")]
)
def test_lists_integers_and_float32_are_accepted(form):
    problem = tts.GaussianLinear(form([[2, 1], [0, 2]]), form([[3], [2]]), np.float32(0))
    result = tts.run(
        tts.LSA(problem, 0.25), steps=np.float32(200), seeds=form([4, 1]), record=form([200])
    )
    np.testing.assert_allclose(result.final["theta"], np.ones((2, 2)), rtol=1e-14)
    assert result.data["seed"].values.tolist() == [4, 1]
    lqr = tts.LQR(form([[0, 1], [0, 0]]), form([0, 1]), form([[1, 2], [2, 4]]), form([1]))
    assert lqr.optimal_value == pytest.approx(6 + 2 * np.sqrt(5), rel=1e-12)


@pytest.mark.usefixtures("_no_work")
def test_draws_from_numpy_are_refused():
    rng = np.random.default_rng(0)

    class Frozen(Clock):
        def sample(self, key, x, theta):
            return rng.normal()

    with pytest.raises(ValueError, match=r"Draw from `key` with jax\.random"):
        tts.run(clock(Frozen()), steps=1, seeds=1)


def test_a_start_that_loses_every_run_is_refused():
    class Masked(Clock):
        def init(self, key):
            return -jnp.inf, 0, 0

    with pytest.raises(ValueError, match="lost before its first step"):
        tts.run(clock(Masked()), steps=10**12, seeds=200)


def test_a_problem_keeps_its_own_copy():
    A = np.eye(2)
    problem = tts.GaussianLinear(A, [1, 1])
    A[0, 0] = 5
    assert problem.A[0, 0] == 1

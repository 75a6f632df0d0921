import sys
from pathlib import Path

import equinox as eqx
import numpy as np
import optax
import pytest

import tts_jax as tts
from tts_jax.studies import document
from tts_jax.studies.study_file import read_study
from tts_jax.studies.tuned import untuned

TOP = "steps = 1e2\nseeds = 4\n"
PROBLEM = '[problem]\ntype = "GaussianLinear"\nA = 1\nb = 1\n'
LSA = '[algorithm]\ntype = "LSA"\nstep_size = 0.5\n'
STUDY = TOP + PROBLEM + LSA
MINE = """
import jax, tts_jax as tts
from pathlib import Path

calls = []

def make(table: jax.Array, count: int, scale: float, path: Path, note: str, sizes: tuple, **more):
    calls.append(locals())
    return tts.GaussianLinear(1, float(path.read_text()))

def schedule(k):
    return 1 / (k + 2)

def broken(**options):
    return {}["key"]

class Clumsy(tts.GaussianLinear):
    def direction(self, theta, x):
        return undefined
"""


@pytest.fixture
def build(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)

    def build(text):
        Path("study.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        study = read_study(Path("study.toml"))
        return study, study.algorithms(untuned)

    return build


def test_a_file_builds_what_python_builds(build, folder):
    (folder / "data").mkdir()
    (folder / "data/A.csv").write_text("0,5;0,1\n0;0,5\n")
    np.savez(folder / "system.npz", B=[[1.0], [0.5]], Q=np.eye(2))
    text = TOP + (
        "[problem]\ntype = 'tts.LQR'\nA = 'data\\A.csv'\nB = 'system.npz'\nR = 2\n"
        "Q = { file = 'system.npz', name = 'Q' }\n"
        "[algorithm]\ntype = 'NestedLoop'\ncritic_steps = 1e1\nwarmup = 5\nclip = 'none'\n"
        "alpha = { type = 'PowerLaw', scale = 1, exponent = '2/3' }\nbeta = '1/8'\n"
    )
    lqr = tts.LQR([[0.5, 0.1], [0, 0.5]], [[1], [0.5]], np.eye(2), 2)
    expected = tts.NestedLoop(lqr, tts.PowerLaw(1, 2 / 3), 0.125, 10, warmup=5)
    for saved in [text, text.replace("\n", "\r\n\r\n").encode("utf-8-sig")]:
        assert eqx.tree_equal(build(saved)[1][()], expected)


def test_axes_reach_any_depth_and_share_what_they_leave_alone(build):
    study, algorithms = build(
        TOP
        + """
        [problem]
        type = "RegularizedMDP"
        mdp = { type = "catalog.forest", fire.axis = "risk" }
        temperature = 1
        [axes]
        offset = { geomspace = [1, 100, 3] }
        risk = ["1/10", 0.2]
        discount = { linspace = [0.5, 0.9, 2] }
        [axes.algorithm]
        online.type = "TwoTimeScaleSGD"
        online.alpha = { type = "PowerLaw", scale = 1, exponent = 1 }
        online.beta = { type = "PowerLaw", scale = 1, exponent = 0.5 }
        nested = { type = "NestedLoop", alpha = 0.1, beta = 0.2 }
        """
    )
    assert study.labels == {
        "offset": [1, 10, 100],
        "risk": [0.1, 0.2],
        "discount": [0.5, 0.9],
        "algorithm": ["online", "nested"],
    }
    problem = tts.RegularizedMDP(tts.catalog.forest(fire=0.2), 0.5, 1)
    expected = tts.TwoTimeScaleSGD(problem, tts.PowerLaw(1, 1, 100), tts.PowerLaw(1, 0.5, 100))
    assert eqx.tree_equal(algorithms[2, 1, 0, 0], expected)
    assert eqx.tree_equal(algorithms[2, 1, 0, 1], tts.NestedLoop(problem, 0.1, 0.2))
    assert len({id(x.problem) for x in algorithms.values()}) == 4
    assert len({id(x.problem.mdp) for x in algorithms.values()}) == 2


def test_an_axis_can_be_an_entry_of_a_matrix_or_a_list_of_files(build, folder):
    np.save(folder / "x.npy", [1, 2])
    (folder / "y.txt").write_text("3.5 4\n")
    problem = '[problem]\ntype = "GaussianLinear"\nA = [[1, 0], [{ axis = "c" }, "1/2"]]\n'
    wrapped = '[algorithm]\ntype = "BatchMeans"\nalgorithm = { type = "LSA", step_size = 0.1 }\n'
    study, built = build(TOP + problem + wrapped + '[axes]\nc = [5, 7]\nb = ["x.npy", "y.txt"]')
    assert study.labels["b"] == ["x.npy", "y.txt"]
    problem = tts.GaussianLinear([[1, 0], [7, 0.5]], [3.5, 4])
    assert eqx.tree_equal(built[1, 1], tts.BatchMeans(tts.LSA(problem, 0.1)))


def test_gymnasium_and_optax(build):
    sgd = build(
        TOP
        + """
        [problem]
        type = "PolicyEvaluation"
        mdp = "FrozenLake-v1"
        features = "none"
        discount = 0.9
        [algorithm]
        type = "TwoTimeScaleSGD"
        alpha = { type = "optax.cosine_decay_schedule", init_value = 2, decay_steps = 1e2 }
        beta.type = "optax.piecewise_constant_schedule"
        beta.init_value = 1
        beta.boundaries_and_scales = { 10 = 0.5 }
        optimizer.type = "optax.chain"
        optimizer.args = [
            { type = "optax.clip", max_delta = 3 },
            { type = "optax.scale", step_size = -2 },
        ]
        """
    )[1][()]
    assert sgd.problem.mdp.optimal_value(0.99) == pytest.approx(0.542026)
    assert (sgd.alpha(50), sgd.beta(5), sgd.beta(20)) == pytest.approx((1, 1, 0.5))
    assert isinstance(sgd.optimizer, optax.GradientTransformation)
    assert sgd.optimizer.update(np.array(5.0), sgd.optimizer.init(np.array(0.0)))[0] == -6


def test_own_code_gets_the_types_that_it_declares_and_is_called_once(build, folder):
    (folder / "mine.py").write_text(MINE)
    (folder / "b.txt").write_text("3")
    problem = """
        [problem]
        type = "mine:make"
        table = [[1, 2.5]]
        count = 1e3
        scale = 2
        path = "b.txt"
        note = "1/2"
        sizes = [1, 2]
        other = { a = "1/4" }
    """
    axes = '[axes]\nstep_size = [0.1, { import = "mine.schedule" }]'
    study, built = build(TOP + 'algorithm = "LSA"' + problem + axes)
    import mine

    (got,) = mine.calls
    assert got.pop("table").shape == (1, 2)
    expected = {"count": 1000, "scale": 2.0, "path": Path("b.txt"), "note": "1/2", "sizes": (1, 2)}
    assert repr(got) == repr(expected | {"more": {"other": {"a": 0.25}}})
    assert built[1,].step_size is mine.schedule
    assert study.labels["step_size"] == ["0.1", "mine.schedule"]


def edited(old, new):
    assert old in STUDY
    return STUDY.replace(old, new)


MISTAKES = [
    (edited("seeds", "seed"), "seed is unknown (did you mean 'seeds'?)"),
    (edited("[problem]", "[problme]"), "did you mean 'problem'"),
    (edited("step_size", "stepsize"), "algorithm.stepsize is unknown (did you mean 'step_size'?)"),
    (edited('"LSA"', '"lsa"'), "did you mean 'LSA'"),
    (edited("GaussianLinear", "baird"), "did you mean 'catalog.baird'"),
    (edited("GaussianLinear", "catalog.biard"), "did you mean 'baird'"),
    (TOP + LSA + '[problem]\ntype = "catalog.baird"\nmetod = "td"', "did you mean 'method'"),
    (edited('type = "LSA"', 'tpye = "LSA"'), "algorithm has no type (did you mean 'type'?)"),
    (edited("b = 1\n", ""), "problem.b is missing"),
    (TOP + LSA, "add a [problem] table"),
    (TOP + PROBLEM, "[algorithm] is missing"),
    (STUDY + 'problem = "catalog.baird"', "[problem] is not used"),
    (STUDY + 'dtype = "float32"', "above the first [table]"),
    (edited("steps = 1e2\n", ""), "steps is missing"),
    (edited("1e2", "1.5"), "steps is 1.5"),
    ('checkpoint = "c"\n' + STUDY, "kept in the output folder"),
    (STUDY + "[sweep]\nstep_size = [1]", "did you mean 'axes'"),
    (STUDY + "[axes]\nstep_size = [1]", "axes.step_size is not used"),
    (STUDY + "[axes]\nsteps = [1]", "the same for all"),
    (STUDY + "[axes]\ndrop = [1]", "xarray keeps"),
    (STUDY + "[axes]\nburn_in = 3", "must be a list"),
    (STUDY + "[axes]\nburn_in = [3, 3]", "repeats a value"),
    (STUDY + "[axes]\nburn_in = ['1/0']", "axes.burn_in: ZeroDivisionError"),
    (STUDY + "[axes]\nvector_noise = [1, -1]", "at the setting vector_noise = -1"),
    (STUDY + "[axes]\nburn_in.geomspace = [0, 1, 3]", "cannot reach or cross 0"),
    (STUDY + "[axes]\nburn_in.linspace = [0, 1, 1e12]", "from 1 to 1000000"),
    (STUDY + "[axes]\nburn_in.range = [0, 1e4]\ninitial.range = [0, 1e4]", "limit is 1,000,000"),
    (STUDY + "[axes]\nburn_in = [{ axis = 'burn_in' }]", "not used"),
    (edited("0.5", "{ axis = 'rat' }") + "[axes]\nrate = [1]", "did you mean 'rate'"),
    (edited("0.5", "{ axis = 'a' }") + "[axes]\na = [{ axis = 'a' }]", "that same axis"),
    (edited("0.5", "[0.1, 0.2]"), "list its values under [axes]"),
    (edited("0.5", "0,5"), "decimal point"),
    (edited("0.5", '"0,5"'), "decimal point"),
    (edited("b = 1", "b = [0,5, 1,5]"), "line 6: [0,5, 1,5] seems to have decimal commas"),
    (edited("b = 1", "b = [\n0,5,\n1,5,\n]"), "decimal commas"),
    (edited("b = 1", "b =\u00a01"), "no-break space"),
    (edited("0.5", "2/3"), "in quotes"),
    (edited("0.5", '"1/0"'), "algorithm.step_size: ZeroDivisionError"),
    (edited("A = 1", 'A = "C:\\Users\\A.csv"'), "single quotes"),
    (edited("A = 1", 'A = "data\\new.csv"'), "took a backslash"),
    (edited("A = 1", 'A = "a.csv"'), "problem.A: a.csv: there is no file"),
    (edited("A = 1", 'A = "a.xlsx"'), "'.csv'"),
    (edited("A = 1", 'A = { file = "a.csv", heder = true }'), "did you mean 'header'"),
    (edited("A = 1", 'A = "mine.npz"'), "not a zip file"),
    (edited("A = 1", 'A = "mine.mat"'), "not a MAT-file"),
    (edited("A = 1", "A = 0"), "problem: A is singular"),
    (STUDY.encode("utf-16"), "save it as UTF-8"),
    (STUDY.encode("utf-16-le"), "save it as UTF-8"),
    ("#" * (document.MAX_BYTES + 1), "the limit is 4"),
    (edited("GaussianLinear", "nowhere.Mine"), "beside the study file"),
    (edited("GaussianLinear", "mine.Clumsey"), "did you mean 'Clumsy'"),
    (edited("GaussianLinear", "mine.broken"), 'mine.py, line 15: return {}["key"]'),
    (edited("GaussianLinear", "unfinished.Mine"), "unfinished.py, line 2"),
    (edited("GaussianLinear", "needy.Mine"), "No module named 'absent'"),
    (edited('"LSA"\nstep_size = 0.5', '"tune"\nstructure = "PL"'), "for two time scales"),
]


@pytest.mark.parametrize(("text", "message"), MISTAKES, ids=[x for _, x in MISTAKES])
def test_a_mistake_is_named_before_anything_is_written(run, folder, text, message):
    files = {"mine.py": MINE, "unfinished.py": "\nclass", "needy.py": "import absent"}
    for name, content in (files | {"mine.npz": MINE, "mine.mat": MINE}).items():
        (folder / name).write_text(content)
    assert message in run(text, code=2).stderr
    assert not (folder / "study-results").exists()


@pytest.mark.parametrize("options", [[], ["--check"]])
def test_a_mistake_that_only_tracing_shows(run, folder, options):
    (folder / "mine.py").write_text(MINE)
    clumsy = edited("GaussianLinear", "mine.Clumsy")
    message = run(clumsy, *options, code=2).stderr
    assert "NameError" in message
    assert "mine.py, line 19: return undefined" in message
    assert "Traceback" in run(clumsy, "--traceback", *options, code=2).stderr
    assert "did you mean 'error'" in run('metrics = "eror"\n' + STUDY, *options, code=2).stderr


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[2].glob("examples/*.toml")), ids=str)
def test_an_example_builds(build, path):
    study, algorithms = build(path.read_bytes())
    assert len(algorithms) == study.settings


@pytest.mark.parametrize(
    ("module", "extra", "table"),
    [
        ("gymnasium", "gymnasium", '[problem]\ntype = "AverageRewardMDP"\nmdp = "FrozenLake-v1"\n'),
        ("dask", "dask", PROBLEM + '[executor]\ntype = "dask.distributed.Client"\n'),
        ("distributed", "dask", PROBLEM + '[executor]\ntype = "distributed.Client"\n'),
    ],
)
def test_a_missing_extra_is_named(module, extra, table, run, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    assert f'pip install ".[{extra}]"' in run(TOP + table + LSA, code=2).stderr


@pytest.mark.parametrize(
    ("A", "b"),
    [("1,0\n0,1\n", "0\n1.5\n2\n"), ("2,5,0,5\n0,5,2,5\n", "1,0\n"), ("2,5\n", "1,5\n")],
)
def test_a_misread_table_fails_by_its_shape_with_the_likely_causes(run, folder, A, b):
    (folder / "A.csv").write_text(A)
    (folder / "b.csv").write_text(b)
    problem = 'problem = { type = "GaussianLinear", A = "A.csv", b = "b.csv" }'
    text = f'steps = 1\nseeds = 1\n{problem}\nalgorithm = {{ type = "LSA", step_size = 0.1 }}'
    assert "header = true" in run(text, code=2).stderr

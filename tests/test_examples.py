import runpy
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("name", "metric", "share"),
    [("bilevel", "error", 0.02), ("compositional", "error", 1e-3), ("neural_policy", "gap", 0.1)],
)
def test_an_example_fuses_and_nears_its_exact_optimum(name, metric, share):
    result = runpy.run_path(Path(__file__).parents[1] / "examples" / f"{name}.py")["main"]()
    assert result.backend == "fused"
    assert result.mean(metric)[-1] < share * result.mean(metric)[0]

import inspect
import re
import runpy
from pathlib import Path

import tts_jax as tts

DOCS = Path(__file__).parents[1] / "docs"
PAGE = (DOCS / "reference.md").read_text("utf-8")


def test_the_reference_is_current():
    current = runpy.run_path(DOCS / "make_reference.py")["reference"]()
    assert current.splitlines() == PAGE.splitlines(), "a docstring changed: run `make reference`"


def test_the_reference_has_every_public_name():
    modules = {"tts": tts, "tts.catalog": tts.catalog, "tts.random": tts.random}
    modules["tts.theory"] = tts.theory
    names = {f"{prefix}.{name}" for prefix, module in modules.items() for name in module.__all__}
    headings = set(re.findall(r"(?m)^### (.*)", PAGE))
    assert names - headings - modules.keys() == {"tts.random.STREAM_VERSION"}


def test_the_reference_has_every_method_of_a_result_and_of_the_base_classes():
    for cls in (tts.Result, tts.Algorithm, tts.LinearProblem, tts.TwoTimeScaleProblem):
        entry = PAGE.split(f"### tts.{cls.__name__}\n")[1].split("###")[0]
        for name, _ in inspect.getmembers(cls):
            assert name.startswith("_") or re.search(rf"(?m)^- `{name}[(`]", entry), name

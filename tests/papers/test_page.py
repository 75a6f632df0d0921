"""Every name of code on the page about the papers exists."""

import ast
import inspect
import pkgutil
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from tts_jax.studies.papers import NAMES

PAGE = Path(__file__).parents[2] / "docs" / "papers.md"
NOT_CODE = {"chandrurec5/flsa_aistats", "tts-jax reproduce", "--quick", "claims.md", "claims.csv"}


def spans():
    blocks = MarkdownIt().enable("table").parse(PAGE.read_text("utf-8"))
    parts = (part for block in blocks for part in block.children or [])
    return {part.content for part in parts if part.type == "code_inline"}


def look_up(span):
    node = ast.parse(span, mode="eval").body
    call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
    owner, _, name = f"tts_jax.{ast.unparse(call.func)}".rpartition(".")
    if name not in getattr(pkgutil.resolve_name(owner), "__dataclass_fields__", {}):
        found = pkgutil.resolve_name(f"{owner}.{name}")
        if call.keywords:
            inspect.signature(found).bind_partial(**{word.arg: 0 for word in call.keywords})


def test_every_name_exists():
    for span in spans() - NOT_CODE - {"tts_jax", *NAMES}:
        look_up(span)


@pytest.mark.parametrize("span", ["LQR.gradiant", "theory.rho", "LSA(stepsize=...)"])
def test_a_wrong_name_is_caught(span):
    with pytest.raises((AttributeError, TypeError)):
        look_up(span)


def test_every_experiment_is_listed():
    assert set(NAMES) <= spans()

import ast
from pathlib import Path

import tts_jax

PACKAGE = Path(tts_jax.__file__).parent
# A place may import only from itself and from those after it.
ORDER = ["__main__", "cli", "studies", "__init__", "catalog", "tuning", "engine", "results"]
ORDER += ["theory", "algorithms", "problems", "fusion"]
ORDER += ["random", "schedules", "_contents", "_precision", "_arguments", "_series", "_warn"]
ORDER += ["_aligned", "_extras"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_down():
    for path in PACKAGE.rglob("*.py"):
        place = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        used = {name.split(".")[1] for name in imports(path) if name.startswith("tts_jax.")}
        assert used <= set(ORDER[ORDER.index(place) :]), path
        assert place != "fusion" or used <= {"fusion", "_aligned", "_series"}, path


def test_nothing_private_is_taken_from_jax():
    assert not [name for path in PACKAGE.rglob("*.py") for name in imports(path) if "._src" in name]

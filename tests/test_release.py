import re
import tomllib
from pathlib import Path

from tts_jax.engine import checkpoint
from tts_jax.random import STREAM_VERSION
from tts_jax.results import storage

ROOT = Path(__file__).parents[1]


def test_the_changelog_and_the_citation_give_the_current_versions():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]
    assert f"\nversion: {version}\n" in (ROOT / "CITATION.cff").read_text("utf-8")
    latest = (ROOT / "CHANGELOG.md").read_text("utf-8").split("\n## ")[1]
    assert latest.split()[0] == version
    assert dict(re.findall(r"\| \[(.*)\]\(.*\) \| (\d+) \|", latest)) == {
        "Result files": str(storage.FORMAT_VERSION),
        "Checkpoints": str(checkpoint.FORMAT_VERSION),
        "Random stream": str(STREAM_VERSION),
    }

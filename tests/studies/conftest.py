import sys

import pytest
from click.testing import CliRunner

from tts_jax import cli
from tts_jax.studies import job


@pytest.fixture
def folder(tmp_path):
    """The study's folder, which is not the working directory. Its modules are forgotten after."""
    yield tmp_path
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def command():
    def command(*arguments, code=0):
        outcome = CliRunner().invoke(cli.main, list(map(str, arguments)), catch_exceptions=False)
        assert outcome.exit_code == code, outcome.output
        assert "--traceback" in arguments or "Traceback" not in outcome.output
        return outcome

    return command


@pytest.fixture
def run(folder, command, monkeypatch):
    """Run a study's text, by default without the figures, which take most of the time."""

    def run(text, *options, code=0, figures=False):
        (folder / "study.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        with monkeypatch.context() as patch:
            if not figures:
                patch.setattr(job, "figures", lambda result: [])
            return command("run", folder / "study.toml", *options, code=code)

    return run

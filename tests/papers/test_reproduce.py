"""The table and the files, with stand-ins for the experiments."""

import matplotlib as mpl
import matplotlib.pyplot as plt
import pandas as pd
import pytest
from markdown_it import MarkdownIt

from tts_jax.studies.papers import claims, figures, reproduce, sharp, td


def stand_in(value):
    def run(figure, quick):
        figure.set_size_inches(1, 1)
        found = claims.Measurement(value, value - 0.01, value + 0.01, 'a, "b"')
        return [claims.claim("Theorem 9", "θ is small", "‖θ‖", found, most=1)]

    return run


@pytest.fixture(autouse=True)
def _stand_ins(monkeypatch):
    monkeypatch.setattr(sharp, "run", stand_in(0.5))
    monkeypatch.setattr(td, "run", stand_in(2.0))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_rows_are_returned_reported_and_written(tmp_path):
    lines, folder = [], tmp_path / "new" / "folder"
    found = reproduce(["td", "sharp", "td"], folder, False, lines.append)
    assert [(row.experiment, row.verdict) for row in found] == [
        ("td", "does not hold"),
        ("sharp", "holds"),
    ]
    text = "\n".join(lines)
    for part in "[2/2] sharp", "Theorem 9", "‖θ‖ ≤ 1", "2.000 [1.990, 2.010]", "holds: 1, does not":
        assert part in text

    files = contents(folder)
    own = {f"{name}.{suffix}" for name in ("td", "sharp") for suffix in ("png", "pdf", "json")}
    assert set(files) == own | {"claims.md", "claims.csv"}
    assert files["td.png"].startswith(b"\x89PNG")
    assert files["td.pdf"].startswith(b"%PDF")
    row = pd.read_csv(folder / "claims.csv", index_col="experiment").loc["td"]
    assert row[["quantity", "value", "low", "most", "remark"]].tolist() == [
        "‖θ‖",
        2,
        1.99,
        1,
        'a, "b"',
    ]
    page = MarkdownIt().enable("table").render(files["claims.md"].decode())
    assert page.count("<td>") == 10
    assert "<strong>does not hold</strong>" in page


def test_a_run_replaces_its_own_rows_and_nothing_else(tmp_path, monkeypatch):
    reproduce(["sharp", "td"], tmp_path, False, print)
    before = contents(tmp_path)
    (tmp_path / "claims.csv").write_text("edited;in a spreadsheet")
    monkeypatch.setattr(td, "run", stand_in(3.0))
    reproduce(["td"], tmp_path, False, print)
    monkeypatch.setattr(sharp, "run", stand_in(0.25))
    reproduce(["sharp"], tmp_path, True, print)

    rows = pd.read_csv(tmp_path / "claims.csv")[["experiment", "quick", "value"]].values.tolist()
    assert rows == [["sharp", False, 0.5], ["sharp", True, 0.25], ["td", False, 3]]
    after = contents(tmp_path)
    assert all(after[name] == before[name] for name in before if name.startswith("sharp"))
    assert b"(sharp-quick.png)" in after["claims.md"]


def test_an_interruption_keeps_what_was_finished(tmp_path, monkeypatch):
    def interrupt(figure, quick):
        raise KeyboardInterrupt

    reproduce(["td"], tmp_path, False, print)
    before = contents(tmp_path)
    monkeypatch.setattr(td, "run", interrupt)
    with pytest.raises(KeyboardInterrupt):
        reproduce(["sharp", "td"], tmp_path, False, print)
    assert pd.read_csv(tmp_path / "claims.csv")["experiment"].tolist() == ["sharp", "td"]
    assert contents(tmp_path)["td.pdf"] == before["td.pdf"]


def test_an_unknown_name_is_refused_before_any_work(tmp_path):
    with pytest.raises(ValueError, match=r"'tunr' is unknown \(did you mean 'tuner'"):
        reproduce(["sharp", "tunr"], tmp_path / "out", True, pytest.fail)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("text", ['{"mine": 1}', '[{"source": "x"}]', "[{", "", "3"])
def test_a_file_that_is_not_a_record_is_refused_and_kept(text, tmp_path):
    (tmp_path / "td.json").write_text(text)
    with pytest.raises(ValueError, match=r"td\.json does not hold the rows of 'td'"):
        reproduce(["td"], tmp_path, False, pytest.fail)
    assert contents(tmp_path) == {"td.json": text.encode()}


@pytest.mark.parametrize("name", ["td.png", "td.pdf", "claims.md"])
def test_a_figure_or_table_of_the_users_is_refused_and_kept(name, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(ValueError, match=f"{name} would be replaced"):
        reproduce(["td"], tmp_path, False, pytest.fail)
    assert contents(tmp_path) == {name: b"mine"}


def test_the_style_neither_takes_from_the_users_nor_changes_it():
    with mpl.rc_context({"font.size": 30, "axes.facecolor": "k"}):
        with figures.styled() as figure:
            (ax,) = figures.panels(figure, ("title", "x", "y"))
        assert (ax.xaxis.label.get_size(), ax.get_facecolor()) == (9, (1, 1, 1, 1))
        assert mpl.rcParams["font.size"] == 30
    assert not plt.get_fignums()

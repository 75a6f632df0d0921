import io
import os
import signal
import subprocess
import sys

import filelock
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import tts_jax as tts
from tts_jax.engine import workers
from tts_jax.studies import figures, papers, tables, tuned

STUDY = """
steps = 100
seeds = 8
metrics = "error"
problem = { type = "GaussianLinear", A = 1, b = 1, vector_noise = 1 }
algorithm = "LSA"
axes.step_size = [0.1, 0.5]
"""
TUNED = STUDY.replace('"LSA"', '"tune"').replace("step_size = [0.1, 0.5]", "matrix_noise = [1, 2]")


def build(step_size, **noise):
    return tts.LSA(tts.GaussianLinear(1, 1, vector_noise=1, **noise), step_size)


def in_python(steps=100, seeds=8):
    return tts.sweep(build, {"step_size": [0.1, 0.5]}, steps=steps, seeds=seeds, metrics="error")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def output(folder):
    return folder / "study-results"


@pytest.mark.filterwarnings("ignore::tts_jax.RateWarning")
def test_a_study_writes_what_python_computes(run, command, output, monkeypatch):
    monkeypatch.setattr(workers, "LOG_SECONDS", (0, 1))
    outcome, expected = run(STUDY, figures=True), in_python()
    assert tts.load(output / "result.nc").data.identical(expected.data)
    assert "100.0% done" in outcome.stderr
    assert not {"\r", "\x1b"} & set(outcome.output)

    summary, runs = pd.read_csv(output / "summary.csv"), expected.data["error"]
    assert summary[["step_size", "step"]].values.tolist() == [[0.1, 100], [0.5, 100]]
    np.testing.assert_allclose(summary["mean"], runs[..., -1].mean("seed"))
    np.testing.assert_allclose(summary["slope_low"], expected.rate()["low"])
    curves = pd.read_csv(output / "curves.csv").set_index(["step_size", "step"]).to_xarray()
    np.testing.assert_allclose(curves["mean"], runs.mean("seed"))
    for name in ["error-curves.png", "error-sweep.png"]:
        assert plt.imread(output / "figures" / name).std() > 0

    assert command("show", output).stdout == outcome.stdout
    assert f"{summary['slope'][1]:.3f}" in outcome.stdout
    assert command("show", output, "--csv").stdout == (output / "summary.csv").read_text(
        "utf-8-sig"
    )
    refitted = command("show", output / "result.nc", "--csv", "--window", "1", "1e1").stdout
    slopes = expected.rate(window=(1, 10))["slope"]
    np.testing.assert_allclose(pd.read_csv(io.StringIO(refitted))["slope"], slopes)
    assert "did you mean 'error'" in command("show", output, "--metric", "eror", code=2).stderr
    assert "not a saved result" in command("show", output / "curves.csv", code=2).stderr


def test_it_resumes_with_more_steps_and_seeds(run, output):
    run(STUDY)
    assert "holds 100.0%" in run("# A comment.\n" + STUDY.replace("0.5", '"1/2"')).stderr
    assert "holds 25.0%" in run(STUDY.replace("100", "200").replace("8", "16")).stderr
    assert tts.load(output / "result.nc").data.identical(in_python(200, 16).data)


def test_another_study_is_refused_and_replaces_nothing(run, output):
    run(STUDY)
    before = contents(output)
    edits = [
        (STUDY.replace("0.5", "0.6"), "differs in algorithm.step_size"),
        (STUDY.replace("b = 1", "b = 2"), "differs in algorithm.problem.b"),
        (STUDY.replace("8", "4"), "more seeds"),
        (STUDY.replace("100", "50"), "has reached step 100"),
        (TUNED, "use of tune"),
    ]
    for text, cause in edits:
        assert cause in run(text, code=3).stderr
        assert contents(output) == before
    (output / "checkpoint.sqlite").unlink()
    assert "no checkpoint" in run(edits[0][0], code=3).stderr
    assert (output / "result.nc").read_bytes() == before[output / "result.nc"]


@pytest.mark.parametrize("name", ["result.nc", "summary.csv", "tts-jax.json", "figures/a.png"])
def test_a_file_of_the_users_is_not_replaced(run, output, name):
    (output / name).parent.mkdir(parents=True)
    (output / name).write_text("mine")
    for options in [[], ["--check"]]:
        assert name.split("/")[0] in run(STUDY, *options, code=3).stderr
    assert contents(output) == {output / name: b"mine"}


def test_an_edited_output_is_kept_and_a_deleted_one_is_written_again(run, folder):
    run('output = "."\n' + STUDY)
    written = (folder / "summary.csv").read_text()
    (folder / "summary.csv").write_text("my notes")
    assert "summary.csv that was changed" in run(STUDY, "-o", folder, code=3).stderr
    (folder / "summary.csv").rename(folder / "notes.csv")
    run(STUDY, "-o", folder)
    assert (folder / "summary.csv").read_text() == written


def test_another_file_does_not_take_over_the_folder_but_a_renamed_one_does(run, command, output):
    run(STUDY)
    before, other = contents(output), output.parent / "other.toml"
    other.write_text('keep = "summary"\n' + STUDY)
    assert "another study file, study.toml" in command("run", other, "-o", output, code=3).stderr
    assert contents(output) == before
    other.write_text(STUDY)
    command("run", other, "-o", output, "--check")


def test_a_folder_that_cannot_be_written_is_found_by_the_check(run, folder, monkeypatch):
    assert "is a file" in run(STUDY, "--check", "-o", folder / "study.toml/out", code=3).stderr
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)  # root may write anywhere
    assert f"{folder} is read-only" in run(STUDY, "--check", code=1).stderr


def test_a_second_job_is_turned_away(run, output):
    output.mkdir()
    with filelock.FileLock(output / ".tts-jax.lock"):
        assert f"error: {output} is in use" in run(STUDY, code=4).stderr
    assert not (output / "checkpoint.sqlite").exists()


def test_a_full_disk_leaves_whole_files_and_the_study_recovers(run, output, monkeypatch):
    def fail(table, file):
        file.write("half")
        raise OSError(28, "No space left on device")

    run(STUDY)
    before, longer = (output / "summary.csv").read_text(), STUDY.replace("100", "200")
    with monkeypatch.context() as patch:
        patch.setattr(tables, "write_csv", fail)
        assert "No space left" in run(longer, code=1).stderr
    assert (output / "summary.csv").read_text() == before
    run(longer)
    assert pd.read_csv(output / "summary.csv")["step"].tolist() == [200, 200]


def test_a_tuned_study_resumes_with_the_same_choices(run, output, monkeypatch):
    calls = []

    def tune(problem, steps, progress):
        calls.append(steps)
        if len(calls) == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        return tts.tune(problem, steps)

    monkeypatch.setattr(tuned, "tune", tune)
    assert "stopped by SIGTERM" in run(TUNED, code=143).stderr
    run(TUNED)
    assert "as tuned for 100 steps" in run(TUNED.replace("100", "1000")).stderr
    assert calls == [100] * 3

    def in_python(matrix_noise):
        return tts.tune(tts.GaussianLinear(1, 1, matrix_noise, 1), 100)

    expected = tts.sweep(in_python, {"matrix_noise": [1, 2]}, steps=1000, seeds=8, metrics="error")
    assert tts.load(output / "result.nc").data.identical(expected.data)
    before, longer = contents(output), TUNED.replace("100", "1000")
    run(longer.replace("[1, 2]", "[1, 3]"), code=3)
    run(longer.replace('"tune"', '{ type = "tune", metric = "last_error" }'), code=3)
    assert contents(output) == before


def test_two_time_scales_are_kept_exactly_and_tuned_again_after_an_edit(run, output, monkeypatch):
    study = """
        steps = 10
        seeds = 2
        problem = "catalog.strongly_convex"
        algorithm = "tune"
        axes.pilots = [1, 2]
    """
    made = []

    def tune(problem, steps, pilots, progress):
        laws = tts.PowerLaw(1 / 3, 1, steps), tts.PowerLaw(0.1, 2 / 3, 7)
        made.append(tts.TwoTimeScaleSGD(problem, *laws, warmup=pilots))
        if len(made) == 2:
            raise KeyboardInterrupt
        return made[-1]

    monkeypatch.setattr(tuned, "tune", tune)
    run(study.replace("10", "20"), code=130)
    run(study)
    expected = tts.sweep(lambda pilots: made[1 + pilots], {"pilots": [1, 2]}, steps=10, seeds=2)
    assert tts.load(output / "result.nc").data.identical(expected.data)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"error"', '"eror"', "did you mean 'error'"),
        ("seeds = 8", "seeds = 8\nexecutor = 4", "executor is 4"),
        ("100\nseeds = 8", "1e6\nseeds = 1e6\nrecord.range = [0, 1e6]", "GB"),
    ],
)
def test_a_mistake_comes_before_the_tuning(run, monkeypatch, old, new, message):
    monkeypatch.setattr(tuned, "tune", None)
    assert message in run(TUNED.replace(old, new), code=2).stderr


def test_the_options_of_run_apply(run, output):
    options = """
        keep = "summary"
        record = { geomspace = [1, 100, 4] }
        executor = { type = "concurrent.futures.ThreadPoolExecutor", max_workers = 1 }
    """
    run(options + STUDY.replace("seeds = 8", "seeds.range = [10, 18]"))
    result = tts.load(output / "result.nc")
    assert result.data["step"].values.tolist() == [1, 5, 22, 100]
    assert "group" in result.data.dims
    np.testing.assert_allclose(result.mean()[:, -1], in_python(seeds=range(10, 18)).mean()[:, -1])


def test_check_writes_nothing(run, output):
    assert "is in order" in run(TUNED, "--check").stdout
    assert not output.exists()


def test_a_study_that_loses_every_run_says_so(run, output):
    assert "every run was lost" in run(STUDY.replace("0.1, 0.5", "1e9, 2e9"), code=5).stderr
    assert pd.read_csv(output / "summary.csv")["lost"].tolist() == [1, 1]


def test_the_users_names_stay_text(run, output):
    axis = """axes.metric = { "=1+1" = 0.1, "α, \\"$x^$\\"" = 0.5 }\nrecord = [100]"""
    text = STUDY.replace('"LSA"', '{ type = "LSA", step_size.axis = "metric" }')
    run(text.replace("axes.step_size = [0.1, 0.5]", axis))
    assert pd.read_csv(output / "summary.csv")["axes.metric"].tolist() == ["'=1+1", 'α, "$x^$"']
    assert (output / "summary.csv").read_bytes().startswith(b"\xef\xbb\xbf")


def test_more_axes_become_panels(monkeypatch):
    monkeypatch.setattr(figures, "MAX_PANELS", 4)
    axes = {"step_size": np.geomspace(0.01, 0.5, 7), "matrix_noise": [0, 0.1, 0.2], "$x^$": [1, 2]}
    grid = tts.sweep(lambda **x: build(x["step_size"]), axes, steps=10, seeds=8, metrics="error")
    drawn = dict(figures.figures(grid))
    assert len(drawn["error-curves.png"].axes) == 4
    cuts = "shown: 6 of 7 values of step_size; 2 of 3 values of matrix_noise"
    assert drawn["error-curves.png"].get_supxlabel() == cuts
    panels = drawn["error-sweep.png"].subfigs
    assert [panel.get_suptitle() for panel in panels] == ["$x^$ = 1", "$x^$ = 2"]
    drawn["error-sweep.png"].draw_without_rendering()  # which would fail on that as mathtext


def test_a_batch_job_stops_on_sigterm_and_resumes(run, folder, output):
    endless = STUDY.replace("100", "1e12")
    (folder / "study.toml").write_text(endless)
    line = [sys.executable, "-m", "tts_jax", "run", folder / "study.toml"]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as job:
        try:
            assert any("% done" in line for line in job.stderr)
            run(endless, code=4)
            job.terminate()
            assert job.wait(60) == 143
            assert job.stderr.read().endswith("by SIGTERM; run the same command to resume\n")
        finally:
            job.kill()
    assert "has reached step" in run(STUDY, code=3).stderr


def test_reproduce_passes_on_its_arguments(command, folder, monkeypatch):
    assert "did you mean 'sharp'" in command("reproduce", "shrap", "-o", folder, code=2).stderr
    assert all(name in command("reproduce", "--help").stdout for name in papers.NAMES)
    monkeypatch.setattr(papers, "reproduce", lambda *given: given[-1](repr(given[:-1])))
    said = command("reproduce", "sharp", "--quick", "--output", folder).stdout
    assert said == f"{(('sharp',), folder, True)}\n"


def test_the_version(command):
    assert command("--version").stdout == f"tts-jax, version {in_python().versions['tts_jax']}\n"

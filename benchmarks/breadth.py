"""Time every problem and algorithm as users meet them, on one core, at sizes drawn at random."""

import argparse
import contextlib
import functools
import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
import tracemalloc
import warnings
from pathlib import Path
from unittest import mock

import cases
import jax
import numpy as np
import workloads
from workloads import seconds

import tts_jax as tts
from tts_jax.engine.runs import Runs

SETTINGS, PLANNED = 32, 10_000
MOST_FOR_METRICS, MOST_FOR_PLANNING, MOST_FOR_FIRST_RESULT = 0.25, 3, 4


def heading(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


def row(*cells: object) -> None:
    print(
        "|",
        " | ".join(f"{x:.2f}" if isinstance(x, float) else str(x) for x in cells),
        "|",
        flush=True,
    )


def python(*arguments: object) -> float:
    """Return the seconds that a new process takes. It can import from this folder."""
    path = os.pathsep.join([str(Path(__file__).parent), *filter(None, [os.getenv("PYTHONPATH")])])
    command, environment = [sys.executable, *map(str, arguments)], os.environ | {"PYTHONPATH": path}
    start = time.perf_counter()
    ended = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    return time.perf_counter() - start


@contextlib.contextmanager
def timing_metrics():
    """Yield a list that gathers the seconds of each recorded step."""
    times, measure = [], Runs.measure

    def timed(*arguments, **options):
        start = time.perf_counter()
        values = measure(*arguments, **options)
        times.append(time.perf_counter() - start)
        return values

    with mock.patch.object(Runs, "measure", timed):
        yield times


def command_line(title: str, seed: int, folder: str) -> float:
    """Time a small study with its files and figures. A second call finds it finished."""
    name, path = json.dumps(title), Path(folder, f"{list(cases.CASES).index(title)}.toml")
    path.write_text(
        "steps = 1e4\nseeds = 128\n"
        f'problem = {{ type = "cases.problem", title = {name}, seed = {seed} }}\n'
        f'algorithm = {{ type = "cases.algorithm", title = {name} }}\n'
    )
    return python("-m", "tts_jax", "run", path)


def study(title: str, size: str, problem) -> tuple[tts.Result, list[str]]:
    """Print the row of a case. Return its result, and the targets that it missed."""
    case, results, missed = cases.CASES[title], [], []
    axes, swept_steps = {"x": np.geomspace(0.1, 1, SETTINGS)}, min(case.steps, 20_000)

    def build(x=1.0):
        return case.algorithm(problem, x)

    def run():
        results[:] = [tts.run(build(), steps=case.steps, seeds=case.seeds, progress=False)]

    def sweep():
        tts.sweep(build, axes, steps=swept_steps, seeds=case.seeds // SETTINGS, progress=False)

    cold = seconds(run)
    with timing_metrics() as times:
        warm = seconds(run)
    (result,), share, cold_sweep, swept = results, sum(times) / warm, seconds(sweep), seconds(sweep)
    row(
        title + " (scan)" * (result.backend == "scan"),
        size,
        f"{warm / (case.steps * case.seeds) * 1e9:.0f}",
        f"{share:.0%}",
        f"{swept / (swept_steps * case.seeds) * 1e9:.0f}",
        f"{cold - warm:+.1f}",
        f"{cold_sweep - swept:+.1f}",
    )
    if lost := int(result.data["diverged"].sum()):
        missed.append(f"{title}, {size}: {lost} runs were lost, so its figures mean little")
    if title in cases.PROBLEMS and share > MOST_FOR_METRICS:
        missed.append(f"{title}, {size}: metrics take {share:.0%}")
    return result, missed


def studies(titles: list[str], seed: int, folder: str) -> list[str]:
    """Print a table of the studies, and one of the work around each new problem or algorithm."""
    heading(
        "Study", "Size", "`run`, ns", "Metrics", "`sweep`, ns", "Cold `run`, s", "Cold `sweep`, s"
    )
    missed, around, seen = [], [], set()
    for title in titles:
        size, make = cases.drawn(title, seed)
        building, problem = seconds(make), make()
        result, misses = study(title, size, problem)
        missed += misses
        if new := {type(problem), type(result.algorithms.item())} - seen:
            seen |= new
            tune = functools.partial(tts.tune, problem, 10**4)
            tuning = seconds(tune) if type(problem) in new else ""
            analysis = analyse(result, folder)
            around.append((title, building, *analysis, tuning, command_line(title, seed, folder)))
    heading("Seconds", "Problem", "`rate`", "`plot`", "`save`", "`tune`", "Command line")
    for cells in around:
        row(*cells)
    title = around[0][0]
    print(
        f"\nThe command again, once {title} is finished: {command_line(title, seed, folder):.1f} s"
    )
    return missed


def analyse(result: tts.Result, folder: str) -> list[float]:
    import matplotlib.pyplot as plt

    def plot():
        figure = result.plot().figure
        figure.savefig(f"{folder}/plot.png")
        plt.close(figure)

    return list(map(seconds, (result.rate, plot, lambda: result.save(f"{folder}/result.nc"))))


def planning(seed: int) -> list[str]:
    """Time sweeps of one seed and one step, once they are compiled."""
    heading(
        f"Planning {PLANNED:,} step sizes",
        "Size",
        "Seconds",
        "The problem, MB",
        "Peak MB for 1,000",
    )
    missed = []
    for title, size, make in [
        ("Gaussian LSA", *cases.drawn("Gaussian LSA", seed)),
        ("LQR", *cases.drawn("LQR", seed)),
        (
            "Least squares",
            *cases.least_squares(np.random.default_rng(seed), (10**5, 10**6), (8, 16)),
        ),
    ]:
        problem, case = make(), cases.CASES[title]

        def sweep(count, problem=problem, case=case):
            axes = {"x": np.geomspace(0.1, 1, count)}
            tts.sweep(lambda x: case.algorithm(problem, x), axes, steps=1, seeds=1, record=[1])

        sweep(1000)
        taken = seconds(functools.partial(sweep, PLANNED))
        tracemalloc.start()
        sweep(1000)
        peak = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        own = sum(leaf.nbytes for leaf in jax.tree.leaves(problem)) / 1e6
        row(title, size, f"{taken:.1f}", f"{own:.0f}", f"{peak:.0f}")
        missed += [f"planning {title}: {taken:.1f} s"] * (taken > MOST_FOR_PLANNING)
        missed += [f"planning {title}: {peak:.0f} MB"] * (peak > 4 * own + 50)
    return missed


def first_result() -> list[str]:
    def until_done(code: str) -> float:
        program = (
            f"import os, tts_jax as tts, workloads\n{code}\nos._exit(0)"  # without the teardown
        )
        return min(python("-c", program) for _ in range(2))

    taken = until_done('tts.run(workloads.lqr(critic="whitened"), steps=10**4, seeds=256)')
    importing = until_done("")
    print(
        f"\nNew process to first result, LQR, 256 seeds x 1e4 steps: {taken:.1f} s, "
        f"of which {importing:.1f} s are Python and imports"
    )
    return [f"first result: {taken:.1f} s"] * (taken > MOST_FOR_FIRST_RESULT)


def measure(seed: int, only: str) -> list[str]:
    warnings.simplefilter("ignore", UserWarning)  # the studies are too short for their rates
    titles, missed = [title for title in cases.CASES if re.search(only, title)], []
    # The process's own first calls, such as Matplotlib's import, are no part of any row.
    with tempfile.TemporaryDirectory() as folder:
        analyse(tts.run(workloads.lsa(9), steps=100, seeds=2), folder)
        missed += studies(titles, seed, folder) if titles else []
    missed += planning(seed) if re.search(only, "planning") else []
    return missed + (first_result() if re.search(only, "first result") else [])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int, nargs="?", default=secrets.randbelow(10**6))
    parser.add_argument(
        "--only", default="", help='a pattern for titles, "planning" and "first result"'
    )
    arguments = parser.parse_args()
    if len(cores := os.sched_getaffinity(0)) > 1:  # start again, as libraries have counted them
        os.sched_setaffinity(0, [max(cores)])
        os.execv(sys.executable, sys.orig_argv)
    print(
        f"Sizes are drawn from seed {arguments.seed}. A step of one run is in ns; cold calls add s."
    )
    missed = measure(arguments.seed, arguments.only)
    print("\nTargets missed:", "; ".join(missed) or "none", "\n")

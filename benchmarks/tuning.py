"""Score `tune` and `diagnose` on random problems: `python benchmarks/tuning.py [draw [name…]]`.

Draws 0 and 1 served to develop the rule. Times are processor seconds, with nothing left to compile.
"""

import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from tuning_problems import draw

import tts_jax as tts

STEPS, SEEDS = 10**5, 1024
# The grid multiplies the scales of α and β. For LSA it sets the step size and the burn-in.
SCALES = [1 / 30, 1 / 10, 1 / 3, 1, 3, 10, 30]
BURN_INS = [0, 1 / 300, 1 / 100, 1 / 30, 1 / 10, 1 / 4, 1 / 2]
GRID_SEEDS = range(SEEDS, SEEDS + 32)
LONGEST = 10**6  # of the studies that test a slope


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    began = time.process_time()
    return call(), time.process_time() - began


def best_of_grid(tuned: Any, metric: str) -> Any:
    def scaled(law: tts.PowerLaw, factor: float) -> tts.PowerLaw:
        return tts.PowerLaw(factor * law.scale, law.exponent, law.offset)

    def build(first: float, second: float) -> tts.Algorithm:
        if isinstance(tuned, tts.LSA):
            return tts.LSA(tuned.problem, first * tuned.step_size, burn_in=int(second * STEPS))
        steps = scaled(tuned.alpha, first), scaled(tuned.beta, second)
        return tts.TwoTimeScaleSGD(tuned.problem, *steps, warmup=tuned.warmup)

    axes = {"first": SCALES, "second": BURN_INS if isinstance(tuned, tts.LSA) else SCALES}
    grid = tts.sweep(build, axes, steps=STEPS, seeds=GRID_SEEDS, record=[STEPS], metrics=metric)
    return build(**grid.best())


def score(problem: Any) -> dict[str, Any]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", tts.HorizonWarning)
        tts.run(tts.tune(problem, STEPS), steps=1, seeds=SEEDS)
    tuned, tuning = timed(lambda: tts.tune(problem, STEPS))
    study, studying = timed(lambda: tts.run(tuned, steps=STEPS, seeds=SEEDS))
    report = tts.diagnose(tuned, STEPS)
    metric = report.metric
    rival = tts.run(best_of_grid(tuned, metric), steps=STEPS, seeds=SEEDS, record=[STEPS])
    # A rival that loses runs is judged by its survivors, which favours it.
    errors = study.mean(metric).values[-1], rival.mean(metric, survivors=True).values[-1]
    row = {
        "lost": int(study.data["diverged"].sum()),
        "ratio": errors[0] / errors[1],
        "flagged": any(x.category is tts.HorizonWarning for x in caught),
        "time": tuning / studying,
        "alarms": len(report.alarms),
        "min_steps": report.min_steps or np.nan,
        "slope": np.nan,
        "constant": np.nan,
    }
    if row["min_steps"] <= LONGEST:
        if (steps := int(max(row["min_steps"], STEPS))) > STEPS:
            study = tts.run(tuned, steps=steps, seeds=SEEDS, metrics=metric)
        row["slope"] = study.rate(metric).slope - report.slope
        has_constant = isinstance(problem, tts.LQR) and report.constant is not None
        if has_constant and tuned.alpha(steps) < 0.2 * tuned.beta(steps):
            measured = study.mean(metric).values[-1]
            row["constant"] = report.constant * steps**report.slope / measured - 1
    return row


def summarise(rows: list[dict[str, Any]]) -> None:
    column = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    print(f"\n{column['lost'].sum()} of {SEEDS * len(rows):,} runs lost")
    print(f"{np.count_nonzero(column['alarms'])} problems with an alarm")
    for name, ratios in {
        "all": column["ratio"],
        "unflagged": column["ratio"][~column["flagged"]],
    }.items():
        print(
            f"{name}: {len(ratios)} problems, {np.sum(ratios <= 2)} within 2x of the grid's best, "
            f"{np.sum(ratios <= 10)} within 10x; median {np.median(ratios):.2f}, "
            f"worst {ratios.max(initial=0):.2f}"
        )
    print(
        "tuning over study: median {:.2f}, worst {:.2f}".format(
            *np.quantile(column["time"], [0.5, 1])
        )
    )
    for name, limit in {"slope": 0.1, "constant": 0.15}.items():
        misses = np.abs(column[name][np.isfinite(column[name])])
        within, worst = np.sum(misses <= limit), misses.max(initial=0)
        print(f"{name}: {within} of {len(misses)} within {limit}; worst {worst:.3f}")


def main(seed: str = "2", *names: str) -> None:
    warnings.simplefilter("ignore")  # the grid holds bad settings on purpose
    rows = []
    for name, problem in draw(int(seed)):
        if any(part in name for part in names or [""]):
            rows.append(row := score(problem))
            print(f"{name:36}", *(f"{key} {value:<8.3g}" for key, value in row.items()), flush=True)
    summarise(rows)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""How near the step-size tuners come to the exact mean-square threshold α_ms.

The paper's problems get 1,000 trials each. The others, and the matrix-free method, get a tenth of
that. Pass a number for a quicker look: `python benchmarks/tuners.py 100`.
"""

import sys
import warnings

import numpy as np

import tts_jax as tts

NOISES = (0, 2, 5, 10, 20)
STEPS = 5000
SMALL = 1 / 16


def random_problem(generator: np.random.Generator, markov: bool) -> tts.FiniteLinear:
    """Four samples about a Hurwitz mean, with d up to 5, in units that span four decades."""
    size = generator.integers(1, 6)
    mean, noise = generator.normal(size=(size, size)), generator.normal(size=(4, size, size))
    mean += (generator.uniform(0.05, 1) - np.linalg.eigvals(mean).real.min()) * np.eye(size)
    As = mean + 10 ** generator.uniform(-1, 0.5) * (noise - noise.mean(0))
    stay = generator.choice([0.5, 0.9, 0.97])
    moves = stay * np.eye(4) + (1 - stay) / 4 if markov else None
    bs = generator.normal(size=(4, size))
    return tts.FiniteLinear(10 ** generator.uniform(-1, 3) * As, bs, transitions=moves)


def regression(generator: np.random.Generator) -> tts.LeastSquares:
    """Heavy-tailed features of unequal scale, with d = 40."""
    X = generator.standard_t(5, (500, 40)) * 10 ** generator.uniform(-1, 0, 40)
    return tts.LeastSquares(X, generator.normal(size=500))


def families(trials: int) -> dict[str, list]:
    """Return a problem for each trial."""
    generator = np.random.default_rng(2018)
    paper = {f"σ_A = {noise}": [tts.catalog.noisy_rotation(noise)] * trials for noise in NOISES}
    shear = tts.GaussianLinear([[1, 10], [0, 1]], [1, 1], 0.01)
    few = range(max(trials // 10, 1))
    return paper | {
        "random, i.i.d.": [random_problem(generator, False) for _ in few],
        "random, Markov": [random_problem(generator, True) for _ in few],
        "least squares, d = 40": [regression(generator) for _ in few],
        "A = [[1, 10], [0, 1]]": [shear for _ in few],
    }


def halving(problems: list, first: float, steps: int = STEPS, **options) -> np.ndarray:
    """Return the last step sizes. Each trial has a seed of its own."""
    step_sizes = np.empty(len(problems))
    for key, problem in {id(problem): problem for problem in problems}.items():
        seeds = [i for i, other in enumerate(problems) if id(other) == key]
        algorithm = tts.HalvingLSA(problem, first, **options)
        result = tts.run(algorithm, steps=steps, seeds=seeds, record=[steps], progress=False)
        step_sizes[seeds] = result.final["step_size"]
    return step_sizes


def estimates(problems: list, method: str) -> tuple[np.ndarray, str]:
    """Return the step sizes, NaN where one was refused, and what they took."""
    found = []
    for seed, problem in enumerate(problems):
        try:
            estimate = tts.estimate_step_size(problem, method=method, seed=seed)
            found.append((estimate.step_size, estimate.samples, bool(estimate.notes)))
        except ValueError:
            found.append((np.nan, np.nan, True))
    step_sizes, samples, doubts = np.transpose(found)
    return step_sizes, f" {doubts.mean():.1%} | {np.nanmedian(samples):,.0f} |"


def report(title: str, problems: list, step_sizes: np.ndarray, more: str = "") -> np.ndarray:
    limits = {id(problem): problem for problem in problems}
    limits = {key: tts.theory.max_step_size(problem) for key, problem in limits.items()}
    ratios = step_sizes / [limits[id(problem)] for problem in problems]
    quantiles = ", ".join(f"{x:.2g}" for x in np.nanquantile(ratios, [0.1, 0.5, 0.9]))
    shares = f"{np.mean(ratios >= 1):.1%} | {np.mean(ratios < SMALL):.1%}"
    print(f"| {title} | {quantiles} | {shares} |{more}", flush=True)
    return ratios


def on_target(ratios: np.ndarray, factor: float) -> bool:
    """Tell whether 99% of trials are stable, with a median within a factor of the threshold."""
    return bool(np.mean(ratios < 1) >= 0.99 and np.nanmedian(ratios) >= 1 / factor)


def heading(title: str, *more: str) -> None:
    columns = [title, "α/α_ms: 10%, 50%, 90%", "unstable", "small", *more]
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def main(trials: int) -> list[str]:
    """Print the tables, and return the targets that were missed."""
    missed, cases = [], families(trials)
    heading("`HalvingLSA`")
    for title, problems in cases.items():
        ratios = report(title, problems, halving(problems, 1 if "σ" in title else 100))
        if "σ" in title and not on_target(ratios, 32):
            missed.append(f"HalvingLSA at {title}")
    chains = cases["random, Markov"]
    report(f"random, Markov, {20 * STEPS:,} steps", chains, halving(chains, 100, 20 * STEPS))

    heading("σ_A = 10, from θ₀")
    variants = {
        "default": {},
        "norm test": {"test": "norm"},
        "as printed": {"test": "norm", "restart": False},
    }
    for name, options in variants.items():
        for start, shift in [(0, 0), (1, 0), (1, 1000)]:
            problems, initial = (
                [tts.catalog.noisy_rotation(10, shift)] * trials,
                np.add([start, 0], shift),
            )
            title = f"{name}, ({start}, 0)" + f", all shifted by {shift}" * bool(shift)
            report(title, problems, halving(problems, 1, initial=initial, **options))

    for method, factor in {"plug-in": 5, "matrix-free": 32}.items():
        heading(f'`method="{method}"`', "doubted or refused", "median samples")
        for title, problems in cases.items():
            if method == "plug-in" and "40" in title:
                continue
            tried = problems if method == "plug-in" else problems[: max(trials // 10, 1)]
            ratios = report(title, tried, *estimates(tried, method))
            if "σ" in title and not on_target(ratios, factor):
                missed.append(f"{method} at {title}")
    return missed


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)  # the tables count what the tuners warn of
    missed = main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
    print("\nTargets missed:", "; ".join(missed) or "none", "\n")

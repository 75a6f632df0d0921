"""Two studies, one from each paper. Prints their rates, and writes figures and results.

Usage: python examples/demo.py [folder]
"""

import sys
import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import tts_jax as tts


def actor_critic(folder: Path, ax: plt.Axes) -> None:
    print("LQR actor-critic: alpha = 2/(k + 1000), beta = 0.2/(k + 1000)^(2/3)", flush=True)
    sgd = tts.TwoTimeScaleSGD(
        tts.catalog.paper_lqr(critic="implicit"),
        alpha=tts.PowerLaw(2, 1, offset=1000),
        beta=tts.PowerLaw(0.2, 2 / 3, offset=1000),
    )
    result = tts.run(sgd, steps=2_000_000, seeds=1024, progress=True)
    print(result)
    print("rate of the gap:", result.rate("gap"))

    result.plot("gap", slopes=-1, ax=ax)
    result.plot("critic_error", slopes=[], ax=ax)
    ax.set(ylabel="mean over 1,024 runs", title="LQR actor-critic")
    result.save(folder / "lqr.nc")


def averaged_lsa(folder: Path, ax: plt.Axes) -> None:
    print("\nAveraged linear SA: step size against matrix noise", flush=True)

    def build(step_size: float, noise: float) -> tts.LSA:
        problem = tts.GaussianLinear([[1, -10], [10, 1]], [-9, 11], matrix_noise=noise)
        return tts.LSA(problem, step_size)

    axes = {"step_size": 2.0 ** np.arange(-15, -4), "noise": [2, 4, 6, 8, 10]}
    grid = tts.sweep(build, axes, steps=500_000, seeds=128, progress=True)
    print(grid)
    for noise in axes["noise"]:
        best = grid.sel(noise=noise).best("error")["step_size"]
        rate = grid.sel(noise=noise, step_size=2.0**-8).rate("error")
        print(f"noise {noise:2}: best step size {best:.1e}; at 2^-8, {rate}")

    grid.sel(noise=[2, 6, 10], step_size=slice(2.0**-8)).plot("error", ax=ax)
    ax.set_title("Averaged linear SA")
    grid.plot("error", kind="heatmap").figure.savefig(folder / "lsa-heatmap.png", dpi=130)
    some = grid.sel(noise=6, step_size=axes["step_size"][::2])
    some.plot("error", slopes=-1).figure.savefig(folder / "lsa-curves.png", dpi=130)
    grid.save(folder / "lsa.nc")


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "figures")
    folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore", tts.RateWarning)  # a printed rate shows its own notes
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.2), layout="constrained")
    actor_critic(folder, left)
    averaged_lsa(folder, right)
    figure.savefig(folder / "demo.png", dpi=130)
    print(f"\nFigures and results are in {folder}/")

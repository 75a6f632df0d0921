"""On an NVIDIA GPU: check that the fused kernel agrees with scan, then time it beside its peers.

The exit status is 0 only if everything agrees and, on an H100, every target is met.
"""

import sys
import warnings

import jax
import numpy as np
import peers
import workloads

import tts_jax as tts
from tts_jax.fusion import default_device, launcher

# Runs, the steps for fused and for scan, and the least speed-up over plain JAX on an H100.
SIZES = [(4096, 2_000_000, 20_000, 20), (1_048_576, 100_000, 2000, 5)]
WORKLOADS = {
    "LSA, d = 2": ("lsa", {"features": 2}),
    "LQR 3x2, plain": ("lqr", {"states": 3, "actions": 2}),
    "Actor-critic 32x4": ("actor_critic", {"states": 32, "actions": 4}),
    "TDC, 8 features": ("tdc", {"states": 32, "features": 8}),
}
# Normal draws are made in float32, which the back ends round differently.
TOLERANCE = 1e-5


def cases() -> dict[str, tts.Algorithm]:
    """Return an algorithm for each kind of built-in problem."""
    rng = np.random.default_rng(0)
    X, moves = rng.normal(size=(50, 3)), [[0.9, 0.1], [0.2, 0.8]]
    timed = {title: getattr(workloads, name)(**sizes) for title, (name, sizes) in WORKLOADS.items()}
    return timed | {
        "LQR 3x2, whitened": workloads.lqr(critic="whitened"),
        "LQR 3x2, implicit": workloads.lqr(critic="implicit"),
        "Average reward": tts.TwoTimeScaleSGD(
            tts.AverageRewardMDP(tts.catalog.garnet()), 0.02, 0.1
        ),
        "Markov LSA": tts.LSA(tts.FiniteLinear([0.5, 2], [1, -1], transitions=moves), 0.1),
        "Least squares": tts.LSA(tts.LeastSquares(X, rng.normal(size=50)), 0.02),
    }


def agreement(steps: int = 2000, seeds: int = 1000) -> list[str]:
    """Print how far fused is from scan, and return the cases in which that is too far."""
    failed = []
    print("| Problem | auto ran | Largest difference from scan |\n|---|---|---|")
    for title, algorithm in cases().items():
        auto, scan = (
            tts.run(algorithm, steps=steps, seeds=seeds, backend=backend, progress=False)
            for backend in ("auto", "scan")
        )
        pairs = [(auto.final["theta"], scan.final["theta"])]
        pairs += [(auto.data[x].values, scan.data[x].values) for x in scan.data if x != "diverged"]
        # Each difference is relative to the largest value of its kind. NaN fails.
        worst = np.max([np.abs(x - y).max() / np.abs(y).max() for x, y in pairs])
        print(f"| {title} | {auto.backend} | {worst:.1e} |", flush=True)
        if auto.backend != "fused" or not worst <= TOLERANCE:
            failed.append(title)
    return failed


def nanoseconds(algorithm: tts.Algorithm, backend: str, runs: int, steps: int) -> float:
    """Return the warm time per step of one run. Like plain JAX, it keeps only the end."""

    def study(steps: int) -> None:
        options = {"seeds": runs, "record": [steps], "backend": backend, "progress": False}
        assert not tts.run(algorithm, steps=steps, **options).data["diverged"].any()

    study(10)
    return workloads.seconds(lambda: study(steps), repeats=2) / (runs * steps) * 1e9


def speed(sizes: list[tuple[int, int, int, float]] = SIZES) -> list[str]:
    """Print the timings, and return the targets that were missed."""
    missed = []
    print("| Workload | Runs | fused | scan | plain JAX | Target |\n|---|---|---|---|---|---|")
    for runs, fused_steps, scan_steps, target in sizes:
        for title, (name, options) in WORKLOADS.items():
            algorithm = getattr(workloads, name)(**options)
            fused = nanoseconds(algorithm, "fused", runs, fused_steps)
            others = (
                nanoseconds(algorithm, "scan", runs, scan_steps),
                peers.plain_jax(name, **options, runs=runs),
            )
            cells = [title, f"{runs:,}", f"{fused:.3g}"]
            cells += [f"{x:.3g} ({x / fused:.1f}x)" for x in others]
            print("|", " | ".join(cells), f"| {target}x |", flush=True)
            if others[1] / fused < target:
                missed.append(f"{title} at {runs:,} runs")
    return missed


def main() -> str | None:
    """Return what is wrong, if anything is."""
    device = default_device()
    if not launcher.is_nvidia(device):
        return f"gpu-check needs an NVIDIA GPU, and JAX's default device is {device!r}"
    if error := launcher.import_error():
        return f"gpu-check needs the extra cuda12 or cuda13: {error}"
    print(f"{device.device_kind}, {device.client.platform_version}\n")
    warnings.simplefilter("always", tts.FallbackWarning)
    with jax.default_device(device):  # one GPU, as plain JAX uses
        if failed := agreement():
            return "Fused does not agree with scan: " + "; ".join(failed)
        print("\nNanoseconds per step of one run, and the speed-up of fused\n")
        missed = speed()
    print("\nTargets for an H100 that were missed:", "; ".join(missed) or "none")
    return "A target was missed" if missed and "H100" in device.device_kind else None


if __name__ == "__main__":
    sys.exit(main())

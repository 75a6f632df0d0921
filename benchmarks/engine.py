"""Time what surrounds the loop: short studies, the analysis of large ones, Ctrl-C, and memory."""

import signal
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from workloads import lqr, lsa, seconds

import tts_jax as tts


def python(code: str, **options) -> subprocess.Popen:
    program = "import tts_jax as tts, workloads\n" + code
    return subprocess.Popen(
        [sys.executable, "-c", program],
        cwd=Path(__file__).parent,
        stdout=subprocess.PIPE,
        **options,
    )


def peak_megabytes(steps: int) -> float:
    code = f"""tts.run(workloads.lsa(), steps={steps}, seeds=256)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])"""
    return int(python(code).communicate()[0]) / 1024


def seconds_to_stop(backend: str) -> float:
    """Return the time from Ctrl-C to the end of the process."""
    code = f"""tts.run(workloads.lqr(), steps=1, seeds=4096, backend="{backend}")
print(flush=True)
tts.run(workloads.lqr(), steps=10**12, seeds=4096, backend="{backend}")"""
    process = python(code, stderr=subprocess.DEVNULL)
    process.stdout.readline()
    time.sleep(3)
    process.send_signal(signal.SIGINT)
    return seconds(process.wait)


class Count(tts.Algorithm):
    """Counts its steps in a float, one at a time."""

    def init(self, key):
        return 0.0

    def step(self, state, k, key):
        return state + 1

    def measure(self, state):
        return {"count": state}

    def iterates(self, state):
        return {}


def report(title: str, value: str) -> None:
    print(f"| {title} | {value} |", flush=True)


def timed(title: str, work, repeats: int = 1) -> None:
    report(title, f"{seconds(work, repeats):.2g} s")


if __name__ == "__main__":
    warnings.simplefilter("ignore", tts.RateWarning)
    print("| Work, on all cores | Cost |\n|---|---|")
    timed("A warm run of LQR, 64 seeds x 100 steps", lambda: tts.run(lqr(), steps=100, seeds=64), 4)

    def sweep(settings: int, seeds: int, steps: int) -> tts.Result:
        axes = {"step_size": np.geomspace(1e-4, 1e-1, settings)}
        return tts.sweep(lambda step_size: lsa(2, step_size), axes, steps=steps, seeds=seeds)

    timed("Sweep of LSA, 64 settings x 256 seeds x 1e4 steps", lambda: sweep(64, 256, 10**4), 2)
    grid = sweep(1000, 1000, 1000)
    with tempfile.TemporaryDirectory() as folder:
        for name, work in {
            "rate": grid.rate,
            "mean": grid.mean,
            "plot": grid.plot,
            "save": lambda: grid.save(f"{folder}/grid.nc"),
            "load": lambda: tts.load(f"{folder}/grid.nc"),
        }.items():
            timed(f"`{name}`, 1,000 settings x 1,000 seeds", work)
    peaks = [f"{peak_megabytes(steps):.0f} MB" for steps in (10**3, 10**7)]
    report("Peak memory at 1e3 and at 1e7 steps", " and ".join(peaks))
    for backend in ("fused", "scan"):
        report(f"Ctrl-C to the end of the process, {backend}", f"{seconds_to_stop(backend):.2f} s")
    count = tts.run(Count(), steps=2**32 + 1000, seeds=1).data["count"][0, -1].item()
    report("Steps counted in a run of 2^32 + 1000", f"2^32 + {count - 2**32:.0f}")

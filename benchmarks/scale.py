"""Large studies: memory, growth, the cost of checkpoints and of Dask, and resuming after a kill."""

import multiprocessing
import os
import resource
import signal
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from distributed import Client
from workloads import actor_critic, lqr, lsa, seconds

import tts_jax as tts

SPAWN = multiprocessing.get_context("spawn")


def sweep(settings: int, seeds: int, steps: int, **options) -> tts.Result:
    axes = {"step_size": np.geomspace(1e-4, 1e-1, settings)}
    options |= {"steps": steps, "seeds": seeds, "progress": False}
    return tts.sweep(lambda step_size: lsa(2, step_size), axes, **options)


def summary(settings: int, seeds: int, steps: int) -> tuple[float, float]:
    """Return the warm seconds, and the peak megabytes of the process."""
    sweep(2, 256, 10)
    taken = seconds(lambda: sweep(settings, seeds, steps, keep="summary"))
    return taken, int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def growth() -> list[str]:
    print('| Sweep of LSA, `keep="summary"` | Seconds | Peak MB |\n|---|---|---|')
    missed = []
    for size in [(1000, 100, 10**4), (1000, 100, 10**5), (1000, 1000, 10**4), (1000, 10**4, 10**3)]:
        with ProcessPoolExecutor(1, SPAWN) as pool:
            taken, peak = pool.submit(summary, *size).result()
        title = "{:,} settings x {:,} seeds x {:,} steps".format(*size)
        print(f"| {title} | {taken:.1f} | {peak:.0f} |", flush=True)
        missed += [f"{title}: over 2 GB"] * (peak > 2000)
    return missed


def overheads(folder: str) -> list[str]:
    print("\n| Study | Seconds | With a checkpoint | On two Dask workers |\n|---|---|---|---|")
    studies = {
        "LQR, 1,024 seeds x 2e6 steps": lambda **x: tts.run(lqr(), steps=2e6, seeds=1024, **x),
        "Actor-critic, 1,024 seeds x 1e6 steps": lambda **x: tts.run(
            actor_critic(), steps=1e6, seeds=1024, **x
        ),
        "LSA, 100 settings x 1,000 seeds x 1e5 steps": lambda **x: sweep(100, 1000, 10**5, **x),
    }
    missed = []
    for title, study in studies.items():

        def saved(study=study) -> None:
            study(checkpoint=tempfile.mkdtemp(dir=folder) + "/study.ckpt")

        plain, slower = np.min([[seconds(study), seconds(saved)] for _ in range(3)], axis=0)
        with Client(n_workers=2, threads_per_worker=1, dashboard_address="127.0.0.1:0") as client:
            away = seconds(lambda study=study: study(executor=client), 2)
        extra = [f"{taken / plain - 1:+.1%}" for taken in (slower, away)]
        print(f"| {title} | {plain:.1f} | {extra[0]} | {extra[1]} |", flush=True)
        missed += [f"{title}: a checkpoint costs over 5%"] * int(slower > 1.05 * plain)
    return missed


def victim(path: str | None, started=None, room: int | None = None) -> tts.Result:
    if started:
        tts.run(lqr(), steps=10, seeds=4096, checkpoint=path + ".warm")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        started.send(None)
    if room:
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    return tts.run(lqr(), steps=2e6, seeds=4096, checkpoint=path, progress=False)


def interruptions(folder: str) -> list[str]:
    """Stop one study in each way, over and over, and compare its end with an unbroken one's."""
    path, rng, stopped = f"{folder}/killed.ckpt", np.random.default_rng(), 0
    for how in [signal.SIGKILL] * 10 + [None, signal.SIGINT] + [signal.SIGKILL] * 10:
        ours, theirs = SPAWN.Pipe()
        room = None if how else os.path.getsize(path)
        process = SPAWN.Process(target=victim, args=(path, theirs, room))
        process.start()
        ours.recv()
        if how:
            time.sleep(rng.uniform(0, 2))
            os.kill(process.pid, how)
        process.join()
        stopped += process.exitcode != 0
    began = time.perf_counter()
    resumed, left = victim(path), time.perf_counter() - began
    unbroken, whole = victim(None), time.perf_counter() - began - left
    same = resumed.data.identical(unbroken.data)
    same &= np.array_equal(resumed.final["theta"], unbroken.final["theta"])
    print(
        f"\nStopped {stopped} times, of 20 kills, a full disk and a Ctrl-C. The rest took "
        f"{left:.0f} of {whole:.0f} s, and the result is {'identical' if same else 'DIFFERENT'}."
    )
    return ["the resumed study differs"] * (not same)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        missed = growth() + overheads(scratch) + interruptions(scratch)
    print("Targets missed:", "; ".join(missed) or "none", "\n")

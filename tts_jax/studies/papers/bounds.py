"""Theorems 1 and 2: the error of the average has a bias of order 1/t² and a variance of order 1/t.

The bounds are compared with the exact error, so those verdicts involve no sampling. Each theorem is
tested twice: with the constants of the authors' first draft source, and with those of their later
one, which `tts.theory` has.
"""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

import tts_jax as tts
from tts_jax import theory
from tts_jax.studies.papers import claims, figures

SOURCE = "Lakshminarayanan and Szepesvári"
# Theorem 2's instance, started at (1, 0).
NOISE, STEP_SIZE = 0.5, 0.1


def settings() -> dict[str, tts.LSA]:
    return {
        "Additive noise": tts.LSA(tts.catalog.slow_axis(noise=NOISE), STEP_SIZE, initial=[1, 0]),
        "Multiplicative noise": tts.LSA(tts.catalog.noisy_rotation(8), 0.006),
    }


def first_draft(lsa: Any, noise: float, t: xr.DataArray) -> tuple[xr.DataArray, xr.DataArray]:
    """Return the first draft's upper and lower bounds, for σ_A = 0, U = I and ‖θ₀ − θ*‖ = 1."""
    mean, square = (lsa.step_size * rho(lsa) for rho in (theory.rho_d, theory.rho_s))
    variance = (lsa.step_size * noise) ** 2
    upper = (1 + 2 / mean) / square * (1 / (t + 1) ** 2 + variance / (t + 1))
    beta = 1 - (1 - square) ** t
    # t − β_t/(αρ_s) is the sum of β_s over s < t.
    return upper, (beta + variance * (t - beta / square)) / (mean * square * (t + 1) ** 2)


def run(figure: Figure, quick: bool) -> list[claims.Claim]:
    steps, seeds = (10**5, 2048) if quick else (10**6, 8192)
    lsas, y = settings(), r"$\mathrm{E}\,\|\hat\theta_t - \theta^*\|^2$"
    axes = figures.panels(figure, *((name, "step $t$", y) for name in lsas))
    t = xr.DataArray(np.unique(np.geomspace(1, steps, 400).round().astype(int)), dims="step")
    t, found, excess = t.assign_coords(step=t), [], []
    for ax, (name, lsa) in zip(axes, lsas.items(), strict=True):
        result = tts.run(lsa, steps=steps, seeds=seeds, metrics="error", progress=False)
        exact = theory.exact_mse(lsa, t.values)
        upper = theory.mse_bound(lsa, t.values, kind="paper")
        excess.append((exact["error"] / upper).max().item())
        figures.curve(ax, result.band(), "simulated", figures.series(0) | figures.DOTS)
        figures.reference(ax, exact["error"], "exact")
        figures.reference(ax, exact["error_bias"], "its bias term", ls="--", color="0.35")
        figures.reference(ax, exact["error_variance"], "its variance term", ls=":", color="0.35")
        figures.reference(
            ax, upper, "upper bound, Theorem 1", color=figures.COLOURS[1], lw=1.4, ls="-."
        )
        ax.set_ylim(exact["error"][-1].item() / 30, 3 * upper[0].item())

        late = exact["error_bias"].sel(step=slice(steps / 10, None))
        bias = claims.exact(np.polyfit(np.log(late["step"]), np.log(late), 1)[0])
        source, slope = f"{SOURCE}, Theorem 1", claims.slope(result, "error")
        found.append(claims.rate_is(source, f"{name}: the bias falls as 1/t²", bias, -2))
        found.append(claims.rate_is(source, f"{name}: the error falls as 1/t", slope, -1))

    lsa = lsas["Additive noise"]
    error, lower = theory.exact_mse(lsa, t.values)["error"], theory.mse_lower_bound(lsa, t.values)
    figures.reference(
        axes[0], lower, "lower bound, Theorem 2", color=figures.COLOURS[2], lw=1.4, ls=(0, (5, 1))
    )
    figures.finish(figure, 3)
    draft_upper, draft_lower = first_draft(lsa, NOISE, t)
    for number, version, worst in [
        (1, "later", max(excess)),
        (2, "later", (lower / error).max().item()),
        (1, "first", (error / draft_upper).max().item()),
        (2, "first", (draft_lower / error).max().item()),
    ]:
        side, quantity = ("upper", "error / bound") if number == 1 else ("lower", "bound / error")
        source = f"{SOURCE}, Theorem {number} in the {version} draft source"
        statement, measured = f"The {side} bound is valid", claims.exact(worst)
        found.append(claims.claim(source, statement, f"largest {quantity}", measured, most=1))
    return found

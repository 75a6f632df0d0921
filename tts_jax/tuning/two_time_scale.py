"""The steps α_k = α (1 + k/k₀)^(−a) and β_k = β (1 + k/k₀)^(−b), and the critic's warm-up.

1. β is a share of the critic's step limit. The warm-up is three time constants of the slowest
   mode of g_ω.
2. α is the best of a ladder in short pilots, and k₀ = 2/(αλ_s), so that α_k tends to 2/(λ_s k).
3. Pilots to the horizon move α, k₀ and β.
4. A nearby setting whose rate shows better is taken, if it does about as well.
5. Many short runs must survive larger steps than the chosen ones. Until they do, the first steps
   are lowered and k₀ is raised, which leaves the late steps as they were.
"""

import contextlib
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from tts_jax._precision import float64_scope
from tts_jax.algorithms.two_time_scale import TwoTimeScaleSGD
from tts_jax.schedules import PowerLaw
from tts_jax.theory.finite_time import EXPONENTS
from tts_jax.theory.limits import TheoryError
from tts_jax.theory.linearisation import Linearisation, at_solution
from tts_jax.theory.mean_fields import MeanFields
from tts_jax.theory.oracles import LENGTH
from tts_jax.tuning.compilation import compiled
from tts_jax.tuning.pilots import (
    FACTOR,
    Pilots,
    is_better,
    metric_among,
    rounded,
    search,
    seeds_for,
)

CRITIC_SHARE = 0.175
# A sampled eigenvalue below this share of the largest may have the wrong sign.
DOUBT = 0.02
# A ladder multiplies α by each of its rungs, at each of these multiples of β.
RUNGS, RAILS, MAX_LADDERS = FACTOR ** np.arange(-3, 3), (1, 1 / 9), 10
# The moves of the search, as powers of FACTOR for (α, k₀, β). A small budget drops the last.
MOVES = (1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 0, -1)
# The stress test: its seeds, and by what it multiplies α and β.
STRESS_SEEDS, STRESS = 256, (3.0, 1.5)
MAX_RETREATS = 8


class Survey(NamedTuple):
    """What the linearisation says. A rate is 0 where it is unknown."""

    metric: str
    guide: str  # the metric of the short pilots
    unknowns: int
    structure: str
    alpha: float  # the middle of the first ladder
    beta: float
    slow_rate: float
    fast_rate: float


class Setting(NamedTuple):
    alpha: float
    delay: float  # k₀
    beta: float


def survey(problem: Any, structure: str | None, metric: str | None, seed: int) -> Survey:
    with float64_scope():
        fields = MeanFields(problem, seed, effort=1, compiler=compiled)
        metric = metric_among(fields.metric_names, metric)
        model = Linearisation(fields, fields.start)
        limit = model.chains.critic_step_limit()
        beta = CRITIC_SHARE * limit if limit < math.inf else 1.0
        fast_rate = slow_rate = 0.0
        with contextlib.suppress(TheoryError):
            if model.fast.slowest < -DOUBT * model.fast.fastest:
                raise _hopeless("has a critic that is unstable at any step size")
            fast_rate = max(model.critic_rate, 0)
            if structure != "non-convex" and fast_rate:
                slow_rate = max((slow := at_solution(fields).slow).slowest, 0)
        if slow_rate:
            pace = beta * math.sqrt(fast_rate * model.fast.fastest) if fast_rate < math.inf else 0.1
            alpha = pace / slow.fastest / FACTOR
        else:
            # Without a curvature, let the noise of a thousand steps move θ by about its own size.
            means = model.chains.means(fields.start, model.chains.chunks(1))[:, : fields.slow]
            noise = math.sqrt(1000 * LENGTH * np.mean(means**2))
            alpha = (np.abs(model.theta).max() or 1) / (noise or 1000)
    structure = structure or ("PL" if slow_rate else "non-convex")
    unknowns = fields.slow + fields.fast
    # A huge step makes a gradient vanish, by throwing θ to where the objective is flat.
    guide = "gap" if "gap" in fields.metric_names and metric != "error" else metric
    return Survey(metric, guide, unknowns, structure, alpha, beta, slow_rate, fast_rate)


class Tuner:
    def __init__(self, problem: Any, steps: int, facts: Survey, exponents: Any, pilots: Pilots):
        self.problem, self.steps, self.facts, self.pilots = problem, steps, facts, pilots
        self.exponents = exponents or EXPONENTS[facts.structure]
        self.seeds, self._short = seeds_for(facts.unknowns), min(steps, max(steps // 32, 256))

    def choose(self, runs: int) -> Setting:
        first = self._first_guess()

        def at(*point: int) -> Setting:
            return Setting(*(first * FACTOR ** np.array(point)))

        def build(*point: int) -> TwoTimeScaleSGD | None:
            setting = at(*point)
            return self.algorithm(setting) if 1 <= setting.delay <= FACTOR * self.steps else None

        score = self.pilots.scorer(self.steps, self.seeds, aim=self.facts.metric)
        budget = runs // self.seeds
        best, tried = search(
            build, MOVES if budget >= 4 * len(MOVES) else MOVES[:-1], score, budget
        )
        setting = at(*best)
        if tried and (clearer := self._clearer(setting)[: budget - len(tried)]):
            usual, scores = tried[best], score([self.algorithm(x) for x in clearer])
            # The full rate is worth a larger error than an earlier one is.
            spread = min(abs(usual.mean()), usual.std())
            allowance = 0 if self._has_full_rate(setting) else spread / 2
            for candidate, own in zip(clearer, scores, strict=True):
                if not is_better(usual + allowance, own) and self._withstands(candidate):
                    return candidate
        for _ in range(MAX_RETREATS):
            if self._withstands(setting):
                return setting
            longer = min(2.0, max(self.steps / setting.delay, 1))
            beta = setting.beta / 2 ** self.exponents[1]
            setting = Setting(setting.alpha / 2, longer * setting.delay, beta)
        raise _hopeless()

    def algorithm(self, setting: Setting, alpha: float = 1, beta: float = 1) -> TwoTimeScaleSGD:
        """Build a setting, with its step sizes multiplied by these."""
        delay, (a, b) = rounded(setting.delay), self.exponents
        return TwoTimeScaleSGD(
            self.problem,
            PowerLaw(rounded(alpha * setting.alpha * delay**a), a, delay),
            PowerLaw(rounded(beta * setting.beta * delay**b), b, delay),
            warmup=self._warmup(setting.beta),
        )

    def is_hurried(self, setting: Setting) -> bool:
        """Tell whether the horizon comes too soon for the slowest mode of θ, or that of ω."""
        settling = setting.beta * self.steps * self.facts.fast_rate
        late = 10 * setting.delay > self.steps or 0 < settling < 10
        return self.exponents[0] == 1 and (late or not self._has_full_rate(setting))

    def _warmup(self, beta: float) -> int:
        return math.ceil(rounded(3 / max(beta * self.facts.fast_rate, 60 / self.steps))) or 1

    def _has_full_rate(self, setting: Setting) -> bool:
        return not 0 < 2 * setting.alpha * setting.delay * self.facts.slow_rate < 1

    def _clearer(self, setting: Setting) -> list[Setting]:
        """Return up to two settings whose rate would show better, the best first."""
        (alpha, delay, beta), (a, b), factors = setting, self.exponents, (FACTOR**2, FACTOR)
        if a != 1:
            return []
        if not self._has_full_rate(setting):
            longer = (Setting(alpha, delay * x, beta) for x in factors)
            return [x for x in longer if self._has_full_rate(x) and 10 * x.delay <= self.steps]
        # The same late α from a larger first one, and the same late β as far as that is safe.
        ceiling = max(beta, self.facts.beta)
        sooner = (Setting(alpha * x, delay / x, min(beta * x**b, ceiling)) for x in factors)
        # Below the warm-up, a smaller k₀ changes nothing.
        return [x for x in sooner if x.delay >= max(self._warmup(x.beta), self.steps / 1000)]

    def _first_guess(self) -> Setting:
        alpha, beta, direction = self.facts.alpha, self.facts.beta, 0
        for _ in range(MAX_LADDERS):
            means = self._ladder(alpha, beta)
            # The smaller β has to earn its place, since it lengthens the warm-up.
            usual, lower = means.min(axis=1)
            rung = np.argmin(means[rail := int(lower + abs(lower) / 2 < usual)])
            alpha *= RUNGS[rung]
            if np.isinf(means).all():
                alpha, beta = alpha * RUNGS[0], beta * RAILS[-1]
                continue
            # At an end of the ladder go on, unless that turns back or the steps no longer matter.
            outward = {0: -1, len(RUNGS) - 1: 1}.get(int(rung), 0)
            flat = math.isclose(means[rail, 0], means[rail, 1], rel_tol=1e-3)
            if outward in (0, -direction) or (direction < 0 and flat):
                break
            alpha, direction = alpha * FACTOR**outward, outward
        if np.isinf(means).all():
            raise _hopeless()
        delay = self.steps / 32
        if self.facts.slow_rate and self.exponents[0] == 1:
            delay = min(2 / (alpha * self.facts.slow_rate), self.steps / 4)
        setting = Setting(alpha, max(delay, 1), beta * RAILS[rail])
        if not self.facts.slow_rate:  # nothing has shown that there is a solution to go to
            record = 0, self._warmup(setting.beta) + self._short
            (runs,) = self.pilots.curves([self.algorithm(setting)], record, self.seeds)
            start, end = runs.mean(0)
            if not end < start:
                raise _hopeless(f"keeps {self.pilots.metric!r} from falling at every step size")
        return setting

    def _ladder(self, alpha: float, beta: float) -> np.ndarray:
        """Return the scores of short pilots, over (rail, rung)."""
        length, ladder = self._short, itertools.product(beta * np.array(RAILS), alpha * RUNGS)
        score = self.pilots.scorer(self._warmup(beta) + length, self.seeds)
        scores = score([self.algorithm(Setting(a, length, b)) for b, a in ladder])
        means = np.mean(scores, axis=1).reshape(len(RAILS), -1)
        # A rung above one that lost runs has only been lucky.
        return np.where(np.maximum.accumulate(np.isinf(means), axis=1), np.inf, means)

    def _withstands(self, setting: Setting) -> bool:
        """Tell whether larger steps lose no run, and raise the error no more than noise would."""
        length = self._warmup(setting.beta) + min(3 * setting.delay, self.steps / 8)
        record = np.append(0, length / 4.0 ** np.arange(3))
        stressed = self.pilots.curves([self.algorithm(setting, *STRESS)], record, STRESS_SEEDS)
        if not np.isfinite(stressed).all():
            return False
        peak, start = stressed.mean(1).max(), stressed[..., 0].mean()
        if peak <= start + 2 * abs(start):
            return True
        usual = self.pilots.curves([self.algorithm(setting)], record, self.seeds)
        return bool(peak <= 10 * STRESS[0] * abs(usual.mean(1).max()) < np.inf)


def _hopeless(symptom: str = "loses runs at every step size that was tried") -> ValueError:
    return ValueError(
        f"problem {symptom}; to find the cause, print "
        "tts.diagnose(tts.TwoTimeScaleSGD(problem, alpha=1e-3, beta=1e-2))"
    )

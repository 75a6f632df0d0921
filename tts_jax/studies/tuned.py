"""`tune` for a study file. Its choices are kept, so that a resumed study steps as it did."""

import logging
from typing import Any

import numpy as np

from tts_jax.algorithms.base import Algorithm
from tts_jax.algorithms.lsa import LSA
from tts_jax.algorithms.two_time_scale import TwoTimeScaleSGD
from tts_jax.schedules import PowerLaw
from tts_jax.studies.output import Output
from tts_jax.studies.study_file import StudyFile
from tts_jax.tuning.choice import check_options, tune

_log = logging.getLogger("tts_jax")


def untuned(problem: Any, **options: Any) -> Algorithm:
    """Check the options, and return the algorithm that `tune` would, with steps of zero."""
    if check_options(problem, *map(options.get, ("structure", "exponents", "initial"))):
        return LSA(problem, 0, initial=options.get("initial"))
    return TwoTimeScaleSGD(problem, 0, 0)


class KeptTuner:
    """The n-th call gives the n-th choice of the manifest, and tunes if there is none.

    Before any runs are saved, the choices stand only while the study's files are unchanged. After
    that they stand for good, and the checkpoint tells whether the problems are still the same.
    """

    def __init__(self, study: StudyFile, output: Output):
        self._output, self._steps, self._calls = output, study.options["steps"], 0
        self._digest = study.digest()
        stands = output.started or output.manifest.get("tuned_for") == self._digest
        self._choices = list(output.manifest.get("tuned", [])) if stands else []

    def __call__(self, problem: Any, **options: Any) -> Algorithm:
        asked = {name: np.asarray(x).tolist() for name, x in options.items()}
        fresh = self._calls == len(self._choices)
        if fresh and not self._output.started:
            # A pilot's progress would pass for the study's.
            chosen = tune(problem, **{"steps": self._steps, "progress": False} | options)
            self._choices.append({"options": {"steps": self._steps} | asked} | _numbers(chosen))
            self._output.note(tuned=self._choices, tuned_for=self._digest)
        elif fresh or not _agree(self._choices[self._calls]["options"], asked):
            raise self._output.refusal("is of a different study, which differs in its use of tune")
        numbers = dict(self._choices[self._calls])
        self._calls += 1
        steps, text = numbers.pop("options")["steps"], _as_text(numbers)
        _log.info("%s for %s steps: %s", "tuned" if fresh else "as tuned", f"{steps:,}", text)
        if "step_size" in numbers:
            return LSA(problem, initial=options.get("initial"), **numbers)
        alpha, beta = PowerLaw(**numbers["alpha"]), PowerLaw(**numbers["beta"])
        return TwoTimeScaleSGD(problem, alpha, beta, warmup=numbers["warmup"])


def _agree(saved: dict[str, Any], asked: dict[str, Any]) -> bool:
    return saved == {"steps": saved["steps"]} | asked


def _numbers(chosen: Any) -> dict[str, Any]:
    if isinstance(chosen, LSA):
        return {
            "step_size": np.asarray(chosen.step_size).item(),
            "burn_in": np.asarray(chosen.burn_in).item(),
        }
    laws = {
        name: {field: float(x) for field, x in vars(getattr(chosen, name)).items()}
        for name in ("alpha", "beta")
    }
    return laws | {"warmup": int(chosen.warmup or 0)}


def _as_text(numbers: dict[str, Any]) -> str:
    return ", ".join(
        f"{k} = {PowerLaw(**x) if isinstance(x, dict) else x}" for k, x in numbers.items()
    )

"""Fast Monte Carlo studies of stochastic approximation."""

from tts_jax import catalog, random, theory
from tts_jax._precision import PrecisionWarning
from tts_jax.algorithms.base import Algorithm
from tts_jax.algorithms.batch_means import BatchMeans
from tts_jax.algorithms.halving import HalvingLSA
from tts_jax.algorithms.lsa import LSA
from tts_jax.algorithms.richardson_romberg import RichardsonRomberg
from tts_jax.algorithms.two_time_scale import NestedLoop, TwoTimeScaleSGD
from tts_jax.engine.backends import FallbackWarning
from tts_jax.engine.checkpoint import CheckpointError
from tts_jax.engine.costs import CostWarning
from tts_jax.engine.study import run, sweep
from tts_jax.fusion import UnsupportedError
from tts_jax.problems.base import LinearProblem, TwoTimeScaleProblem
from tts_jax.problems.finite_linear import FiniteLinear
from tts_jax.problems.gaussian_linear import GaussianLinear
from tts_jax.problems.least_squares import LeastSquares
from tts_jax.problems.lqr import LQR
from tts_jax.problems.mdp.average_reward import AverageRewardMDP
from tts_jax.problems.mdp.model import FiniteMDP
from tts_jax.problems.mdp.regularized import RegularizedMDP
from tts_jax.problems.policy_evaluation import PolicyEvaluation
from tts_jax.problems.sparse import Sparse
from tts_jax.results.notes import ResultWarning
from tts_jax.results.rates import Rate, RateWarning
from tts_jax.results.result import Result, load
from tts_jax.schedules import PowerLaw
from tts_jax.tuning.choice import HorizonWarning, tune
from tts_jax.tuning.diagnosis import diagnose
from tts_jax.tuning.estimate import StepSizeEstimate, estimate_step_size
from tts_jax.tuning.report import Diagnosis

__all__ = [
    "LQR",
    "LSA",
    "Algorithm",
    "AverageRewardMDP",
    "BatchMeans",
    "CheckpointError",
    "CostWarning",
    "Diagnosis",
    "FallbackWarning",
    "FiniteLinear",
    "FiniteMDP",
    "GaussianLinear",
    "HalvingLSA",
    "HorizonWarning",
    "LeastSquares",
    "LinearProblem",
    "NestedLoop",
    "PolicyEvaluation",
    "PowerLaw",
    "PrecisionWarning",
    "Rate",
    "RateWarning",
    "RegularizedMDP",
    "Result",
    "ResultWarning",
    "RichardsonRomberg",
    "Sparse",
    "StepSizeEstimate",
    "TwoTimeScaleProblem",
    "TwoTimeScaleSGD",
    "UnsupportedError",
    "catalog",
    "diagnose",
    "estimate_step_size",
    "load",
    "random",
    "run",
    "sweep",
    "theory",
    "tune",
]

"""Weighted Gaussian linear regression in JAX.

Each name is imported on first use, so that `jaxreg --help` does not wait for JAX.
"""

from jaxreg.errors import (
    ConvergenceError,
    EdgeWarning,
    InputError,
    RankWarning,
    SingularNoiseWarning,
)
from jaxreg.migrations.version_0 import register_modules as _register_old_modules
from jaxreg.status import Status
lazy import jaxreg.sklearn as sklearn  # noqa: F401
lazy from jaxreg.comparison.compare import compare
lazy from jaxreg.comparison.comparison_result import Comparison
lazy from jaxreg.comparison.cross_check import CrossCheck, cross_check
lazy from jaxreg.comparison.minibatch import MiniBatch
lazy from jaxreg.comparison.synthetic_data import PlantedProblem, make_problem
lazy from jaxreg.comparison.trace import Trace, trace
lazy from jaxreg.fitting.fit import fit, fit_batch, fit_groups
lazy from jaxreg.fitting.fit_result import Fit
lazy from jaxreg.fitting.metrics import Metrics
lazy from jaxreg.fitting.objectives import log_density, map_objective, nll
lazy from jaxreg.fitting.rolling import fit_rolling
lazy from jaxreg.fitting.streams import fit_stats, sufficient_stats
lazy from jaxreg.inference.hypothesis_tests import HypothesisTest
lazy from jaxreg.inference.infer import infer
lazy from jaxreg.inference.intervals import Interval
lazy from jaxreg.inference.posterior import Posterior, Prediction, compute_posterior
lazy from jaxreg.inference.report import Inference
lazy from jaxreg.model.noise import InverseWishart, KnownNoise, LogLinearNoise, Noise
lazy from jaxreg.model.params import Params
lazy from jaxreg.model.priors import GaussianPrior, Prior, Ridge
lazy from jaxreg.model_selection.select_ridge import select_ridge
lazy from jaxreg.model_selection.selection_result import RidgeSelection
lazy from jaxreg.solvers.base import ClosedForm, Solver
lazy from jaxreg.solvers.coordinates import Objective
lazy from jaxreg.solvers.gradient_descent import GradientDescent
lazy from jaxreg.solvers.natural_gradient import NaturalGradient
lazy from jaxreg.solvers.newton import Newton
lazy from jaxreg.solvers.optax_solver import Optax
lazy from jaxreg.statistics.sufficient_stats import SufficientStats
lazy from jaxreg.tabular.encoder import Encoder as Encoder
lazy from jaxreg.tabular.formula import fit_formula, formula_data
lazy from jaxreg.tabular.table_data import FormulaData

__all__ = [
    "ClosedForm",
    "Comparison",
    "ConvergenceError",
    "CrossCheck",
    "EdgeWarning",
    "Fit",
    "FormulaData",
    "GaussianPrior",
    "GradientDescent",
    "HypothesisTest",
    "Inference",
    "InputError",
    "Interval",
    "InverseWishart",
    "KnownNoise",
    "LogLinearNoise",
    "Metrics",
    "MiniBatch",
    "NaturalGradient",
    "Newton",
    "Noise",
    "Objective",
    "Optax",
    "Params",
    "PlantedProblem",
    "Posterior",
    "Prediction",
    "Prior",
    "RankWarning",
    "Ridge",
    "RidgeSelection",
    "SingularNoiseWarning",
    "Solver",
    "Status",
    "SufficientStats",
    "Trace",
    "compare",
    "compute_posterior",
    "cross_check",
    "fit",
    "fit_batch",
    "fit_formula",
    "fit_groups",
    "fit_rolling",
    "fit_stats",
    "formula_data",
    "infer",
    "log_density",
    "make_problem",
    "map_objective",
    "nll",
    "select_ridge",
    "sufficient_stats",
    "trace",
]

_register_old_modules()

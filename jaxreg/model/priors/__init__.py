"""Priors on the coefficients, one per file. The intercept is never penalised."""

from jaxreg.model.priors.base import Prior
from jaxreg.model.priors.gaussian import GaussianPrior
from jaxreg.model.priors.ridge import Ridge

__all__ = ["GaussianPrior", "Prior", "Ridge"]

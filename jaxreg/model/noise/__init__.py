"""Models of the noise covariance Σ, one per file."""

from jaxreg.model.noise.base import NoiseKind, NoiseModel
from jaxreg.model.noise.constant import Noise
from jaxreg.model.noise.inverse_wishart import InverseWishart
from jaxreg.model.noise.known import KnownNoise
from jaxreg.model.noise.log_linear import LogLinearNoise

__all__ = ["InverseWishart", "KnownNoise", "LogLinearNoise", "Noise", "NoiseKind", "NoiseModel"]

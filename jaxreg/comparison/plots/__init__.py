"""Plots of solvers' runs. Each draws on the axes that it is given, or on new ones."""

from jaxreg.comparison.plots.convergence import Panels, plot_convergence
from jaxreg.comparison.plots.paths import plot_paths
from jaxreg.comparison.plots.profile import plot_profile
from jaxreg.comparison.plots.sweep import plot_sweep

__all__ = ["Panels", "plot_convergence", "plot_paths", "plot_profile", "plot_sweep"]

"""Checks of a fit, and comparisons of solvers against the exact optimum."""

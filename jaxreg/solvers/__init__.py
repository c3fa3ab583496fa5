"""Solvers, which minimise the objective on the reduced data."""

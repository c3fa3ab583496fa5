"""Accumulation of sufficient statistics from rows, wherever those are stored."""

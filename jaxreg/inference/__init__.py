"""Standard errors, tests, posteriors and diagnostics for a fit."""

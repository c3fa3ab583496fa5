"""From a caller's arguments to a `Fit`: validation, factorization, batches and derivatives."""

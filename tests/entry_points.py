"""Adapters that fit one data set through each entry point and return a single `Fit`."""

import numpy as np

import jaxreg


def fit_as_batch(X, y, weights=None, **options):
    batch = (None if array is None else array[None] for array in (X, y, weights))
    return jaxreg.fit_batch(*batch, **options)[0]


def fit_as_group(X, y, weights=None, **options):
    return jaxreg.fit_groups(X, y, weights, groups=np.zeros(len(y), int), **options)[0]


def fit_as_stream(X, y, weights=None, **options):
    first, second = (
        jaxreg.sufficient_stats(X[rows], y[rows], None if weights is None else weights[rows])
        for rows in (slice(len(y) // 2), slice(len(y) // 2, None))
    )
    return jaxreg.fit_stats(first + second, **options)


ENTRY_POINTS = [jaxreg.fit, fit_as_batch, fit_as_group, fit_as_stream]

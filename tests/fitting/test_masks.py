import collections

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg.sklearn import GaussianRegressor

X, y, weights = jaxreg.make_problem(40, 2).data
LABELS = np.arange(40) % 4
PARAMS = jaxreg.Params(np.ones(2), 0.0, 0.0)


def mask_first(array):
    masked = np.ma.array(array, copy=True)
    masked[(0,) * masked.ndim] = np.ma.masked
    return masked


class FileVariable:
    """An array-like whose conversion returns a masked array."""

    def __array__(self, dtype=None, copy=None):
        return mask_first(y)


CALLS = {
    "fit": lambda: jaxreg.fit(mask_first(X), y),
    "list of rows": lambda: jaxreg.fit(list(mask_first(X)), y),
    "list of scalars": lambda: jaxreg.fit(X, y, list(mask_first(LABELS))),
    "object array": lambda: jaxreg.fit(X, np.fromiter(mask_first(y), object)),
    "array-like": lambda: jaxreg.fit(X, FileVariable()),
    "batch list": lambda: jaxreg.fit_batch([X, X], [y, mask_first(y)]),
    "batch deque": lambda: jaxreg.fit_batch([X, X], collections.deque([y, mask_first(y)])),
    "groups": lambda: jaxreg.fit_groups(X, y, groups=mask_first(LABELS)),
    "object groups": lambda: jaxreg.fit_groups(X, y, groups=np.fromiter(mask_first(y), object)),
    "folds": lambda: jaxreg.select_ridge(X, y, folds=mask_first(LABELS)),
    "penalties": lambda: jaxreg.select_ridge(X, y, penalties=mask_first([1.0, 2.0])),
    "prior": lambda: jaxreg.fit(X, y, prior=jaxreg.Ridge(mask_first([1.0, 2.0]))),
    "noise": lambda: jaxreg.fit(X, y, noise=jaxreg.LogLinearNoise(mask_first(X))),
    "stream": lambda: jaxreg.sufficient_stats(X, y, precision=mask_first(weights)),
    "objective": lambda: jaxreg.nll(PARAMS, list(mask_first(X)), y),
    "clusters": lambda: jaxreg.infer(jaxreg.fit(X, y), X, y, clusters=mask_first(LABELS)),
    "clusters per fit": lambda: jaxreg.infer(
        jaxreg.fit_batch([X, X], [y, y]), X, y, clusters=[LABELS, mask_first(LABELS)]
    ),
    "predict": lambda: jaxreg.fit(X, y).predict([X, mask_first(X)]),
    "estimator X": lambda: GaussianRegressor().fit(mask_first(X), y),
    "estimator y": lambda: GaussianRegressor().partial_fit(X, mask_first(y)),
    "estimator weights": lambda: GaussianRegressor().fit(X, y, mask_first(weights)),
    "estimator predict": lambda: GaussianRegressor().fit(X, y).predict(mask_first(X)),
    "estimator score": lambda: GaussianRegressor().fit(X, y).score(X, mask_first(y)),
}


@pytest.mark.parametrize("name", CALLS)
def test_masked_entries_are_rejected(name):
    with pytest.raises(jaxreg.InputError, match="masked entries"):
        CALLS[name]()


def test_masked_array_without_masked_entries_is_fitted():
    expected = np.linalg.lstsq(np.column_stack([X, np.ones(40)]), y)[0][:2]
    assert_allclose(jaxreg.fit_batch([X, X], [y, np.ma.array(y, mask=False)]).coef[1], expected)

import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg.fitting.recovery import recover_stats

X, Y, WEIGHTS = jaxreg.make_problem(40, 2, targets=2).data
RIDGE = jaxreg.Ridge(0.3)
DESIGNS = {
    "plain": X,
    "units": X * [1e-9, 1e9],
    "offset": X + 1e4,
    "constant": X * [1, 0] + 2,
}


@pytest.mark.parametrize(
    ("design", "first", "y", "prior"),
    [
        *(
            (design, first, Y[:, 0], None)
            for design in ("plain", "units", "offset")
            for first in (3, 25)
        ),
        *(
            (design, 25, y, RIDGE)
            for design in ("plain", "units", "constant")
            for y in (Y[:, 0], Y)
        ),
    ],
)
def test_rows_added_to_a_finished_fit_give_the_fit_of_all(design, first, y, prior):
    rows = DESIGNS[design], y, WEIGHTS
    stats = recover_stats(jaxreg.fit(*(a[:first] for a in rows), prior=prior))
    stats += jaxreg.sufficient_stats(*(a[first:] for a in rows))
    resumed, whole = jaxreg.fit_stats(stats, prior=prior), jaxreg.fit(*rows, prior=prior)
    assert resumed.rank == whole.rank
    for name in ("coef", "intercept", "noise_var", "log_likelihood"):
        assert_allclose(getattr(resumed, name), getattr(whole, name), rtol=1e-8, atol=1e-20)

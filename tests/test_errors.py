import pickle

import numpy as np
import pandas as pd
import pytest

import jaxreg

X, y, weights, _ = jaxreg.make_problem(6, 2)


def replace_entry(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"X": replace_entry(X, (4, 1), np.nan)}, ("X", 1, 4)),
        ({"X": pd.DataFrame(replace_entry(X, (2, 0), np.inf), columns=["u", "v"])}, ("X", "u", 2)),
        ({"y": replace_entry(y, 3, np.nan)}, ("y", None, 3)),
        ({"weights": replace_entry(weights, 5, -1)}, ("weights", None, 5)),
        ({"y": y[:-1]}, ("y", None, None)),
        ({"prior": jaxreg.Ridge(-1.0)}, ("lam", None, None)),
    ],
)
def test_input_error_has_the_parameter_the_column_and_the_row(overrides, expected):
    with pytest.raises(jaxreg.InputError) as caught:
        jaxreg.fit(**{"X": X, "y": y} | overrides)
    for error in caught.value, pickle.loads(pickle.dumps(caught.value)):
        assert (error.parameter, error.column, error.row_index) == expected


def test_convergence_error_keeps_the_stopped_fit_through_pickle():
    with pytest.raises(jaxreg.ConvergenceError) as caught:
        jaxreg.fit(X, y, solver=jaxreg.GradientDescent(max_steps=1))
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.parameter, error.fit.steps, str(error)) == ("solver", 1, str(caught.value))

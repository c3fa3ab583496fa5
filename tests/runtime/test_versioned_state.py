import io
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreg
from jaxreg.sklearn import GaussianRegressor

X, y, weights, _ = jaxreg.make_problem(30, 2)
TABLE = {"y": y, "x": X[:, 0], "g": ["a", "b"] * 15}
RESULTS = {
    "fit": lambda: jaxreg.fit(X, y, prior=jaxreg.Ridge(0.1)),
    "fit of JAX arrays": lambda: jaxreg.fit(jnp.asarray(X), jnp.asarray(y)),
    "iterative fit": lambda: jaxreg.fit(X, y, solver=jaxreg.Newton()),
    "groups": lambda: jaxreg.fit_groups(X, y, groups=TABLE["g"]),
    "formula": lambda: jaxreg.fit_formula("y ~ x + g", TABLE),
    "formula data": lambda: jaxreg.formula_data("y ~ x + g", TABLE),
    "statistics": lambda: jaxreg.sufficient_stats(X, y),
    "inference": lambda: jaxreg.infer(jaxreg.fit(X, y)),
    "interval": lambda: jaxreg.infer(jaxreg.fit(X, y)).prediction_interval(X),
    "cross-check": lambda: jaxreg.cross_check(jaxreg.fit(X, y), X, y),
    "selection": lambda: jaxreg.select_ridge(X, y),
    "trace": lambda: jaxreg.trace(X, y, solver=jaxreg.Newton(), steps=5),
    "comparison": lambda: jaxreg.compare(X, y, solvers={"newton": jaxreg.Newton()}),
    "problem": lambda: jaxreg.make_problem(5, 2),
    "estimator": lambda: GaussianRegressor().partial_fit(X, y),
}


class PublicUnpickler(pickle.Unpickler):
    def find_class(self, module, name):
        assert module.partition(".")[0] not in ("jax", "jaxlib")
        assert not module.startswith("jaxreg.") or name == "GaussianRegressor"
        return super().find_class(module, name)


def assert_equal_state(actual, expected):
    if isinstance(expected, np.ndarray | np.generic | jax.Array | float):
        np.testing.assert_array_equal(actual, expected, strict=True)
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_equal_state(*pair)
    elif isinstance(expected, dict):
        assert_equal_state(list(actual.items()), list(expected.items()))
    elif type(expected).__module__.startswith("jaxreg"):
        assert type(actual) is type(expected)
        assert_equal_state(vars(actual), vars(expected))
    elif not type(expected).__module__.startswith("formulaic"):
        assert actual == expected


@pytest.mark.filterwarnings("ignore::jaxreg.EdgeWarning")
@pytest.mark.parametrize("name", RESULTS)
def test_pickle_restores_a_result_from_public_classes_alone(name):
    result = RESULTS[name]()
    assert_equal_state(PublicUnpickler(io.BytesIO(pickle.dumps(result))).load(), result)


def test_unpickled_formula_fit_encodes_new_rows():
    fit = RESULTS["formula"]()
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(fit)).predict(TABLE), fit.predict(TABLE)
    )


def test_state_of_a_later_version_is_rejected():
    state = jaxreg.Ridge(1.0).__getstate__() | {"version": 99}
    with pytest.raises(ValueError, match=r"format 99.*upgrade jaxreg"):
        object.__new__(jaxreg.Ridge).__setstate__(state)

"""Checks that need several devices, and therefore a separate process."""

import sys

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import jaxreg
from tests.oracles import fit_exactly, get_estimates, solve_lstsq


def shard_arrays(arrays, axis_type):
    mesh = jax.make_mesh((jax.device_count(),), ("data",), axis_types=(axis_type,))
    sharding = NamedSharding(mesh, PartitionSpec("data"))
    return [
        jax.make_array_from_callback(array.shape, sharding, array.__getitem__) for array in arrays
    ]


def check_row_sharding():
    ill_conditioned_data = jaxreg.make_problem(404, 2, condition=1e9).data
    for axis_type in (AxisType.Auto, AxisType.Explicit):
        assert_allclose(
            get_estimates(jaxreg.fit(*shard_arrays(ill_conditioned_data, axis_type))),
            fit_exactly(*ill_conditioned_data)[0],
            rtol=1e-14,
        )
    data = jaxreg.make_problem(404, 2).data
    X, y, weights = shard_arrays(data, AxisType.Explicit)
    streamed = jaxreg.fit_stats(jaxreg.sufficient_stats(X, y, weights))
    assert_allclose(get_estimates(streamed), solve_lstsq(*data), rtol=1e-12)
    with jax.set_mesh(X.sharding.mesh):
        slope_gradient = (
            jax.jit(jax.grad(lambda y, X, w: jaxreg.fit(X, y, w).coef[0]))
            .lower(y, X, weights)
            .compile()
        )
        assert_allclose(
            slope_gradient(y, X, weights), solve_lstsq(data[0], np.eye(404), data[2])[1], atol=1e-14
        )
    assert "f64[404" not in slope_gradient.as_text().split("\n", 1)[1], (
        "all rows are gathered on one device"
    )


def check_batch_sharding():
    data = jaxreg.make_problem(9, 2, batch=8).data
    expected = [solve_lstsq(*problem)[1:] for problem in zip(*data, strict=True)]
    assert_allclose(jaxreg.fit_batch(*shard_arrays(data, AxisType.Auto)).coef, expected, rtol=1e-10)
    arrays = shard_arrays(data, AxisType.Explicit)
    for fit_all in (jaxreg.fit_batch, jax.vmap(jaxreg.fit)):
        program = jax.jit(fit_all).lower(*arrays).compile()
        assert_allclose(program(*arrays).coef, expected, rtol=1e-10)
        assert not any(op in program.as_text() for op in ("all-gather", "all-reduce", "collective"))


def check_multiple_hosts(address, process_index):
    jax.distributed.initialize(
        address,
        2,
        int(process_index),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    assert jax.process_count() == 2
    data = jaxreg.make_problem(404, 2).data
    assert_allclose(
        get_estimates(jaxreg.fit(*shard_arrays(data, AxisType.Auto))),
        solve_lstsq(*data),
        rtol=1e-12,
    )


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    globals()[sys.argv[1]](*sys.argv[2:])

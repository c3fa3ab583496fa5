"""The reduced data: p + m + 1 rows with the same objective as the original rows."""

import dataclasses
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Scalar

from jaxreg.linalg.decompositions import compress_rows
from jaxreg.linalg.double_double import DoubleDouble
from jaxreg.linalg.scaling import compute_norm
from jaxreg.model.params import Scale
from jaxreg.runtime.pytree import pytree, replace


@pytree
class Totals:
    """Sums of the weights α and precisions q over the active rows. They are never float32."""

    count: Scalar
    """N = Σα."""
    mean_precision: Scalar
    """Σαq / N."""
    mean_log_precision: Scalar
    """Σα·log q / N."""
    fractional: Scalar
    """Positive if some α is not an integer."""

    @property
    def weight(self) -> Scalar:
        """Σαq."""
        return self.count * self.mean_precision

    @property
    def divisor(self) -> Scalar:
        """What the objective and the reduced data are divided by: N, or 1 where N is 0."""
        return jnp.where(self.count == 0, 1, self.count)


@pytree
class UnpenalizedTerms:
    """The data's part of the posterior, for a prior that is not in the Gram matrix."""

    gram: Float[Array, "p p"]
    """Over N, in the coordinates. Only its derivative is not a diagonal of ones and zeros."""
    residual_scale: Float[Array, " m"]
    """The root mean square of the fit's weighted residuals."""
    target_scale: Float[Array, " m"]


@pytree
class Summary:
    """What inference needs from the reduced data."""

    totals: Totals
    basis: Float[Array, "p p"]
    """T, where W = Tz for coordinates z. The weighted, centred X times its first `rank` columns
    has the Gram matrix N·I. Its other columns are an orthonormal basis of the null space."""
    projected: Float[Array, "p m"]
    """The coordinates of the least-squares solution, which are 0 from `rank` on."""
    residual: Float[Array, "_ m"]
    """The least-squares residuals over √N: an upper triangle under full noise, else their norms.
    The diagonal is 0 for a target that is fitted exactly."""
    x_scale: Float[Array, " p"]
    """The root mean square of each weighted, centred column."""
    rank: Array
    unpenalized: UnpenalizedTerms | None = dataclasses.field(default=None, kw_only=True)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Explain `fit.summary()`, which is the method that statsmodels has."""
        raise TypeError(
            "fit.summary is not a method; for the regression table, print jaxreg.infer(fit)"
        )

    @property
    def is_kept(self) -> Bool[Array, " p"]:
        """Which coordinates the data determines."""
        return jnp.arange(len(self.basis)) < self.rank

    @property
    def kept_basis(self) -> Float[Array, "p p"]:
        return jnp.where(self.is_kept, self.basis, 0)

    @property
    def null_basis(self) -> Float[Array, "p p"]:
        return jnp.where(self.is_kept, 0, self.basis)

    @property
    def is_exact(self) -> Bool[Array, " m"]:
        """The targets with no residual; under full noise, given the targets before them."""
        return (self.residual[0] if len(self.residual) == 1 else jnp.diag(self.residual)) == 0

    @property
    def target_scale(self) -> Float[Array, " m"]:
        """The root mean square of each weighted, centred target."""
        return compute_norm(jnp.vstack([self.projected, self.residual]))

    def add_residual_rows(self, rows: Float[Array, "_ m"] | None) -> Self:
        """Return the summary with the cross-products of `rows` added to those of `residual`."""
        if rows is None:
            return self
        stacked = jnp.vstack([self.residual, rows])
        return replace(self, residual=compress_rows(stacked, len(self.residual) > 1))

    def compute_residual_rows(self, coordinates: Float[Array, "p m"] | None) -> Float[Array, "_ m"]:
        """Return rows with the residuals' cross-products over N. None means least squares."""
        if coordinates is None:
            return self.residual
        misfit = jnp.where(self.is_kept[:, None], self.projected - coordinates, 0)
        return jnp.vstack([misfit, self.residual])

    def compute_residual_scale(self, coordinates: Float[Array, "p m"] | None) -> Scale:
        """Return the unconstrained maximum-likelihood noise for `coordinates`."""
        rows = self.compute_residual_rows(coordinates)
        rows = rows if coordinates is None else compress_rows(rows, len(self.residual) > 1)
        return rows[0] if len(rows) == 1 else rows.T


@pytree
class ReducedData(Summary):
    """For all W and b, the weighted residuals have N times the cross-products of the rows

        (projected − factor·W)[:rank],    √(Σαq / N)·(ȳ − b − x̄W),    residual.

    A ridge penalty is included, as p more rows whose solution is its mean.
    """

    factor: Float[Array, "p p"]
    """The inverse of `basis`."""
    x_mean: DoubleDouble
    y_mean: DoubleDouble
    """The weighted means, or zeros without an intercept."""
    coef: Float[Array, "p m"]
    intercept: Float[Array, " m"]
    """The least-squares solution, which is more accurate than `basis @ projected`."""
    status: Array
    """`INVALID_DATA`, `NO_DATA` or 0."""
    needs_next_level: Bool[Array, ""]
    """Whether the estimated error calls for a higher level of precision."""

    @classmethod
    def get_types(cls, p: int, m: int, is_full: bool) -> ReducedData:
        """Return the shape and dtype of each field."""

        def real(*shape: int) -> Any:
            return jax.ShapeDtypeStruct(shape, jnp.float64)

        integer: Any = jax.ShapeDtypeStruct((), jnp.int32)
        return cls(
            Totals(*[real()] * 4),
            basis=real(p, p),
            projected=real(p, m),
            residual=real(m if is_full else 1, m),
            x_scale=real(p),
            rank=integer,
            factor=real(p, p),
            x_mean=DoubleDouble(real(p), real(p)),
            y_mean=DoubleDouble(real(m), real(m)),
            coef=real(p, m),
            intercept=real(m),
            status=integer,
            needs_next_level=integer.update(dtype=bool),
        )

    def summarize(self, coordinates: Float[Array, "p m"] | None = None) -> Summary:
        """Pass the fitted `coordinates` if the prior is not in the Gram matrix."""
        fields = self.totals, self.basis, self.projected, self.residual, self.x_scale, self.rank
        if coordinates is None:
            return Summary(*fields)
        residual_scale = compute_norm(self.compute_residual_rows(coordinates))
        gram = jnp.diag(self.is_kept.astype(float))
        terms = UnpenalizedTerms(gram, residual_scale, self.target_scale)
        return Summary(*fields, unpenalized=terms)

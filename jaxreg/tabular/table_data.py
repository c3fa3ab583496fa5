"""The arrays of a regression, selected from a table by a formula or by column names."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self, Unpack

import numpy as np

from jaxreg.errors import InputError
from jaxreg.fitting.config import Options
from jaxreg.fitting.fit import fit, fit_groups
from jaxreg.fitting.fit_result import Fit
from jaxreg.fitting.frames import NamedArray, check_row_labels, extract_values
from jaxreg.inference.infer import infer
from jaxreg.inference.report import Inference
from jaxreg.inference.request import Covariance
from jaxreg.model.arrays import convert_to_array
from jaxreg.model.names import Names
from jaxreg.model.noise import LogLinearNoise
from jaxreg.runtime.pytree import replace
from jaxreg.runtime.versioned_state import public
from jaxreg.tabular.rows import Missing, RowFilter

ROLES = "weights", "precision", "groups", "clusters"
"""The arguments that have one value per row, beside X and y."""


@public
@dataclasses.dataclass(frozen=True, eq=False)
class FormulaData:
    """The arrays that a formula builds from the complete rows of a table.

    Attributes:
        kept: a mask of the table's rows that are included. Rows of weight or precision 0 are not.
        intercept: whether the formula has one. It is not a column of X.
        names: the column names of X and y, and the number of rows dropped for missing values.
    """

    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None
    precision: np.ndarray | None
    groups: np.ndarray | tuple[np.ndarray, ...] | None
    clusters: np.ndarray | tuple[np.ndarray, ...] | None
    kept: np.ndarray
    intercept: bool
    names: Names
    _row_labels: Any = dataclasses.field(default=None, repr=False)
    """A pandas frame with the table's index and no columns, if the table has an index."""

    @classmethod
    def from_rows(
        cls,
        X: np.ndarray,
        Y: np.ndarray,
        arguments: Mapping[str, Any],
        rows: RowFilter,
        intercept: bool,
        names: Names,
        row_labels: Any = None,
    ) -> Self:
        """X, Y and the `arguments`, which are keyed by `ROLES`, have only the kept `rows`."""
        rows.check_finite(Y, names.targets or ())
        rows.check_finite(X, names.features or ())
        return cls(
            X,
            Y[:, 0] if Y.shape[1] == 1 else Y,
            **{role: arguments.get(role) for role in ROLES},
            kept=rows.kept,
            intercept=intercept,
            names=replace(names, dropped=rows.dropped_count),
            _row_labels=row_labels,
        )

    def fit(self, **options: Unpack[Options]) -> Fit:
        """Return the fit, or one fit per group. `options` are those of `jaxreg.fit`."""
        if options.setdefault("intercept", self.intercept) != self.intercept:
            raise InputError(
                "intercept cannot be changed after encoding, since the factor coding depends on it",
                parameter="intercept",
                remedies=["set it in the formula"],
            )
        if isinstance(noise := options.get("noise"), LogLinearNoise):
            options["noise"] = LogLinearNoise(self._select_kept_rows("Z", noise.Z))
        data = NamedArray(self.X, self.names.features), NamedArray(self.y, self.names.targets)
        if self.groups is None:
            result = fit(*data, self.weights, precision=self.precision, **options)
        else:
            result = fit_groups(
                *data, self.weights, groups=self.groups, precision=self.precision, **options
            )
        fields = "encoder", "dropped", "group_columns"
        names = replace(result.names, **{name: getattr(self.names, name) for name in fields})
        return replace(result, names=names)

    def infer(self, fit: Fit, *, cov: Covariance | None = None, **options: Any) -> Inference:
        """Run `jaxreg.infer` on these rows. With `clusters`, `cov` defaults to "cluster"."""
        return infer(
            fit,
            self.X,
            self.y,
            self.weights,
            precision=self.precision,
            cov=cov,
            clusters=self.clusters if cov in (None, "cluster") else None,
            groups=self.groups,
            **options,
        )

    def _select_kept_rows(self, name: str, value: Any) -> Any:
        check_row_labels(table=self._row_labels, **{name: value})
        values, column_names = extract_values(name, value)
        array = convert_to_array(name, values)
        if array.shape[:1] != self.kept.shape:
            reason = f"{name} must have the table's {len(self.kept)} rows, not shape {array.shape}"
            raise InputError(reason, parameter=name)
        return NamedArray(array[self.kept], column_names)


def select_columns(
    table: Mapping[str, np.ndarray],
    targets: Sequence[str],
    features: Sequence[str],
    weights: str | None = None,
    *,
    precision: str | None = None,
    groups: str | None = None,
    clusters: str | None = None,
    missing: Missing = "raise",
    intercept: bool = True,
) -> FormulaData:
    """Return the named columns as they are, with the rows that a formula would keep, or none.

    A missing number is NaN, and a missing label is None.
    """
    role_names = zip(ROLES, (weights, precision, groups, clusters), strict=True)
    roles = {role: name for role, name in role_names if name is not None}
    columns = {name: table[name] for name in (*targets, *features, *roles.values())}
    rows = RowFilter.from_columns(len(table[targets[0]]), columns, roles, missing)
    columns = {name: rows.select(column) for name, column in columns.items()}
    X, Y = (np.array([columns[name] for name in names]).T for names in (features, targets))
    arguments = {role: columns[name] for role, name in roles.items()}
    names = Names(tuple(features), tuple(targets))
    return FormulaData.from_rows(X, Y, arguments, rows, intercept, names)

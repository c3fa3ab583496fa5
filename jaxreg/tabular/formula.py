"""The formula interface: `fit_formula` and `formula_data`."""

from collections.abc import Mapping
from typing import Any, Unpack

from jaxreg.fitting.config import Options
from jaxreg.fitting.fit_result import Fit
from jaxreg.runtime.extras import import_extra
from jaxreg.tabular.rows import Missing
from jaxreg.tabular.table_data import ROLES, FormulaData
lazy from jaxreg.tabular.design_matrix import build_design


def formula_data(
    formula: str,
    table: Any,
    weights: Any = None,
    *,
    precision: Any = None,
    groups: Any = None,
    clusters: Any = None,
    missing: Missing = "raise",
    intercept: bool = True,
    context: Mapping[str, Any] | None = None,
) -> FormulaData:
    """Return the arrays that `fit_formula` fits, for analyses such as robust standard errors.

    `clusters` is a column name or one label per row, or a tuple of two for two-way clusters.
    `fit_formula` describes the other arguments.

    >>> import jaxreg
    >>> table = {"y": [1, 3, 2, 5], "x": [0, 1, None, 3], "firm": ["a", "b", "b", "c"]}
    >>> data = jaxreg.formula_data("y ~ x", table, clusters="firm", missing="drop")
    >>> data.X.tolist(), data.clusters.tolist()
    ([[0.0], [1.0], [3.0]], ['a', 'b', 'c'])
    """
    import_extra("formulaic", "formula")
    row_arguments = dict(zip(ROLES, (weights, precision, groups, clusters), strict=True))
    return build_design(formula, table, row_arguments, missing, intercept, dict(context or {}))


def fit_formula(
    formula: str,
    table: Any,
    weights: Any = None,
    *,
    precision: Any = None,
    groups: Any = None,
    missing: Missing = "raise",
    context: Mapping[str, Any] | None = None,
    **options: Unpack[Options],
) -> Fit:
    """Fit a model such as `"log(y) ~ x * C(g)"`. `options` are those of `fit`.

    A formula is Python code, so accept one only from a trusted source. The result's `predict`
    accepts a new table.

    Args:
        formula: in formulaic's grammar. `y1 + y2 ~ x` has two targets, `- 1` omits the
            intercept, and `.` expands to every column that has no other role.
        table: a pandas or polars frame, or a dict of columns.
        weights, precision: a column name, or one value per row of the table.
        groups: likewise, the labels of `fit_groups`, or a tuple of several columns. All groups
            share one encoding.
        missing: "drop" omits rows with a missing value; `fit.names.dropped` counts them.
        context: functions and constants that the formula may use.

    >>> import jaxreg
    >>> table = {"y": [1, 3, 2, 6], "g": ["a", "a", "b", "b"]}
    >>> means = jaxreg.fit_formula("y ~ g", table)
    >>> means.names.features, means.predict({"g": ["b", "a"]}).round(6).tolist()
    (('g[T.b]',), [4.0, 2.0])
    """
    data = formula_data(
        formula,
        table,
        weights,
        precision=precision,
        groups=groups,
        missing=missing,
        intercept=options.pop("intercept", True),
        context=context,
    )
    return data.fit(**options)

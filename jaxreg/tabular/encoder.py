"""The mapping from a table to the columns of X, shared by fitting and prediction."""

import collections
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
from formulaic import FactorValues as FormulaicValues
from formulaic import SimpleFormula
from formulaic.materializers import PandasMaterializer
from formulaic.parser.types import Factor as FormulaicFactor
from formulaic.parser.types import Term

from jaxreg.errors import InputError
from jaxreg.fitting.config import MAX_FACTOR_SIZE
from jaxreg.runtime.versioned_state import public, register_private_type
from jaxreg.tabular.columns import Table, convert_to_operand
from jaxreg.tabular.factors import FactorValues, encode_factor, evaluate_factor, list_test_subsets
from jaxreg.tabular.rows import RowFilter, find_missing
from jaxreg.tabular.terms import Expression, Side, Variable

UNNAMED_GROUPS = "groups="

type Operands = Mapping[Variable, pd.Series]
type Product = tuple[float, list[tuple[int, bool]]]
"""A multiplier, and the index of each factor with whether it is reduced by one column."""


@register_private_type
@dataclasses.dataclass(frozen=True)
class FittedFactor:
    name: str
    code: str
    variables: dict[str, tuple[str, int]]
    state: dict[str, Any]
    levels: list[Any] | None = None

    @classmethod
    def learn(
        cls, expression: Expression, operands: Operands, context: Any, n: int, is_target: bool
    ) -> tuple[Self, FactorValues]:
        """Return the factor, as yet without levels, and its values on the n training rows."""
        columns = {key: operands[variable] for key, variable in expression.variables.items()}
        values, evaluator = evaluate_factor(expression.name, expression.code, context | columns, n)
        variables = {key: (v.column, v.lag) for key, v in expression.variables.items()}
        factor = cls(expression.name, expression.code, variables, evaluator.state)
        is_tested = evaluator.is_opaque or any(name in expression.code for name in context)
        for indices in list_test_subsets(values, is_target) if is_tested else ():
            subset = {
                variable: operands[variable].iloc[indices].reset_index(drop=True)
                for variable in expression.variables.values()
            }
            factor._check_subset(subset, context, values.select_rows(indices), len(indices))
        return factor, values

    def evaluate(self, operands: Operands, context: Any, n: int) -> FactorValues:
        columns = {key: operands[Variable(*variable)] for key, variable in self.variables.items()}
        is_categorical = self.levels is not None
        return evaluate_factor(
            self.name, self.code, context | columns, n, self.state, is_categorical
        )[0]

    def _check_subset(self, subset: Operands, context: Any, expected: FactorValues, n: int) -> None:
        try:
            if expected.is_close(self.evaluate(subset, context, n)):
                return
        except InputError:
            pass  # as from quantile bins on one row
        raise InputError(
            f"the value of {self.name} in one row depends on the other rows",
            parameter="formula",
            remedies=[
                "use lag, center, scale or a summary such as x.mean() in the formula itself",
                "add its values to the table as columns",
            ],
        )


@public
@dataclasses.dataclass(frozen=True, eq=False)
class Encoder:
    """One side of a formula, with its fitted levels, means and knots.

    It is compared by identity, so that a `Fit` that contains it is a valid argument under `jit`.
    """

    factors: list[FittedFactor]
    products: list[Product]
    context: dict[str, Any]
    numeric_columns: list[str]
    categories: dict[str, tuple[list[Any], bool]]
    """Each categorical column's declared categories, and whether they are ordered."""
    groups: str | None
    """The column within whose labels `lag` reads, or `UNNAMED_GROUPS`."""
    missing: Any
    names: tuple[str, ...] = ()

    def __call__(self, table: Any) -> np.ndarray:
        """Encode new rows. A row whose missing value is allowed becomes NaN."""
        variables = [Variable(*v) for factor in self.factors for v in factor.variables.values()]
        if self.groups == UNNAMED_GROUPS and any(variable.lag for variable in variables):
            raise InputError(
                "lag cannot find the groups of new rows, since groups was not a column name",
                parameter="groups",
                remedies=["add the labels to the table, and fit with the name of that column"],
            )
        source = Table(table)
        groups = self.groups if self.groups in source.columns else None
        columns = source.read_variables(variables, groups)
        rows = RowFilter(source.row_count, self.missing, 'fit with missing="drop"')
        for variable, column in columns.items():
            if not variable.lag:
                rows.drop_missing(variable.column, find_missing(column))
        rows.missing = "drop"  # a lag or a term may be missing in a table that is complete
        for variable, column in columns.items():
            if variable.lag:
                rows.drop_missing(variable.column, find_missing(column))
        X = np.full((source.row_count, len(self.names)), np.nan)
        if not (n := int(rows.kept.sum())):
            return X
        operands = {
            variable: self._restore_dtype(variable.column, rows.select(column))
            for variable, column in columns.items()
        }
        values = [factor.evaluate(operands, self.context, n) for factor in self.factors]
        values = drop_missing_values(self.factors, values, rows)
        encoded = self.encode_values(values, operands, int(rows.kept.sum()))[0]
        if rows.kept.all():
            return encoded
        X[rows.kept] = encoded
        return X

    def encode_values(
        self, values: list[FactorValues], operands: Operands, n: int
    ) -> tuple[np.ndarray, tuple[str, ...]]:
        """Return the matrix for the factors' `values` on n complete rows, and its column names."""
        blocks, names = [], []
        for multiplier, members in self.products:
            block, labels = np.full((1, 1), multiplier), [""]
            for index, is_reduced in members:
                factor = self.factors[index]
                matrix, fields = encode_factor(
                    factor.name, values[index], factor.levels, is_reduced
                )
                block = _multiply_pairs(matrix.T, block)
                labels = [f"{label}:{field}" for field in fields for label in labels]
            blocks.append(block)
            names += [label[1:] for label in labels]
        dtype = self._choose_dtype(operands)
        return np.concatenate([np.zeros((0, n)), *blocks], dtype=dtype).T, tuple(names)

    def _restore_dtype(self, name: str, column: pd.Series) -> pd.Series:
        """Return a column of new rows as the formula's code saw it in training."""
        if name in self.categories:
            dtype = pd.CategoricalDtype(*self.categories[name])
            codes = dtype.categories.get_indexer(column)
            if (codes < 0).any():
                raise InputError(f"{name} has no level {column[codes < 0].tolist()[0]!r}")
            return pd.Series(pd.Categorical.from_codes(codes, dtype=dtype), name=name)
        return convert_to_operand(column, name in self.numeric_columns)

    def _choose_dtype(self, operands: Operands) -> type:
        """Return float32 if every float column outside the categorical factors has that dtype."""
        numeric = (factor for factor in self.factors if factor.levels is None)
        dtypes = {operands[Variable(*v)].dtype for f in numeric for v in f.variables.values()}
        float_dtypes = {dtype for dtype in dtypes if dtype.kind == "f"}
        return np.float32 if float_dtypes == {np.dtype(np.float32)} else np.float64


def drop_missing_values(
    factors: list[FittedFactor], values: list[FactorValues], rows: RowFilter
) -> list[FactorValues]:
    """Drop the rows in which a factor is NaN or has no label. `values` has the kept `rows`."""
    indices = np.flatnonzero(rows.kept)
    for factor, factor_values in zip(factors, values, strict=True):
        if (is_missing := factor_values.find_missing()).any():
            mask = np.zeros_like(rows.kept)
            mask[indices[is_missing]] = True
            rows.drop_missing(factor.name, mask)
    is_kept = rows.kept[indices]
    return values if is_kept.all() else [v.select_rows(is_kept) for v in values]


def expand_terms(side: Side, values: list[FactorValues]) -> list[Product]:
    """Return the products that span the terms at full rank, without the intercept.

    formulaic finds them from one row of placeholders, before anything large is allocated.
    """
    indices = {key: index for index, key in enumerate(side.expressions)}
    placeholders = {
        f"f{index}": FormulaicValues(
            np.ones(1), kind="numerical", spans_intercept=v.spans_intercept
        )
        for index, v in enumerate(values)
    }
    terms, multipliers = [], []
    for term in side.terms:
        members = [
            FormulaicFactor(f"f{indices[f.expr]}") for f in term.factors if f.expr in indices
        ]
        terms.append(Term(members) if members else term)
        multipliers.append(math.prod(float(f.expr) for f in term.factors if f.expr not in indices))
    materializer = PandasMaterializer(_ONE_ROW, placeholders)
    matrix = materializer.get_model_matrix(SimpleFormula(terms), output="numpy", na_action="ignore")
    return [
        (multiplier, [(int(f.factor.expr[1:]), f.reduced) for f in product.factors])
        for multiplier, structure in zip(multipliers, matrix.model_spec.structure, strict=True)
        for product in structure.scoped_terms
        if product.factors
    ]


_ONE_ROW = pd.DataFrame(index=range(1))


def check_column_count(encoder: Encoder, values: list[FactorValues], n: int) -> None:
    """Raise if the factors have so many levels that no fit could use the matrix."""
    widths = [
        len(v.suffixes if factor.levels is None else factor.levels)
        for factor, v in zip(encoder.factors, values, strict=True)
    ]
    counts: collections.Counter[str] = collections.Counter()
    for _, members in encoder.products:
        name = ":".join(encoder.factors[index].name for index, _ in members)
        counts[name] += math.prod(widths[index] - is_reduced for index, is_reduced in members)
    if min(counts.total(), n) > MAX_FACTOR_SIZE:
        ((name, count),) = counts.most_common(1)
        raise InputError(
            f"the term {name} needs {count:,} of the formula's {counts.total():,} columns, "
            f"and the limit for so many rows is {MAX_FACTOR_SIZE:,}",
            parameter="formula",
            remedies=["omit it if it identifies the rows", "merge its rare levels"],
        )


def _multiply_pairs(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the elementwise product of each row of `a` with each row of `b`."""
    if b.shape == (1, 1) and b.item() == 1:
        return a
    return (a[:, None] * b).reshape(len(a) * len(b), a.shape[1])

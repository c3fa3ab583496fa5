"""Fitting a formula's encoders to a table, and building its arrays."""

import collections
import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxreg.errors import InputError
from jaxreg.fitting.grouping import is_column_tuple
from jaxreg.model.names import Names
from jaxreg.tabular.columns import Table, convert_to_labels, convert_to_operand
from jaxreg.tabular.encoder import (
    Encoder,
    FittedFactor,
    Operands,
    check_column_count,
    drop_missing_values,
    expand_terms,
)
from jaxreg.tabular.factors import FactorValues
from jaxreg.tabular.rows import WEIGHT_ROLES, Missing, RowFilter
from jaxreg.tabular.table_data import FormulaData
from jaxreg.tabular.terms import Side, Variable, parse_formula


def build_design(
    formula: str,
    source: Any,
    row_arguments: Mapping[str, Any],
    missing: Missing,
    intercept: bool,
    context: dict[str, Any],
) -> FormulaData:
    """Return the arrays of `formula`. A row argument is None, a column name or an array."""
    table = Table(source)
    arguments = {role: value for role, value in row_arguments.items() if value is not None}
    parts = _split_label_tuples(arguments, table)
    arguments = {role: value for role, value in arguments.items() if role not in parts}
    arguments |= {key: value for columns in parts.values() for key, value in columns.items()}
    roles = {role: v if isinstance(v, str) else f"{role}=" for role, v in arguments.items()}
    extra_columns = {roles[role]: v for role, v in arguments.items() if not isinstance(v, str)}
    extra_columns |= _find_context_columns(formula, table, context)
    context = {name: value for name, value in context.items() if name not in extra_columns}
    table.columns |= extra_columns
    excluded = {*roles.values(), *extra_columns}
    sides = parse_formula(formula, table.columns, excluded, context, intercept)

    # Rows are dropped before evaluation, so that they affect no level, mean or knot.
    variables = [*sides[0].variables, *sides[1].variables]
    if "groups" in parts and any(variable.lag for variable in variables):
        reason = "lag needs groups to be one column"
        raise InputError(reason, parameter="groups", remedies=["combine the columns in the table"])
    role_variables = {role: Variable(name, 0) for role, name in roles.items()}
    columns = table.read_variables([*variables, *role_variables.values()], roles.get("groups"))
    named_columns = {str(variable): column for variable, column in columns.items()}
    for role in roles.keys() & WEIGHT_ROLES:
        named_columns[roles[role]] = _convert_weights(role, columns[role_variables[role]])
    rows = RowFilter.from_columns(table.row_count, named_columns, roles, missing)
    n = _count_rows(rows)
    operands = {v: convert_to_operand(rows.select(columns[v])) for v in dict.fromkeys(variables)}
    learned = [
        FittedFactor.learn(expression, operands, context, n, side is sides[0])
        for side in sides
        for expression in side.expressions.values()
    ]
    factors = [factor for factor, _ in learned]
    values = drop_missing_values(factors, [values for _, values in learned], rows)
    n, split = _count_rows(rows), len(sides[0].expressions)
    for factor, target_values in zip(factors[:split], values, strict=False):
        if target_values.labels is not None and not factor.name.startswith("C("):
            reason = f"the target {factor.name!r} contains text or categories, not numbers"
            raise InputError(reason, parameter="formula")

    numeric_columns = [v.column for v, column in operands.items() if column.dtype.kind in "fiub"]
    categories = {
        variable.column: (column.cat.categories.tolist(), column.cat.ordered)
        for variable, column in operands.items()
        if column.dtype == "category"
    }
    template = Encoder([], [], context, numeric_columns, categories, roles.get("groups"), missing)
    (targets, Y), (features, X) = (
        _fit_encoder(template, side, factors[part], values[part], operands, n)
        for side, part in zip(sides, (slice(split), slice(split, None)), strict=True)
    )
    aligned = {
        role: rows.select(named_columns[variable.column])
        if role in WEIGHT_ROLES
        else np.asarray(convert_to_labels(rows.select(columns[variable])))
        for role, variable in role_variables.items()
    }
    labels = {role: tuple(aligned[key] for key in keys) for role, keys in parts.items()}
    names = Names(features.names, targets.names, encoder=features)
    if "groups" in parts:
        given = enumerate(parts["groups"].values())
        group_columns = tuple(v if isinstance(v, str) else f"group{i}" for i, v in given)
        names = dataclasses.replace(names, group_columns=group_columns)
    has_intercept = "1" in sides[1].terms
    return FormulaData.from_rows(
        X, Y, aligned | labels, rows, has_intercept, names, table.row_labels
    )


def _split_label_tuples(arguments: Mapping[str, Any], table: Table) -> dict[str, dict[str, Any]]:
    """Return the parts of each label argument that is a tuple of arrays or of column names."""

    def has_columns(value: Any) -> bool:
        is_names = isinstance(value, tuple) and all(isinstance(part, str) for part in value)
        return is_column_tuple(value) or (is_names and 0 < len(value) != table.row_count)

    return {
        role: {f"{role}[{i}]": part for i, part in enumerate(value)}
        for role, value in arguments.items()
        if role not in WEIGHT_ROLES and has_columns(value)
    }


def _find_context_columns(formula: str, table: Table, context: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of `context` that have one value per row, unless they set a keyword."""
    shape = (table.row_count,)
    return {
        name: value
        for name, value in context.items()
        if name not in table.columns
        and ((len(value),) if isinstance(value, list) else getattr(value, "shape", ())) == shape
        and not re.search(rf"\w\s*=\s*{re.escape(name)}\b", str(formula))
    }


def _convert_weights(role: str, column: Any) -> np.ndarray:
    """Return `column` as floats, with NaN for missing values."""
    present = convert_to_operand(column.dropna())
    if len(present) and present.dtype.kind not in "fiub":
        reason = f"{role} must be numeric, but found {present.dtype}"
        raise InputError(reason, parameter=role, column=column.name)
    return column.to_numpy(np.float32 if column.dtype == np.float32 else float, na_value=np.nan)


def _count_rows(rows: RowFilter) -> int:
    if count := int(np.count_nonzero(rows.kept)):
        return count
    if not len(rows.kept):
        raise InputError("the table has no rows", parameter="table")
    if not rows.dropped_count:
        raise InputError("every row has a weight or precision of 0", parameter="weights")
    raise InputError("no rows remain: every row has a missing value", parameter="table")


def _fit_encoder(
    template: Encoder,
    side: Side,
    factors: list[FittedFactor],
    values: list[FactorValues],
    operands: Operands,
    n: int,
) -> tuple[Encoder, np.ndarray]:
    """Return the encoder with the levels in `values`, and their encoding."""
    factors = [
        dataclasses.replace(factor, levels=factor_values.list_levels())
        for factor, factor_values in zip(factors, values, strict=True)
    ]
    encoder = dataclasses.replace(template, factors=factors, products=expand_terms(side, values))
    check_column_count(encoder, values, n)
    matrix, names = encoder.encode_values(values, operands, n)
    if duplicates := {name for name, count in collections.Counter(names).items() if count > 1}:
        # A column may have the name of a term, such as "log(x)". Backticks tell them apart.
        factors = [
            dataclasses.replace(factor, name=f"`{factor.name}`")
            if factor.name in duplicates and factor.variables.get(factor.code) == (factor.name, 0)
            else factor
            for factor in factors
        ]
        encoder = dataclasses.replace(encoder, factors=factors)
        matrix, names = encoder.encode_values(values, operands, n)
    return dataclasses.replace(encoder, names=names), matrix

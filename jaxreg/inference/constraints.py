"""Linear constraints on the terms of a fit, from text or from a matrix.

Python's parser reads the text. formulaic's (1.2) rejects `a = -1`, `a = 1e-3` and `a:b = 0`, and
reads `a = b = c` as the one constraint a − b + c = 0.
"""

import ast
import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxreg.errors import InputError
from jaxreg.fitting.frames import is_table, reorder_columns
from jaxreg.model.arrays import check_shape, convert_to_array

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_MAX_LISTED_TERMS = 20


def read_constraints(
    hypothesis: Any, values: Any, terms: Sequence[str], target_shape: tuple[int, ...]
) -> tuple[Any, Any]:
    """Return R of shape (q, k), and the values of shape (q, 1) or (q, m) in Rθ = values."""
    is_list = isinstance(hypothesis, list | tuple) and len(hypothesis) > 0
    if is_list and all(isinstance(part, str) for part in hypothesis):
        hypothesis = ", ".join(hypothesis)
    if isinstance(hypothesis, str):
        if values is not None:
            reason = "values= applies only to a matrix; in text, write them after each ="
            raise InputError(reason, parameter="values")
        forms = _parse_constraints(hypothesis, terms)
        return forms[:, :-1], 0.0 - forms[:, -1:]
    if is_table(hypothesis):
        hypothesis = reorder_columns("hypothesis", hypothesis, tuple(terms))
    matrix = convert_to_array("hypothesis", hypothesis)
    if matrix.ndim not in (1, 2) or matrix.shape[-1] != len(terms) or matrix.size == 0:
        reason = (
            f"hypothesis must be text or have shape (q, {len(terms)}), one column per term in "
            f"{_format_terms(terms)}, not {matrix.shape}"
        )
        raise InputError(reason, parameter="hypothesis")
    matrix = matrix.reshape(-1, len(terms))
    values, q = convert_to_array("values", 0.0 if values is None else values), len(matrix)
    check_shape("values", values, (), (q,), (q, *target_shape))
    for name, array in (("hypothesis", matrix), ("values", values)):
        if isinstance(array, np.ndarray) and not np.isfinite(array).all():
            raise InputError(f"{name} must be finite", parameter=name)
    return matrix, values.reshape(q, -1) if values.ndim else values.reshape(1, 1).repeat(q, 0)


def _parse_constraints(text: str, terms: Sequence[str]) -> np.ndarray:
    """Return one row per constraint: the coefficients and the constant of a form that is 0."""
    known = "|".join(map(re.escape, sorted(filter(None, terms), key=len, reverse=True)))
    pattern = (
        rf"`(?P<quoted>[^`]*)`|(?!{_NUMBER}\s*(?:[-+*/=,)]|$))(?P<term>{known})(?![\w.:\[(])"
        rf"|{_NUMBER}|(?P<unknown>[^\s\-+*/=,()][^\s\-+*/=,]*)"
    )

    def replace_term(match: re.Match[str]) -> str:
        if match.lastgroup is None:
            return match[0]
        if terms.count(name := match[match.lastgroup]) != 1:
            reason = f"hypothesis has {name!r}, which must name one of {_format_terms(terms)}"
            raise InputError(reason, parameter="hypothesis")
        return f" _{terms.index(name)} "

    source = re.sub("==?", "==", re.sub(pattern, replace_term, text))
    try:
        tree = ast.parse(f"[{source}]", mode="eval").body
        forms = [form for node in tree.elts for form in _expand_equation(node, len(terms))]  # type: ignore[attr-defined]
    except SyntaxError:
        forms = []
    if not forms or not all(form[:-1].any() for form in forms):
        reason = (
            'hypothesis must be linear equations in the terms, such as "a = b, 2 * c = 1", '
            f"not {text!r}"
        )
        raise InputError(reason, parameter="hypothesis")
    return np.array(forms)


def _expand_equation(node: ast.expr, term_count: int) -> list[np.ndarray]:
    """Return the difference across each equals sign. An expression without one equals 0."""
    if not isinstance(node, ast.Compare):
        return [_evaluate_form(node, term_count)]
    sides = [_evaluate_form(side, term_count) for side in (node.left, *node.comparators)]
    return [left - right for left, right in itertools.pairwise(sides)]


def _evaluate_form(node: ast.expr, term_count: int) -> np.ndarray:
    form = np.zeros(term_count + 1)
    match node:
        case ast.Name(alias) if alias.startswith("_"):
            form[int(alias[1:])] = 1
            return form
        case ast.Constant(int(number) | float(number)):
            form[-1] = number
            return form
        case ast.UnaryOp(ast.UAdd(), operand):
            return _evaluate_form(operand, term_count)
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluate_form(operand, term_count)
        case ast.BinOp(left, operator, right):
            a, b = _evaluate_form(left, term_count), _evaluate_form(right, term_count)
            match operator:
                case ast.Add():
                    return a + b
                case ast.Sub():
                    return a - b
                case ast.Mult() if not a[:-1].any():
                    return a[-1] * b
                case ast.Mult() if not b[:-1].any():
                    return a * b[-1]
                case ast.Div() if b[-1] and not b[:-1].any():
                    return a / b[-1]
    raise SyntaxError


def _format_terms(terms: Sequence[str]) -> str:
    suffix = ", ..." if len(terms) > _MAX_LISTED_TERMS else ""
    return f"({', '.join(map(repr, terms[:_MAX_LISTED_TERMS]))}{suffix})"

"""Evaluation of a formula's code, with all that it learns from the training rows stored."""

import ast
import datetime
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxreg.tabular.columns import has_large_integers
from jaxreg.tabular.transforms import TRANSFORMS

_OPERATIONS = ast.Call | ast.Attribute | ast.Subscript | ast.BinOp | ast.UnaryOp | ast.Compare
_SCOPES = ast.Lambda | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_ARITHMETIC = ast.Add | ast.Sub | ast.Mult | ast.Div | ast.Pow | ast.USub
_ARRAYS = np.ndarray | pd.Series
_LABEL_FUNCTIONS = [TRANSFORMS[name] for name in ("C", "I", "hashed")]


class Evaluator(ast.NodeTransformer):
    """Evaluates code from the inside out, replacing each operation by its value.

    Attributes:
        state: keyed by code, each summary such as `x.mean()`, and the state of each transform such
            as `center(x)`. Training fills it, and prediction only reads it.
        is_opaque: whether a value came from code that could combine rows.
    """

    def __init__(
        self, namespace: Mapping[str, Any], row_count: int, state: dict[str, Any] | None = None
    ) -> None:
        self._namespace, self._row_count = {**TRANSFORMS, **namespace}, row_count
        self._is_training = state is None
        self.state = {"summaries": {}, "transforms": {}} if state is None else state
        self.is_opaque = False

    def evaluate(self, code: str) -> Any:
        if code in self._namespace:
            return self._namespace[code]
        with np.errstate(all="ignore"):
            return self._run(self.visit(ast.parse(code, mode="eval").body))

    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, _SCOPES):
            self.is_opaque = True
            return node
        if not isinstance(node, _OPERATIONS):
            return self.generic_visit(node)
        key, summaries = ast.unparse(node), self.state["summaries"]
        if key in summaries:
            return self._bind(summaries[key])
        known_count = len(summaries)
        value, is_row_wise = self._compute(self.generic_visit(node), key)
        if self._is_training and self._is_summary(value):
            while len(summaries) > known_count:  # its operands are not needed again
                summaries.popitem()
            summaries[key] = value
        else:
            self.is_opaque |= not (is_row_wise or callable(value))
        return self._bind(value)

    def _compute(self, node: ast.AST, key: str) -> tuple[Any, bool]:
        """Return the value of an operation, and whether it is known to treat each row alone."""
        match node:
            case ast.BinOp(left, ast.Sub(), right) if _need_exact_difference(
                operands := (self._run(left), self._run(right))
            ):
                minuend, subtrahend = (np.asarray(operand).astype(object) for operand in operands)
                return pd.Series(minuend - subtrahend, dtype=float), True
            case ast.BinOp(left, operation, right) if isinstance(operation, _ARITHMETIC):
                node.left, node.right = self._cast_operand(left), self._cast_operand(right)
            case ast.BinOp(_, ast.BitXor(), ast.Constant()):
                raise TypeError("^ is Python's exclusive or; write a power with **")
            case ast.UnaryOp(operation, operand) if isinstance(operation, _ARITHMETIC):
                node.operand = self._cast_operand(operand)
            case ast.Compare(left, _, [right]):
                return _mask_comparison(self._run(node), self._run(left), self._run(right)), True
            case ast.Call(func):
                function = self._run(func)
                node.func = self._bind(
                    lambda *args, **kwargs: self._call(function, key, args, kwargs)
                )
                is_builtin = any(function is known for known in TRANSFORMS.values())
                return self._run(node), is_builtin or isinstance(function, np.ufunc)
        return self._run(node), not isinstance(node, ast.Attribute | ast.Subscript)

    def _call(self, function: Any, key: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if isinstance(function, np.ufunc):
            if "d" in "".join(function.types):  # it is not a bitwise operation
                args = [_cast_to_float(arg) for arg in args]
        elif not any(function is known for known in _LABEL_FUNCTIONS):
            args = [_cast_to_float(arg) if has_large_integers(arg) else arg for arg in args]
        if not getattr(function, "__is_stateful_transform__", False):
            return function(*args, **kwargs)
        args = args or [kwargs.pop("data")]
        if self._is_training and key not in self.state["transforms"]:
            state = self.state["transforms"].setdefault(key, {})
            if isinstance(args[0], _ARRAYS) and (is_missing := pd.isna(np.asarray(args[0]))).any():
                is_complete = ~np.reshape(is_missing, (len(is_missing), -1)).any(axis=1)
                function(args[0][is_complete], *args[1:], **kwargs, _state=state)
        return function(*args, **kwargs, _state=self.state["transforms"][key])

    def _is_summary(self, value: Any) -> bool:
        if isinstance(value, _ARRAYS | pd.Index | pd.api.extensions.ExtensionArray):
            return value.shape[:1] != (self._row_count,)
        if isinstance(value, list | tuple):
            return len(value) != self._row_count and all(map(self._is_summary, value))
        return np.isscalar(value) or isinstance(value, datetime.date | datetime.timedelta)

    def _cast_operand(self, node: ast.expr) -> ast.Name:
        return self._bind(_cast_to_float(self._run(node)))

    def _bind(self, value: Any) -> ast.Name:
        name = f"_value_{len(self._namespace)}_"
        self._namespace[name] = value
        return ast.Name(name)

    def _run(self, node: Any) -> Any:
        if isinstance(node, ast.Name) and node.id in self._namespace:
            return self._namespace[node.id]
        tree = ast.fix_missing_locations(ast.Expression(node))
        return eval(compile(tree, "<formula>", "eval"), self._namespace)


def _need_exact_difference(operands: tuple[Any, Any]) -> bool:
    """Return whether these are integers that float64 would round, as in `time - time.min()`."""
    return any(map(has_large_integers, operands)) and all(
        np.asarray(operand).dtype.kind in "iu" for operand in operands
    )


def _mask_comparison(result: Any, *operands: Any) -> Any:
    """Make a comparison missing in the rows where an operand is NaN, in which it would be false."""
    for operand in operands:
        is_column = isinstance(operand, _ARRAYS) and operand.ndim == np.ndim(result) == 1
        if is_column and operand.dtype.kind == "f" and np.isnan(operand).any():
            result = pd.Series(result, dtype="boolean").mask(np.isnan(operand))
    return result


def _cast_to_float(value: Any) -> Any:
    """Cast booleans, whose sum is a logical or, and integers, which overflow."""
    needs_cast = isinstance(value, _ARRAYS) and value.dtype.kind in "biu"
    return value.astype(float) if needs_cast else value

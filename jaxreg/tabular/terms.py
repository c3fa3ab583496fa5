"""The terms on each side of a formula, and the columns that they read.

Every column is renamed to an alias before any parser sees the formula, so its name is never code.
"""

import ast
import builtins
import dataclasses
import itertools
import keyword
import operator
import re
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from formulaic import Formula, SimpleFormula
from formulaic.errors import FormulaicError

from jaxreg.errors import InputError
from jaxreg.tabular.operators import find_ineffective_operator
from jaxreg.tabular.transforms import TRANSFORMS

_STRING = r"""(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')"""
_WORD = re.compile(
    rf"\bQ\(\s*(?P<quoted>{_STRING})\s*\)|{_STRING}|%in%|`(?P<backticked>(?:\\.|[^`])*)`"
    r"""|(?<![\w.)\]`"'])(?:(?:\d+\.?|\.\d)\d*(?:[eE][-+]?\d+)?(?![\w.])"""
    r"|(?P<bare>\.*\w[\w.]*+)(?!\s*=[^=])(?P<call>\s*\()?)"
)
_CONTRAST_POSITION = re.compile(r"\bC\((?:[^()]|\([^()]*\))*[,=]\s*$")
_ALIAS = re.compile(r"_column_(\d+)_")


class Variable(NamedTuple):
    """A column, or its value `lag` rows earlier."""

    column: str
    lag: int

    def __str__(self) -> str:
        return f"lag({self.column}, {self.lag})" if self.lag else self.column


@dataclasses.dataclass(frozen=True)
class Expression:
    """One factor of a term, as Python code in which `lag` has been resolved."""

    name: str
    code: str
    variables: dict[str, Variable]
    """Keyed by their identifiers in `code`."""


@dataclasses.dataclass(frozen=True)
class Side:
    """The targets or the features. The factors of `terms` are keys of `expressions`, or numbers."""

    terms: SimpleFormula
    expressions: dict[str, Expression]

    @property
    def variables(self) -> list[Variable]:
        return [
            v for expression in self.expressions.values() for v in expression.variables.values()
        ]


def list_formula_columns(
    formula: str, column_names: Collection[str], excluded_from_dot: Collection[str]
) -> list[str]:
    """Return the columns that `formula` reads, including any that are not in `column_names`."""
    sides = parse_formula(formula, column_names, excluded_from_dot, {})
    return list(dict.fromkeys(variable.column for side in sides for variable in side.variables))


def parse_formula(
    formula: str,
    column_names: Collection[str],
    excluded_from_dot: Collection[str],
    context: Mapping[str, Any],
    intercept: bool = True,
) -> tuple[Side, Side]:
    """Return the targets and the features. "." expands to the columns that have no other role."""
    if not isinstance(formula, str):
        reason = f'formula must be a string such as "y ~ x", not a {type(formula).__name__}'
        raise InputError(reason, parameter="formula")
    aliases = _Aliases(column_names, context)
    try:
        aliased = _WORD.sub(aliases.replace_word, formula)
        excluded = {*excluded_from_dot, *aliases.list_columns(aliased.partition("~")[0])}
        dot_aliases = [aliases.get_alias(name) for name in column_names if name not in excluded]
        parser_context = {"__formulaic_variables_available__": dot_aliases}
        sides = Formula.from_spec(aliased, context=parser_context)
    except (FormulaicError, SyntaxError) as error:
        cause = str(error).splitlines()[0]  # later lines repeat the formula with ANSI colours
        reason = f"cannot parse the formula {formula!r}: {aliases.restore_names(cause)}"
        raise InputError(reason, parameter="formula") from None
    left, right = (getattr(sides, side, ()) for side in ("lhs", "rhs"))
    is_simple = isinstance(left, SimpleFormula) and isinstance(right, SimpleFormula)
    if not is_simple or not left or "1" in left:
        reason = f'formula must have the form "targets ~ features", not {formula!r}'
        raise InputError(reason, parameter="formula")
    removable = {"1", *(aliases.get_alias(name) for name in excluded)}
    if problem := find_ineffective_operator(aliased, parser_context, removable):
        remedy = "enclose arithmetic in I(), as in I(a - b) or I(x**2)"
        raise InputError(aliases.restore_names(problem), parameter="formula", remedies=[remedy])
    features = SimpleFormula([term for term in right if intercept or term != "1"])
    return aliases.build_side(left), aliases.build_side(features)


class _Aliases:
    """The identifiers that stand for columns."""

    def __init__(self, column_names: Collection[str], context: Mapping[str, Any]) -> None:
        self._column_names, self._context = set(column_names), context
        self._indices: dict[tuple[str, str], int] = {}
        self._entries: list[tuple[str, str]] = []
        """Each alias's column, and how the name of a term spells it."""

    def get_alias(self, column: str, spelling: str | None = None) -> str:
        is_plain = column.isidentifier() and not keyword.iskeyword(column)
        entry = column, spelling or (column if is_plain else f"`{column}`")
        if self._indices.setdefault(entry, len(self._entries)) == len(self._entries):
            self._entries.append(entry)
        return f"_column_{self._indices[entry]}_"

    def list_columns(self, aliased: str) -> list[str]:
        return [self._entries[int(index)][0] for index in _ALIAS.findall(aliased)]

    def restore_names(self, aliased: str) -> str:
        return _ALIAS.sub(lambda match: self._entries[int(match[1])][1], aliased)

    def replace_word(self, match: re.Match[str]) -> str:
        """Return the text of a match of `_WORD`, with the alias in place of any column."""
        if match["quoted"]:
            column = ast.literal_eval(match["quoted"])
            return self.get_alias(column, f"Q({column!r})")
        if match["backticked"] is not None:
            return f" {self.get_alias(match['backticked'])}"
        if not match["bare"]:
            return match[0]
        is_contrast = isinstance(TRANSFORMS.get(match["bare"]), type)  # as in C(g, Sum)
        if is_contrast and _CONTRAST_POSITION.search(match.string, 0, match.start()):
            return match[0]
        # A period is part of a column's name, or else selects an attribute.
        parts = match["bare"].split(".")
        prefixes = [*itertools.accumulate(parts, "{}.{}".format)]
        prefixes = prefixes[:-1] if match["call"] else prefixes
        if parts[0] in ("np", "contr") and len(parts) > 1:
            prefixes = prefixes[1:]
        column = next((name for name in reversed(prefixes) if name in self._column_names), None)
        if column is None and prefixes and not self._is_defined(parts[0]):
            column = prefixes[-1]  # an absent column
        return match[0] if column is None else self.get_alias(column) + match[0][len(column) :]

    def _is_defined(self, name: str) -> bool:
        is_python = keyword.iskeyword(name) or hasattr(builtins, name)
        return is_python or name in TRANSFORMS or name in self._context

    def build_side(self, terms: SimpleFormula) -> Side:
        factors = (factor for term in terms for factor in term.factors)
        expressions = {
            factor.expr: self._build_expression(factor.expr, factor.eval_method.value == "lookup")
            for factor in factors
            if factor.eval_method.value != "literal"
        }
        return Side(terms, expressions)

    def _build_expression(self, code: str, is_name: bool) -> Expression:
        if is_name and code not in self._context:
            code = code if _ALIAS.fullmatch(code) else self.get_alias(code)
            (column,), spelling = self.list_columns(code), self.restore_names(code)
            name = spelling if spelling == f"Q({column!r})" else column
            return Expression(name, code, {code: Variable(column, 0)})
        name, variables = self.restore_names(code), dict[str, Variable]()
        tree = ast.parse(code, mode="eval")
        try:
            resolved = ast.unparse(self._resolve_lags(tree, 0, variables))
        except NameError, TypeError, ValueError:
            reason = f"lag takes an expression and a constant integer offset, unlike in {name}"
            raise InputError(reason, parameter="formula") from None
        free_names = set(_list_free_names(compile(resolved, name, "eval")))
        return Expression(name, resolved, {k: v for k, v in variables.items() if k in free_names})

    def _resolve_lags(self, node: Any, lag: int, variables: dict[str, Variable]) -> Any:
        """Rewrite lag(f(x)) as f(lag(x)), and each lag of a column as a variable of its own."""

        def rename(alias: str) -> str:
            if not _ALIAS.fullmatch(alias):
                return alias
            identifier = f"{alias}{lag}".replace("-", "_") if lag else alias
            variables[identifier] = Variable(self.list_columns(alias)[0], lag)
            return identifier

        match node:
            case ast.Call(ast.Name("lag"), arguments, keywords) if "lag" not in self._context:
                data, offset, *_ = *arguments, *(k.value for k in keywords), ast.Constant(1)
                value = eval(ast.unparse(offset), dict(self._context))
                return self._resolve_lags(data, lag + operator.index(value), variables)
            case ast.Name():
                node.id = rename(node.id)
            case ast.arg():
                node.arg = rename(node.arg)
            case list():
                return [self._resolve_lags(item, lag, variables) for item in node]
            case ast.AST():
                for field, child in ast.iter_fields(node):
                    setattr(node, field, self._resolve_lags(child, lag, variables))
        return node


def _list_free_names(code: types.CodeType) -> Iterator[str]:
    """Yield the global names in `code`, which omit the variables of lambdas and comprehensions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _list_free_names(constant)

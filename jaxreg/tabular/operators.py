"""Operators that look like arithmetic, and to which the grammar gives no such effect."""

from collections.abc import Collection
from typing import Any

from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import ASTNode


def find_ineffective_operator(
    formula: str, parser_context: dict[str, Any], removable: Collection[str]
) -> str | None:
    """Describe the first such operator in a valid formula with two sides, if there is one.

    The terms in `removable` may be subtracted even if they are absent.
    """
    if not any(symbol in formula for symbol in ("-", "*", "/", ":", "^", "%")):
        return None
    context = dict(parser_context)
    left, right = DefaultFormulaParser().get_ast(formula, context=context).args
    context.setdefault("__formulaic_variables_used_lhs__", [])
    pending = [(right, False), (left, True)]
    while pending:
        node, is_target = pending.pop()
        if not isinstance(node, ASTNode):
            continue
        pending += [(argument, is_target) for argument in node.args]
        if (symbol := node.operator.symbol) in ("+", "."):
            continue
        if is_target:
            return f"the operator {symbol!r} is not arithmetic among the targets"
        operands: list[Any] = [set(argument.to_terms(context=context)) for argument in node.args]
        if symbol == "-":
            absent = operands[-1] - (operands[0] if len(operands) == 2 else set())
            if names := sorted({str(term) for term in absent} - set(removable)):
                return f"the operator '-' removes {names[0]}, which is not a term of the formula"
        elif (symbol in ("**", "^") or operands[0] == operands[1]) and len(operands[0]) == 1:
            (term,) = operands[0]
            return f"the operator {symbol!r} crosses {term} with itself, which has no effect"
    return None

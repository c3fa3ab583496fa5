"""The command's options. This module imports neither JAX nor NumPy, to keep `--help` fast."""

import argparse
import codecs
import csv
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

SOLVERS = {
    "gd": "gradient descent",
    "newton": "Newton",
    "adam": "Adam",
    "lbfgs": "L-BFGS",
    "closed-form": "closed form",
}
"""Each solver's name in `compare`, keyed by its name in the options."""
RATE_SOLVERS = "gd", "adam"
"""The solvers that take a learning rate."""

_EXAMPLES = {
    "compare": """\
  jaxreg compare
  jaxreg compare --sweep
  jaxreg compare data.csv --target y --precision q --solvers adam,lbfgs --plot gap.png""",
    "fit": """\
  jaxreg fit data.csv --target y --features a,b --weights count
  jaxreg fit data.parquet --formula 'log(y) ~ a * C(site)' --cov HC3 --json""",
}
_SUMMARIES = {
    "compare": "fit one model with several solvers, and check each against the closed form",
    "fit": "fit a model to a file, and print the regression table",
}


class UsageError(Exception):
    """The command-line arguments are invalid."""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(**settings, formatter_class=formatter, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see {self.prog} --help")


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = _Parser(
        prog="jaxreg",
        description="Weighted Gaussian linear regression.",
        epilog="\n".join(["examples:", *_EXAMPLES.values()]),
    )
    subparsers = parser.add_subparsers(dest="command", required=True)
    commands = {
        name: subparsers.add_parser(
            name, help=summary, description=summary, epilog=f"examples:\n{_EXAMPLES[name]}"
        )
        for name, summary in _SUMMARIES.items()
    }
    for name, command in commands.items():
        _add_model_options(command, optional_file=name == "compare")
        (_add_compare_options if name == "compare" else _add_fit_options)(command)
        _add_layout_options(command)
    args = parser.parse_args(argv)
    if conflict := _find_conflict(args):
        commands[args.command].error(conflict)
    return args


def _add_model_options(command: argparse.ArgumentParser, optional_file: bool) -> None:
    file_help = "a CSV, TSV, Parquet or .xlsx file" + (
        "; by default, a built-in example" * optional_file
    )
    nargs = "?" if optional_file else None
    command.add_argument("file", type=Path, nargs=nargs, metavar="FILE", help=file_help)
    command.add_argument("--json", action="store_true", help="print JSON, not tables")
    model = command.add_argument_group("the model")
    add = model.add_argument
    add_prior = model.add_mutually_exclusive_group().add_argument
    add("--target", metavar="Y", help="the column to predict, or several: y1,y2")
    add("--features", metavar="A,B", help="by default, every column that has no other role")
    add("--formula", help="such as 'y ~ a * C(g)', instead of those two; it is run as code")
    add("--factors", metavar="A,B", help="columns that the formula treats as categorical")
    add("--weights", metavar="COLUMN", help="how many times each row counts")
    add("--precision", metavar="COLUMN", help="divides each row's noise variance, as in R's lm")
    add("--no-intercept", dest="intercept", action="store_false", help="fit no intercept")
    add_prior("--ridge", type=_parse_penalty, metavar="L", help="add L*|w|^2 to the MSE")
    add_prior("--tau2", type=_parse_positive, metavar="T", help="the coefficient prior N(0, T)")
    add("--noise", choices=("full", "diagonal", "isotropic"), default="full", help="across targets")
    add("--noise-floor", type=_parse_positive, metavar="VAR", help="the minimum noise variance")


def _add_solver_options(add: Callable[..., Any], coordinates: str) -> None:
    add("--max-steps", type=_parse_positive_integer, metavar="N", help="a solver's step limit")
    add("--tol", type=_parse_positive, help="the relative distance from the optimum to stop at")
    choices = ("whitened", "standardized", "raw")
    add("--coordinates", choices=choices, help=f"the solver's coordinates (default: {coordinates})")
    add("--learning-rate", type=_parse_positive, metavar="R", help="a fixed step for adam and gd")


def _add_compare_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("the comparison").add_argument
    names = tuple(SOLVERS)
    add("--solvers", type=_parse_solvers, default=names, metavar="A,B", help=",".join(names))
    _add_solver_options(add, "standardized")
    add("--sweep", action="store_true", help="first tune the learning rates of adam and gd")
    add("--plot", type=Path, metavar="FILE", help="draw the gap against steps: .png, .svg or .pdf")
    command.set_defaults(by=None, cluster=None)


def _add_fit_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("the fit and its standard errors").add_argument
    add("--by", metavar="COLUMN", help="one fit per value of this column")
    solver_help = " | ".join(SOLVERS) + " (default)"
    add("--solver", type=_parse_solver, default="closed-form", help=solver_help)
    _add_solver_options(add, "whitened")
    kinds = ("classical", "HC0", "HC1", "HC2", "HC3", "cluster")
    add("--cov", choices=kinds, help="the covariance of the estimates")
    add("--cluster", metavar="COLUMN", help="the labels for --cov cluster, which it implies")
    add("--weights-are", choices=("counts", "sampling"), help="the meaning of fractional weights")
    add("--level", type=_parse_level, default=0.95, help="the confidence level (default: 0.95)")
    command.set_defaults(plot=None, sweep=False)


def _add_layout_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("the file, whose format is detected by default").add_argument
    add("--delimiter", type=_parse_separator, metavar="C", help="the separator of cells")
    add("--decimal", choices=(".", ","), metavar="C", help="the decimal mark: . or ,")
    add("--thousands", type=_parse_separator, metavar="C", help="the thousands separator")
    add("--encoding", type=_parse_encoding, metavar="NAME", help="such as cp1251 or shift-jis")
    add("--sheet", metavar="NAME", help="the sheet of a workbook")
    add("--skip", type=_parse_line_count, default=0, metavar="N", help="initial lines to ignore")
    rows_help = "row numbers; 1 is the first below the header"
    add("--drop-rows", type=_parse_row_numbers, default=(), metavar="I,J", help=rows_help)
    add("--keep-totals", action="store_true", help="fit rows that look like totals or means")
    add("--keep-na", action="store_true", help="read NA as a label, not as a missing one")
    add("--missing", choices=("raise", "drop"), default="raise", help="for incomplete rows")


def _find_conflict(args: argparse.Namespace) -> str | None:
    if args.formula is not None and (args.target is not None or args.features is not None):
        return "--formula cannot be combined with --target or --features"
    if args.file and not (args.target or args.formula):
        return "name the column to predict with --target, or pass --formula"
    if "" in (args.weights, args.precision, args.by, args.cluster):
        return "--weights, --precision, --by and --cluster require a column name"
    if args.factors and not args.formula:
        return "--factors requires --formula"
    solvers = args.solvers if args.command == "compare" else (args.solver,)
    if args.learning_rate and args.sweep:
        return "--sweep cannot be combined with --learning-rate"
    if (args.learning_rate or args.sweep) and not set(RATE_SOLVERS) & set(solvers):
        return f"{'--sweep' if args.sweep else '--learning-rate'} requires the solver adam or gd"
    if solvers == ("closed-form",) and (
        args.max_steps or args.tol or args.coordinates or args.plot
    ):
        return "--max-steps, --tol, --coordinates and --plot require an iterative solver"
    if args.command == "compare":
        return None
    if args.cov is not None and (args.cov == "cluster") != (args.cluster is not None):
        return "--cov cluster and --cluster COLUMN require each other"
    if args.weights_are and not args.weights:
        return "--weights-are requires --weights"
    return None


def split_list(text: str) -> list[str]:
    """Split a comma-separated list. An item that contains a comma is quoted, as in CSV."""
    items = next(csv.reader([" ".join(text.splitlines())], skipinitialspace=True), [])
    return [item.strip() for item in items if item.strip()]


def _make_number_parser(
    number_type: type, description: str, is_valid: Callable[[Any], bool]
) -> Callable[[str], Any]:
    def parse_number(text: str) -> Any:
        try:
            if is_valid(value := number_type(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {description}")

    return parse_number


_parse_penalty = _make_number_parser(float, "a number of at least 0", lambda x: 0 <= x < math.inf)
_parse_positive = _make_number_parser(float, "a number above 0", lambda x: 0 < x < math.inf)
_parse_level = _make_number_parser(float, "between 0 and 1", lambda x: 0 < x < 1)
_parse_line_count = _make_number_parser(int, "an integer of at least 0", lambda x: 0 <= x < 2**31)
_parse_positive_integer = _make_number_parser(int, "an integer above 0", lambda x: 0 < x < 2**31)


def _parse_row_numbers(text: str) -> tuple[int, ...]:
    return tuple(map(_parse_positive_integer, split_list(text)))


def _parse_separator(text: str) -> str:
    text = "\t" if text in ("tab", r"\t") else text
    if len(text) != 1 or text in '"\r\n' or text.isalnum():
        raise argparse.ArgumentTypeError(f"{text!r} is not one separator, such as ';' or tab")
    return text


def _parse_encoding(text: str) -> str:
    try:
        "".encode(text)  # `codecs.lookup` also accepts codecs that are not for text
    except LookupError, ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a text encoding") from None
    return codecs.lookup(text).name


def _parse_solver(text: str) -> str:
    """Return the key in `SOLVERS` for a spelling such as L-BFGS or closed_form."""
    for spellings in SOLVERS.items():
        if _normalize_spelling(text) in map(_normalize_spelling, spellings):
            return spellings[0]
    raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(SOLVERS)}")


def _normalize_spelling(text: str) -> str:
    return "".join(filter(str.isalnum, text.lower()))


def _parse_solvers(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(_parse_solver, split_list(text) or [text])))

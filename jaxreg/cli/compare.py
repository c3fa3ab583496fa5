"""`jaxreg compare`."""

import argparse
import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jaxreg.cli import model, output
from jaxreg.cli.arguments import RATE_SOLVERS, SOLVERS
from jaxreg.cli.loader import open_loader
from jaxreg.comparison.compare import compare
from jaxreg.comparison.comparison_result import Comparison
from jaxreg.comparison.cross_check import CrossCheck, cross_check
from jaxreg.errors import InputError
from jaxreg.fitting.fit_result import Fit
from jaxreg.reporting.table import Table, escape_control_characters
from jaxreg.runtime.extras import import_extra
from jaxreg.solvers.base import ClosedForm
from jaxreg.status import FAILED, has_flag
from jaxreg.tabular.table_data import FormulaData

EXAMPLE_PATH = Path(__file__).parent / "data" / "doctor_visits.csv"
_CREDIT = (
    "Mean doctor visits of 24 groups in the RAND Health Insurance Experiment "
    "(RAND Corporation, public domain)"
)
_FORMATS = {"ms": ".3f", "distance": ".1e", "gradient": ".1e", "learning rate": ".3g"}
_SWEEP_RATES = np.logspace(-6, 2, 33)
_SWEEP_NOTE = (
    f"Each learning rate is the best of {len(_SWEEP_RATES)} "
    f"from {_SWEEP_RATES[0]:g} to {_SWEEP_RATES[-1]:g}."
)
_LEGEND = "Distance is from the closed form, and the gradient is taken over the original rows."


def run_compare(args: argparse.Namespace) -> None:
    is_example = args.file is None
    args = _apply_example_defaults(args) if is_example else args
    figure = _create_figure(args.plot, args.file) if args.plot else None
    with open_loader(args) as loader:
        data = loader.load_all_rows()
    reference = model.fit_data(data, args, ClosedForm())
    arrays = data.X, data.y, data.weights
    options = model.build_model_options(args, data.intercept)
    compare_solvers = functools.partial(compare, *arrays, precision=data.precision, **options)
    solvers = {SOLVERS[name]: model.build_solver(name, args) for name in args.solvers}
    # The tuned solvers run again, so that their times are not fractions of a vectorised sweep's.
    tuned = _tune_solvers(compare_solvers, solvers) if args.sweep else {}
    comparison = compare_solvers(solvers=solvers | tuned)
    checks = {
        name: None
        if has_flag(fit.status, FAILED)
        else cross_check(fit, *arrays, precision=data.precision)
        for name, fit in comparison.fits.items()
    }
    if figure is not None:
        comparison.plot(ax=figure.subplots())
        with import_extra("safer", "plot").open(args.plot, "wb") as file:  # replaces atomically
            figure.savefig(file, format=args.plot.suffix[1:].lower(), dpi=150)

    notes = model.describe_model(args)
    sweep_notes = [_SWEEP_NOTE] * args.sweep
    if args.json:
        notes += sweep_notes + [_CREDIT] * is_example
        output.print_json(_build_document(reference, comparison, checks, notes))
        return
    estimates = output.build_estimates_table(reference, notes)
    if is_example:
        print(_CREDIT, end="\n\n")
        estimates = _add_unweighted_column(estimates, data, args)
    output.print_table(estimates)
    print()
    output.print_table(_build_solver_table(comparison, checks, sweep_notes))
    if figure is not None:
        print(f"The plot is in {escape_control_characters(args.plot)}")


def _tune_solvers(
    compare_solvers: Callable[..., Comparison], solvers: dict[str, Any]
) -> dict[str, Any]:
    """Return those of `solvers` that take a learning rate, each at the best of `_SWEEP_RATES`."""
    sweeps = {
        name: dataclasses.replace(solvers[name], learning_rate=_SWEEP_RATES)
        for name in map(SOLVERS.__getitem__, RATE_SOLVERS)
        if name in solvers
    }
    traces = compare_solvers(solvers=sweeps).select_best_rates().traces
    return {
        name: dataclasses.replace(solvers[name], learning_rate=trace.learning_rate)
        for name, trace in traces.items()
    }


def _apply_example_defaults(args: argparse.Namespace) -> argparse.Namespace:
    """Return `args` with the built-in file, and its columns in the unassigned roles."""
    defaults: dict[str, Any] = {"file": EXAMPLE_PATH}
    if not (args.target or args.formula):
        defaults["target"] = "visits"
    if not (args.weights or args.precision):
        defaults["precision"] = "observations"
    return argparse.Namespace(**vars(args) | defaults)


def _create_figure(path: Path, input_path: Path) -> Any:
    """Return an empty figure, after validating `path` so that an error precedes the fits."""
    figure = import_extra("matplotlib.figure", "plot").Figure(layout="constrained")
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        reason = f"--plot must end in .png, .svg or .pdf, not {path.name!r}"
        raise InputError(reason, parameter="plot")
    if not path.parent.is_dir():
        reason = f"the directory {str(path.parent)!r} for --plot does not exist"
        raise InputError(reason, parameter="plot")
    if path.exists() and input_path.exists() and path.samefile(input_path):
        raise InputError(f"--plot {str(path)!r} would overwrite the input file", parameter="plot")
    if path.exists() and not path.is_file():
        raise InputError(f"--plot {str(path)!r} is not a regular file", parameter="plot")
    return figure


def _add_unweighted_column(table: Table, data: FormulaData, args: argparse.Namespace) -> Table:
    """Add the estimates for unit weights, which reuse the program compiled for the weights."""
    if data.y.ndim > 1:
        return table
    weights, precision = (
        a if a is None else np.ones_like(a) for a in (data.weights, data.precision)
    )
    data = dataclasses.replace(data, weights=weights, precision=precision)
    unweighted = model.fit_data(data, args, ClosedForm())
    column = {"without weights": output.build_estimates_table(unweighted, []).data["estimate"]}
    formats = {**table.formats, **dict.fromkeys(column, table.formats["estimate"])}
    return dataclasses.replace(table, data={**table.data, **column}, formats=formats)


def _build_solver_table(
    comparison: Comparison, checks: dict[str, CrossCheck | None], sweep_notes: list[str]
) -> Table:
    runs, summary = comparison.columns, comparison.table
    names = "solver", *["learning rate"] * bool(sweep_notes), "status", "steps", "evaluations"
    data = {name: runs[name] for name in names} | {
        "ms": summary.data["ms"],
        "distance": runs["error"],
        "gradient": [None if check is None else check.gradient for check in checks.values()],
        "cross-check": [_format_check(check) for check in checks.values()],
    }
    title = f"Solvers: {summary.title}"
    if coordinates := next(filter(None, runs["coordinates"]), None):
        title += f", {coordinates} coordinates"
    return Table(title, data, [_LEGEND, *sweep_notes, *summary.notes], _FORMATS)


def _format_check(check: CrossCheck | None) -> str | None:
    return None if check is None else "passed" if check.ok else "FAILED"


def _build_document(
    reference: Fit, comparison: Comparison, checks: dict[str, CrossCheck | None], notes: list[str]
) -> dict[str, Any]:
    runs, solvers = comparison.columns, {}
    for i, (name, check) in enumerate(checks.items()):
        fit = dataclasses.replace(comparison.fits[name], names=reference.names)
        keys = ("status", "steps", "evaluations", "seconds", "coordinates")
        solvers[name] = output.serialize_fit(fit) | {key: runs[key][i] for key in keys}
        solvers[name]["learning_rate"] = (
            runs["learning rate"][i] if "learning rate" in runs else None
        )
        solvers[name]["distance"] = runs["error"][i]
        solvers[name]["cross_check"] = None if check is None else {"ok": check.ok} | vars(check)
    return {"targets": reference.names.targets, **output.serialize_fit(reference)} | {
        "solvers": solvers,
        "dropped": reference.names.dropped,
        "notes": notes,
    }

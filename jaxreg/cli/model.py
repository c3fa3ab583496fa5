"""The model and solver that the options specify."""

import argparse
import dataclasses
import itertools
import warnings
from collections.abc import Iterator
from typing import Any

from jaxreg.cli.arguments import RATE_SOLVERS, SOLVERS
from jaxreg.comparison.compare import get_default_solvers
from jaxreg.errors import InputError, RankWarning
from jaxreg.fitting.fit_result import Fit
from jaxreg.fitting.status_checks import check_fit_status
from jaxreg.fitting.streams import fit_stats, sufficient_stats
from jaxreg.model.names import Names
from jaxreg.model.noise import Noise
from jaxreg.model.priors import GaussianPrior, Ridge
from jaxreg.solvers.base import AnySolver, ClosedForm
from jaxreg.tabular.table_data import FormulaData


def build_model_options(args: argparse.Namespace, intercept: bool) -> dict[str, Any]:
    """Return the keyword arguments of `fit` that define the model."""
    ridge = None if args.ridge is None else Ridge(args.ridge)
    prior = ridge if args.tau2 is None else GaussianPrior(args.tau2)
    return {"intercept": intercept, "prior": prior, "noise": Noise(args.noise, args.noise_floor)}


def build_solver(name: str, args: argparse.Namespace) -> AnySolver:
    """Return the default solver of `compare` called `name`, with the settings in `args`."""
    default = get_default_solvers()[SOLVERS[name]]
    if isinstance(default, ClosedForm):
        return default
    settings = {"tol": args.tol, "max_steps": args.max_steps, "coordinates": args.coordinates}
    if name in RATE_SOLVERS and args.learning_rate:
        settings["learning_rate"] = args.learning_rate
    return dataclasses.replace(default, **settings)


def fit_data(data: FormulaData, args: argparse.Namespace, solver: AnySolver) -> Fit:
    _check_row_count(len(data.y), data.names)
    with warnings.catch_warnings():
        if data.groups is not None:  # the output gives each group's status
            warnings.simplefilter("ignore", RankWarning)
        return data.fit(solver=solver, **build_model_options(args, data.intercept))


def fit_chunks(chunks: Iterator[FormulaData], args: argparse.Namespace, solver: AnySolver) -> Fit:
    """Fit one chunk in memory, or several from their sufficient statistics."""
    first_chunks = list(itertools.islice(chunks, 2))
    if len(first_chunks) == 1:
        return fit_data(first_chunks[0], args, solver)
    stats: Any = 0
    row_count = dropped_count = 0
    for chunk in itertools.chain(first_chunks, chunks):
        if len(chunk.y):
            arrays = chunk.X, chunk.y, chunk.weights
            stats += sufficient_stats(*arrays, precision=chunk.precision, noise=args.noise)
        row_count += len(chunk.y)
        dropped_count += chunk.names.dropped
    names = dataclasses.replace(chunk.names, dropped=dropped_count)
    _check_row_count(row_count, names)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        result = fit_stats(stats, solver=solver, **build_model_options(args, args.intercept))
    return check_fit_status(dataclasses.replace(result, names=names), solver)  # warns with names


def _check_row_count(row_count: int, names: Names) -> None:
    if row_count == 0:
        cause = "a missing value or a weight of 0" if names.dropped else "a weight of 0"
        raise InputError(f"no rows remain: every row has {cause}")


def describe_model(args: argparse.Namespace) -> list[str]:
    """Return notes that state the interpretation of the weights, and the prior."""
    notes = []
    if args.weights:
        is_sampling = vars(args).get("weights_are") == "sampling"
        meaning = "sampling weights" if is_sampling else "counts: a row counts that many times"
        notes.append(f"Weights: {args.weights!r} contains {meaning}")
    if args.precision:
        meaning = "precisions: each divides its row's noise variance"
        notes.append(f"Weights: {args.precision!r} contains {meaning}")
    notes = notes or ["Weights: none, so every row counts once"]
    if args.ridge is not None:
        notes.append(f"Prior: ridge, with a penalty of {args.ridge:g} on the mean squared error")
    if args.tau2 is not None:
        notes.append(f"Prior: Gaussian, with variance {args.tau2:g} for each coefficient")
    return notes

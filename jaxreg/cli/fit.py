"""`jaxreg fit`."""

import argparse
import dataclasses
from typing import Any

import numpy as np

from jaxreg.cli import model, output
from jaxreg.cli.loader import open_loader
from jaxreg.cli.messages import translate_remedies
from jaxreg.errors import InputError
from jaxreg.fitting.fit_result import Fit
from jaxreg.inference.infer import infer
from jaxreg.inference.report import Inference
from jaxreg.inference.request import InferenceRequest, WeightKind
from jaxreg.inference.statistics import has_ambiguous_weights
from jaxreg.status import FAILED, has_flag

STREAMING_THRESHOLD = 2**21
"""A file with fewer values is fitted in memory, where refinement can read the rows again."""

_FIT_STATISTICS = (
    *("nobs", "df_residual", "sigma", "r_squared", "adj_r_squared", "f", "f_p", "aic", "bic"),
    "log_evidence",
)
_TERM_STATISTICS = ("estimate", "stderr", "t", "p", "lower", "upper")


def run_fit(args: argparse.Namespace) -> None:
    solver = model.build_solver(args.solver, args)
    is_robust = (
        args.cov not in (None, "classical") or args.cluster or args.weights_are == "sampling"
    )
    if is_robust and (args.ridge is not None or args.tau2 is not None):
        reason = "robust standard errors require a fit without --ridge or --tau2, which bias it"
        raise InputError(reason, parameter="cov")
    with open_loader(args) as loader:
        if is_robust or args.formula or args.by:
            data = loader.load_all_rows()
            result = model.fit_data(data, args, solver)
        else:
            result = model.fit_chunks(loader.iter_chunks(STREAMING_THRESHOLD), args, solver)
    if args.by and has_flag(result.status, FAILED).all():
        reason = f"no group could be fitted: {output.format_status(result.status[0])}"
        raise InputError(reason, parameter="by")

    notes, report = model.describe_model(args), None
    if obstacle := _explain_missing_inference(result, args.weights_are):
        notes.append(f"No standard errors, since {obstacle}")
    else:
        options = {"cov": args.cov, "weights_are": args.weights_are, "level": args.level}
        report = data.infer(result, **options) if is_robust else infer(result, **options)
    if args.json:
        output.print_json(_build_document(result, report, notes))
    else:
        _print_report(result, report, notes)


def _explain_missing_inference(result: Fit, weights_are: WeightKind | None) -> str | None:
    """Return the reason why `result` has no standard errors, or None if it has them."""
    if result.summary is None and result.rows is None:
        return "there are more features than rows, and no --ridge or --tau2"
    if has_ambiguous_weights(result, InferenceRequest("classical", weights_are)).any():
        return (
            "some weights are fractional: pass them as --precision if they are inverse variances, "
            "or add --weights-are counts or --weights-are sampling"
        )
    return None


def _get_covariance_kind(report: Inference | None) -> str | None:
    return report.request.cov if report else None


def _print_report(result: Fit, report: Inference | None, notes: list[str]) -> None:
    if result.names.labels:
        statuses = zip(result.names.labels, result.status, strict=True)
        notes = notes + [f"Group {g!r}: {output.format_status(s)}" for g, s in statuses if s]
    if report is None:
        output.print_table(output.build_estimates_table(result, notes))
        return
    table = report.table(describe_weights=False)  # `notes` describes them, with the column name
    output.print_table(
        dataclasses.replace(table, notes=[*map(translate_remedies, table.notes), *notes])
    )


def _build_document(result: Fit, report: Inference | None, notes: list[str]) -> dict[str, Any]:
    arrays = {name: getattr(report, name, None) for name in (*_FIT_STATISTICS, *_TERM_STATISTICS)}

    def serialize_entry(fit: Fit, batch_index: Any) -> dict[str, Any]:
        values = {k: None if v is None else np.asarray(v)[batch_index] for k, v in arrays.items()}
        terms = [
            {"term": term}
            | {k: None if (v := values[k]) is None else v[i] for k in _TERM_STATISTICS}
            for i, term in enumerate(report.terms if report else ())
        ]
        statistics = {name: values[name] for name in _FIT_STATISTICS}
        return output.serialize_fit(fit) | statistics | {"terms": terms}

    if labels := result.names.labels:
        batch = dataclasses.replace(result, names=dataclasses.replace(result.names, labels=None))
        fits = {"groups": {label: serialize_entry(batch[i], i) for i, label in enumerate(labels)}}
    else:
        fits = serialize_entry(result, ())
    return {"targets": result.names.targets, **fits} | {
        "cov": _get_covariance_kind(report),
        "dropped": result.names.dropped,
        "notes": notes,
    }

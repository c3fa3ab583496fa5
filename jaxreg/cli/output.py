"""Results as tables and as JSON."""

import dataclasses
import json
import math
from typing import Any

import numpy as np

from jaxreg.fitting.fit_result import Fit
from jaxreg.inference.regression_table import mask_unidentified_estimates
from jaxreg.reporting.table import MAX_ROWS, Table
from jaxreg.status import Status


def print_table(table: Table) -> None:
    """Print every row, in pages that are short enough to avoid truncation."""
    row_count = len(next(iter(table.data.values())))
    for start in range(0, row_count, MAX_ROWS):
        page = {name: values[start : start + MAX_ROWS] for name, values in table.data.items()}
        title = "" if start else table.title
        notes = table.notes if start + MAX_ROWS >= row_count else ()
        print(dataclasses.replace(table, title=title, data=page, notes=notes))


def print_json(document: dict[str, Any]) -> None:
    print(json.dumps(_convert_to_json(document), indent=2, allow_nan=False))


def _convert_to_json(value: Any) -> Any:
    """Convert NumPy values to built-in types, and non-finite numbers to None."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _convert_to_json(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_json(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def format_status(status: Any) -> str:
    return (Status(int(status)).name or "ok").lower().replace("_", " ").replace("|", ", ")


def serialize_fit(fit: Fit) -> dict[str, Any]:
    """Return the JSON fields of a single fit."""
    return {
        "coef": dict(zip(fit.names.features or (), fit.coef, strict=True)),
        "intercept": fit.intercept,
        "noise_var": fit.noise_var,
        "log_likelihood": fit.log_likelihood,
        "status": format_status(fit.status),
        "rank": fit.rank,
        "steps": fit.steps,
    }


def build_estimates_table(fit: Fit, notes: list[str]) -> Table:
    """Return the estimates of a single fit or of each group, with one column per target."""
    terms = ("intercept",) * fit.model.intercept + (fit.names.features or ())
    targets, groups = fit.names.targets or (), fit.names.labels
    shape = len(groups or [0]), -1, len(targets)
    values = np.concatenate([fit.intercept.reshape(shape), fit.coef.reshape(shape)], axis=1)
    values = values[:, 1 - fit.model.intercept :]
    if fit.summary is not None:
        values = mask_unidentified_estimates(fit, values if groups else values[0])
    values = values.reshape(-1, len(targets))
    data: dict[str, Any] = {"group": [g for g in groups for _ in terms]} if groups else {}
    data["term"] = terms * shape[0]
    headings = [f"estimate ({name})" for name in targets] if len(targets) > 1 else ["estimate"]
    data |= dict(zip(headings, values.T, strict=True))
    if not groups:
        variances = np.diag(fit.noise_var) if fit.noise_var.ndim == 2 else fit.noise_var.ravel()
        noise = ", ".join(f"{variance:.8g}" for variance in variances)
        notes = [f"Noise variance {noise}, log-likelihood {fit.log_likelihood:.10g}", *notes]
    if fit.names.dropped:
        notes = [*notes, f"Rows dropped for missing values: {fit.names.dropped:,}"]
    title = f"Estimates: {', '.join(targets)}"
    return Table(title, data, notes, dict.fromkeys(headings, ".10g"))

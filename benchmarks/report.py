"""Benchmark results as Markdown tables and as JSON."""

import json
import math
from pathlib import Path
from typing import Any

_HEADERS = {
    "runtime": ["Workload", "Ratio", "Target", "ms", "First call, s", "Peak MB", "Peers, ms"],
    "compilation": ["Compilation", "Times the peer's", "Limit", "ms", "Peer, ms"],
}
_BASELINE_HEADERS = ["Baseline, ms", "Speedup over baseline"]


def _format_milliseconds(metrics: dict[str, Any]) -> str:
    """Format the time to three significant digits, and note an output that disagrees."""
    text = f"{float(f'{metrics["seconds"] * 1e3:.3g}'):g}"
    if metrics.get("agrees", True):
        return text
    return f"{text} (differs by {metrics['relative_difference']:.0e})"


def _format_ratio(row: dict[str, Any]) -> str:
    """Round against jaxreg, so that a missed target never appears to be met."""
    if row["ratio"] is None:
        return ""
    round_ratio = math.ceil if row["kind"] == "compilation" else math.floor
    return f"{round_ratio(row['ratio'] * 10) / 10:.1f}{'' if row['meets_target'] else ' ✗'}"


def _format_peers(row: dict[str, Any]) -> str:
    peers = sorted(row["peers"].items(), key=lambda item: item[1]["seconds"])
    entries = [f"{label} {_format_milliseconds(metrics)}" for label, metrics in peers]
    for label, metrics in row["lower_bounds"].items():
        entries.append(f"[{label} {_format_milliseconds(metrics)}]")
    return "; ".join(entries)


def _join_cells(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def format_row(row: dict[str, Any], has_baseline: bool) -> str:
    cells = [row["name"], "failed" if row["errors"] else _format_ratio(row), f"{row['target']:g}"]
    if metrics := row["jaxreg"]:
        cells.append(_format_milliseconds(metrics))
        if row["kind"] == "runtime":
            peak_bytes = metrics["peak_memory_bytes"]
            cells.append(f"{metrics['first_call_seconds']:.1f}")
            cells.append("" if peak_bytes is None else f"{peak_bytes / 1e6:.0f}")
        cells.append(_format_peers(row))
    cells += [""] * (len(_HEADERS[row["kind"]]) - len(cells))
    if has_baseline:
        cells.append(_format_milliseconds(row["baseline"]) if row["baseline"] else "")
        cells.append(f"{row['baseline_speedup']:.2f}" if row["baseline_speedup"] else "")
    return _join_cells(cells)


def _format_table(rows: list[dict[str, Any]], has_baseline: bool) -> str:
    """Format rows of one kind. Runtime rows are sorted with the lowest ratio first."""
    kind = rows[0]["kind"]
    if kind == "runtime":
        rows = sorted(rows, key=lambda row: row["ratio"] or row["baseline_speedup"] or 0)
    headers = _HEADERS[kind] + (_BASELINE_HEADERS if has_baseline else [])
    lines = [_join_cells(headers), _join_cells(["---"] * len(headers))]
    return "\n".join(lines + [format_row(row, has_baseline) for row in rows])


def _format_environment(results: dict[str, Any]) -> str:
    hardware = "{cpu}, {cpu_count} cores, device {device}".format(**results["machine"])
    kernels = sorted({"{internal_api} {architecture}".format(**blas) for blas in results["blas"]})
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    return f"{hardware}; BLAS {', '.join(kernels) or 'unknown'}; {versions}"


def format_report(results: dict[str, Any]) -> str:
    sections = [_format_environment(results)]
    for kind in _HEADERS:
        if rows := [row for row in results["rows"] if row["kind"] == kind]:
            sections.append(_format_table(rows, bool(results["baseline"])))
    if speedup := results["geometric_mean_speedup"]:
        sections.append(
            f"Geometric mean of baseline time / checkout time: {speedup:.3f} "
            f"(runtime rows compared: {results['compared_row_count']})"
        )
    for row in results["rows"]:
        sections += [f"Failed: {row['name']}: {error}" for error in row["errors"]]
    return "\n\n".join(sections)


def write_json(results: dict[str, Any], path: Path) -> None:
    """Replace `path` atomically. NaN and infinity, which JSON lacks, are written as null."""
    finite_results = json.loads(json.dumps(results), parse_constant=lambda _: None)
    temporary_path = path.with_name(f"{path.name}.tmp")
    text = json.dumps(finite_results, indent=1, ensure_ascii=False)
    temporary_path.write_text(f"{text}\n", encoding="utf-8")
    temporary_path.replace(path)

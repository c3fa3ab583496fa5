"""Time jaxreg against its peers and, optionally, against another release."""

import argparse
import statistics
import sys
from pathlib import Path
from typing import Any

from benchmarks.environment import describe_environment, describe_release
from benchmarks.isolation import CHECKOUT_DIRECTORY, WorkerError, run_in_new_process
from benchmarks.measurement import (
    Measurement,
    compare_outputs,
    measure_compilation,
    measure_runtime,
)
from benchmarks.report import format_report, format_row, write_json
from benchmarks.specs import Case, CompilationCase, is_installed, load_cases


def _measure_release(
    case: Case, release_directory: Path, include_peers: bool
) -> tuple[Measurement, dict[str, Any]]:
    """Return the measurement of jaxreg in `release_directory`, and the peers' metrics."""
    if not isinstance(case, CompilationCase):
        return run_in_new_process(
            measure_runtime, case.name, include_peers, release_directory=release_directory
        )
    measurement = run_in_new_process(
        measure_compilation, case.shape, False, release_directory=release_directory
    )
    peers = {}
    if include_peers:
        peer = run_in_new_process(measure_compilation, case.shape, True)
        peers["vmap normal equations"] = peer.metrics | compare_outputs(peer, measurement)
    return measurement, {"peers": peers}


def _compare_with_peers(row: dict[str, Any]) -> dict[str, Any]:
    """Return the ratio of `row` to its fastest agreeing peer, oriented like its target."""
    peer_seconds = [peer["seconds"] for peer in row["peers"].values() if peer["agrees"]]
    if not peer_seconds:
        return {"errors": [*row["errors"], "no peer agrees with jaxreg"]}
    speedup = min(peer_seconds) / row["jaxreg"]["seconds"]
    if row["kind"] == "compilation":
        return {"ratio": 1 / speedup, "meets_target": 1 / speedup <= row["target"]}
    return {"ratio": speedup, "meets_target": speedup >= row["target"]}


def run_case(case: Case, baseline_directory: Path | None, include_peers: bool) -> dict[str, Any]:
    """Return the measurements of `case`, with any failures listed under "errors"."""
    row: dict[str, Any] = {
        "name": case.name,
        "kind": "compilation" if isinstance(case, CompilationCase) else "runtime",
        "target": case.target,
        **dict.fromkeys(["ratio", "meets_target", "baseline_speedup", "jaxreg", "baseline"]),
        "peers": {},
        "lower_bounds": {},
        "errors": [],
    }
    # The baseline runs first, so that no peer runs between the two releases.
    baseline = None
    if baseline_directory:
        try:
            baseline, _ = _measure_release(case, baseline_directory, include_peers=False)
            row["baseline"] = baseline.metrics
        except WorkerError as error:
            row["errors"].append(f"baseline: {error}")
    try:
        checkout, peer_metrics = _measure_release(case, CHECKOUT_DIRECTORY, include_peers)
    except WorkerError as error:
        row["errors"].append(str(error))
        return row
    row |= {"jaxreg": checkout.metrics, "rtol": checkout.rtol, **peer_metrics}
    if baseline:
        row["baseline"] |= compare_outputs(baseline, checkout)
        if row["baseline"]["agrees"]:
            row["baseline_speedup"] = baseline.metrics["seconds"] / checkout.metrics["seconds"]
        else:
            difference = row["baseline"]["relative_difference"]
            row["errors"].append(f"the baseline's output differs by {difference:.0e}")
    return row | _compare_with_peers(row) if include_peers else row


def summarize_rows(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the failed rows' names, and the mean speedup over the baseline in runtime rows."""
    speedups = [
        row["baseline_speedup"]
        for row in rows
        if row["kind"] == "runtime" and row["baseline_speedup"]
    ]
    return {
        "geometric_mean_speedup": statistics.geometric_mean(speedups) if speedups else None,
        "compared_row_count": len(speedups),
        "failed_rows": [row["name"] for row in rows if row["errors"]],
    }


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "filters", nargs="*", metavar="FILTER", help="run the rows whose names contain a FILTER"
    )
    parser.add_argument(
        "--json", type=Path, metavar="FILE", help="write all measurements to FILE after each row"
    )
    parser.add_argument(
        "--baseline",
        type=lambda name: Path(name).resolve(),
        metavar="DIRECTORY",
        help="also time the release installed by `pip install --no-deps --target DIRECTORY`",
    )
    parser.add_argument("--no-peers", action="store_true", help="time only jaxreg")
    return parser


def main(argv: list[str] | None = None) -> int:
    """Run the selected rows, print the tables, and return 1 if any row failed."""
    parser = _build_parser()
    options = parser.parse_args(argv)
    if options.baseline and not (options.baseline / "jaxreg" / "__init__.py").is_file():
        parser.error(f"--baseline directory {options.baseline} contains no jaxreg package")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json directory {options.json.parent} does not exist")
    cases = [
        case
        for name, case in load_cases().items()
        if any(text in name for text in options.filters or [""])
        and is_installed(*case.required_packages)
    ]
    if not cases:
        parser.error(f"no runnable row matches the filters {options.filters}")

    results = run_in_new_process(describe_environment)
    results["checkout"] = run_in_new_process(describe_release)
    results["baseline"] = options.baseline and run_in_new_process(
        describe_release, release_directory=options.baseline
    )
    results["rows"] = rows = []
    for row_number, case in enumerate(cases, 1):
        rows.append(run_case(case, options.baseline, include_peers=not options.no_peers))
        results |= summarize_rows(rows)
        progress = f"{row_number}/{len(cases)}"
        print(progress, format_row(rows[-1], bool(options.baseline)), file=sys.stderr)
        if options.json:
            write_json(results, options.json)
    print(format_report(results))
    return 1 if results["failed_rows"] else 0

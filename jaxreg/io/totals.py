"""Labelled rows that summarize other rows, such as totals and means. Missing values are NaN."""

import collections
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxreg.io.unlabelled_totals import SUM_RTOL, count_rows_to_last_number, find_subtotals

_SUM_WORDS = (
    "(sub|grand)?[- ]?(totals?|totale|totaal|totaux|sum)|(zwischen)?summe|(ins)?gesamt|suma"
)
_MEAN_WORDS = "average|avg|mean|mittelwert|durchschnitt|moyenne|promedio"
LABEL_PATTERN = rf"(?i)(\b|_)({_SUM_WORDS}|{_MEAN_WORDS})(\b|_)"
"""Occurs in the label of a summary row, and in some others, such as "Total cholesterol"."""

_STATISTICS: dict[str, Callable[[np.ndarray], list[float]]] = {
    r"n|count|obs(ervations)?": lambda x: [len(x)],
    r"min(imum)?": lambda x: [x.min()],
    r"max(imum)?": lambda x: [x.max()],
    r"range": lambda x: [np.ptp(x)],
    r"median": lambda x: [np.median(x)],
    r"s\.?d|std|(std?|standard)\.? ?dev(iation)?": lambda x: [x.std(), x.std(ddof=1)],
    r"var(iance)?": lambda x: [x.var(), x.var(ddof=1)],
    r"sem?|(std|standard)\.? ?err(or)?": lambda x: [x.std(ddof=1) / len(x) ** 0.5],
}
STATISTIC_PATTERN = rf"(?i)^\s*({'|'.join(_STATISTICS)})[\s.:]*$"
"""Matches the label of a row that is a summary only if it is next to a total or a mean."""

GROUP_PATTERN = r"(?i)\b(overall|all|combined|pooled|median)\b"
"""Occurs in the label of a group's summary of any kind, and in many labels of data."""

_MAX_DECIMALS = 12
_MAX_LEVELS = 4  # the most frequent labels, which are tried as categories of the data
_MIN_DISTINCTIVE_INTEGER = 100  # a smaller integer often equals a rounded mean by coincidence
_MAX_MEAN_DEVIATION = 0.25  # of a weighted or outdated mean, in standard deviations


class Summaries(NamedTuple):
    """The positions of the rows that are summaries, or that may be."""

    confirmed: Sequence[int] = ()
    suspected: Sequence[int] = ()


@np.errstate(all="ignore")
def find_summaries(
    values: np.ndarray, labels: Mapping[int, str], statistic_labels: Mapping[int, str]
) -> Summaries:
    """Return the summary rows. If any is only suspected, all of them are.

    `labels` match `LABEL_PATTERN`, and `statistic_labels` match `STATISTIC_PATTERN`, by position.
    The summary rows of `values` are overwritten with NaN.
    """
    confirmed, suspected = set[int](), set[int]()
    runs = _find_runs(values, labels, statistic_labels)
    statistics = {position: values[position].copy() for _, matches in runs for position in matches}
    values[list(statistics)] = np.nan
    while labels and not suspected:
        results = (_check_rows(values, subset) for subset in _iter_label_subsets(labels))
        result = max(results, key=lambda result: (len(result.confirmed), len(result.suspected)))
        if not any(result):
            break
        confirmed.update(result.confirmed)
        suspected.update(result.suspected)
        values[list(result.confirmed)] = np.nan
        labels = {position: text for position, text in labels.items() if position not in confirmed}
    for run, matches in runs:
        if confirmed.isdisjoint(run) and suspected.isdisjoint(run):
            for position in matches:
                values[position] = statistics[position]
            continue
        confirmed.update(matches)
        # Among the data, a short label such as N or SD is more likely a category.
        is_footer = bool(matches) or run[-1] == len(values) - 1
        others = {*run} & statistic_labels.keys() - {*matches}
        suspected.update(i for i in others if is_footer or len(statistic_labels[i]) > 2)
    if suspected := suspected or set(find_subtotals(values)):
        return Summaries(suspected=sorted(confirmed | suspected))
    return Summaries(confirmed=sorted(confirmed))


@np.errstate(all="ignore")
def find_group_summaries(values: np.ndarray, labels: Mapping[int, str]) -> list[int]:
    """Return the rows that share a word of `GROUP_PATTERN`, if each summarizes its adjacent rows.

    Those rows are all above them or all below. Each cell may be their sum, mean or median.
    """
    positions_by_word = collections.defaultdict(list)
    for position, text in sorted(labels.items()):
        for word in {word.lower() for word in re.findall(GROUP_PATTERN, text)}:
            positions_by_word[word].append(position)
    for positions in positions_by_word.values():
        bounds = itertools.pairwise([-1, *positions, len(values)])
        groups = [values[start + 1 : stop] for start, stop in bounds]
        all_rows = np.concatenate(groups)  # those of a grand summary, which has no adjacent rows
        for adjacent in (groups[:-1], groups[1:]):
            members = (group if len(group) else all_rows for group in adjacent)
            if all(map(_summarizes_group, values[positions], members, strict=True)):
                return positions
    return []


def _summarizes_group(row: np.ndarray, group: np.ndarray) -> bool:
    """Return whether most numbers in `row`, and at least two, are statistics of varying columns."""
    columns = (column[np.isfinite(column)] for column in group.T)
    agreement_count = sum(
        _is_rounded(cell, np.array([x.sum(), x.mean(), np.median(x)])).any()
        for cell, x in zip(row, columns, strict=True)
        if len(x) > 1 and np.ptp(x) > 0
    )
    number_count = int(np.count_nonzero(np.isfinite(row)))
    return bool(2 * agreement_count > max(number_count, 2))


def _find_runs(
    values: np.ndarray, labels: Mapping[int, str], statistic_labels: Mapping[int, str]
) -> list[tuple[list[int], list[int]]]:
    """Return the runs of labelled rows that have a total or a mean, with their statistics."""
    runs, start = [], 0
    positions = sorted({*labels, *statistic_labels}) if statistic_labels else []
    for _, pairs in itertools.groupby(enumerate(positions), lambda pair: pair[1] - pair[0]):
        run = [position for _, position in pairs]
        if any(position in labels for position in run):
            data, candidates = values[start : run[0]], [i for i in run if i not in labels]
            matches = [i for i in candidates if _is_statistic(values[i], statistic_labels[i], data)]
            runs.append((run, matches))
            start = run[-1] + 1
    return runs


def _is_statistic(row: np.ndarray, label: str, data: np.ndarray) -> bool:
    """Return whether most numbers in `row` are the statistic of `data` that `label` names."""
    name = label.strip().rstrip(" .:")
    functions = [
        f for pattern, f in _STATISTICS.items() if re.fullmatch(pattern, name, re.IGNORECASE)
    ]
    columns = (column[np.isfinite(column)] for column in data.T)
    agreement_count = sum(
        len(column) > 1 and any(_is_rounded(cell, np.array(f(column))).any() for f in functions)
        for cell, column in zip(row, columns, strict=True)
    )
    return bool(2 * agreement_count > np.isfinite(row).sum())


def _iter_label_subsets(labels: Mapping[int, str]) -> Iterator[dict[int, str]]:
    """Yield the distinct sets of rows that may be the summaries, if the other rows are data."""
    counts = collections.Counter(labels.values())
    texts_by_word = collections.defaultdict(set)
    for text in counts:
        match = re.search(LABEL_PATTERN, text)
        texts_by_word[match and match[2].strip("- ").lower()].add(text)
    subsets = [{*counts}, *texts_by_word.values(), {*filter(_is_bare, counts)}]
    subsets += [{*counts} - {text} for text, count in counts.most_common(_MAX_LEVELS) if count > 1]
    for texts in dict.fromkeys(map(frozenset, filter(None, subsets))):
        yield {position: text for position, text in labels.items() if text in texts}


def _is_bare(label: str) -> bool:
    """Return whether `label` is nothing but a word such as "Total"."""
    return bool(re.fullmatch(LABEL_PATTERN, label.strip(" :")))


def _check_rows(values: np.ndarray, labels: Mapping[int, str]) -> Summaries:
    """Compare each row in `labels` with the data above it, below it, and in the entire table.

    The rows are confirmed if most cells of every one agree, and not all may be coincidences. They
    are suspected if some cell agrees in half of them, or if the only one is last and bare.
    """
    positions = sorted(labels)
    is_present = np.isfinite(values)
    is_present[positions] = False
    sums, counts = (
        np.cumulative_sum(addends, axis=0, include_initial=True)
        for addends in (np.where(is_present, values, 0), is_present)
    )
    bounds, row_count = [-1, *positions, len(values)], len(values)
    section_starts = [0]  # a section ends with consecutive summaries, as of a city and its region
    min_score, mismatch_count, has_evidence = 1.0, 0, False
    for previous, position, following in zip(bounds, positions, bounds[2:], strict=False):
        spans = [(previous + 1, position), (position, following)]
        spans += [(start, position) for start in section_starts[-2:]]
        if not counts[position].any() or (counts[position] == counts[-1]).all():
            spans.append((0, row_count))
        if position == previous + 1:
            section_starts.append(position)
        starts, stops = np.array(spans).T
        span_sums, span_counts = sums[stops] - sums[starts], counts[stops] - counts[starts]
        score, is_evidence = _score_row(values[position], labels[position], span_sums, span_counts)
        min_score, has_evidence = min(min_score, score), has_evidence or is_evidence
        if 2 * (mismatch_count := mismatch_count + (score == 0)) > len(positions):
            break
    else:
        is_empty = not np.isfinite(values[positions]).any()
        is_confirmed = min_score > 0.5 and (has_evidence or is_empty)
        return Summaries(confirmed=positions) if is_confirmed else Summaries(suspected=positions)
    position = count_rows_to_last_number(list(values.T)) - 1
    if positions != [position] or not _is_bare(labels[position]):
        return Summaries()
    if "average" in labels[position].lower():  # also a rating, so it must be near the mean
        data = np.ma.masked_invalid(values[:position])
        if (abs(values[position] - data.mean(0)) > _MAX_MEAN_DEVIATION * data.std(0)).any():
            return Summaries()
    return Summaries(suspected=positions)


def _score_row(
    row: np.ndarray, label: str, sums: np.ndarray, counts: np.ndarray
) -> tuple[float, bool]:
    """Return the largest fraction of `row`'s numbers that summarize one span of rows.

    Also return whether that agreement is unlikely to be a coincidence.
    """
    is_informative = np.isfinite(row) & (row != 0)
    if not is_informative.any():
        return float(not np.isfinite(row).any() or (np.nan_to_num(sums[0]) == 0).all()), False
    is_sum = np.isclose(row, sums, rtol=SUM_RTOL, atol=0) & is_informative
    is_mean = _is_rounded(row, sums / counts) & is_informative
    if not re.search(_MEAN_WORDS, label, re.IGNORECASE):  # a total may average some columns
        is_mean &= is_sum.any(axis=1, keepdims=True)
        is_evidence = is_sum
    else:
        is_evidence = is_mean & ((row % 1 != 0) | (np.abs(row) >= _MIN_DISTINCTIVE_INTEGER))
        if re.search(_SUM_WORDS, label, re.IGNORECASE):
            is_evidence |= is_sum
        is_sum &= is_evidence.any(axis=1, keepdims=True)  # a row of means may sum the counts
    scores = (is_sum | is_mean).sum(axis=1) / is_informative.sum()
    scores[(scores <= 0.5) & ~is_evidence.any(axis=1)] = 0
    return float(scores.max()), bool((is_evidence & (counts > 1))[scores > 0.5].any())


def _is_rounded(printed: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """Return where `printed` equals `exact` after rounding to some number of decimals."""
    rounded = np.array([np.round(exact, decimals) for decimals in range(_MAX_DECIMALS)])
    return np.isclose(printed, rounded, rtol=1e-9, atol=0).any(axis=0)

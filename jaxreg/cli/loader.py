"""The data of a regression, loaded from the file and columns that the options name."""

import argparse
import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxreg.cli.arguments import split_list
from jaxreg.errors import InputError
from jaxreg.io.cells import normalize_text
from jaxreg.io.layout import Layout
from jaxreg.io.reader import Block, ColumnRequest, Reader, open_reader
from jaxreg.runtime.extras import import_extra
from jaxreg.tabular.table_data import FormulaData, select_columns
lazy from jaxreg.tabular.formula import formula_data
lazy from jaxreg.tabular.terms import list_formula_columns

_INTEGER = re.compile(r"0|-?[1-9][0-9]*")
_BOOLEANS = {"true": True, "false": False}
_MAX_EXACT_INTEGER = 2**53
_NAME = r"""`([^`]*)`|Q\(\s*['"](.*?)['"]\s*\)|([^\W\d][\w.]*)(?=\.\w+\(|(?![\w.(]))"""
_ENCODED_NAME = re.compile(rf"\bC\(\s*(?:{_NAME})\s*(?=[,)])")
_ROLE_OPTIONS = {
    "weights": "weights",
    "precision": "precision",
    "groups": "by",
    "clusters": "cluster",
}


@contextlib.contextmanager
def open_loader(args: argparse.Namespace) -> Iterator[Loader]:
    layout = Layout(args.file, *(getattr(args, f.name) for f in dataclasses.fields(Layout)[1:]))
    options = {role: getattr(args, option) for role, option in _ROLE_OPTIONS.items()}
    roles = {role: normalize_text(name) for role, name in options.items() if name is not None}
    lists = [text for text in (args.target, args.features, args.factors) if text]
    requested = [*roles.values(), *lists, *(name for text in lists for name in split_list(text))]
    with open_reader(layout, [*requested, *_find_names(args.formula or "")]) as reader:
        yield Loader(reader, args, roles)


class Loader:
    """Reads the columns to which the options assign a role."""

    def __init__(self, reader: Reader, args: argparse.Namespace, roles: dict[str, str]) -> None:
        self._reader, self._args, self._roles = reader, args, roles
        self._weights = [roles[role] for role in ("weights", "precision") if role in roles]
        self._labels = [roles[role] for role in ("groups", "clusters") if role in roles]

    def load_all_rows(self) -> FormulaData:
        if self._args.formula:
            return self._load_formula(normalize_text(self._args.formula))
        (data,) = self.iter_chunks(np.inf)
        return data

    def iter_chunks(self, first_chunk_size: float) -> Iterator[FormulaData]:
        """Yield the rows in chunks. The first has at least `first_chunk_size` values, or all."""
        targets, features = self._resolve_columns()
        remedies = "list the numeric columns in --features", "encode text with --formula"
        request = ColumnRequest([*targets, *features, *self._weights], self._labels, remedies)

        def select_block(block: Block) -> FormulaData:
            return self._select_rows(
                block, select_columns, block.labels | block.numbers, targets, features
            )

        blocks, first_blocks, size = self._reader.iter_blocks(request), [], 0
        for block in blocks:
            first_blocks.append(block)
            if (size := size + len(block.row_indices) * len(block.numbers)) >= first_chunk_size:
                break
        yield select_block(Block.concatenate(first_blocks))
        yield from map(select_block, blocks)

    def _parse_column_list(self, text: str) -> list[str]:
        """Split `text` into column names. A single name that contains a comma needs no quotes."""
        names = [text] if normalize_text(text) in self._reader.names else split_list(text)
        return list(dict.fromkeys(map(normalize_text, names)))

    def _resolve_columns(self) -> tuple[list[str], list[str]]:
        """Return the targets and the features."""
        targets = self._parse_column_list(self._args.target)
        if self._args.features is None:
            features = self._reader.list_unused_columns([*targets, *self._roles.values()])
        else:
            features = self._parse_column_list(self._args.features)
        if overlap := [name for name in features if name in targets]:
            raise InputError(f"{overlap[0]!r} is both a target and a feature", parameter="features")
        if not (targets and features):
            raise InputError("the model needs a target and at least one feature")
        return targets, features

    def _load_formula(self, formula: str) -> FormulaData:
        import_extra("formulaic", "formula")
        args, reader, reserved = self._args, self._reader, [*self._roles.values()]
        used = list_formula_columns(
            formula, reader.names, [*reserved, *reader.list_index_columns()]
        )
        if "" in used:  # "." included an unnamed column, which must be empty
            reader.list_unused_columns([])
            used.remove("")
        factors = self._parse_column_list(args.factors) if args.factors else []
        encoded = _find_names(formula) - _find_names(_ENCODED_NAME.sub("", formula))
        numbers = reader.find_numeric_columns(
            [name for name in used if name not in factors], encoded
        )
        labels = [name for name in (*used, *factors) if name not in numbers] + self._labels
        codes = [name for name in numbers if name in encoded]
        labels += codes
        remedies = ["if the column contains categories, name it in --factors"]
        request = ColumnRequest(numbers + self._weights, labels, remedies)
        block = reader.read_columns(request)
        rounded = [
            name for name in numbers if (abs(block.numbers[name]) >= _MAX_EXACT_INTEGER).any()
        ]
        if rounded:
            block = reader.read_columns(request._replace(labels=labels + rounded))
        columns = block.labels | block.numbers
        for name in {*used} - {*factors, *block.numbers}:
            columns[name] = _parse_booleans(block.labels[name])
        for name in rounded:
            if (integers := _parse_integers(block.labels[name])) is not None:
                columns[name] = integers
            elif name in encoded:
                columns[name] = block.labels[name]
        for name in codes:
            _check_distinct_levels(name, block.labels[name], columns[name])
        table = {name: columns[name] for name in sorted(columns, key=reader.get_column_index)}
        return self._select_rows(block, formula_data, formula, table)

    def _select_rows(
        self, block: Block, build_data: Callable[..., FormulaData], *arguments: object
    ) -> FormulaData:
        """Call `select_columns` or `formula_data`, with errors located in the file."""
        args = self._args
        try:
            data = build_data(
                *arguments, **self._roles, missing=args.missing, intercept=args.intercept
            )
        except InputError as error:
            if error.row_index is not None:
                error.row_index = int(block.row_indices[error.row_index])
                if error.column in block.labels and self._reader.is_na(
                    str(error.column), error.row_index
                ):
                    error.remedies += ("pass --keep-na if it is a label",)
            raise
        labels: dict[str, Any] = {}
        for role in self._roles.keys() & {"groups", "clusters"}:
            texts = block.labels[self._roles[role]][data.kept]
            labels[role] = texts if (integers := _parse_integers(texts)) is None else integers
        return dataclasses.replace(data, **labels)


def _find_names(formula: str) -> set[str]:
    """Return the words of `formula` that may be columns. Parsing it requires the header."""
    return {"".join(groups) for groups in re.findall(_NAME, formula)}


def _check_distinct_levels(name: str, texts: np.ndarray, levels: np.ndarray) -> None:
    """Reject codes such as 1.1 and 1.10, which may or may not be one level. 1 and 1.0 are one."""
    spellings: dict[Any, str] = {}
    for text, level in dict(zip(texts.tolist(), levels.tolist(), strict=True)).items():
        spelling = re.sub(r"[.,]0+$", "", text or "")
        if (other := spellings.setdefault(level, spelling)) != spelling:
            reason = f"the levels {other!r} and {text!r} are the same number"
            remedies = ["name it in --factors if they differ", "write them alike"]
            raise InputError(reason, column=name, remedies=remedies)


def _parse_booleans(labels: np.ndarray) -> np.ndarray:
    """Return `labels` as booleans if all are true or false in any letter case, else unchanged."""
    booleans = {text: _BOOLEANS.get(text.lower()) for text in set(labels.tolist()) - {None}}
    return labels if None in booleans.values() else np.array([*map(booleans.get, labels)], object)


def _parse_integers(labels: np.ndarray) -> np.ndarray | None:
    """Return `labels` as integers, so 10 sorts after 9, if all are canonical and fit in int64."""
    texts = set(labels.tolist())
    if not all(
        len(t) <= 20 and _INTEGER.fullmatch(t) and abs(int(t)) < 2**63 for t in texts - {None}
    ):
        return None
    if None in texts:
        return np.array([label and int(label) for label in labels], object)
    return labels.astype(np.int64)

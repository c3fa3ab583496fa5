"""The header of a Parquet file, from its schema and from the metadata that pandas adds."""

import json
from collections.abc import Mapping, Sequence

from jaxreg.io.cells import normalize_text
from jaxreg.io.header import Header, find_index_columns


def build_parquet_header(
    schema: Sequence[tuple[str, int | None]], metadata: Mapping[bytes, bytes]
) -> Header:
    """Return the top-level columns of `schema`, which lists (name, child count) depth first.

    DuckDB's own column names are unsuitable: it renames those that differ only in case.
    """
    names, descendant_count = [], 0
    for name, child_count in schema[1:]:
        if descendant_count:
            descendant_count -= 1
        else:
            names.append(name)
        descendant_count += child_count or 0
    pandas = json.loads(metadata.get(b"pandas", "{}"))
    columns = pandas.get("columns", [])
    factors = [c.get("field_name") for c in columns if c.get("pandas_type") == "categorical"]
    index_columns = {i for i, name in enumerate(names) if name in pandas.get("index_columns", [])}
    return Header(
        tuple(map(normalize_text, names)),
        find_index_columns(names) | index_columns,
        frozenset(i for i, name in enumerate(names) if name in factors),
    )

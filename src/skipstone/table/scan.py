"""The SQL that reads chosen files."""

from collections.abc import Iterable, Sequence
from itertools import groupby

from skipstone.model.cube import DataFile
from skipstone.model.definitions import ROW_ID, Column
from skipstone.plan.pruning import Selection
from skipstone.sql.encoding import decode
from skipstone.sql.quoting import exact_path, identifier, identifiers, literal_list
from skipstone.store.local import LocalStore


def scan(store: LocalStore, selections: Sequence[Selection], select: str) -> str:
    """The selected files' rows, in order. `select` is a list of expressions over stored columns."""
    parts = []
    for first_row, neighbours in groupby(selections, _wanted_from):
        files = [file for selection in neighbours for file in selection.files()]
        parts.append(f"SELECT {select} FROM {read_files(store, files)}{_where(first_row)}")
    return " UNION ALL ".join(parts)


def empty_scan(columns: Iterable[Column]) -> str:
    def item(column: Column) -> str:
        null = f"CAST(NULL AS {column.type.text})"
        collated = decode(null, column.type) if column.type.collation else null
        return f"{collated} AS {identifier(column.name)}"

    return f"SELECT {', '.join(map(item, columns))} LIMIT 0"


def stored_scan(
    store: LocalStore, selections: Sequence[Selection], columns: Iterable[Column]
) -> str:
    """The selected files' rows in their stored form, each with its id."""
    names = identifiers(column.stored_name for column in columns)
    parts = []
    for (stores_ids, first_row), group in groupby(
        selections, lambda selection: (selection.cube.stores_ids, _wanted_from(selection))
    ):
        files = [(file, each.cube.first_row) for each in group for file in each.files()]
        row_id = ROW_ID
        if not stores_ids:
            firsts = literal_list(first + file.offset for file, first in files)
            row_id = f"{firsts}[CAST(file_index AS BIGINT) + 1] + file_row_number AS {ROW_ID}"
        source = read_files(store, [file for file, _ in files])
        parts.append(f"SELECT {names}, {row_id} FROM {source}{_where(first_row)}")
    return " UNION ALL ".join(parts)


def read_files(store: LocalStore, files: Sequence[DataFile]) -> str:
    paths = literal_list(exact_path(store.locate(file.path)) for file in files)
    # Left alone, DuckDB guesses the rows from the first file, and reads key=value folders as data.
    rows = f", explicit_cardinality = {sum(file.rows for file in files)}" if len(files) > 1 else ""
    return f"read_parquet({paths}, hive_partitioning = false{rows})"


def _wanted_from(selection: Selection) -> int:
    """Only a merged cube can lie across a copy's watermark, and a merged cube stores its ids."""
    return selection.first_row if selection.first_row > selection.cube.first_row else 0


def _where(first_row: int) -> str:
    return f" WHERE {ROW_ID} >= {first_row}" if first_row else ""

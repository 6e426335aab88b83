"""The SQL that reads data files as they are."""

from collections.abc import Sequence

from skipstone.model.cube import DataFile
from skipstone.sql.quoting import exact_path, literal_list
from skipstone.store.local import LocalStore


def read_files(store: LocalStore, files: Sequence[DataFile], is_filtered: bool = False) -> str:
    """`is_filtered` says that a filter will keep most rows, where DuckDB would guess a fifth."""
    paths = literal_list(exact_path(store.locate(file.path)) for file in files)
    # Left alone, DuckDB guesses the rows from the first file, and reads key=value folders as data.
    estimate = sum(file.rows for file in files) * (5 if is_filtered else 1)
    rows = f", explicit_cardinality = {estimate}" if len(files) > 1 or is_filtered else ""
    return f"read_parquet({paths}, hive_partitioning = false{rows})"

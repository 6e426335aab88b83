"""The SQL that reads data files as they are."""

from collections.abc import Sequence

from skipstone.model.cube import DataFile
from skipstone.sql.quoting import exact_path, literal_list
from skipstone.store.local import LocalStore


def read_files(store: LocalStore, files: Sequence[DataFile]) -> str:
    paths = literal_list(exact_path(store.locate(file.path)) for file in files)
    # Left alone, DuckDB guesses the rows from the first file, and reads key=value folders as data.
    rows = f", explicit_cardinality = {sum(file.rows for file in files)}" if len(files) > 1 else ""
    return f"read_parquet({paths}, hive_partitioning = false{rows})"

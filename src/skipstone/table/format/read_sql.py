"""The SQL that reads data files in their stored form, deleted rows included.

In the *stored form*, columns have the names and the encodings that they have in the lake's Parquet
files. The files of an external table, which another program wrote, are converted to that form.
"""

from collections.abc import Iterable, Sequence

from skipstone.model.schema.definitions import ROW_ID, ROW_ID_FIELD, Column
from skipstone.model.state.cube import Cube, DataFile, ExternalFileMapping
from skipstone.sql.quoting import BUILTIN, exact_path, identifier, literal, literal_list
from skipstone.store.backend.external_files import is_remote
from skipstone.store.checksums import EVERYTHING, Chunks
from skipstone.store.store import Store


def declared_rows(rows: int, is_filtered: bool) -> int:
    """Return the row count to declare to DuckDB's optimizer.

    DuckDB guesses that a filter keeps a fifth of the rows. `is_filtered` says that the scan has a
    filter which will keep most of them, so five times as many are declared.
    """
    return rows * (5 if is_filtered else 1)


def read_files(
    store: Store, files: Sequence[DataFile], wanted: tuple[Chunks, ...] = EVERYTHING
) -> str:
    """Return a FROM item that reads the files, of which the `wanted` chunks are verified."""
    for file in files:
        store.verify_ahead(file, wanted)
    return read_verified_files(store, files)


def read_verified_files(store: Store, files: Sequence[DataFile], is_filtered: bool = False) -> str:
    """Return a FROM item for files that have passed `verify_ahead`, and start to prefetch them.

    External files must all have the same schema. `is_filtered` is as for `declared_rows`.
    """
    paths = literal_list(exact_path(store.url(file)) for file in files)
    store.prefetch(files)
    # Left alone, DuckDB guesses the rows from the first file, and reads key=value folders as data.
    estimate = declared_rows(sum(file.rows for file in files), is_filtered)
    rows = f", explicit_cardinality = {estimate}" if len(files) > 1 or is_filtered else ""
    call = f"{BUILTIN}read_parquet({paths}, hive_partitioning = false{rows}"
    if files[0].external is None:
        return f"{call})"
    for file in files:  # a local file may have been replaced since the transaction listed it
        if file.external and file.external.modified and not is_remote(file.path):
            store.verify(file)
    call = f"{call}, {foreign_options(files[0].external.splits_int96)})"
    return _in_stored_form(call, [file.external for file in files if file.external])


def foreign_options(splits_int96: bool) -> str:
    """Return read_parquet's options for other writers' files, whose bounds leave NaN out."""
    return "can_have_nan = true, int96_as = 'struct'" if splits_int96 else "can_have_nan = true"


def with_row_ids(columns: Iterable[Column]) -> tuple[Chunks, ...]:
    """Return the chunks of these columns and of any stored row ids, in all blocks."""
    return (Chunks(frozenset({ROW_ID_FIELD, *(column.id for column in columns)})),)


def id_offset(cube: Cube, file: DataFile) -> str:
    """Return SQL for a row's id minus its cube's first id, in a scan of this one file."""
    return f"{ROW_ID} - {cube.first_row}" if cube.stores_ids else f"file_row_number + {file.offset}"


def _in_stored_form(call: str, files: Sequence[ExternalFileMapping]) -> str:
    """Wrap a read_parquet call on external files so that it gives the table's stored columns.

    DuckDB's virtual columns, such as file_row_number, are passed on. The file's own columns are
    aliased by position, so none can hide them.
    """
    items = [files[0].items, "filename, file_index, file_row_number"]
    for at, (name, type_, _) in enumerate(files[0].constants):
        texts = [file.constants[at].text for file in files]
        values = ["NULL" if text is None else literal(text) for text in texts]
        value = f"CAST({values[0]} AS {type_})"
        if len(set(texts)) > 1:
            value = f"CAST([{', '.join(values)}] AS {type_}[])[CAST(file_index AS BIGINT) + 1]"
        items.append(f"{value} AS {identifier(name)}")
    aliases = ", ".join(f"c{at}" for at in range(files[0].width))
    return f"(SELECT {', '.join(filter(None, items))} FROM {call} AS file({aliases}))"

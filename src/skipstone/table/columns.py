"""The columns of a new table, or more for one that exists."""

from skipstone.engine.link import Columns
from skipstone.errors import ProgrammingError
from skipstone.model.definitions import ROW_ID, SEQUENCES, Column, Table
from skipstone.model.names import fold
from skipstone.sql.encoding import check_storable
from skipstone.sql.limits import check_columns
from skipstone.table.writer import PARTITION

# Names that mean something else in a scan of Parquet files.
_RESERVED = frozenset({ROW_ID, SEQUENCES, PARTITION, "file_index", "file_row_number", "filename"})


def new_columns(given: Columns, table: Table | None = None) -> list[Column]:
    old = table.columns if table else ()
    check_columns(len(old) + len(given))
    names = {fold(column.name) for column in old}
    for name, type_ in given:
        if fold(name) in names:
            raise ProgrammingError(f'Column "{name}" is given twice.')
        names.add(fold(name))
        check_storable(name, type_)
    taken = {*_RESERVED, *(fold(column.stored_name) for column in old)}
    columns = []
    for id_, (name, type_) in enumerate(given, table.last_column_id + 1 if table else 1):
        stored_name = name
        while fold(stored_name) in taken or (stored_name != name and fold(stored_name) in names):
            stored_name += "_"
        taken.add(fold(stored_name))
        columns.append(Column(id_, name, stored_name, type_))
    return columns

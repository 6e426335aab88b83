"""Rules for changing a table's schema: new columns, wider types, and which indexes still fit."""

from skipstone.common.identifiers import fold_case
from skipstone.engine.cursor import Columns
from skipstone.errors import ProgrammingError
from skipstone.index.registry import check_index, is_known
from skipstone.model.schema.definitions import ROW_ID, SEQUENCES, Column, Index, Table
from skipstone.model.state.layout import Layout
from skipstone.model.values.types import VARCHAR, SqlType
from skipstone.sql.codegen.storage_encoding import check_storable
from skipstone.sql.lexer.size_limits import check_columns
from skipstone.sql.quoting import with_child_types
from skipstone.table.format.sort_key_arrays import can_be_summarized
from skipstone.table.writer.cube_writer import PARTITION

# Names that mean something else in a scan of Parquet files.
_RESERVED = frozenset({ROW_ID, SEQUENCES, PARTITION, "file_index", "file_row_number", "filename"})


def new_columns(given: Columns, table: Table | None = None) -> list[Column]:
    """Return validated columns with fresh ids, for a new table or to add to `table`.

    Each gets a stored name, under which files have it. That is its own name, with underscores added
    if the name is reserved or taken: `filename` is stored as `filename_`.
    """
    old = table.columns if table else ()
    check_columns(len(old) + len(given))
    names = {fold_case(column.name) for column in old}
    for name, type_ in given:
        if fold_case(name) in names:
            raise ProgrammingError(f'Column "{name}" is given twice.')
        names.add(fold_case(name))
        check_storable(name, type_)
    taken = {*_RESERVED, *(fold_case(column.stored_name) for column in old)}
    columns = []
    for id_, (name, type_) in enumerate(given, table.last_column_id + 1 if table else 1):
        stored_name = name
        while fold_case(stored_name) in taken or (
            stored_name != name and fold_case(stored_name) in names
        ):
            stored_name += "_"
        taken.add(fold_case(stored_name))
        columns.append(Column(id_, name, stored_name, type_))
    return columns


def without_null_types(type_: SqlType) -> SqlType:
    """Return the type with VARCHAR for each "NULL" in it, which would refuse every later value."""
    if type_.id == "null":
        return VARCHAR
    return _with_children(
        type_, [(name, without_null_types(child)) for name, child in type_.children]
    )


def widened(type_: SqlType, found: SqlType) -> SqlType:
    """Return the type with the struct fields that only `found` has, at any depth."""
    if type_.id == "null" and found.id != "null":
        return without_null_types(found)
    if type_.id == found.id == "struct":
        others = {fold_case(name): (name, child) for name, child in found.children}
        own = [(n, widened(t, others.pop(fold_case(n), (n, t))[1])) for n, t in type_.children]
        return _with_children(type_, own + [(n, without_null_types(t)) for n, t in others.values()])
    if type_.id == found.id == "map" or {type_.id, found.id} <= {"list", "array"}:
        pairs = zip(type_.children, found.children, strict=True)
        return _with_children(type_, [(n, widened(own, other)) for (n, own), (_, other) in pairs])
    if (type_.id, found.id) == ("map", "struct"):  # as JSON's objects are read
        key, (name, value) = type_.children
        for _, other in found.children:
            value = widened(value, other)
        return _with_children(type_, [key, (name, value)])
    return type_


def _with_children(type_: SqlType, children: list[tuple[str, SqlType]]) -> SqlType:
    if tuple(children) == type_.children:
        return type_
    new = SqlType(type_.id, "", tuple(children))
    text = with_child_types(new, [child.text for _, child in children])
    if type_.id == "array":
        text = text.removesuffix("[]") + type_.text[type_.text.rindex("[") :]
    return SqlType(new.id, text, new.children)


def index_fits(index: Index, table: Table) -> bool:
    """Whether the index is valid for the table with its present columns and types."""
    if not index.is_valid_for(table):
        return False
    layout = Layout.from_index(table, index)
    if index.is_summary and not all(can_be_summarized(c.type) for c in layout.key_columns):
        return False
    try:
        if is_known(layout):
            check_index(layout)
    except ProgrammingError:
        return False
    return True

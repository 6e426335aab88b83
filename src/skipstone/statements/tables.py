"""CREATE TABLE."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from skipstone.engine.link import Columns
from skipstone.engine.native import Params
from skipstone.errors import ProgrammingError, did_you_mean
from skipstone.index.registry import handler_of, spec_of
from skipstone.model.definitions import ROW_ID, Column, Option, SortKey, Table
from skipstone.model.layout import Layout
from skipstone.model.names import fold, new_id
from skipstone.read.reader import Prepared
from skipstone.sql.encoding import check_storable
from skipstone.sql.quoting import subquery
from skipstone.sql.statements import CreateTable, KeyName, Options
from skipstone.statements.creation import creation, is_needless
from skipstone.statements.session import Outcome, Session
from skipstone.write.append import Append
from skipstone.write.conform import columns_named, conform
from skipstone.write.drafts import Drafts

_PROPERTIES = {"file_rows": "a whole number above 0", "write_only": "true or false"}
# Names that mean something else in a scan of Parquet files.
_RESERVED = frozenset({ROW_ID, "file_index", "file_row_number", "filename"})


def create_table(session: Session, statement: CreateTable, params: Params) -> Outcome:
    snapshot, shapes = session.outlook.pin()
    schema, name = shapes.namespace.schema_for_new(statement.name), statement.name[-1]
    flags = statement.or_replace, statement.if_not_exists
    properties = _properties(statement.properties)
    with Drafts(session.lake) as drafts:
        if is_needless(snapshot, schema, name, "table", *flags):
            return Outcome()
        if statement.query is None:
            columns = _declared_columns(session, statement.columns or "")
            table = define_table(schema, name, columns, statement.cluster_by, properties)
            drafts.commit(lambda latest: creation(latest, table, *flags))
            return Outcome()

        with session.reader.prepare(statement.query, params) as prepared, ExitStack() as stack:
            link = prepared.link
            source, given, params = with_known_columns(stack, prepared, params)
            if len(statement.aliases) > len(given):
                raise ProgrammingError(
                    "The table has more column names than the query has columns."
                )
            names = [*statement.aliases, *(name for name, _ in given[len(statement.aliases) :])]
            columns = new_columns([(n, type_) for n, (_, type_) in zip(names, given, strict=True)])
            table = define_table(schema, name, columns, statement.cluster_by, properties)
            append = Append(session.lake, session.engine, drafts, table)
            if statement.with_data:
                append.write(link, conform(table, source, given, table.columns), params)
        rows = append.commit("CREATE TABLE", lambda latest: creation(latest, table, *flags))
    return Outcome() if rows is None else session.count(rows, prepared.routes)


def with_known_columns(
    stack: ExitStack, prepared: Prepared, params: Params
) -> tuple[str, Columns, Params]:
    """A query, its columns and its parameters. A PIVOT, or a pipe, has to be read first."""
    link, source = prepared.link, f"SELECT * FROM {subquery(prepared.sql)}"
    if not prepared.reads_pipe and (columns := link.columns(source, params)) is not None:
        return source, columns, params
    scratch = stack.enter_context(link.scratch_table())
    link.run(f"CREATE TEMP TABLE {scratch} AS {prepared.sql}", params)
    return f"FROM {scratch}", link.columns(f"FROM {scratch}") or [], None


def new_columns(given: Columns) -> list[Column]:
    taken = {fold(name) for name, _ in given}
    if len(taken) < len(given):
        names = [fold(name) for name, _ in given]
        twice = next(name for name in names if names.count(name) > 1)
        raise ProgrammingError(f'Column "{twice}" is given twice.')
    columns = []
    for id_, (name, type_) in enumerate(given, 1):
        check_storable(name, type_)
        stored_name = name
        while fold(stored_name) in _RESERVED or (
            stored_name != name and fold(stored_name) in taken
        ):
            stored_name += "_"
        columns.append(Column(id_, name, stored_name, type_))
    return columns


def define_table(
    schema: str,
    name: str,
    columns: Sequence[Column],
    cluster_by: Sequence[KeyName] = (),
    properties: Options | None = None,
) -> Table:
    table = Table(new_id(), schema, name, tuple(columns), properties=properties or {})
    table = replace(table, cluster_by=sort_keys(table, cluster_by))
    layout = Layout.of_table(table)
    if layout.kind:
        handler_of(layout.kind).check(spec_of(layout))
    return table


def sort_keys(table: Table, keys: Sequence[KeyName]) -> tuple[SortKey, ...]:
    columns = columns_named(table, [key.column for key in keys])
    for column in columns:
        if column.type.children or column.type.id in ("variant", "geometry"):
            raise ProgrammingError(
                f'Column "{column.name}" cannot be a key: {column.type.text} has no bounds.'
            )
    return tuple(SortKey(c.id, key.descending) for c, key in zip(columns, keys, strict=True))


def _declared_columns(session: Session, definitions: str) -> list[Column]:
    """DuckDB reads the definitions, on a cursor that no temporary object can leak in from."""
    with session.engine.link() as link, link.scratch_table() as scratch:
        link.run(f"CREATE TEMP TABLE {scratch} ({definitions})")
        columns = new_columns(link.columns(f"FROM {scratch}") or [])
        described = link.run(f"DESCRIBE {scratch}")
    return [
        replace(column, not_null=nullable == "NO", default=default)
        for column, (_, _, nullable, _, default, _) in zip(columns, described, strict=True)
    ]


def _properties(given: Options) -> dict[str, Option]:
    properties: dict[str, Option] = {}
    for spelling, value in given.items():
        name, text = spelling.replace("-", "_"), str(value).lower()
        if name not in _PROPERTIES:
            raise ProgrammingError(
                f'Unknown table property "{spelling}".{did_you_mean(name, _PROPERTIES)} '
                f"The properties are {' and '.join(_PROPERTIES)}."
            )
        if name == "file_rows" and text.isdecimal() and 0 < int(text) < 2**40:
            properties[name] = int(text)
        elif name == "write_only" and text in ("true", "false"):
            properties[name] = text == "true"
        else:
            raise ProgrammingError(f"{name} must be {_PROPERTIES[name]}, not {value!r}.")
    return properties

"""Rows from outside SQL, such as a data frame's. A value is stored unchanged, or nothing is."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

import pyarrow as pa

from skipstone.engine.link import Columns, Link
from skipstone.engine.native import Params
from skipstone.errors import DataError, ProgrammingError
from skipstone.interop.frames import forms, reading
from skipstone.interop.hive_text import hive_rows
from skipstone.model.change import Change
from skipstone.model.definitions import Column, Table
from skipstone.model.names import Name, fold
from skipstone.model.snapshot import Snapshot
from skipstone.sql.clock import clock_functions_of
from skipstone.sql.quoting import identifiers
from skipstone.sql.statements import LoadData
from skipstone.statements.arrangements import define_table
from skipstone.statements.creation import creation
from skipstone.statements.destinations import (
    OVERWRITE,
    OVERWRITE_PARTITIONS,
    UPSERT,
    Intake,
    Placement,
)
from skipstone.statements.permissions import Permissions
from skipstone.statements.session import Outcome, Session
from skipstone.table.columns import new_columns
from skipstone.write.conform import columns_named, conform
from skipstone.write.plain import MAX_VALUES, plain_frame, plain_rows
from skipstone.write.rows import few_rows

_MODES = {
    "append": "WRITE",
    "upsert": UPSERT,
    "overwrite": OVERWRITE,
    "overwrite_partitions": OVERWRITE_PARTITIONS,
}

Source = Callable[[Link, Sequence[Column] | None], AbstractContextManager[tuple[str, bool]]]
"""Given the columns to fill, if there is a table: a query, and whether it matches them by name."""


def load_data(session: Session, statement: LoadData, params: Params) -> Outcome:
    table = session.namespace.table(statement.table)
    placement = Placement.of(session, "LOAD", table, statement.destination)
    if placement is None:
        return session.count(0)

    @contextmanager
    def source(link: Link, _: object) -> Iterator[tuple[str, bool]]:
        query, by_name = hive_rows(link, statement.path, table.text_format, placement.given)
        fixed = {fold(column.name) for column in placement.fixed}
        names = [name for name, _ in link.columns(query) or ()]
        own = identifiers(name for name in names if not (by_name and fold(name) in fixed))
        yield placement.completed(f"SELECT {own} FROM ({query})"), by_name

    return add_rows_of(placement.intake, [*placement.given, *placement.fixed], source)


def check_mode(mode: str) -> None:
    if mode not in _MODES:
        modes = ", ".join(f'"{each}"' for each in _MODES)
        raise ProgrammingError(f'Unknown mode "{mode}". The modes are {modes}.')


def write_data(session: Session, name: Name, data: object, mode: str) -> Outcome:
    if session.rights:
        Permissions(session, session.rights).check_write(name, mode)
    operation, namespace = _MODES[mode], session.namespace
    table = None if namespace.is_private(name) else namespace.find(name)
    if operation in (UPSERT, OVERWRITE_PARTITIONS):
        _check_mode(mode, name, table if table is None else namespace.table(name))
    if type(table) is Table and operation != OVERWRITE:
        intake = Intake(session, operation, table)
        names = _named_by_all(intake, data)
        if (plain := _plain_rows(table, data)) is not None:
            held = intake.start(None if names is None else columns_named(table, names))
            held.hold(plain)
            return intake.report(held)

    @contextmanager
    def source(link: Link, columns: Sequence[Column] | None) -> Iterator[tuple[str, bool]]:
        with reading(link, data, columns or ()) as query:
            if columns is None:
                _check_typed(link.columns(query) or [])
            yield query, True

    rows = len(data) if isinstance(data, Sized) else None
    session.can_repeat &= rows is not None  # a stream can be read only once
    return store(session, operation, name, source, rows, None if table else forms(data))


def _check_mode(mode: str, name: Name, table: Table | None) -> None:
    need = "a PRIMARY KEY" if mode == "upsert" else "PARTITIONED BY"
    if table is None or not (table.key if mode == "upsert" else table.partition_by):
        raise ProgrammingError(
            f'The mode "{mode}" needs a table that was created with {need}, which '
            f'"{".".join(name)}" is not.'
        )


def _named_by_all(intake: Intake, data: object) -> list[str] | None:
    """The keys of a list of dicts. Where a column that is left out stays, all must agree on it."""
    table = intake.table
    if not (table.key and isinstance(data, list | tuple)):
        return None
    spellings = {frozenset(row) for row in data if isinstance(row, Mapping)}
    shapes = [{fold(name) for name in each if isinstance(name, str)} for each in spellings]
    names = {name for shape in shapes for name in shape}
    for name in sorted(name for name in names if not all(name in shape for shape in shapes)):
        column = table.column(name)
        rule = intake.rule([each for each in table.columns if each is not column])
        if rule and column.id in rule.kept_ids:
            raise DataError(
                f'Only some of the rows have "{column.name}". A write sets a column or leaves it '
                "as it is, so write the rows with it and those without it separately."
            )
    return sorted(names)


def _check_typed(columns: Columns) -> None:
    for name, type_ in columns:
        if any(part.id == "null" for part in type_.walk()):
            raise DataError(
                f'Column "{name}" has no value to tell its type by. Create the table first.'
            )


def store(
    session: Session,
    operation: str,
    name: Name,
    source: Source,
    rows: int | None = None,
    forms: Mapping[str, str] | None = None,
) -> Outcome:
    """Appends or overwrites, or creates the table, whose columns then get the `forms`."""
    namespace = session.namespace
    if namespace.is_private(name) or namespace.find(name):
        table = namespace.table(name)
        return add_rows_of(Intake(session, operation, table), table.columns, source, rows)
    session.transaction.check_writable()
    with session.engine.link() as link, source(link, None) as (query, _):
        given = link.columns(f"SELECT * FROM ({query})") or []
        columns = [replace(c, form=(forms or {}).get(c.name)) for c in new_columns(given)]
        table = session.owning(define_table(namespace.schema_for_new(name), name[-1], columns))
        new = session.new_rows(table, None, may_log=False)
        new.write(link, conform(table, query, given, table.columns))
    batch = new.finish()

    def step(snapshot: Snapshot) -> Change:
        """Several writers may find the same table missing. The later ones append to the first's."""
        other = snapshot.definitions.relations.get((fold(table.schema), fold(table.name)))
        if isinstance(other, Table) and other.columns == table.columns and may_join(other):
            return Change(operation, batch.placed(other, snapshot))
        return creation(snapshot, operation, table, batch.placed(table, snapshot))

    def may_join(other: Table) -> bool:
        is_plain = not (other.cluster_by or other.properties or other.key or other.partition_by)
        is_own = session.rights is None or session.rights.owns(other)
        return is_plain and is_own and session.is_lone and operation != OVERWRITE

    session.transaction.apply(step)
    return session.count(batch.rows)


def add_rows_of(
    intake: Intake, columns: Sequence[Column], source: Source, rows: int | None = None
) -> Outcome:
    session, table = intake.session, intake.table
    session.transaction.check_writable()
    with (
        session.engine.link() as link,
        session.reader.clock_stopped(link, clock_functions_of(table.columns)),
        source(link, columns) as (query, by_name),
    ):
        given = link.columns(query) or []
        targets = columns_named(table, [name for name, _ in given]) if by_name else columns
        listed = {column.id for column in columns}
        if stray := [each.name for each in targets if each.id not in listed]:
            raise ProgrammingError(f'The file has the column "{stray[0]}", which is not listed.')
        new = intake.start(targets)
        new.write(link, conform(new.intake, query, given, targets, lossless=True), rows=rows)
    return intake.report(new)


def _plain_rows(table: Table, data: object) -> pa.Table | None:
    """For a few values that have their columns' types."""
    if isinstance(data, pa.Table) and 0 < data.num_rows <= few_rows(table):
        return plain_frame(table, data)
    if isinstance(data, list) and 0 < len(data) * len(table.columns) <= MAX_VALUES:
        ids = {column.name: column.id for column in table.columns}
        if all(type(row) is dict and row and row.keys() <= ids.keys() for row in data):
            return plain_rows(table, [{ids[name]: row[name] for name in row} for row in data])
    return None

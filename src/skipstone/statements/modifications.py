"""UPDATE, DELETE and MERGE INTO. Each is a planned query, then dead ids and new rows."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from pyroaring import BitMap64

from skipstone.engine.link import Link
from skipstone.engine.native import Params
from skipstone.engine.rows import Rows
from skipstone.errors import DataError, IntegrityError, NotSupportedError, ProgrammingError
from skipstone.model.deaths import id_set
from skipstone.model.definitions import Table
from skipstone.plan.tree import OWN_ROW_ID
from skipstone.read.reader import Prepared
from skipstone.sql.ddl import full_name
from skipstone.sql.modify import Modification, parse_modification, without_schemas
from skipstone.sql.parameters import Named, by_name, used_in
from skipstone.sql.quoting import identifier, identifiers
from skipstone.sql.statements import Modify
from skipstone.sql.words import words_in
from skipstone.statements.private import change_privately
from skipstone.statements.session import Outcome, Session
from skipstone.statements.sources import SourceReader
from skipstone.write.conform import stored_form
from skipstone.write.modification import ACTION, MERGE_ERROR, ROW, Target, changes_query, value_name
from skipstone.write.rows import NewRows
from skipstone.write.steps import write

# These mean more in a select list than DuckDB allows them in SET.
_EXPANDING = frozenset({"unnest", "unlist", "columns", "over"})
_HELD_ROWS = 300_000
_OWN_ROW_ID = identifier(OWN_ROW_ID)


def modify(session: Session, statement: Modify, params: Params) -> Outcome:
    if session.namespace.is_private(statement.table):
        return change_privately(session, statement.table, statement.text, params)
    table = session.namespace.table(statement.table)
    session.transaction.check_writable()
    try:
        text, named = by_name(without_schemas(statement.text, session.snapshot.definitions), params)
        if words_in(text).names & _EXPANDING:
            session.reader.reword(statement.text, params)
        outcome = _modify(session, parse_modification(text), table, named)
    except ProgrammingError:
        session.reader.reword(statement.text, params)
        raise
    except DataError as error:
        _, failed, message = str(error).partition(MERGE_ERROR)
        if failed:
            raise IntegrityError(f"Constraint Error: {failed}{message}") from None
        raise
    if outcome.rows and not outcome.is_receipt:
        session.reader.name_columns(outcome.rows, statement.text, params)
    return outcome


def _modify(session: Session, statement: Modification, table: Table, params: Named) -> Outcome:
    source_reader = SourceReader(session, statement, table, params)
    source = source_reader.source()
    target = Target(table, full_name(table), f"{identifier(statement.alias)}.{_OWN_ROW_ID}")
    rows = session.new_rows(table)
    macros = words_in(statement.returning or "").calls & session.namespace.private.macros
    with ExitStack() as stack:

        def plan(target: Target, private: bool) -> tuple[Prepared, Params]:
            query = changes_query(statement, target, source)
            used = used_in(query, params)
            return stack.enter_context(session.prepare(query, used, "", private)), used

        prepared, used = plan(target, private=bool(macros))
        if prepared.shape.unclear:
            stack.close()
            copy = stack.enter_context(_copied(session, table, statement.alias))
            prepared, used = plan(copy, private=True)
        link, returned = prepared.link, None
        if statement.verb == "DELETE" and statement.returning is None:
            dead = _ids(link, prepared.sql, used)[0]
            count = len(dead)
        else:
            if source is None and _is_small(prepared):
                held = link.keep(prepared.sql, used)
                changes = held.name
            else:
                changes = stack.enter_context(link.scratch_table())
                link.run(f"CREATE TEMP TABLE {changes} AS {prepared.sql}", used)
            dead, count = _deduplicate(link, changes)
            _write(link, changes, rows, count)
            returned = _returned(link, changes, statement, table, params)
    write(session.transaction, statement.verb, table, rows.finish(), dead)
    routes = [*source_reader.routes, *prepared.routes]
    return Outcome(returned, routes, count) if returned else session.count(count, routes)


def _ids(link: Link, changes: str, params: Params = None) -> tuple[BitMap64, int, int]:
    """The ids that die, how often they are named, and the number of changes that name none."""
    ids, mentions, inserts = BitMap64(), 0, 0
    for batch in link.batches(f"SELECT {ROW} FROM ({changes})", params):
        column = batch.column(0)
        named = column.drop_null() if column.null_count else column
        ids |= id_set(named.to_numpy())
        mentions, inserts = mentions + len(named), inserts + column.null_count
    return ids, mentions, inserts


def _deduplicate(link: Link, changes: str) -> tuple[BitMap64, int]:
    """Of several changes to one row only one stays, as in DuckDB: a DELETE, or the first."""
    dead, mentions, inserts = _ids(link, f"FROM {changes}")
    if mentions > len(dead):
        place = f"row_number() OVER (PARTITION BY {ROW} ORDER BY {ACTION} ASC, rowid ASC)"
        later = f"SELECT rowid FROM {changes} WHERE {ROW} IS NOT NULL QUALIFY {place} > 1"
        link.run(f"DELETE FROM {changes} WHERE rowid IN ({later})")
    return dead, len(dead) + inserts


def _is_small(prepared: Prepared) -> bool:
    """Then its changes can be held in memory, which is quicker than a table that can spill."""
    selections = (each for route in prepared.routes for each in route.chosen.selections)
    return sum(each.rows() for each in selections) <= _HELD_ROWS


def _write(link: Link, changes: str, rows: NewRows, at_most: int) -> None:
    names = list(map(value_name, rows.table.columns))
    born = f"{stored_form(rows.table, changes, names)} WHERE {ACTION} <> 'DELETE'"
    if at_most:
        rows.write(link, born, rows=at_most)


def _returned(
    link: Link, changes: str, statement: Modification, table: Table, params: Named
) -> Rows | None:
    if statement.returning is None:
        return None
    values = ", ".join(f"{value_name(each)} AS {identifier(each.name)}" for each in table.columns)
    select, alias = f"SELECT {statement.returning}\n", identifier(statement.alias)
    query = f"{select}FROM (SELECT {values} FROM {changes}) AS {alias}"
    if statement.verb == "MERGE" and "merge_action" in words_in(select).names:
        # From outside, the action is there by name but not in a star.
        actions = f"(SELECT *, {ACTION} AS merge_action FROM {changes})"
        query = f'SELECT "the result".* FROM {actions}, ({select}FROM (SELECT {values}) AS {alias})'
        query += ' AS "the result"'
    return link.hold(query, used_in(select, params))


@contextmanager
def _copied(session: Session, table: Table, alias: str) -> Iterator[Target]:
    """For a statement that cannot be planned: the whole table, in DuckDB's own hands."""
    if "rowid" in table.columns_by_name:
        raise NotSupportedError(
            'A table with a column "rowid" cannot be changed by a statement that calls a macro or '
            "uses the row as a whole."
        )
    names = identifiers(column.name for column in table.columns)
    whole = f"SELECT {names}, {_OWN_ROW_ID} FROM {full_name(table)}"
    with session.engine.home() as home, home.scratch_table() as rows, home.scratch_table() as ids:
        with session.prepare(whole, None, "", private=True) as prepared:
            home.run(f"CREATE TEMP TABLE {rows} AS {prepared.sql}")
        home.run(
            f"CREATE TEMP TABLE {ids} AS SELECT rowid AS place, {_OWN_ROW_ID} AS id FROM {rows}"
        )
        home.run(f"ALTER TABLE {rows} DROP COLUMN {_OWN_ROW_ID}")
        place = f"{identifier(alias)}.rowid"
        yield Target(
            table, rows, f'(SELECT id FROM {ids} AS "the ids" WHERE "the ids".place = {place})'
        )

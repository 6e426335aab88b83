"""ON CONFLICT. With DO UPDATE, the new rows are staged, and are then the source of a MERGE."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from skipstone.engine.native import Params
from skipstone.errors import IntegrityError, ProgrammingError
from skipstone.model.definitions import Table
from skipstone.model.snapshot import Contents
from skipstone.plan.routing import Route
from skipstone.sql.clauses import without_query
from skipstone.sql.modify import Action, Match, Modification, parse_do_update
from skipstone.sql.parameters import by_name, used_in
from skipstone.sql.parser import parse_script
from skipstone.sql.projection import Projection
from skipstone.sql.quoting import identifier
from skipstone.sql.statements import Insert, OnConflict
from skipstone.statements.modifications import run_modification
from skipstone.statements.session import Outcome, Session
from skipstone.table.contest import Contest
from skipstone.table.merging import UNIQUE
from skipstone.table.scan import Scanner
from skipstone.write.conform import columns_named
from skipstone.write.rows import NewRows

ReadRows = Callable[[Insert, Sequence[Params], str], tuple[NewRows, Sequence[Route], object]]

_SOURCE = '"the new rows"'


def conflict_verb(table: Table, clause: OnConflict | None) -> str | None:
    if clause is None:
        return None
    if table.key is None:
        raise ProgrammingError(f'Table "{table.name}" has no PRIMARY KEY, so no row can conflict.')
    if clause.key and set(columns_named(table, clause.key)) != set(table.key_columns):
        key = ", ".join(column.name for column in table.key_columns)
        raise ProgrammingError(f'ON CONFLICT must name the key of "{table.name}": ({key}).')
    return clause.verb


def insert_or_update(
    session: Session, statement: Insert, params: Params, read: ReadRows
) -> Outcome:
    text, named = by_name(statement.text, params)
    [insert] = parse_script(text)
    assert isinstance(insert, Insert) and insert.on_conflict
    update = parse_do_update(without_query(insert.on_conflict.update, "DO UPDATE"))
    query = replace(insert, returning=None, text="")
    try:
        rows, routes, _ = read(query, [used_in(insert.query or "", named)], "IGNORE")
    except ProgrammingError:
        session.mirrored.check(statement.text, params)
        raise
    table, new = rows.table, rows.staged()
    with session.engine.link() as link:
        if new is not None:
            alone = Contest(session.lake, link, table, Contents(table.id), new)
            if repeated := alone.rivals(UNIQUE, range(0)).lost:
                raise IntegrityError(
                    f'Constraint Error: The key "{alone.key_at(repeated.min())}" comes twice in '
                    "one INSERT, and ON CONFLICT DO UPDATE changes a row once."
                )
        scanner = Scanner(session.lake, link)
        scan = scanner.whole(Projection(table.columns), [new] if new else [])
    merge = _as_merge(insert, table, update, scan)
    outcome = run_modification(session, merge, named, statement.text, params)
    return replace(outcome, routes=[*routes, *outcome.routes])


def _as_merge(insert: Insert, table: Table, update: Action, scan: str) -> Modification:
    """`excluded` is a struct, so that a name alone means the table's column, as it must."""
    names = [identifier(column.name) for column in table.columns]
    keys = {f'"the key {c.id}"': identifier(c.name) for c in table.key_columns}
    items = [f"struct_pack({', '.join(f'{name} := {name}' for name in names)}) AS excluded"]
    items += (f"{name} AS {key}" for key, name in keys.items())
    same = (f"{identifier(insert.alias)}.{name} = {_SOURCE}.{key}" for key, name in keys.items())
    values = tuple(f"{_SOURCE}.excluded.{name}" for name in names)
    return Modification(
        "MERGE", "", insert.table, insert.alias, has_alias=True,
        source=f"(SELECT {', '.join(items)} FROM ({scan})) AS {_SOURCE}",
        condition=" AND ".join(same), using=(),
        actions=(update, Action(Match.SOURCE_ONLY, "INSERT", None, None, values)),
        returning=insert.returning, operation="INSERT",
    )  # fmt: skip

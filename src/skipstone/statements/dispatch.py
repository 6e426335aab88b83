"""Hands each statement to its family's module."""

from collections.abc import Callable, Sequence
from typing import Any

from skipstone.engine.native import Params
from skipstone.errors import ProgrammingError
from skipstone.sql import statements as st
from skipstone.sql.parser import parse_script
from skipstone.statements import (
    drops,
    indexes,
    inserts,
    loading,
    private,
    queries,
    schemas,
    settings,
    storage,
    tables,
    views,
)
from skipstone.statements.session import Outcome, Session

_RUNNERS: dict[type[st.Statement], Callable[[Session, Any, Params], Outcome]] = {
    st.Checkpoint: storage.checkpoint,
    st.CopyFrom: loading.copy_from,
    st.CopyTo: queries.copy_to,
    st.CreateIndex: indexes.create_index,
    st.CreatePrivate: private.create_private,
    st.CreateSchema: schemas.create_schema,
    st.CreateTable: tables.create_table,
    st.CreateView: views.create_view,
    st.Drop: drops.drop,
    st.Explain: queries.explain,
    st.Insert: inserts.insert,
    st.Modify: private.modify,
    st.Optimize: storage.optimize,
    st.Query: queries.query,
    st.RebuildIndex: indexes.rebuild_index,
    st.Set: settings.set_option,
    st.SetVariable: private.set_variable,
    st.ShowFiles: storage.show_files,
    st.ShowIndexes: indexes.show_indexes,
}
_TAKE_PARAMETERS = (
    st.CopyFrom, st.CopyTo, st.CreatePrivate, st.CreateTable, st.Explain, st.Insert, st.Modify,
    st.Query, st.SetVariable,
)  # fmt: skip


def run_script(session: Session, text: str, params: Params) -> Outcome:
    """As in DuckDB, the parameters belong to the last statement."""
    statements = parse_script(text)
    last = statements.pop() if statements else None
    if params and not isinstance(last, _TAKE_PARAMETERS):
        raise ProgrammingError("Parameters were given, but the last statement takes none.")
    for statement in statements:
        if rows := _run(session, statement, None).rows:
            for _ in rows.arrow_reader() if rows.is_streaming else ():
                pass  # an error in a late row must stop the script too
    return _run(session, last, params)


def run_many(session: Session, text: str, runs: Sequence[Params]) -> int:
    """Counts the rows written. An INSERT that reads no table commits once for all runs."""
    match parse_script(text):
        case [st.Insert() as insert] if runs and inserts.can_batch(session, insert):
            return inserts.insert_many(session, insert, runs).rowcount
    return sum(max(0, run_script(session, text, params).rowcount) for params in runs)


def _run(session: Session, statement: st.Statement | None, params: Params) -> Outcome:
    return _RUNNERS[type(statement)](session, statement, params) if statement else Outcome()

"""The list of tables, and each table's page."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from flask import Blueprint, abort, redirect, render_template, request, url_for
from werkzeug import Response

from skipstone.errors import AccessError, ProgrammingError
from skipstone.model.schema.definitions import Column, Table
from skipstone.model.state.layout import Layout
from skipstone.model.state.privileges import Privilege
from skipstone.model.values.sort_keys import key_space
from skipstone.read.visibility import may_see_deleted_values, readable, require
from skipstone.server.console.auth import current_visit
from skipstone.server.console.file_map import map_of
from skipstone.server.console.result_grid import PAGES, records
from skipstone.server.console.worksheet import listed
from skipstone.sql import ast_statements as st
from skipstone.sql.codegen.ddl import full_name
from skipstone.sql.parser.script import parse_script
from skipstone.sql.quoting import literal
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.common import kind_of
from skipstone.statements.dispatch import run_statement

pages = Blueprint("tables", __name__, url_prefix="/tables")

_HISTORY_LINES = 12
_MAX_RUNS = 24


@pages.get("/")
def overview() -> str:
    return render_template("tables.html", tables=current_visit().look(_overview))


@pages.get("/<table_id>")
def page(table_id: str) -> str:
    visit = current_visit()
    facts = visit.look(partial(_facts, table_id=table_id))
    name = full_name(facts["table"])
    return render_template(
        "table.html",
        layouts=records(visit, f"SHOW LAYOUTS FROM {name}"),
        indexes={each["idx_name"]: each for each in records(visit, f"SHOW INDEX ON {name}")},
        history=records(visit, f"SHOW HISTORY FOR {name}", _HISTORY_LINES),
        **facts,
    )


@pages.get("/<table_id>/map")
def bounds(table_id: str) -> str:
    return render_template(
        "parts/map.html", **current_visit().look(partial(_map, table_id=table_id))
    )


@pages.get("/<table_id>/advice")
def advice(table_id: str) -> str:
    visit, proposals, notices = current_visit(), [], list[str]()
    name = full_name(visit.look(partial(_table, table_id=table_id)))
    budget = f" BUDGET {literal(given)}" if (given := request.args.get("budget")) else ""
    try:
        proposals = records(visit, f"ADVISE {name}{budget}", notices=notices)
    except (AccessError, ProgrammingError) as error:
        notices.append(str(error))
    return render_template(
        "parts/advice.html", table_id=table_id, proposals=proposals, notices=notices
    )


@pages.post("/<table_id>/apply")
def apply(table_id: str) -> Response:
    """What it creates counts as the advisor's, which may drop it when nothing uses it."""
    match parse_script(request.form["statement"].replace("\r\n", "\n")):
        case [st.CreateIndex() | st.CreateMaterializedView() as creation]:
            statement: st.Statement = replace(creation, is_advised=True)
        case [st.Drop(kind="INDEX" | "MATERIALIZED VIEW") as drop]:
            statement = drop
        case _:
            abort(400, "The advisor proposes no such statement.")
    with (visit := current_visit()).working():
        run_statement(visit.scope([PAGES]), statement, None)
    return redirect(url_for(".page", table_id=table_id), 303)


def _table(session: TransactionContext, table_id: str) -> Table:
    if not isinstance(table := session.namespace.definitions.by_id.get(table_id), Table):
        abort(404, "There is no such table.")
    if session.privileges:
        # A worksheet may have run BEGIN.
        privileges = session.privileges.at(session.snapshot.version)
        require(privileges, Privilege.SELECT, table, session.snapshot.definitions)
    return table


def _overview(session: TransactionContext) -> list[dict[str, Any]]:
    definitions, found = session.namespace.definitions, []
    for each in readable(session.privileges, listed(session), session.snapshot.definitions):
        facts: dict[str, Any] = {"relation": each, "kind": kind_of(each)}
        if table := definitions.table(each.id):
            table_data = session.snapshot.table_data(table)
            facts |= {"rows": table_data.live_rows, "indexes": len(definitions.indexes(table))}
            facts["bytes"] = sum(cubes.bytes for cubes in table_data.layouts.values())
        found.append(facts)
    return found


def _facts(session: TransactionContext, table_id: str) -> dict[str, Any]:
    table = _table(session, table_id)
    table_data, definitions = session.snapshot.table_data(table), session.namespace.definitions
    runs = {}
    for layout in definitions.layouts(table):
        cubes = [cube for cube in table_data.cubes(layout.id).cubes if cube.rows]
        runs[layout.name] = cubes[-_MAX_RUNS:], max(0, len(cubes) - _MAX_RUNS)
    return {
        "table": table,
        "contents": table_data,
        "runs": runs,
        "views": [
            (view, session.snapshot.table_data(view).own.bytes)
            for view in definitions.views_of(table)
            if view.id in definitions.by_id and not view.index
        ],
    }


def _map(session: TransactionContext, table_id: str) -> dict[str, Any]:
    table, asked = _table(session, table_id), request.args
    layouts = session.namespace.definitions.layouts(table)
    layout = next((each for each in layouts if each.id == asked.get("layout")), layouts[0])
    columns = [
        each for each in table.columns if each.id in layout.column_ids and key_space(each.type)
    ]
    table_data = session.snapshot.table_data(table)
    stored = cubes = [each for each in table_data.cubes(layout.id).cubes if each.files]
    if not may_see_deleted_values(session.privileges):
        cubes = [each for each in stored if not table_data.deleted.count_in(each)]
    facts: dict[str, Any] = {
        "table": table,
        "layouts": layouts,
        "layout": layout,
        "columns": columns,
    }
    facts["hides_runs"] = len(cubes) < len(stored)
    if not (columns and cubes):
        return facts
    usual = _keys_first(layouts, layout, columns)
    by_id = {str(each.id): each for each in columns}
    x, y = by_id.get(asked.get("x", ""), usual[0]), by_id.get(asked.get("y", ""), usual[:2][-1])
    with session.engine.cursor() as cursor:
        drawn = map_of(cursor, list(map(session.lake.manifest, cubes)), x, y)
    return facts | {"x": x, "y": y, "map": drawn}


def _keys_first(layouts: tuple[Layout, ...], layout: Layout, columns: list[Column]) -> list[Column]:
    keys = [key.column_id for each in (layout, *layouts) for key in each.keys]
    return sorted(columns, key=lambda each: [*keys, each.id].index(each.id))

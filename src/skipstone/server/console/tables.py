"""The console's list of tables, and each table's page.

That page has the table's layouts, indexes and history, its *file map* (a plot of each file's min
and max on two columns), and the advisor's proposals, which the user can apply.
"""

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
from skipstone.model.values.sort_keys import sort_key_codec
from skipstone.read.visibility import may_see_deleted_values, readable, require
from skipstone.server.console.auth import current_session
from skipstone.server.console.file_map import draw_file_map
from skipstone.server.console.result_grid import PAGE_SCOPE, query_records
from skipstone.server.console.worksheet import listed_relations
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
    return render_template("tables.html", tables=current_session().inspect(_overview))


@pages.get("/<table_id>")
def page(table_id: str) -> str:
    session = current_session()
    variables = session.inspect(partial(_page_variables, table_id=table_id))
    name = full_name(variables["table"])
    return render_template(
        "table.html",
        layouts=query_records(session, f"SHOW LAYOUTS FROM {name}"),
        indexes={
            each["idx_name"]: each for each in query_records(session, f"SHOW INDEX ON {name}")
        },
        history=query_records(session, f"SHOW HISTORY FOR {name}", _HISTORY_LINES),
        **variables,
    )


@pages.get("/<table_id>/map")
def file_map(table_id: str) -> str:
    return render_template(
        "parts/map.html", **current_session().inspect(partial(_map_variables, table_id=table_id))
    )


@pages.get("/<table_id>/advice")
def advice(table_id: str) -> str:
    session, proposals, notices = current_session(), [], list[str]()
    name = full_name(session.inspect(partial(_table, table_id=table_id)))
    budget = f" BUDGET {literal(given)}" if (given := request.args.get("budget")) else ""
    try:
        proposals = query_records(session, f"ADVISE {name}{budget}", notices=notices)
    except (AccessError, ProgrammingError) as error:
        notices.append(str(error))
    return render_template(
        "parts/advice.html", table_id=table_id, proposals=proposals, notices=notices
    )


@pages.post("/<table_id>/apply")
def apply(table_id: str) -> Response:
    """Run a statement that the advisor has proposed.

    What it creates counts as the advisor's, which may drop it once nothing uses it.
    """
    match parse_script(request.form["statement"].replace("\r\n", "\n")):
        case [st.CreateIndex() | st.CreateMaterializedView() as creation]:
            statement: st.Statement = replace(creation, is_advised=True)
        case [st.Drop(kind="INDEX" | "MATERIALIZED VIEW") as drop]:
            statement = drop
        case _:
            abort(400, "The advisor proposes no such statement.")
    with (session := current_session()).serving():
        run_statement(session.scope([PAGE_SCOPE]), statement, None)
    return redirect(url_for(".page", table_id=table_id), 303)


def _table(context: TransactionContext, table_id: str) -> Table:
    """Return the table with this id, if the user may read it."""
    if not isinstance(table := context.namespace.definitions.by_id.get(table_id), Table):
        abort(404, "There is no such table.")
    if context.privileges:  # None would be the lake's local owner, whom nothing limits
        # The snapshot may be an old one, since the worksheet may have run BEGIN.
        privileges = context.privileges.at(context.snapshot.version)
        require(privileges, Privilege.SELECT, table, context.snapshot.definitions)
    return table


def _overview(context: TransactionContext) -> list[dict[str, Any]]:
    definitions, found = context.namespace.definitions, []
    for each in readable(
        context.privileges, listed_relations(context), context.snapshot.definitions
    ):
        variables: dict[str, Any] = {"relation": each, "kind": kind_of(each)}
        if table := definitions.table(each.id):
            table_data = context.snapshot.table_data(table)
            variables |= {"rows": table_data.live_rows, "indexes": len(definitions.indexes(table))}
            variables["bytes"] = sum(cubes.bytes for cubes in table_data.layouts.values())
        found.append(variables)
    return found


def _page_variables(context: TransactionContext, table_id: str) -> dict[str, Any]:
    """Return the template variables of a table's page that need no SQL."""
    table = _table(context, table_id)
    table_data, definitions = context.snapshot.table_data(table), context.namespace.definitions
    runs = {}
    for layout in definitions.layouts(table):
        cubes = [cube for cube in table_data.cubes(layout.id).cubes if cube.rows]
        runs[layout.name] = cubes[-_MAX_RUNS:], max(0, len(cubes) - _MAX_RUNS)
    return {
        "table": table,
        "table_data": table_data,
        "runs": runs,
        "views": [
            (view, context.snapshot.table_data(view).own_cubes.bytes)
            for view in definitions.views_of(table)
            if view.id in definitions.by_id and not view.index
        ],
    }


def _map_variables(context: TransactionContext, table_id: str) -> dict[str, Any]:
    """Return the template variables of the file map, for the layout and axes in the URL.

    A cube's statistics still reflect its deleted rows, so cubes that have any are shown only to
    admins.
    """
    table, arguments = _table(context, table_id), request.args
    layouts = context.namespace.definitions.layouts(table)
    layout = next((each for each in layouts if each.id == arguments.get("layout")), layouts[0])
    columns = [
        each for each in table.columns if each.id in layout.column_ids and sort_key_codec(each.type)
    ]
    table_data = context.snapshot.table_data(table)
    stored = cubes = [each for each in table_data.cubes(layout.id).cubes if each.files]
    if not may_see_deleted_values(context.privileges):
        cubes = [each for each in stored if not table_data.deleted.count_in(each)]
    variables: dict[str, Any] = {
        "table": table,
        "layouts": layouts,
        "layout": layout,
        "columns": columns,
    }
    variables["hides_runs"] = len(cubes) < len(stored)
    if not (columns and cubes):
        return variables
    default_axes = _keys_first(layouts, layout, columns)
    by_id = {str(each.id): each for each in columns}
    x, y = (
        by_id.get(arguments.get("x", ""), default_axes[0]),
        by_id.get(arguments.get("y", ""), default_axes[:2][-1]),
    )
    with context.engine.cursor() as cursor:
        drawn = draw_file_map(cursor, list(map(context.lake.manifest, cubes)), x, y)
    return variables | {"x": x, "y": y, "map": drawn}


def _keys_first(layouts: tuple[Layout, ...], layout: Layout, columns: list[Column]) -> list[Column]:
    """Return the columns with the sort keys first, this layout's before the others'."""
    keys = [key.column_id for each in (layout, *layouts) for key in each.keys]
    return sorted(columns, key=lambda each: [*keys, each.id].index(each.id))

"""The console's worksheet, the page on which a user types SQL.

It shows the result, and charts of what each scan read and skipped. The session retains the last
result under a *ticket* (an id), so that a download need not run the statement again.
"""

from __future__ import annotations

import time
from collections.abc import Iterator

from flask import Blueprint, Response, abort, render_template, request

from skipstone.common.identifiers import DEFAULT_SCHEMA
from skipstone.model.schema.definitions import Relation, Table
from skipstone.model.state.name_resolution import is_index_table
from skipstone.server.console import result_grid
from skipstone.server.console.auth import current_session
from skipstone.server.console.scan_chart import chart_of
from skipstone.server.results import PendingResult
from skipstone.server.session import never_cancelled
from skipstone.sql.quoting import identifier
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.common import kind_of

pages = Blueprint("worksheet", __name__)

_SHOWN_ROWS = 500
_MAX_CHARTS = 12


@pages.get("/")
def page() -> str:
    return render_template("worksheet.html")


@pages.get("/schemas")
def schemas() -> str:
    return render_template("parts/schemas.html", schemas=current_session().inspect(_schemas))


@pages.post("/run")
def run() -> str:
    """Run the worksheet's SQL. Its result replaces the last one, and is retained for download."""
    session = current_session()
    session.results.drop(session.attachments.pop("ticket", ""))
    with session.serving() as running:
        started = time.perf_counter()
        result = session.backend.sql(
            session.scope([""]), request.form["sql"].replace("\r\n", "\n"), None
        )
        seconds, rows = time.perf_counter() - started, result.rows
        shown: dict[str, object] = {}
        if rows and result.is_text:
            shown["text"] = "\n\n".join(row[-1].rstrip() for row in rows.tuples())
        elif rows and not (result.is_receipt and result.rowcount >= 0):
            shown["grid"] = result_grid.Grid.from_rows(rows, _SHOWN_ROWS)
            pending = session.results.add(PendingResult(rows, None, is_lazy=True, seconds=seconds))
            shown["ticket"] = session.attachments["ticket"] = pending.ticket
        shown["notices"] = map(session.redact, running.notices)
        load_manifest = session.backend.connection_state.lake.manifest
        charts = [
            chart_of(access_path, load_manifest)
            for access_path in result.access_paths[:_MAX_CHARTS]
        ]
    return render_template(
        "parts/result.html", seconds=seconds, rowcount=result.rowcount, charts=charts, **shown
    )


@pages.post("/stop")
def stop() -> str:
    current_session().interrupt()
    return ""


@pages.get("/download/<ticket>.<any(csv, parquet):form>")
def download(ticket: str, form: str) -> Response:
    """Stream all the rows of the worksheet's result. The statement is never run again."""
    session = current_session()
    shown = session.results.get(ticket)
    with session.serving():
        if (rows := shown.rows) is None:
            abort(404)
        reader = (
            result_grid.for_spreadsheets(rows) if form == "csv" else result_grid.for_parquet(rows)
        )
    pending, names = (
        session.results.add(
            PendingResult(None, reader, True, shown.seconds, is_streaming_out=True)
        ),
        rows.names,
    )

    def chunks() -> Iterator[bytes]:
        try:
            batches = session.batches(pending, never_cancelled)
            yield from (
                result_grid.as_csv(names, batches)
                if form == "csv"
                else result_grid.as_parquet(pending.schema, batches)
            )
        finally:
            session.results.drop(pending.ticket)

    kind = "text/csv" if form == "csv" else "application/vnd.apache.parquet"
    headers = {"Content-Disposition": f"attachment; filename=result.{form}"}
    return Response(chunks(), mimetype=kind, headers=headers)


def listed_relations(context: TransactionContext) -> list[Relation]:
    """Return the tables and views that the user sees, by name, without those of indexes."""
    relations = context.namespace.definitions.relations
    return [relations[key] for key in sorted(relations) if not is_index_table(relations[key])]


def _schemas(context: TransactionContext) -> dict[str, list[dict[str, object]]]:
    """Return each schema's tables and views, with their names quoted as they must be typed."""
    with context.engine.cursor() as cursor:
        reserved = cursor.run(
            "SELECT keyword_name FROM duckdb_keywords() WHERE keyword_category <> 'unreserved'"
        )

    def typed(*names: str) -> str:
        return ".".join(
            name
            if name.isascii() and name.isidentifier() and (name.lower(),) not in reserved
            else identifier(name)
            for name in names
        )

    found: dict[str, list[dict[str, object]]] = {
        each.name: [] for _, each in sorted(context.namespace.definitions.schemas.items())
    }
    for each in listed_relations(context):
        columns = each.columns if isinstance(each, Table) else ()
        path = () if each.schema == DEFAULT_SCHEMA else (each.schema,)
        found.setdefault(each.schema, []).append({
            "id": each.id, "name": each.name, "kind": kind_of(each),
            "typed": typed(*path, each.name),
            "columns": [(c.name, c.type.text, typed(c.name)) for c in columns],
        })  # fmt: skip
    return found

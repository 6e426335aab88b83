"""The worksheet: SQL, its result, and what it skipped."""

from __future__ import annotations

import time
from collections.abc import Iterator

from flask import Blueprint, Response, abort, render_template, request

from skipstone.common.identifiers import DEFAULT_SCHEMA
from skipstone.model.schema.definitions import Relation, Table
from skipstone.model.state.name_resolution import is_of_an_index
from skipstone.server.console import result_grid
from skipstone.server.console.auth import current_visit
from skipstone.server.console.scan_chart import picture_of
from skipstone.server.results import PendingResult
from skipstone.server.session import never
from skipstone.sql.quoting import identifier
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.common import kind_of

pages = Blueprint("worksheet", __name__)

_SHOWN_ROWS = 500
_MAX_PICTURES = 12


@pages.get("/")
def page() -> str:
    return render_template("worksheet.html")


@pages.get("/schemas")
def schemas() -> str:
    return render_template("parts/schemas.html", schemas=current_visit().look(_schemas))


@pages.post("/run")
def run() -> str:
    visit = current_visit()
    visit.results.drop(visit.notes.pop("ticket", ""))
    with visit.working() as running:
        started = time.perf_counter()
        outcome = visit.backend.sql(
            visit.scope([""]), request.form["sql"].replace("\r\n", "\n"), None
        )
        seconds, rows = time.perf_counter() - started, outcome.rows
        shown: dict[str, object] = {}
        if rows and outcome.is_text:
            shown["text"] = "\n\n".join(row[-1].rstrip() for row in rows.tuples())
        elif rows and not (outcome.is_receipt and outcome.rowcount >= 0):
            shown["grid"] = result_grid.Grid.of(rows, _SHOWN_ROWS)
            kept = visit.results.add(PendingResult(rows, None, is_lazy=True, seconds=seconds))
            shown["ticket"] = visit.notes["ticket"] = kept.ticket
        shown["notices"] = map(visit.without_place, running.notices)
        load = visit.backend.connection_state.lake.manifest
        pictures = [
            picture_of(access_path, load) for access_path in outcome.access_paths[:_MAX_PICTURES]
        ]
    return render_template(
        "parts/result.html", seconds=seconds, rowcount=outcome.rowcount, pictures=pictures, **shown
    )


@pages.post("/stop")
def stop() -> str:
    current_visit().interrupt()
    return ""


@pages.get("/download/<ticket>.<any(csv, parquet):form>")
def download(ticket: str, form: str) -> Response:
    """All the rows of the worksheet's result. It never runs the statement again."""
    visit = current_visit()
    shown = visit.results.get(ticket)
    with visit.working():
        if (rows := shown.rows) is None:
            abort(404)
        reader = (
            result_grid.for_spreadsheets(rows) if form == "csv" else result_grid.for_parquet(rows)
        )
    kept, names = (
        visit.results.add(PendingResult(None, reader, True, shown.seconds, is_taken=True)),
        rows.names,
    )

    def pieces() -> Iterator[bytes]:
        try:
            batches = visit.batches(kept, never)
            yield from (
                result_grid.as_csv(names, batches)
                if form == "csv"
                else result_grid.as_parquet(kept.schema, batches)
            )
        finally:
            visit.results.drop(kept.ticket)

    kind = "text/csv" if form == "csv" else "application/vnd.apache.parquet"
    headers = {"Content-Disposition": f"attachment; filename=result.{form}"}
    return Response(pieces(), mimetype=kind, headers=headers)


def listed(session: TransactionContext) -> list[Relation]:
    relations = session.namespace.definitions.relations
    return [relations[key] for key in sorted(relations) if not is_of_an_index(relations[key])]


def _schemas(session: TransactionContext) -> dict[str, list[dict[str, object]]]:
    """With the names as they must be typed."""
    with session.engine.cursor() as cursor:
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
        each.name: [] for _, each in sorted(session.namespace.definitions.schemas.items())
    }
    for each in listed(session):
        columns = each.columns if isinstance(each, Table) else ()
        path = () if each.schema == DEFAULT_SCHEMA else (each.schema,)
        found.setdefault(each.schema, []).append({
            "id": each.id, "name": each.name, "kind": kind_of(each),
            "typed": typed(*path, each.name),
            "columns": [(c.name, c.type.text, typed(c.name)) for c in columns],
        })  # fmt: skip
    return found

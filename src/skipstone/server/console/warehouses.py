"""The page of warehouses and usage."""

from __future__ import annotations

from flask import Blueprint, abort, redirect, render_template, request, url_for
from werkzeug import Response

from skipstone.server.console.auth import current_visit
from skipstone.server.console.result_grid import records
from skipstone.sql.quoting import identifier

pages = Blueprint("compute", __name__, url_prefix="/warehouses")

_DAYS = 30
_ACTIONS = {
    "use": "USE WAREHOUSE {}",
    "leave": "RESET warehouse",
    "resume": "ALTER WAREHOUSE {} RESUME",
    "suspend": "ALTER WAREHOUSE {} SUSPEND",
}


@pages.get("/")
def page() -> str:
    visit = current_visit()
    is_admin = visit.look(lambda session: bool(session.privileges and session.privileges.is_admin))
    usage = records(visit, "SHOW USAGE") if is_admin else []
    days = sorted({each["day"] for each in usage})[-_DAYS:]
    return render_template(
        "compute.html",
        is_admin=is_admin,
        warehouses=records(visit, "SHOW WAREHOUSES"),
        usage=[each for each in reversed(usage) if each["day"] in days],
    )


@pages.post("/")
def act() -> Response:
    if (sql := _ACTIONS.get(request.form["action"])) is None:
        abort(400)
    records(current_visit(), sql.format(identifier(request.form["name"])))
    return redirect(url_for(".page"), 303)

"""The console's page of warehouses, the pools of workers. An admin also sees recent usage."""

from __future__ import annotations

from flask import Blueprint, abort, redirect, render_template, request, url_for
from werkzeug import Response

from skipstone.server.console.auth import current_session
from skipstone.server.console.result_grid import query_records
from skipstone.sql.quoting import identifier

pages = Blueprint("warehouses", __name__, url_prefix="/warehouses")

_DAYS = 30
_ACTIONS = {
    "use": "USE WAREHOUSE {}",
    "leave": "RESET warehouse",
    "resume": "ALTER WAREHOUSE {} RESUME",
    "suspend": "ALTER WAREHOUSE {} SUSPEND",
}


@pages.get("/")
def page() -> str:
    session = current_session()
    is_admin = session.inspect(
        lambda context: bool(context.privileges and context.privileges.is_admin)
    )
    usage = query_records(session, "SHOW USAGE") if is_admin else []
    days = sorted({each["day"] for each in usage})[-_DAYS:]
    return render_template(
        "warehouses.html",
        is_admin=is_admin,
        warehouses=query_records(session, "SHOW WAREHOUSES"),
        usage=[each for each in reversed(usage) if each["day"] in days],
    )


@pages.post("/")
def act() -> Response:
    """Use, leave, resume or suspend a warehouse."""
    if (sql := _ACTIONS.get(request.form["action"])) is None:
        abort(400)
    query_records(current_session(), sql.format(identifier(request.form["name"])))
    return redirect(url_for(".page"), 303)

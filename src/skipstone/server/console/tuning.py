"""The console's page of self-tuning: its budget, and what it has done and why."""

from __future__ import annotations

from flask import Blueprint, render_template

from skipstone.catalog.admin import tuning
from skipstone.server.console.auth import current_session
from skipstone.server.console.result_grid import query_records

pages = Blueprint("tuning", __name__, url_prefix="/tuning")


@pages.get("/")
def page() -> str:
    session = current_session()
    if not session.inspect(lambda context: context.privileges and context.privileges.is_admin):
        return render_template("tuning.html", is_admin=False)
    return render_template(
        "tuning.html",
        is_admin=True,
        budget=tuning.budget(session.tenant.lake.catalog.database),
        events=query_records(session, "SHOW TUNING")[::-1],
    )

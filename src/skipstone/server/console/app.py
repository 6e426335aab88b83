"""The Flask application: its routes, its security headers and its error pages.

The pages come from `auth`, `worksheet`, `tables`, `tuning` and `warehouses`. Only the health check
and the metrics are served here, and they need no login.
"""

from __future__ import annotations

from datetime import UTC, datetime

from flask import Flask, Response, render_template, request
from prometheus_client import CONTENT_TYPE_LATEST
from werkzeug.exceptions import HTTPException

from skipstone.errors import AccessError, Error
from skipstone.read.reporting.explain import size_text
from skipstone.server import metrics
from skipstone.server.console import auth, tables, tuning, warehouses, worksheet
from skipstone.server.service import Service

LARGEST_REQUEST = 4 << 20
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'self'; "
    "frame-ancestors 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def make_app(service: Service, is_secure: bool) -> Flask:
    """Return the console's WSGI application. `is_secure` says that it is served over TLS."""
    app = Flask(__name__)
    app.config.update(
        SERVICE=service,
        IS_SECURE=is_secure,
        MAX_CONTENT_LENGTH=LARGEST_REQUEST,
        MAX_FORM_MEMORY_SIZE=LARGEST_REQUEST,
    )
    app.jinja_env.filters.update(size=size_text, number="{:,}".format, utc=_in_utc)
    app.jinja_env.trim_blocks = app.jinja_env.lstrip_blocks = True
    for module in (auth, worksheet, tables, tuning, warehouses):
        app.register_blueprint(module.pages)

    @app.get("/healthz")
    def health() -> Response:
        try:
            service.check_health()
        except Error:
            return Response("unavailable\n", 503, mimetype="text/plain")
        return Response("ok\n", mimetype="text/plain")

    @app.get("/metrics")
    def metrics_page() -> Response:
        return Response(metrics.exposition(service.worker), content_type=CONTENT_TYPE_LATEST)

    app.after_request(_with_headers)
    app.register_error_handler(Error, _error_page)
    app.register_error_handler(HTTPException, _error_page)
    return app


def _in_utc(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M}"


def _with_headers(response: Response) -> Response:
    response.headers.update(_HEADERS)
    if request.endpoint != "static":
        response.cache_control.no_store = True
    return response


def _error_page(error: Exception) -> tuple[str, int]:
    if isinstance(error, HTTPException):
        message, status = error.description, error.code or 500
    else:
        session = auth.session_if_logged_in()
        message = session.redact(str(error)) if session else str(error)
        status = 403 if isinstance(error, AccessError) else 400
    name = "parts/failure.html" if auth.wants_fragment() else "failure.html"
    return render_template(name, message=message), status

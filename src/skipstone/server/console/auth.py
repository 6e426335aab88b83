"""The console's login and logout, and its defence against cross-site request forgery.

Every request that changes something is a POST. It must come from one of the console's own pages, as
the browser attests, and carry a secret that only those pages have.
"""

from __future__ import annotations

import hashlib
import hmac
import secrets
from urllib.parse import urlsplit

from flask import (
    Blueprint,
    abort,
    current_app,
    g,
    make_response,
    redirect,
    render_template,
    request,
    url_for,
)
from werkzeug import Response

from skipstone.common.network import is_loopback
from skipstone.server.service import LoginError, Service
from skipstone.server.session import ServerSession

pages = Blueprint("auth", __name__)

_OPEN_ENDPOINTS = ("health", "metrics_page", "static")
_LARGEST_LOGIN = 64 << 10


def session_if_logged_in() -> ServerSession | None:
    found: ServerSession | None = g.get("session")
    return found


def current_session() -> ServerSession:
    """Return the session of this HTTP request, which `admit` has authenticated."""
    session: ServerSession = g.session
    return session


def wants_fragment() -> bool:
    """Whether the request comes from a page's script, which wants part of a page."""
    return "Skipstone-Part" in request.headers


@pages.before_app_request
def admit() -> Response | None:
    """Authenticate a request before its handler runs, or redirect it to the login page."""
    if "Transfer-Encoding" in request.headers:  # the HTTP server reads a chunk's size without limit
        abort(411)
    if request.endpoint == "auth.log_in":
        request.max_content_length = _LARGEST_LOGIN
    if request.endpoint in _OPEN_ENDPOINTS:
        return None
    # Against DNS rebinding: a site that points its name at this machine would count as the console.
    if not current_app.config["IS_SECURE"] and not is_loopback(
        urlsplit(request.host_url).hostname or ""
    ):
        abort(403, "Without TLS, the console answers only as 127.0.0.1 or localhost.")
    token = request.cookies.get(_cookie_name(), "")
    try:
        g.session = _service().find_session(token)
    except LoginError as error:
        if request.endpoint != "auth.log_in":
            return abort(401, str(error)) if wants_fragment() else redirect(url_for("auth.log_in"))
    if request.method not in ("GET", "HEAD"):
        _check_origin(token)
    g.secret = _csrf_secret(token)
    return None


@pages.route("/login", methods=["GET", "POST"])
def log_in() -> Response:
    login, message = request.form.get("login", "").strip(), ""
    if request.method == "POST":
        try:
            session = _service().log_in(login, request.form.get("password", ""), read_only=False)
        except LoginError as error:
            message = str(error)
        else:
            if earlier := session_if_logged_in():
                earlier.end()
            return _with_cookie(redirect(url_for("worksheet.page"), 303), session.token)
    # Until the login, the cookie only ties the form to this browser.
    token = request.cookies.get(_cookie_name()) or secrets.token_urlsafe()
    g.secret = _csrf_secret(token)
    page = render_template("login.html", login=login, message=message)
    return _with_cookie(make_response(page, 401 if message else 200), token)


@pages.post("/logout")
def log_out() -> Response:
    current_session().end()
    response = _with_cookie(redirect(url_for("auth.log_in"), 303), secrets.token_urlsafe())
    response.headers["Clear-Site-Data"] = '"storage"'
    return response


def _check_origin(token: str) -> None:
    """Refuse the request unless it has the console's own origin and the form's secret.

    SameSite alone is not enough: such a cookie still goes with a request from another port of the
    same host.
    """
    own, headers = request.host_url.rstrip("/"), request.headers
    is_ours = headers.get("Origin", own) == own
    is_ours &= headers.get("Sec-Fetch-Site", "same-origin") == "same-origin"
    has_secret = hmac.compare_digest(
        request.form.get("secret", "").encode(), _csrf_secret(token).encode()
    )
    if not (token and is_ours and has_secret):
        abort(403, "This request did not come from the console's page. Load that again.")


def _csrf_secret(token: str) -> str:
    return hashlib.sha256(f"form {token}".encode()).hexdigest()


def _service() -> Service:
    service: Service = current_app.config["SERVICE"]
    return service


def _cookie_name() -> str:
    """Return the session cookie's name. It has the port, since a host's ports share cookies."""
    prefix = "__Host-" if current_app.config["IS_SECURE"] else ""
    return f"{prefix}skipstone-{request.environ['SERVER_PORT']}"


def _with_cookie(response: Response, token: str) -> Response:
    is_secure = current_app.config["IS_SECURE"]
    response.set_cookie(_cookie_name(), token, secure=is_secure, httponly=True, samesite="Strict")
    return response

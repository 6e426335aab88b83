"""The options that several commands share, and opening a lake with them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import click

from skipstone.cli.output import note
from skipstone.cli.progress import track_progress
from skipstone.client.connection import Connection, connect, is_server
from skipstone.common.formatting import printable
from skipstone.sql.quoting import identifier

Command = TypeVar("Command", bound=Callable[..., None])

_LOCAL_OPTIONS = ("catalog", "key", "cache_dir", "cache_size", "spill_size")
_SERVER_OPTIONS = ("user", "password", "tls_ca")


def _setting(name: str, metavar: str, text: str) -> Callable[[Command], Command]:
    """Return an option that an environment variable can also set, as SKIPSTONE_CACHE_DIR does."""
    variable = f"SKIPSTONE_{name[2:].upper().replace('-', '_')}"
    return click.option(name, metavar=metavar, envvar=variable, show_envvar=True, help=text)


def _with_all(options: Sequence[Callable[[Command], Command]], command: Command) -> Command:
    for option in reversed(options):
        command = option(command)
    return command


def lake_options(command: Command) -> Command:
    """Add the options for resources, the catalog, encryption and the cache."""
    options = (
        click.option("--memory-limit", metavar="SIZE", help="Such as 2GB. Larger sorts spill."),
        click.option("--threads", type=click.IntRange(min=1), help="Default: one for each core."),
        _setting("--catalog", "URL", "Such as postgresql://user@host/database. Needed for S3."),
        _setting("--key", "KEY", "file:PATH or aws-kms:KEY_ID, for an encrypted lake."),
        _setting("--cache-dir", "DIR", "The disk cache. Default: ~/.cache/skipstone."),
        _setting("--cache-size", "SIZE", "The size of that cache. Default: 10GB."),
        _setting("--spill-size", "SIZE", "The local disk that spilling may take."),
    )
    return _with_all(options, command)


warehouse_option = _setting("--warehouse", "NAME", "Run large jobs on this warehouse.")
account_option = _setting("--account", "NAME", "The account to use, if not the default one.")


def login_options(command: Command) -> Command:
    """Add the options that choose an account, and log in to a server."""
    options = (
        account_option,
        _setting("--user", "LOGIN", "For a server at grpc://host:port: user, or account/user."),
        _setting("--password", "TEXT", "Default: a prompt. Others can see an argument."),
        _setting("--tls-ca", "FILE", "The certificates to trust at grpc+tls://host:port."),
    )
    return _with_all(options, command)


@contextmanager
def open_lake(lake: str, warehouse: str | None = None, **options: Any) -> Iterator[Connection]:
    """Yield a connection to a lake or a server, asking for a password if one is needed."""
    # The environment may have settings for folders and for servers. Keep only those that apply.
    source = click.get_current_context().get_parameter_source
    for name in _LOCAL_OPTIONS if is_server(lake) else _SERVER_OPTIONS:
        if source(name) is click.core.ParameterSource.ENVIRONMENT:
            del options[name]
    if is_server(lake) and not options.get("user"):
        raise click.UsageError("A server needs --user.")
    if is_server(lake) and options["password"] is None:
        options["password"] = click.prompt("Password", hide_input=True, err=True)
    is_new = "://" not in lake and not os.path.exists(os.path.expanduser(lake))
    with connect(lake, **options) as db:
        if is_new:
            note(printable(f'Made a new lake at "{lake}".'))
        if warehouse:
            db.sql(f"USE WAREHOUSE {identifier(warehouse)}")
        if not is_server(lake):
            track_progress(db)
        yield db

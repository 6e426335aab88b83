"""Asks the catalogs in PyIceberg's configuration for a table's current metadata file.

These are Iceberg's catalogs, such as a REST service, and not the lake's. Each call has a time
limit, and can be interrupted.
"""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from skipstone.errors import Error, OperationalError, require
from skipstone.interop.external.listing import read_file
from skipstone.store.backend.external_files import ExternalFiles
from skipstone.store.forks import OwningProcess
from skipstone.store.interrupts import check_interrupt

T = TypeVar("T")

_DEFAULT_TIMEOUT = 30
_POLL_SECONDS = 0.05


class _Opened(NamedTuple):
    catalog: Any
    timeout: float


class Catalogs:
    """The catalogs that one connection has opened. Their settings stay out of the lake."""

    def __init__(self, external_files: ExternalFiles) -> None:
        self._external_files = external_files
        self._open: dict[str, _Opened] = {}
        weakref.finalize(self, OwningProcess().run, _close, self._open)

    def metadata_location(self, name: str, identifier: str) -> str:
        """Return the metadata file of the table `identifier`, in the catalog `name`."""
        require("iceberg")
        try:
            catalog, timeout = self._open.get(name) or self._open.setdefault(name, self._load(name))
            table = _within(timeout, partial(catalog.load_table, identifier))
            location: str | None = table.metadata_location
        except Error:
            raise
        except Exception as error:
            if failed := self._open.pop(name, None):  # its settings may have been corrected
                failed.catalog.close()
            cause = _cause(error)
        else:
            if location:
                return location
            cause = "it names no metadata file"
        raise OperationalError(f'Cannot get "{identifier}" from the catalog "{name}": {cause}.')

    def _load(self, name: str) -> _Opened:
        from pyiceberg.catalog import list_catalogs
        from pyiceberg.utils.config import Config

        from skipstone.interop.iceberg_io import CatalogFiles

        config = Config()  # PyIceberg's own copy dates from its import
        if name.lower() not in (known := {*config.get_known_catalogs(), *list_catalogs()}):
            raise OperationalError(
                f'PyIceberg\'s configuration has no catalog "{name}". Define it in .pyiceberg.yaml '
                "or in PYICEBERG_CATALOG__ variables. "
                f"It has: {', '.join(sorted(known)) or 'none'}."
            )
        settings = {**(config.get_catalog_config(name) or {}), "init_catalog_tables": "false"}
        settings |= CatalogFiles.settings(partial(read_file, self._external_files))
        timeout = _timeout(name, settings.get("timeout", _DEFAULT_TIMEOUT))
        return _Opened(_within(timeout, partial(_catalog, name, settings, timeout)), timeout)


def _timeout(name: str, given: Any) -> float:
    with suppress(TypeError, ValueError):
        if 0 < (seconds := float(given)) < math.inf:
            return seconds
    raise OperationalError(
        f'The timeout of the catalog "{name}" must be a number of seconds above 0.'
    )


def _catalog(name: str, settings: dict[str, Any], timeout: float) -> Any:
    """Open a catalog. A REST catalog also times its requests out, so that none piles up."""
    from pyiceberg.catalog import load_catalog
    from pyiceberg.catalog.rest import RestCatalog

    class TimedRestCatalog(RestCatalog):  # type: ignore[misc]
        def _config_headers(self, session: Any) -> None:  # each session's first step
            super()._config_headers(session)
            session.request = partial(session.request, timeout=timeout)

    is_http = str(settings.get("uri")).startswith("http")
    kind = settings.get("py-catalog-impl") or settings.get("type") or ("rest" if is_http else None)
    return (TimedRestCatalog if str(kind).lower() == "rest" else load_catalog)(name, **settings)


def _within(seconds: float, call: Callable[[], T]) -> T:
    """Return the call's result. At the deadline or an interruption, raise and abandon it.

    PyIceberg sets no time limit, and has no way to cancel a call.
    """
    result, deadline = Future[T](), time.monotonic() + seconds

    def run() -> None:
        try:
            result.set_result(call())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()  # a pool would join it at the exit
    while not wait([result], _POLL_SECONDS).done:
        check_interrupt()
        if time.monotonic() > deadline:
            raise TimeoutError
    return result.result()


def _close(catalogs: dict[str, _Opened]) -> None:
    for catalog, _ in catalogs.values():
        catalog.close()


def _cause(error: Exception) -> str:
    """Describe the kind of a failure. Its own message may quote a password or a token."""
    from pyiceberg import exceptions
    from requests import Timeout

    if isinstance(error, TimeoutError | Timeout):
        return "it did not answer within its timeout, which PyIceberg's configuration may raise"
    if isinstance(error, exceptions.NoSuchTableError | exceptions.NoSuchNamespaceError):
        return "it has no such table"
    if isinstance(error, exceptions.NoSuchIdentifierError):
        return "a table's name has the form 'namespace.table'"
    if isinstance(error, ImportError | exceptions.NotInstalledError):
        return str(error)
    response = getattr(error, "response", None)
    code = response.get("Error", {}).get("Code") if isinstance(response, dict) else None  # of AWS
    return (
        f"{code or type(error).__name__}. Check the table's name, and the catalog's address and "
        "credentials in PyIceberg's configuration"
    )

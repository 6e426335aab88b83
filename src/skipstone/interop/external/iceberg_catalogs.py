"""Asks the catalogs in PyIceberg's configuration for a table's current metadata file."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

from skipstone.errors import Error, OperationalError, require
from skipstone.interop.external.listing import read_file
from skipstone.store.forks import Owner
from skipstone.store.outside import Outside


class Catalogs:
    """The catalogs that one connection has opened. Their settings stay out of the lake."""

    def __init__(self, outside: Outside) -> None:
        self._outside = outside
        self._open: dict[str, Any] = {}
        weakref.finalize(self, Owner().run, _close, self._open)

    def metadata_location(self, name: str, identifier: str) -> str:
        require("iceberg")
        try:
            catalog = self._open.get(name) or self._open.setdefault(name, self._load(name))
            location: str | None = catalog.load_table(identifier).metadata_location
        except Error:
            raise
        except Exception as error:
            if failed := self._open.pop(name, None):  # its settings may have been corrected
                failed.close()
            cause = _cause(error)
        else:
            if location:
                return location
            cause = "it names no metadata file"
        raise OperationalError(f'Cannot get "{identifier}" from the catalog "{name}": {cause}.')

    def _load(self, name: str) -> Any:
        from pyiceberg.catalog import list_catalogs, load_catalog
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
        files = CatalogFiles.settings(partial(read_file, self._outside))
        return load_catalog(name, **settings | files)


def _close(catalogs: dict[str, Any]) -> None:
    for catalog in catalogs.values():
        catalog.close()


def _cause(error: Exception) -> str:
    """The kind of a failure. Its message may quote a password, a token or a signed request."""
    from pyiceberg import exceptions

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

"""DuckDB databases that are attached for reading, hidden from SQL that lists the catalog."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from weakref import WeakMethod, WeakValueDictionary, finalize

import duckdb

from skipstone.common.identifiers import REGISTERED_PREFIX, new_id
from skipstone.engine import private_api
from skipstone.engine.error_translation import translated
from skipstone.errors import InterfaceError
from skipstone.sql.quoting import identifier, literal
from skipstone.store.forks import OwningProcess


class AttachedDatabase:
    """A database that SQL on any cursor can read by `name`, while this object lives.

    The name has the prefix of registered data, which a remote user's SQL may not mention.

    Attributes:
        nbytes: The most memory that DuckDB can fill with it.
    """

    def __init__(self, nbytes: int) -> None:
        self.name, self.nbytes = identifier(f"{REGISTERED_PREFIX}cache_{new_id()}"), nbytes


class Attachments:
    """The files that are attached to one DuckDB. They do not keep it alive.

    Args:
        open_cursor: A bound method that opens a cursor on it.
    """

    def __init__(self, open_cursor: Callable[[], private_api.Cursor]) -> None:
        self.id = new_id()
        self._open_cursor = WeakMethod(open_cursor)
        self._by_path: WeakValueDictionary[str, AttachedDatabase] = WeakValueDictionary()
        self._process, self._lock = OwningProcess(), threading.Lock()

    def attach(self, path: str, nbytes: int) -> AttachedDatabase:
        """Return the file as an attached database. DuckDB would not attach one path twice."""
        with self._lock:
            if (database := self._by_path.get(path)) is None:
                database = self._by_path[path] = self._attach(path, "READ_ONLY", nbytes)
            return database

    def from_query(self, table: str, query: str) -> AttachedDatabase:
        """Return a new database in memory, with one table of the query's rows."""
        database = self._attach(":memory:", "READ_WRITE", 0)
        with translated:
            self._run(f"CREATE TABLE {database.name}.{table} AS {query}")
        return database

    def _attach(self, path: str, mode: str, nbytes: int) -> AttachedDatabase:
        database = AttachedDatabase(nbytes)
        options = f"TYPE duckdb, {mode}, HIDDEN true"
        with translated:
            self._run(f"ATTACH {literal(path)} AS {database.name} ({options})")
        finalize(database, self._process.run, self._detach, database.name).atexit = False
        return database

    def _detach(self, name: str) -> None:
        with suppress(duckdb.Error, InterfaceError):
            self._run(f"DETACH {name}")

    def _run(self, statement: str) -> None:
        """Run a statement on a new cursor, since a rollback on a query's own would undo it."""
        if (open_cursor := self._open_cursor()) is None:
            raise InterfaceError("The connection is closed.")
        open_cursor().execute(statement)

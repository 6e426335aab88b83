"""The interface between a `Connection` and its lake, which may be local or behind a server.

Most calls run in a *scope*: the state of one thread or cursor, which has at most one transaction
open.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol, TypeVar

from skipstone.common.identifiers import Name
from skipstone.interop.load.options import FileOptions
from skipstone.sql.lexer.parameters import Params
from skipstone.statements.results import StatementResult


class TransactionScopeProtocol(Protocol):
    """The transaction state of one thread or cursor.

    Attributes:
        thread: The thread that began the open transaction.
    """

    thread: threading.Thread | None

    @property
    def is_open(self) -> bool: ...

    def end_if_open(self, commits: bool) -> None: ...


S = TypeVar("S", bound=TransactionScopeProtocol)


class Backend(Protocol[S]):
    """Carries out the calls of a `Connection`, which has already checked their arguments.

    A method means what the `Connection` method of the same name does. Its `scope` says in which
    transaction the call runs.
    """

    def new_scope(self, outer: Callable[[], S] | None) -> S:
        """Return a new scope.

        Args:
            outer: For a cursor, returns the calling thread's scope, whose transaction the cursor
                uses while it has none of its own. None for a thread's scope.
        """

    def open_scopes(self) -> Collection[S]:
        """Return the scopes that have a transaction open."""

    def check_open(self) -> None:
        """Raise InterfaceError if the connection is closed."""

    def version(self, scope: S) -> int: ...

    def sql(self, scope: S, text: str, params: Params) -> StatementResult: ...

    def sql_many(self, scope: S, text: str, runs: Sequence[Params]) -> int:
        """Run the text once for each set of parameters, and return the number of rows written."""

    def write(
        self, scope: S, table: Name, data: object, mode: str, add_columns: bool
    ) -> StatementResult: ...

    def load(
        self, scope: S, table: Name, paths: list[str], options: FileOptions
    ) -> StatementResult: ...

    def register(self, name: str, data: object) -> None: ...

    def compact(
        self,
        scope: S,
        database: str | None,
        table: Name | None,
        partition: Mapping[str, object],
        strategy: str,
    ) -> int: ...

    def check(self, repair: bool) -> list[str]: ...

    def interrupt(self) -> None:
        """Stop the results that are being read. The `Connection` stops running calls itself."""

    def progress(self) -> float | None: ...

    def release(self) -> None:
        """Do the part of `close` that is safe in the garbage collector and at exit."""

    def close(self) -> None: ...

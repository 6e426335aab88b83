"""What a connection needs of its lake, whether that is open in this process or behind a server."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol, TypeVar

from skipstone.common.identifiers import Name
from skipstone.engine.private_api import Params
from skipstone.interop.load.options import FileOptions
from skipstone.statements.results import StatementResult


class TransactionScopeProtocol(Protocol):
    """A thread or a cursor. `thread` is the one that began its transaction."""

    thread: threading.Thread | None

    @property
    def is_open(self) -> bool: ...

    def end_if_open(self, commits: bool) -> None: ...


S = TypeVar("S", bound=TransactionScopeProtocol)


class Backend(Protocol[S]):
    """The methods mean what those of a Connection do, whose arguments have been checked."""

    def new_scope(self, outer: Callable[[], S] | None) -> S:
        """With no transaction of its own, it works in that of the `outer` one."""

    def open_scopes(self) -> Collection[S]: ...

    def check_open(self) -> None: ...

    def version(self, scope: S) -> int: ...

    def sql(self, scope: S, text: str, params: Params) -> StatementResult: ...

    def sql_many(self, scope: S, text: str, runs: Sequence[Params]) -> int: ...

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

    def check(self) -> list[str]: ...

    def interrupt(self) -> None:
        """Stop the results that are being read. The calls that are running stop themselves."""

    def progress(self) -> float | None: ...

    def release(self) -> None:
        """The part of `close` that the collector may call, and the program's exit."""

    def close(self) -> None: ...

"""The two dialects that SQLAlchemy loads: for `skipstone://`, and for `skipstone+grpc://`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast
from weakref import WeakSet

from sqlalchemy import URL, Index, Sequence, util
from sqlalchemy.dialects.postgresql.base import PGIdentifierPreparer
from sqlalchemy.engine.default import DefaultExecutionContext
from sqlalchemy.exc import ArgumentError
from sqlalchemy.sql.compiler import InsertmanyvaluesSentinelOpts

import skipstone
from skipstone.common.identifiers import CATALOG
from skipstone.common.network import is_loopback
from skipstone.dialect import types
from skipstone.dialect.compilers import DDLCompiler, StatementCompiler
from skipstone.dialect.reflection import ReflectingDialect

_AUTOCOMMIT, _SNAPSHOT = "AUTOCOMMIT", "REPEATABLE READ"
_DEFAULT_PORT = 8815
_CONVERSIONS: dict[str, Callable[[str], object]] = {"read_only": util.asbool, "threads": int}


class _Preparer(PGIdentifierPreparer):
    # DuckDB's keywords that cannot name a column, beyond those of PostgreSQL.
    reserved_words = PGIdentifierPreparer.reserved_words | {
        *("anti", "asof", "at", "by", "collation", "columns", "concurrently", "describe"),
        *("generated", "glob", "lambda", "lateral", "map", "pivot", "pivot_longer", "pivot_wider"),
        *("positional", "qualify", "semi", "show", "struct", "summarize", "tablesample"),
        *("try_cast", "tuple", "unpack", "unpivot"),
    }


class _ExecutionContext(DefaultExecutionContext):
    def fire_sequence(self, seq: Sequence, type_: Any) -> Any:
        return self.root_connection.scalar(seq.next_value().select())

    def post_exec(self) -> None:
        # As in DuckDB, a write returns its count as a row, which SQLAlchemy does not expect.
        if self.is_crud and not getattr(self.compiled, "effective_returning", None):
            cast(skipstone.Cursor, self.cursor).description = None


class LocalDialect(ReflectingDialect):
    """The dialect for a lake in this process, as in `skipstone:///lake?read_only=true`.

    The URL's query has the options of `skipstone.connect`. As in a `file:` URL, the host may be
    `localhost`, for the tools that want one.
    """

    name = "skipstone"
    driver = "local"

    statement_compiler = StatementCompiler
    ddl_compiler = DDLCompiler
    type_compiler_cls = types.TypeCompiler
    preparer = _Preparer
    execution_ctx_cls = _ExecutionContext
    colspecs = types.COLSPECS
    construct_arguments = [(Index, {"using": None, "include": None})]  # noqa: RUF012

    supports_statement_cache = True
    max_identifier_length = 255
    div_is_floordiv = False
    supports_native_boolean = supports_native_decimal = supports_native_uuid = True
    returns_native_bytes = True
    supports_comments = True
    supports_sequences = sequences_optional = supports_identity_columns = True
    supports_default_values = supports_default_metavalue = supports_multivalues_insert = True
    supports_empty_insert = postfetch_lastrowid = False
    insert_returning = update_returning = delete_returning = True
    update_returning_multifrom = delete_returning_multifrom = True
    # Only for RETURNING. Other bulk inserts go to `executemany`, which converts the rows in Arrow.
    use_insertmanyvalues = True
    insertmanyvalues_implicit_sentinel = InsertmanyvaluesSentinelOpts.ANY_AUTOINCREMENT

    _backslash_escapes = False  # PostgreSQL's compiler reads this

    def __init__(
        self, json_serializer: Any = None, json_deserializer: Any = None, **options: Any
    ) -> None:
        super().__init__(**options)
        self._json_serializer, self._json_deserializer = json_serializer, json_deserializer
        self._autocommitting: WeakSet[Any] = WeakSet()

    @classmethod
    def import_dbapi(cls) -> Any:
        return skipstone

    def create_connect_args(self, url: URL) -> tuple[list[str], dict[str, Any]]:
        is_local = url.host in (None, "localhost") and not (url.username or url.port)
        if not is_local or not url.database or url.database == ":memory:":
            raise ArgumentError(
                "Name a lake as skipstone:///relative/path or skipstone:////absolute/path, or a "
                "server as skipstone+grpc://user:password@host:port."
            )
        return [url.database], _options(url)

    def connect(self, *arguments: Any, **options: Any) -> Any:
        connection = skipstone.connect(*arguments, **options)
        connection._share_transactions()  # an application may pass it from thread to thread
        return connection

    def do_begin(self, dbapi_connection: Any) -> None:
        if not self.detect_autocommit_setting(dbapi_connection):
            dbapi_connection.sql("BEGIN")

    def get_isolation_level_values(self, dbapi_conn: Any) -> Any:
        return [_SNAPSHOT, _AUTOCOMMIT]

    def get_isolation_level(self, dbapi_connection: Any) -> Any:
        return _SNAPSHOT

    def set_isolation_level(self, dbapi_connection: Any, level: str) -> None:
        if level == _AUTOCOMMIT:
            self._autocommitting.add(dbapi_connection)
        else:
            self._autocommitting.discard(dbapi_connection)

    def detect_autocommit_setting(self, dbapi_conn: Any) -> bool:
        return getattr(dbapi_conn, "dbapi_connection", dbapi_conn) in self._autocommitting

    def is_disconnect(self, e: Any, connection: Any, cursor: Any) -> bool:
        return isinstance(e, skipstone.InterfaceError) and "connection is closed" in str(e)

    def _get_server_version_info(self, connection: Any) -> tuple[int, ...]:
        return tuple(map(int, skipstone.__version__.split(".")[:3]))


class ServerDialect(LocalDialect):
    """The dialect for a server, as in `skipstone+grpc://user:password@host:port`.

    It uses TLS, unless the host is this machine and no `tls_ca` is given.
    """

    driver = "grpc"
    supports_statement_cache = True  # SQLAlchemy asks each class

    def create_connect_args(self, url: URL) -> tuple[list[str], dict[str, Any]]:
        if not url.host or url.database not in (None, "", CATALOG):
            raise ArgumentError("Name a server as skipstone+grpc://user:password@host:port.")
        options = {"user": url.username, "password": url.password} | _options(url)
        scheme = "grpc" if is_loopback(url.host) and "tls_ca" not in options else "grpc+tls"
        host = f"[{url.host}]" if ":" in url.host else url.host
        return [f"{scheme}://{host}:{url.port or _DEFAULT_PORT}"], options


def _options(url: URL) -> dict[str, Any]:
    """Return the options of `skipstone.connect` that are in the URL's query."""
    return {
        name: _CONVERSIONS.get(name, str)(values[-1])
        for name, values in url.normalized_query.items()
    }

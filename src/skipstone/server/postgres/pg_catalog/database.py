"""The DuckDB in which one connection's queries of `pg_catalog` run."""

from __future__ import annotations

import re
from functools import cached_property
from importlib import resources
from itertools import groupby

import pyarrow as pa

from skipstone import __version__
from skipstone.common.identifiers import DEFAULT_SCHEMA, fold_case
from skipstone.engine.cursor import EngineCursor
from skipstone.engine.engine import Engine
from skipstone.engine.results import Rows
from skipstone.server.description import Signature
from skipstone.server.postgres.pg_catalog import dialect
from skipstone.server.postgres.pg_catalog.contents import CatalogContents
from skipstone.server.postgres.settings import VERSION, Settings
from skipstone.server.postgres.values.pg_types import with_oids
from skipstone.server.session import ServerSession
from skipstone.sql.lexer.parameters import Params
from skipstone.sql.parser.parser import split_with_offsets
from skipstone.statements.auth.function_allowlist import check_allowed
from skipstone.statements.context.transaction_context import TransactionContext

_MEMORY_BYTES = 256 << 20
# A remote user may not name DuckDB's own of these, which those of `schema.sql` hide.
_OWN_NAMES = re.compile(
    r"(?i)(?<![.\w\"`'])(current_setting|pg_get_viewdef|pg_settings|pg_views)\b"
)


class CatalogDatabase:
    """One connection's `pg_catalog`. It is made at the first query, and follows the definitions.

    Call its methods within a request, with the context in which a statement would run.
    """

    def __init__(self, session: ServerSession, settings: Settings) -> None:
        self._memory_bytes = min(_MEMORY_BYTES, session.limits.query_memory)
        self._settings = settings
        self._facts: dict[tuple[str, str], str] = {}
        self._filled: list[str] = []
        self._source: object = None

    def answers(self, context: TransactionContext, text: str) -> bool:
        """Whether a query is about the catalog, and reads nothing else."""
        namespace, names = context.namespace, list(dialect.sources(text))
        is_of_lake = any(
            namespace.is_temporary(name)
            or namespace.find(name)
            or (fold_case(name[0]) == "information_schema" and not name[-1].startswith("_pg_"))
            for name in names
        )
        return not is_of_lake and dialect.is_catalog_query(text)

    def parameters(self, context: TransactionContext) -> dict[str, str]:
        """Return all that SHOW can name."""
        path = ", ".join(context.namespace.search_path or [DEFAULT_SCHEMA])
        zone = context.engine.expr_settings.timezone
        return self._settings.values | {"timezone": zone, "search_path": path}

    def signature(self, context: TransactionContext, text: str) -> Signature:
        with self._engine.cursor() as cursor:
            columns, types = cursor.signature(self._translated(context, text))
        columns = columns and [(name, with_oids(type_)) for name, type_ in columns]
        return Signature(columns, {name: with_oids(type_) for name, type_ in types.items()})

    def query(self, context: TransactionContext, text: str, params: Params) -> Rows:
        sql, parameters = self._translated(context, text), self.parameters(context)
        with self._engine.cursor() as cursor:
            if self._source != (source := (context.namespace, context.privileges, parameters)):
                self._source = None
                self._fill(cursor, CatalogContents(context), parameters)
                self._source = source
            return cursor.materialize(sql, params)

    def _translated(self, context: TransactionContext, text: str) -> str:
        check_allowed(context.engine, _OWN_NAMES.sub("own", sql := dialect.translated(text)))
        if any(each in sql for each in dialect.VECTORS):
            with self._engine.cursor() as cursor:
                columns = cursor.signature(sql)[0] or ()
            vectors = [
                name for name, type_ in columns if name in dialect.VECTORS and type_.children
            ]
            texts = ", ".join(f"array_to_string({each}, ' ') AS {each}" for each in vectors)
            return f"SELECT * REPLACE ({texts}) FROM ({sql})" if texts else sql
        return sql

    @cached_property
    def _engine(self) -> Engine:
        engine, facts = Engine("", self._memory_bytes, threads=1), self._facts

        def fact(kind: str | None, key: str | None) -> str | None:
            if kind in ("regclass", "regtype") and key:  # a name as it is written in SQL
                key = fold_case(key.replace('"', ""))
            return facts.get((kind or "", key if key is not None else "\0"))

        engine.create_function(
            "fact", fact, ["VARCHAR", "VARCHAR"], "VARCHAR", null_handling="special"
        )
        with engine.cursor() as cursor:
            script = resources.files(__package__).joinpath("schema.sql").read_text()
            for statement, _ in split_with_offsets(script):
                cursor.run(statement)
        engine.enter_sandbox([])
        return engine

    def _fill(
        self, cursor: EngineCursor, contents: CatalogContents, parameters: dict[str, str]
    ) -> None:
        contents.rows["pg_settings"] = [{"name": n, "setting": v} for n, v in parameters.items()]
        self._facts.clear()
        self._facts |= contents.facts | {("setting", n): v for n, v in parameters.items()}
        self._facts["version", ""] = f"PostgreSQL {VERSION} (Skipstone {__version__})"
        self._facts["process_id", ""] = str(self._settings.process_id)
        for table in self._filled:
            cursor.run(f"DELETE FROM {table}")
        self._filled = list(contents.rows)
        for table, rows in contents.rows.items():
            # Rows that lack a column get its default, and so go in by themselves.
            for _, alike in groupby(sorted(rows, key=list), key=list):
                data = cursor.register(pa.Table.from_pylist(list(alike)))
                cursor.run(f"INSERT INTO {table} BY NAME FROM {data.name}")

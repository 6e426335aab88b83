"""What exists in a lake, as SQLAlchemy's inspector asks for it.

Names and columns come from `information_schema`, and the rest from parsing `SHOW CREATE`. A table
is looked up before it is named in a statement, since an error would end the transaction.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from sqlalchemy import Connection
from sqlalchemy.engine import reflection
from sqlalchemy.engine.default import DefaultDialect
from sqlalchemy.exc import NoSuchTableError

from skipstone.common.identifiers import fold_case
from skipstone.dialect.types import reflected_type
from skipstone.model.schema.constraints import ConstraintKind
from skipstone.sql import ast_statements as st
from skipstone.sql.lexer.text_edits import with_replacements
from skipstone.sql.lexer.tokenizer import tokenize
from skipstone.sql.parser.script import parse_script
from skipstone.sql.quoting import identifier

_TABLE, _VIEW, _MATERIALIZED = "TABLE", "VIEW", "MATERIALIZED VIEW"
_RELATIONS = """
    SELECT table_catalog, table_schema, table_name,
        if(table_type = 'VIEW', 'VIEW', 'TABLE'), table_comment
    FROM information_schema.tables
    WHERE (table_catalog = current_database() AND lower(table_schema) = lower($schema))
        OR (table_catalog = 'temp' AND $with_temporary)
    ORDER BY table_catalog = 'temp', table_name"""
_COLUMNS = """
    SELECT column_name, data_type, is_nullable = 'YES', column_default, column_comment
    FROM information_schema.columns WHERE table_catalog = ? AND table_schema = ? AND table_name = ?
    ORDER BY ordinal_position"""


class _Relation(NamedTuple):
    """A table or a view."""

    catalog: str
    schema: str
    name: str
    kind: str
    comment: str | None

    @property
    def is_temporary(self) -> bool:
        return self.catalog == "temp"


class ReflectingDialect(DefaultDialect):
    """The methods of a dialect that describe a database. Names match in any letter case."""

    def _get_default_schema_name(self, connection: Connection) -> str:
        return str(connection.exec_driver_sql("SELECT current_schema()").scalar())

    @reflection.cache
    def get_schema_names(self, connection: Connection, **_: Any) -> list[str]:
        query = """SELECT schema_name FROM information_schema.schemata
            WHERE catalog_name = current_database() ORDER BY 1"""
        return list(connection.exec_driver_sql(query).scalars())

    def has_schema(self, connection: Connection, schema_name: str, **kw: Any) -> bool:
        return fold_case(schema_name) in map(fold_case, self.get_schema_names(connection, **kw))

    @reflection.cache
    def get_sequence_names(
        self, connection: Connection, schema: str | None = None, **_: Any
    ) -> list[str]:
        query = (
            "SELECT sequencename FROM pg_sequences WHERE lower(schemaname) = lower(?) ORDER BY 1"
        )
        found = connection.exec_driver_sql(query, (schema or self.default_schema_name,))
        return list(found.scalars())

    def has_sequence(
        self, connection: Connection, sequence_name: str, schema: str | None = None, **kw: Any
    ) -> bool:
        names = self.get_sequence_names(connection, schema, **kw)
        return fold_case(sequence_name) in map(fold_case, names)

    def has_table(
        self, connection: Connection, table_name: str, schema: str | None = None, **kw: Any
    ) -> bool:
        self._ensure_has_table_connection(connection)
        return self._find(connection, table_name, schema, kw) is not None

    def get_table_names(self, connection: Connection, schema: Any = None, **kw: Any) -> list[str]:
        return self._names(connection, schema, _TABLE, False, kw)

    def get_view_names(self, connection: Connection, schema: Any = None, **kw: Any) -> list[str]:
        return self._names(connection, schema, _VIEW, False, kw)

    def get_materialized_view_names(
        self, connection: Connection, schema: Any = None, **kw: Any
    ) -> list[str]:
        return self._names(connection, schema, _MATERIALIZED, False, kw)

    def get_temp_table_names(
        self, connection: Connection, schema: Any = None, **kw: Any
    ) -> list[str]:
        return self._names(connection, None, _TABLE, True, kw)

    def get_temp_view_names(
        self, connection: Connection, schema: Any = None, **kw: Any
    ) -> list[str]:
        return self._names(connection, None, _VIEW, True, kw)

    def get_view_definition(
        self, connection: Connection, view_name: str, schema: str | None = None, **kw: Any
    ) -> str:
        for each in self._definition(connection, view_name, schema, kw):
            if isinstance(each, st.CreateView | st.CreateMaterializedView):
                return each.query
        raise NoSuchTableError(view_name)

    def get_table_comment(
        self, connection: Connection, table_name: str, schema: str | None = None, **kw: Any
    ) -> Any:
        return {"text": self._get(connection, table_name, schema, kw).comment}

    def get_columns(
        self, connection: Connection, table_name: str, schema: str | None = None, **kw: Any
    ) -> list[Any]:
        relation = self._get(connection, table_name, schema, kw)
        table = self._create_table(connection, table_name, schema, kw)
        specs = {each.name: each for each in table.columns} if table else {}
        columns = []
        for name, type_, nullable, default, comment in connection.exec_driver_sql(
            _COLUMNS, relation[:3]
        ):
            column = {"name": name, "type": reflected_type(type_), "nullable": nullable}
            column |= {"default": default, "comment": comment, "autoincrement": False}
            if (spec := specs.get(name)) and spec.identity:
                column |= {"default": None, "autoincrement": True, "identity": _identity(spec)}
            elif spec and spec.generated:
                column |= {"default": None, "computed": {"sqltext": self._unquoted(spec.generated)}}
            elif default and default.startswith("nextval("):
                column["autoincrement"] = True
            columns.append(column)
        return columns

    def get_pk_constraint(
        self, connection: Connection, table_name: str, schema: str | None = None, **kw: Any
    ) -> Any:
        table = self._create_table(connection, table_name, schema, kw)
        return {"name": None, "constrained_columns": [*table.options.primary_key] if table else []}

    def get_foreign_keys(
        self, connection: Connection, table_name: str, schema: str | None = None, **kw: Any
    ) -> list[Any]:
        keys: list[Any] = []
        for each in self._constraints(
            connection, table_name, schema, ConstraintKind.FOREIGN_KEY, kw
        ):
            parent_schema, parent = each.parent
            is_implied = parent_schema == self.default_schema_name != schema
            keys.append({
                "name": each.name, "constrained_columns": [*each.columns], "options": {},
                "referred_schema": None if is_implied else parent_schema, "referred_table": parent,
                "referred_columns": [*each.parent_columns],
            })  # fmt: skip
        return keys

    def get_unique_constraints(
        self, connection: Connection, table_name: str, schema: str | None = None, **kw: Any
    ) -> list[Any]:
        found = self._constraints(connection, table_name, schema, ConstraintKind.UNIQUE, kw)
        return [{"name": each.name, "column_names": [*each.columns]} for each in found]

    def get_check_constraints(
        self, connection: Connection, table_name: str, schema: str | None = None, **kw: Any
    ) -> list[Any]:
        found = self._constraints(connection, table_name, schema, ConstraintKind.CHECK, kw)
        return [{"name": each.name, "sqltext": self._unquoted(each.condition)} for each in found]

    def get_indexes(
        self, connection: Connection, table_name: str, schema: str | None = None, **kw: Any
    ) -> list[Any]:
        statements = self._definition(connection, table_name, schema, kw)
        indexes = [each for each in statements if isinstance(each, st.CreateIndex)]
        return [_index(each) for each in sorted(indexes, key=lambda index: index.name)]

    def _unquoted(self, sql: str) -> str:
        """Return an expression with quotes only around the names that need them."""
        names = (each for each in tokenize(sql) if each.kind == "quoted")
        quote = self.identifier_preparer.quote
        return with_replacements(sql, ((e.start, e.end, quote(e.value)) for e in names))

    @reflection.cache
    def _relations(
        self, connection: Connection, schema: str | None, **_: Any
    ) -> dict[tuple[bool, str], _Relation]:
        """Return a schema's relations, by whether they are temporary and by their folded names."""
        given = {"schema": schema or self.default_schema_name, "with_temporary": schema is None}
        found = [_Relation(*row) for row in connection.exec_driver_sql(_RELATIONS, given)]
        if any(each.kind == _VIEW for each in found):
            views = {row[:2] for row in connection.exec_driver_sql("SHOW MATERIALIZED VIEWS")}
            found = [
                each._replace(kind=_MATERIALIZED)
                if (each.name, each.schema) in views and not each.is_temporary
                else each
                for each in found
            ]
        return {(each.is_temporary, fold_case(each.name)): each for each in found}

    def _names(
        self, connection: Connection, schema: str | None, kind: str, is_temporary: bool, kw: Any
    ) -> list[str]:
        found = self._relations(connection, schema, info_cache=kw.get("info_cache")).values()
        return [r.name for r in found if (r.kind, r.is_temporary) == (kind, is_temporary)]

    def _find(
        self, connection: Connection, name: str, schema: str | None, kw: Any
    ) -> _Relation | None:
        found = self._relations(connection, schema, info_cache=kw.get("info_cache"))
        return found.get((True, fold_case(name))) or found.get((False, fold_case(name)))

    def _get(self, connection: Connection, name: str, schema: str | None, kw: Any) -> _Relation:
        if (relation := self._find(connection, name, schema, kw)) is None:
            raise NoSuchTableError(f"{schema}.{name}" if schema else name)
        return relation

    def _definition(
        self, connection: Connection, name: str, schema: str | None, kw: Any
    ) -> list[st.Statement]:
        """Return the statements that would create a relation, or none for a temporary one."""
        relation = self._get(connection, name, schema, kw)
        if relation.is_temporary:
            return []
        show = f"SHOW CREATE {relation.kind} {identifier(relation.schema, relation.name)}"
        return self._parsed(connection, show, info_cache=kw.get("info_cache"))

    @reflection.cache
    def _parsed(self, connection: Connection, show: str, **_: Any) -> list[st.Statement]:
        return list(parse_script(connection.exec_driver_sql(show).scalar_one()))

    def _create_table(
        self, connection: Connection, name: str, schema: str | None, kw: Any
    ) -> st.CreateTable | None:
        statements = self._definition(connection, name, schema, kw)
        return next((each for each in statements if isinstance(each, st.CreateTable)), None)

    def _constraints(
        self, connection: Connection, name: str, schema: str | None, kind: ConstraintKind, kw: Any
    ) -> list[st.ConstraintSpec]:
        table = self._create_table(connection, name, schema, kw)
        found = [each for each in table.options.constraints if each.kind is kind] if table else []
        return sorted(found, key=lambda each: each.name or "")


def _identity(column: st.ColumnSpec) -> dict[str, Any]:
    assert column.identity
    words = column.identity.options.lower().split()
    numbers = {name: int(value) for name, value in zip(words[::2], words[1::2], strict=False)}
    return numbers | {"always": column.identity.when == "ALWAYS", "cycle": "cycle" in words}


def _index(index: st.CreateIndex) -> dict[str, Any]:
    found: dict[str, Any] = {
        "name": index.name[-1],
        "unique": index.is_unique,
        "column_names": [None if key.is_expression else key.column for key in index.keys],
    }
    if None in found["column_names"]:
        found["expressions"] = [key.column for key in index.keys]
    if descending := {key.column: ("desc",) for key in index.keys if key.descending}:
        found["column_sorting"] = descending
    options: dict[str, Any] = {} if index.kind == "sorted" else {"skipstone_using": index.kind}
    if index.include is not None:
        options["skipstone_include"] = [*index.include]
    return found | {"dialect_options": options}

"""Makes the rows of `pg_catalog` from the definitions that one user may see."""

from __future__ import annotations

import json
import re
import zlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from skipstone.common.identifiers import DEFAULT_SCHEMA, fold_case
from skipstone.errors import Error
from skipstone.model.schema.constraints import Constraint, ConstraintKind
from skipstone.model.schema.definitions import Column, DefinerView, Index, Relation, Table, View
from skipstone.model.schema.schema_objects import SchemaObject
from skipstone.model.state.privileges import Privilege
from skipstone.server.postgres.values import pg_types
from skipstone.sql.codegen.row_expressions import readable
from skipstone.sql.codegen.sequence_calls import with_names
from skipstone.sql.quoting import identifier
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.views import check_view

_FIRST_OID = 16_384  # those below are PostgreSQL's own
_PG_CATALOG, _PG_CLASS, _OWNER, _ARRAY_INPUT = 11, 1259, 10, 750
_KINDS = {ConstraintKind.CHECK: "c", ConstraintKind.UNIQUE: "u", ConstraintKind.FOREIGN_KEY: "f"}
_DESCENDING = 1


class CatalogContents:
    """The rows of the catalog's tables, and the texts that its functions return.

    An OID comes from its object's id, and so stays the same from one query to the next.

    Attributes:
        rows: By the name of a table of `schema.sql`.
        facts: By their kind, and a key that is mostly an OID.
    """

    def __init__(self, context: TransactionContext) -> None:
        self.rows: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self.facts: dict[tuple[str, str], str] = {}
        self._context, self._definitions = context, context.namespace.definitions
        self._oids: dict[str, int] = {}
        self._taken: set[int] = set()
        assert context.privileges is not None
        self._privileges = privileges = context.privileges
        user = privileges.user
        self._add(
            "pg_roles", oid=self._oid(user.id), rolname=user.name, rolsuper=privileges.is_admin
        )
        self.facts["user", ""] = self.facts["owner", str(self._oid(user.id))] = user.name
        self._add_types()
        self._add_schemas()
        for relation in self._definitions.relations.values():
            if not (isinstance(relation, View) and relation.is_tuned):
                self._add_relation(relation)
        for each in self._definitions.objects.values():
            self._add_sequence(each)

    def _add(self, table: str, **row: object) -> None:
        self.rows[table].append(row)

    def _oid(self, id_: str) -> int:
        if id_ not in self._oids:
            oid = _FIRST_OID + zlib.crc32(id_.encode()) % 2**30
            while oid in self._taken:
                oid += 1
            self._oids[id_] = oid
            self._taken.add(oid)
        return self._oids[id_]

    def _schema_oid(self, name: str) -> int:
        return self._oid(f"schema {fold_case(name)}")

    def _add_types(self) -> None:
        for oid, each in pg_types.BY_OID.items():
            self._add(
                "pg_type", oid=oid, typname=each.name, typlen=each.size, typarray=each.array_oid,
                typcategory=each.category, typelem=each.element.oid if each.element else 0,
                typinput=_ARRAY_INPUT if each.element else 0,
            )  # fmt: skip
            self.facts["type name", str(oid)] = each.title
            self.facts["regtype", each.name] = self.facts["regtype", each.title] = str(oid)
        for name in ("pg_class", "pg_catalog.pg_class"):
            self.facts["regclass", name] = str(_PG_CLASS)

    def _add_schemas(self) -> None:
        self._add("pg_namespace", oid=_PG_CATALOG, nspname="pg_catalog")
        for schema in self._definitions.schemas.values():
            self._add("pg_namespace", oid=self._schema_oid(schema.name), nspname=schema.name)
        path = self._context.namespace.search_path or (DEFAULT_SCHEMA,)
        self.facts["path", ""] = json.dumps(path)

    def _add_class(
        self, id_: str, name: str, holder: Relation | SchemaObject, kind: str, **others: object
    ) -> int:
        """Add a table, view, index or sequence, and return its OID. An index has a `holder`."""
        oid, schema, user = self._oid(id_), holder.schema, self._privileges.user
        self._add(
            "pg_class", oid=oid, relname=name, relnamespace=self._schema_oid(schema), relkind=kind,
            relowner=self._oid(user.id) if holder.creator_id == user.id else _OWNER, **others,
        )  # fmt: skip
        is_on_path = fold_case(schema) in (*self._context.namespace.search_path, DEFAULT_SCHEMA)
        if kind in "rvm":
            is_on_path = self._context.namespace.find((name,)) is holder
        full = f"{_quoted(schema)}.{_quoted(name)}"
        self.facts["class name", str(oid)] = _quoted(name) if is_on_path else full
        self.facts["regclass", fold_case(f"{schema}.{name}")] = str(oid)
        if is_on_path:
            self.facts["is on the path", str(oid)] = self.facts["regclass", fold_case(name)] = str(
                oid
            )
        return oid

    def _add_comment(self, oid: int, number: int, comment: str | None) -> None:
        if comment is not None:
            self._add(
                "pg_description", objoid=oid, classoid=_PG_CLASS, objsubid=number,
                description=comment,
            )  # fmt: skip
            self.facts["comment", f"{oid} {number}"] = comment

    def _add_relation(self, relation: Relation) -> None:
        if isinstance(relation, View):
            columns, others = self._columns_of(relation), dict[str, object]()
            is_stored = relation.materialization or getattr(relation, "was_materialized", False)
            kind = "m" if is_stored else "v"
        else:
            columns, kind = list(relation.columns), "r"
            checks = sum(each.kind is ConstraintKind.CHECK for each in relation.constraints)
            is_indexed = bool(relation.primary_key or self._indexes_of(relation))
            # psql looks for foreign keys only where there are triggers, which enforce them there.
            others = {"relchecks": checks, "relhasindex": is_indexed, "relhastriggers": True}
        oid = self._add_class(
            relation.id, relation.name, relation, kind, relnatts=len(columns), **others
        )
        self._add_comment(oid, 0, relation.comment)
        for privilege in Privilege:
            if self._privileges.may(privilege, relation, self._definitions):
                self.facts[privilege, str(oid)] = ""
        for number, column in enumerate(columns, 1):
            self._add_column(oid, number, column, columns)
        if isinstance(relation, Table):
            self._add_keys(relation)
        elif (Privilege.SELECT, str(oid)) in self.facts and not isinstance(relation, DefinerView):
            self.facts["definition", str(oid)] = relation.sql

    def _columns_of(self, view: View) -> list[Column]:
        """Return a view's columns, or none if what it reads is gone."""
        with suppress(Error):
            found, comments = check_view(self._context, view), view.column_comments
            return [Column(0, n, n, type_, comment=comments.get(n)) for n, type_ in found]
        return []

    def _add_column(self, oid: int, number: int, column: Column, all_: Sequence[Column]) -> None:
        type_ = pg_types.pg_type_of(column.type)
        default = readable(column.generated, all_) if column.generated else column.default
        default = None if column.identity or not default else with_names(default)
        self._add(
            "pg_attribute", attrelid=oid, attname=column.name, atttypid=type_.oid, attnum=number,
            attlen=type_.size, atttypmod=pg_types.modifier_of(column.type),
            attndims=int(bool(type_.element)), attnotnull=column.not_null, atthasdef=bool(default),
            attidentity={"ALWAYS": "a", "BY DEFAULT": "d"}.get(column.identity or "", ""),
            attgenerated="s" * bool(column.generated),
        )  # fmt: skip
        if default:
            self._add("pg_attrdef", oid=oid + number, adrelid=oid, adnum=number, adbin=default)
        self._add_comment(oid, number, column.comment)

    def _indexes_of(self, table: Table) -> list[Index]:
        return [each for each in self._definitions.indexes(table) if not each.is_tuned]

    def _add_keys(self, table: Table) -> None:
        """Add a table's indexes and constraints. In PostgreSQL, each unique key has an index."""
        if table.primary_key:
            key = Constraint(
                ConstraintKind.UNIQUE, f"{table.name}_pkey", table.primary_key.column_ids
            )
            self._add_constraint(table, key, is_primary=True)
        for each in table.constraints:
            self._add_constraint(table, each, is_primary=False)
        for index in self._indexes_of(table):
            if not index.is_implicit:
                descending = [each.descending for each in index.keys]
                oid = self._add_index(
                    table, index.name, index.kind, index.key_columns(table), descending,
                    index.is_unique,
                )  # fmt: skip
                self._add_comment(oid, 0, index.comment)

    def _add_index(
        self,
        table: Table,
        name: str,
        kind: str,
        keys: Sequence[Column],
        descending: Sequence[bool],
        is_unique: bool,
        is_primary: bool = False,
    ) -> int:
        if (method := f"method {kind}") not in self._oids:
            self._add("pg_am", oid=self._oid(method), amname=kind, amtype="i")
        oid = self._add_class(f"{table.id} {name}", name, table, "i", relam=self._oid(method))
        numbers = [table.columns.index(each) + 1 if each in table.columns else 0 for each in keys]
        texts = [_quoted(c.name) if n else c.name for c, n in zip(keys, numbers, strict=True)]
        self._add(
            "pg_index", indexrelid=oid, indrelid=self._oid(table.id), indnatts=len(keys),
            indnkeyatts=len(keys), indisunique=is_unique, indisprimary=is_primary, indkey=numbers,
            indoption=[_DESCENDING * each for each in descending], indclass=[0] * len(keys),
            indcollation=[0] * len(keys), indexprs=None if all(numbers) else ", ".join(texts),
        )  # fmt: skip
        for number, (column, text) in enumerate(zip(keys, texts, strict=True), 1):
            self._add_column(oid, number, Column(0, column.name, "", column.type), ())
            self.facts["definition", f"{oid} {number}"] = text
        listed = ", ".join(t + " DESC" * d for t, d in zip(texts, descending, strict=True))
        self.facts["definition", str(oid)] = (
            f"CREATE {'UNIQUE ' * is_unique}INDEX {_quoted(name)} ON "
            f"{_quoted(table.schema)}.{_quoted(table.name)} USING {kind} ({listed})"
        )
        return oid

    def _add_constraint(self, table: Table, constraint: Constraint, is_primary: bool) -> None:
        columns = [table.columns_by_id[each] for each in constraint.column_ids]
        text, others = f"{constraint.kind} {_listed(columns)}", dict[str, object]()
        if constraint.kind is ConstraintKind.CHECK:
            text = f"CHECK ({readable(constraint.sql, table.columns)})"
        elif constraint.kind is ConstraintKind.UNIQUE:
            text = f"PRIMARY KEY {_listed(columns)}" if is_primary else text
            others["conindid"] = self._add_index(
                table, constraint.name, "sorted", columns, [False] * len(columns), True, is_primary
            )
        elif parent := self._definitions.table(constraint.parent_id or table.id):
            keys = [parent.columns_by_id[each] for each in constraint.parent_column_ids]
            is_on_path = self._context.namespace.find((parent.name,)) is parent
            name = f"{_quoted(parent.schema)}." * (not is_on_path) + _quoted(parent.name)
            text += f" REFERENCES {name}{_listed(keys)}"
            others["confrelid"] = self._oid(parent.id)
            others["confkey"] = [parent.columns.index(each) + 1 for each in keys]
            others["conindid"] = self._oid(f"{parent.id} {_key_name(parent, keys)}")
        else:  # the user may not know of the table that it refers to
            return
        self._add(
            "pg_constraint", oid=(oid := self._oid(f"{table.id} constraint {constraint.name}")),
            conname=constraint.name, connamespace=self._schema_oid(table.schema),
            contype="p" if is_primary else _KINDS[constraint.kind], conrelid=self._oid(table.id),
            conkey=[table.columns.index(each) + 1 for each in columns],
            convalidated=constraint.is_enforced, **others,
        )  # fmt: skip
        self.facts["definition", str(oid)] = text

    def _add_sequence(self, sequence: SchemaObject) -> None:
        if values := sequence.progression:
            oid = self._add_class(sequence.id, sequence.name, sequence, "S")
            self._add(
                "pg_sequence", seqrelid=oid, seqstart=values.start, seqincrement=values.increment,
                seqmax=values.greatest, seqmin=values.least, seqcycle=values.cycles,
            )  # fmt: skip
            self._add_comment(oid, 0, sequence.comment)
            table = self._definitions.table(sequence.table_id or "")
            for column in table.columns if table else ():
                if table and sequence.id in (column.default or ""):
                    key = f"{self._oid(table.id)} {column.name}"
                    self.facts["sequence", key] = self.facts["class name", str(oid)]


def _key_name(table: Table, columns: Sequence[Column]) -> str:
    """Return the name of the unique constraint on these columns, or else the primary key's."""
    ids = {each.id for each in columns}
    keys = table.enforced(ConstraintKind.UNIQUE)
    return next((each.name for each in keys if {*each.column_ids} == ids), f"{table.name}_pkey")


def _quoted(name: str) -> str:
    return name if re.fullmatch("[a-z_][a-z0-9_]*", name) else identifier(name)


def _listed(columns: Sequence[Column]) -> str:
    return f"({', '.join(_quoted(each.name) for each in columns)})"

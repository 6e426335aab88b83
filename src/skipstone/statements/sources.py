"""The other side of MERGE, UPDATE ... FROM and DELETE ... USING.

A small one is read first. Its keys then become a filter on the table, which chooses an index.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import replace

from skipstone.engine.link import Link, Loan
from skipstone.errors import DataError, ProgrammingError
from skipstone.model.definitions import Column, Table
from skipstone.model.keys import Family, key_space
from skipstone.model.names import fold
from skipstone.model.types import SqlType
from skipstone.plan import tree
from skipstone.plan.literals import Node
from skipstone.plan.routing import Route
from skipstone.plan.template import FileName
from skipstone.sql.modify import Modification
from skipstone.sql.parameters import Named, used_in
from skipstone.sql.quoting import identifier, subquery
from skipstone.sql.words import Words
from skipstone.statements.session import Session
from skipstone.write.modification import Source

_SMALL_ROWS = 100_000
_LISTED_KEYS = 100
_CTE = '"the source"'


class SourceReader:
    """It adds the keys to `params`. Its source can be read for as long as it lives."""

    def __init__(
        self, session: Session, statement: Modification, table: Table, params: Named
    ) -> None:
        self.routes: list[Route] = []
        self._session = session
        self._statement = statement
        self._table = table
        self._params = params
        self._rows: Loan | None = None
        self._reads_pipe = False

    def source(self) -> Source | None:
        statement = self._statement
        if statement.source is None:
            return None
        unread = Source(statement.source, statement.ctes)
        with self._session.engine.link() as link:
            node = link.parse(f"FROM {statement.source}\nWHERE {subquery(statement.condition)}")
        if node is None or node["from_table"]["type"] == "JOIN":
            return unread
        alias = self._alias(node["from_table"])
        if "rowid" in tree.column_names(node):  # which the rows would lose on being read
            return replace(unread, alias=alias)
        try:
            return self._read(alias, node["where_clause"])
        except (ProgrammingError, DataError):
            if statement.verb == "MERGE" or self._reads_pipe:
                raise
            return unread  # It may be lateral, or fail only on rows that the statement leaves out.

    def _read(self, alias: str, condition: Node) -> Source:
        statement = self._statement
        select = f"SELECT * FROM {statement.source}\n"
        query = f"{statement.ctes}\n{select}"
        params = used_in(query, self._params)
        with self._session.prepare(query, params, "") as prepared:
            self._reads_pipe = prepared.reads_pipe
            link, limit = prepared.link, "ALL" if prepared.reads_pipe else _SMALL_ROWS + 1
            rows = link.keep(f"SELECT * FROM {subquery(prepared.sql)} LIMIT {limit}", params)
            types = dict(link.columns(f"FROM {rows.name}") or ())
            source = Source(statement.source or "", statement.ctes, alias, tuple(types))
            [(count,)] = link.run(f"SELECT count(*) FROM {rows.name}")
            if count <= _SMALL_ROWS or prepared.reads_pipe:
                self._rows, self.routes = rows, prepared.routes
                filters = (
                    self._filter(link, rows, column, name, types[name])
                    for column, name in self._keys(condition, alias, list(types))
                    if _compare_alike(column.type, types[name])
                )
                item = f"{rows.name} AS {identifier(alias)}"
                return replace(source, item=item, key_filter=" AND ".join(filters) or "true")
        if len({action.match for action in statement.actions}) == 1:
            return source
        # Each kind of match reads it, and all must see the same rows.
        opening = f"{statement.ctes}\n," if statement.ctes else "WITH"
        ctes = f"{opening} {_CTE} AS MATERIALIZED ({select})"
        return replace(source, item=f"{_CTE} AS {identifier(alias)}", ctes=ctes)

    def _alias(self, item: Node) -> str:
        if "alias" in item:
            return str(item["alias"])
        if item["type"] != "BASE_TABLE":
            return tree.function_name(item) if "function" in item else "unnamed_subquery"
        name: str = item["table_name"]
        is_file = name in self._session.shapes.files(Words(sources={name}))
        return FileName(name).alias if is_file else name

    def _keys(self, condition: Node, alias: str, names: list[str]) -> Iterator[tuple[Column, str]]:
        """The columns of the table and of the source that must be equal for a match."""
        ours, theirs = self._table.columns_by_name, {fold(name): name for name in names}

        def named(node: Node, own_alias: str, other_names: Container[str]) -> str | None:
            *qualifiers, name = map(fold, node.get("column_names", ["", "", ""]))
            is_own = qualifiers == [fold(own_alias)] or not (qualifiers or name in other_names)
            return name if is_own else None

        pairs: list[tuple[str | None, str | None]] = [
            (n, n) for n in map(fold, self._statement.using)
        ]
        for part in (
            condition["children"] if condition["type"] == "CONJUNCTION_AND" else [condition]
        ):
            if part["type"] == "COMPARE_EQUAL":
                pairs += (
                    (
                        named(part[one], self._statement.alias, theirs),
                        named(part[other], alias, ours),
                    )
                    for one, other in (("left", "right"), ("right", "left"))
                )
        return ((ours[a], theirs[b]) for a, b in pairs if a and b and a in ours and b in theirs)

    def _filter(self, link: Link, rows: Loan, column: Column, name: str, type_: SqlType) -> str:
        key, subject = identifier(name), identifier(self._statement.alias, column.name)
        distinct = f"SELECT DISTINCT {key} FROM {rows.name} WHERE {key} IS NOT NULL"
        texts = link.run(
            f"SELECT CAST({key} AS VARCHAR) FROM ({distinct} LIMIT {_LISTED_KEYS + 1})"
        )

        def constant(text: str) -> str:
            self._params[parameter := f"key_{len(self._params)}"] = text
            return f"CAST(${parameter} AS {type_.text})"

        if len(texts) <= _LISTED_KEYS:
            return f"{subject} IN ({', '.join(constant(text) for (text,) in texts) or 'NULL'})"
        ends = ", ".join(f"CAST({end}({key}) AS VARCHAR)" for end in ("min", "max"))
        [(low, high)] = link.run(f"SELECT {ends} FROM {rows.name}")
        return f"{subject} BETWEEN {constant(low)} AND {constant(high)}"


def _compare_alike(ours: SqlType, theirs: SqlType) -> bool:
    """Whether their values order alike, and the source's come back from text unchanged."""
    spaces = [key_space(ours), key_space(theirs)]
    if None in spaces or ours.id == "enum":
        return False
    return ours == theirs or all(each and each.family is Family.NUMBER for each in spaces)

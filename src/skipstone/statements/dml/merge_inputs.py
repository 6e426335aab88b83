"""Prepares the two sides of an UPDATE, DELETE or MERGE: the target table and the source.

The source is what follows FROM or USING. It is handled in one of three ways:

- A small source (up to `_SMALL_ROWS`), or a pipe, is read first. Its join keys can then prune the
  target, whatever the source's query is.
- A large source stays a query. It is materialized if a MERGE has to join it more than once.
- A source stays as it was written if it is a join, or if the statement names one of its columns in
  a way that rows read in advance would not allow: as `schema.table.column`, or as `rowid`.

In every case, all the joins of one statement see the same source rows. Where that cannot be
assured, as with random() in a source that is a join, the statement is refused.
"""

from __future__ import annotations

from dataclasses import replace

from skipstone.common.identifiers import fold_case
from skipstone.engine.cursor import RegisteredData
from skipstone.errors import DataError, NotSupportedError
from skipstone.model.state.name_resolution import Namespace
from skipstone.plan.access_path import AccessPath
from skipstone.plan.analysis.sql_template import FileName
from skipstone.plan.expr import duckdb_ast
from skipstone.plan.expr.parameterize import Node
from skipstone.read.query_runner import INTERNAL_QUERY, PreparedQuery
from skipstone.sql.codegen.ddl import full_name
from skipstone.sql.lexer.name_scan import MentionedNames, scan_names
from skipstone.sql.lexer.parameters import NamedParameters, Params, values_used_in
from skipstone.sql.lexer.tokenizer import tokenize
from skipstone.sql.parser.update_delete_merge import MatchKind, Modification
from skipstone.sql.quoting import identifier, subquery
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.write.dml_query import Source, Target, names_whole_row, with_materialized

_SMALL_ROWS = 100_000
_HIDDEN_COLUMNS = (duckdb_ast.ROWID, "filename", "file_index", "file_row_number")
_CTE = '"the source"'


class MergeInputs:
    """The target and the source of one UPDATE, DELETE or MERGE, as items for a FROM clause.

    The items may refer to rows that this object has registered with DuckDB. Keep it alive until the
    SQL has run.

    Attributes:
        source: None if the statement has no source.
        first_rows_item: A FROM item with the source's alias and its first rows, if those were read.
        access_paths: How the source was read, if all of it was read here.
    """

    def __init__(
        self, context: TransactionContext, statement: Modification, params: NamedParameters
    ) -> None:
        self.access_paths: list[AccessPath] = []
        self._context = context
        self._statement = statement
        self._table = context.namespace.table(statement.table)
        self._params = params
        self._rows: RegisteredData | None = None
        self.first_rows_item: str | None = None
        self._reads_pipe = False
        node = self._parse()
        alias = self._alias(node["from_table"]) if node else None
        # After `main.t AS t`, DuckDB no longer resolves main.t.c, so then no alias may be added.
        texts = f"{statement.source}\n,{statement.expressions}"
        is_ambiguous = fold_case(alias or "") == fold_case(statement.alias)
        self._keeps_full_names = is_ambiguous or _names_a_schema(texts, context.namespace)
        self.target = self._target()
        self.source = self._source(node, alias) if node and alias else self._source_as_written()

    def _parse(self) -> Node | None:
        """Return the syntax tree of the source and the condition. None for no source, or a join."""
        statement = self._statement
        if statement.source is None:
            return None
        with self._context.engine.cursor() as cursor:
            node = cursor.parse(f"FROM {statement.source}\nWHERE {subquery(statement.condition)}")
        return node if node and node["from_table"]["type"] != "JOIN" else None

    def _alias(self, item: Node) -> str:
        """Return the name by which DuckDB knows a FROM item."""
        if "alias" in item:
            return str(item["alias"])
        if item["type"] != "BASE_TABLE":
            return duckdb_ast.function_name(item) if "function" in item else "unnamed_subquery"
        name: str = item["table_name"]
        is_file = name in self._context.plan_cache.files(MentionedNames(sources={name}))
        return FileName(name).alias if is_file else name

    def _target(self) -> Target:
        item = qualifier = full_name(self._table)
        if self._statement.has_alias or not self._keeps_full_names:
            qualifier = identifier(self._statement.alias)
            item += f" AS {qualifier}"
        return Target(
            self._table, item, qualifier, f"{qualifier}.{identifier(duckdb_ast.OWN_ROW_ID)}"
        )

    def _source_as_written(self) -> Source | None:
        """Return the source as it was written, for one that is a join or was not parsed."""
        statement = self._statement
        if statement.source is None:
            return None
        self._check_deterministic(f"{statement.ctes}\n{statement.source}\n{statement.condition}")
        return Source(statement.source, statement.ctes)

    def _source(self, node: Node, alias: str) -> Source:
        """Return a source that is one FROM item, and read it in advance if that is possible.

        That is impossible if the statement uses `schema.table.column`, or a virtual column such as
        `rowid`.
        """
        statement, item = self._statement, node["from_table"]
        self._check_deterministic(statement.condition)
        as_written = Source(statement.source or "", statement.ctes, identifier(alias))
        # Rows that are read in advance lose the table's schema name, and columns such as rowid.
        hidden = {
            *_HIDDEN_COLUMNS,
            duckdb_ast.function_name(item) if "function" in item else duckdb_ast.ROWID,
        }
        hidden &= scan_names(statement.expressions).names
        keeps_name = self._keeps_full_names and item["type"] == "BASE_TABLE" and "alias" not in item
        if keeps_name and (relation := self._context.namespace.find(duckdb_ast.name_of(item))):
            as_written = replace(as_written, qualifier=full_name(relation))
        query = f"{statement.ctes}\nSELECT * FROM {statement.source}\n"
        params = values_used_in(query, self._params)
        try:
            with self._context.prepare_for_write(
                query, params, INTERNAL_QUERY._replace(may_distribute=False)
            ) as prepared:
                self._reads_pipe = prepared.reads_pipe
                if (keeps_name or hidden) and not prepared.reads_pipe:
                    names = [
                        name for name, _ in prepared.cursor.columns(prepared.sql, params) or ()
                    ]
                    if keeps_name or hidden - set(map(fold_case, names)):
                        self._check_deterministic(query)
                        return replace(as_written, columns=tuple(names))
                return self._read(prepared, params, as_written)
        except DataError:
            if statement.verb == "MERGE" or self._reads_pipe:
                raise
            return as_written  # the error may be in rows or columns that the statement never reads

    def _read(self, prepared: PreparedQuery, params: Params, as_written: Source) -> Source:
        """Read the source's first rows, and use them as the source if there are no more.

        Standard input or another pipe can be read only once, so it is read whole. A large source
        stays a query, which is materialized if it is joined twice.
        """
        cursor, limit = prepared.cursor, "ALL" if prepared.reads_pipe else _SMALL_ROWS + 1
        rows = cursor.register_query(
            f"SELECT * FROM {subquery(prepared.sql)} LIMIT {limit}", params
        )
        source = replace(as_written, columns=tuple(dict(cursor.columns(f"FROM {rows.name}") or ())))
        [(count,)] = cursor.run(f"SELECT count(*) FROM {rows.name}")
        self._rows, self.first_rows_item = rows, f"{rows.name} AS {source.qualifier}"
        if count <= _SMALL_ROWS or prepared.reads_pipe:
            self.access_paths = prepared.access_paths
            return replace(source, item=self.first_rows_item, narrows_target=self._may_narrow)
        if not self._joins_twice:
            return source
        ctes = with_materialized(source.ctes, _CTE, f"FROM {source.item}")
        return replace(source, item=f"{_CTE} AS {source.qualifier}", ctes=ctes)

    @property
    def _joins_twice(self) -> bool:
        """Whether there are several kinds of WHEN clause, whose joins must see the same rows."""
        return len({action.match for action in self._statement.actions}) > 1

    @property
    def _may_narrow(self) -> bool:
        """Whether the target is joined twice, and its rows with no partner matter to neither."""
        statement = self._statement
        kinds = {action.match for action in statement.actions}
        return (
            kinds == {MatchKind.BOTH, MatchKind.SOURCE_ONLY}
            and not self._keeps_full_names
            and reads_only_columns(self._context, statement.expressions, statement.alias)
        )

    def _check_deterministic(self, text: str) -> None:
        """Refuse a sample or a volatile function in text that would be evaluated twice."""
        if self._joins_twice:
            words = self._context.plan_cache.mentioned_names(text)
            if words.names & {"sample", "tablesample"} or self._context.engine.are_volatile(
                words.calls
            ):
                raise NotSupportedError(
                    "This MERGE reads its source more than once, so what is random must be in one "
                    "subquery after USING: not in ON, and not in a join."
                )


def reads_only_columns(context: TransactionContext, expressions: str, alias: str) -> bool:
    """Whether the expressions need nothing but the columns of one row, and so no planning."""
    if names_whole_row(expressions, alias):
        return False
    mentioned, namespace = scan_names(expressions), context.namespace
    hidden = {
        duckdb_ast.ROWID,
        "select",
        "from",
        "table",
        "columns",
        "getvariable",
        *namespace.macro_names,
    }
    return (
        not mentioned.may_name_a_table
        and hidden.isdisjoint(mentioned.names)
        and not _names_a_schema(expressions, namespace)
    )


def _names_a_schema(text: str, namespace: Namespace) -> bool:
    """Whether a column may be named with its table's schema."""
    tokens = [fold_case(token.value) for token in tokenize(text)] if text.count(".") > 1 else []
    return any(
        tokens[i + 1] == tokens[i + 3] == "." and namespace.find((tokens[i], tokens[i + 2]))
        for i in range(len(tokens) - 4)
    )

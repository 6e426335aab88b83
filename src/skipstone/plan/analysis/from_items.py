"""Resolves a name in FROM to a table, a view or a file, and puts a hole in its place.

The query's text is kept as a *template*, whose holes each execution fills, a table's with a scan.
An ordinary view's text is inlined. A materialized view that is fresh is read from its *backing
table*, the hidden table that has its stored rows.

The module also has `AnalysisContext`, the state that a statement's query shares with the texts of
the views that it reads.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

from skipstone.common.identifiers import REGISTERED_PREFIX, TEMP, Name, fold_case
from skipstone.model.schema.definitions import FIRST_HIDDEN_ID, DefinerView, IndexTable, Table, View
from skipstone.model.state.name_resolution import Namespace
from skipstone.plan.analysis import scopes, view_hoisting
from skipstone.plan.analysis.direct_shapes import DirectShape
from skipstone.plan.analysis.query_block_builder import renamed
from skipstone.plan.analysis.query_block_finder import QueryBlocks
from skipstone.plan.analysis.query_blocks import QueryBlock
from skipstone.plan.analysis.scopes import FromItem, OutputColumn, Outputs
from skipstone.plan.analysis.sql_template import (
    FileName,
    QualifierRemover,
    SqlTemplate,
    TemplatePart,
    render_without_rows,
)
from skipstone.plan.analysis.table_refs import JoinFilter, TableRef
from skipstone.plan.analysis.time_travel import TimeTravelResolver, changes_subquery
from skipstone.plan.analysis.view_hoisting import Binds
from skipstone.plan.expr import duckdb_ast
from skipstone.plan.expr.column_references import Parse
from skipstone.plan.expr.constants import ConstantExpr, call_arguments
from skipstone.plan.expr.duckdb_ast import UnplannableError
from skipstone.plan.expr.parameterize import Node
from skipstone.sql.quoting import identifier, identifiers

InMemoryColumns = Callable[[Name], list[str] | None]
"""Returns the column names of a temporary table or of registered data, or None if unknown."""


@dataclass
class AnalysisContext:
    """The inputs and the accumulated results of one statement's analysis, its views included.

    The fields up to `query_blocks` are inputs. The analysis fills in the others.

    Attributes:
        expanded: Returns a view with the lake's macros, types and sequences written out.
        is_file: Whether a name in FROM is that of a file which Skipstone's loader reads.
        is_fresh: Whether a materialized view's backing table can be read in the view's place.
        query_blocks: Collects the query blocks. With None, none is looked for.
        views: Each view that is read, by id, and whether its backing table is read in its place.
        external_reads: The number of FROM items so far whose columns can change while the namespace
            stays the same, such as files.
        reads_past: Whether the statement has AT or changes().
        changes_names: Whether the rewrite changes the name that DuckDB gives to a result column.
        describes: Whether the statement has a DESCRIBE or the like.
        has_unknown_table: Whether it has a name that is left for DuckDB to resolve.
        reads_only_lake: Whether it has no temporary table, DESCRIBE or table function of DuckDB's.
        clock_words_are_free: Whether no column or alias so far may be called `current_date` or the
            like, so that those words mean the clock.
        direct_shape: The statement's shape, if a direct lookup could answer it.
    """

    namespace: Namespace
    expanded: Callable[[View], View]
    parse: Parse
    is_file: Callable[[str], bool]
    is_pure: Callable[[str], bool]
    binds: Binds
    in_memory_columns: InMemoryColumns
    time_travel: TimeTravelResolver
    is_fresh: Callable[[View], bool]
    query_blocks: QueryBlocks | None
    views: dict[str, tuple[View, bool]] = field(default_factory=dict)
    table_functions: set[str] = field(default_factory=set)
    cte_names: set[str] = field(default_factory=set)
    external_reads: int = 0
    joins: list[JoinFilter] = field(default_factory=list)
    reads_past: bool = False
    changes_names: bool = False
    describes: bool = False
    has_unknown_table: bool = False
    reads_only_lake: bool = True
    clock_words_are_free: bool = True
    direct_shape: DirectShape | None = None


_MAX_VIEW_DEPTH = 64

AnalyseView = Callable[[View], tuple[list[TemplatePart], FromItem]]


class FromResolver:
    """Resolves the names in the FROM clauses of one text, and edits the text's template to match.

    Args:
        views: The views that the text is nested in, outermost first. Names are looked up first in
            the schema of the last.
        constant: Returns a node as a constant, or None if it is not one.
        analyse: Analyses the text of a view that this text reads.
    """

    def __init__(
        self,
        statement: AnalysisContext,
        views: tuple[View, ...],
        root: Node,
        template: SqlTemplate,
        qualifiers: QualifierRemover,
        constant: Callable[[Node], ConstantExpr | None],
        analyse: AnalyseView,
    ) -> None:
        self._statement = statement
        self._views = views
        self._root = root
        self._template = template
        self._qualifiers = qualifiers
        self._constant = constant
        self._analyse = analyse
        self._namespace = statement.namespace
        if views and views[-1].schema != TEMP:
            # A materialized view must mean the same to all connections.
            if any(each.materialization for each in views):
                self._namespace = Namespace(self._namespace.definitions)
            search_path = (fold_case(views[-1].schema), *self._namespace.search_path)
            self._namespace = replace(self._namespace, search_path=search_path)

    def is_name_in_use(self, name: Name) -> bool:
        """Whether a table or view in any schema is called as the last part of this name."""
        definitions, temporary = self._namespace.definitions, self._namespace.temp_objects
        return (
            fold_case(name[-1]) in definitions.relation_names
            or fold_case(name[-1]) in temporary.relations
        )

    def is_table_or_in_memory(self, name: Name) -> bool:
        """Whether the name is that of a table of the lake, or of rows in DuckDB's memory."""
        is_table = isinstance(self._namespace.find(name), Table)
        return self._is_in_memory(name) or (is_table and not self._namespace.is_temporary(name))

    def item(self, node: Node, referenced: duckdb_ast.ReferencedColumns | None) -> FromItem:
        """Resolve a BASE_TABLE node that does not name a CTE.

        Args:
            referenced: The columns that the SELECT may read, or None if it needs them all.
        """
        name, namespace = duckdb_ast.name_of(node), self._namespace
        is_temporary = namespace.is_temporary(name)
        relation = (
            namespace.temp_objects.views.get(fold_case(name[-1]))
            if is_temporary
            else namespace.find(name)
        )
        if "at_clause" in node:
            return self._table(node, namespace.table(name), referenced)
        if is_temporary and (relation is None or (self._views and self._views[-1].schema != TEMP)):
            self._statement.reads_only_lake = False
            if self._views:
                raise UnplannableError("a view reads a temporary table")
            return self._in_memory_item(name)
        if len(name) == 1 and self._is_in_memory(name):
            return self._in_memory_item(name)
        if isinstance(relation, Table):
            return self._table(node, relation, referenced)
        if isinstance(relation, View):
            return self._view(node, relation, referenced)
        self._statement.external_reads += 1
        is_file = len(name) == 1 and self._statement.is_file(name[0])
        if self._views and not is_file and fold_case(name[-1]) in self._statement.cte_names:
            raise UnplannableError(f'"{name[-1]}" names both a CTE and a table of a view')
        if self.is_name_in_use(name):
            if fold_case(name[0]) not in ("information_schema", "pg_catalog"):
                raise UnplannableError(f'it is unclear what "{name[-1]}" names')
            self._statement.has_unknown_table = True
        elif is_file:
            self._template.replace_table(node, [FileName(name[0])], FileName(name[0]).alias)
        else:
            self._statement.has_unknown_table = True
        return FromItem()

    def _table(
        self, node: Node, table: Table, referenced: duckdb_ast.ReferencedColumns | None
    ) -> FromItem:
        """Put a `TableRef` in the place of the table's name."""
        alias, reference = duckdb_ast.alias_of(node), TableRef(table, table.columns)
        if clause := node.get("at_clause"):
            self._statement.reads_past = True
            past_table, past_snapshot = self._statement.time_travel.at(
                table, clause["unit"], self._constant(clause["expr"])
            )
            reference = TableRef(past_table, past_table.columns, past_snapshot=past_snapshot)
        if referenced:
            reference.columns = referenced.columns(reference.table, alias)
        mentioned = referenced or duckdb_ast.ReferencedColumns(self._root)
        reference.id_names = mentioned.id_names(reference.table, alias)
        if reference.id_names:
            stars = referenced.plain_stars(reference.table, alias) if referenced else None
            if stars is None:
                raise UnplannableError("it also takes the whole row, other than by a plain star")
            for star in stars:  # the row id becomes a column, which a star would show
                self._template.exclude(star, [identifier(alias, n) for n in reference.id_names])
        parts: list[TemplatePart] = [reference]
        self._replace(node, table, self._template.cut_at_clause(node, parts) if clause else parts)
        if isinstance(table, IndexTable):  # its rows are made from those of its table
            reference.columns = table.columns
            return FromItem(outputs=scopes.without_origins(scopes.outputs_of(reference)))
        is_query_block = self._statement.query_blocks and not (clause or reference.id_names)
        query_block = QueryBlock.from_table_ref(reference) if is_query_block else None
        return FromItem(
            outputs=scopes.outputs_of(reference), sole_table=reference, query_block=query_block
        )

    def changes(self, node: Node) -> Outputs:
        """Put a subquery in the place of a call of changes(), and return its columns."""
        self._statement.reads_past = True
        arguments = map(self._constant, call_arguments(node["function"]) or ())
        parts, outputs = changes_subquery(*self._statement.time_travel.changes(list(arguments)))
        self._template.replace_function(node, parts)
        return outputs

    def _view(
        self, node: Node, view: View, referenced: duckdb_ast.ReferencedColumns | None
    ) -> FromItem:
        """Put the view's analysed text, or its backing table if that is fresh, in its name's place.

        A definer-rights view stays a hole, since it is planned apart, with its creator's
        privileges.
        """
        if isinstance(view, DefinerView):
            self._statement.views[view.id] = view, False
            self._statement.external_reads += 1  # its text is not known here
            is_safe = id(node) in self._leftmost
            self._replace(node, view, [view] if is_safe else view_hoisting.marked(view.id, [view]))
            return FromItem()
        is_fresh = view.backing_table is not None and self._statement.is_fresh(view)
        view = self._statement.expanded(view)
        self._statement.views[view.id] = view, is_fresh
        if is_fresh and (backing_table := view.backing_table):
            columns = tuple(
                column for column in backing_table.columns if column.id < FIRST_HIDDEN_ID
            )
            reference = TableRef(replace(backing_table, columns=columns), columns)
            if referenced:
                reference.columns = referenced.columns(reference.table, duckdb_ast.alias_of(node))
            self._replace(node, view, [reference])
            return FromItem(outputs=scopes.outputs_of(reference), sole_table=reference)
        if view in self._views or len(self._views) >= _MAX_VIEW_DEPTH:
            raise UnplannableError("its views nest too deeply")
        external_reads = self._statement.external_reads
        parts, item = self._analyse(view)
        parts = ["(", *parts, "\n)"]
        if view.aliases:
            parts = [
                "(FROM ",
                *parts,
                f" AS {identifier(view.name)}({identifiers(view.aliases)}))",
            ]
        if id(node) not in self._leftmost and (
            self._statement.external_reads > external_reads
            or not view_hoisting.ignores_outer_columns(
                render_without_rows(parts), self._statement.binds
            )
        ):
            parts, item = view_hoisting.marked(view.id, parts), replace(item, query_block=None)
        self._replace(node, view, parts)
        query_block = item.query_block and renamed(item.query_block, view.aliases)
        return replace(
            item, outputs=scopes.renamed(item.outputs, view.aliases), query_block=query_block
        )

    @cached_property
    def _leftmost(self) -> set[int]:
        return view_hoisting.leftmost_tables(self._root)

    def _replace(self, node: Node, relation: Table | View, parts: list[TemplatePart]) -> None:
        self._template.replace_table(node, parts, node["table_name"])
        if "alias" not in node:
            self._qualifiers.drop_for(relation)

    def _is_in_memory(self, name: Name) -> bool:
        """Whether the name is that of a temporary table or of registered data."""
        if self._namespace.is_temporary(name):
            return fold_case(name[-1]) not in self._namespace.temp_objects.views
        return name[-1].startswith(REGISTERED_PREFIX) and not self._namespace.find(name)

    def _in_memory_item(self, name: Name) -> FromItem:
        columns = self._statement.in_memory_columns(name)
        self._statement.has_unknown_table |= columns is None
        outputs = None if columns is None else [OutputColumn(fold_case(each)) for each in columns]
        return FromItem(outputs=outputs, excerpt=lambda: [identifier(*name)])

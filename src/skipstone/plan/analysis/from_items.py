"""What the name of a table, view or file in FROM stands for, and the pieces that take its place."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

from skipstone.common.identifiers import REGISTERED_PREFIX, TEMP, Name, fold_case
from skipstone.model.schema.definitions import FIRST_HIDDEN_ID, DefinerView, IndexTable, Table, View
from skipstone.model.state.name_resolution import Namespace
from skipstone.plan.analysis import scopes, view_hoisting
from skipstone.plan.analysis.query_block_builder import renamed
from skipstone.plan.analysis.query_block_finder import Blocks
from skipstone.plan.analysis.query_blocks import QueryBlock
from skipstone.plan.analysis.scopes import FromItem, OutputColumn, Outputs
from skipstone.plan.analysis.sql_template import (
    FileName,
    Piece,
    Qualifiers,
    SqlTemplate,
    without_rows,
)
from skipstone.plan.analysis.table_refs import JoinFilter, TableRef
from skipstone.plan.analysis.time_travel import TimeTravelResolver, change_pieces
from skipstone.plan.analysis.view_hoisting import Binds
from skipstone.plan.expr import duckdb_ast
from skipstone.plan.expr.constants import ConstantExpr, call_arguments
from skipstone.plan.expr.duckdb_ast import UnplannableError
from skipstone.plan.expr.parameterize import Node
from skipstone.sql.quoting import identifier, identifiers

Parse = Callable[[str], Node | None]

HeldColumns = Callable[[Name], list[str] | None]
"""The columns of a temporary table, a data frame or a loan."""


@dataclass
class AnalysisContext:
    """What holds for the whole statement, its views included.

    `views` has those by id, each with whether its stored rows are read as a table's would be: they
    are if it `is_fresh`. With no `blocks`, none is looked for. `outside_reads` counts the items of
    FROM so far whose columns can change while the namespace stays the same, such as files.
    """

    namespace: Namespace
    parse: Parse
    is_file: Callable[[str], bool]
    is_pure: Callable[[str], bool]
    binds: Binds
    held_columns: HeldColumns
    past: TimeTravelResolver
    is_fresh: Callable[[View], bool]
    blocks: Blocks | None
    views: dict[str, tuple[View, bool]] = field(default_factory=dict)
    table_functions: set[str] = field(default_factory=set)
    cte_names: set[str] = field(default_factory=set)
    outside_reads: int = 0
    joins: list[JoinFilter] = field(default_factory=list)
    reads_past: bool = False
    changes_names: bool = False
    describes: bool = False
    has_unknown_table: bool = False
    reads_only_lake: bool = True
    clock_words_are_free: bool = True


_MAX_VIEW_DEPTH = 64

Analyse = Callable[[View], tuple[list[Piece], FromItem]]


class FromResolver:
    """For one text, which is within these `views`."""

    def __init__(
        self,
        findings: AnalysisContext,
        views: tuple[View, ...],
        root: Node,
        template: SqlTemplate,
        qualifiers: Qualifiers,
        operand: Callable[[Node], ConstantExpr | None],
        analyse: Analyse,
    ) -> None:
        self._findings = findings
        self._views = views
        self._root = root
        self._template = template
        self._qualifiers = qualifiers
        self._operand = operand
        self._analyse = analyse
        self._namespace = findings.namespace
        if views and views[-1].schema != TEMP:
            if any(each.materialization for each in views):  # it means the same to all connections
                self._namespace = Namespace(self._namespace.definitions)
            search_path = (fold_case(views[-1].schema), *self._namespace.search_path)
            self._namespace = replace(self._namespace, search_path=search_path)

    def knows(self, name: Name) -> bool:
        """Whether anything has the last part of the name."""
        definitions, private = self._namespace.definitions, self._namespace.private
        return (
            fold_case(name[-1]) in definitions.relation_names
            or fold_case(name[-1]) in private.relations
        )

    def has_rows(self, name: Name) -> bool:
        """Whether it is a table of the lake, or is held in memory."""
        is_table = isinstance(self._namespace.find(name), Table)
        return self._is_held(name) or (is_table and not self._namespace.is_temporary(name))

    def item(self, node: Node, mentions: duckdb_ast.ReferencedColumns | None) -> FromItem:
        """`mentions` is None where every column is needed."""
        name, namespace = duckdb_ast.name_of(node), self._namespace
        is_temporary = namespace.is_temporary(name)
        relation = (
            namespace.private.views.get(fold_case(name[-1]))
            if is_temporary
            else namespace.find(name)
        )
        if "at_clause" in node:
            return self._table(node, namespace.table(name), mentions)
        if is_temporary and (relation is None or (self._views and self._views[-1].schema != TEMP)):
            self._findings.reads_only_lake = False
            if self._views:
                raise UnplannableError("a view reads a temporary table")
            return self._held(name)
        if len(name) == 1 and self._is_held(name):
            return self._held(name)
        if isinstance(relation, Table):
            return self._table(node, relation, mentions)
        if isinstance(relation, View):
            return self._view(node, relation, mentions)
        self._findings.outside_reads += 1
        is_file = len(name) == 1 and self._findings.is_file(name[0])
        if self._views and not is_file and fold_case(name[-1]) in self._findings.cte_names:
            raise UnplannableError(f'"{name[-1]}" names both a CTE and a table of a view')
        if self.knows(name):
            if fold_case(name[0]) not in ("information_schema", "pg_catalog"):
                raise UnplannableError(f'it is unclear what "{name[-1]}" names')
            self._findings.has_unknown_table = True
        elif is_file:
            self._template.replace_table(node, [FileName(name[0])], FileName(name[0]).alias)
        else:
            self._findings.has_unknown_table = True
        return FromItem()

    def _table(
        self, node: Node, table: Table, mentions: duckdb_ast.ReferencedColumns | None
    ) -> FromItem:
        alias, reference = duckdb_ast.alias_of(node), TableRef(table, table.columns)
        if clause := node.get("at_clause"):
            self._findings.reads_past = True
            then, past = self._findings.past.at(
                table, clause["unit"], self._operand(clause["expr"])
            )
            reference = TableRef(then, then.columns, past=past)
        if mentions:
            reference.columns = mentions.columns(reference.table, alias)
        reference.id_names = (mentions or duckdb_ast.ReferencedColumns(self._root)).id_names(
            reference.table, alias
        )
        if reference.id_names and (
            not mentions or mentions.takes_whole_row(reference.table, alias)
        ):
            raise UnplannableError("it also takes the row as a whole, as a star does")
        pieces: list[Piece] = [reference]
        self._replace(node, table, self._template.cut_at_clause(node, pieces) if clause else pieces)
        if isinstance(table, IndexTable):  # its rows are made from those of its table
            reference.columns = table.columns
            return FromItem(outputs=scopes.without_origins(scopes.outputs_of(reference)))
        is_plain = self._findings.blocks and not (clause or reference.id_names)
        block = QueryBlock.of(reference) if is_plain else None
        return FromItem(outputs=scopes.outputs_of(reference), sole=reference, block=block)

    def changes(self, node: Node) -> Outputs:
        self._findings.reads_past = True
        arguments = map(self._operand, call_arguments(node["function"]) or ())
        pieces, outputs = change_pieces(*self._findings.past.changes(list(arguments)))
        self._template.replace_function(node, pieces)
        return outputs

    def _view(
        self, node: Node, view: View, mentions: duckdb_ast.ReferencedColumns | None
    ) -> FromItem:
        if isinstance(view, DefinerView):
            self._findings.views[view.id] = view, False
            self._findings.outside_reads += 1  # its text is not known here
            is_safe = id(node) in self._leftmost
            self._replace(node, view, [view] if is_safe else view_hoisting.marked(view.id, [view]))
            return FromItem()
        is_fresh = view.store is not None and self._findings.is_fresh(view)
        self._findings.views[view.id] = view, is_fresh
        if is_fresh and (store := view.store):
            columns = tuple(column for column in store.columns if column.id < FIRST_HIDDEN_ID)
            reference = TableRef(replace(store, columns=columns), columns)
            if mentions:
                reference.columns = mentions.columns(reference.table, duckdb_ast.alias_of(node))
            self._replace(node, view, [reference])
            return FromItem(outputs=scopes.outputs_of(reference), sole=reference)
        if view in self._views or len(self._views) >= _MAX_VIEW_DEPTH:
            raise UnplannableError("its views nest too deeply")
        outside_reads = self._findings.outside_reads
        pieces, item = self._analyse(view)
        pieces = ["(", *pieces, "\n)"]
        if view.aliases:
            pieces = [
                "(FROM ",
                *pieces,
                f" AS {identifier(view.name)}({identifiers(view.aliases)}))",
            ]
        if id(node) not in self._leftmost and (
            self._findings.outside_reads > outside_reads
            or not view_hoisting.ignores_outer_columns(without_rows(pieces), self._findings.binds)
        ):
            pieces, item = view_hoisting.marked(view.id, pieces), replace(item, block=None)
        self._replace(node, view, pieces)
        block = item.block and renamed(item.block, view.aliases)
        return replace(item, outputs=scopes.renamed(item.outputs, view.aliases), block=block)

    @cached_property
    def _leftmost(self) -> set[int]:
        return view_hoisting.leftmost_tables(self._root)

    def _replace(self, node: Node, relation: Table | View, pieces: list[Piece]) -> None:
        self._template.replace_table(node, pieces, node["table_name"])
        if "alias" not in node:
            self._qualifiers.drop_for(relation)

    def _is_held(self, name: Name) -> bool:
        """Whether DuckDB has its rows in memory."""
        if self._namespace.is_temporary(name):
            return fold_case(name[-1]) not in self._namespace.private.views
        return name[-1].startswith(REGISTERED_PREFIX) and not self._namespace.find(name)

    def _held(self, name: Name) -> FromItem:
        columns = self._findings.held_columns(name)
        self._findings.has_unknown_table |= columns is None
        outputs = None if columns is None else [OutputColumn(fold_case(each)) for each in columns]
        return FromItem(outputs=outputs, excerpt=lambda: [identifier(*name)])

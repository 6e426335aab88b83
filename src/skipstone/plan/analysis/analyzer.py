"""The analyzer: walks a query's syntax tree, and finds each table with its columns and predicates.

The result is the user's own text with holes in it, for the tables and for the literals that may
vary:

    SELECT a FROM t WHERE b < 5
    SELECT a FROM <t: the columns a and b, where b < literal 0> AS "t" WHERE b < <literal 0>

A view is analysed in its turn, and its text takes the place of its name. Every table in the tree
must be accounted for, or the query is *unplannable*: it then runs as written, on full scans.

The text with holes is a *template*. A column's *origin* is the table, and the expression over it,
that the column's values come from. Filters are pushed down along origins. A *probe query* is a
small query that runs first, to find the join keys by which a table can be pruned.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

from skipstone.common.identifiers import DEFAULT_SCHEMA, TEMP, fold_case
from skipstone.model.schema.definitions import View
from skipstone.plan.analysis import limit_pushdown, scopes
from skipstone.plan.analysis.direct_shapes import find_direct_shape
from skipstone.plan.analysis.from_items import AnalysisContext, FromResolver
from skipstone.plan.analysis.predicate_pushdown import PredicatePushdown, Subquery
from skipstone.plan.analysis.query_block_finder import QueryBlockFinder
from skipstone.plan.analysis.scopes import FromItem, OutputColumn, Outputs, Scope
from skipstone.plan.analysis.sql_template import QualifierRemover, SqlTemplate, TemplatePart
from skipstone.plan.analysis.table_refs import (
    ColumnLineage,
    OpaqueSource,
    TableRef,
    with_opaque_alias,
)
from skipstone.plan.analysis.time_travel import CHANGES
from skipstone.plan.analysis.view_hoisting import hoisted
from skipstone.plan.expr import duckdb_ast
from skipstone.plan.expr.constants import CLOCK_WORDS, ConstantExpr, parse_constant
from skipstone.plan.expr.duckdb_ast import UnplannableError
from skipstone.plan.expr.expressions import ExprBuilder
from skipstone.plan.expr.parameterize import Node, SourceText

TAKES_TABLE_NAMES = frozenset({"query", "query_table", "histogram", "histogram_values"})
"""DuckDB's table functions that read a table which the syntax tree does not show."""

# DuckDB names such a select item after a column or field in it, and not after its own text.
_NAMED_AFTER_A_COLUMN = ("POSITIONAL_REFERENCE", "STRUCT_EXTRACT", "COLLATE")
# For each kind of join: whether ON removes rows of the left side, and rows of the right side.
_FILTERED_BY_ON = {
    "INNER": (True, True),
    "SEMI": (True, True),
    "LEFT": (False, True),
    "ANTI": (False, True),
    "RIGHT": (True, False),
    "FULL": (False, False),
    "OUTER": (False, False),
}


@dataclass(frozen=True)
class _Context:
    """What a query inherits from the queries around it.

    Attributes:
        ctes: The CTEs that are visible, by name.
        pending: The names of CTEs that may or may not be visible, such as later ones of the same
            WITH.
        names_matter: Whether a query around this one may refer to its columns by name.
        outer: The scope of the query in whose WHERE or select list this one stands.
        keeps_items: Whether an ORDER BY outside may repeat an item of this query's select list,
            which must then stay recognisable.
    """

    ctes: Mapping[str, FromItem]
    pending: frozenset[str] = frozenset()
    names_matter: bool = False
    outer: Scope | None = None
    keeps_items: bool = False


class Analyzer:
    """The analysis of one text: a statement's query, or that of a view which it reads.

    Args:
        statement: What is shared by all the texts of the statement. The analysis adds to it.
        views: The views that the text is nested in, outermost first. The last is the text's own.
    """

    def __init__(
        self, source: SourceText, statement: AnalysisContext, views: tuple[View, ...] = ()
    ) -> None:
        self._source = source
        self._statement = statement
        self._views = views
        self._template = SqlTemplate(source)
        root = statement.parse(source.text)
        if root is None:
            raise UnplannableError("DuckDB gives no syntax tree for it")
        self._root = root
        self._mention_counts: Counter[str] = Counter()
        self._unvisited: set[int] = set()
        self._analysed: dict[int, list[tuple[Node, FromItem, int]]] = {}
        self._edits_of_copies = 0
        self._subquery_types: dict[int, str] = {}  # such as "EXISTS", by the `id` of the query
        self._qualifiers = QualifierRemover(self._template)
        self._resolver = FromResolver(
            statement, views, root, self._template, self._qualifiers, self._constant, self._view
        )
        self._exprs = ExprBuilder(self._constant, statement.is_pure)
        self._pushdown = PredicatePushdown(
            self._exprs, self._qualifiers.unqualified, statement.joins
        )
        self._finder = statement.query_blocks and QueryBlockFinder(
            statement.query_blocks, self._template, source, statement.parse, self._exprs,
            self._qualifiers.unqualified,
        )  # fmt: skip
        self._prepare()

    def run(self) -> tuple[list[TemplatePart], FromItem]:
        """Return the text as template parts, and the query as an item of FROM.

        Raises:
            UnplannableError: If the text cannot be rewritten with certainty.
        """
        item = self._query(self._root, _Context({}, names_matter=bool(self._views)))
        if self._unvisited:
            raise UnplannableError("a table stands in an unusual place")
        parts = self._template.parts()
        return parts if self._views else hoisted(parts, self._root), item

    def _prepare(self) -> None:
        """Make a first pass over the tree, to note its tables and parameterize its literals."""
        for node in duckdb_ast.walk(self._root):
            kind = node.get("type")
            self._qualifiers.observe(node)
            if kind == "TABLE_FUNCTION":
                self._statement.table_functions.add(name := duckdb_ast.function_name(node))
                self._statement.external_reads += (
                    name not in duckdb_ast.DETERMINISTIC_TABLE_FUNCTIONS
                )
                if name in TAKES_TABLE_NAMES:
                    raise UnplannableError(f"it calls {name}()")
            elif kind == "BASE_TABLE":
                self._unvisited.add(id(node))
                self._mention_counts[fold_case(node["table_name"])] += 1
            elif kind == "VALUE_CONSTANT" and "literal" in node:
                self._source.parameterize(node)
            elif kind == "OPERATOR_CAST" and _is_literal_without_location(node["child"]):
                self._source.parameterize(node["child"], typed_literal=node)

    def _query(self, node: Node, context: _Context) -> FromItem:
        """Analyse a SELECT, a set operation or a recursive CTE."""
        context = self._with(node, context)
        if node["type"] == "SELECT_NODE":
            return self._select(node, context)
        context = replace(
            context, outer=None, keeps_items=context.keeps_items or duckdb_ast.orders_by_items(node)
        )
        with self._repeating(context.keeps_items):
            self._subqueries(node.get("modifiers"), context)
        if node["type"] == "RECURSIVE_CTE_NODE":
            name = fold_case(node["cte_name"])
            self._query(node["left"], replace(context, pending=context.pending | {name}))
            self._query(node["right"], replace(context, ctes={**context.ctes, name: FromItem()}))
            return FromItem()
        if node["type"] != "SET_OPERATION_NODE":
            raise UnplannableError("it holds a statement that is not a query")
        if by_name := node["setop_type"] == "UNION_BY_NAME":
            context = replace(context, names_matter=True)
        branches = [self._query(child, context).outputs for child in node["children"]]
        if node["setop_type"] == "UNION" and duckdb_ast.rows_are_independent(node):
            return FromItem(outputs=scopes.union_outputs(branches))
        return FromItem(outputs=None if by_name else scopes.without_origins(branches[0]))

    def _with(self, node: Node, context: _Context) -> _Context:
        """Analyse the query's CTEs, and return the context in which they are visible."""
        entries = node.get("cte_map", {}).get("map", [])
        self._statement.cte_names.update(fold_case(entry["key"]) for entry in entries)
        for i, entry in enumerate(entries):
            name, cte = fold_case(entry["key"]), entry["value"]
            later = {fold_case(each["key"]) for each in entries[i + 1 :]}
            inner = _Context(context.ctes, context.pending | later, names_matter=True)
            item = self._query(cte["query_node"], inner)
            item = replace(item, outputs=scopes.renamed(item.outputs, cte.get("aliases", ())))
            # One reader's filter must not take rows away from another.
            if self._mention_counts[name] > 1:
                item = FromItem(outputs=scopes.without_origins(item.outputs))
            item = replace(item, excerpt=partial(self._cte_excerpt, entry, inner), query_block=None)
            context = replace(context, ctes={**context.ctes, name: item})
        return context

    def _select(self, node: Node, context: _Context) -> FromItem:
        self._note_names(fold_case(item.get("alias", "")) for item in node["select_list"])
        outer, context = context.outer, replace(context, outer=None)
        use = self._subquery_types.get(id(node), "")
        is_only_tested = use == "EXISTS" and duckdb_ast.is_bare_star(node)
        referenced = duckdb_ast.ReferencedColumns(
            node | {"select_list": []} if is_only_tested else node
        )
        scope = self._from(node["from_table"], context, referenced)
        if "sample" in node:  # it is drawn before the filter
            scope = self._in_table_order(scope)
        sole_table = scope.sole_table
        if where := node.get("where_clause"):
            subqueries = self._subqueries(where, replace(context, outer=scope))
            if not self._pushdown.apply(where, scope, scope, subqueries):
                sole_table = None
            if outer:
                self._pushdown.correlate(node, scope, outer)
        with self._repeating(context.keeps_items or duckdb_ast.may_repeat_subquery(node)):
            handled_elsewhere = ("cte_map", "from_table", "select_list", "where_clause")
            self._subqueries(
                [value for key, value in node.items() if key not in handled_elsewhere], context
            )
            outputs = self._select_list(node["select_list"], scope, context)
        if not duckdb_ast.rows_are_independent(node):
            outputs = scopes.without_origins(outputs)
        if sole_table:
            sole_table = self._push_down_limit(node, scope, sole_table, context)
        if node is self._root and not self._views:
            top_k = partial(limit_pushdown.find_top_k, node, self._exprs, source=self._source)
            self._statement.direct_shape = find_direct_shape(
                node, scope, self._pushdown, self._source, top_k
            )
        view = self._views[-1] if self._views and node is self._root else None
        may_change = not context.keeps_items
        query_block = self._finder.find(node, view, may_change, use) if self._finder else None
        return FromItem(outputs=outputs, sole_table=sole_table, query_block=query_block)

    def _select_list(self, items: list[Node], scope: Scope, context: _Context) -> Outputs:
        outputs: Outputs = []
        for item in items:
            edits = self._edit_count
            self._subqueries(item, replace(context, outer=scope))
            if self._edit_count > edits and "alias" not in item:
                self._note_name_change(context)
            columns = self._select_item(item, scope, context)
            outputs = None if outputs is None or columns is None else outputs + columns
        return outputs

    @contextmanager
    def _repeating(self, applies: bool) -> Iterator[None]:
        """If `applies`, set `is_repeated` on the table references that are found meanwhile."""
        earlier = set(self._template.references()) if applies else set()
        yield
        for reference in set(self._template.references()) - earlier if applies else ():
            reference.is_repeated = True

    def _push_down_limit(
        self, node: Node, scope: Scope, sole_table: TableRef, context: _Context
    ) -> TableRef | None:
        """Push the LIMIT or the aggregates of a SELECT over one table down to that table.

        Return the reference if the SELECT passes its rows on one for one, so that an outer query
        can still push something down.
        """
        trace = partial(self._pushdown.expr_of, scope, sole_table)
        if not limit_pushdown.passes_rows(node, self._exprs):
            if not context.keeps_items:
                limit_pushdown.push_down_aggregates(
                    node, sole_table, self._exprs, trace, self._template
                )
            return None
        sole_table.pushdown = limit_pushdown.find_top_k(node, self._exprs, trace, self._source)
        return None if "modifiers" in node else sole_table

    def _select_item(self, item: Node, scope: Scope, context: _Context) -> Outputs:
        """Return the columns that one select item gives, or None if they are unknown."""
        alias = fold_case(item["alias"]) if "alias" in item else None
        if item["class"] == "COLUMN_REF":
            name = alias or fold_case(item["column_names"][-1])
            return [OutputColumn(name, self._pushdown.origins(scope, item))]
        if alias is None and self._qualifiers.are_dropped_in(item):
            self._note_name_change(context)
        if item["class"] == "STAR":
            return scope.star(item) if alias is None else None
        if duckdb_ast.may_expand(item) or (alias is None and item["type"] in _NAMED_AFTER_A_COLUMN):
            return None
        is_outermost = any(item is each for each in self._root.get("select_list", ()))
        is_read = bool(self._views) or not is_outermost
        return [OutputColumn(alias, self._pushdown.origins(scope, item) if is_read else ())]

    def _note_name_change(self, context: _Context) -> None:
        """Note that an edit changes a column's name, which DuckDB makes from the column's text."""
        if context.names_matter:
            raise UnplannableError("a subquery has a column that is named after a table in it")
        self._statement.changes_names = True

    def _subqueries(self, expressions: object, context: _Context) -> dict[int, Subquery]:
        """Analyse the subqueries in these expressions. Return them by the `id` of their nodes."""
        found, inner = {}, replace(context, names_matter=False)
        for node in duckdb_ast.walk(expressions, into_subqueries=False):
            if node.get("class") == "SUBQUERY":
                self._subquery_types[id(node["subquery"]["node"])] = node["subquery_type"]
                item = self._subquery(node["subquery"]["node"], inner)
                if self._finder:
                    self._finder.sources[id(node)] = item.query_block
                found[id(node)] = Subquery(item, partial(self._excerpt, node, context))
        return found

    def _subquery(self, query: Node, context: _Context) -> FromItem:
        """Analyse a subquery once, though the tree may have copies of it.

        DuckDB copies the operand of CASE to each WHEN, and a named window to each use.
        """
        locations = (
            each["query_location"] for each in duckdb_ast.walk(query) if "query_location" in each
        )
        location = next(locations, None)
        earlier = [] if location is None else self._analysed.setdefault(location, [])
        for original, item, edits in earlier:
            if original == query:
                self._unvisited -= set(map(id, duckdb_ast.walk(query)))
                self._edits_of_copies += edits
                return item
        before = self._edit_count
        item = self._query(query, context)
        earlier.append((query, item, self._edit_count - before))
        return item

    @property
    def _edit_count(self) -> int:
        return self._template.edit_count + self._edits_of_copies

    def _excerpt(self, node: Node, context: _Context) -> list[object] | None:
        """Return the parts of a subquery or table function, if a probe query would get its rows."""
        is_deterministic = self._is_deterministic(node.get("subquery", node), context)
        return list(self._template.excerpt(node) or ()) if is_deterministic else None

    def _cte_excerpt(self, entry: Node, context: _Context) -> list[object] | None:
        """Return the parts of a query of a CTE's rows, if a probe query would get the same rows."""
        query, aliases = entry["value"]["query_node"], entry["value"].get("aliases", ())
        if not self._is_deterministic(query, context):
            return None
        body = self._template.cte_body(entry["key"], query)
        return ["(FROM ", *with_opaque_alias(body, aliases), ")"] if body else None

    def _is_deterministic(self, query: Node, context: _Context) -> bool:
        def is_table(table: Node) -> bool:
            name = duckdb_ast.name_of(table)
            if "at_clause" in table or fold_case(name[-1]) in {*context.ctes, *context.pending}:
                return False
            return self._resolver.is_table_or_in_memory(name)

        return duckdb_ast.is_deterministic(query, is_table, self._exprs.is_pure_scalar)

    def _constant(self, node: Node) -> ConstantExpr | None:
        """Return the node as a constant, or None unless it certainly is one."""
        constant = None
        with suppress(RecursionError):
            constant = parse_constant(node, self._source)
        may_be_column = (
            constant and constant.reads_clock and not self._statement.clock_words_are_free
        )
        return None if may_be_column and CLOCK_WORDS & duckdb_ast.column_names(node) else constant

    def _note_names(self, names: Iterable[str | None] | None) -> None:
        """Note the names that are in scope. None means that some of them are unknown.

        `current_date` means the clock only where no column or alias may have that name.
        """
        if names is None or not CLOCK_WORDS.isdisjoint(names):
            self._statement.clock_words_are_free = False

    def _from(
        self, node: Node, context: _Context, referenced: duckdb_ast.ReferencedColumns | None
    ) -> Scope:
        """Analyse a FROM clause or a part of one, and return its scope.

        Args:
            referenced: The columns that the SELECT may read, or None if it needs them all.
        """
        kind, item = node["type"], FromItem()
        aliases = node.get("column_name_alias", ())
        if kind == "EMPTY":
            return Scope()
        if kind == "JOIN":
            scope = self._join(node, context, referenced)
        else:
            if kind == "BASE_TABLE":
                item = self._named(node, context, None if aliases else referenced)
            elif kind == "SUBQUERY":
                item = self._query(node["subquery"]["node"], replace(context, names_matter=True))
            elif kind == "SHOW_REF":
                self._describe(node, context)
            elif kind == "PIVOT":
                self._from(node["source"], context, None)
            elif kind == "TABLE_FUNCTION" and duckdb_ast.function_name(node) == CHANGES:
                item = FromItem(outputs=self._resolver.changes(node))
            elif kind in ("TABLE_FUNCTION", "EXPRESSION_LIST"):
                self._statement.reads_only_lake &= kind == "EXPRESSION_LIST"
                self._subqueries(node, replace(context, names_matter=True))
                if kind == "EXPRESSION_LIST":
                    item = FromItem(
                        outputs=[OutputColumn(f"col{at}") for at in range(len(node["values"][0]))]
                    )
            else:
                raise UnplannableError("its FROM clause is of an unusual kind")
            if self._finder:
                self._finder.sources[id(node)] = item.query_block
            alias = duckdb_ast.alias_of(node)
            outputs = scopes.renamed(item.outputs, aliases)
            self._note_names(None if outputs is None else [alias, *(name for name, _ in outputs)])
            if kind in ("SUBQUERY", "TABLE_FUNCTION"):
                item = replace(item, excerpt=partial(self._excerpt, node, context))
            opaque = (
                ColumnLineage(OpaqueSource(item.excerpt, aliases), None) if item.excerpt else None
            )
            scope = Scope((FromItem(alias, outputs, item.sole_table, opaque),))
        return self._in_table_order(scope) if "sample" in node else scope

    def _describe(self, node: Node, context: _Context) -> None:
        """Analyse a DESCRIBE or the like.

        Its tables usually stay as written, since DuckDB has an empty table of the same name and
        columns for each (the shadow catalog). Only SUMMARIZE reads rows.
        """
        if node.get("show_type") == "SUMMARY":
            raise UnplannableError("it is a SUMMARIZE")
        if "query" in node and any(map(_is_time_travel, duckdb_ast.walk(node))):
            self._query(node["query"], replace(context, names_matter=True))
        elif self._views and self._may_describe_another_table():
            raise UnplannableError("a view describes a table whose name means another outside it")
        self._statement.external_reads += 1
        self._statement.describes, self._statement.reads_only_lake = True, False
        self._unvisited -= {id(each) for each in duckdb_ast.walk(node)}

    def _may_describe_another_table(self) -> bool:
        """Whether a name that a view describes may mean another table once the view is inlined.

        DuckDB looks the name up where the view's text stands, and not in the view's schema.
        """
        first = (*self._statement.namespace.search_path, DEFAULT_SCHEMA)[0]
        is_elsewhere = fold_case(self._views[-1].schema) not in (first, TEMP)
        return is_elsewhere or not self._statement.cte_names.isdisjoint(self._mention_counts)

    def _join(
        self, node: Node, context: _Context, referenced: duckdb_ast.ReferencedColumns | None
    ) -> Scope:
        """Analyse a join, push its condition down to both sides, and return its scope."""
        left = self._from(node["left"], context, referenced)
        if referenced and node["join_type"] in ("SEMI", "ANTI"):  # no star shows the right side
            referenced = referenced.without_plain_stars()
        right = self._from(node["right"], context, referenced)
        subqueries = self._subqueries(node.get("condition"), context)
        kind, method = node["join_type"], node.get("ref_type", "REGULAR")
        if method not in ("REGULAR", "NATURAL", "CROSS", "ASOF") or kind not in _FILTERED_BY_ON:
            both = self._in_table_order(scopes.side_by_side(left, right))
            return replace(both, is_natural=True)
        if method == "ASOF":  # which row is nearest depends on all the others
            right = right.above_join(blocked=True)
        else:
            on_left, on_right = _FILTERED_BY_ON[kind]
            sides = left.above_join(blocked=not on_left), right.above_join(blocked=not on_right)
            if condition := node.get("condition"):
                filterable, both = scopes.side_by_side(*sides), scopes.side_by_side(left, right)
                self._pushdown.apply(condition, filterable, both, subqueries)
            self._pushdown.apply_using(node, sides[0], right)
            self._pushdown.apply_using(node, sides[1], left)
            if kind in ("LEFT", "RIGHT"):
                self._pushdown.apply_outer(node, *(left, right)[:: 1 if kind == "LEFT" else -1])
        if kind in ("SEMI", "ANTI"):
            return left.above_join()
        keeps_left = kind in ("INNER", "LEFT")
        left = left.above_join(padded=not keeps_left)
        scope = scopes.side_by_side(left, right.above_join(padded=kind not in ("INNER", "RIGHT")))
        using = map(fold_case, node.get("using_columns", ()))
        merged = {name: left.origins((name,)) if keeps_left else () for name in using}
        is_natural = scope.is_natural or method == "NATURAL"
        return replace(scope, merged=scope.merged | merged, is_natural=is_natural)

    def _in_table_order(self, scope: Scope) -> Scope:
        """Forbid reordering and skipping below something that depends on order, like a sample.

        Any table that has been found so far may feed that operator, so all of them must keep their
        order. Return the scope without origins.
        """
        for reference in self._template.references():
            reference.keeps_order = True
        return scope.above_join(blocked=True)

    def _named(
        self, node: Node, context: _Context, referenced: duckdb_ast.ReferencedColumns | None
    ) -> FromItem:
        """Return what a name in FROM stands for. A CTE comes before anything else."""
        self._unvisited.discard(id(node))
        name = duckdb_ast.name_of(node)
        if (
            len(name) == 1
            and fold_case(name[0]) in context.pending
            and self._resolver.is_name_in_use(name)
        ):
            raise UnplannableError(f'"{name[0]}" names both a table and a CTE')
        if len(name) == 1 and fold_case(name[0]) in context.ctes:
            return context.ctes[fold_case(name[0])]
        return self._resolver.item(node, referenced)

    def _view(self, view: View) -> tuple[list[TemplatePart], FromItem]:
        return Analyzer(SourceText(view.sql), self._statement, (*self._views, view)).run()


def _is_literal_without_location(node: Node) -> bool:
    return "literal" in node and "query_location" not in node


def _is_time_travel(node: Node) -> bool:
    is_function = node.get("type") == "TABLE_FUNCTION"
    return "at_clause" in node or (is_function and duckdb_ast.function_name(node) == CHANGES)

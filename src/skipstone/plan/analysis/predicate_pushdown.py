"""Predicate pushdown: records what a WHERE or an ON demands of each source of rows.

A source is a table, or another item of FROM. A condition on one source becomes one of that source's
predicates. A condition between two becomes a `JoinFilter`, by which one side's join keys, read
first by a small *probe query*, can prune the other:

    t.a < 5                          a predicate of t
    t.a = u.b                        join filters from u to t, and from t to u
    t.a IN (SELECT b FROM u)         the same two
    t.a > (SELECT max(b) FROM u)     a join filter from the subquery to t

Conditions follow each column's *origins*: the sources, and the expressions over them, that its
values come from. A source is *padded* if an outer join may put NULLs in the place of its columns.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from skipstone.common.identifiers import Name, fold_case
from skipstone.plan.analysis.join_equivalences import conjunct_nodes, join_filters_between
from skipstone.plan.analysis.scopes import FromItem, Scope, side_by_side
from skipstone.plan.analysis.table_refs import (
    ColumnLineage,
    Excerpt,
    JoinFilter,
    OpaqueSource,
    TableRef,
)
from skipstone.plan.expr.expressions import (
    COMPARISONS,
    Expr,
    ExprBuilder,
    columns_in,
    is_understood,
    propagates_null,
    reads_clock,
    simple_call_arguments,
    sql_parts,
    substituted,
)
from skipstone.plan.expr.parameterize import Node
from skipstone.plan.expr.predicates import SWAPPED, predicate_of

_JOINING = ("=", "<", "<=", ">", ">=")
_BARE_SELECT = {"type", "cte_map", "select_list", "from_table", "aggregate_handling"}
BARE_STAR = {"class", "type", "relation_name", "query_location", "query_location_length"}


class Subquery(NamedTuple):
    """An analysed subquery that stands in an expression."""

    item: FromItem
    excerpt: Excerpt

    @property
    def origins(self) -> tuple[ColumnLineage, ...]:
        """The origins of its column, or none unless it has exactly one column."""
        outputs = self.item.outputs
        return outputs[0].origins if outputs and len(outputs) == 1 else ()

    def origins_of_keys(self) -> tuple[ColumnLineage, ...]:
        """Return where a probe query gets the values: the column's one origin, or the subquery."""
        if len(self.origins) == 1:
            return self.origins
        return _first_column(self.excerpt)


class PredicatePushdown:
    """Pushes the conditions of one text down to their sources.

    Args:
        unqualified: Removes a replaced table's schema and catalog from a column's name.
        joins: The statement's join filters, which this adds to.
    """

    def __init__(
        self, exprs: ExprBuilder, unqualified: Callable[[Name], Name], joins: list[JoinFilter]
    ) -> None:
        self._exprs = exprs
        self._unqualified = unqualified
        self._joins = joins
        # By a padded source: the filters that apply once something rejects its NULL padding.
        self._if_matched: dict[object, list[JoinFilter]] = {}
        # By the `id` of a subquery's SELECT: the filters that apply if it stands in an EXISTS.
        self._correlations: dict[int, list[JoinFilter]] = {}

    def origins(self, scope: Scope, expression: Node) -> tuple[ColumnLineage, ...]:
        """Return the origins of an expression in the syntax tree."""
        return scope.trace(self.read(expression))

    def expr_of(self, scope: Scope, reference: TableRef, expression: Node) -> Expr:
        """Return the expression over the reference's columns, or None if it has other origins."""
        origins = self.origins(scope, expression)
        return origins[0].expr if [each.source for each in origins] == [reference] else None

    def apply(
        self, condition: Node, scope: Scope, whole: Scope, subqueries: Mapping[int, Subquery]
    ) -> bool:
        """Push a condition down, as predicates and as join filters.

        Return whether there is just one table, whose predicates now say all that the condition
        does.

        Args:
            scope: Has origins only for the sources whose rows the condition removes. For the ON of
                a LEFT JOIN, those are the right side's.
            whole: The same scope with all its origins. Any of these may supply join keys.
            subqueries: The condition's subqueries, by the `id` of their nodes.
        """
        for node in conjunct_nodes(condition):
            if listed := self.list_test(node):
                self._joins += join_filters_between(
                    self.origins(scope, listed[0]), _items_of(listed[1])
                )
            elif node["class"] == "SUBQUERY":
                self._apply_subquery(node, scope, whole, subqueries[id(node)])
            for one, operator, other in _comparisons(node):
                if subqueries and (keys := self._scalar(other, subqueries)):
                    self._joins += join_filters_between(self.origins(scope, one), keys, operator)
        self._joins += self._equalities(condition, scope, whole)
        expr = self.read(condition)
        predicate = predicate_of(expr)
        filtered, is_all = scope.filter(predicate) if predicate else ([], False)
        for source in filtered:
            self._joins += self._if_matched.pop(source, ())
        return is_all and is_understood(expr)

    def apply_outer(self, join: Node, preserved: Scope, padded: Scope) -> None:
        """Note the join filters that apply if an outer join turns out to be an inner one.

        The join becomes an inner one if a later filter rejects the padded rows. Only matched rows
        pass in `t LEFT JOIN u ON t.k = u.k WHERE u.b = 1`, so u's keys can prune t.
        """
        found = self._using(join, preserved, padded)
        if condition := join.get("condition"):
            targets = side_by_side(preserved, padded.above_join(blocked=True))
            found += self._equalities(
                condition, targets, side_by_side(preserved.above_join(blocked=True), padded)
            )
        for each in found:
            self._if_matched.setdefault(each.keys.source, []).append(each)

    def apply_using(self, join: Node, targets: Scope, keys: Scope) -> None:
        """Add the join filters of a USING or NATURAL join, by which `keys` prunes `targets`."""
        self._joins += self._using(join, targets, keys)

    def _using(self, join: Node, targets: Scope, keys: Scope) -> list[JoinFilter]:
        names = [(name,) for name in join.get("using_columns", ())]
        if join.get("ref_type") == "NATURAL":
            known = (each for item in targets.items for each in item.outputs or ())
            names = [(name,) for name, _ in known if name and any(i.has(name) for i in keys.items)]
        return [
            j
            for name in names
            for j in join_filters_between(targets.origins(name), keys.origins(name))
        ]

    def _equalities(self, condition: Node, targets: Scope, keys: Scope) -> Iterator[JoinFilter]:
        for node in conjunct_nodes(condition):
            for one, operator, other in _comparisons(node):
                if operator == "=" and "literal" not in one and "literal" not in other:
                    yield from join_filters_between(
                        self.origins(targets, one), self.origins(keys, other)
                    )

    def correlate(self, select: Node, scope: Scope, outer: Scope) -> None:
        """Add join filters for the equalities between a subquery's columns and the outer query's.

        The outer query's keys can always prune the subquery. The reverse holds only under EXISTS,
        so those filters are set aside for `apply`.
        """
        aliases = {fold_case(item.get("alias", "")) for item in select["select_list"]}
        for node in conjunct_nodes(select["where_clause"]):
            for inner, _, other in _comparisons(node) if node["type"] == "COMPARE_EQUAL" else ():
                names = columns_in(self.read(other))
                if all(scope.lacks(name) and fold_case(name[0]) not in aliases for name in names):
                    ours, theirs = self.origins(scope, inner), self.origins(outer, other)
                    self._joins += join_filters_between(ours, theirs)
                    self._correlations.setdefault(id(select), []).extend(
                        join_filters_between(theirs, ours)
                    )

    def _scalar(self, expression: Node, subqueries: Mapping[int, Subquery]) -> list[ColumnLineage]:
        """Return the origins of an expression that is made of one scalar subquery and constants."""
        found: list[Subquery] = []

        def subquery(node: Node) -> Expr:
            if node.get("subquery_type") != "SCALAR":
                return None
            found.append(subqueries[id(node)])
            return ()  # a column with no name stands for the subquery

        expr = replace(self._exprs, special=subquery).read(expression)
        if (
            len(found) != 1
            or columns_in(expr) != [()]
            or not (is_understood(expr) and propagates_null(expr, may_be_list=False))
        ):
            return []
        return [
            key._replace(expr=substituted(expr, {(): key.expr}.get))
            for key in found[0].origins_of_keys()
        ]

    def list_test(self, node: Node) -> tuple[Node, Expr] | None:
        """Return x and the list, for `x IN list` or `x = ANY (list)` of constants."""
        arguments: list[Node] = []
        if node.get("function_name", "").lower() in ("contains", "list_contains"):
            arguments = simple_call_arguments(node) or []
        elif node.get("comparison_type") == "COMPARE_EQUAL":
            select = node["subquery"]["node"]
            [item, *others] = select.get("select_list", [{}])
            has_no_from = select.get("from_table") == {"type": "EMPTY"}
            is_bare = has_no_from and select.keys() <= _BARE_SELECT
            if is_bare and not others and item.get("function_name", "").lower() == "unnest":
                arguments = [*(simple_call_arguments(item) or ()), node["child"]]
        items = self._exprs.read(arguments[0]) if len(arguments) == 2 else None
        if items is None or not is_understood(items) or columns_in(items) or reads_clock(items):
            return None
        return arguments[1], items

    def _apply_subquery(self, node: Node, scope: Scope, whole: Scope, subquery: Subquery) -> None:
        """Add the join filters of `x IN (subquery)` or `EXISTS (subquery)`."""
        select = node["subquery"]["node"]
        if node["subquery_type"] == "ANY" and node["comparison_type"] == "COMPARE_EQUAL":
            if targets := self.origins(scope, node["child"]):
                self._joins += join_filters_between(targets, subquery.origins_of_keys())
            self._joins += join_filters_between(
                subquery.origins, self.origins(whole, node["child"])
            )
        elif node["subquery_type"] == "EXISTS" and _is_empty_without_rows(select):
            self._joins += self._correlations.get(id(select), ())

    def read(self, expression: Node) -> Expr:
        """Return a node of the syntax tree as an expression whose columns are still names."""
        return substituted(self._exprs.read(expression), self._unqualified)


def _first_column(excerpt: Excerpt) -> tuple[ColumnLineage, ...]:
    """Return the origin of the first column of a query that is treated as opaque."""
    return FromItem(opaque=ColumnLineage(OpaqueSource(excerpt, ["first"]), None)).origins("first")


def _items_of(items: Expr) -> tuple[ColumnLineage, ...]:
    """Return the origin of the items of a constant list."""
    # list_distinct takes only a list, where contains and unnest also take other things.
    parts = ["(SELECT unnest(list_distinct(", *sql_parts(items), ")))"]
    return _first_column(lambda: parts)


def _comparisons(node: Node) -> list[tuple[Node, str, Node]]:
    """Return a comparison both ways round, as `a < b` and `b > a`. For other nodes, nothing."""
    operator = COMPARISONS.get(node["type"], "") if node["class"] == "COMPARISON" else ""
    if operator not in _JOINING:
        return []
    return [
        (node["left"], operator, node["right"]),
        (node["right"], SWAPPED[operator], node["left"]),
    ]


def _is_empty_without_rows(select: Node) -> bool:
    """Whether the SELECT certainly gives no row if none passes its WHERE, unlike an aggregate."""
    items = select.get("select_list", ())
    return select.keys().isdisjoint({"having", "group_sets", "modifiers", "qualify"}) and all(
        item["class"] in ("CONSTANT", "COLUMN_REF") or item.keys() <= BARE_STAR for item in items
    )

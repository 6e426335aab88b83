"""Builds a query block from a SELECT, or says why the SELECT is not one.

A query block is a SELECT that only joins, filters and groups tables of the lake, in a normal form
that can be matched with materialized views. After a match its SQL is printed anew, so names must be
resolved just as DuckDB resolves them. Wherever that is in doubt, the SELECT is refused. A literal
that decides the SELECT's meaning, as in `GROUP BY 1`, is *pinned*: the result serves only queries
with the same value there.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

from skipstone.common.identifiers import Name, fold_case
from skipstone.model.schema.definitions import Column
from skipstone.plan.analysis.opaque_operands import is_opaque, outer_reference, read_subquery
from skipstone.plan.analysis.query_blocks import (
    AGGREGATES,
    COUNT,
    COUNT_STAR,
    MAX,
    MIN,
    QueryBlock,
    aggregate,
    aggregates_in,
    and_parts,
    is_aggregate,
    next_occurrence,
)
from skipstone.plan.analysis.table_refs import Order, TableRef
from skipstone.plan.analysis.windows import has_grouping, has_window, read_grouping, read_window
from skipstone.plan.expr import duckdb_ast
from skipstone.plan.expr.constants import ConstantExpr, call_arguments
from skipstone.plan.expr.expressions import (
    CASE,
    Expr,
    ExprBuilder,
    FunctionExpr,
    call,
    is_understood,
    with_fields,
)
from skipstone.plan.expr.parameterize import LiteralSlot, Node, SourceText

OTHER_SOURCE = "reads a CTE, a subquery that does more than filter, or no current table of the lake"

_NULL, _ONE = ConstantExpr(("NULL",), atom="NULL"), ConstantExpr(("(1)",), atom="1")
_PLAIN_STAR = {"class", "type", "relation_name", "exclude_list", "query_location"}
_AGGREGATE_SYNONYMS = {"mean": "AVG", "count_star": COUNT}


class NotAQueryBlockError(Exception):
    """The SELECT is not a query block. The message follows "the query", as in "has a sample"."""


@dataclass(frozen=True)
class _AggregateExprBuilder(ExprBuilder):
    """An `ExprBuilder` that also knows the aggregates that can be rolled up.

    It normalises them: `count(1)` becomes `count(*)`, and `sum(x) FILTER (c)` becomes
    `sum(CASE WHEN c THEN x ELSE NULL END)`.
    """

    def read(self, node: Node, depth: int = 0) -> Expr:
        if node["class"] == "SUBQUERY":
            return self.special(node)  # it has no arguments, but is no constant
        if node["class"] == "WINDOW":
            return read_window(node, partial(self.read, depth=depth + 1))
        if node["type"] == "GROUPING_FUNCTION" and "children" in node:
            return read_grouping(node, partial(self.read, depth=depth + 1))
        function = fold_case(node.get("function_name", "")) if node["class"] == "FUNCTION" else ""
        name = _AGGREGATE_SYNONYMS.get(function, function.upper())
        if name not in AGGREGATES:
            return super().read(node, depth)
        arguments = call_arguments(node)
        if arguments is None or len(arguments) != (function != "count_star"):
            return None
        if "export_state" in node or "orders" in node.get("order_bys", ()):
            return None
        value = self.read(arguments[0], depth + 1) if arguments else _ONE
        is_distinct = "distinct" in node and name not in (MIN, MAX)
        if name == COUNT and not is_distinct and _is_never_null(value):
            value = _ONE
        if "filter" in node:
            value = call(CASE, [self.read(node["filter"], depth + 1), value, _NULL])
        return (
            COUNT_STAR if name == COUNT and value is _ONE else aggregate(name, value, is_distinct)
        )


class QueryBlockBuilder:
    """Builds the query block of one SELECT. An instance is used once.

    Args:
        unqualified: Removes a replaced table's schema and catalog from a column's name.
        sources: The query block of each item of FROM and of each subquery, or None, by the `id` of
            its node.
        subquery_parts: Returns a subquery's template parts, or None if they are not certain.
        use: "EXISTS", "ANY" or "SCALAR" if the SELECT is a subquery in an expression, or else "".
    """

    def __init__(
        self,
        exprs: ExprBuilder,
        source: SourceText,
        unqualified: Callable[[Name], Name],
        sources: Mapping[int, QueryBlock | None],
        subquery_parts: Callable[[Node], list[Any] | None],
        use: str,
    ) -> None:
        self._exprs = _AggregateExprBuilder(exprs.constant, exprs.is_pure, self._subquery)
        self._subquery_parts, self._use = subquery_parts, use
        self._subqueries: list[list[Any]] = []
        self._source = source
        self._unqualified = unqualified
        self._sources = sources
        self._occurrences: dict[str, TableRef] = {}
        self._conditions: list[Expr] = []
        self._columns_by_alias: dict[str, list[tuple[str | None, Expr]]] = {}
        self._columns: list[tuple[str | None, Expr]] = []
        self._aliases: dict[str, list[Node]] = {}
        self._has_all_columns = False  # an ON clause is read before the tables that follow it

    def read(self, select: Node) -> QueryBlock:
        """Return the SELECT as a query block, or raise NotAQueryBlockError."""
        if select.keys() & {"qualify", "sample"}:
            raise NotAQueryBlockError("has QUALIFY or a sample")
        self._columns = self._from(select["from_table"])
        self._has_all_columns = True
        for item in (each for each in select["select_list"] if "alias" in each):
            self._aliases.setdefault(fold_case(item["alias"]), []).append(item)
        outputs = [each for item in select["select_list"] for each in self._outputs(item)]
        names, items = zip(*outputs, strict=True) if outputs else ((), ())
        if where := select.get("where_clause"):
            self._conditions += and_parts(self._expr(where))
        having = (self._expr(select["having"], is_late=True),) if "having" in select else ()
        query_block = QueryBlock(
            self._occurrences, tuple(self._conditions), items, names, None, having
        )
        for modifier in select.get("modifiers", ()):
            query_block = self._modified(query_block, modifier)
        query_block = replace(query_block, group_keys=self._group_keys(select, query_block))
        query_block = self._with_subqueries(_with_grouping_sets(select, query_block))
        if (
            query_block.is_distinct
            and query_block.group_keys is None
            and not any(map(_is_constant, items))
        ):
            query_block = replace(query_block, group_keys=items, is_distinct=False)
        return query_block.with_canonical_occurrences()

    def _subquery(self, node: Node) -> Expr:
        """Return the node as an opaque operand, if it is a subquery that can be one."""
        inner = self._sources.get(id(node))
        if inner is None or inner.outer_names or not (parts := self._subquery_parts(node)):
            return None
        self._subqueries.append(parts)
        return read_subquery(node, len(self._subqueries) - 1, self._exprs.read)

    def _with_subqueries(self, query_block: QueryBlock) -> QueryBlock:
        """Add the subqueries, and what follows if the SELECT is itself one."""
        keys, orders = query_block.group_keys or (), (each.expr for each in query_block.orders)
        if is_opaque(*query_block.items, *keys, *orders, *aggregates_in(*query_block.having)):
            raise NotAQueryBlockError("has a subquery or an outer column outside its conditions")
        query_block = replace(query_block, subqueries=self._subqueries)
        if self._use in ("EXISTS", "ANY") and query_block.passes_rows:
            query_block = replace(query_block, ignores_repeats=True)
        if self._use == "EXISTS" and query_block.passes_rows:
            if any(isinstance(each, FunctionExpr) for each in query_block.items):
                raise NotAQueryBlockError("computes a value in EXISTS, which DuckDB must check")
            query_block = replace(query_block, items=(_ONE,), names=(None,))
        return query_block

    def _from(self, node: Node) -> list[tuple[str | None, Expr]]:
        """Take in the tables and conditions of a FROM item, and return the columns of its star."""
        if "sample" in node:
            raise NotAQueryBlockError("has a sample")
        if node["type"] == "JOIN":
            return self._join(node)
        query_block, alias = self._sources.get(id(node)), duckdb_ast.alias_of(node)
        if (
            query_block is None
            or not query_block.passes_rows
            or query_block.subqueries
            or any(map(_is_constant, query_block.items))
        ):
            raise NotAQueryBlockError(OTHER_SOURCE)
        names = renamed(query_block, node.get("column_name_alias", ())).names
        known = [name for name in names if name]
        if alias in self._columns_by_alias or len(set(known)) < len(known):
            raise NotAQueryBlockError("has a name twice")
        new_names = {}
        for name, reference in query_block.occurrences.items():
            new_names[name] = next_occurrence(reference.table, self._occurrences)
            self._occurrences[new_names[name]] = reference
        query_block = query_block.with_occurrences(new_names)
        self._conditions += query_block.conditions
        self._columns_by_alias[alias] = list(zip(names, query_block.items, strict=True))
        return self._columns_by_alias[alias]

    def _join(self, node: Node) -> list[tuple[str | None, Expr]]:
        method = node.get("ref_type", "REGULAR")
        is_plain = method in ("REGULAR", "NATURAL", "CROSS") and "alias" not in node
        if node["join_type"] != "INNER" or not is_plain:
            raise NotAQueryBlockError("has a join that is not a plain inner one")
        outer, self._columns_by_alias = self._columns_by_alias, {}
        left, right = self._from(node["left"]), self._from(node["right"])
        shared = list(map(fold_case, node.get("using_columns", ())))
        if method == "NATURAL":
            shared = [name for name, _ in left if name and name in dict(right)]
        for name in shared:
            ours, theirs = (_only(side, name) for side in (left, right))
            if not (
                isinstance(ours, Column) and isinstance(theirs, Column) and ours.type == theirs.type
            ):
                raise NotAQueryBlockError(f'joins by "{name}", which is not of one type')
            self._conditions.append(call("=", [ours, theirs]))
        self._columns = [*left, *(each for each in right if each[0] not in shared)]
        if condition := node.get("condition"):
            self._conditions += and_parts(self._expr(condition))
        if outer.keys() & self._columns_by_alias.keys():
            raise NotAQueryBlockError("has a name twice")
        self._columns_by_alias |= outer
        return self._columns

    def _outputs(self, item: Node) -> list[tuple[str | None, Expr]]:
        """Return the name and the expression of each column that one select item gives."""
        if item["class"] != "STAR":
            own = item["column_names"][-1] if item["class"] == "COLUMN_REF" else None
            name = item.get("alias", own)
            return [(name and fold_case(name), self._expr(item))]
        alias = fold_case(item.get("relation_name", ""))
        columns = self._columns_by_alias.get(alias) if alias else self._columns
        if columns is None or item.keys() - {*_PLAIN_STAR, "query_location_length"}:
            raise NotAQueryBlockError("has a star that is not a plain one")
        excluded = set(map(fold_case, item.get("exclude_list", ())))
        return [each for each in columns if each[0] not in excluded]

    def _group_keys(self, select: Node, query_block: QueryBlock) -> tuple[Expr, ...] | None:
        """Return the GROUP BY expressions, or None if the SELECT does not aggregate."""
        has_aggregates = bool(query_block.having or aggregates_in(*query_block.results))
        if select["aggregate_handling"] != "STANDARD_HANDLING":  # GROUP BY ALL
            ungrouped = [
                each
                for each in query_block.items
                if not (aggregates_in(each) or _is_constant(each))
            ]
            return tuple(ungrouped) if ungrouped or has_aggregates else self._refuse_constant()
        if not (has_aggregates or "group_sets" in select):
            return None
        keys = tuple(
            self._expr(node) if at is None else query_block.items[at]
            for node in select.get("group_expressions", ())
            for at in [self._position(node, query_block)]
        )
        is_valid = (keys or has_aggregates) and not any(map(_is_constant, keys))
        return keys if is_valid else self._refuse_constant()

    def _refuse_constant(self) -> NoReturn:
        raise NotAQueryBlockError("groups or orders by a constant")

    def _modified(self, query_block: QueryBlock, modifier: Node) -> QueryBlock:
        """Return the query block with a DISTINCT, an ORDER BY or a LIMIT added."""
        if modifier["type"] == "DISTINCT_MODIFIER" and "distinct_on_targets" not in modifier:
            return replace(query_block, is_distinct=True)
        if modifier["type"] == "ORDER_MODIFIER":
            orders = (
                Order(expr, each["type"], each["null_order"])
                for each in modifier["orders"]
                for expr in self._ordered_by(each["expression"], query_block)
            )
            return replace(query_block, orders=tuple(orders))
        if modifier["type"] == "LIMIT_MODIFIER" and modifier.get("limit_type") != "PERCENTAGE":
            words = [word for word in ("limit", "offset") if word in modifier]
            counts = [c for word in words if (c := self._exprs.constant(modifier[word]))]
            if len(counts) == len(words):
                return replace(query_block, limits=tuple(zip(words, counts, strict=True)))
        raise NotAQueryBlockError("has DISTINCT ON, or a LIMIT that is not a number")

    def _ordered_by(self, node: Node, query_block: QueryBlock) -> list[Expr]:
        """Return what an item of ORDER BY stands for: positions, or else one expression."""
        positions: Sequence[int] = ()
        if node["class"] == "STAR" and not node.keys() & {"expr", "exclude_list", "relation_name"}:
            positions = range(len(query_block.items))
        elif (at := self._position(node, query_block)) is not None:
            positions = [at]
        elif len(name := node.get("column_names", ())) == 1 and fold_case(name[0]) in self._aliases:
            positions = [
                at for at, each in enumerate(query_block.names) if each == fold_case(name[0])
            ]
            if len(positions) > 1:
                raise NotAQueryBlockError("has a name twice")
        if positions:
            return [ConstantExpr((str(at + 1),)) for at in positions]
        if _is_constant(expr := self._expr(node, is_late=True)):
            self._refuse_constant()
        return [expr]

    def _position(self, node: Node, query_block: QueryBlock) -> int | None:
        """Return the index of the select item that a number names, or None. Pin that literal."""
        literal = node.get("literal", {})
        if literal.get("kind") != "INTEGER" or not (span := self._source.span(node)):
            return None
        self._source.pin_between(*span)
        text = literal["text"]
        return (
            int(text) - 1 if text.isdecimal() and 0 < int(text) <= len(query_block.items) else None
        )

    def _expr(self, node: Node, is_late: bool = False, depth: int = 0) -> Expr:
        """Return the node as an expression of the tables' columns.

        Args:
            is_late: Whether it stands in HAVING or ORDER BY, where an alias may hide a column.
            depth: How many aliases have been followed to get here, which stops a cycle.
        """
        expr = self._exprs.read(node)
        if not is_understood(expr) or depth > len(self._aliases):
            raise NotAQueryBlockError(
                "has a subquery or a window of an unusual kind, an aggregate other than count, "
                "sum, avg, min and max, or a function that may vary"
            )
        return self._resolved(expr, is_late, depth)

    def _resolved(self, expr: Expr, is_late: bool, depth: int) -> Expr:
        """Return the expression with each name replaced by the column or alias that it means."""
        if isinstance(expr, FunctionExpr):
            is_late = is_late and not is_aggregate(expr)
            arguments = tuple(self._resolved(each, is_late, depth) for each in expr.arguments)
            return FunctionExpr(expr.name, expr.syntax, arguments) if arguments else expr
        if not isinstance(expr, tuple):
            return expr
        name = self._unqualified(expr)
        first, named = fold_case(name[0]), self._aliases.get(fold_case(name[0]), [])
        is_column = any(each == first for each, _ in self._columns)
        if len(name) > 1 and first in self._columns_by_alias and not is_column:
            return with_fields(_only(self._columns_by_alias[first], fold_case(name[1])), name[2:])
        if (
            len(named) == 1
            and len(name) == 1
            and not is_column
            and first not in self._columns_by_alias
        ):
            if not _is_constant(aliased := self._expr(named[0], depth=depth + 1)):
                return aliased
        elif is_column and (len(name) == 1 or first not in self._columns_by_alias):
            column = _only(self._columns, first)
            if not is_late or all(self._expr(each, depth=depth + 1) == column for each in named):
                return with_fields(column, name[1:])
        elif self._use and not (is_late or is_column or named) and self._is_outer(name):
            return outer_reference(name)
        raise NotAQueryBlockError(
            f'names "{".".join(name)}", which is not surely a column of its tables'
        )

    def _is_outer(self, name: Name) -> bool:
        """Whether a name that is no column or alias of the SELECT can only mean an outer one."""
        has_other_names = any(each.id_names for each in self._occurrences.values()) or not all(
            own for own, _ in self._columns
        )
        is_plain = all(" " not in p and fold_case(p) not in self._columns_by_alias for p in name)
        return is_plain and not has_other_names and self._has_all_columns


def _with_grouping_sets(select: Node, query_block: QueryBlock) -> QueryBlock:
    """Add any grouping sets. Refuse those, and windows, where a view could not serve them."""
    keys, sets = query_block.group_keys, select.get("group_sets", ())
    if has_window((*query_block.conditions, *(keys or ()))) or (
        has_window(query_block.results)
        and (keys is None or select["aggregate_handling"] != "STANDARD_HANDLING")
    ):
        raise NotAQueryBlockError("has a window, and no GROUP BY that lists its keys")
    if len(sets) <= 1:
        if has_grouping((*query_block.results, *query_block.conditions)):
            raise NotAQueryBlockError("has grouping(), and only one grouping set")
        return query_block
    if not all(isinstance(key, Column) for key in keys or ()):
        raise NotAQueryBlockError("has several grouping sets, of more than columns")
    return replace(query_block, group_sets=tuple(map(tuple, sets)))


def renamed(query_block: QueryBlock, aliases: Sequence[str]) -> QueryBlock:
    """Return the query block with these names for its first columns."""
    return replace(
        query_block, names=(*map(fold_case, aliases), *query_block.names[len(aliases) :])
    )


def _only(columns: Sequence[tuple[str | None, Expr]], name: str) -> Expr:
    found = [expr for each, expr in columns if each == name]
    if len(found) != 1:
        raise NotAQueryBlockError(f'names "{name}", which is not surely a column of its tables')
    return found[0]


def _is_constant(expr: Expr) -> bool:
    return isinstance(expr, ConstantExpr)


def _is_never_null(expr: Expr) -> bool:
    atom = expr.atom if isinstance(expr, ConstantExpr) and not expr.cast else None
    return isinstance(atom, LiteralSlot) or (isinstance(atom, str) and atom != "NULL")

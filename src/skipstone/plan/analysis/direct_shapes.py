"""Recognises the queries that a *direct lookup* can answer, which is one without DuckDB.

    SELECT <columns or *> FROM t WHERE <comparisons> [ORDER BY <columns>] [LIMIT n [OFFSET m]]
    SELECT <count, min, max and sum of columns> FROM t WHERE <comparisons>
    SELECT count(*) FROM t

The second may have a GROUP BY of columns. It may then select and order by those, and have a LIMIT.
The comparisons are joined by AND, and each compares a bare column with constants. In the place of
`t` may stand an inner join of two tables, on one column of each. This set of shapes is closed:
anything else, and any type that is in doubt, is left to DuckDB.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from skipstone.common.identifiers import fold_case
from skipstone.model.schema.definitions import Column, IndexTable
from skipstone.model.values.sort_keys import TypeFamily, decimal_size, sort_key_codec
from skipstone.model.values.types import SqlType
from skipstone.plan.analysis.join_equivalences import conjunct_nodes
from skipstone.plan.analysis.limit_pushdown import Trace, combines_rows, ordered_by
from skipstone.plan.analysis.predicate_pushdown import BARE_STAR, PredicatePushdown
from skipstone.plan.analysis.scopes import Scope
from skipstone.plan.analysis.table_refs import ColumnLineage, Order, TableRef, TopK
from skipstone.plan.expr.constants import ConstantExpr, Parameter
from skipstone.plan.expr.expressions import is_understood, simple_call_arguments
from skipstone.plan.expr.parameterize import Node, SourceText
from skipstone.plan.expr.predicates import HOLDS, IN_LIST, Comparison, conjuncts, predicate_of
from skipstone.sql.codegen.storage_encoding import CAST_FROM_STORED, is_native

JOINED = "JOINED"
"""The operator, with no operand, that demands one of the keys which a join's first table gave."""

POINT_OPERATORS = frozenset({"=", "IN", IN_LIST, JOINED})
KEY_OPERATORS = POINT_OPERATORS | {"<", "<=", ">", ">=", "BETWEEN"}
"""The operators by which a sorted column can be searched."""

GROUP_KEY = "key"
"""The function of an `Aggregate` that stands for a column of the GROUP BY."""

_OPERATORS = KEY_OPERATORS | {"<>", "NOT IN", "IS NULL", "IS NOT NULL", HOLDS, f"NOT {HOLDS}"}
_CLAUSES = {
    "type", "cte_map", "select_list", "from_table", "where_clause", "modifiers",
    "aggregate_handling", "group_expressions", "group_sets",
}  # fmt: skip
_SUMMED_DIGITS = 30  # so that a sum cannot overflow


class Aggregate(NamedTuple):
    """A call of count, min, max or sum, or a GROUP_KEY. `column` is None for count(*)."""

    function: str
    column: Column | None


class DirectShape(NamedTuple):
    """A query that a direct lookup can answer. It has either `outputs` or `aggregates`.

    In a join, each column of the right table is `mirrored`, which tells it from those of the left.

    Attributes:
        outputs: The column of each item of the select list.
        order: The ORDER BY, each expression of which is a column.
        counts: The LIMIT and any OFFSET, or nothing.
        join_keys: The left and the right column of a join, or nothing.
    """

    comparisons: tuple[Comparison, ...]
    outputs: tuple[Column, ...] = ()
    aggregates: tuple[Aggregate, ...] = ()
    order: tuple[Order, ...] = ()
    counts: tuple[ConstantExpr, ...] = ()
    join_keys: tuple[Column, ...] = ()
    group_keys: tuple[Column, ...] = ()


def mirrored(column: Column) -> Column:
    """Return the column with its id negated."""
    return replace(column, id=-column.id)


def find_direct_shape(
    select: Node,
    scope: Scope,
    pushdown: PredicatePushdown,
    source: SourceText,
    top_k: Callable[[Trace], TopK | None],
) -> DirectShape | None:
    """Return the shape of a query's outermost SELECT, if it has one.

    Args:
        top_k: Returns the SELECT's LIMIT, if that is constant.
    """
    is_plain = select.keys() <= _CLAUSES and len(select.get("group_sets", ())) <= 1
    if not (is_plain and (references := _tables(select["from_table"], scope))):
        return None
    columns = _Columns(select, scope, pushdown, source, references)
    if (shape := _result(select, columns, top_k)) is None or (found := columns.filter()) is None:
        return None
    comparisons, join_keys = found
    counts_all = bool(shape.aggregates) and not any(each.column for each in shape.aggregates)
    if not (comparisons or (counts_all and not (join_keys or shape.group_keys))):
        return None
    return shape._replace(comparisons=comparisons, join_keys=join_keys)


def _tables(source: Node, scope: Scope) -> list[TableRef] | None:
    """Return the one table of a FROM clause, or the two that it joins."""
    is_join = source["type"] == "JOIN" and source["join_type"] == "INNER"
    is_join = is_join and source.get("ref_type", "REGULAR") in ("REGULAR", "CROSS")
    nodes = [source["left"], source["right"]] if is_join else [source]
    if any(each["type"] != "BASE_TABLE" for each in nodes):
        return None
    origins = (each.outputs[0].origins if each.outputs else () for each in scope.items)
    found = [
        reference
        for each in origins
        if each
        and isinstance(reference := each[0].source, TableRef)
        and not (isinstance(reference.table, IndexTable) or reference.table.external)
        and not (reference.past_snapshot or reference.id_names)
    ]
    return found if len(found) == len(nodes) else None


class _Columns:
    """Reads the parts of a SELECT as columns of its one or two tables."""

    def __init__(
        self,
        select: Node,
        scope: Scope,
        pushdown: PredicatePushdown,
        source: SourceText,
        tables: list[TableRef],
    ) -> None:
        self._select, self._scope, self._pushdown, self._tables = select, scope, pushdown, tables
        self._source = source

    def trace(self, node: Node) -> Column | None:
        return self._column(self._pushdown.origins(self._scope, node))

    def of_item(self, item: Node) -> Sequence[Column | None]:
        """Return the columns of an item of the select list. None is anything else."""
        if item["class"] != "STAR":
            return [self.trace(item)]
        if not item.keys() <= BARE_STAR:
            return [None]
        outputs = self._scope.star(item)
        if "relation_name" not in item and (merged := self._scope.merged):
            left, right = (each.outputs or [] for each in self._scope.items)
            outputs = [*left, *(each for each in right if each.name not in merged)]
        return [self._column(each.origins) for each in outputs] if outputs else [None]

    def at_position(self, number: Node) -> Column | None:
        """Return the select list's column that a number means, and pin that literal."""
        span, item = self._source.span(number), ordered_by(self._select, number)
        if not (span and item):
            return None
        self._source.pin_between(*span)
        return self.trace(item)

    def group_keys(self) -> tuple[Column, ...] | None:
        """Return the columns of any GROUP BY, or None unless equal values in each are identical."""
        select = self._select
        nodes = select.get("group_expressions", ())
        if select["aggregate_handling"] != "STANDARD_HANDLING":  # GROUP BY ALL
            nodes = [each for each in select["select_list"] if each["class"] != "FUNCTION"]
        found = [self.at_position(n) if n["class"] == "CONSTANT" else self.trace(n) for n in nodes]
        keys = tuple(each for each in found if each and _has_exact_keys(each))
        return keys if len(keys) == len(found) else None

    def filter(self) -> tuple[tuple[Comparison, ...], tuple[Column, ...]] | None:
        """Return the comparisons of WHERE and ON, and the join's keys, if there is nothing else."""
        source, comparisons = self._select["from_table"], list[Comparison | None]()
        joins = [
            [self._column(item.origins(name)) for item in self._scope.items]
            for name in source.get("using_columns", ())
        ]
        for condition in filter(None, [source.get("condition"), self._select.get("where_clause")]):
            for node in conjunct_nodes(condition):
                sides = [node["left"], node["right"]] if _is_equality(node) else []
                if sides and all(each["class"] == "COLUMN_REF" for each in sides):
                    joins.append(list(map(self.trace, sides)))
                else:
                    comparisons += self._comparisons(node)
        simple = tuple(each for each in comparisons if each and _is_simple(each))
        if len(simple) < len(comparisons) or len(joins) != len(self._tables) - 1:
            return None
        keys = sorted((key for each in joins for key in each if key), key=lambda key: -key.id)
        return (simple, tuple(keys)) if not joins or _can_join(keys) else None

    def _comparisons(self, node: Node) -> list[Comparison | None]:
        """Return the comparisons that together say what a condition does. None is anything else."""
        if listed := self._pushdown.list_test(node):
            subject, items = listed
            if isinstance(items, ConstantExpr) and isinstance(items.atom, Parameter):
                return [None if items.cast else Comparison(self.trace(subject), IN_LIST, (items,))]
        expr, scope = self._pushdown.read(node), self._scope
        return [
            replace(part, subject=self._column(scope.trace(part.subject)))
            if isinstance(part, Comparison)
            else None
            for part in conjuncts(predicate_of(expr) if is_understood(expr) else None)
        ] or [None]

    def _column(self, origins: Sequence[ColumnLineage]) -> Column | None:
        if len(origins) != 1 or not isinstance(column := origins[0].expr, Column):
            return None
        return column if origins[0].source is self._tables[0] else mirrored(column)


def _result(
    select: Node, columns: _Columns, find_top_k: Callable[[Trace], TopK | None]
) -> DirectShape | None:
    """Return the shape of the select list, ORDER BY and LIMIT, with no comparisons yet."""
    items, modifiers, trace = select["select_list"], select.get("modifiers", []), columns.trace
    if (keys := columns.group_keys()) is None:
        return None
    if keys or all(item["class"] == "FUNCTION" for item in items):
        aggregates = tuple(filter(None, (_aggregate(item, keys, trace) for item in items)))
        if len(aggregates) < len(items) or (modifiers and not keys):
            return None
        shape = DirectShape((), aggregates=aggregates, group_keys=keys)
    else:
        selected = [column for item in items for column in columns.of_item(item)]
        outputs = tuple(each for each in selected if each and can_return(each.type))
        if len(outputs) < len(selected) or combines_rows(select):
            return None
        shape = DirectShape((), outputs)
    if not modifiers:
        return shape
    top_k, orders = find_top_k(trace), modifiers[0].get("orders", [])
    kinds = ["ORDER_MODIFIER"] * bool(orders) + ["LIMIT_MODIFIER"] * bool(top_k)
    if [each["type"] for each in modifiers] != kinds:
        return None
    order = tuple(filter(None, (_order(select, each, columns) for each in orders)))
    if len(order) < len(orders):
        return None
    return shape._replace(order=order, counts=top_k.counts if top_k else ())


def _is_equality(node: Node) -> bool:
    return bool(node["class"] == "COMPARISON" and node["type"] == "COMPARE_EQUAL")


def _can_join(keys: Sequence[Column]) -> bool:
    """Whether the columns are one of each table, whose values are equal just if their keys are."""
    if len(keys) != 2 or not keys[0].id > 0 > keys[1].id or keys[0].type != keys[1].type:
        return False
    return _has_exact_keys(keys[0])


def _has_exact_keys(column: Column) -> bool:
    codec = sort_key_codec(column.type)
    return codec is not None and codec.family is not TypeFamily.FLOAT


def _is_simple(comparison: Comparison) -> bool:
    subject = comparison.subject
    return (
        isinstance(subject, Column)
        and sort_key_codec(subject.type) is not None
        and comparison.operator in _OPERATORS
        and not any(each.reads_clock for each in comparison.operands)
    )


def can_return(type_: SqlType) -> bool:
    """Whether Arrow reads the type's stored form as values that a cast turns into the type."""
    if type_.children and type_.id != "enum":
        inner = [part for _, child in type_.children for part in child.walk()]
        has_extension = any(part.id == "uuid" or part.text == "JSON" for part in inner)
        return is_native(type_) and not has_extension
    return is_native(type_) or type_.id in CAST_FROM_STORED


def _is_ordered(type_: SqlType) -> bool:
    """Whether the type's sort keys are in the order of its values."""
    codec = sort_key_codec(type_)
    return codec is not None and codec.family is not TypeFamily.ENUM


def _order(select: Node, item: Node, columns: _Columns) -> Order | None:
    """Return an item of ORDER BY, if it is a column's name or position."""
    node, column = item["expression"], None
    if node["class"] == "CONSTANT":
        column = columns.at_position(node)
    elif node["class"] == "COLUMN_REF" and (meant := ordered_by(select, node)):
        column = columns.trace(meant)
    is_known = isinstance(column, Column) and _is_ordered(column.type)
    return Order(column, item["type"], item["null_order"]) if is_known else None


def _aggregate(call: Node, keys: Sequence[Column], trace: Trace) -> Aggregate | None:
    if call["class"] != "FUNCTION":
        key = trace(call)
        return next(
            (Aggregate(GROUP_KEY, k) for k in keys if k == key and can_return(k.type)), None
        )
    function, arguments = fold_case(call["function_name"]), simple_call_arguments(call)
    if arguments == [] and function in ("count", "count_star"):
        return Aggregate("count", None)
    if not arguments or len(arguments) > 1 or not isinstance(column := trace(arguments[0]), Column):
        return None
    type_, codec = column.type, sort_key_codec(column.type)
    if codec is None or not (_is_ordered(type_) and can_return(type_)):
        return None
    is_small = not codec.is_decimal or decimal_size(type_.text)[0] <= _SUMMED_DIGITS
    has_extremes = codec.family is not TypeFamily.FLOAT  # Arrow and DuckDB differ on NaN
    is_exact = {
        "count": True,
        "min": has_extremes,
        "max": has_extremes,
        "sum": codec.family is TypeFamily.NUMBER and is_small,
    }
    return Aggregate(function, column) if is_exact.get(function) else None

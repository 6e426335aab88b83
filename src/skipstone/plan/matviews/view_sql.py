"""The SQL that makes a view's stored rows, changes them, and answers a block from them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from skipstone.model.schema.definitions import Column, Table
from skipstone.plan.analysis.query_blocks import (
    COUNT,
    MIN,
    SUM,
    QueryBlock,
    TableColumn,
    column_sql,
)
from skipstone.plan.expr.constants import Bindings, Parameter, Piece
from skipstone.plan.expr.expressions import Expr, pieces_of
from skipstone.plan.matviews.matching import ViewMatch
from skipstone.plan.matviews.rollups import unrolled
from skipstone.plan.matviews.storage_plan import PartialAggregate, ViewStoragePlan
from skipstone.sql.quoting import identifier

STORE = identifier("skipstone view")
STORED_ID = "skipstone stored id"
DOUBT = "doubt"

_ID = identifier(STORED_ID)
_WORDS = {
    "ORDER_DEFAULT": "", "ASCENDING": "ASC", "DESCENDING": "DESC", "NULLS FIRST": "NULLS FIRST",
    "NULLS LAST": "NULLS LAST",
}  # fmt: skip


def id_name(table: Table) -> str:
    return f"{table.id} id"


def source(table: Table, columns: Sequence[Column], rows: str) -> str:
    """An item of FROM, for a query that starts with these columns of the table."""
    names = ", ".join(column_sql(TableColumn.of(table, column)) for column in columns)
    return f"({rows}) AS {identifier(table.id)}({names})"


def joined(block: QueryBlock, sources: Iterable[str]) -> str:
    """The FROM and the WHERE of a view's own block."""
    return (
        f"FROM {', '.join(sources)} WHERE {' AND '.join(map(_fixed, block.conditions)) or 'true'}"
    )


def groups_in(storage_plan: ViewStoragePlan, rows: str) -> str:
    """A query of about how many there are, and values of the first key, in what `joined` gives."""
    keys = [_fixed(expr) for expr, _ in storage_plan.values] or ["1"]
    counts = (f"approx_count_distinct(hash({each}))" for each in (", ".join(keys), keys[0]))
    return f"SELECT {', '.join(counts)} {rows}"


def stored_rows(storage_plan: ViewStoragePlan, sources: Iterable[str], only: str = "") -> str:
    """What the view stores for these rows of its tables; or `only` for the groups in a table."""
    block, values, partials = storage_plan.block, storage_plan.values, storage_plan.partials
    assert block is not None
    items = [f"{_fixed(expr)} AS {column_sql(column)}" for expr, column in values]
    rest = joined(block, sources)
    if only:
        same = _same((_fixed(expr), f"wanted.{column_sql(column)}") for expr, column in values)
        rest += f" AND EXISTS (FROM {only} AS wanted WHERE {same})"
    if block.keys is None:
        ids = zip(block.tables.values(), storage_plan.id_columns, strict=True)
        items += (f"{identifier(id_name(table))} AS {column_sql(own)}" for table, own in ids)
        return f"SELECT {', '.join(items)} {rest}"
    items += (_as_stored(_fixed(each.expr), each) for each in partials)
    return f"SELECT {', '.join(items)} {rest} {_grouping(len(values))} HAVING count(*) > 0"


def merged(
    storage_plan: ViewStoragePlan, stored: str, added: Sequence[str], removed: Sequence[str]
) -> str:
    """Each group that changes, as it is now, with the id of its stored row if it has one.

    It is in DOUBT if a row that went may have had its least or greatest value, or a part of a sum
    of floats. `stored` has the store's columns, and then the ids.
    """
    keys = [column_sql(column) for _, column in storage_plan.values]
    changes = " UNION ALL ".join(
        f"SELECT *, CAST(NULL AS BIGINT) AS {_ID}, {is_gone} AS is_gone FROM ({part})"
        for is_gone, parts in (("false", added), ("true", removed))
        for part in parts
    )
    same = _same((f"stored.{key}", f"changes.{key}") for key in keys)
    old = f"SELECT *, false FROM ({stored}) AS stored SEMI JOIN changes ON {same}"
    totals = [_as_stored(_merged(each), each) for each in storage_plan.partials]
    doubts = " OR ".join(_doubt(each) for each in storage_plan.partials if not each.can_subtract)
    items = [*keys, *totals, f"max({_ID}) AS {_ID}", f"({doubts or 'false'}) IS TRUE AS {DOUBT}"]
    return (
        f"WITH changes AS MATERIALIZED ({changes}) SELECT {', '.join(items)} "
        f"FROM (FROM changes UNION ALL {old}) AS every {_grouping(len(keys))}"
    )


def answer(
    match: ViewMatch,
    block: QueryBlock,
    names: Sequence[str],
    sources: Iterable[str],
    has_one_row_a_group: bool,
    values: Bindings,
) -> str:
    """In the place of the block's own text, with these names, and with all its parameters."""
    new = match.outline.block
    is_plain = has_one_row_a_group and match.outline.keeps_groups and not new.having

    def sql(expr: Expr) -> str:
        return as_written(pieces_of(unrolled(expr) if is_plain else expr, _qualified), values)

    items = (
        f"{sql(expr)} AS {identifier(name)}" for expr, name in zip(new.items, names, strict=True)
    )
    conditions = list(map(sql, match.conditions))
    if given := [piece for piece in block.text or () if isinstance(piece, Parameter)]:
        mentions = ", ".join(as_written([each], values) for each in given)
        conditions.append(f"(true OR row({mentions}) IS NULL)")
    clauses = [
        f"SELECT {'DISTINCT ' * new.is_distinct}{', '.join(items)} FROM {', '.join(sources)}"
    ]
    clauses += [f"WHERE {' AND '.join(conditions)}"] * bool(conditions)
    if new.keys and not is_plain:
        clauses.append(f"GROUP BY {', '.join(map(sql, new.keys))}")
    clauses += (f"HAVING {sql(expr)}" for expr in new.having)
    if new.orders:
        orders = (f"{sql(expr)} {_WORDS[way]} {_WORDS[nulls]}" for expr, way, nulls in new.orders)
        clauses.append(f"ORDER BY {', '.join(orders)}")
    clauses += (f"{word} {sql(count)}" for word, count in new.limits)
    return " ".join(clauses) + " "


def as_written(pieces: Iterable[Piece], values: Bindings) -> str:
    """With the parameters under the statement's own names."""
    return values.sql(f"${each.name} " if isinstance(each, Parameter) else each for each in pieces)


def _qualified(column: Column) -> str:
    """In ORDER BY, an alias would hide a column of the store that has its name."""
    return (
        column_sql(column) if isinstance(column, TableColumn) else f"{STORE}.{column_sql(column)}"
    )


def _fixed(expr: Expr) -> str:
    """A view's own literals do not vary."""
    return "".join(map(str, pieces_of(expr, column_sql)))


def _same(pairs: Iterable[tuple[str, str]]) -> str:
    return " AND ".join(f"{one} IS NOT DISTINCT FROM {other}" for one, other in pairs) or "true"


def _grouping(keys: int) -> str:
    return f"GROUP BY {', '.join(map(str, range(1, keys + 1))) or '()'}"


def _as_stored(value: str, partial: PartialAggregate) -> str:
    column = partial.column
    is_typed = partial.expr.name not in (COUNT, SUM)
    return (
        f"{value if is_typed else f'CAST({value} AS {column.type.text})'} AS {column_sql(column)}"
    )


def _net(column: Column) -> str:
    name = f"every.{column_sql(column)}"
    return f"sum(CASE WHEN is_gone THEN -{name} ELSE {name} END)"


def _extreme(partial: PartialAggregate, of_gone: bool) -> str:
    value = f"{partial.expr.name.lower()}(every.{column_sql(partial.column)})"
    return f"{value} FILTER (is_gone = {of_gone})"


def _merged(partial: PartialAggregate) -> str:
    if partial.counted_in:
        return f"CASE WHEN {_net(partial.counted_in)} > 0 THEN {_net(partial.column)} END"
    return _net(partial.column) if partial.expr.name == COUNT else _extreme(partial, False)


def _doubt(partial: PartialAggregate) -> str:
    if partial.expr.name == SUM:
        return f"bool_or(is_gone AND every.{column_sql(partial.column)} IS NOT NULL)"
    reaches = "<=" if partial.expr.name == MIN else ">="
    return f"{_extreme(partial, True)} {reaches} {_extreme(partial, False)}"

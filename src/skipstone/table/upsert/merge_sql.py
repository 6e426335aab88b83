"""Writes the query that merges the rows of each primary key, with an aggregate per column.

A row that was merged before stands for several writes. If the table has a *sequence field*, a
column that orders the writes of a key, each value of such a row has an *age*: the sequence value of
the write that gave it. The table's *hidden column*, an extra stored map by column id, records the
ages that differ from the row's own sequence value. So a late write has the same effect however the
earlier ones were merged.
"""

from __future__ import annotations

from collections.abc import Iterable

from skipstone.model.schema.definitions import ROW_ID, SEQUENCES, Column, Table
from skipstone.model.values.sort_keys import TypeFamily, decimal_size, sort_key_codec
from skipstone.sql.codegen.key_expressions import comparable, key_text, key_values, sort_code
from skipstone.sql.codegen.storage_encoding import decode, encode, stored_type
from skipstone.sql.quoting import identifier, literal
from skipstone.table.upsert.merge_policy import KEPT, OMITTED, MergePolicy

# The functions that pick one row's value: whether each takes the last, and whether it skips NULL.
_PICKS = {
    "first_value": (False, False),
    "last_value": (True, False),
    "first_non_null_value": (False, True),
    "last_non_null_value": (True, True),
    KEPT: (False, False),
}
_FLOATS = ("float", "double")
FUNCTIONS = (
    "sum", "product", "min", "max", *(name for name in _PICKS if name != KEPT), "bool_and",
    "bool_or", "listagg",
)  # fmt: skip


def required_type(function: str, column: Column) -> str | None:
    """Return the kind of column that the function requires, or None if this column will do."""
    space = sort_key_codec(column.type)
    if function in ("sum", "product"):
        if space is None or space.family not in (TypeFamily.NUMBER, TypeFamily.FLOAT):
            return "a number"
        if function == "product" and space.is_decimal:
            # DuckDB multiplies in 38 digits, at twice the scale.
            precision, scale = decimal_size(column.type.text)
            return None if scale <= 10 or precision + scale <= 38 else "a smaller scale"
        return None
    if function in ("bool_and", "bool_or"):
        return None if column.type.id == "boolean" else "a BOOLEAN"
    if function == "listagg":
        return None if column.type.text == "VARCHAR" else "a VARCHAR"
    return None if function in _PICKS or column.can_be_key else "a type with an order"


def merge_query(table: Table, policy: MergePolicy, rows: str, winners_from: int) -> str:
    """Return a query of one merged row for each key, with the highest id of the key's rows.

    Args:
        rows: A query of the stored columns and ROW_ID. The result has the same columns.
        winners_from: A key is left out if its last row by sequence has an id below this. It has no
            effect on a table with no sequence field.
    """
    assert policy.functions is not None
    functions = policy.functions
    totals, items, ages = [f"max({ROW_ID}) AS {ROW_ID}"], [], []
    for column in table.columns:
        name, function = identifier(column.stored_name), functions.get(column.id, KEPT)
        if function not in _PICKS:
            totals.append(f"{_total(function, column)} AS {name}")
            items.append(f"{_checked(table, function, column)} AS {name}")
            continue
        pick = _pick_given if column.id in policy.optional_ids else _pick
        totals.append(f"{pick(table, function, column, name)} AS {name}")
        items.append(name)
        if table.hidden_column and column.id in functions:
            age = _age(table, column)
            if column.id in policy.optional_ids:
                age = f"CASE WHEN {_is_given(column)} THEN {age} END"
            age = pick(table, function, column, age, is_flat=True)
            ages.append(f"{{'key': {column.id}, 'value': {age}}}")
    if hidden := table.hidden_column:
        totals.append(f"[{', '.join(ages)}] AS {SEQUENCES}")
        differs = f"lambda {ROW_ID}: {ROW_ID}['value'] IS DISTINCT FROM {_sequence(table)}"
        entries = f"map_from_entries(list_filter({SEQUENCES}, {differs}))"
        items.append(f"CAST({entries} AS {stored_type(hidden.type)}) AS {SEQUENCES}")
    keys = ", ".join(key_values(table.primary_key_columns))
    groups = f"SELECT {', '.join(totals)} FROM ({rows}) GROUP BY {keys}"
    if winners_from and (sequence := table.sequence_column):
        last = _pick(table, "last_value", sequence, ROW_ID)
        groups += f" HAVING {last} >= {winners_from}"
    return f"SELECT {', '.join(items)}, {ROW_ID} FROM ({groups})"


def with_defaults_as_oldest(table: Table, column_ids: Iterable[int], rows: str) -> str:
    """Return the query `rows` with these columns marked as older than any write.

    They hold only their defaults, which must give way to any value that was written.
    """
    assert table.hidden_column
    ages = ", ".join(f"{id_}: NULL" for id_ in column_ids)
    hidden = f"CAST(MAP {{{ages}}} AS {stored_type(table.hidden_column.type)})"
    return f"SELECT * REPLACE ({hidden} AS {SEQUENCES}) FROM ({rows})"


def _sequence(table: Table) -> str:
    assert table.sequence_column
    return identifier(table.sequence_column.stored_name)


def _age(table: Table, column: Column) -> str:
    """Return SQL for the stored sequence value of the write that gave the column its value."""
    is_older = f"map_contains({SEQUENCES}, {column.id})"
    return f"CASE WHEN {is_older} THEN {SEQUENCES}[{column.id}] ELSE {_sequence(table)} END"


def _pick(table: Table, function: str, column: Column, value: str, is_flat: bool = False) -> str:
    """Return an aggregate that takes `value` from the row which the function picks for the column.

    `is_flat` says that `value` is not nested, even if the column is.
    """
    takes_last, skips_nulls = _PICKS[function]
    order = ROW_ID if function == KEPT else _order(table, column)
    end = "max" if takes_last else "min"
    only = f" FILTER ({identifier(column.stored_name)} IS NOT NULL)" * skips_nulls
    if is_flat or column.can_be_key:
        return f"arg_{end}_null({value}, {order}){only}"
    # arg_max keeps a nested value as a sort key, which makes -0.0 and 0.0 one.
    return f"list({value})[list_position(list({order}), {end}({order}){only})]"


def _pick_given(
    table: Table, function: str, column: Column, value: str, is_flat: bool = False
) -> str:
    """Return an aggregate that takes `value` from the last row which gives the column.

    If no row gives it, the value is the first row's, as for KEPT.
    """
    counts = _is_given(column)
    if _PICKS[function][1]:
        counts += f" AND {identifier(column.stored_name)} IS NOT NULL"
    last = f"arg_max({ROW_ID}, {_order(table, column)}) FILTER ({counts})"
    return f"list({value})[list_position(list({ROW_ID}), coalesce({last}, min({ROW_ID})))]"


def _is_given(column: Column) -> str:
    """Return SQL for whether a row gives the column. Old rows do: they have NULL in OMITTED."""
    return f"list_contains({identifier(OMITTED.stored_name)}, {column.id}) IS NOT TRUE"


def _order(table: Table, column: Column) -> str:
    """Return SQL that sorts a key's rows from the column's oldest value to its newest."""
    if (sequence := table.sequence_column) is None:
        return ROW_ID
    has_own_age = table.hidden_column and column is not sequence
    age = _age(table, column) if has_own_age else _sequence(table)
    return sort_code([comparable(f"({age})", sequence.type), ROW_ID])


def _goes_by_steps(function: str, column: Column) -> bool:
    """Whether values are combined one at a time, each result rounded as between two writes."""
    return function == "product" or (function == "sum" and column.type.id in _FLOATS)


def _total(function: str, column: Column) -> str:
    """Return the aggregate for a function that combines values. `_checked` finishes its result."""
    type_ = column.type
    value = decode(identifier(column.stored_name), type_)
    if function == "listagg":
        return f"string_agg({value}, ',' ORDER BY {ROW_ID} ASC)"
    if _goes_by_steps(function, column):
        return f"list({value} ORDER BY {ROW_ID} ASC) FILTER ({value} IS NOT NULL)"
    if function == "sum" and type_.id in ("hugeint", "uhugeint"):
        return f"CAST(sum(CAST({value} AS BIGNUM)) AS VARCHAR)"
    if function in ("min", "max") and type_.id == "varchar" and not type_.collation:
        return f"arg_{function}({value}, {comparable(value, type_)})"
    return f"{function}({value})"


def _checked(table: Table, function: str, column: Column) -> str:
    """Return SQL for the total in stored form. An overflow raises, naming the column and key."""
    name, type_ = identifier(column.stored_name), column.type
    if function not in ("sum", "product"):
        return encode(name, type_)
    value = f"TRY_CAST({name} AS {type_.text})"
    if _goes_by_steps(function, column):
        # The lambda's parameters take reserved names, which no column has.
        so_far, next_ = ROW_ID, SEQUENCES
        step = f"{so_far} {'+' if function == 'sum' else '*'} {next_}"
        if type_.id == "decimal":
            step = f"CAST({so_far} AS DECIMAL(38, {decimal_size(type_.text)[1]})) * {next_}"
        value = f"TRY(list_reduce({name}, lambda {so_far}, {next_}: CAST({step} AS {type_.text})))"
    fails = f"{value} IS NULL"
    if type_.id in _FLOATS:
        all_finite = f"list_bool_and(list_transform({name}, lambda {ROW_ID}: isfinite({ROW_ID})))"
        fails = f"NOT isfinite({value}) AND {all_finite}"
    failure = literal(f'The {function} of column "{column.name}" does not fit {type_.text}, for ')
    failure = f"error({failure} || 'the key \"' || {key_text(table)} || '\".')"
    return (
        f"CASE WHEN {name} IS NOT NULL AND {fails} THEN {failure} ELSE {encode(value, type_)} END"
    )

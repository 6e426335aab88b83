"""Finds the rows that conflict on a UNIQUE constraint or a unique index, for ON CONFLICT."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from skipstone.common.identifiers import fold_case
from skipstone.errors import NotSupportedError
from skipstone.model.schema.definitions import Table
from skipstone.plan.expr.duckdb_ast import OWN_ROW_ID
from skipstone.sql.ast_statements import OnConflict
from skipstone.sql.codegen.key_expressions import comparable_value
from skipstone.sql.codegen.projection import Projection
from skipstone.sql.lexer.tokenizer import tokenize
from skipstone.sql.parser.update_delete_merge import parse_do_update
from skipstone.sql.quoting import identifier, identifiers, literal
from skipstone.write.constraints import Key
from skipstone.write.key_scans import KeyScans

_TWICE = (
    'Constraint Error: The key "{}" comes twice in one INSERT, and ON CONFLICT DO UPDATE changes '
    "a row once. Keep one row for each key, as with DISTINCT ON."
)


def without_order(table: Table) -> Table:
    """Return the table as the incoming rows are first written, which keeps their order."""
    return replace(table, primary_key=None, partition_by=(), cluster_by=())


def conflicting_rows(
    scans: KeyScans,
    table: Table,
    keys: Sequence[Key],
    clause: OnConflict,
    incoming: str,
    count: int,
) -> tuple[str, str]:
    """Return queries of a MERGE's target and of its source, in which no key comes twice.

    For IGNORE, the source has only the rows that conflict with none.

    Args:
        keys: Only IGNORE may have several.
        incoming: A query of the `count` incoming rows, with their positions in OWN_ROW_ID.
    """
    source, verb = incoming, clause.verb
    everything = Projection(table.columns, (OWN_ROW_ID,))
    for key in keys if verb == "IGNORE" else ():
        wanted = key.of_rows(incoming)
        near = scans.rows_with_keys(table, Projection(key.inputs), key.columns, wanted, count)
        present = f"SELECT {', '.join(key.comparable('b'))} FROM ({key.of_rows(near)}) AS b"
        names = [identifier(f"the key {at}") for at in range(len(key.columns))]
        same = " AND ".join(
            f"{own} = {name}" for own, name in zip(_comparable(key), names, strict=True)
        )
        source = f"FROM ({source}) ANTI JOIN ({present}) AS present({', '.join(names)}) ON {same}"
    source = without_repeats(table, keys, clause, source)
    if verb == "IGNORE":
        nothing = everything.items(everything.fill_values(()), "CAST(0 AS BIGINT)")
        return f"SELECT {nothing} LIMIT 0", source
    [key] = keys
    if not set(key.columns) <= set(table.columns):
        raise NotSupportedError("On an index with an expression, ON CONFLICT can only DO NOTHING.")
    return scans.rows_with_keys(
        table, everything, key.columns, key.of_rows(incoming), count
    ), source


def without_repeats(table: Table, keys: Sequence[Key], clause: OnConflict, incoming: str) -> str:
    """Return the incoming rows in their order, with only one row for each key.

    For UPDATE, the query fails if a row that is left out could have mattered: if it differs from
    the first, or if the update builds on the old row, as a counter does.
    """
    position, verb = identifier(OWN_ROW_ID), clause.verb
    row = f"row({identifiers(each.name for each in table.columns)})"
    for key in keys:
        order = f"{position} {'DESC' if verb == 'REPLACE' else 'ASC'}"
        window = f"OVER (PARTITION BY {', '.join(_comparable(key))} ORDER BY {order})"
        has_null = " OR ".join(f"({each}) IS NULL" for each in key.values)
        repeated = "false"
        if verb == "UPDATE":
            pairs = zip(key.columns, key.values, strict=True)
            shown = ", ".join(f"concat({literal(c.name + ': ')}, {value})" for c, value in pairs)
            failure = f"error(format({literal(_TWICE)}, concat_ws(', ', {shown})))"
            is_equal = f"{row} IS NOT DISTINCT FROM first_value({row}) {window}"
            is_harmless = "false" if _reads_old_row(table, clause) else is_equal
            repeated = f"if({is_harmless}, false, {failure})"
        is_first = f"row_number() {window} = 1 OR {has_null}"
        incoming = f"FROM ({incoming}) QUALIFY if({is_first}, true, {repeated})"
    return f"FROM ({incoming}) ORDER BY {position} ASC"


def _reads_old_row(table: Table, clause: OnConflict) -> bool:
    """Whether DO UPDATE may read a column other than as `excluded.column`."""
    action = parse_do_update(clause.update)
    text = " ".join(filter(None, [*(action.values or ()), action.condition]))
    words = ["" if each.kind == "string" else fold_case(each.value) for each in tokenize(text)]
    return any(
        word in table.columns_by_name and words[at - 2 : at] not in (["excluded", "."], [":", ":"])
        for at, word in enumerate(words)
    )


def _comparable(key: Key) -> list[str]:
    pairs = zip(key.values, key.columns, strict=True)
    return [comparable_value(f"({value})", column.type) for value, column in pairs]

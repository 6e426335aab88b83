"""Finds the rows that conflict on a UNIQUE constraint or a unique index, for ON CONFLICT."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from skipstone.errors import NotSupportedError
from skipstone.model.schema.definitions import Table
from skipstone.plan.expr.duckdb_ast import OWN_ROW_ID
from skipstone.sql.codegen.key_expressions import comparable_value
from skipstone.sql.codegen.projection import Projection
from skipstone.sql.quoting import identifier, literal
from skipstone.write.constraints import Key
from skipstone.write.key_scans import KeyScans

_TWICE = "Constraint Error: A key comes twice in one INSERT, and DO UPDATE changes a row once."


def without_order(table: Table) -> Table:
    """Return the table as the incoming rows are first written, which keeps their order."""
    return replace(table, primary_key=None, partition_by=(), cluster_by=())


def conflicting_rows(
    scans: KeyScans, table: Table, keys: Sequence[Key], verb: str, incoming: str, count: int
) -> tuple[str, str]:
    """Return queries of a MERGE's target and of its source, in which no key comes twice.

    For IGNORE, the source has only the rows that conflict with none.

    Args:
        verb: IGNORE, which alone may have several keys, REPLACE or UPDATE.
        incoming: A query of the `count` incoming rows, with their positions in OWN_ROW_ID.
    """
    position, source = identifier(OWN_ROW_ID), incoming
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
    for key in keys:
        order = f"{position} {'DESC' if verb == 'REPLACE' else 'ASC'}"
        rank = f"row_number() OVER (PARTITION BY {', '.join(_comparable(key))} ORDER BY {order})"
        has_null = " OR ".join(f"({each}) IS NULL" for each in key.values)
        otherwise = f"error({literal(_TWICE)})" if verb == "UPDATE" else "false"
        source = f"FROM ({source}) QUALIFY if({rank} = 1 OR {has_null}, true, {otherwise})"
    source = f"FROM ({source}) ORDER BY {position} ASC"
    if verb == "IGNORE":
        nothing = everything.items(everything.fill_values(()), "CAST(0 AS BIGINT)")
        return f"SELECT {nothing} LIMIT 0", source
    [key] = keys
    if not set(key.columns) <= set(table.columns):
        raise NotSupportedError("On an index with an expression, ON CONFLICT can only DO NOTHING.")
    return scans.rows_with_keys(
        table, everything, key.columns, key.of_rows(incoming), count
    ), source


def _comparable(key: Key) -> list[str]:
    pairs = zip(key.values, key.columns, strict=True)
    return [comparable_value(f"({value})", column.type) for value, column in pairs]

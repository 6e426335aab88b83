"""CREATE OR REPLACE TABLE as the way to change a table's primary key, partitions or order.

    CREATE OR REPLACE TABLE t PARTITIONED BY (day) AS FROM t

A statement *rearranges* a table if its query reads the table that it replaces, and it has a PRIMARY
KEY, PARTITIONED BY or CLUSTER BY clause, or a *merge property*: one that says how rows with the
same primary key are merged. The table then keeps all that the statement does not mention. An empty
clause, such as `PARTITIONED BY ()` or `sequence_field = ''`, removes what the table had. A
statement that does not rearrange means what it does in DuckDB: the new table has only the clauses
that it states.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace

from skipstone.common.identifiers import fold_case
from skipstone.engine.engine import Engine
from skipstone.errors import DataError, ProgrammingError
from skipstone.model.schema.definitions import Column, MergeEngine, Option, Table
from skipstone.sql.ast_statements import PartitionFieldSpec, SortColumnSpec, TableOptions
from skipstone.statements.ddl.column_definitions import with_column
from skipstone.statements.ddl.table_definition import define_table
from skipstone.statements.ddl.table_properties import (
    ENGINE,
    NONE,
    SEQUENCE,
    function_property,
    merge_engine_properties,
)

_log = logging.getLogger("skipstone")
_KEY, _PARTITIONS, _ORDER = "PRIMARY KEY", "PARTITIONED BY", "CLUSTER BY"


def rearranges(stated: TableOptions) -> bool:
    """Whether the statement has any of the clauses that rearrange a table."""
    clauses = stated.primary_key, stated.partition_by, stated.cluster_by, stated.empty_clauses
    return any(clauses) or bool(merge_engine_properties(stated.properties))


def asks_for_merging(stated: TableOptions) -> bool:
    """Whether the statement asks for rows that share a primary key to be merged.

    A merge engine that the table merely keeps does not count: a repeated key is then an error.
    """
    properties = merge_engine_properties(stated.properties).values()
    return not stated.enforced or any(value != NONE for value in properties)


def rearranged(old: Table, name: str, columns: Sequence[Column], stated: TableOptions) -> Table:
    """Return a table's definition with these columns, and all of `old` that is not `stated`."""
    columns = [_with_old_settings(each, old.column_named_like(each)) for each in columns]
    key, partition_by, cluster_by = stated.primary_key, stated.partition_by, stated.cluster_by
    names = {fold_case(column.name) for column in columns}
    if not (key or _KEY in stated.empty_clauses):
        key = tuple(_needed_column(each, names, f"({_KEY} ())") for each in old.primary_key_columns)
        if key and cluster_by:
            raise ProgrammingError(
                f'"{old.name}" is sorted on its {_KEY}, so it takes no {_ORDER}. CREATE INDEX '
                f"gives it another order, and ({_KEY} ()) after its name gives up the key."
            )
    if not (partition_by or _PARTITIONS in stated.empty_clauses):
        partition_by = tuple(
            PartitionFieldSpec(
                _needed_column(old.columns_by_id[each.column_id], names, f"{_PARTITIONS} ()"),
                each.period,
            )
            for each in old.partition_by
        )
    if not (cluster_by or key or _ORDER in stated.empty_clauses):
        cluster_by = tuple(
            SortColumnSpec(
                _needed_column(old.columns_by_id[each.column_id], names, f"{_ORDER} ()"),
                each.descending,
            )
            for each in old.cluster_by
        )
    options = replace(
        stated,
        primary_key=key,
        partition_by=partition_by,
        cluster_by=cluster_by,
        properties={**stated.properties, **_inherited_merge_properties(old, key, names, stated)},
        text_format={**old.text_format, **stated.text_format},
        comment=old.comment if stated.comment is None else stated.comment,
    )
    table = define_table(old.schema, name, columns, options, old)
    for column in (each for each in columns if each.generated):  # the old table's own
        table = with_column(table, replace(table.column(column.name), generated=column.generated))
    kept = (each for each in old.constraints if table.columns_by_id.keys() >= set(each.column_ids))
    return replace(
        table, properties={**old.properties, **table.properties}, constraints=tuple(kept)
    )


def without_unfit_defaults(engine: Engine, old: Table, new: Table) -> Table:
    """Return `new` without the inherited defaults that do not fit their columns' new types."""

    def fitted(column: Column) -> Column:
        before = old.column_named_like(column)
        if column.default is None or (before and before.type == column.type):
            return column
        try:
            with engine.cursor() as cursor:
                cursor.evaluate([f"CAST(({column.default}) AS {column.type.text})"], None)
        except (DataError, ProgrammingError):
            return replace(column, default=None)
        return column

    return replace(new, columns=tuple(map(fitted, new.columns)))


def warn_of_losses(old: Table, new: Table, stated: TableOptions) -> None:
    """Warn if a table that was made from its own rows has lost a clause or a default unasked."""
    clauses = (
        (_KEY, old.primary_key, new.primary_key),
        (_PARTITIONS, old.partition_by, new.partition_by),
        (_ORDER, old.cluster_by, new.cluster_by),
    )
    lost = [name for name, had, has in clauses if had and not (has or name in stated.empty_clauses)]
    kept = {each.name for each in new.constraints}
    lost += (f'constraint "{each.name}"' for each in old.constraints if each.name not in kept)
    for column in old.generated_columns:
        if (now := new.column_named_like(column)) and not now.generated:
            lost.append(f'expression for "{column.name}"')
    if lost:
        _log.warning('Table "%s" no longer has its %s.', new.name, " and ".join(lost))
    for column in new.columns if rearranges(stated) else ():
        if column.default is None and (before := old.column_named_like(column)) and before.default:
            _log.warning(
                'Column "%s" no longer has its DEFAULT %s, which does not fit %s.',
                column.name, before.default, column.type.text,
            )  # fmt: skip


def merges_alike(old: Table, new: Table) -> bool:
    """Whether the old rows' hidden column suits the new table, since both merge rows alike.

    That column has, for each value of a merged row, the sequence value of the write that gave it.
    """
    if not (old.primary_key and new.primary_key and old.hidden_column):
        return False
    functions = {
        id_: f
        for id_, f in old.primary_key.functions.items()
        if id_ not in new.primary_key.column_ids
    }
    return (
        replace(old.primary_key, column_ids=new.primary_key.column_ids, functions=functions)
        == new.primary_key
    )


def _with_old_settings(column: Column, old: Column | None) -> Column:
    if old is None:
        return column
    if old.type == column.type:
        column = replace(
            column, dtype_metadata=old.dtype_metadata, identity=old.identity, type_ids=old.type_ids
        )
    return replace(column, not_null=old.not_null, default=old.default, comment=old.comment)


def _inherited_merge_properties(
    old: Table, key: Sequence[str], names: set[str], stated: TableOptions
) -> dict[str, Option]:
    """Return the old table's merge properties that the statement omits, and that still apply."""
    given, kept = merge_engine_properties(stated.properties), dict[str, Option]()
    if not (key and old.primary_key and old.primary_key.engine) or given.get(ENGINE) == NONE:
        return kept
    if ENGINE not in given:
        kept[ENGINE] = old.primary_key.engine.value
    if old.sequence_column and SEQUENCE not in given:
        kept[SEQUENCE] = _needed_column(old.sequence_column, names, f"WITH ({SEQUENCE} = '')")
    if fold_case(str((given | kept)[ENGINE])) == MergeEngine.AGGREGATION:
        aggregated = names - {
            *map(fold_case, key),
            fold_case(str((given | kept).get(SEQUENCE, NONE))),
        }
        for id_, function in old.primary_key.functions.items():
            name = fold_case(old.columns_by_id[id_].name)
            if name in aggregated and function_property(name) not in given:
                kept[function_property(name)] = function
    return kept


def _needed_column(column: Column, names: set[str], empty_clause: str) -> str:
    """Return the name of a column that an inherited clause needs. Raise if the query omits it.

    Args:
        names: The case-folded names of the new table's columns.
        empty_clause: The SQL that gives the clause up, for the error message.
    """
    if fold_case(column.name) not in names:
        raise ProgrammingError(
            f"The table keeps what the statement does not mention, and so needs column "
            f'"{column.name}". Select it, or give that clause anew: {empty_clause} means none.'
        )
    return column.name

"""Builds and checks a table's definition: columns, primary key, partitions and sort order.

Nothing here touches a transaction. `define_table` is the entry point. A primary key may have a
*merge engine*, the rule that combines rows with the same key, and a *sequence field*, the column
that orders those rows.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace

from skipstone.common.identifiers import fold_case, new_id
from skipstone.errors import NotSupportedError, ProgrammingError
from skipstone.index.registry import check_index
from skipstone.model.schema.definitions import (
    Column,
    MergeEngine,
    PartitionField,
    PrimaryKey,
    SortColumn,
    Table,
)
from skipstone.model.schema.partitions import field_name
from skipstone.model.state.layout import Layout
from skipstone.model.values.sort_keys import TypeFamily, sort_key_codec
from skipstone.sql.ast_statements import PartitionFieldSpec, SortColumnSpec, TableOptions
from skipstone.sql.parser.hive import STORED_AS
from skipstone.statements.ddl.table_properties import MergeProperties, check_properties
from skipstone.table.upsert.merge_sql import required_type
from skipstone.write.coercion import columns_named

_log = logging.getLogger("skipstone")
_NO_OPTIONS = TableOptions()


def sort_keys(table: Table, keys: Sequence[SortColumnSpec]) -> tuple[SortColumn, ...]:
    columns = columns_named(table, [key.column for key in keys])
    for column in columns:
        check_key_column(column)
    return tuple(SortColumn(c.id, key.descending) for c, key in zip(columns, keys, strict=True))


def check_key_column(column: Column) -> None:
    """Refuse a column as a sort key or an index key if its type has no min/max statistics."""
    if not column.can_be_key:
        raise ProgrammingError(
            f'Column "{column.name}" cannot be a key: {column.type.text} has no bounds.'
        )


def define_table(
    schema: str,
    name: str,
    columns: Sequence[Column],
    options: TableOptions = _NO_OPTIONS,
    replaces: Table | None = None,
) -> Table:
    """Return the checked definition of a table with these columns and options.

    A table that `replaces` another keeps that table's id and retention, and each column keeps the
    id of the old column with its name.
    """
    table_id, last_column_id = new_id(), len(columns)
    if replaces:
        table_id = replaces.id
        last_column_id = replaces.last_column_id
        renumbered = []
        for column in columns:
            if old := replaces.columns_by_name.get(fold_case(column.name)):
                renumbered.append(replace(column, id=old.id))
            else:
                last_column_id += 1
                renumbered.append(replace(column, id=last_column_id))
        columns = renumbered
    properties, merging = check_properties(options.properties)
    if replaces:
        properties = replaces.history_properties | properties
    in_key = set(map(fold_case, options.primary_key))
    columns = [replace(c, not_null=True) if fold_case(c.name) in in_key else c for c in columns]
    table = Table(
        table_id, schema, name, tuple(columns), new_id(), last_column_id, properties=properties
    )
    table = replace(
        table,
        cluster_by=sort_keys(table, options.cluster_by),
        primary_key=_primary_key(table, options, merging),
        partition_by=_partition_fields(table, options.partition_by),
        text_format=options.text_format,
        comment=options.comment,
    )
    if (stored_as := table.text_format.get(STORED_AS, "PARQUET")) != "PARQUET":
        _log.warning(
            'Table "%s" is stored as Parquet. STORED AS %s only tells LOAD DATA what to read.',
            name,
            stored_as,
        )
    layout = Layout.from_table(table)
    if layout.kind:
        check_index(layout)
    return table


def fixed_role(table: Table, column: Column) -> str | None:
    """Return the role for which a column cannot be dropped or retyped, worded for an error."""
    if column in table.primary_key_columns:
        return "in the table's PRIMARY KEY"
    if column == table.sequence_column:
        return "the table's sequence field"
    if any(field.column_id == column.id for field in table.partition_by):
        return "in the table's PARTITIONED BY"
    return None


def check_aggregate_function(function: str, column: Column) -> None:
    """Refuse an aggregate function of the merge engine that does not suit the column's type."""
    if need := required_type(function, column):
        raise ProgrammingError(
            f'{function} needs {need}, but column "{column.name}" is {column.type.text}.'
        )


def _primary_key(
    table: Table, options: TableOptions, merging: MergeProperties
) -> PrimaryKey | None:
    """Return the checked primary key, with its merge engine, or None if the table has none."""
    if not options.primary_key:
        if merging.engine or merging.sequence is not None or merging.functions:
            raise ProgrammingError(
                "merge_engine, sequence_field and aggregate functions need a PRIMARY KEY."
            )
        return None
    if options.cluster_by:
        raise ProgrammingError(
            "A table is sorted on its PRIMARY KEY, so it takes no CLUSTER BY. CREATE INDEX gives "
            "it another order."
        )
    key = columns_named(table, options.primary_key)
    sequence = None if merging.sequence is None else table.column(merging.sequence)
    for column in key:
        _check_ordered(column, "in a PRIMARY KEY")
    if sequence:
        _check_ordered(sequence, "a sequence field")
        if sequence in key:
            raise ProgrammingError(f'The sequence field "{sequence.name}" cannot be in the key.')
    engine = merging.engine
    if engine is None and (sequence or not options.enforced):
        engine = MergeEngine.DEDUPLICATE
    functions = {}
    for name, function in merging.functions.items():
        column = table.column(name)
        if engine is not MergeEngine.AGGREGATION:
            raise ProgrammingError(
                f"The function for column \"{column.name}\" needs merge_engine = 'aggregation'."
            )
        if column in key or column is sequence:
            role = "the sequence field" if column is sequence else "in the key"
            raise ProgrammingError(f'Column "{column.name}" is {role}, and takes no function.')
        if function == "listagg" and sequence:
            raise NotSupportedError(
                f'listagg of column "{column.name}" cannot follow a sequence field: a late value '
                "would belong in the middle of the text."
            )
        check_aggregate_function(function, column)
        functions[column.id] = function
    return PrimaryKey(
        tuple(c.id for c in key), engine, sequence.id if sequence else None, functions
    )


def _check_ordered(column: Column, role: str) -> None:
    """Refuse a column for this role unless its stored values compare as SQL compares them."""
    if not column.can_be_key or column.type.id == "null":
        raise ProgrammingError(
            f'Column "{column.name}" cannot be {role}: it is {column.type.text}.'
        )
    if column.type.collation:
        raise NotSupportedError(
            f'Column "{column.name}" cannot be {role}: that compares bytes, and it has a collation.'
        )


def _partition_fields(
    table: Table, names: Sequence[PartitionFieldSpec]
) -> tuple[PartitionField, ...]:
    """Return the checked fields of PARTITIONED BY: columns, or periods such as `day(ts)`."""
    fields: list[PartitionField] = []
    for name in names:
        column = table.column(name.column)
        space, type_ = sort_key_codec(column.type), column.type.text
        if space is None:
            why = "text with a collation" if column.type.collation else type_
            raise ProgrammingError(
                f'A table cannot be partitioned by "{column.name}": {why} has no bounds.'
            )
        is_time = space.family in (TypeFamily.MOMENT, TypeFamily.INSTANT)
        if name.period and (not is_time or (name.period, type_) == ("hour", "DATE")):
            raise ProgrammingError(
                f'{name.period}() cannot be taken of "{column.name}", a {type_}.'
            )
        shown = field_name(table, field := PartitionField(column.id, name.period))
        if any(fold_case(field_name(table, each)) == fold_case(shown) for each in fields):
            raise ProgrammingError(f'PARTITIONED BY has "{shown}" twice.')
        fields.append(field)
    return tuple(fields)

"""Carries a table's indexes over when its rows are replaced.

An index refers to columns by id. A clone that replaces a table brings the column ids of its source,
since its files have those. So the same column may have another id afterwards, and the index is
renumbered to match. An index whose keys no longer fit the table is not carried over.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import replace

from skipstone.model.schema.definitions import ExpressionKey, Index, Table
from skipstone.sql.codegen.projection import expression_key_column, with_other_inputs
from skipstone.table.schema_change import index_fits


def inherited_index(index: Index, old: Table, new: Table) -> Index | None:
    """Return the index as it is on the `new` table, or None if its keys do not fit that table."""
    pairs = ((each, new.same_column(each) or new.column_named_like(each)) for each in old.columns)
    ids = {column.id: current.id for column, current in pairs if current}
    if not ids.keys() >= index.input_ids:
        return None
    named = {
        *index.input_ids,
        *(index.include or ()),
        *(index.hive.partition_ids if index.hive else ()),
    }
    if any(ids.get(id_, id_) != id_ for id_ in named):
        index = _renumbered(index, ids, new.generation)
    if new.partition_by != old.partition_by:  # the partitions that were rebuilt no longer exist
        index = replace(index, only_for=index.only_for and ())
    return index if index_fits(index, new) else None


def _renumbered(index: Index, ids: Mapping[int, int], generation: str) -> Index:
    """Return the index with its column ids mapped by `ids`, and with a new index id.

    The new id keeps RESTORE from taking an earlier cube or summary for one of this index. The id is
    not random, since a commit may compute the change a second time.
    """

    def known(old_ids: Iterable[int]) -> tuple[int, ...]:
        return tuple(ids[each] for each in old_ids if each in ids)

    computed = {each.column.id: _with_inputs(each, ids) for each in index.expression_keys}
    key_ids = {**ids, **{id_: each.column.id for id_, each in computed.items()}}
    return replace(
        index,
        id=hashlib.sha256(f"{index.id}{generation}".encode()).hexdigest()[:32],
        keys=tuple(replace(key, column_id=key_ids[key.column_id]) for key in index.keys),
        include=index.include and known(index.include),
        expression_keys=tuple(computed.values()),
        hive=index.hive and replace(index.hive, partition_ids=known(index.hive.partition_ids)),
    )


def _with_inputs(computed: ExpressionKey, ids: Mapping[int, int]) -> ExpressionKey:
    sql, zone = with_other_inputs(computed.sql, ids), computed.time_zone
    column = expression_key_column(computed.column.name, computed.column.type, sql, zone)
    return ExpressionKey(
        column, sql, tuple((ids[id_], type_) for id_, type_ in computed.inputs), zone
    )

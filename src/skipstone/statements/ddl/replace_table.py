"""Statements that give a table all new rows, whose ids count from 0 again. Its indexes stay."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from skipstone.common.identifiers import fold_case, new_id
from skipstone.maintain.compaction.summary_builder import can_build
from skipstone.model.schema.definitions import Index, Relation, Table
from skipstone.model.schema.hive_index_tables import default_name
from skipstone.model.state.change import Change, Content, MetadataEntry
from skipstone.model.state.cube import Cube
from skipstone.model.state.snapshot import Snapshot
from skipstone.model.state.summary import Summary
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.common import creation
from skipstone.statements.ddl.inherited_indexes import carried
from skipstone.statements.ddl.views import check_readers
from skipstone.write.row_writer import RowWriter
from skipstone.write.transaction import changed_meanwhile
from skipstone.write.upsert import add_rows


def check_same(snapshot: Snapshot, table: Table) -> None:
    if snapshot.definitions.table(table.id) != table:
        raise changed_meanwhile(table)


def renewed(table: Table) -> Table:
    """With no row older than any column."""
    columns = tuple(replace(column, fill=None) for column in table.columns)
    return replace(table, columns=columns, generation=new_id())


def start_generation(
    context: TransactionContext,
    operation: str,
    old: Table,
    new: Table,
    rows: RowWriter | None = None,
    parts: Sequence[MetadataEntry] = (),
    inherits: bool = False,
) -> int:
    """`new` takes the place of `old`, with `rows`, which it counts, or with those of `parts`.

    An index goes only if its keys no longer fit, or one among the `parts` has its name. With
    `inherits`, each that stays may be created again.
    """
    brought = {fold_case(each.name): each.id for each in parts if isinstance(each, Index)}

    def step(snapshot: Snapshot) -> Change:
        check_same(snapshot, old)
        indexes = [
            replace(index, inherited=index.inherited or inherits)
            for each in snapshot.definitions.indexes(old)
            if fold_case(each.name) not in brought and (index := carried(each, old, new))
        ]
        layouts = {new.id, *brought.values(), *(index.id for index in indexes)}
        kept = (part for part in parts if _layout_of(part) in (None, *layouts))
        return Change(operation, [new, *indexes, *kept], snapshot.parts_of(old))

    context.discards_rows_of(old)
    context.transaction.apply(step)
    if new.columns != old.columns:
        check_readers(context, new)
    count = add_rows(operation, rows).given if rows else 0
    for index in context.snapshot.definitions.index_layouts(new):
        if can_build(context.engine, index):
            context.rewriter.build(index, operation)
    return count


def create_from_parts(
    context: TransactionContext,
    operation: str,
    new: Table,
    parts: Iterable[MetadataEntry],
    old: Relation | None,
) -> Table:
    """Create a table whose files exist already. `parts` may still be those of another table.

    If it replaces an `old` one it takes that one's id, and so its history and its grants.
    """
    if not isinstance(old, Table):
        own = list(_parts_for(new, parts, ()))
        context.transaction.apply(lambda now: creation(now, operation, new, own))
        return new
    properties = dict(new.properties)
    if "retention" in old.properties:  # which guards the history that it keeps
        properties["retention"] = old.properties["retention"]
    elif new.retention < old.retention:
        del properties["retention"]
    last_column_id = max(old.last_column_id, new.last_column_id)
    new = replace(new, id=old.id, properties=properties, last_column_id=last_column_id)
    own = list(_parts_for(new, parts, context.snapshot.definitions.indexes(old)))
    context.source_snapshots.forget(old.id)
    start_generation(context, operation, old, new, parts=own, inherits=True)
    return new


def _parts_for(
    table: Table, parts: Iterable[MetadataEntry], replaced: Iterable[Index]
) -> Iterator[MetadataEntry]:
    """Another table's parts, indexes first, as this one's. An index table keeps the name it had."""
    table_names = {fold_case(each.name): each.hive.table_name for each in replaced if each.hive}
    index_ids: dict[str, str] = {}
    for part in parts:
        if isinstance(part, Index):
            index_ids[part.id] = new_id()
            name = table_names.get(fold_case(part.name)) or default_name(table, part.name)
            hive = part.hive and replace(part.hive, table_name=name)
            part = replace(part, id=index_ids[part.id], hive=hive)
        elif isinstance(part, Cube):
            part = replace(
                part,
                layout_id=table.id
                if part.layout_id == part.table_id
                else index_ids[part.layout_id],
            )
        elif isinstance(part, Summary):
            part = replace(part, index_id=index_ids[part.index_id])
        assert isinstance(part, Index | Content)
        yield replace(part, table_id=table.id)


def _layout_of(part: MetadataEntry) -> str | None:
    if isinstance(part, Summary):
        return part.index_id
    return part.layout_id if isinstance(part, Cube) else None

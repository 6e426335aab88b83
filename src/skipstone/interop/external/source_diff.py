"""Expresses how an external table's files differ from the catalog as an ordinary change.

The *source* is the folder, Delta table or Iceberg table that others write.

    a new file        a new cube, whose rows the table's copies do not have yet
    a removed file    deleted row ids
    a changed file    both of those
    other columns     a new generation: all cubes are replaced, and row ids start again at 0

A query applies that change to its own snapshot. REFRESH TABLE commits it.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby

from pyroaring import BitMap64

from skipstone.common.identifiers import fold_case, new_id
from skipstone.engine.cursor import EngineCursor
from skipstone.errors import OperationalError
from skipstone.interop.external.cubes import ExternalCubeBuilder, checksum_of, empty_cube
from skipstone.interop.external.field_mapping import SourceField, field_of, own_locator
from skipstone.interop.external.file_schemas import FileSchemaCache
from skipstone.interop.external.listing import Listing, SourceFile
from skipstone.model.schema.definitions import ExternalLocation, Table
from skipstone.model.state.change import Change, MetadataEntry
from skipstone.model.state.cube import Cube, DataFile
from skipstone.model.state.snapshot import Snapshot
from skipstone.store.backend.external_files import is_remote
from skipstone.table.lake import Lake
from skipstone.table.schema_change import index_fits, new_columns
from skipstone.write.row_changes import PendingRows, row_change

OPERATION = "REFRESH TABLE"


@dataclass(frozen=True, eq=False)
class SourceDiff:
    """The difference between an external table in the catalog and its source.

    Attributes:
        known: The table's definition in the catalog.
        table: Its definition according to the source.
        cubes: The cubes to add.
        removed_cubes: The cubes that the added ones replace, or whose files are gone.
        deleted: The ids of the rows that the source no longer has.
        trusts_times: Whether some file is taken for unchanged by its size and modification time
            alone, since format version 1 stored no more. Such a diff serves queries, but must not
            be stored.
    """

    known: Table
    table: Table
    cubes: Sequence[Cube]
    removed_cubes: Sequence[Cube]
    deleted: BitMap64
    files_added: int
    files_removed: int
    trusts_times: bool

    def rebased(self, snapshot: Snapshot) -> SourceDiff | None:
        """Return the diff for a snapshot in which the transaction may have altered the table.

        Return None if the table has been dropped or replaced.
        """
        now = snapshot.definitions.table(self.known.id)
        if now is self.known or now == self.known:
            return self
        if now is None or now.generation != self.known.generation:
            return None
        table = replace(self.table, name=now.name, properties=now.properties)
        return replace(self, known=now, table=table)

    def change(self, snapshot: Snapshot, is_stored: bool) -> Change:
        """Return the diff as a change. `is_stored` says whether it will be committed.

        It may also remove a materialized view's refresh state, the record of which rows the view
        covers. A view cannot subtract rows whose files are gone, nor cover row ids that are not
        stored.
        """
        known, table_data = self.known, snapshot.table_data(self.known)
        add: list[MetadataEntry] = list(self.cubes)
        remove: list[MetadataEntry] = [
            *self.removed_cubes,
            *table_data.summaries_of(self.removed_cubes),
        ]
        if self.table.generation != known.generation:
            indexes = snapshot.definitions.indexes(known)
            add += [self.table, *(index for index in indexes if index_fits(index, self.table))]
            remove, snapshot = snapshot.entries_of(known), _without(snapshot, known)
        elif is_stored:
            add, remove = [*add, self.table], [*remove, known]
        if deletion := row_change(OPERATION, self.table, snapshot, PendingRows(), self.deleted):
            add, remove = [*add, *deletion.add], [*remove, *deletion.remove]
        if self.deleted or (self.cubes and not is_stored):
            refresh_states = (
                snapshot.table_data(v).refresh_state for v in snapshot.definitions.materialized
            )
            remove += (
                each
                for each in refresh_states
                if each and any(state.table_id == known.id for state in each.states)
            )
        return Change(OPERATION, add, remove)


def _without(snapshot: Snapshot, table: Table) -> Snapshot:
    """Return the snapshot without the entries for the table's data."""
    return snapshot.after(Change("", remove=snapshot.table_data(table).entries()), snapshot.version)


def find_diff(
    lake: Lake,
    cursor: EngineCursor,
    snapshot: Snapshot,
    known: Table,
    listing: Listing,
    state: str,
    may_trust_times: bool,
) -> SourceDiff:
    """Compare a source's listing with the files that the table has in the snapshot.

    Args:
        state: The text that identifies the source's version, which the new definition records.
        may_trust_times: Whether a file whose record has no time of change counts as unchanged by
            its size and modification time alone.
    """
    assert known.external is not None
    table_data = snapshot.table_data(known)
    schemas = FileSchemaCache(
        cursor, lake.store.external_files, has_schema=listing.schema is not None
    )
    listed = {file.path: file for file in listing.files}

    def claim(file: DataFile) -> SourceFile | None:
        now = listed.get(file.path)
        is_same = now and _is_same(file, now, listing.overriding, may_trust_times)
        return listed.pop(file.path) if is_same else None

    recorded = {
        cube: [(file, claim(file)) for file in lake.files(cube)]
        for cube in table_data.own_cubes.cubes
    }
    trusts_times = any(
        now and file.external and file.external.changed != now.info.changed
        for files in recorded.values()
        for file, now in files
    )
    new = list(listed.values())
    kept = [[now for _, now in files if now] for files in recorded.values()]
    removed = sum(map(len, recorded.values())) - sum(map(len, kept))
    examples = [files[0].info for files in kept if files] + [file.info for file in new]
    wanted = schemas.source_columns(listing, examples)
    table, wanted = _redefined(known, wanted, listing.schema is None)
    folders = _data_folders(lake, known.external, listing)
    external = replace(known.external, state=state, field_digest=_keys(wanted), folders=folders)
    table = replace(table, external=external)
    builder, first_row = (
        ExternalCubeBuilder(cursor, schemas, table, wanted, listing.overriding),
        table_data.next_row,
    )
    cubes, gone, deleted = list[Cube](), list[Cube](), BitMap64()
    if table.columns != known.columns or _keys(wanted) != known.external.field_digest:
        table, files, first_row = replace(table, generation=new_id()), list(listing.files), 0
    else:
        files = new
        for cube in (cube for cube, files in recorded.items() if not all(now for _, now in files)):
            gone.append(cube)
            cubes += _remainder(builder, table, cube, recorded[cube])
        deleted = table_data.deleted.live(BitMap64().union(*(c.ids for c in cubes if not c.files)))
        cubes, gone = _with_gaps_joined(table, table_data.own_cubes.cubes, cubes, gone)
    cubes += builder.cubes(files, first_row)
    for file in files if any(file.deleted for file in files) else ():
        rows = schemas.rows(file.info)
        if file.deleted and file.deleted.max() >= rows:  # it would hit a row of the next file
            raise OperationalError(
                f'The table deletes position {file.deleted.max()} of "{file.path}", '
                f"which has {rows} rows."
            )
        deleted |= file.deleted.shift(first_row)
        first_row += rows
    return SourceDiff(known, table, cubes, gone, deleted, len(new), removed, trusts_times)


def _data_folders(lake: Lake, external: ExternalLocation, listing: Listing) -> tuple[str, ...]:
    """Return the folders, besides its location, that a remote user's DuckDB must reach.

    None of them holds the lake: a file that lies in such a folder is listed by itself.
    """
    is_safe = cache(lambda folder: not holds_lake(lake, folder))
    folders = list(filter(is_safe, listing.folders))
    covered = tuple(f"{each}/" for each in replace(external, folders=tuple(folders)).data_paths)
    for path in (file.path for file in listing.files if not f"{file.path}/".startswith(covered)):
        parent = os.path.dirname(path)
        folders.append(parent if is_safe(parent) else path)
    return tuple(dict.fromkeys(folders))


def holds_lake(lake: Lake, folder: str) -> bool:
    """Whether the lake lies in this folder, or is this folder."""
    root = folder if is_remote(folder) else os.path.realpath(folder)
    return lake.store.display_path("").startswith(f"{root.rstrip('/')}/")


def _is_same(
    recorded: DataFile, now: SourceFile, overriding: frozenset[str], may_trust_times: bool
) -> bool:
    """Whether the lake's record of a file still describes it."""
    mapping, entry = recorded.external, now.info
    assert mapping is not None
    return (
        (recorded.bytes, mapping.modified, recorded.checksum)
        == (entry.size, entry.modified, checksum_of(now))
        and (mapping.changed == entry.changed or (may_trust_times and not mapping.changed))
        # Format 1 read a partition's column from a file that had it.
        and len(mapping.constants) >= len(overriding.intersection(now.constants))
    )


def _keys(wanted: Sequence[SourceField]) -> str:
    """Return a digest of the fields' ids and physical names.

    It tells a column that was dropped, and added again under its name, from the old one.
    """

    def keys(field: SourceField) -> list[object]:
        return [
            field.locator.id,
            sorted(map(fold_case, field.locator.names)),
            *map(keys, field.children),
        ]

    return hashlib.sha256(ascii(list(map(keys, wanted))).encode()).hexdigest()


def _redefined(
    table: Table, wanted: list[SourceField], keeps_order: bool
) -> tuple[Table, list[SourceField]]:
    """Return the table with the source's columns, and `wanted` in that table's order.

    A column that keeps its name keeps its id, and so its indexes. With `keeps_order`, the old
    columns keep their order and new ones go last. Otherwise the order is the source's.
    """
    assert table.external is not None
    if not wanted and not table.columns:
        raise OperationalError(f'There is no Parquet file at "{table.external.location}".')
    if not wanted:  # the folder has been emptied
        return table, [field_of(c.name, c.type, None, own_locator) for c in table.columns]
    if keeps_order:
        order = {fold_case(column.name): at for at, column in enumerate(table.columns)}
        wanted = sorted(wanted, key=lambda each: order.get(fold_case(each.name), len(order)))
    old = table.columns_by_name
    added = [(each.name, each.type) for each in wanted if fold_case(each.name) not in old]
    columns = old | {fold_case(column.name): column for column in new_columns(added, table)}
    now = tuple(replace(columns[fold_case(f.name)], name=f.name, type=f.type) for f in wanted)
    return replace(table, columns=now, last_column_id=table.last_column_id + len(added)), wanted


def _remainder(
    builder: ExternalCubeBuilder,
    table: Table,
    cube: Cube,
    files: Sequence[tuple[DataFile, SourceFile | None]],
) -> Iterator[Cube]:
    """Yield the cubes that replace one that has lost files. They cover the same row ids."""
    for is_kept, group in groupby(files, lambda each: each[1] is not None):
        run = list(group)
        first_row, rows = cube.first_row + run[0][0].offset, sum(file.rows for file, _ in run)
        if is_kept:
            yield from builder.cubes([now for _, now in run if now], first_row)
        else:
            yield empty_cube(table, first_row, first_row + rows)


def _with_gaps_joined(
    table: Table, old: Sequence[Cube], added: list[Cube], gone: list[Cube]
) -> tuple[list[Cube], list[Cube]]:
    """Return the cubes to add and to remove, with adjacent empty cubes made one."""
    is_old, are_gone = set(old), set(gone)
    standing = sorted([*(c for c in old if c not in are_gone), *added], key=lambda c: c.first_row)
    added = [cube for cube in added if cube.files]
    for is_gap, group in groupby(standing, lambda cube: not cube.files):
        if is_gap and not is_old.issuperset(run := list(group)):
            added.append(empty_cube(table, run[0].first_row, run[-1].end_row))
            gone += (cube for cube in run if cube in is_old)
    return added, gone

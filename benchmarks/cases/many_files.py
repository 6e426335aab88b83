"""A lookup in a table of 100,000 files, against one in a table of 100.

Each table has 100 real files. The large one's manifests also list 99,900 files that do not exist,
with values that no lookup asks for. Both tables have two copies, so the time includes the choice of
an access path.

No statement can list absent files, so this module uses Skipstone's internals.
"""

import random
import statistics
from dataclasses import replace
from pathlib import Path

from harness.timing import timed_run

import skipstone
from skipstone.common.identifiers import new_id
from skipstone.model.state.change import Change, Commit
from skipstone.model.state.cube import DataFile
from skipstone.model.values.zone_maps import ColumnStats
from skipstone.store.backend.base import data_folder
from skipstone.store.config import ConnectOptions, StorageContext
from skipstone.table.format.column_stats import merge_column_stats
from skipstone.table.format.footers import read_blocks
from skipstone.table.format.manifest import RowGroupStats, manifest_path, write_manifest
from skipstone.table.lake import SharedLake

_REAL_FILES = 100
_FILE_ROWS = 4096
_ROWS = _REAL_FILES * _FILE_ROWS
_BLOCKS_PER_FILE = 4
_RUNS = 300


def time_lookups(folder: Path, files: int = 100_000) -> dict[int, float]:
    """Return the median milliseconds of a lookup, by the table's number of files."""
    lakes = {count: _make_lake(folder / str(count), count) for count in (_REAL_FILES, files)}
    times = {count: [] for count in lakes}
    for key in random.Random(0).sample(range(_ROWS), _RUNS):
        for count, db in lakes.items():
            ms, result = timed_run(lambda: db.sql(f"SELECT * FROM t WHERE a = {key}"))  # noqa: B023
            [scan], [row] = result.scans, result.fetchall()
            if (scan.source, scan.files_read, scan.files_total, row[1]) != ("by_a", 1, count, key):
                raise SystemExit(f"The lookup of {key} went wrong: {scan}")
            times[count].append(ms)
    return {count: statistics.median(each) for count, each in times.items()}


def _make_lake(folder: Path, files: int) -> skipstone.Connection:
    db = skipstone.connect(folder)
    db.sql(f"""
        CREATE TABLE t CLUSTER BY (id) WITH (file_rows = {_FILE_ROWS}) AS
        SELECT i AS id, i * 7919 % {_ROWS} AS a, i * 104729 % {_ROWS} AS b FROM range({_ROWS}) r(i);
        CREATE INDEX by_a ON t (a);
        CREATE INDEX by_b ON t (b);
    """)
    if files > _REAL_FILES:
        lake = SharedLake(StorageContext(ConnectOptions(str(folder))))
        definitions = lake.catalog.snapshot().definitions
        for layout in definitions.layouts(definitions.tables[0]):
            _add_absent_files(lake, layout, files - _REAL_FILES)
    return db


def _add_absent_files(lake: SharedLake, layout, extra: int) -> None:
    """Replace the layout's only cube by one that also lists `extra` files that do not exist.

    Their blocks have ascending ranges of the layout's sort column, above all real values. In every
    other column they span all values, so only the sort column can rule them out.
    """
    [cube] = lake.catalog.snapshot().table_data(layout.table).cubes(layout.id).cubes
    files = list(lake.manifest(cube).files)
    blocks = [
        block
        for number, file in enumerate(files)
        for block in read_blocks(lake.store.open(file), number, layout.columns)
    ]
    rows = _ROWS + extra * _FILE_ROWS
    block_rows = _FILE_ROWS // _BLOCKS_PER_FILE
    full_range = {column.id: ColumnStats(0, rows, False, True) for column in layout.columns}
    sizes = dict.fromkeys(full_range, block_rows * 2)
    files += [DataFile(f"data/absent/{n}.parquet", _FILE_ROWS, 1, 0) for n in range(extra)]
    for low in range(_ROWS, rows, block_rows):
        key_range = {layout.keys[0].column_id: ColumnStats(low, low + block_rows - 1, False, True)}
        blocks.append(RowGroupStats(low // _FILE_ROWS, block_rows, full_range | key_range, sizes))
    cube_stats = {
        id_: merge_column_stats(block.column_stats[id_] for block in blocks) for id_ in full_range
    }
    padded = replace(
        cube,
        id=new_id(),
        end_row=rows,
        rows=rows,
        files=len(files),
        blocks=len(blocks),
        column_stats=cube_stats,
        manifest=None,
    )
    lake.store.create_folder(data_folder(padded.id))
    lake.store.write(manifest_path(padded.id), write_manifest(files, blocks))
    change = Change("", [padded], [cube])
    commit = Commit(change, [], {padded.id: None})
    lake.catalog.commit(lambda latest: (commit, latest.after(change, latest.version + 1)))

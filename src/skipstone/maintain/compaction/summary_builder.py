"""Builds the summaries of a table's cube, one file at a time.

A summary is a data-skipping index, such as a Bloom filter. The keys here are the index's keys, and
a handler is the code of one kind of index. This module also tests a summary against its file, and
tells whether a connection can build an index at all.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from skipstone.engine.cursor import EngineCursor
from skipstone.engine.engine import Engine
from skipstone.errors import CorruptionError, DatabaseError, NotSupportedError
from skipstone.index.handler import Keys, SummaryHandler
from skipstone.index.registry import is_known, spec_of, summary_handler
from skipstone.model.state.cube import Cube, CubeSet
from skipstone.model.state.deletion_vectors import DeletedRows
from skipstone.model.state.layout import Layout
from skipstone.plan.pruning.index_pruning import IndexProbe, probes_for
from skipstone.plan.pruning.pruning_predicates import InRanges, all_of
from skipstone.plan.pruning.zone_pruning import RowGroupSelection, select_blocks
from skipstone.sql.codegen.projection import Projection, with_expression_keys
from skipstone.table.file_context import FileContext
from skipstone.table.format.sort_key_arrays import read_sort_keys
from skipstone.table.lake import Lake
from skipstone.table.scan.scanner import FileScanner

_MAX_DISTINCT_ROWS = 1_000_000
_MAX_DISTINCT_BYTES = 64 << 20
# A whole cube's summary may have this share of the cube's rows, and of the other summaries' bytes.
_CUBE_SUMMARY_SHARE = 0.2
_CHECKED_ROWS = 16  # the most rows of a file that `has_false_negative` tests


def can_build(engine: Engine, index: Layout) -> bool:
    """Whether this connection has the index's handler, and the settings that its keys need.

    If not, the index falls behind until a connection that has them writes or compacts.
    """
    expr_settings = engine.expr_settings
    return is_known(index) and not any(
        c.conflicting_setting(expr_settings) for c in index.expression_keys
    )


def check_expr_settings(engine: Engine, layout: Layout) -> None:
    """Raise NotSupportedError if an index's expressions would give other values in this engine."""
    for computed in layout.expression_keys:
        if setting := computed.conflicting_setting(engine.expr_settings):
            needed = f"'{computed.time_zone}'" if setting == "TimeZone" else "its default"
            raise NotSupportedError(
                f'Index "{layout.name}" is on an expression, and is built only with the setting '
                f"{setting} at {needed}."
            )


@dataclass
class _SummarizeFile:
    """Returns one file's summary and its distinct keys. It can be pickled, and run on a worker.

    The keys are None if there are more than `most_distinct`, or if that is 0.
    """

    index: Layout
    handler: SummaryHandler
    most_distinct: float

    def __call__(
        self, file_context: FileContext, cursor: EngineCursor, file: RowGroupSelection
    ) -> tuple[bytes, Keys | None]:
        keys = _keys(file_context, cursor, self.index, file)
        summary = self.handler.summarize(spec_of(self.index), keys)
        return summary, _distinct_union(
            (), keys, self.most_distinct
        ) if self.most_distinct else None


def build_file_summaries(lake: Lake, engine: Engine, index: Layout, cube: Cube) -> Iterator[bytes]:
    """Yield the summary of each of the cube's files, and last one of the whole cube.

    That last one lets a query rule out all the files with one test. It is empty unless the cube has
    several files, and its distinct keys are few enough to hold in memory and to give a summary that
    is much smaller than the others together.
    """
    most = min(_MAX_DISTINCT_ROWS, cube.rows * _CUBE_SUMMARY_SHARE) if cube.files > 1 else 0
    work, files = _SummarizeFile(index, summary_handler(index), most), files_of(lake, cube)
    distinct: Keys | None = ()
    size = 0
    check_expr_settings(engine, index)
    try:
        for summary, keys in lake.executor.map_files(lake, engine, work, files):
            check_expr_settings(engine, index)
            yield summary
            size += len(summary)
            distinct = (
                None if distinct is None or keys is None else _distinct_union(distinct, keys, most)
            )
            if distinct is None:
                work.most_distinct = 0
    except DatabaseError as error:
        lake.diagnose(error, files)
    summary = work.handler.summarize(spec_of(index), distinct) if distinct else b""
    yield summary if len(summary) <= size * _CUBE_SUMMARY_SHARE else b""


def files_of(lake: Lake, cube: Cube) -> list[RowGroupSelection]:
    """Return a selection for each of the cube's files, in order."""
    return [
        file
        for each in select_blocks(CubeSet([cube]), None, lake.manifest)
        for file in each.split_by_file()
    ]


def keys_by_file(lake: Lake, engine: Engine, index: Layout, cube: Cube) -> Iterator[Keys]:
    """Yield the index keys of all the rows of each of the cube's files, deleted rows included."""
    for file in files_of(lake, cube):
        check_expr_settings(engine, index)
        try:
            with engine.cursor() as cursor:
                keys = _keys(lake, cursor, index, file)
        except DatabaseError as error:
            lake.diagnose(error, [file])
        yield keys


def has_false_negative(index: Layout, keys: Keys, summary: memoryview) -> bool:
    """Whether a file's summary rules out any of a sample of that file's own rows."""
    for at in range(0, len(keys[0]), len(keys[0]) // _CHECKED_ROWS + 1):
        pairs = zip(index.keys, keys, strict=True)
        row = all_of(
            InRanges.from_sort_keys(k.column_id, each[at : at + 1])
            for k, each in pairs
            if each[at].is_valid
        )
        for probe in probes_for(row, [index]) if row else ():
            found = probe.probe(summary) if isinstance(probe, IndexProbe) else True
            if not (at in found if isinstance(found, Iterable) else found):
                return True
    return False


def _keys(
    file_context: FileContext, cursor: EngineCursor, index: Layout, file: RowGroupSelection
) -> Keys:
    """Return the index keys of all a file's rows. Summaries go by position, so none is left out."""
    stored = Projection(index.columns, decoded=False)
    rows = with_expression_keys(
        index, FileScanner(file_context, cursor).scan(stored, DeletedRows(), [file])
    )
    keys = read_sort_keys(cursor, index.key_columns, rows)
    if len(keys[0]) != file.rows():
        raise CorruptionError(
            f'"{file_context.store.display_path(file.files()[0].path)}" has lost rows.'
        )
    return keys


def _distinct_union(known: Keys, keys: Keys, most_rows: float) -> Sequence[pa.Array] | None:
    """Return the distinct rows of both, or None if they are too many or too large."""
    names = [str(number) for number in range(len(keys))]
    rows = pa.concat_tables(pa.table(list(each), names) for each in (known, keys) if each)
    rows = rows.group_by(names, use_threads=False).aggregate([])
    is_few = rows.num_rows <= most_rows
    return (
        [rows[name].combine_chunks() for name in names]
        if is_few and rows.nbytes <= _MAX_DISTINCT_BYTES
        else None
    )

"""Builds a summary of one of a table's own cubes, a file at a time."""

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
from skipstone.plan.pruning.index_pruning import IndexProbe, asks_for
from skipstone.plan.pruning.pruning_predicates import InRanges, all_of
from skipstone.plan.pruning.zone_pruning import RowGroupSelection, select
from skipstone.sql.codegen.projection import Projection, with_computed
from skipstone.table.file_context import FileContext
from skipstone.table.format.sort_key_arrays import read_keys
from skipstone.table.lake import Lake
from skipstone.table.scan.scanner import FileScanner

_MAX_DISTINCT_ROWS = 1_000_000
_MAX_DISTINCT_BYTES = 64 << 20
_CUBES_SHARE = 0.2
_CHECKED_ROWS = 16


def can_build(engine: Engine, index: Layout) -> bool:
    """If not, the index falls behind, until a connection that can writes or compacts."""
    expr_settings = engine.expr_settings
    return is_known(index) and not any(c.unsuited_setting(expr_settings) for c in index.computed)


def check_expr_settings(engine: Engine, layout: Layout) -> None:
    for computed in layout.computed:
        if setting := computed.unsuited_setting(engine.expr_settings):
            needed = f"'{computed.zone}'" if setting == "TimeZone" else "its default"
            raise NotSupportedError(
                f'Index "{layout.name}" is on an expression, and is built only with the setting '
                f"{setting} at {needed}."
            )


@dataclass
class _Summarize:
    """A file's piece, with its distinct keys unless they are too many or `most_distinct` is 0."""

    index: Layout
    handler: SummaryHandler
    most_distinct: float

    def __call__(
        self, file_context: FileContext, cursor: EngineCursor, file: RowGroupSelection
    ) -> tuple[bytes, Keys | None]:
        keys = _keys(file_context, cursor, self.index, file)
        piece = self.handler.summarize(spec_of(self.index), keys)
        return piece, _united((), keys, self.most_distinct) if self.most_distinct else None


def pieces_of(lake: Lake, engine: Engine, index: Layout, cube: Cube) -> Iterator[bytes]:
    """One for each file, and then one for the cube: empty, unless its values repeat enough."""
    most = min(_MAX_DISTINCT_ROWS, cube.rows * _CUBES_SHARE) if cube.files > 1 else 0
    work, files = _Summarize(index, summary_handler(index), most), files_of(lake, cube)
    distinct: Keys | None = ()
    size = 0
    check_expr_settings(engine, index)
    try:
        for piece, keys in lake.executor.each_file(lake, engine, work, files):
            check_expr_settings(engine, index)
            yield piece
            size += len(piece)
            distinct = None if distinct is None or keys is None else _united(distinct, keys, most)
            if distinct is None:
                work.most_distinct = 0
    except DatabaseError as error:
        lake.blame(error, files)
    piece = work.handler.summarize(spec_of(index), distinct) if distinct else b""
    yield piece if len(piece) <= size * _CUBES_SHARE else b""


def files_of(lake: Lake, cube: Cube) -> list[RowGroupSelection]:
    return [file for each in select(CubeSet([cube]), None, lake.manifest) for file in each.apart()]


def keys_by_file(lake: Lake, engine: Engine, index: Layout, cube: Cube) -> Iterator[Keys]:
    for file in files_of(lake, cube):
        check_expr_settings(engine, index)
        try:
            with engine.cursor() as cursor:
                keys = _keys(lake, cursor, index, file)
        except DatabaseError as error:
            lake.blame(error, [file])
        yield keys


def denies(index: Layout, keys: Keys, piece: memoryview) -> bool:
    """Whether a file's summary rules out one of a sample of the file's own rows."""
    for at in range(0, len(keys[0]), len(keys[0]) // _CHECKED_ROWS + 1):
        pairs = zip(index.keys, keys, strict=True)
        row = all_of(
            InRanges.points(k.column_id, each[at : at + 1])
            for k, each in pairs
            if each[at].is_valid
        )
        for ask in asks_for(row, [index]) if row else ():
            found = ask.probe(piece) if isinstance(ask, IndexProbe) else True
            if not (at in found if isinstance(found, Iterable) else found):
                return True
    return False


def _keys(
    file_context: FileContext, cursor: EngineCursor, index: Layout, file: RowGroupSelection
) -> Keys:
    stored = Projection(index.columns, decoded=False)
    rows = with_computed(
        index, FileScanner(file_context, cursor).scan(stored, DeletedRows(), [file])
    )
    keys = read_keys(cursor, index.key_columns, rows)
    if len(keys[0]) != file.rows():
        raise CorruptionError(f'"{file_context.store.show(file.files()[0].path)}" has lost rows.')
    return keys


def _united(known: Keys, keys: Keys, most_rows: float) -> Sequence[pa.Array] | None:
    """The distinct rows of both, or None if they are too many."""
    names = [str(number) for number in range(len(keys))]
    rows = pa.concat_tables(pa.table(list(each), names) for each in (known, keys) if each)
    rows = rows.group_by(names, use_threads=False).aggregate([])
    is_few = rows.num_rows <= most_rows
    return (
        [rows[name].combine_chunks() for name in names]
        if is_few and rows.nbytes <= _MAX_DISTINCT_BYTES
        else None
    )

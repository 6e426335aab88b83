"""Builds a summary of one of a table's own cubes, a file at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from skipstone.engine.engine import Engine
from skipstone.errors import CorruptionError, DatabaseError, NotSupportedError
from skipstone.index.handler import Keys
from skipstone.index.registry import is_known, spec_of, summary_handler
from skipstone.model.cube import Cube, CubeSet
from skipstone.model.deaths import DeadSet
from skipstone.model.layout import Layout
from skipstone.plan.conditions import Within, all_of
from skipstone.plan.pruning import Selection, select
from skipstone.plan.questions import Ask, asks_for
from skipstone.sql.computed import with_computed
from skipstone.sql.projection import Projection
from skipstone.table.key_arrays import read_keys
from skipstone.table.lake import Lake
from skipstone.table.scan import Scanner

_MOST_DISTINCT_ROWS = 1_000_000
_MOST_DISTINCT_BYTES = 64 << 20
_CUBES_SHARE = 0.2
_CHECKED_ROWS = 16


def can_build(engine: Engine, index: Layout) -> bool:
    """If not, the index falls behind, until a connection that can writes or compacts."""
    semantics = engine.semantics
    return is_known(index) and not any(c.unsuited_setting(semantics) for c in index.computed)


def check_semantics(engine: Engine, layout: Layout) -> None:
    for computed in layout.computed:
        if setting := computed.unsuited_setting(engine.semantics):
            needed = f"'{computed.zone}'" if setting == "TimeZone" else "its default"
            raise NotSupportedError(
                f'Index "{layout.name}" is on an expression, and is built only with the setting '
                f"{setting} at {needed}."
            )


def pieces_of(lake: Lake, engine: Engine, index: Layout, cube: Cube) -> Iterator[bytes]:
    """One for each file, and then one for the cube: empty, unless its values repeat enough."""
    handler, spec = summary_handler(index), spec_of(index)
    distinct: Keys | None = () if cube.files > 1 else None
    size = 0
    for keys in keys_by_file(lake, engine, index, cube):
        yield (piece := handler.summarize(spec, keys))
        size += len(piece)
        if distinct is not None:
            distinct = _united(distinct, keys, cube.rows)
    check_semantics(engine, index)
    piece = handler.summarize(spec, distinct) if distinct else b""
    yield piece if len(piece) <= size * _CUBES_SHARE else b""


def keys_by_file(lake: Lake, engine: Engine, index: Layout, cube: Cube) -> Iterator[Keys]:
    [whole] = select(CubeSet([cube]), None, lake.manifest)
    for blocks in whole.by_file().values():
        yield _keys(lake, engine, index, whole._replace(blocks=blocks))


def denies(index: Layout, keys: Keys, piece: memoryview) -> bool:
    """Whether a file's summary rules out one of a sample of the file's own rows."""
    for at in range(0, len(keys[0]), len(keys[0]) // _CHECKED_ROWS + 1):
        pairs = zip(index.keys, keys, strict=True)
        row = all_of(
            Within.points(k.column_id, each[at : at + 1]) for k, each in pairs if each[at].is_valid
        )
        for ask in asks_for(row, [index]) if row else ():
            found = ask.probe(piece) if isinstance(ask, Ask) else True
            if not (at in found if isinstance(found, Iterable) else found):
                return True
    return False


def _keys(lake: Lake, engine: Engine, index: Layout, file: Selection) -> Keys:
    check_semantics(engine, index)
    try:
        with engine.link() as link:
            stored = Projection(index.columns, decoded=False)
            rows = with_computed(index, Scanner(lake, link).scan(stored, DeadSet(), [file]))
            keys = read_keys(link, index.key_columns, rows)
    except DatabaseError as error:
        lake.blame(error, [file])
    if len(keys[0]) != file.rows():
        raise CorruptionError(f'"{lake.store.show(file.files()[0].path)}" has lost rows.')
    return keys


def _united(known: Keys, keys: Keys, cube_rows: int) -> Sequence[pa.Array] | None:
    """The distinct rows of both, or None if they are too many."""
    names = [str(number) for number in range(len(keys))]
    rows = pa.concat_tables(pa.table(list(each), names) for each in (known, keys) if each)
    rows = rows.group_by(names, use_threads=False).aggregate([])
    is_few = rows.num_rows <= min(_MOST_DISTINCT_ROWS, cube_rows * _CUBES_SHARE)
    return (
        [rows[name].combine_chunks() for name in names]
        if is_few and rows.nbytes <= _MOST_DISTINCT_BYTES
        else None
    )

"""Computes the rows of a Hive-style index table, which lists where each indexed value is.

Such a table shows a summary in the form that Hive users query. None of its rows are stored: they
come from a GROUP BY over the live rows of the cubes that the summary covers.
"""

from __future__ import annotations

from skipstone.model.schema.definitions import Index, IndexTable
from skipstone.model.schema.hive_index_tables import BUCKET, OFFSETS
from skipstone.model.state.cube import CubeSet
from skipstone.model.state.layout import Layout
from skipstone.model.state.snapshot import Snapshot
from skipstone.plan.pruning.zone_pruning import select_blocks
from skipstone.sql.codegen.projection import Projection, with_expression_keys
from skipstone.sql.codegen.storage_encoding import decode
from skipstone.sql.quoting import identifier, literal
from skipstone.store import staged_store
from skipstone.store.backend import external_files
from skipstone.store.backend.s3_client import SCHEME
from skipstone.table.lake import Lake
from skipstone.table.scan.scanner import Scanner

_FILE_AND_POSITION = ("skipstone file", "skipstone position")


def index_table_rows(
    lake: Lake, scanner: Scanner, snapshot: Snapshot, index_table: IndexTable
) -> str:
    """Return a query of the index table: indexed values, their file, and their positions in it."""
    index = snapshot.definitions.by_id[index_table.index_id]
    assert isinstance(index, Index)
    table = snapshot.definitions.table(index.table_id)
    assert table is not None
    table_data = snapshot.table_data(table)
    covered = table_data.summaries.get(index.id, {})
    cubes = CubeSet(
        c for c in table_data.own_cubes.cubes if c.id in covered and table_data.deleted.live_in(c)
    )
    if not cubes.cubes:
        return scanner.scan(Projection(index_table.columns), table_data.deleted, [])
    stored = Projection(table.columns, decoded=False, position_names=_FILE_AND_POSITION)
    rows = scanner.scan(stored, table_data.deleted, select_blocks(cubes, None, lake.manifest))
    file, position = map(identifier, _FILE_AND_POSITION)
    values = {
        BUCKET.id: _displayed_path(lake, file),
        OFFSETS.id: f"list({position} ORDER BY {position} ASC)",
    }
    items = ", ".join(
        f"{values.get(c.id) or decode(identifier(c.stored_name), c.type)} AS {identifier(c.name)}"
        for c in index_table.columns
    )
    with_keys = with_expression_keys(Layout.from_index(table, index), rows)
    return f"SELECT {items} FROM ({with_keys}) GROUP BY ALL"


def _displayed_path(lake: Lake, url: str) -> str:
    """Return SQL that turns the URL by which DuckDB reads a file into the path to show users."""
    if lake.hides_location:
        return f"regexp_extract({url}, '(data/[0-9a-f]{{32}}/)?[^/]*$')"
    own, external = (
        f"'^{staged_store.PREFIX}[0-9-]+/'",
        f"'^{external_files.VERSIONED_PREFIX}[0-9]+/[0-9]+/'",
    )
    return f"""CASE
        WHEN regexp_matches({url}, {own})
        THEN {literal(lake.store.display_path(""))} || regexp_replace({url}, {own}, '')
        WHEN regexp_matches({url}, {external})
        THEN url_decode(regexp_replace({url}, {external}, '{SCHEME}'))
        ELSE {url} END"""

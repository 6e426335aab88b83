"""Handlers of CACHE TABLE, and of SHOW STORAGE and SHOW CACHES, which say what takes space."""

from __future__ import annotations

from collections import Counter

from skipstone.catalog.versions.storage_usage import history_bytes
from skipstone.common.memory_cache import process_usage
from skipstone.model.schema.definitions import Table
from skipstone.model.state.snapshot import Snapshot
from skipstone.model.values.types import BIGINT, VARCHAR
from skipstone.read.visibility import readable
from skipstone.sql.ast_statements import CacheTable, ShowCaches, ShowStorage
from skipstone.sql.lexer.parameters import Params
from skipstone.statements.admin.compaction import stored_table
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.results import StatementResult, report
from skipstone.table.cache_fill.filler import fill_now
from skipstone.table.lake import Lake

_STORAGE_COLUMNS = {
    **dict.fromkeys(("table", "layout"), VARCHAR),
    **dict.fromkeys(("live_bytes", "history_bytes", "cache_bytes"), BIGINT),
}
_CACHES_COLUMNS = {"name": VARCHAR, **dict.fromkeys(("bytes", "hits", "misses"), BIGINT)}


def cache_table(
    context: TransactionContext, statement: CacheTable, params: Params
) -> StatementResult:
    """Put the committed rows of a table and of its copies into the scan cache, as far as they fit.

    It does nothing for an encrypted lake, for an external table, or with no room in the cache.
    """
    shared, named = context.lake.shared, stored_table(context.namespace, statement.table)
    snapshot = shared.catalog.snapshot()
    table = snapshot.definitions.table(named.id)
    if table and shared.scan_cache.is_enabled and not table.external:
        fill_now(shared, snapshot, table, context.engine.threads)
    return StatementResult()


def show_storage(
    context: TransactionContext, statement: ShowStorage, params: Params
) -> StatementResult:
    """List each layout's bytes. With no table named, an admin also sees the dropped tables."""
    lake, snapshot = context.lake, context.snapshot
    definitions, privileges = snapshot.definitions, context.privileges
    if statement.table:
        tables = [stored_table(context.namespace, statement.table)]
    else:
        views = readable(privileges, definitions.materialized, definitions)
        tables = readable(privileges, definitions.tables, definitions)
        tables = [*tables, *filter(None, (view.backing_table for view in views))]
    history = lake.catalog.database.read(history_bytes)
    rows = [row for table in tables for row in _rows(lake, snapshot, table, history[table.id])]
    if not statement.table and (privileges is None or privileges.is_admin):
        for table, _ in lake.catalog.history.dropped_tables(snapshot):
            rows.append((table.name, None, 0, history[table.id].total(), 0))
    return report(context.engine, _STORAGE_COLUMNS, rows)


def show_caches(
    context: TransactionContext, statement: ShowCaches, params: Params
) -> StatementResult:
    """List the sections of the process's cache. A remote user sees only the account's own."""
    usage = context.lake.shared.caches.usage() if context.privileges else process_usage()
    return report(context.engine, _CACHES_COLUMNS, usage)


def _rows(
    lake: Lake, snapshot: Snapshot, table: Table, history: Counter[str]
) -> list[tuple[object, ...]]:
    """Return a row for the table and for each index. A dropped index counts for the table."""
    table_data, definitions = snapshot.table_data(table), snapshot.definitions
    indexes = definitions.index_layouts(table)
    rows: list[tuple[object, ...]] = []
    for layout in (definitions.layouts(table)[0], *indexes):
        cubes = table_data.cubes(layout.id)
        live = cubes.bytes + sum(s.size for s in table_data.summaries.get(layout.id, {}).values())
        past = history[layout.id]
        if not layout.index:
            vectors = sum(len(vector.body) for vector in table_data.deleted.vectors)
            live = 0 if table.external else live + table_data.log.bytes + vectors
            past = history.total() - sum(history[index.id] for index in indexes)
        files = (file for cube in cubes.cubes for file in lake.files(cube))
        cached = lake.store.cached_bytes(files) + lake.shared.scan_cache.cached_bytes(layout.id)
        rows.append((table.name, layout.name, live, past, cached))
    return rows

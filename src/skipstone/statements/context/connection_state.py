"""The resources that all the transactions of one connection share.

Parts that no query needs are imported and made on first use, to keep start-up short.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

from skipstone.cluster.warehouse_executor import WarehouseExecutor
from skipstone.common.identifiers import DEFAULT_ACCOUNT, fold_case, new_id
from skipstone.engine.cursor import EngineCursor
from skipstone.engine.engine import Engine
from skipstone.engine.memory_limits import WATCHER
from skipstone.interop import paths
from skipstone.model.values.expression_settings import ExpressionSettings
from skipstone.read.lookups import Lookups
from skipstone.read.planner_state import PlannerState
from skipstone.read.reporting.query_log import QueryLog
from skipstone.read.shadow_catalog_sync import FileItem, ReadFile, refuse_file
from skipstone.sql.quoting import literal
from skipstone.statements.context.temp_undo import TempUndoLog
from skipstone.store.backend.base import SPILL
from skipstone.store.config import ConnectOptions, StorageContext
from skipstone.store.forks import never_destroy_in_forks
from skipstone.table.duckdb_mounts import mount_lake, mount_s3, sandbox_engine
from skipstone.table.executor import Executor
from skipstone.table.lake import Lake, Restrictions, SharedLake
from skipstone.table.tenancy import open_account
from skipstone.write.sequences import Sequences

if TYPE_CHECKING:
    from skipstone.interop.external.sources import Sources
    from skipstone.maintain.compaction.compactor import Compactor
    from skipstone.maintain.matviews.auto_refresh import AutoRefresher
    from skipstone.maintain.vacuum.auto_vacuum import AutoVacuum


class ConnectionState:
    """One connection's DuckDB, lake handle, planner state and maintenance helpers.

    A `Session` owns it, until the session closes or switches accounts. Each `TransactionContext` of
    the session borrows its parts.

    If `restrictions` has a remote user, DuckDB is sandboxed and SQL cannot read files by path. Such
    a connection must run one statement at a time, as a `ServerSession` ensures.

    Args:
        options: The options of the whole lake, even if `shared` is only one account of it.
        shared: The account's open lake, or None to open the default account.
        owns_lake: Whether closing this also closes `shared`. A server's sessions only borrow it.

    Attributes:
        has_changed_settings: Whether SET or RESET has run.
        forgives_mistakes: Whether a transaction goes on after a statement that was not valid.
        prepared: The text of each prepared statement, by its case-folded name.
        attached: The case-folded names of the DuckDB files that ATTACH has opened.
        tuning_share: The setting of that name.
        temporaries_in_use: For each temporary object that an open transaction has changed, that
            transaction's undo log.
    """

    def __init__(
        self,
        options: ConnectOptions,
        shared: SharedLake | None,
        restrictions: Restrictions,
        *,
        owns_lake: bool,
    ) -> None:
        self.storage = storage = shared.storage if shared else StorageContext(options)
        self.options = options if shared else replace(options, location=storage.backend.name)
        self.has_changed_settings, self._owns_lake = False, owns_lake
        self.tuning_share, self.forgives_mistakes = 1.0, False
        self._spill_folder = storage.spill_root / f"{SPILL}{new_id()}"
        self.engine = Engine(str(self._spill_folder), storage.memory.engine_bytes, options.threads)
        shared = shared or SharedLake(storage)  # after the engine, so bad options create no lake
        mount_lake(self.engine, storage, shared.store)
        is_remote_user = restrictions.user_id is not None
        if is_remote_user:
            definitions = shared.catalog.snapshot().definitions
            sandbox_engine(self.engine, storage, definitions, shared.scan_cache.folder)
        else:  # a sandbox locks the limit, and the server bounds the sum
            WATCHER.add(self.engine.memory)
        self.read_file: ReadFile = refuse_file if is_remote_user else partial(_read_file, storage)
        # The executor's own Lake does not refer back to it: a cycle would keep the engine alive.
        in_process = Lake(shared, restrictions, Executor())
        self.sequences = Sequences(in_process)
        enable_sequences = partial(self.sequences.enable, self.engine)
        self.planner_state = PlannerState(self.engine, paths.is_file, enable_sequences)
        self.warehouse_executor = WarehouseExecutor(in_process, self.engine, self.planner_state)
        self.lake = Lake(shared, restrictions, self.warehouse_executor)
        self.query_log = QueryLog(self.lake)
        self.lookups = Lookups(self.lake, self.engine, self.planner_state, self.query_log)
        self.prepared: dict[str, str] = {}
        self.attached: set[str] = set()
        self.temporaries_in_use: dict[str, TempUndoLog] = {}
        never_destroy_in_forks(self)

    @staticmethod
    def for_owner(options: ConnectOptions, account: str) -> ConnectionState:
        """Open an account as the lake's local owner, who is not a user and whom nothing limits."""
        restrictions = Restrictions.for_owner(read_only=options.read_only)
        if fold_case(account) == DEFAULT_ACCOUNT:
            return ConnectionState(options, None, restrictions, owns_lake=True)
        options = replace(options, location=StorageContext(options).backend.name)
        shared = open_account(options, account)
        return ConnectionState(options, shared, restrictions, owns_lake=True)

    @property
    def user_id(self) -> str | None:
        """The remote user's id, or None for the lake's local owner."""
        return self.lake.restrictions.user_id

    @cached_property
    def compactor(self) -> Compactor:
        from skipstone.maintain.compaction.compactor import Compactor

        return Compactor(self.lake, self.engine)

    @cached_property
    def auto_refresher(self) -> AutoRefresher:
        from skipstone.maintain.matviews.auto_refresh import AutoRefresher

        with_settings = partial(_refresher_with_settings, self.options, self.lake)
        return AutoRefresher(
            self.lake, self.engine, self.planner_state, self.compactor, with_settings
        )

    @cached_property
    def auto_vacuum(self) -> AutoVacuum:
        from skipstone.maintain.vacuum.auto_vacuum import AutoVacuum

        return AutoVacuum(self.lake, self.engine)

    @cached_property
    def sources(self) -> Sources:
        from skipstone.interop.external.sources import Sources

        return Sources(self.lake, self.engine)

    def twin(self) -> AbstractContextManager[ConnectionState]:
        """Return a temporary connection, whose expressions mean what this one's do."""
        return _with_settings(self.options, self.lake, self.engine.expr_settings)

    @property
    def has_spilled(self) -> bool:
        return self._spill_folder.exists() or self.storage.scratch_allocator.has_spilled

    def refresh_privileges(self) -> None:
        """Load the user's latest grants. Call this before each statement."""
        if self.user_id is not None:
            self.planner_state.set_privileges(
                self.lake.catalog.principal_store.latest().privileges_of(self.user_id)
            )

    def mount_s3(self) -> None:
        """Let this connection's DuckDB read s3:// URLs."""
        mount_s3(self.engine, self.storage)

    def release(self) -> None:
        """Do the part of `close` that is safe in the garbage collector and at exit."""
        self.query_log.close()
        self.warehouse_executor.release()
        if self._owns_lake:
            self.lake.shared.close()

    def close(self) -> None:
        self.sequences.give_back()
        self.query_log.close()
        self.warehouse_executor.close()
        if self._owns_lake:
            self.lake.shared.close()


def _read_file(
    storage: StorageContext, cursor: EngineCursor, path: str, must_exist: bool
) -> AbstractContextManager[FileItem]:
    from skipstone.interop.load.loader import read_file

    return read_file(storage, cursor, path, must_exist)


@contextmanager
def _refresher_with_settings(
    options: ConnectOptions, lake: Lake, expr_settings: ExpressionSettings
) -> Iterator[AutoRefresher]:
    """Yield a view refresher on a temporary connection that has these settings.

    A materialized view must be refreshed under the settings, such as the time zone, that its rows
    were computed with.
    """
    with _with_settings(options, lake, expr_settings) as other:
        yield other.auto_refresher


@contextmanager
def _with_settings(
    options: ConnectOptions, lake: Lake, expr_settings: ExpressionSettings
) -> Iterator[ConnectionState]:
    """Yield a temporary connection, which has no user, and keeps the other restrictions."""
    as_owner = replace(lake.restrictions, user_id=None)
    with closing(ConnectionState(options, lake.shared, as_owner, owns_lake=False)) as other:
        if other.lake.catalog.snapshot().definitions.mentions_s3:
            other.mount_s3()
        for name, value in expr_settings._asdict().items():
            if value and value != getattr(other.engine.expr_settings, name):
                other.engine.apply_setting(name, f"SET {name} = {literal(value)}")
        yield other

"""The planning state that a connection keeps between its statements.

That is its cached analyses of queries and views, and what those depend on: temporary objects,
privileges and settings. It also holds the shadow catalog, DuckDB's copy of the lake's definitions.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from skipstone.common.identifiers import fold_case
from skipstone.common.lru import LruCache
from skipstone.engine.cursor import EngineCursor
from skipstone.engine.engine import Engine
from skipstone.engine.introspection import temp_indexes, temp_macros, temp_relations
from skipstone.engine.shadow_catalog import ShadowCatalog
from skipstone.model.schema.definitions import View
from skipstone.model.state.name_resolution import Namespace, TempObjects
from skipstone.model.state.privileges import ADMIN, UserPrivileges
from skipstone.model.state.snapshot import Definitions
from skipstone.plan.access_path import UseIndexes
from skipstone.plan.analysis.plan_cache import PlanCache
from skipstone.plan.expansion.expander import Expander
from skipstone.read.expression_evaluator import DuckDbEvaluator
from skipstone.read.visibility import VisibilityFilter
from skipstone.sql.lexer.time_functions import clock_functions_in
from skipstone.store.interrupts import uninterrupted
from skipstone.table.lake import Lake
from skipstone.table.scan_cache.demand import Demand
from skipstone.table.scan_cache.log_tables import LogTables

if TYPE_CHECKING:
    from skipstone.read.matviews.registry import MatviewRegistry


_MAX_NAMESPACES = 4
_MAX_DEFINER_VIEWS = 32


class PlannerState:
    """One connection's plan caches, temporary names, privileges and planner settings.

    A cached analysis holds only under the names, privileges and settings with which it was made. So
    each method that changes one of those drops the caches that it affects.

    Args:
        is_file: Whether a name in FROM is the path of a user's file.
        enable_sequences: Lets the engine's SQL draw from the lake's sequences, if it cannot yet.

    Attributes:
        cache_demand: If set, what the scan cache lacks is counted here, and starts no fill.
    """

    def __init__(
        self, engine: Engine, is_file: Callable[[str], bool], enable_sequences: Callable[[], None]
    ) -> None:
        self.shadow_catalog = ShadowCatalog(engine, enable_sequences)
        self._enable_sequences = enable_sequences
        self.use_indexes = UseIndexes.BY_COST
        self.direct_lookups = True
        self.cache_demand: Demand | None = None
        self.log_tables = LogTables()
        self.evaluator = DuckDbEvaluator(engine)
        self._engine = engine
        self._is_file = is_file
        self.temp_objects = TempObjects()
        self._plan_caches: LruCache[Definitions, PlanCache] = LruCache(_MAX_NAMESPACES)
        self._registries: LruCache[Definitions, MatviewRegistry] = LruCache(_MAX_NAMESPACES)
        self._definer_caches: LruCache[tuple[Definitions, str], PlanCache] = LruCache(
            _MAX_DEFINER_VIEWS
        )
        self._lock = threading.RLock()
        self.privileges: UserPrivileges | None = None

    @property
    def has_changed_time_zone(self) -> bool:
        """Whether the time zone differs from the one with which the connection started."""
        return self._engine.expr_settings.timezone != self._engine.initial_time_zone

    def may_look_up(self, lake: Lake) -> bool:
        """Whether the connection's settings allow direct lookups."""
        is_allowed = self.direct_lookups and self.use_indexes is not UseIndexes.NEVER
        return is_allowed and not lake.executor.is_worth_distributing(0, 0)

    def set_privileges(self, privileges: UserPrivileges) -> None:
        """Show only what these privileges allow from now on. Until the first call, all is shown."""
        if privileges is not self.privileges:
            with self._lock:
                self._plan_caches.clear()
                self._definer_caches.clear()
                self.privileges = privileges

    def plan_cache(self, definitions: Definitions) -> PlanCache:
        """Return the plan cache for these definitions, which may differ between transactions."""
        with self._lock:
            plan_cache = self._plan_caches.get(definitions)
            if plan_cache is None:
                if definitions.has_sequences:
                    self._enable_sequences()
                visible = self._visible(definitions, self.privileges)
                plan_cache = self.new_plan_cache(
                    Namespace(visible, self.shadow_catalog.search_path, self.temp_objects)
                )
                self._plan_caches.put(definitions, plan_cache)
            return plan_cache

    def definer_plan_cache(
        self, view: View, definitions: Definitions
    ) -> tuple[PlanCache, UserPrivileges]:
        """Return the plan cache and the privileges with which a definer-rights view is read.

        They see the lake as the view's creator does, without this connection's temporary objects or
        search path.
        """
        assert self.privileges is not None
        privileges = self.privileges.acl.privileges_of(view.creator_id or ADMIN.id)
        with self._lock:
            if (plan_cache := self._definer_caches.get(key := (definitions, view.id))) is None:
                plan_cache = self.new_plan_cache(
                    Namespace(self._visible(definitions, privileges, view.id))
                )
                self._definer_caches.put(key, plan_cache)
        return plan_cache, privileges

    def _visible(
        self, definitions: Definitions, privileges: UserPrivileges | None, opened: str = ""
    ) -> Definitions:
        """Return the definitions that the privileges show; see `VisibilityFilter.definitions`."""
        if privileges is None or (privileges.is_admin and not opened):
            return definitions
        return VisibilityFilter(definitions, privileges, self.matviews(definitions)).definitions(
            opened
        )

    def matviews(self, definitions: Definitions) -> MatviewRegistry:
        """Return the registry of materialized views, which privileges do not filter."""
        with self._lock:
            views = self._registries.get(definitions)
            if views is None:
                plan_cache = self.new_plan_cache(Namespace(definitions))
                from skipstone.read.matviews.registry import MatviewRegistry

                views = MatviewRegistry(self._engine, self.evaluator, plan_cache)
                self._registries.put(definitions, views)
            return views

    def new_plan_cache(self, namespace: Namespace) -> PlanCache:
        engine, binds = self._engine, self.evaluator.binds
        is_binary = engine.expr_settings.binary_text
        expander = Expander(namespace, engine.parse, engine.column_name)
        return PlanCache(expander, self._is_file, engine.is_pure, binds, is_binary)

    @uninterrupted()
    def reread_settings(self, session_cursor: EngineCursor, is_search_path: bool) -> None:
        """Drop the caches after a setting has changed. If it is the search path, reread that."""
        [(schemas,)] = session_cursor.run("SELECT current_schemas(false)")
        with self._lock:
            if is_search_path:
                self.shadow_catalog.search_path = tuple(map(fold_case, schemas))
            for cache in (self._plan_caches, self._registries, self._definer_caches):
                cache.clear()

    @uninterrupted()
    def reread_temp_macros(self) -> None:
        """Update `temp_objects` after a macro has been dropped. This is slow."""
        with self._engine.session_cursor() as session_cursor, self._lock:
            self.temp_objects = replace(self.temp_objects, macros=temp_macros(session_cursor))
            self._plan_caches.clear()

    @uninterrupted()
    def reread_temp_objects(
        self,
        view: View | None = None,
        macro: str | None = None,
        variable: bool = False,
        forget: str = "",
    ) -> None:
        """Update `temp_objects` after a temporary object has changed.

        DuckDB lists the temporary tables and views. The arguments tell what that list does not.

        Args:
            view: A new temporary view, with the text that the user wrote.
            macro: The name of a new macro.
            variable: Whether a variable was set.
            forget: The name of a view that a data frame has replaced.
        """
        with self._engine.session_cursor() as session_cursor:
            found = temp_relations(session_cursor)
            tables = {name: each.create for name, each in found.items() if each.kind == "TABLE"}
            indexes = temp_indexes(session_cursor) if tables else {}
            view_names = found.keys() - tables.keys()
            with self._lock:
                old = self.temp_objects
                views = {**old.views, **({fold_case(view.name): view} if view else {})}
                views.pop(fold_case(forget), None)
                self.temp_objects = replace(
                    old,
                    relations=frozenset(found),
                    views={name: each for name, each in views.items() if name in view_names},
                    indexes={name: each.table for name, each in indexes.items()},
                    macros=old.macros | ({fold_case(macro)} if macro else set()),
                    has_variables=old.has_variables or variable,
                    clock_functions=frozenset().union(*map(clock_functions_in, tables.values())),
                )
                self._plan_caches.clear()

"""A connection's view of the lake: the names that it sees, and its settings for planning."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import replace

from skipstone.common.identifiers import fold_case
from skipstone.common.lru import LruCache
from skipstone.engine.cursor import EngineCursor
from skipstone.engine.engine import Engine
from skipstone.engine.introspection import temporaries
from skipstone.engine.shadow_catalog import ShadowCatalog
from skipstone.model.schema.definitions import View
from skipstone.model.state.name_resolution import Namespace, TempObjects
from skipstone.model.state.privileges import ADMIN, UserPrivileges
from skipstone.model.state.snapshot import Definitions
from skipstone.plan.access_path import UseIndexes
from skipstone.plan.analysis.plan_cache import PlanCache
from skipstone.read.expression_evaluator import DuckDbEvaluator
from skipstone.read.matviews.registry import MatviewRegistry
from skipstone.read.visibility import VisibilityFilter
from skipstone.sql.lexer.time_functions import clock_functions_in
from skipstone.store.interrupts import uninterrupted

_NAMESPACES = 4
_CLOSED_VIEWS = 32


class PlannerState:
    def __init__(self, engine: Engine, is_file: Callable[[str], bool]) -> None:
        self.mirror = ShadowCatalog(engine)
        self.use_indexes = UseIndexes.BY_COST
        self.evaluator = DuckDbEvaluator(engine)
        self._engine = engine
        self._is_file = is_file
        self.private = TempObjects()
        self._shapes: LruCache[Definitions, PlanCache] = LruCache(_NAMESPACES)
        self._views: LruCache[Definitions, MatviewRegistry] = LruCache(_NAMESPACES)
        self._behind: LruCache[tuple[Definitions, str], PlanCache] = LruCache(_CLOSED_VIEWS)
        self._lock = threading.RLock()
        self.privileges: UserPrivileges | None = None

    @property
    def has_own_zone(self) -> bool:
        return self._engine.expr_settings.timezone != self._engine.first_zone

    def follow(self, privileges: UserPrivileges) -> None:
        """From now on, it sees what they allow. With none, it sees all."""
        if privileges is not self.privileges:
            with self._lock:
                self._shapes.clear()
                self._behind.clear()
                self.privileges = privileges

    def shapes(self, definitions: Definitions) -> PlanCache:
        """Those of the queries that have run in this namespace. Transactions may each have one."""
        with self._lock:
            shapes = self._shapes.get(definitions)
            if shapes is None:
                seen = self._veiled(definitions, self.privileges)
                shapes = self.new_shapes(Namespace(seen, self.mirror.search_path, self.private))
                self._shapes.put(definitions, shapes)
            return shapes

    def behind(self, view: View, definitions: Definitions) -> tuple[PlanCache, UserPrivileges]:
        """As the view's creator sees the lake, with none of this connection's names."""
        assert self.privileges is not None
        privileges = self.privileges.acl.privileges_of(view.creator_id or ADMIN.id)
        with self._lock:
            if (shapes := self._behind.get(key := (definitions, view.id))) is None:
                shapes = self.new_shapes(Namespace(self._veiled(definitions, privileges, view.id)))
                self._behind.put(key, shapes)
        return shapes, privileges

    def _veiled(
        self, definitions: Definitions, privileges: UserPrivileges | None, opened: str = ""
    ) -> Definitions:
        if privileges is None or (privileges.is_admin and not opened):
            return definitions
        return VisibilityFilter(definitions, privileges, self.views(definitions)).definitions(
            opened
        )

    def views(self, definitions: Definitions) -> MatviewRegistry:
        with self._lock:
            views = self._views.get(definitions)
            if views is None:
                shapes = self.new_shapes(Namespace(definitions))
                views = MatviewRegistry(self._engine, self.evaluator, shapes)
                self._views.put(definitions, views)
            return views

    def new_shapes(self, namespace: Namespace) -> PlanCache:
        engine, binds = self._engine, self.evaluator.binds
        is_binary = engine.expr_settings.binary_text
        return PlanCache(namespace, self._is_file, engine.is_pure, binds, is_binary)

    @uninterrupted()
    def reread_settings(self, home: EngineCursor, is_of_path: bool) -> None:
        [(schemas,)] = home.run("SELECT current_schemas(false)")
        with self._lock:
            if is_of_path:
                self.mirror.search_path = tuple(map(fold_case, schemas))
            for cache in (self._shapes, self._views, self._behind):
                cache.clear()

    @uninterrupted()
    def reread_private(
        self,
        view: View | None = None,
        macro: str | None = None,
        variable: bool = False,
        forget: str = "",
    ) -> None:
        """After a change to temporary objects. DuckDB lists them, but not a view's own text.

        `forget` names a view that a data frame has replaced.
        """
        with self._engine.home() as home:
            found = temporaries(home)
            tables = {name: each.create for name, each in found.items() if each.kind == "TABLE"}
            view_names = found.keys() - tables.keys()
            with self._lock:
                old = self.private
                views = {**old.views, **({fold_case(view.name): view} if view else {})}
                views.pop(fold_case(forget), None)
                self.private = replace(
                    old,
                    relations=frozenset(found),
                    views={name: each for name, each in views.items() if name in view_names},
                    macros=old.macros | ({fold_case(macro)} if macro else set()),
                    has_variables=old.has_variables or variable,
                    clock=frozenset().union(*map(clock_functions_in, tables.values())),
                )
                self._shapes.clear()
